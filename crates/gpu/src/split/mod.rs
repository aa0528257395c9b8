//! The feed-forward split (`--ffn-split`): tensor parallelism between the GPU and a second device during prefill. Each
//! computes some of an FFN's intermediate channels, and their results are added.

mod calibration;
mod handoff;
mod start;
mod worker;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use dewar_program::{SecondDevice, SplitShape, StepError};

pub use calibration::Calibration;

use crate::Gpu;
use crate::loaded::Loaded;
use crate::tables::Counts;
use calibration::Breaker;
use handoff::Handoff;
use start::{Calibrator, StartError};
use worker::Worker;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Share {
    Auto,
    /// The second device's fraction of the channels.
    Fixed(f64),
}

pub struct SplitOptions {
    pub share: Share,
    /// The most rows of a prompt in one step.
    pub chunk_rows: usize,
    /// How long the second device may take over one layer.
    pub patience: Duration,
    pub remembered: Option<Calibration>,
    /// Stores a calibration for later runs. `None` deletes the stored one.
    pub remember: Box<dyn Fn(Option<Calibration>) + Send>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SplitState {
    #[default]
    Off,
    Split,
    Stopped,
}

#[derive(Clone, Debug, Default)]
pub struct SplitReport {
    pub state: SplitState,
    pub share: f64,
    pub minimum_rows: usize,
    pub reason: String,
    pub steps: usize,
    pub evaluations: usize,
    pub second_device_time: Duration,
    pub reruns: usize,
}

/// A report that others can read while the split runs.
#[derive(Clone, Default)]
pub struct SplitWatch(Arc<Mutex<SplitReport>>);

impl SplitWatch {
    pub fn off(reason: impl Into<String>) -> Self {
        Self(Arc::new(Mutex::new(SplitReport { reason: reason.into(), ..SplitReport::default() })))
    }

    pub fn get(&self) -> MutexGuard<'_, SplitReport> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(crate) struct Split {
    options: SplitOptions,
    calibration: Calibration,
    /// `None` once it has stopped.
    worker: Option<Worker>,
    breaker: Breaker,
    watch: SplitWatch,
}

impl Gpu {
    /// The limits must have left room for a split. If it cannot start, the GPU goes on alone and the report says why.
    pub fn start_split(
        &mut self,
        second: Box<dyn SecondDevice>,
        options: SplitOptions,
    ) -> Result<SplitWatch, StepError> {
        let (Self { loaded, state, limits, .. }, name) = (&mut *self, second.name());
        let loaded = loaded.as_mut().expect("the weights are loaded");
        let SplitShape { inner, unit, .. } = loaded.plans[0].split_plan.as_ref().expect("a split was planned").shape;
        let mut worker = match Worker::start(second, options.patience) {
            Ok(worker) => worker,
            Err(cause) => return Ok(SplitWatch::off(format!("its thread could not start: {cause}"))),
        };
        let mut calibrator = Calibrator { loaded, state, worker: &mut worker };
        let calibration = match calibrator.calibrate_and_check(&options, [inner / unit, limits.split_channels / unit]) {
            Ok(calibration) => calibration,
            Err(StartError::Off(reason)) => return Ok(SplitWatch::off(reason)),
            Err(StartError::Gpu(cause)) => return Err(cause),
        };
        let (channels, minimum_rows) = (calibration.units * unit, calibration.minimum_rows);
        let reason = format!("{name} has {channels} of {inner} channels, in chunks of {minimum_rows} tokens or more");
        let (state, share) = (SplitState::Split, channels as f64 / inner as f64);
        let watch = SplitWatch(Arc::new(Mutex::new(SplitReport {
            state,
            share,
            minimum_rows,
            reason,
            ..SplitReport::default()
        })));
        self.split = Some(Split {
            options,
            calibration,
            worker: Some(worker),
            breaker: Breaker::default(),
            watch: watch.clone(),
        });
        Ok(watch)
    }
}

impl Split {
    pub fn takes(&self, counts: &Counts) -> bool {
        self.worker.is_some() && counts.longest >= self.calibration.minimum_rows
    }

    /// Runs a step's dispatches, and does not wait for the last of them.
    pub fn run(&mut self, loaded: &Loaded, counts: &Counts) -> Result<(), StepError> {
        let mut handoff = Handoff::new(loaded, counts.clone());
        let (split_plan, mut done, mut took) = (handoff.split_plan, 0, Duration::ZERO);
        handoff.offload(self.calibration.units * split_plan.shape.unit);
        handoff.stage(0);
        self.watch.get().steps += 1;
        for (index, layer) in split_plan.layers.iter().enumerate() {
            handoff.run(done..layer.dispatches.start);
            let (next, worker) = (Some(index + 1).filter(|&next| next < split_plan.layers.len()), self.worker.as_mut());
            match handoff.split(index, next, worker.expect("it has not stopped"))? {
                Ok((_, time)) => {
                    let mut report = self.watch.get();
                    (report.evaluations, report.second_device_time) =
                        (report.evaluations + 1, report.second_device_time + time);
                    (done, took) = (layer.dispatches.end, took + time);
                }
                // Only this block is run again, since recurrent layers before it have moved their state on.
                Err(reason) => {
                    self.watch.get().reruns += 1;
                    self.stop(reason);
                    handoff.offload(0);
                    handoff.run(layer.dispatches.start..);
                    return Ok(());
                }
            }
        }
        handoff.run(done..);
        let alone = self.calibration.alone(counts.rows[0], self.options.chunk_rows) * split_plan.layers.len() as f64;
        if self.breaker.trips(took.as_secs_f64(), alone) {
            (self.options.remember)(None);
            self.stop("the second device has become slower than the GPU alone".into());
        }
        Ok(())
    }

    fn stop(&mut self, reason: String) {
        tracing::warn!("--ffn-split has stopped, and the GPU goes on alone: {reason}");
        let mut report = self.watch.get();
        (self.worker, report.state, report.reason) = (None, SplitState::Stopped, reason);
    }
}
