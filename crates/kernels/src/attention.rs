//! Attention over paged f16 keys and values.
//!
//! Keys are taken in spans fixed by absolute position. Each span gives its own softmax, and the spans are merged in
//! order, so a query's result does not depend on the queries beside it.

use core::ops::Range;

use crate::isa::Isa;
use crate::math::{exp, load_at, store_at};
use crate::{Grid, GridMut, Kernels, LANES};

pub const KEYS_PER_PAGE: usize = 32;
/// The most queries in one call.
pub const MAX_QUERIES: usize = 64;

const SPAN: usize = 8 * KEYS_PER_PAGE;
const TILE_QUERIES: usize = 8;
const F16_MAX: f32 = 65504.0;

/// One cache line: a dimension of 32 keys, or 32 dimensions of a value.
type Line = [[u16; LANES]; 2];
const WIDE: usize = 2 * LANES;

/// The f16 values that one head takes in a page: keys as `[dimension, token]`, then values as
/// `[group of 32 dimensions, token, dimension]`. Both products then run without a sum across lanes.
pub const fn kv_head_len(dim: usize) -> usize {
    (dim + dim.next_multiple_of(WIDE)) * KEYS_PER_PAGE
}

pub const fn attention_scratch_len(dim: usize) -> usize {
    TILE_QUERIES * (SPAN + dim.next_multiple_of(WIDE))
}

/// Copies a run of tokens from one head of a page to another, from position `at` on.
pub fn copy_kv(dim: usize, (from, tokens): (&[u16], Range<usize>), to: &mut [u16], at: usize) {
    let ((keys, values), (new_keys, new_values)) =
        (from.split_at(dim * KEYS_PER_PAGE), to.split_at_mut(dim * KEYS_PER_PAGE));
    let lines = keys.as_chunks::<KEYS_PER_PAGE>().0.iter().zip(new_keys.as_chunks_mut::<KEYS_PER_PAGE>().0);
    match tokens.len() {
        // The usual run, which a known length makes one move.
        4 => lines.for_each(|(line, new)| new[at..at + 4].copy_from_slice(&line[tokens.start..tokens.start + 4])),
        len => lines.for_each(|(line, new)| new[at..at + len].copy_from_slice(&line[tokens.clone()])),
    }
    for (group, new) in values.chunks(KEYS_PER_PAGE * WIDE).zip(new_values.chunks_mut(KEYS_PER_PAGE * WIDE)) {
        new[at * WIDE..][..tokens.len() * WIDE].copy_from_slice(&group[tokens.start * WIDE..tokens.end * WIDE]);
    }
}

impl Kernels {
    /// Writes a token's key and value into one head of a page. What f16 cannot hold is clamped.
    pub fn store_kv(self, key: &[f32], value: &[f32], token: usize, head: &mut [u16]) {
        let dim = key.len();
        let (keys, values) = head.split_at_mut(dim * KEYS_PER_PAGE);
        vectorized!(self, |isa| {
            for start in (0..dim.next_multiple_of(WIDE)).step_by(LANES) {
                // Earlier tokens weigh this value by zero, so it must be finite. Its key, which they mask, carries any NaN.
                let value = load_at(isa, value, start);
                let key = isa.mul_add(value, isa.splat(0.0), load_at(isa, key, start));
                let lines = keys.as_chunks_mut::<KEYS_PER_PAGE>().0.iter_mut().skip(start);
                lines.zip(narrow(isa, key)).for_each(|(line, bits)| line[token] = bits);
                let at = (start / WIDE * KEYS_PER_PAGE + token) * WIDE + start % WIDE;
                values[at..][..LANES].copy_from_slice(&narrow(isa, isa.max(value, isa.splat(-F16_MAX))));
            }
        })
    }

    /// Attention of several queries over one key head. Query `i` sees the tokens `visible[i]` of `pages`, and
    /// `sinks[i]` is one more logit without a value, or minus infinity.
    pub fn attend<'a>(
        self,
        queries: Grid<f32>,
        visible: &[Range<usize>],
        sinks: &[f32],
        pages: &dyn Fn(usize) -> &'a [u16],
        scratch: &mut [f32],
        out: GridMut<f32>,
    ) {
        assert!(visible.len() <= MAX_QUERIES && queries.rows() == visible.len() && out.rows() == visible.len());
        with_isa!(self, |isa| attend(isa, Job { queries, visible, sinks, pages, dim: out.cols() }, scratch, out))
    }
}

