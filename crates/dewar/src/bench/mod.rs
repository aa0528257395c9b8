//! `dewar bench`. Each round measures Dewar and the peer in turn, so that both meet the same noise.

mod agent;
mod conversations;
mod drafting;
mod endurance;
mod latency;
mod llama_bench;
mod recording;
mod server;
mod speed;
mod speed_report;

use std::io::{self, StdoutLock, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use serde::Serialize;

use crate::cli::{BenchArgs, Draft, ModelArgs, Suite};
use crate::load::Opened;
use crate::machine;

pub fn bench(args: &BenchArgs) -> Result<()> {
    ensure!(args.runs.is_none() || matches!(args.suite, Suite::Agent), "--runs is only for --suite agent");
    let draft =
        if matches!(args.suite, Suite::Drafting | Suite::Agent) { args.model.draft.clone() } else { Draft::Off };
    let opened = Opened::new(&ModelArgs { draft, ..args.model.clone() })?;
    match args.suite {
        Suite::Speed => print(args, &speed::run(args, opened)?, speed_report::Report::print),
        Suite::Conversations => print(args, &conversations::run(args, &opened)?, conversations::Report::print),
        Suite::Drafting => print(args, &drafting::run(args, &opened)?, drafting::Report::print),
        Suite::Agent => print(args, &agent::run(args, &opened)?, agent::Report::print),
        Suite::Latency => print(args, &latency::run(args, opened)?, latency::Report::print),
        Suite::Endurance => print(args, &endurance::run(args, &opened)?, endurance::Report::print),
    }
}

fn print<R: Serialize>(
    args: &BenchArgs,
    report: &R,
    as_text: fn(&R, &mut StdoutLock<'static>) -> io::Result<()>,
) -> Result<()> {
    let mut out = io::stdout().lock();
    if args.json {
        writeln!(out, "{}", serde_json::to_string_pretty(report)?)?
    } else {
        as_text(report, &mut out)?
    }
    Ok(())
}

/// What was measured, and where.
#[derive(Serialize)]
pub struct Setting {
    model: String,
    cpu: String,
    device: String,
    threads: usize,
}

impl Setting {
    fn new(opened: &Opened) -> Self {
        Self {
            model: opened.name.clone(),
            cpu: machine::cpu_name(),
            device: opened.placement.target.name(),
            threads: opened.threads,
        }
    }
}

impl std::fmt::Display for Setting {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "{} on {}, {}, {} threads", self.model, self.cpu, self.device, self.threads)
    }
}

/// The servers have homes of their own, so a drafter is given as the file that was found for it.
fn draft_flag(args: &BenchArgs, opened: &Opened) -> Draft {
    opened.drafters.named_file().map_or(args.model.draft.clone(), |file| Draft::Model(file.into()))
}

fn median(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    Some((values.get(values.len() / 2)? + values[(values.len() - 1) / 2]) / 2.0)
}

fn peer_program(flag: &str, folder: &Path, name: &str, model: &Path) -> Result<PathBuf> {
    let program = folder.join(format!("{name}{}", std::env::consts::EXE_SUFFIX));
    ensure!(program.is_file(), "{flag} {} holds no {name}", folder.display());
    ensure!(model.is_file(), "{flag} needs a GGUF file as --model, and {} is a folder", model.display());
    Ok(program)
}
