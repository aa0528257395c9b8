//! The cost model of speculative decoding: the time of a step of several rows on this device, relative to a step of
//! one.
//!
//! Step times change with context length and system load. So costs are learned only from the ratio of two consecutive
//! steps, in which those effects cancel.

use std::time::Duration;

/// Row counts with a cost of their own. Those between are interpolated.
const KNOTS: [usize; 13] = [1, 2, 3, 4, 5, 6, 7, 9, 12, 16, 24, 32, 48];
/// The lowest learning rate, which a knot reaches after many observations.
const LEAST_RATE: f64 = 0.08;
/// Costs drift back to the optimistic prior, so that a row count which once seemed slow is tried again.
const DRIFT: f64 = 0.0003;
/// The prior for the cost of one more row.
const ROW_COST: f64 = 0.06;
/// At most this many steps pass between two probes.
const PROBE_EVERY: usize = 48;

pub struct Cost {
    /// The logarithm of each knot's cost, and the weight of the observations behind it.
    shape: [f64; KNOTS.len()],
    evidence: [f64; KNOTS.len()],
    /// The last step's rows, and the logarithm of its time.
    last: Option<(usize, f64)>,
    probes: usize,
    unprobed: usize,
}

fn prior(rows: usize) -> f64 {
    1.0 + ROW_COST * (rows - 1) as f64
}

impl Default for Cost {
    fn default() -> Self {
        Self {
            shape: KNOTS.map(|rows| prior(rows).ln()),
            evidence: [0.0; KNOTS.len()],
            last: None,
            probes: 0,
            unprobed: 0,
        }
    }
}

/// The two knots around a row count, with their weights.
fn around(rows: usize) -> [(usize, f64); 2] {
    let upper = KNOTS.partition_point(|&knot| knot < rows).clamp(1, KNOTS.len() - 1);
    let [low, high, rows] = [KNOTS[upper - 1], KNOTS[upper], rows].map(|rows| (rows as f64).ln());
    let weight = ((rows - low) / (high - low)).min(1.0);
    [(upper - 1, 1.0 - weight), (upper, weight)]
}

impl Cost {
    pub fn of(&self, rows: usize) -> f64 {
        // Past the last knot, time is proportional to the rows.
        let beyond = (rows as f64 / KNOTS[KNOTS.len() - 1] as f64).max(1.0);
        around(rows).into_iter().map(|(knot, weight)| weight * self.shape[knot]).sum::<f64>().exp() * beyond
    }

    /// Whether this step should be a probe, which verifies as few draft tokens as it can to give a ratio to learn from.
    /// Probes are frequent at first, and then rare.
    pub fn probes(&mut self, draft_tokens: usize) -> bool {
        self.unprobed = if draft_tokens == 0 { 0 } else { self.unprobed + 1 };
        let due = self.unprobed > (1 + self.probes * self.probes / 2).min(PROBE_EVERY);
        if due {
            (self.probes, self.unprobed) = (PROBE_EVERY.min(self.probes + 1), 0);
        }
        due
    }

    pub fn observe(&mut self, rows: usize, elapsed: Duration) {
        let time = elapsed.as_secs_f64().max(1e-9).ln();
        if let Some((last_rows, last_time)) = self.last.replace((rows, time)) {
            // The error is clamped, since the OS may have interrupted a step.
            let error = (time - last_time - (self.of(rows) / self.of(last_rows)).ln()).clamp(-1.0, 1.0);
            let mut pull = [0.0; KNOTS.len()];
            around(rows).into_iter().for_each(|(knot, weight)| pull[knot] += weight);
            around(last_rows).into_iter().for_each(|(knot, weight)| pull[knot] -= weight);
            // A knot with less evidence takes more of the correction.
            let rates = self.evidence.map(|evidence| LEAST_RATE.max(1.0 / (1.0 + evidence)));
            let total = (1..KNOTS.len()).map(|knot| rates[knot] * pull[knot].abs()).sum::<f64>().max(1.0);
            for knot in 1..KNOTS.len() {
                self.shape[knot] += rates[knot] * pull[knot] * error / total;
                self.evidence[knot] += pull[knot].abs();
            }
        }
        self.smooth();
    }

    /// Interpolates the knots without evidence, and keeps the costs from falling as rows are added.
    fn smooth(&mut self) {
        for knot in 1..KNOTS.len() {
            let (below, step) = (self.shape[knot - 1].exp(), (KNOTS[knot] - KNOTS[knot - 1]) as f64);
            if self.evidence[knot] == 0.0 {
                let above = (knot..KNOTS.len()).find(|&above| self.evidence[above] > 0.0);
                let slope = above.map_or(ROW_COST, |above| {
                    (self.shape[above].exp() - below) / (KNOTS[above] - KNOTS[knot - 1]) as f64
                });
                self.shape[knot] = (below + slope.max(0.0) * step).ln();
            }
            self.shape[knot] += DRIFT * (prior(KNOTS[knot]).ln() - self.shape[knot]);
            self.shape[knot] = self.shape[knot].max(self.shape[knot - 1]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shape_is_learned_through_noise_and_a_changing_pace() {
        let truth = |rows: usize| 1.0f64.max(0.4 * rows as f64);
        let (mut cost, mut rng) = (Cost::default(), fastrand::Rng::with_seed(1));
        for step in 0..2000 {
            let (rows, pace) = ([1, 1, 2, 4, 12][rng.usize(..5)], if step / 300 % 2 == 0 { 0.02 } else { 0.035 });
            cost.observe(rows, Duration::from_secs_f64(pace * truth(rows) * (0.9 + 0.2 * rng.f64())));
        }
        for rows in [1, 2, 4, 12] {
            assert!((cost.of(rows) / truth(rows) - 1.0).abs() < 0.12, "{rows}: {}", cost.of(rows));
        }
        assert!(cost.of(24) >= cost.of(12) && cost.of(96) == 2.0 * cost.of(48));
    }
}