#[inline(always)]
fn narrow<I: Isa>(isa: I, values: I::Floats) -> [u16; LANES] {
    let mut bits = [0; LANES];
    isa.store_f16(isa.min(isa.splat(F16_MAX), isa.max(isa.splat(-F16_MAX), values)), &mut bits);
    bits
}

#[derive(Clone, Copy)]
struct Job<'a, 'b> {
    queries: Grid<'b, f32>,
    visible: &'b [Range<usize>],
    sinks: &'b [f32],
    pages: &'b dyn Fn(usize) -> &'a [u16],
    dim: usize,
}

/// A softmax's largest score, and its weights' sum relative to that.
#[derive(Clone, Copy)]
struct Softmax {
    top: f32,
    total: f32,
}

fn attend<I: Isa>(isa: I, job: Job, scratch: &mut [f32], mut out: GridMut<f32>) {
    let (count, padded) = (job.visible.len(), job.dim.next_multiple_of(WIDE));
    let tile = TILE_QUERIES.min(I::TILE_SUMS);
    let (scores, partial) = scratch[..attention_scratch_len(job.dim)].split_at_mut(TILE_QUERIES * SPAN);
    let mut merged = [Softmax { top: f32::NEG_INFINITY, total: 0.0 }; MAX_QUERIES];
    for query in 0..count {
        merged[query] = Softmax { top: job.sinks[query], total: f32::from(job.sinks[query] > f32::NEG_INFINITY) };
        out.row(query).fill(0.0);
    }
    let earliest = job.visible.iter().map(|seen| seen.start).min().unwrap_or(0);
    for start in (earliest / SPAN * SPAN..job.visible.iter().map(|seen| seen.end).max().unwrap_or(0)).step_by(SPAN) {
        for first in (0..count).step_by(tile) {
            let mut parts = [None; TILE_QUERIES];
            macro_rules! tiles {
                ($($queries:literal)*) => {$(
                    if const { $queries <= I::TILE_SUMS } && tile.min(count - first) == $queries {
                        let (scores, partial) = (&mut *scores, &mut *partial);
                        parts = enter!(isa, attend_span::<I, $queries>(isa, job, first, start, scores, partial));
                    }
                )*};
            }
            tiles!(1 2 3 4 5 6 7 8);
            for (index, part) in parts.into_iter().enumerate() {
                let Some(part) = part else { continue };
                let (whole, out) = (&mut merged[first + index], out.row(first + index));
                let (partial, last) = (&partial[index * padded..], start + SPAN >= job.visible[first + index].end);
                enter!(isa, merge(isa, whole, out, (part, partial), last));
            }
        }
    }
}

/// The softmax of `R` queries over the span at `start`, with the weighted values in `partial`. A query that sees
/// nothing of the span has none.
#[inline(always)]
fn attend_span<I: Isa, const R: usize>(
    isa: I,
    job: Job,
    first: usize,
    start: usize,
    scores: &mut [f32],
    partial: &mut [f32],
) -> [Option<Softmax>; TILE_QUERIES] {
    let (dim, padded) = (job.dim, job.dim.next_multiple_of(WIDE));
    let within = |position: usize| position.saturating_sub(start).min(SPAN);
    let seen: [Range<usize>; R] =
        core::array::from_fn(|r| within(job.visible[first + r].start)..within(job.visible[first + r].end));
    let keys = seen.iter().map(|seen| seen.end).max().unwrap_or(0);
    let page_count = keys.div_ceil(KEYS_PER_PAGE);
    let lines = |page: usize| -> &[Line] { bytemuck::cast_slice((job.pages)(start / KEYS_PER_PAGE + page)) };
    let more = job.visible[first + R - 1].end > start + SPAN;

    let queries: [&[f32]; R] = core::array::from_fn(|r| job.queries.row(first + r));
    let scale = isa.splat(1.0 / libm::sqrtf(dim as f32));
    for page in 0..page_count {
        let next = if page + 1 < page_count { lines(page + 1) } else { &lines(0)[dim..] };
        let sums = accumulate(isa, [[isa.splat(0.0); 2]; R], queries, &lines(page)[..dim], next.as_ptr());
        for r in 0..R {
            for half in 0..2 {
                store_at(isa, isa.mul(sums[r][half], scale), scores, r * SPAN + page * WIDE + half * LANES);
            }
        }
    }

    let mut parts = [None; TILE_QUERIES];
    for r in 0..R {
        if !seen[r].is_empty() {
            parts[r] = Some(weigh(isa, &mut scores[r * SPAN..][..page_count * WIDE], seen[r].clone()));
        }
    }

    partial[..R * padded].fill(0.0);
    for page in 0..page_count {
        let next =
            if page + 1 < page_count { &lines(page + 1)[dim..] } else { lines(if more { page + 1 } else { page }) };
        let weights: [&[f32]; R] = core::array::from_fn(|r| &scores[r * SPAN + page * WIDE..]);
        let tokens = KEYS_PER_PAGE.min(keys - page * KEYS_PER_PAGE);
        for (group, values) in lines(page)[dim..].chunks_exact(KEYS_PER_PAGE).enumerate() {
            let mut sums = [[isa.splat(0.0); 2]; R];
            for r in 0..R {
                for half in 0..2 {
                    sums[r][half] = load_at(isa, partial, r * padded + group * WIDE + half * LANES);
                }
            }
            let sums = accumulate(isa, sums, weights, &values[..tokens], next.as_ptr().wrapping_add(group * WIDE));
            for r in 0..R {
                for half in 0..2 {
                    store_at(isa, sums[r][half], partial, r * padded + group * WIDE + half * LANES);
                }
            }
        }
    }
    parts
}

