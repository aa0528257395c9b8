//! Attention over an f16 KV cache, computed in f32.

use core::ops::Range;

use super::job::{AttentionJob, KEYS_PER_PAGE, KvSplit, SPLIT_KEYS, SPLIT_PAGES};
use super::softmax::{Softmax, softmax_weights};
use crate::LANES;
use crate::isa::Isa;
use crate::math::{load_at, store_at};

const F16_MAX: f32 = 65504.0;

/// One cache line: a dimension of 32 keys, or 32 dimensions of a value.
type Line = [[u16; LANES]; 2];
const WIDE: usize = 2 * LANES;

/// In a page, a head has its keys as `[dimension, token]`, and its values as `[group of 32 dimensions, token,
/// dimension]`. Both products then run without a sum across lanes.
pub const fn keys_len(dim: usize) -> usize {
    dim * KEYS_PER_PAGE
}

pub const fn values_len(groups: usize) -> usize {
    groups * WIDE * KEYS_PER_PAGE
}

/// What f16 cannot hold is clamped.
#[inline(always)]
pub fn store<I: Isa>(isa: I, key: &[f32], value: &[f32], token: usize, head: &mut [u16]) {
    let dim = key.len();
    let (keys, values) = head.split_at_mut(dim * KEYS_PER_PAGE);
    for start in (0..dim.next_multiple_of(WIDE)).step_by(LANES) {
        // Earlier tokens multiply this value by zero, so it must be finite. A NaN moves to the key, which they mask.
        let value = load_at(isa, value, start);
        let key = isa.mul_add(value, isa.splat(0.0), load_at(isa, key, start));
        let lines = keys.as_chunks_mut::<KEYS_PER_PAGE>().0.iter_mut().skip(start);
        lines.zip(narrow(isa, key)).for_each(|(line, bits)| line[token] = bits);
        let at = (start / WIDE * KEYS_PER_PAGE + token) * WIDE + start % WIDE;
        values[at..][..LANES].copy_from_slice(&narrow(isa, isa.max(value, isa.splat(-F16_MAX))));
    }
}

#[inline(always)]
pub fn narrow<I: Isa>(isa: I, values: I::Floats) -> [u16; LANES] {
    let mut bits = [0; LANES];
    isa.store_f16(isa.min(isa.splat(F16_MAX), isa.max(isa.splat(-F16_MAX), values)), &mut bits);
    bits
}

pub fn copy(dim: usize, (from, tokens): (&[u16], Range<usize>), to: &mut [u16], at: usize) {
    let ((keys, values), (new_keys, new_values)) =
        (from.split_at(dim * KEYS_PER_PAGE), to.split_at_mut(dim * KEYS_PER_PAGE));
    let lines = keys.as_chunks::<KEYS_PER_PAGE>().0.iter().zip(new_keys.as_chunks_mut::<KEYS_PER_PAGE>().0);
    match tokens.len() {
        // Four tokens are the usual case, and a constant length compiles to one move.
        4 => lines.for_each(|(line, new)| new[at..at + 4].copy_from_slice(&line[tokens.start..tokens.start + 4])),
        len => lines.for_each(|(line, new)| new[at..at + len].copy_from_slice(&line[tokens.clone()])),
    }
    for (group, new) in values.chunks(KEYS_PER_PAGE * WIDE).zip(new_values.chunks_mut(KEYS_PER_PAGE * WIDE)) {
        new[at * WIDE..][..tokens.len() * WIDE].copy_from_slice(&group[tokens.start * WIDE..tokens.end * WIDE]);
    }
}

