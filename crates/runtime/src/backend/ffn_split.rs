//! The FFN split: the CPU takes a share of a GPU's feed-forward work. Its calibration is kept on disk.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use dewar_cpu::{Kernels, SecondCpu};
use dewar_engine::PREFILL_ROWS;
use dewar_gpu::{Calibration, Device, Gpu, Limits, SplitOptions, SplitWatch};
use dewar_program::{SecondDevice, StagedBlock};
use rayon::{ThreadPool, ThreadPoolBuilder};
use serde::{Deserialize, Serialize};

use super::SplitRequest;
use crate::machine;

const PATIENCE: Duration = Duration::from_secs(2);
const VERSION: u32 = 1;

#[derive(Deserialize, Serialize)]
struct Stored {
    version: u32,
    units: usize,
    minimum_rows: usize,
    seconds_alone: [f64; 2],
}

/// It has a pool of its own, so that loading another model cannot make it miss its deadline.
struct PooledCpu(SecondCpu, ThreadPool);

impl SecondDevice for PooledCpu {
    fn name(&self) -> String {
        self.0.name()
    }

    fn evaluate(&mut self, block: &StagedBlock, input: &[f32], out: &mut [f32]) -> Result<(), String> {
        self.1.install(|| self.0.evaluate(block, input, out))
    }
}

pub fn start(
    gpu: &mut Gpu,
    split: SplitRequest,
    device: &Device,
    limits: Limits,
    threads: usize,
) -> Result<SplitWatch> {
    let SplitRequest { share, fingerprint, calibrations } = split;
    let (version, cpu) = (env!("CARGO_PKG_VERSION"), machine::cpu_name());
    let setting = (version, device.numerics_version(), cpu, threads, limits.split_channels, fingerprint);
    let name = blake3::hash(&serde_json::to_vec(&setting)?).to_hex();
    let file = calibrations.join(format!("{}.json", &name[..32]));
    let options = SplitOptions {
        share,
        chunk_rows: PREFILL_ROWS,
        patience: PATIENCE,
        remembered: recall(&file),
        remember: Box::new(move |calibration| {
            if let Err(cause) = remember(&file, calibration) {
                tracing::warn!("{}: {cause}", file.display());
            }
        }),
    };
    let second = PooledCpu(SecondCpu(Kernels::best()), ThreadPoolBuilder::new().num_threads(threads).build()?);
    Ok(gpu.start_split(Box::new(second), options)?)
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