/// Adds `factors[r][i] * lines[i]` to `sums[r]` for each line in order, and fetches as many lines from `next`.
#[inline(always)]
fn accumulate<I: Isa, const R: usize>(
    isa: I,
    mut sums: [[I::Floats; 2]; R],
    factors: [&[f32]; R],
    lines: &[Line],
    next: *const Line,
) -> [[I::Floats; 2]; R] {
    assert!(factors.iter().all(|factors| factors.len() >= lines.len()));
    for (index, line) in lines.iter().enumerate() {
        isa.prefetch(next.wrapping_add(index).cast());
        let halves = [isa.load_f16(&line[0]), isa.load_f16(&line[1])];
        for r in 0..R {
            // SAFETY: there is a factor for each line, as checked above.
            let factor = isa.splat(unsafe { *factors[r].get_unchecked(index) });
            sums[r] = [isa.mul_add(factor, halves[0], sums[r][0]), isa.mul_add(factor, halves[1], sums[r][1])];
        }
    }
    sums
}

/// Turns the `seen` scores into weights relative to the largest, and the rest into exact zeros.
#[inline(always)]
fn weigh<I: Isa>(isa: I, scores: &mut [f32], seen: Range<usize>) -> Softmax {
    scores[..seen.start].fill(f32::NEG_INFINITY);
    scores[seen.end..].fill(f32::NEG_INFINITY);
    let vectors = scores.as_chunks_mut().0;
    let mut tops = isa.splat(f32::NEG_INFINITY);
    for vector in vectors.iter() {
        tops = isa.max(tops, isa.load(vector));
    }
    let (top, mut totals) = (isa.reduce_max(tops), isa.splat(0.0));
    for vector in vectors {
        let weights = exp(isa, isa.sub(isa.load(vector), isa.splat(top)));
        isa.store(weights, vector);
        totals = isa.add(totals, weights);
    }
    Softmax { top, total: isa.reduce_sum(totals) }
}

/// Folds a span into a query's result so far, and after the last one divides by the weights' sum.
#[inline(always)]
fn merge<I: Isa>(isa: I, whole: &mut Softmax, out: &mut [f32], (part, partial): (Softmax, &[f32]), last: bool) {
    let top = whole.top.max(part.top);
    let mut shares = [0.0; LANES];
    (shares[0], shares[1]) = (whole.top - top, part.top - top);
    isa.store(exp(isa, isa.load(&shares)), &mut shares);
    *whole = Softmax { top, total: whole.total * shares[0] + part.total * shares[1] };
    let scale = isa.splat(if last { 1.0 / whole.total } else { 1.0 });
    for start in (0..out.len()).step_by(LANES) {
        let kept = isa.mul(load_at(isa, out, start), isa.splat(shares[0]));
        let sum = isa.mul_add(load_at(isa, partial, start), isa.splat(shares[1]), kept);
        store_at(isa, isa.mul(sum, scale), out, start);
    }
}