/// Attends `R` queries to one KV split. Returns their softmax statistics, and fills `weighted` with their values.
#[inline(always)]
pub fn attend_split<I: Isa, const V: usize, const R: usize>(
    isa: I,
    job: AttentionJob,
    split: &KvSplit<R>,
    scores: &mut [f32],
    weighted: &mut [f32],
) -> [Softmax; R] {
    let (dim, padded, &KvSplit { first, keys, ref visible, .. }) = (job.dim, job.dim.next_multiple_of(WIDE), split);
    let page_count = keys.div_ceil(KEYS_PER_PAGE);
    let lines = |page: usize| -> &[Line] { bytemuck::cast_slice(split.pages[page]) };
    let values = |page: usize| -> &[Line] { bytemuck::cast_slice(split.values[page]) };

    let queries: [&[f32]; R] = core::array::from_fn(|r| job.queries.row(first + r));
    let scale = isa.splat(1.0 / libm::sqrtf(dim as f32));
    for page in 0..page_count {
        let next = if page + 1 < page_count { lines(page + 1) } else { values(0) };
        for first_vector in (0..2).step_by(V) {
            let next = (split.prefetches && first_vector == 0).then_some(next.as_ptr());
            let sums = accumulate(isa, [[isa.splat(0.0); V]; R], queries, (&lines(page)[..dim], first_vector), next);
            for r in 0..R {
                for v in 0..V {
                    let at = r * SPLIT_KEYS + page * WIDE + (first_vector + v) * LANES;
                    store_at(isa, isa.mul(sums[r][v], scale), scores, at);
                }
            }
        }
    }

    let mut softmaxes = [Softmax::EMPTY; R];
    for r in 0..R {
        if !visible[r].is_empty() {
            softmaxes[r] = softmax_weights(isa, &mut scores[r * SPLIT_KEYS..][..page_count * WIDE], visible[r].clone());
        }
    }

    let weighted = &mut weighted[..R * padded];
    weighted.fill(0.0);
    let weighted = weighted.as_chunks_mut::<LANES>().0;
    for page in 0..page_count {
        let next = if page + 1 < page_count { values(page + 1) } else { lines(SPLIT_PAGES) };
        let weights: [&[f32]; R] = core::array::from_fn(|r| &scores[r * SPLIT_KEYS + page * WIDE..]);
        let tokens = KEYS_PER_PAGE.min(keys - page * KEYS_PER_PAGE);
        for (group, values) in (job.first_value_group()..).zip(values(page).chunks_exact(KEYS_PER_PAGE)) {
            for first_vector in (0..2).step_by(V) {
                let at = |r: usize, v: usize| r * padded / LANES + 2 * group + first_vector + v;
                let mut sums = [[isa.splat(0.0); V]; R];
                for r in 0..R {
                    for v in 0..V {
                        sums[r][v] = isa.load(&weighted[at(r, v)]);
                    }
                }
                let next = (split.prefetches && first_vector == 0).then_some(next.as_ptr().wrapping_add(group * WIDE));
                let sums = accumulate(isa, sums, weights, (&values[..tokens], first_vector), next);
                for r in 0..R {
                    for v in 0..V {
                        isa.store(sums[r][v], &mut weighted[at(r, v)]);
                    }
                }
            }
        }
    }
    softmaxes
}

/// Adds `factors[r][i]` times `V` vectors of `lines[i]` to `sums[r]`, for each line in order. It fetches as many lines
/// from `next`.
#[inline(always)]
fn accumulate<I: Isa, const V: usize, const R: usize>(
    isa: I,
    mut sums: [[I::Floats; V]; R],
    factors: [&[f32]; R],
    (lines, first_vector): (&[Line], usize),
    next: Option<*const Line>,
) -> [[I::Floats; V]; R] {
    assert!(factors.iter().all(|factors| factors.len() >= lines.len()) && first_vector + V <= 2);
    for (index, line) in lines.iter().enumerate() {
        if let Some(next) = next {
            isa.prefetch(next.wrapping_add(index).cast());
        }
        for v in 0..V {
            let vector = isa.load_f16(&line[first_vector + v]);
            for r in 0..R {
                // SAFETY: there is a factor for each line, as checked above.
                let factor = isa.splat(unsafe { *factors[r].get_unchecked(index) });
                sums[r][v] = isa.mul_add(factor, vector, sums[r][v]);
            }
        }
    }
    sums
}
