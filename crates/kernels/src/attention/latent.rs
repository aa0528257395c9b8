//! A latent cache (MLA), whose pages hold only keys. A key's latent is its value too, so a split's values are made by
//! transposing its keys, once for all of a job's queries.
//!
//! In 8 bits, the latent's groups share one scale, as a value's do. They are rotated as keys are, so a result is too.

use super::float16::narrow;
use super::int8::{KEY_LINES, Line, NAN, SLAB_LINES, hadamard, largest, round_up, store_key};
use super::job::KEYS_PER_PAGE;
use crate::isa::Isa;
use crate::math::load_at;
use crate::{BLOCK, LANES};

#[inline(always)]
pub fn store_f16<I: Isa>(isa: I, key: &[f32], token: usize, head: &mut [u16]) {
    for (start, lines) in (0..).step_by(LANES).zip(head.as_chunks_mut::<KEYS_PER_PAGE>().0.chunks_mut(LANES)) {
        lines.iter_mut().zip(narrow(isa, load_at(isa, key, start))).for_each(|(line, bits)| line[token] = bits);
    }
}

#[inline(always)]
pub fn store_int8<I: Isa>(isa: I, key: &[f32], first_group: usize, token: usize, head: &mut [u16]) {
    let (lines, mut of_latent): (&mut [Line], f32) = (bytemuck::cast_slice_mut(head), 0.0);
    for start in (first_group * BLOCK..key.len()).step_by(BLOCK) {
        of_latent = of_latent.max(largest(isa, &hadamard(isa, key, start)));
    }
    for (group, lines) in lines.chunks_mut(KEY_LINES).enumerate() {
        let rotated = &hadamard(isa, key, group * BLOCK);
        let (bits, scale) = round_up(if group < first_group { largest(isa, rotated) } else { of_latent } / 127.0);
        let is_finite = rotated.iter().fold(true, |all, value| all & value.is_finite());
        store_key(isa, rotated, (if is_finite { bits } else { NAN }, scale), token, lines);
    }
}

/// Earlier tokens multiply a value by zero, so a NaN becomes zero. It stays in the key, which they mask.
#[inline(always)]
fn finite(bits: u16, exponent: u16) -> u16 {
    if bits & exponent == exponent { 0 } else { bits }
}

#[inline(always)]
pub fn values_f16(keys: &[u16], first_group: usize, values: &mut [u16]) {
    const SQUARE: usize = BLOCK * KEYS_PER_PAGE;
    /// Five of these perfect shuffles transpose a square of 32, and each is a few vector interleaves.
    #[inline(always)]
    fn shuffle(from: &[u16; SQUARE], to: &mut [u16; SQUARE]) {
        for (at, pair) in to.as_chunks_mut().0.iter_mut().enumerate() {
            *pair = [from[at], from[SQUARE / 2 + at]];
        }
    }
    let mut other = [0; SQUARE];
    for (keys, values) in keys[first_group * SQUARE..].chunks(SQUARE).zip(values.as_chunks_mut::<SQUARE>().0) {
        other.iter_mut().zip(keys).for_each(|(value, &key)| *value = finite(key, 0x7C00));
        other[keys.len()..].fill(0);
        for _ in 0..2 {
            shuffle(&other, values);
            shuffle(values, &mut other);
        }
        shuffle(&other, values);
    }
}

#[inline(always)]
pub fn values_int8(keys: &[u16], first_group: usize, values: &mut [u16]) {
    let keys = &bytemuck::cast_slice::<_, Line>(keys)[first_group * KEY_LINES..];
    let (scales, slabs) = bytemuck::cast_slice_mut::<_, Line>(values).split_at_mut(1);
    let words = scales[0].as_chunks_mut().0.iter_mut().zip(keys[0].as_chunks().0);
    words.for_each(|(scale, &key)| *scale = finite(u16::from_le_bytes(key), 0x7F80).to_le_bytes());
    for (keys, values) in keys.chunks_exact(KEY_LINES).zip(slabs.chunks_exact_mut(SLAB_LINES)) {
        // Both are 8 by 8 squares of four tokens by four dimensions.
        let keys: &[[[u8; 16]; 8]] = bytemuck::cast_slice(&keys[1..]);
        let values: &mut [[[u8; 16]; 8]] = bytemuck::cast_slice_mut(values);
        for dimensions in 0..8 {
            for tokens in 0..8 {
                let square = keys[dimensions][tokens];
                for at in 0..16 {
                    values[tokens][dimensions][at] = square[at % 4 * 4 + at / 4] ^ 0x80;
                }
            }
        }
    }
}

#[inline(always)]
pub fn rotate_back<I: Isa>(isa: I, values: &mut [f32]) {
    for block in values.as_chunks_mut::<BLOCK>().0 {
        let rotated = hadamard(isa, block, 0);
        block.iter_mut().zip(rotated).for_each(|(value, rotated)| *value = rotated / BLOCK as f32);
    }
}
