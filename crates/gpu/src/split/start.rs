//! Calibrates a split and checks it, on random rows and the model's own weights.

use std::time::Instant;

use dewar_program::StepError;

use super::calibration::{Calibration, Timed, calibrate};
use super::handoff::Handoff;
use super::worker::Worker;
use super::{Share, SplitOptions};
use crate::loaded::Loaded;
use crate::state::State;
use crate::tables::{self, Counts};

/// The smallest chunk to split when the share is fixed, and so not calibrated.
const USUAL_MINIMUM_ROWS: usize = 64;

pub enum StartError {
    /// The split stays off for this reason.
    Off(String),
    Gpu(StepError),
}

impl From<StepError> for StartError {
    fn from(cause: StepError) -> Self {
        Self::Gpu(cause)
    }
}

pub struct Calibrator<'a> {
    pub loaded: &'a mut Loaded,
    pub state: &'a State,
    pub worker: &'a mut Worker,
}

impl Calibrator<'_> {
    /// Calls `work` for each of up to `count` layers spread over the depth, with random rows at its input.
    fn on_layers<T>(
        &mut self,
        [count, rows, units]: [usize; 3],
        mut work: impl FnMut(&mut Handoff, usize, &mut Worker) -> Result<T, StartError>,
    ) -> Result<Vec<T>, StartError> {
        let counts = Counts::of_rows(rows);
        self.loaded.begin(self.state, &tables::for_rows_alone(&counts), None)?;
        let mut handoff = Handoff::new(self.loaded, counts);
        let (split_plan, mut rng) = (handoff.split_plan, fastrand::Rng::with_seed(0));
        let input: Vec<f32> = (0..rows * split_plan.shape.hidden).map(|_| rng.f32() * 2.0 - 1.0).collect();
        let try_layer = |layer: usize| {
            handoff.offload(units * split_plan.shape.unit);
            handoff.write(split_plan.layers[layer].input, &input);
            handoff.stage(layer);
            handoff.loaded.stream.finish()?;
            work(&mut handoff, layer, self.worker)
        };
        (0..split_plan.layers.len()).step_by(split_plan.layers.len().div_ceil(count)).map(try_layer).collect()
    }

    fn time(&mut self, timed: Timed) -> Result<f64, StartError> {
        let (rows, units) = match timed {
            Timed::GpuAlone { rows } => (rows, 0),
            Timed::GpuPart { rows, units } | Timed::Both { rows, units } => (rows, units),
        };
        let mut times = self.on_layers([5, rows, units], |handoff, layer, worker| {
            let began = Instant::now();
            match timed {
                Timed::GpuAlone { .. } => handoff.run_layer(layer),
                Timed::GpuPart { .. } => (handoff.run_layer(layer), handoff.stage(layer)).1,
                Timed::Both { .. } => drop(handoff.split(layer, Some(layer), worker)?.map_err(StartError::Off)?),
            }
            handoff.loaded.stream.finish()?;
            Ok(began.elapsed().as_secs_f64())
        })?;
        times.sort_by(f64::total_cmp);
        Ok(times[times.len() / 2])
    }

    fn check(&mut self, rows: usize, units: usize) -> Result<(), StartError> {
        let squares = |values: &mut dyn Iterator<Item = f32>| values.map(|value| value * value).sum::<f32>();
        let compare = |handoff: &mut Handoff, layer: usize, worker: &mut Worker| {
            let ((part, _), output) = (
                handoff.split(layer, None, worker)?.map_err(StartError::Off)?,
                handoff.split_plan.layers[layer].output,
            );
            let split = handoff.read(output, 0)?.0;
            handoff.offload(0);
            handoff.run_layer(layer);
            let alone = handoff.read(output, 0)?.0;
            let error = squares(&mut split.iter().zip(alone).map(|(split, alone)| split - alone));
            match (error / squares(&mut part.into_iter()).max(1e-30)).sqrt() {
                ..=0.1 => Ok(()),
                error => {
                    Err(StartError::Off(format!("the second device's result is {:.0}% off the GPU's", 100.0 * error)))
                }
            }
        };
        self.on_layers([2, rows, units], compare).map(drop)
    }

    /// Of a block's `units`, the second device may have `most`.
    pub fn calibrate_and_check(
        &mut self,
        options: &SplitOptions,
        [units, most]: [usize; 2],
    ) -> Result<Calibration, StartError> {
        let (rows, least) = (options.chunk_rows, USUAL_MINIMUM_ROWS.min(options.chunk_rows));
        let calibration = match (options.share, options.remembered) {
            (Share::Fixed(share), _) => Calibration {
                units: ((share * units as f64).round() as usize).clamp(1, most),
                minimum_rows: least,
                seconds_alone: [self.time(Timed::GpuAlone { rows: least })?, self.time(Timed::GpuAlone { rows })?],
            },
            (Share::Auto, Some(remembered)) if remembered.units <= most && remembered.minimum_rows <= rows => {
                remembered
            }
            (Share::Auto, _) => {
                let found = calibrate([units, most], rows, |timed| self.time(timed))?;
                (options.remember)(Some(found));
                found
            }
        };
        if calibration.units == 0 {
            return Err(StartError::Off("it would be no faster than the GPU alone".into()));
        }
        self.check(calibration.minimum_rows.max(1), calibration.units).map(|()| calibration)
    }
}
