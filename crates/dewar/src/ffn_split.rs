//! `--ffn-split`: the CPU as the second device, what is remembered of it, and what is said.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use dewar_cpu::{Kernels, SecondCpu};
use dewar_engine::PREFILL_ROWS;
use dewar_gpu::{Calibration, Device, Gpu, Limits, Share, SplitOptions, SplitReport, SplitState, SplitWatch};
use serde::{Deserialize, Serialize};

use crate::terminal::say;
use crate::{download, machine};

const PATIENCE: Duration = Duration::from_secs(2);
const VERSION: u32 = 1;

#[derive(Deserialize, Serialize)]
struct Stored {
    version: u32,
    units: usize,
    minimum_rows: usize,
    seconds_alone: [f64; 2],
}

pub fn start(
    gpu: &mut Gpu,
    share: Share,
    (device, limits): (&Device, Limits),
    model: [u8; 32],
    threads: usize,
) -> Result<SplitWatch> {
    let setting = (
        env!("CARGO_PKG_VERSION"),
        device.numerics_version(),
        machine::cpu_name(),
        threads,
        limits.split_channels,
        model,
    );
    let name = blake3::hash(&serde_json::to_vec(&setting)?).to_hex();
    let file: PathBuf = download::home()?.join("calibration").join(format!("{}.json", &name[..32]));
    let options = SplitOptions {
        share,
        chunk_rows: PREFILL_ROWS,
        patience: PATIENCE,
        remembered: recall(&file),
        remember: Box::new(move |calibration| {
            if let Err(cause) = remember(&file, calibration) {
                say!("warning: {}: {cause}", file.display());
            }
        }),
    };
    Ok(gpu.start_split(Box::new(SecondCpu(Kernels::best())), options)?)
}

/// A file that cannot be read only costs another calibration.
fn recall(file: &Path) -> Option<Calibration> {
    let Stored { version, units, minimum_rows, seconds_alone } = serde_json::from_slice(&fs::read(file).ok()?).ok()?;
    (version == VERSION).then_some(Calibration { units, minimum_rows, seconds_alone })
}

fn remember(file: &Path, calibration: Option<Calibration>) -> std::io::Result<()> {
    let Some(Calibration { units, minimum_rows, seconds_alone }) = calibration else {
        return if file.exists() { fs::remove_file(file) } else { Ok(()) };
    };
    fs::create_dir_all(file.parent().expect("it is in a folder"))?;
    fs::write(file, serde_json::to_vec(&Stored { version: VERSION, units, minimum_rows, seconds_alone })?)
}

pub fn announcement(SplitReport { state, reason, .. }: &SplitReport) -> String {
    match state {
        SplitState::Split => format!(
            "--ffn-split is on: {reason}. Answers will differ a little from unsplit ones, and may differ from run to run."
        ),
        _ => format!("warning: --ffn-split is off, since {reason}"),
    }
}

pub fn status(report: &SplitReport) -> dewar_server::FfnSplit {
    dewar_server::FfnSplit {
        state: match report.state {
            SplitState::Off => "off",
            SplitState::Split => "split",
            SplitState::Stopped => "stopped",
        },
        share: report.share,
        minimum_rows: report.minimum_rows,
        reason: report.reason.clone(),
        split_commands: report.steps,
        evaluations: report.evaluations,
        ane_ms: report.second_device_time.as_secs_f64() * 1e3,
        reruns: report.reruns,
    }
}
