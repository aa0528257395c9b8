//! The tuning stage: tries each value of one knob, and remembers the fastest that moves no bit.

use anyhow::Result;
use dewar_gpu::{Gpu, Knob, Tuning};
use dewar_program::Program;
use serde_json::json;

use super::item::{Item, limits};
use super::sequence::Sequence;

/// A value must save this much on the whole, which is more than the noise, and cost no step more than this.
const LEAST_GAIN: f64 = 0.98;
const MOST_LOSS: f64 = 1.1;

struct Trial {
    /// For each model and step.
    seconds: Vec<f64>,
    hash: blake3::Hash,
}

impl Trial {
    /// Its time over the other's, as a geometric mean, if it may take the other's place.
    fn beats(&self, other: &Self) -> Option<f64> {
        let ratios = || self.seconds.iter().zip(&other.seconds).map(|(ours, theirs)| ours / theirs);
        let mean = ratios().product::<f64>().powf(1.0 / self.seconds.len() as f64);
        (self.hash == other.hash && mean < LEAST_GAIN && ratios().all(|ratio| ratio < MOST_LOSS)).then_some(mean)
    }
}

fn trial(item: &Item, programs: &[Program], tuning: Tuning, rows: [usize; 4], depth: usize) -> Result<Trial> {
    let (mut seconds, mut hasher) = (Vec::new(), blake3::Hasher::new());
    for program in programs {
        let mut gpu = Gpu::tuned(program, item.gpu.device.clone(), tuning, limits(rows[3]), 1 << 30)?;
        let mut sequence = Sequence::new(&mut gpu, depth)?;
        sequence.chunks(&rows)?.iter().flatten().for_each(|logit| _ = hasher.update(&logit.to_le_bytes()));
        for rows in rows {
            seconds.push(sequence.best_time([rows, 1])?);
        }
    }
    Ok(Trial { seconds, hash: hasher.finalize() })
}

pub fn run(item: &mut Item, knob: &Knob) -> Result<()> {
    let programs = item.shapes().map(|shape| Ok(shape.sample().model(item.folder())?.0.program));
    let programs: Vec<_> = programs.into_iter().collect::<Result<_>>()?;
    let (rows, depth) = if item.is_toy { ([1, 8, 32, 96], 128) } else { ([1, 8, 32, 512], 4096) };
    let usual = item.gpu.device.traits.tuning;
    let (before, mut best) = (trial(item, &programs, usual, rows, depth)?, (1.0, usual));
    for &value in knob.values.iter().filter(|&&value| value != (knob.get)(&usual)) {
        let found = trial(item, &programs, knob.turned(usual, value), rows, depth)?;
        if let Some(ratio) = found.beats(&before).filter(|&ratio| ratio < best.0) {
            best = (ratio, knob.turned(usual, value));
        }
        let ratios: Vec<_> = found.seconds.iter().zip(&before.seconds).map(|(after, before)| after / before).collect();
        let verdict = if found.hash == before.hash { "the same bits" } else { "other bits, so it is rejected" };
        item.record(
            format!("{value} takes {ratios:.2?} of the time of {}, with {verdict}", (knob.get)(&usual)),
            json!({
                "value": value, "rows": rows, "depth": depth, "seconds": found.seconds, "usual_seconds": before.seconds,
                "hash": found.hash.to_string(), "failed": found.hash != before.hash,
            }),
        )?;
    }
    item.gpu.remember(best.1);
    item.record(format!("{} is kept", (knob.get)(&best.1)), json!({"kept": (knob.get)(&best.1)}))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_wins_only_if_it_is_clearly_faster_hurts_no_step_and_keeps_every_bit() {
        let trial = |seconds: [f64; 2], bits: u8| Trial { seconds: seconds.into(), hash: blake3::hash(&[bits]) };
        let usual = trial([1.0, 8.0], 0);
        let others = [trial([1.0, 2.0], 0), trial([1.0, 2.0], 1), trial([1.2, 2.0], 0), trial([0.99, 7.9], 0)];
        assert_eq!(others.map(|other| other.beats(&usual)), [Some(0.5), None, None, None]);
    }
}
