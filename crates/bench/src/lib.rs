//! The benchmarks of `dewar bench`. Each round measures Dewar and the peer in turn, so that both meet the same noise.
//!
//! Internal to Dewar: this API may change in any release.

mod agent;
mod children;
mod config;
mod conversations;
mod drafting;
mod endurance;
pub mod gpu;
mod latency;
mod llama_bench;
mod recording;
mod report;
mod server;
mod shapes;
mod speed;
mod speed_report;

use std::io::{self, Write};

use anyhow::Result;
use dewar_runtime::{Host, LocalPlan};
use serde::Serialize;

pub use config::{BenchConfig, Suite};
pub use drafting::EDIT_PROMPTS;

/// Runs a suite on a planned model, and writes its report to `out`.
pub fn run<W: Write>(config: &BenchConfig, host: &Host, plan: LocalPlan, out: &mut W) -> Result<()> {
    match config.suite {
        Suite::Speed => write(config, out, speed::run(config, host, plan)?, speed_report::Report::print),
        Suite::Conversations => {
            write(config, out, conversations::run(config, host, &plan)?, conversations::Report::print)
        }
        Suite::Drafting => write(config, out, drafting::run(config, host, &plan)?, drafting::Report::print),
        Suite::Agent => write(config, out, agent::run(config, host, &plan)?, agent::Report::print),
        Suite::Latency => write(config, out, latency::run(config, host, &plan)?, latency::Report::print),
        Suite::Endurance => write(config, out, endurance::run(config, host, &plan)?, endurance::Report::print),
    }
}

fn write<R: Serialize, W: Write>(
    config: &BenchConfig,
    out: &mut W,
    report: R,
    as_text: fn(&R, &mut W) -> io::Result<()>,
) -> Result<()> {
    Ok(if config.json { writeln!(out, "{}", serde_json::to_string_pretty(&report)?) } else { as_text(&report, out) }?)
}
