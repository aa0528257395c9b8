//! Flash attention over a paged KV cache.
//!
//! Keys are processed in splits of 256, fixed by absolute position. Each split has its own softmax, and online softmax
//! merges them in order, so a query's result does not depend on the rest of the batch.

mod float16;
mod int8;

use core::ops::Range;

use crate::isa::Isa;
use crate::math::{exp, load_at, store_at};
use crate::{BLOCK, Block, Kernels, LANES, MatrixView, MatrixViewMut};

pub const KEYS_PER_PAGE: usize = 32;
/// The most queries in one call.
pub const MAX_QUERIES: usize = 64;

const SPLIT_KEYS: usize = 8 * KEYS_PER_PAGE;
const TILE_QUERIES: usize = 8;

/// The data type of the KV cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KvDtype {
    F16,
    Int8,
}

impl KvDtype {
    /// The 16-bit words that one head takes in a page.
    pub const fn head_len(self, dim: usize) -> usize {
        match self {
            Self::F16 => float16::head_len(dim),
            Self::Int8 => int8::head_len(dim),
        }
    }

    /// Copies a run of tokens from one head of a page to another, from position `at` on.
    pub fn copy(self, dim: usize, from: (&[u16], Range<usize>), to: &mut [u16], at: usize) {
        match self {
            Self::F16 => float16::copy(dim, from, to, at),
            Self::Int8 => int8::copy(dim, from, to, at),
        }
    }
}

pub const fn attention_scratch_len(dim: usize) -> usize {
    TILE_QUERIES * (SPLIT_KEYS + dim.next_multiple_of(BLOCK))
        + MAX_QUERIES * dim.div_ceil(BLOCK) * size_of::<Block>() / 4
}

impl Kernels {
    /// Writes a token's key and value into one head of a page.
    pub fn store_kv(self, key: &[f32], value: &[f32], token: usize, head: &mut [u16]) {
        match self.kv_dtype {
            KvDtype::F16 => vectorized!(self, |isa| float16::store(isa, key, value, token, head)),
            KvDtype::Int8 => vectorized!(self, |isa| int8::store(isa, key, value, token, head)),
        }
    }

    /// Attends several queries to one KV head. Query `i` attends to the tokens `visible[i]` of `pages`. `sinks[i]` is
    /// its attention sink's logit, or minus infinity for none.
    pub fn attend<'a>(
        self,
        queries: MatrixView<f32>,
        visible: &[Range<usize>],
        sinks: &[f32],
        pages: &dyn Fn(usize) -> &'a [u16],
        scratch: &mut [f32],
        out: MatrixViewMut<f32>,
    ) {
        assert!(visible.len() <= MAX_QUERIES && queries.rows() == visible.len() && out.rows() == visible.len());
        with_isa!(self, |isa| attend(
            isa,
            Job { queries, visible, sinks, pages, dim: out.cols(), kv_dtype: self.kv_dtype },
            scratch,
            out
        ))
    }
}

#[derive(Clone, Copy)]
struct Job<'a, 'b> {
    queries: MatrixView<'b, f32>,
    visible: &'b [Range<usize>],
    sinks: &'b [f32],
    pages: &'b dyn Fn(usize) -> &'a [u16],
    dim: usize,
    kv_dtype: KvDtype,
}

/// One split of the keys, for a tile of `R` queries that starts at query `first`.
struct KvSplit<'a, const R: usize> {
    first: usize,
    /// The keys that each query attends to, counted from the split's start.
    visible: [Range<usize>; R],
    /// The largest end among those ranges.
    keys: usize,
    /// This split's pages and then the next one's. Those past the last visible key are empty.
    pages: &'a [&'a [u16]; 2 * SPLIT_KEYS / KEYS_PER_PAGE],
    /// Whether this tile is the first to read the split, and so should prefetch.
    prefetches: bool,
}

/// The statistics of online softmax: the largest score, and the sum of `exp(score - max_score)`.
#[derive(Clone, Copy)]
struct Softmax {
    max_score: f32,
    sum_exp: f32,
}

