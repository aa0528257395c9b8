//! Attention over an int8 KV cache, with integer dot products.
//!
//! A head's part of a page holds, for each 32 dimensions, its keys' scales and a slab of keys. Then come the values'
//! scales, one for each token, and a slab of values for each 32 dimensions. Queries are quantized as activations are.
//! So are the softmax weights, once the values' scales are folded in.
//!
//! Keys often have a few outlier dimensions, so keys and queries both get a Hadamard rotation that spreads them.

use core::ops::Range;

use super::job::{AttentionJob, KEYS_PER_PAGE, KvSplit, SPLIT_KEYS, SPLIT_PAGES};
use super::softmax::{Softmax, mask};
use crate::activations::quantize_block;
use crate::dot::add_products;
use crate::isa::{Factors, Isa};
use crate::math::{coarse_exp, load_at};
use crate::sizes::LINE;
use crate::{BLOCK, Block, InputFormat, LANES};

/// 32 by 32 codes, as `[step, vector, lane, byte]`. A key's lanes are tokens, and its codes are raised by 128. A value's
/// lanes are dimensions, and its codes are signed.
type Slab = [[Line; 2]; 8];
pub type Line = [u8; LINE];
pub const SLAB_LINES: usize = 16;
/// A line of bf16 scales, and a slab.
pub const KEY_LINES: usize = 1 + SLAB_LINES;

pub const NAN: u16 = 0x7FC0;

pub const fn keys_len(dim: usize) -> usize {
    dim.div_ceil(BLOCK) * KEY_LINES * LINE / size_of::<u16>()
}

pub const fn values_len(groups: usize) -> usize {
    (1 + groups * SLAB_LINES) * LINE / size_of::<u16>()
}

/// The least bf16 that is no less than a positive number, as its bits and its value.
#[inline(always)]
pub fn round_up(scale: f32) -> (u16, f32) {
    // A NaN takes the floor too.
    let bits = (if scale >= 1e-30 { scale.min(1e38) } else { 1e-30 }.to_bits() + 0xFFFF) >> 16;
    (bits as u16, f32::from_bits(bits << 16))
}

/// The Hadamard transform of a block. It multiplies the product of two blocks by `BLOCK`.
#[inline(always)]
pub fn hadamard<I: Isa>(isa: I, values: &[f32], start: usize) -> [f32; BLOCK] {
    let mut halves = [[0.0; LANES]; 2];
    for half in 0..2 {
        isa.store(load_at(isa, values, start + half * LANES), &mut halves[half]);
    }
    for _ in 0..BLOCK.ilog2() {
        let before: [[f32; 2]; LANES] = bytemuck::cast(halves);
        for (at, [a, b]) in before.into_iter().enumerate() {
            (halves[0][at], halves[1][at]) = (a + b, a - b);
        }
    }
    bytemuck::cast(halves)
}

#[inline(always)]
pub fn largest<I: Isa>(isa: I, values: &[f32]) -> f32 {
    let mut max_scores = isa.splat(0.0);
    for start in (0..values.len()).step_by(LANES) {
        let vector = load_at(isa, values, start);
        max_scores = isa.max(isa.max(vector, isa.sub(isa.splat(0.0), vector)), max_scores);
    }
    isa.reduce_max(max_scores)
}

#[inline(always)]
fn codes<I: Isa>(isa: I, values: &[f32], start: usize, scale: f32) -> [u8; BLOCK] {
    let mut signed = [[0; LANES]; 2];
    for half in 0..2 {
        let scaled = isa.div(load_at(isa, values, start + half * LANES), isa.splat(scale));
        isa.store_i8(isa.min(isa.max(scaled, isa.splat(-127.0)), isa.splat(127.0)), &mut signed[half]);
    }
    bytemuck::cast(signed)
}

