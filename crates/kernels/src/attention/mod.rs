//! Flash attention over a paged KV cache.
//!
//! Keys are processed in splits of 256, fixed by absolute position, and the splits are dealt in turn into 16 partitions.
//! Online softmax merges a partition's splits in order, and then the partitions. So threads can share one query's keys,
//! as in flash decoding, and its result depends neither on that nor on the rest of the batch.

mod float16;
mod int8;
mod job;
mod latent;
mod softmax;

use core::ops::Range;

use crate::isa::Isa;
use crate::{BLOCK, Block, Kernels, MatrixViewMut};
pub use job::{AttentionJob, KEYS_PER_PAGE, KV_PARTITIONS, MAX_QUERIES};
use job::{KvSplit, SPLIT_KEYS, SPLIT_PAGES, TILE_QUERIES};
use softmax::{Softmax, merge, normalize};

/// The data type of the KV cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KvDtype {
    F16,
    Int8,
}

impl KvDtype {
    /// The 16-bit words that one head takes in a page: its keys, and then its values.
    pub const fn head_len(self, dim: usize) -> usize {
        self.keys_len(dim) + self.values_len(dim.div_ceil(BLOCK))
    }

    /// The same for its keys alone, which are all that a latent cache has.
    pub const fn keys_len(self, dim: usize) -> usize {
        match self {
            Self::F16 => float16::keys_len(dim),
            Self::Int8 => int8::keys_len(dim),
        }
    }

