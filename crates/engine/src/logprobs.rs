//! Log-probabilities under the model's own distribution, before penalties, temperature or filters.

use std::cmp::Ordering;

#[derive(Clone, Debug, PartialEq)]
pub struct TokenLogprobs {
    pub logprob: f32,
    /// The likeliest tokens, best first.
    pub top: Vec<(u32, f32)>,
}

impl TokenLogprobs {
    pub(crate) fn new(logits: &[f32], token: u32, alternatives: usize) -> Self {
        let largest = largest(logits);
        let log_total = logits.iter().map(|logit| f64::from((logit - largest).exp())).sum::<f64>().ln();
        let logprob = |logit: f32| (f64::from(logit - largest) - log_total) as f32;
        let top = best(logits, alternatives).into_iter().map(|(token, logit)| (token, logprob(logit))).collect();
        Self { logprob: logprob(logits[token as usize]), top }
    }
}

/// Several running maxima, so that the loop vectorizes.
pub(crate) fn largest(values: &[f32]) -> f32 {
    let (chunks, tail) = values.as_chunks::<16>();
    let mut tops = [f32::NEG_INFINITY; 16];
    for chunk in chunks {
        tops = std::array::from_fn(|lane| if chunk[lane] > tops[lane] { chunk[lane] } else { tops[lane] });
    }
    tops.iter().chain(tail).copied().fold(f32::NEG_INFINITY, f32::max)
}

pub(crate) fn are_finite(values: &[f32]) -> bool {
    // No early exit, so that the loop vectorizes.
    values.iter().fold(true, |finite, value| finite & value.is_finite())
}

/// Larger values first, and among equals the lower token.
pub(crate) fn by_rank(a: &(u32, f32), b: &(u32, f32)) -> Ordering {
    b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))
}

/// The same as `best` of a whole row, from all its tokens above `floor`. `None` if those cannot tell.
pub(crate) fn best_above(
    tokens: impl Iterator<Item = (u32, f32)>,
    floor: f32,
    count: usize,
) -> Option<Vec<(u32, f32)>> {
    let mut ranked: Vec<_> = tokens.filter(|&(_, value)| value > floor).collect();
    ranked.sort_unstable_by(by_rank);
    ranked.truncate(count);
    // `best` takes the two zeros for equal, and `by_rank` does not.
    (ranked.len() == count && ranked.last().is_none_or(|&(_, value)| value != 0.0)).then_some(ranked)
}

/// The `count` largest values with their tokens, in rank order.
pub(crate) fn best(values: &[f32], count: usize) -> Vec<(u32, f32)> {
    let count = count.min(values.len());
    let mut kept = Vec::with_capacity(2 * count);
    // Once `count` values are known, only a larger one than the least of them matters.
    let mut floor = if count == 0 { f32::INFINITY } else { f32::NEG_INFINITY };
    for (token, &value) in (0..).zip(values) {
        if value > floor {
            kept.push((token, value));
            if kept.len() == 2 * count {
                floor = kept.select_nth_unstable_by(count - 1, by_rank).1.1;
                kept.truncate(count);
            }
        }
    }
    kept.sort_unstable_by(by_rank);
    kept.truncate(count);
    kept
}