#[inline(always)]
pub fn store<I: Isa>(isa: I, key: &[f32], value: &[f32], token: usize, head: &mut [u16]) {
    let lines: &mut [Line] = bytemuck::cast_slice_mut(head);
    let (keys, values) = lines.split_at_mut(key.len().div_ceil(BLOCK) * KEY_LINES);
    let (value_bits, value_scale) = round_up(largest(isa, value) / 127.0);
    values[0].as_chunks_mut().0[token] = value_bits.to_le_bytes();
    for (group, (keys, values)) in keys.chunks_mut(KEY_LINES).zip(values[1..].chunks_mut(SLAB_LINES)).enumerate() {
        let columns = group * BLOCK..key.len().min((group + 1) * BLOCK);
        let key = &hadamard(isa, key, columns.start);
        let (bits, scale) = round_up(largest(isa, key) / 127.0);
        // Earlier tokens multiply this value by zero, so it must be finite. A NaN moves to the key, which they mask.
        let mut is_finite = true;
        for (key, value) in key.iter().zip(&value[columns.clone()]) {
            is_finite &= key.is_finite() & value.is_finite();
        }
        store_key(isa, key, (if is_finite { bits } else { NAN }, scale), token, keys);
        let fours = &mut values.as_flattened_mut().as_chunks_mut::<4>().0[token / 4 * BLOCK..][..BLOCK];
        for (four, code) in fours.iter_mut().zip(codes(isa, value, columns.start, value_scale)) {
            four[token % 4] = code;
        }
    }
}

/// Writes 32 rotated dimensions of a key, with the bits and the value of their scale.
#[inline(always)]
pub fn store_key<I: Isa>(isa: I, key: &[f32; BLOCK], (bits, scale): (u16, f32), token: usize, lines: &mut [Line]) {
    lines[0].as_chunks_mut().0[token] = bits.to_le_bytes();
    let fours = lines[1..].as_flattened_mut().as_chunks_mut::<4>().0;
    for (step, four) in codes(isa, key, 0, scale).as_chunks().0.iter().enumerate() {
        fours[step * KEYS_PER_PAGE + token] = (u32::from_ne_bytes(*four) ^ 0x8080_8080).to_ne_bytes();
    }
}

pub fn copy(dim: usize, (from, tokens): (&[u16], Range<usize>), to: &mut [u16], at: usize) {
    /// Runs of four tokens are the usual ones, and a known length makes each one move.
    #[inline(always)]
    fn copy_run<const SIZE: usize>(from: &[u8], tokens: &Range<usize>, to: &mut [u8], at: usize) {
        match tokens.len() {
            4 => to[SIZE * at..][..SIZE * 4].copy_from_slice(&from[SIZE * tokens.start..][..SIZE * 4]),
            len => to[SIZE * at..][..SIZE * len].copy_from_slice(&from[SIZE * tokens.start..][..SIZE * len]),
        }
    }
    let split = dim.div_ceil(BLOCK) * KEY_LINES * LINE;
    let ((keys, values), (new_keys, new_values)) = (
        bytemuck::cast_slice::<_, u8>(from).split_at(split),
        bytemuck::cast_slice_mut::<_, u8>(to).split_at_mut(split),
    );
    for (keys, new) in keys.chunks(KEY_LINES * LINE).zip(new_keys.chunks_mut(KEY_LINES * LINE)) {
        copy_run::<2>(keys, &tokens, new, at);
        let steps = keys[LINE..].chunks(2 * LINE).zip(new[LINE..].chunks_mut(2 * LINE));
        steps.for_each(|(step, new)| copy_run::<4>(step, &tokens, new, at));
    }
    copy_run::<2>(values, &tokens, new_values, at);
    for (slab, new) in values[LINE..].chunks(SLAB_LINES * LINE).zip(new_values[LINE..].chunks_mut(SLAB_LINES * LINE)) {
        if [tokens.start, tokens.end, at].iter().all(|place| place.is_multiple_of(4)) {
            copy_run::<BLOCK>(slab, &tokens, new, at);
            continue;
        }
        let place = |token: usize, dimension: usize| (token / 4 * BLOCK + dimension) * 4 + token % 4;
        for (token, at) in tokens.clone().zip(at..) {
            (0..BLOCK).for_each(|dimension| new[place(at, dimension)] = slab[place(token, dimension)]);
        }
    }
}

/// Each query's blocks, scaled for the softmax.
#[inline(always)]
pub fn quantize_queries<I: Isa>(isa: I, job: AttentionJob, out: &mut [Block]) {
    for (query, blocks) in out.chunks_exact_mut(job.dim.div_ceil(BLOCK)).take(job.visible.len()).enumerate() {
        for (group, block) in blocks.iter_mut().enumerate() {
            let query = &hadamard(isa, &job.queries.row(query)[..job.dim], group * BLOCK);
            let halves = [load_at(isa, query, 0), load_at(isa, query, LANES)];
            quantize_block(isa, halves, InputFormat::of(isa, Factors::BYTES), block);
            block.scale /= BLOCK as f32 * libm::sqrtf(job.dim as f32);
        }
    }
}