    /// For this many groups of 32 dimensions.
    const fn values_len(self, groups: usize) -> usize {
        match self {
            Self::F16 => float16::values_len(groups),
            Self::Int8 => int8::values_len(groups),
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

/// In floats.
pub const fn attention_scratch_len(dim: usize, is_latent: bool) -> usize {
    let values = if is_latent { SPLIT_PAGES * KvDtype::F16.values_len(dim.div_ceil(BLOCK)) / 2 } else { 0 };
    values
        + TILE_QUERIES * SPLIT_KEYS
        + (TILE_QUERIES + MAX_QUERIES) * dim.next_multiple_of(BLOCK)
        + MAX_QUERIES * dim.div_ceil(BLOCK) * size_of::<Block>() / 4
}

/// The floats in a query's result over one partition: its softmax statistics, and its weighted values.
pub const fn partial_len(dim: usize) -> usize {
    2 + result_len(dim)
}

/// The floats in a query's result, until `finish_attention` has made its `dim` values of them.
pub const fn result_len(dim: usize) -> usize {
    dim.next_multiple_of(BLOCK)
}

/// How many partitions the first `keys` keys reach.
pub fn partitions_for(keys: usize) -> usize {
    keys.div_ceil(SPLIT_KEYS).clamp(1, KV_PARTITIONS)
}

impl Kernels {
    /// Writes a token's key and value into one head of a page.
    pub fn store_kv(self, key: &[f32], value: &[f32], token: usize, head: &mut [u16]) {
        match self.kv_dtype {
            KvDtype::F16 => vectorized!(self, |isa| float16::store(isa, key, value, token, head)),
            KvDtype::Int8 => vectorized!(self, |isa| int8::store(isa, key, value, token, head)),
        }
    }

    /// The same for a latent cache.
    pub fn store_latent(self, key: &[f32], latent_start: usize, token: usize, head: &mut [u16]) {
        match self.kv_dtype {
            KvDtype::F16 => vectorized!(self, |isa| latent::store_f16(isa, key, token, head)),
            KvDtype::Int8 => vectorized!(self, |isa| latent::store_int8(isa, key, latent_start / BLOCK, token, head)),
        }
    }

    /// Turns a result of `attend` or `merge_partitions` into a head's output.
    pub fn finish_attention(self, latent_start: Option<usize>, result: &mut [f32], out: &mut [f32]) {
        if let (Some(start), KvDtype::Int8) = (latent_start, self.kv_dtype) {
            let values = &mut result[start / BLOCK * BLOCK..];
            vectorized!(self, |isa| latent::rotate_back(isa, values));
        }
        out.copy_from_slice(&result[..out.len()]);
        out[..latent_start.unwrap_or(0)].fill(0.0);
    }

    /// `sinks` has each query's attention sink's logit, or minus infinity for none.
    pub fn attend(self, job: AttentionJob, sinks: &[f32], scratch: &mut [f32], mut out: MatrixViewMut<f32>) {
        assert!(out.rows() == job.visible.len() && out.cols() == result_len(job.dim) && sinks.len() == out.rows());
        let mut merged = [Softmax::EMPTY; MAX_QUERIES];
        for (query, &sink) in sinks.iter().enumerate() {
            merged[query] = Softmax::of_sink(sink);
            out.row(query).fill(0.0);
        }
        self.each_partial(job, 0..KV_PARTITIONS, scratch, &mut |_, query, partial| {
            self.merge((&mut merged[query], out.row(query)), partial);
        });
        (0..out.rows()).for_each(|query| normalize(merged[query], out.row(query)));
    }

    /// A share of `attend`'s work. It fills `out` with partial results, as `[query, partition]`.
    pub fn attend_partitions(self, job: AttentionJob, partitions: Range<usize>, scratch: &mut [f32], out: &mut [f32]) {
        let len = partial_len(job.dim);
        assert_eq!(out.len(), job.visible.len() * partitions.len() * len);
        out.fill(0.0);
        self.each_partial(job, partitions.clone(), scratch, &mut |partition, query, (softmax, values)| {
            let out = &mut out[(query * partitions.len() + partition - partitions.start) * len..][..len];
            (out[0], out[1]) = (softmax.max_score, softmax.sum_exp);
            out[2..].copy_from_slice(values);
        });
    }

    /// Gives a query what `attend` would, from its partial results over all partitions in order.
    pub fn merge_partitions<'a>(self, sink: f32, partials: impl Iterator<Item = &'a [f32]>, out: &mut [f32]) {
        let mut merged = Softmax::of_sink(sink);
        out.fill(0.0);
        for partial in partials {
            let softmax = Softmax { max_score: partial[0], sum_exp: partial[1] };
            if !softmax.is_empty() {
                self.merge((&mut merged, out), (softmax, &partial[2..]));
            }
        }
        normalize(merged, out);
    }

    fn merge(self, whole: (&mut Softmax, &mut [f32]), more: (Softmax, &[f32])) {
        vectorized!(self, |isa| merge(isa, whole, more))
    }

    /// The values of a split's pages. Those of a latent cache are made from its keys, in `room`.
    fn values_of<'a>(self, job: AttentionJob, pages: &[&'a [u16]; 2 * SPLIT_PAGES], room: &'a mut [u16]) -> Values<'a> {
        let (first_group, keys_len) = (job.first_value_group(), self.kv_dtype.keys_len(job.dim));
        let mut room = room.chunks_exact_mut(self.kv_dtype.values_len(job.dim.div_ceil(BLOCK) - first_group));
        core::array::from_fn(|index| {
            let page = pages[index];
            let Some(values) = room.next().filter(|_| !page.is_empty()) else {
                return page.get(keys_len..).unwrap_or_default();
            };
            let out = &mut *values;
            match self.kv_dtype {
                KvDtype::F16 => vectorized!(self, |_isa| latent::values_f16(page, first_group, out)),
                KvDtype::Int8 => vectorized!(self, |_isa| latent::values_int8(page, first_group, out)),
            }
            &*values
        })
    }

    /// Calls `done` for each partition in order, with each query that sees any of its keys.
    fn each_partial(self, job: AttentionJob, partitions: Range<usize>, scratch: &mut [f32], done: &mut OnPartial) {
        let (count, padded) = (job.visible.len(), job.dim.next_multiple_of(BLOCK));
        assert!(count <= MAX_QUERIES && job.queries.rows() == count);
        let [own_len, whole_len] = [false, job.latent_start.is_some()].map(|it| attention_scratch_len(job.dim, it));
        let (latent_values, rest) = scratch[..whole_len].split_at_mut(whole_len - own_len);
        let (scores, rest) = rest.split_at_mut(TILE_QUERIES * SPLIT_KEYS);
        let (weighted, rest) = rest.split_at_mut(TILE_QUERIES * padded);
        let (partials, queries) = rest.split_at_mut(MAX_QUERIES * padded);
        let queries: &mut [Block] = bytemuck::cast_slice_mut(queries);
        if self.kv_dtype == KvDtype::Int8 {
            let queries = &mut *queries;
            vectorized!(self, |isa| int8::quantize_queries(isa, job, queries));
        }
        let start = job.visible.iter().map(|visible| visible.start).min().unwrap_or(0);
        let end = job.visible.iter().map(|visible| visible.end).max().unwrap_or(0);
        let splits_of = |partition: usize| (partition..end.div_ceil(SPLIT_KEYS)).step_by(KV_PARTITIONS);
        let mut splits = partitions.flat_map(splits_of).filter(|&split| split >= start / SPLIT_KEYS).peekable();
        let mut work =
            Work { kv_dtype: self.kv_dtype, queries, scores, weighted, partials, merged: [Softmax::EMPTY; _] };
        while let Some(split) = splits.next() {
            let (next, partition) = (splits.peek().copied(), split % KV_PARTITIONS);
            let pages = &core::array::from_fn(|index| {
                let page =
                    [Some(split), next][index / SPLIT_PAGES].map(|split| split * SPLIT_PAGES + index % SPLIT_PAGES);
                // A page before the window may be gone. All its keys are masked, so any other can stand in.
                let page = page.map(|page| page.max(start / KEYS_PER_PAGE));
                page.filter(|page| page * KEYS_PER_PAGE < end).map_or(&[][..], job.pages)
            });
            let values = &self.values_of(job, pages, bytemuck::cast_slice_mut(latent_values));
            with_isa!(self, |isa| work.add_split(isa, job, split * SPLIT_KEYS, (pages, values)));
            if next.is_none_or(|next| next % KV_PARTITIONS != partition) {
                for (query, (merged, values)) in
                    work.merged.iter_mut().zip(work.partials.chunks(padded)).take(count).enumerate()
                {
                    if !merged.is_empty() {
                        done(partition, query, (core::mem::replace(merged, Softmax::EMPTY), values));
                    }
                }
            }
        }
    }
}

type Values<'a> = [&'a [u16]; SPLIT_PAGES];