fn attend<I: Isa>(isa: I, job: Job, scratch: &mut [f32], mut out: MatrixViewMut<f32>) {
    let (count, padded) = (job.visible.len(), job.dim.next_multiple_of(BLOCK));
    let tile = TILE_QUERIES.min(if job.kv_dtype == KvDtype::F16 { I::TILE_SUMS } else { 2 * I::TILE_SUMS / 3 });
    let (scores, rest) = scratch[..attention_scratch_len(job.dim)].split_at_mut(TILE_QUERIES * SPLIT_KEYS);
    let (partial, blocks) = rest.split_at_mut(TILE_QUERIES * padded);
    let blocks: &mut [Block] = bytemuck::cast_slice_mut(blocks);
    if job.kv_dtype == KvDtype::Int8 {
        let blocks = &mut *blocks;
        enter!(isa, int8::quantize_queries(isa, job, blocks));
    }
    let mut merged = [Softmax { max_score: f32::NEG_INFINITY, sum_exp: 0.0 }; MAX_QUERIES];
    for query in 0..count {
        merged[query] =
            Softmax { max_score: job.sinks[query], sum_exp: f32::from(job.sinks[query] > f32::NEG_INFINITY) };
        out.row(query).fill(0.0);
    }
    let earliest = job.visible.iter().map(|visible| visible.start).min().unwrap_or(0);
    let end = job.visible.iter().map(|visible| visible.end).max().unwrap_or(0);
    let page = |index: usize| if index * KEYS_PER_PAGE < end { (job.pages)(index) } else { &[] };
    for start in (earliest / SPLIT_KEYS * SPLIT_KEYS..end).step_by(SPLIT_KEYS) {
        let pages = &core::array::from_fn(|index| page(start / KEYS_PER_PAGE + index));
        for first in (0..count).step_by(tile) {
            let mut parts = [None; TILE_QUERIES];
            macro_rules! tiles {
                ($($queries:literal)*) => {$(
                    if const { $queries <= I::TILE_SUMS } && tile.min(count - first) == $queries {
                        let within = |position: usize| position.saturating_sub(start).min(SPLIT_KEYS);
                        let visible: [_; $queries] = core::array::from_fn(|r| {
                            within(job.visible[first + r].start)..within(job.visible[first + r].end)
                        });
                        let keys = visible.iter().map(|visible| visible.end).max().unwrap_or(0);
                        let split = &KvSplit { first, visible, keys, pages, prefetches: first == 0 };
                        let (blocks, scores, partial) = (&*blocks, &mut *scores, &mut *partial);
                        parts = match job.kv_dtype {
                            KvDtype::F16 => enter!(isa, float16::attend_split(isa, job, split, scores, partial)),
                            KvDtype::Int8 => enter!(isa, int8::attend_split(isa, job, split, blocks, scores, partial)),
                        };
                    }
                )*};
            }
            tiles!(1 2 3 4 5 6 7 8);
            for (index, part) in parts.into_iter().enumerate() {
                let Some(part) = part else { continue };
                let (whole, out) = (&mut merged[first + index], out.row(first + index));
                let (partial, last) =
                    (&partial[index * padded..], start + SPLIT_KEYS >= job.visible[first + index].end);
                enter!(isa, merge(isa, whole, out, (part, partial), last));
            }
        }
    }
}

/// Turns the `visible` scores into weights relative to the largest, and the rest into exact zeros.
#[inline(always)]
fn softmax_weights<I: Isa>(isa: I, scores: &mut [f32], visible: Range<usize>) -> Softmax {
    scores[..visible.start].fill(f32::NEG_INFINITY);
    scores[visible.end..].fill(f32::NEG_INFINITY);
    let vectors = scores.as_chunks_mut().0;
    let mut max_scores = isa.splat(f32::NEG_INFINITY);
    for vector in vectors.iter() {
        max_scores = isa.max(max_scores, isa.load(vector));
    }
    let (max_score, mut totals) = (isa.reduce_max(max_scores), isa.splat(0.0));
    for vector in vectors {
        let weights = exp(isa, isa.sub(isa.load(vector), isa.splat(max_score)));
        isa.store(weights, vector);
        totals = isa.add(totals, weights);
    }
    Softmax { max_score, sum_exp: isa.reduce_sum(totals) }
}

/// The online-softmax update: merges a split into a query's running result, and normalizes after the last one.
#[inline(always)]
fn merge<I: Isa>(isa: I, whole: &mut Softmax, out: &mut [f32], (part, partial): (Softmax, &[f32]), last: bool) {
    let max_score = whole.max_score.max(part.max_score);
    let mut rescales = [0.0; LANES];
    (rescales[0], rescales[1]) = (whole.max_score - max_score, part.max_score - max_score);
    isa.store(exp(isa, isa.load(&rescales)), &mut rescales);
    *whole = Softmax { max_score, sum_exp: whole.sum_exp * rescales[0] + part.sum_exp * rescales[1] };
    let scale = isa.splat(if last { 1.0 / whole.sum_exp } else { 1.0 });
    for start in (0..out.len()).step_by(LANES) {
        let kept = isa.mul(load_at(isa, out, start), isa.splat(rescales[0]));
        let sum = isa.mul_add(load_at(isa, partial, start), isa.splat(rescales[1]), kept);
        store_at(isa, isa.mul(sum, scale), out, start);
    }
}
