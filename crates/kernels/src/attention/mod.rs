//! Attention over paged keys and values.
//!
//! Keys are taken in spans fixed by absolute position. Each span gives its own softmax, and the spans are merged in
//! order, so a query's result does not depend on the queries beside it.

mod bytes;
mod halves;

use core::ops::Range;

use crate::isa::Isa;
use crate::math::{exp, load_at, store_at};
use crate::{BLOCK, Block, Grid, GridMut, Kernels, LANES};

pub const KEYS_PER_PAGE: usize = 32;
/// The most queries in one call.
pub const MAX_QUERIES: usize = 64;

const SPAN: usize = 8 * KEYS_PER_PAGE;
const TILE_QUERIES: usize = 8;

/// How pages hold keys and values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KvDtype {
    F16,
    Int8,
}

impl KvDtype {
    /// The 16-bit words that one head takes in a page.
    pub const fn head_len(self, dim: usize) -> usize {
        match self {
            Self::F16 => halves::head_len(dim),
            Self::Int8 => bytes::head_len(dim),
        }
    }

    /// Copies a run of tokens from one head of a page to another, from position `at` on.
    pub fn copy(self, dim: usize, from: (&[u16], Range<usize>), to: &mut [u16], at: usize) {
        match self {
            Self::F16 => halves::copy(dim, from, to, at),
            Self::Int8 => bytes::copy(dim, from, to, at),
        }
    }
}

pub const fn attention_scratch_len(dim: usize) -> usize {
    TILE_QUERIES * (SPAN + dim.next_multiple_of(BLOCK)) + MAX_QUERIES * dim.div_ceil(BLOCK) * size_of::<Block>() / 4
}

impl Kernels {
    /// Writes a token's key and value into one head of a page.
    pub fn store_kv(self, key: &[f32], value: &[f32], token: usize, head: &mut [u16]) {
        match self.kv_dtype {
            KvDtype::F16 => vectorized!(self, |isa| halves::store(isa, key, value, token, head)),
            KvDtype::Int8 => vectorized!(self, |isa| bytes::store(isa, key, value, token, head)),
        }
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
        with_isa!(self, |isa| attend(
            isa,
            Job { queries, visible, sinks, pages, dim: out.cols(), cells: self.kv_dtype },
            scratch,
            out
        ))
    }
}

#[derive(Clone, Copy)]
struct Job<'a, 'b> {
    queries: Grid<'b, f32>,
    visible: &'b [Range<usize>],
    sinks: &'b [f32],
    pages: &'b dyn Fn(usize) -> &'a [u16],
    dim: usize,
    cells: KvDtype,
}

/// A span of keys, as `R` queries from the `first` see it.
struct Span<'a, const R: usize> {
    first: usize,
    /// Counted from the span's start.
    seen: [Range<usize>; R],
    /// The most that any of them sees.
    keys: usize,
    /// Its pages and then the next span's. Those that nobody sees are empty.
    pages: &'a [&'a [u16]; 2 * SPAN / KEYS_PER_PAGE],
    /// Whether these queries are the first to read it, and so should fetch ahead.
    fetches: bool,
}

/// A softmax's largest score, and its weights' sum relative to that.
#[derive(Clone, Copy)]
struct Softmax {
    top: f32,
    total: f32,
}

fn attend<I: Isa>(isa: I, job: Job, scratch: &mut [f32], mut out: GridMut<f32>) {
    let (count, padded) = (job.visible.len(), job.dim.next_multiple_of(BLOCK));
    let tile = TILE_QUERIES.min(if job.cells == KvDtype::F16 { I::TILE_SUMS } else { 2 * I::TILE_SUMS / 3 });
    let (scores, rest) = scratch[..attention_scratch_len(job.dim)].split_at_mut(TILE_QUERIES * SPAN);
    let (partial, blocks) = rest.split_at_mut(TILE_QUERIES * padded);
    let blocks: &mut [Block] = bytemuck::cast_slice_mut(blocks);
    if job.cells == KvDtype::Int8 {
        let blocks = &mut *blocks;
        enter!(isa, bytes::quantize_queries(isa, job, blocks));
    }
    let mut merged = [Softmax { top: f32::NEG_INFINITY, total: 0.0 }; MAX_QUERIES];
    for query in 0..count {
        merged[query] = Softmax { top: job.sinks[query], total: f32::from(job.sinks[query] > f32::NEG_INFINITY) };
        out.row(query).fill(0.0);
    }
    let earliest = job.visible.iter().map(|seen| seen.start).min().unwrap_or(0);
    let end = job.visible.iter().map(|seen| seen.end).max().unwrap_or(0);
    let page = |index: usize| if index * KEYS_PER_PAGE < end { (job.pages)(index) } else { &[] };
    for start in (earliest / SPAN * SPAN..end).step_by(SPAN) {
        let pages = &core::array::from_fn(|index| page(start / KEYS_PER_PAGE + index));
        for first in (0..count).step_by(tile) {
            let mut parts = [None; TILE_QUERIES];
            macro_rules! tiles {
                ($($queries:literal)*) => {$(
                    if const { $queries <= I::TILE_SUMS } && tile.min(count - first) == $queries {
                        let within = |position: usize| position.saturating_sub(start).min(SPAN);
                        let seen: [_; $queries] =
                            core::array::from_fn(|r| within(job.visible[first + r].start)..within(job.visible[first + r].end));
                        let keys = seen.iter().map(|seen| seen.end).max().unwrap_or(0);
                        let span = &Span { first, seen, keys, pages, fetches: first == 0 };
                        let (blocks, scores, partial) = (&*blocks, &mut *scores, &mut *partial);
                        parts = match job.cells {
                            KvDtype::F16 => enter!(isa, halves::attend_span(isa, job, span, scores, partial)),
                            KvDtype::Int8 => enter!(isa, bytes::attend_span(isa, job, span, blocks, scores, partial)),
                        };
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