/// Takes a partition, a query, and its statistics and weighted values there.
type OnPartial<'a> = dyn FnMut(usize, usize, (Softmax, &[f32])) + 'a;

struct Work<'a> {
    kv_dtype: KvDtype,
    /// Quantized, for an 8-bit cache.
    queries: &'a [Block],
    /// A tile's scores and weighted values in one split.
    scores: &'a mut [f32],
    weighted: &'a mut [f32],
    /// Each query's weighted values and statistics, in the partition so far.
    partials: &'a mut [f32],
    merged: [Softmax; MAX_QUERIES],
}

impl Work<'_> {
    fn add_split<I: Isa>(
        &mut self,
        isa: I,
        job: AttentionJob,
        start: usize,
        (pages, values): (&[&[u16]; 2 * SPLIT_PAGES], &Values),
    ) {
        let count = job.visible.len();
        let height = count.div_ceil(count.div_ceil(TILE_QUERIES.min(I::TILE_SUMS)));
        for first in (0..count).step_by(height) {
            macro_rules! tiles {
                ($($queries:literal)*) => {$(
                    if const { $queries <= I::TILE_SUMS } && height.min(count - first) == $queries {
                        let within = |position: usize| position.saturating_sub(start).min(SPLIT_KEYS);
                        let visible: [_; $queries] = core::array::from_fn(|r| {
                            within(job.visible[first + r].start)..within(job.visible[first + r].end)
                        });
                        let keys = visible.iter().map(|visible| visible.end).max().unwrap_or(0);
                        let split = &KvSplit { first, visible, keys, pages, values, prefetches: first == 0 };
                        // A tile too tall for both vectors takes one after the other.
                        if const { 3 * $queries <= 2 * I::TILE_SUMS } {
                            self.add_tile::<I, 2, $queries>(isa, job, split);
                        } else {
                            self.add_tile::<I, 1, $queries>(isa, job, split);
                        }
                    }
                )*};
            }
            tiles!(1 2 3 4 5 6 7 8);
        }
    }

    fn add_tile<I: Isa, const V: usize, const R: usize>(&mut self, isa: I, job: AttentionJob, split: &KvSplit<R>) {
        let (queries, scores, weighted) = (self.queries, &mut *self.scores, &mut *self.weighted);
        let softmaxes = match self.kv_dtype {
            KvDtype::F16 => enter!(isa, float16::attend_split::<I, V, R>(isa, job, split, scores, weighted)),
            KvDtype::Int8 => enter!(isa, int8::attend_split::<I, V, R>(isa, job, split, queries, scores, weighted)),
        };
        self.merge_tile(isa, split.first, &softmaxes, job.dim.next_multiple_of(BLOCK));
    }

    fn merge_tile<I: Isa>(&mut self, isa: I, first: usize, softmaxes: &[Softmax], padded: usize) {
        enter!(isa, {
            for (index, &softmax) in softmaxes.iter().enumerate().filter(|(_, softmax)| !softmax.is_empty()) {
                let whole = (&mut self.merged[first + index], &mut self.partials[(first + index) * padded..][..padded]);
                merge(isa, whole, (softmax, &self.weighted[index * padded..]));
            }
        })
    }
}