/// Fetches a slab's worth of lines.
#[inline(always)]
fn prefetch_slab<I: Isa>(isa: I, lines: *const Line) {
    for line in 0..KEY_LINES {
        isa.prefetch(lines.wrapping_add(line).cast());
    }
}

/// The unscaled integer dot products of each block with `V` vectors of a slab.
#[inline(always)]
fn multiply<I: Isa, const V: usize, const R: usize>(
    isa: I,
    factors: Factors,
    (slab, first_vector): (&[Line], usize),
    blocks: [&Block; R],
) -> [[I::Sums; V]; R] {
    let slab: &Slab = bytemuck::cast_ref(slab.first_chunk::<SLAB_LINES>().expect("a slab is whole"));
    let mut sums = [[isa.start_sums(factors, 0); V]; R];
    for r in 0..if I::CENTRES_BYTES || !factors.has_signed_rows { 0 } else { R } {
        sums[r] = [isa.start_sums(factors, blocks[r].starts[0]); V];
    }
    add_products(
        isa,
        factors,
        0,
        blocks,
        &mut sums,
        #[inline(always)]
        |step, v| {
            let codes = isa.load_codes(&slab[step][(first_vector + v) & 1]);
            if factors.has_signed_rows { isa.centre(codes) } else { codes }
        },
    );
    sums
}

#[inline(always)]
fn load_scales<I: Isa>(isa: I, line: &Line, vector: usize) -> I::Floats {
    isa.load_bf16(&bytemuck::cast(line.as_chunks::<{ 2 * LANES }>().0[vector & 1]))
}

/// A number for each key of a split, as `[page, vector]`.
type Scores = [[[f32; LANES]; 2]; SPLIT_PAGES];

/// Attends `R` queries to one KV split. Returns their softmax statistics, and fills `weighted` with their values.
#[inline(always)]
pub fn attend_split<I: Isa, const V: usize, const R: usize>(
    isa: I,
    job: AttentionJob,
    split: &KvSplit<R>,
    queries: &[Block],
    scores: &mut [f32],
    weighted: &mut [f32],
) -> [Softmax; R] {
    let (groups, mut weights) = (job.dim.div_ceil(BLOCK), [[Block::ZERO; R]; SPLIT_PAGES]);
    let scores: &mut [Scores; R] =
        bytemuck::cast_slice_mut(&mut scores[..R * SPLIT_KEYS]).first_chunk_mut().expect("there is room");
    score::<I, V, R>(isa, split, groups, queries, scores);
    let softmaxes = weigh(isa, split, scores, &mut weights);
    add_values::<I, V, R>(isa, split, job.first_value_group()..groups, &weights, weighted);
    softmaxes
}

/// The keys and the values of each page that some query sees.
#[inline(always)]
fn pages<'a, const R: usize>(split: &KvSplit<'a, R>) -> impl Iterator<Item = (&'a [Line], &'a [Line])> {
    let pages = split.pages.iter().zip(split.values).take(split.keys.div_ceil(KEYS_PER_PAGE));
    pages.map(|(keys, values)| (bytemuck::cast_slice(keys), bytemuck::cast_slice(values)))
}

#[inline(always)]
fn score<I: Isa, const V: usize, const R: usize>(
    isa: I,
    split: &KvSplit<R>,
    groups: usize,
    queries: &[Block],
    scores: &mut [Scores; R],
) {
    let queries: [&[Block]; R] = core::array::from_fn(|r| &queries[(split.first + r) * groups..][..groups]);
    for (page, (keys, values)) in (0..SPLIT_PAGES).zip(pages(split)) {
        for r in 0..R {
            scores[r][page] = [[0.0; LANES]; 2];
        }
        for (group, keys) in (0..groups).zip(keys.chunks_exact(KEY_LINES)) {
            let blocks = core::array::from_fn(|r| &queries[r][group]);
            if split.prefetches {
                prefetch_slab(isa, values.as_ptr().wrapping_add(group * SLAB_LINES));
            }
            for first_vector in (0..2).step_by(V) {
                let sums = multiply::<I, V, R>(isa, Factors::BYTES, (&keys[1..], first_vector), blocks);
                for v in 0..V {
                    let scales = load_scales(isa, &keys[0], first_vector + v);
                    for r in 0..R {
                        let score = &mut scores[r][page][(first_vector + v) & 1];
                        let scale = isa.mul(scales, isa.splat(blocks[r].scale));
                        isa.store(isa.mul_add(isa.finish_sums(sums[r][v]), scale, isa.load(score)), score);
                    }
                }
            }
        }
    }
}

