//! The GPU report: is this GPU right, which tuning is fastest on it, and how does it compare with llama.cpp?

mod config;
mod counts;
mod item;
mod offload;
mod parity;
mod runner;
mod sequence;
mod speed;
mod tuning;

use std::fs::File;
use std::io::Write;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use dewar_gpu::{Adapter, Knob};
use dewar_runtime::{Host, RACE_WIDTH, Speedup, machine};
use serde_json::{Value, json};

pub use config::{Config, Stage};
use item::Item;

/// Of the report's lines.
const VERSION: u32 = 1;
const MODELS: [&str; 2] = ["dense", "hybrid"];

impl Stage {
    pub fn name(self) -> &'static str {
        match self {
            Self::Parity => "parity",
            Self::Tuning => "tuning",
            Self::Speed => "speed",
        }
    }

    /// Each item, and its weight in the sharing of the time.
    fn items(self, knobs: &[Knob]) -> Vec<(&'static str, u32)> {
        let own = match self {
            Self::Parity => [("counts", 1)].into_iter().chain(MODELS.map(|name| (name, 4))).collect::<Vec<_>>(),
            Self::Tuning => knobs.iter().map(|knob| (knob.name, 2)).chain([("race", 1)]).collect(),
            Self::Speed => MODELS.map(|name| (name, 8)).into_iter().chain([("cpu-moe", 6)]).collect(),
        };
        [("device", 1)].into_iter().chain(own).collect()
    }
}

/// Appends to the report's file, and writes each line's summary to `out`. It fails if any line does.
pub fn report(config: &Config, host: &Host, out: &mut impl Write) -> Result<()> {
    // The adapter is dropped here, since it may hold some of the card's memory.
    let (is_software, knobs) =
        first_adapter(host).map(|adapter| (adapter.is_software(), adapter.methods()[0].knobs()))?;
    if let Some(peer) = &config.peer {
        let name = format!("llama-bench{}", std::env::consts::EXE_SUFFIX);
        ensure!(peer.join(&name).is_file(), "--peer {} holds no {name}", peer.display());
    }
    let file = File::options().create(true).append(true).open(&config.report);
    let (mut file, mut failures) = (file.with_context(|| config.report.display().to_string())?, 0);
    if is_software {
        tracing::warn!("the only GPU is a software renderer, so the models are toys and their speeds mean nothing");
    }
    let home = std::path::absolute(host.home.folder()?)?;
    for stage in config.stage.map_or(vec![Stage::Parity, Stage::Tuning, Stage::Speed], |stage| vec![stage]) {
        let (items, deadline) = (stage.items(knobs), Instant::now() + config.time_limit);
        for (index, &(item, weight)) in items.iter().enumerate() {
            let left = deadline.saturating_duration_since(Instant::now());
            let share = left * weight / items[index..].iter().map(|(_, weight)| weight).sum::<u32>();
            let mut command = Command::new(std::env::current_exe()?);
            command.env("DEWAR_HOME", &home).env_remove("DEWAR_MODEL").env_remove("DEWAR_LOG_FILE");
            command
                .args(["bench", "--suite", "gpu", "--stage", stage.name(), "--item", item])
                .args(&config.host_arguments);
            command.args(["--rounds", &config.rounds.to_string(), "--time-limit", &share.as_secs().max(1).to_string()]);
            if let Some(peer) = &config.peer {
                command.arg("--peer").arg(std::path::absolute(peer)?);
            }
            // An item aims at its share of the time, and may take some of the next one's.
            runner::run(&mut command, &home, left.min(share * 3 / 2), |mut record| {
                (record["version"], record["stage"], record["item"]) =
                    (VERSION.into(), stage.name().into(), item.into());
                writeln!(file, "{record}").with_context(|| config.report.display().to_string())?;
                failures += usize::from(record["failed"] == true);
                Ok(writeln!(out, "{}", if config.json { record.to_string() } else { as_text(&record) })?)
            })?;
        }
    }
    tracing::info!("The report is in {}. It names your GPU, driver and CPU.", config.report.display());
    ensure!(failures == 0, "{failures} of the report's lines failed");
    Ok(())
}

fn as_text(record: &Value) -> String {
    let [stage, item, summary] = ["stage", "item", "summary"].map(|key| record[key].as_str().unwrap_or_default());
    format!("{stage:6}  {item:17}  {}{summary}", if record["failed"] == true { "FAILED: " } else { "" })
}

fn first_adapter(host: &Host) -> Result<Adapter> {
    host.adapters()
        .into_iter()
        .next()
        .context("no GPU has a CUDA, Vulkan, Metal or DirectX 12 driver; see `dewar doctor`")
}

/// What `report` starts for each item. An error becomes one of its lines.
pub fn run_item(config: &Config, host: &Host, name: &str) -> Result<()> {
    let outcome = host.install(|| try_item(config, host, name));
    let Err(cause) = outcome else { return Ok(()) };
    Ok(writeln!(std::io::stdout(), "{}", json!({"failed": true, "summary": format!("{cause:#}")}))?)
}

fn try_item(config: &Config, host: &Host, name: &str) -> Result<()> {
    let (deadline, adapter) = (Instant::now() + config.time_limit, first_adapter(host)?);
    let item = &mut Item { config, host, gpu: host.open_gpu(&adapter)?, is_toy: adapter.is_software(), deadline };
    let shape = MODELS.iter().position(|&model| model == name).map(|index| item.shapes()[index]);
    match (name, shape, adapter.methods()[0].knobs().iter().find(|knob| knob.name == name)) {
        ("device", ..) => describe(item, &adapter),
        ("counts", ..) => counts::run(item),
        ("cpu-moe", ..) => offload::run(item, item.shapes()[1]),
        ("race", ..) => {
            let Speedup { prefill, decode } = host.race(&item.gpu, if item.is_toy { 512 } else { RACE_WIDTH })?;
            let summary = format!("{prefill:.2}x the CPU's speed for prompts, and {decode:.2}x for replies");
            item.record(summary, json!({"prefill": prefill, "decode": decode}))
        }
        (_, Some(shape), _) if config.stage == Some(Stage::Parity) => parity::run(item, shape),
        (_, Some(shape), _) => speed::run(item, shape),
        (.., Some(knob)) => tuning::run(item, knob),
        _ => bail!("the report has no item `{name}`"),
    }
}

fn describe(item: &mut Item, adapter: &Adapter) -> Result<()> {
    let (device, memory) = (item.gpu.device.clone(), item.memory());
    let knobs = device.traits.method.knobs().iter();
    let tuning =
        serde_json::Map::from_iter(knobs.map(|knob| (knob.name.into(), (knob.get)(&device.traits.tuning).into())));
    let summary = format!("{} ({}), with {} MiB, passed its check", device.name, device.driver, memory >> 20);
    let fields = json!({
        "dewar": env!("CARGO_PKG_VERSION"), "system": std::env::consts::OS, "cpu": machine::cpu_name(),
        "threads": item.host.threads(), "gpu": device.name, "driver": device.driver, "is_software": item.is_toy,
        "memory": format!("{:?}", adapter.memory()), "largest_buffer": device.traits.largest_buffer,
        "method": device.traits.method.name(), "methods": Vec::from_iter(adapter.methods().iter().map(|it| it.name())),
        "tuning": tuning,
    });
    item.record(summary, fields)
}
