//! The FFN split: the CPU takes a share of a GPU's feed-forward work. Its calibration is kept on disk.

use std::time::Duration;

use anyhow::Result;
use dewar_cpu::{Kernels, SecondCpu};
use dewar_engine::PREFILL_ROWS;
use dewar_gpu::{Calibration, Device, Gpu, Limits, SplitOptions, SplitWatch};
use dewar_program::{SecondDevice, StagedBlock};
use rayon::{ThreadPool, ThreadPoolBuilder};
use serde::{Deserialize, Serialize};

use super::SplitRequest;
use crate::calibration::CalibrationFile;
use crate::machine;

const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Deserialize, Serialize)]
struct Stored {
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
    kernels: Kernels,
    threads: usize,
) -> Result<SplitWatch> {
    let SplitRequest { share, fingerprint, calibrations } = split;
    let (version, cpu) = (env!("CARGO_PKG_VERSION"), machine::cpu_name());
    let setting = (version, device.numerics_version(), cpu, threads, limits.split_channels, fingerprint);
    let file = CalibrationFile::for_tier(&calibrations, "", setting, kernels);
    let recalled = |Stored { units, minimum_rows, seconds_alone }| Calibration { units, minimum_rows, seconds_alone };
    let stored = |Calibration { units, minimum_rows, seconds_alone }| Stored { units, minimum_rows, seconds_alone };
    let options = SplitOptions {
        share,
        chunk_rows: PREFILL_ROWS,
        patience: PATIENCE,
        remembered: file.recall().map(recalled),
        remember: Box::new(move |calibration| file.remember(calibration.map(stored))),
    };
    let second = PooledCpu(SecondCpu(kernels), ThreadPoolBuilder::new().num_threads(threads).build()?);
    Ok(gpu.start_split(Box::new(second), options)?)
}