/// Turns scores into softmax weights times the values' scales, and quantizes them. Each of the steps has a loop of its
/// own, since one long chain of them would leave the core waiting.
#[inline(always)]
fn weigh<I: Isa, const R: usize>(
    isa: I,
    split: &KvSplit<R>,
    scores: &mut [Scores; R],
    weights: &mut [[Block; R]; SPLIT_PAGES],
) -> [Softmax; R] {
    let (count, mut softmaxes) = (split.keys.div_ceil(KEYS_PER_PAGE).min(SPLIT_PAGES), [Softmax::EMPTY; R]);
    for r in 0..R {
        let largest = mask(isa, scores[r][..count].as_flattened_mut().as_flattened_mut(), split.visible[r].clone());
        // With no key to see, each weight comes out as zero.
        softmaxes[r].max_score = if split.visible[r].is_empty() { 0.0 } else { largest };
    }
    let mut totals = [isa.splat(0.0); R];
    for (page, (_, values)) in (0..SPLIT_PAGES).zip(pages(split)) {
        let scales = [load_scales(isa, &values[0], 0), load_scales(isa, &values[0], 1)];
        for r in 0..R {
            for v in 0..2 {
                let score = &mut scores[r][page][v];
                let weight = coarse_exp(isa, isa.sub(isa.load(score), isa.splat(softmaxes[r].max_score)));
                totals[r] = isa.add(totals[r], weight);
                isa.store(isa.mul(weight, scales[v]), score);
            }
        }
    }
    let mut inverses = [[0.0; SPLIT_PAGES]; R];
    for r in 0..R {
        softmaxes[r].sum_exp = isa.reduce_sum(totals[r]);
        for page in 0..count {
            inverses[r][page] = isa.reduce_max(isa.max(isa.load(&scores[r][page][0]), isa.load(&scores[r][page][1])));
            weights[page][r].scale = inverses[r][page] * (1.0 / 127.0);
        }
    }
    for inverse in inverses.as_flattened_mut() {
        // The floor keeps it finite.
        *inverse = 127.0 / inverse.max(1e-30);
    }
    for page in 0..count {
        for r in 0..R {
            let (inverse, [first, second]) = (isa.splat(inverses[r][page]), &scores[r][page]);
            let codes: &mut [[i8; LANES]; 2] = bytemuck::cast_mut(&mut weights[page][r].fours);
            isa.store_i8(isa.mul(isa.load(first), inverse), &mut codes[0]);
            isa.store_i8(isa.mul(isa.load(second), inverse), &mut codes[1]);
        }
    }
    softmaxes
}

#[inline(always)]
fn add_values<I: Isa, const V: usize, const R: usize>(
    isa: I,
    split: &KvSplit<R>,
    Range { start: first_group, end: groups }: Range<usize>,
    weights: &[[Block; R]; SPLIT_PAGES],
    weighted: &mut [f32],
) {
    let weighted: &mut [[[f32; LANES]; 2]] = bytemuck::cast_slice_mut(&mut weighted[..R * groups * BLOCK]);
    weighted.fill([[0.0; LANES]; 2]);
    for (page, (weights, (_, values))) in weights.iter().zip(pages(split)).enumerate() {
        let next = split.pages.get(SPLIT_PAGES + page).filter(|next| split.prefetches && !next.is_empty());
        for (group, values) in (first_group..groups).zip(values[1..].chunks_exact(SLAB_LINES)) {
            if let Some(next) = next {
                prefetch_slab(isa, next.as_ptr().cast::<Line>().wrapping_add(group * KEY_LINES));
            }
            for first_vector in (0..2).step_by(V) {
                let factors = Factors { has_signed_rows: false, ..Factors::BYTES };
                let sums = multiply::<I, V, R>(isa, factors, (values, first_vector), weights.each_ref());
                for r in 0..R {
                    // SAFETY: each of the rows has so many groups.
                    let totals = unsafe { weighted.get_unchecked_mut(r * groups + group) };
                    for v in 0..V {
                        let (total, scale) = (&mut totals[(first_vector + v) & 1], isa.splat(weights[r].scale));
                        isa.store(isa.mul_add(isa.finish_sums(sums[r][v]), scale, isa.load(total)), total);
                    }
                }
            }
        }
    }
}
