//! Calibrates the feed-forward split from timings: how many channels to offload, and when to stop.

/// The split changes the numerics, so it must save at least this fraction of the time.
const LEAST_GAIN: f64 = 0.05;
/// A chunk may be this much slower when split, and still be split.
const TOLERATED_LOSS: f64 = 0.02;
const ROW_STEP: usize = 32;
/// The steps over which the breaker judges.
const WINDOW: usize = 8;

/// One layer's work on a number of rows, with some units of channels at the second device.
#[derive(Clone, Copy, Debug)]
pub enum Timed {
    GpuAlone { rows: usize },
    GpuPart { rows: usize, units: usize },
    Both { rows: usize, units: usize },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Calibration {
    /// Zero if the split gains nothing.
    pub units: usize,
    pub minimum_rows: usize,
    /// A layer on the GPU alone, for the least rows and for the most.
    pub seconds_alone: [f64; 2],
}

impl Calibration {
    /// The time of a layer on the GPU alone. It is interpolated, since small batches cost more for each row.
    pub fn alone(&self, rows: usize, most_rows: usize) -> f64 {
        let ([least, most], span) = (self.seconds_alone, most_rows.saturating_sub(self.minimum_rows).max(1));
        least + (most - least).max(0.0) * rows.saturating_sub(self.minimum_rows) as f64 / span as f64
    }
}

/// Of a block's `units`, the second device may have `most`. Chunks have at most `rows` rows.
pub fn calibrate<E>(
    [units, most]: [usize; 2],
    rows: usize,
    mut time: impl FnMut(Timed) -> Result<f64, E>,
) -> Result<Calibration, E> {
    let alone = time(Timed::GpuAlone { rows })?;
    let no_gain = Calibration { units: 0, minimum_rows: 0, seconds_alone: [alone; 2] };
    let [low, high] = [0.4, 0.8].map(|share| ((share * units as f64).round() as usize).clamp(1, most));
    let [part_low, part_high] =
        [time(Timed::GpuPart { rows, units: low })?, time(Timed::GpuPart { rows, units: high })?];
    let [both_low, both_high] = [time(Timed::Both { rows, units: low })?, time(Timed::Both { rows, units: high })?];

    // The GPU's time is modelled as linear in the units, and the second device's as proportional. Contention for memory
    // adds a fraction of the second device's time to the GPU's.
    let slope = if high > low { (part_high - part_low) / (high - low) as f64 } else { (part_low - alone) / low as f64 };
    let (gpu, second) = (|at: f64| part_low + slope * (at - low as f64), |at: f64| both_high * at / high as f64);
    // That slowdown cannot be measured if the second device is already the bottleneck at the lower share.
    let is_seen = both_low > 1.1 * second(low as f64);
    let slowdown = if is_seen { ((both_low - part_low) / second(low as f64)).max(0.0) } else { 0.0 };
    let predicted = |units: usize| second(units as f64).max(gpu(units as f64) + slowdown * second(units as f64));
    // Each candidate is scored by the worst of itself and its neighbours, since the timings are noisy.
    let risked = |units: usize| ((units - 1).max(1)..=most.min(units + 1)).map(predicted).fold(0.0, f64::max);
    let best = (1..=most).min_by(|&a, &b| risked(a).total_cmp(&risked(b)).then(predicted(a).total_cmp(&predicted(b))));
    let units = best.expect("it may have a unit");
    if time(Timed::Both { rows, units })? > (1.0 - LEAST_GAIN) * alone {
        return Ok(no_gain);
    }

    let mut found = Calibration { units, minimum_rows: rows, ..no_gain };
    for rows in (ROW_STEP..rows).step_by(ROW_STEP).rev() {
        let alone = time(Timed::GpuAlone { rows })?;
        if time(Timed::Both { rows, units })? > (1.0 + TOLERATED_LOSS) * alone {
            break;
        }
        (found.minimum_rows, found.seconds_alone[0]) = (rows, alone);
    }
    Ok(found)
}

/// A circuit breaker. It trips when the second device takes as long for its part as the GPU would for the whole.
#[derive(Default)]
pub struct Breaker {
    steps: usize,
    second: f64,
    alone: f64,
}

impl Breaker {
    /// Takes a step's seconds, and says whether to stop.
    pub fn trips(&mut self, second: f64, alone: f64) -> bool {
        *self = Self { steps: self.steps + 1, second: self.second + second, alone: self.alone + alone };
        self.steps == WINDOW && {
            let window = std::mem::take(self);
            window.second >= window.alone
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The GPU takes a second for each row of a whole block of 20 units. A handoff costs `overhead`.
    fn with_machine(second_speed: f64, overhead: f64, slowdown: f64, most: usize) -> (usize, usize) {
        let time = |timed| {
            let part = |rows: usize, units: usize| rows as f64 * (1.0 - units as f64 / 20.0);
            let second = |rows: usize, units: usize| rows as f64 * units as f64 / 20.0 / second_speed;
            Ok::<_, ()>(match timed {
                Timed::GpuAlone { rows } => rows as f64,
                Timed::GpuPart { rows, units } => part(rows, units),
                Timed::Both { rows, units } => {
                    overhead + second(rows, units).max(part(rows, units) + slowdown * second(rows, units))
                }
            })
        };
        let found = calibrate([20, most], 256, time).unwrap();
        assert!(found.units == 0 || found.alone(144, 256) == 144.0);
        (found.units, found.minimum_rows)
    }

    #[test]
    fn the_share_balances_the_two_devices() {
        assert_eq!(with_machine(1.0, 0.0, 0.0, 19), (10, 32));
        // They balance at 15 and at 5. One more unit for the faster device costs less than one fewer.
        assert_eq!(with_machine(3.0, 0.0, 0.0, 19), (16, 32));
        assert_eq!(with_machine(1.0 / 3.0, 0.0, 0.0, 19).0, 4);
        // Here they balance at 20 / 1.8.
        assert_eq!(with_machine(1.0, 0.0, 0.2, 19).0, 11);
        assert_eq!(with_machine(3.0, 0.0, 0.0, 4).0, 4);
    }

    #[test]
    fn a_costly_handoff_raises_the_least_chunk_and_then_ends_the_split() {
        assert_eq!(with_machine(1.0, 40.0, 0.0, 19).1, 96);
        assert_eq!(with_machine(1.0, 125.0, 0.0, 19), (0, 0));
        assert_eq!(with_machine(0.03, 0.0, 0.0, 19), (0, 0));
    }

    #[test]
    fn the_breaker_forgives_one_slow_step_and_not_eight() {
        let mut breaker = Breaker::default();
        assert!(![3.0, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5].iter().any(|&second| breaker.trips(second, 1.0)));
        assert_eq!(
            [1.0; 8].map(|second| breaker.trips(second, 1.0)),
            [false, false, false, false, false, false, false, true]
        );
    }
}
