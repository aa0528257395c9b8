//! Attention over an int8 KV cache, with integer dot products.
//!
//! A head's part of a page holds, for each 32 dimensions, its keys' scales and a slab of keys. Then come the values'
//! scales, one for each token, and a slab of values for each 32 dimensions. Queries are quantized as activations are.
//! So are the softmax weights, once the values' scales are folded in.
//!
//! Keys often have a few outlier dimensions, so keys and queries both get a Hadamard rotation that spreads them.

use core::ops::Range;

use super::job::{AttentionJob, KEYS_PER_PAGE, KvSplit, SPLIT_KEYS, SPLIT_PAGES};
use super::softmax::{Softmax, softmax_weights};
use crate::activations::quantize_block;
use crate::dot::add_products;
use crate::isa::{Factors, Isa};
use crate::math::load_at;
use crate::sizes::LINE;
use crate::{BLOCK, Block, InputFormat, LANES};

/// 32 by 32 codes, raised by 128, as `[step, vector, lane, byte]`. A key's lanes are tokens, and a value's dimensions.
type Slab = [[Line; 2]; 8];
type Line = [u8; LINE];
const SLAB_LINES: usize = 16;
/// A line of bf16 scales, and a slab.
const KEY_LINES: usize = 1 + SLAB_LINES;

pub const fn head_len(dim: usize) -> usize {
    (dim.div_ceil(BLOCK) * (KEY_LINES + SLAB_LINES) + 1) * LINE / size_of::<u16>()
}

/// The least bf16 that is no less than a positive number, as its bits and its value.
#[inline(always)]
fn round_up(scale: f32) -> (u16, f32) {
    // A NaN takes the floor too.
    let bits = (if scale >= 1e-30 { scale.min(1e38) } else { 1e-30 }.to_bits() + 0xFFFF) >> 16;
    (bits as u16, f32::from_bits(bits << 16))
}

/// The Hadamard transform of a block. It multiplies the product of two blocks by `BLOCK`.
#[inline(always)]
fn hadamard<I: Isa>(isa: I, values: &[f32], start: usize) -> [f32; BLOCK] {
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
fn largest<I: Isa>(isa: I, values: &[f32]) -> f32 {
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
    let mut raised: [u8; BLOCK] = bytemuck::cast(signed);
    for code in &mut raised {
        *code ^= 0x80;
    }
    raised
}

#[inline(always)]
pub fn store<I: Isa>(isa: I, key: &[f32], value: &[f32], token: usize, head: &mut [u16]) {
    const NAN: u16 = 0x7FC0;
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
        keys[0].as_chunks_mut().0[token] = (if is_finite { bits } else { NAN }).to_le_bytes();
        let fours = keys[1..].as_flattened_mut().as_chunks_mut::<4>().0;
        for (step, four) in codes(isa, key, 0, scale).as_chunks().0.iter().enumerate() {
            fours[step * KEYS_PER_PAGE + token] = *four;
        }
        let fours = &mut values.as_flattened_mut().as_chunks_mut::<4>().0[token / 4 * BLOCK..][..BLOCK];
        for (four, code) in fours.iter_mut().zip(codes(isa, value, columns.start, value_scale)) {
            four[token % 4] = code;
        }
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
    for r in 0..if I::CENTRES_BYTES { 0 } else { R } {
        sums[r] = [isa.start_sums(factors, blocks[r].starts[0]); V];
    }
    add_products(
        isa,
        factors,
        0,
        blocks,
        &mut sums,
        #[inline(always)]
        |step, v| isa.centre(isa.load_codes(&slab[step][(first_vector + v) & 1])),
    );
    sums
}

#[inline(always)]
fn load_scales<I: Isa>(isa: I, line: &Line, vector: usize) -> I::Floats {
    isa.load_bf16(&bytemuck::cast(line.as_chunks::<{ 2 * LANES }>().0[vector & 1]))
}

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
    let (groups, page_count) = (job.dim.div_ceil(BLOCK), split.keys.div_ceil(KEYS_PER_PAGE));
    let lines = |page: usize| -> &[Line] { bytemuck::cast_slice(split.pages[page]) };
    let queries: [&[Block]; R] = core::array::from_fn(|r| &queries[(split.first + r) * groups..][..groups]);
    let vectors = &mut scores.as_chunks_mut::<LANES>().0.as_chunks_mut::<{ SPLIT_KEYS / LANES }>().0[..R];
    vectors.as_flattened_mut().fill([0.0; LANES]);
    for page in 0..page_count {
        let (keys, values) = lines(page).split_at(groups * KEY_LINES);
        for (group, keys) in keys.chunks_exact(KEY_LINES).enumerate() {
            let blocks = core::array::from_fn(|r| &queries[r][group]);
            if split.prefetches {
                prefetch_slab(isa, values.as_ptr().wrapping_add(group * SLAB_LINES));
            }
            for first_vector in (0..2).step_by(V) {
                let sums = multiply::<I, V, R>(isa, Factors::BYTES, (&keys[1..], first_vector), blocks);
                for v in 0..V {
                    let scales = load_scales(isa, &keys[0], first_vector + v);
                    for r in 0..R {
                        let score = &mut vectors[r][(2 * page + first_vector + v) % (SPLIT_KEYS / LANES)];
                        let scale = isa.mul(scales, isa.splat(blocks[r].scale));
                        isa.store(isa.mul_add(isa.finish_sums(sums[r][v]), scale, isa.load(score)), score);
                    }
                }
            }
        }
    }

    let (mut softmaxes, mut weights) = ([Softmax::EMPTY; R], [[Block::ZERO; R]; SPLIT_PAGES]);
    for r in (0..R).filter(|&r| !split.visible[r].is_empty()) {
        softmaxes[r] = softmax_weights(isa, vectors[r][..2 * page_count].as_flattened_mut(), split.visible[r].clone());
        for page in 0..page_count {
            let (scales, mut scaled) = (&lines(page)[groups * KEY_LINES], [isa.splat(0.0); 2]);
            for v in 0..2 {
                scaled[v] = isa.mul(isa.load(&vectors[r][2 * page + v]), load_scales(isa, scales, v));
            }
            quantize_block(isa, scaled, InputFormat::of(isa, Factors::BYTES), &mut weights[page][r]);
        }
    }

    let weighted = &mut weighted.as_chunks_mut::<LANES>().0[..R * 2 * groups];
    weighted.fill([0.0; LANES]);
    for page in 0..page_count {
        let next = split.pages.get(SPLIT_PAGES + page).filter(|next| split.prefetches && !next.is_empty());
        for (group, values) in lines(page)[groups * KEY_LINES + 1..].chunks_exact(SLAB_LINES).enumerate() {
            if let Some(next) = next {
                prefetch_slab(isa, next.as_ptr().cast::<Line>().wrapping_add(group * KEY_LINES));
            }
            for first_vector in (0..2).step_by(V) {
                let factors = Factors { has_signed_rows: false, ..Factors::BYTES };
                let sums = multiply::<I, V, R>(isa, factors, (values, first_vector), weights[page].each_ref());
                for r in 0..R {
                    for v in 0..V {
                        let (sum, scale) = (
                            &mut weighted[(r * groups + group) * 2 + first_vector + v],
                            isa.splat(weights[page][r].scale),
                        );
                        isa.store(isa.mul_add(isa.finish_sums(sums[r][v]), scale, isa.load(sum)), sum);
                    }
                }
            }
        }
    }
    softmaxes
}
