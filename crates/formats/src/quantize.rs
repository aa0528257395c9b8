//! Quantizes float weights to Q8_0 or Q4_0 as they are loaded.

use half::f16;

use crate::{BlockType, QuantRow, Scheme};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quant {
    Bits8,
    Bits4,
}

const BLOCK: usize = 32;

impl Quant {
    pub(crate) const fn block_type(self) -> BlockType {
        match self {
            Self::Bits8 => BlockType::Q8_0,
            Self::Bits4 => BlockType::Q4_0,
        }
    }

    pub const fn scheme(self) -> Scheme {
        self.block_type().scheme()
    }

    pub(crate) fn quantize(self, weights: &[f32], row: &mut QuantRow) {
        let zero = (1 << (self.scheme().bits - 1)) as f32;
        let outputs = row.codes.as_chunks_mut().0.iter_mut().zip(row.scales.as_chunks_mut().0);
        for (block, (codes, scale)) in weights.as_chunks().0.iter().zip(outputs) {
            *scale = f16::from_f32(quantize_block(block, zero, codes)).to_le_bytes();
        }
    }
}

/// Gives the largest weight the lowest code, which has no positive twin, then fits the scale by least squares.
fn quantize_block(weights: &[f32; BLOCK], zero: f32, codes: &mut [u8; BLOCK]) -> f32 {
    // Adding 2^23 rounds to an integer and leaves it in the low bits. Unlike `round`, it vectorizes everywhere.
    const ROUND: f32 = 8_388_608.0;
    let low = fold(*weights, |a, b| if a < b { a } else { b });
    let high = fold(*weights, |a, b| if a > b { a } else { b });
    let extreme = if high > -low { high } else { low };
    let inverse = if extreme.abs() < 1e-30 { 0.0 } else { -zero / extreme };
    let rounded = weights.map(|weight| (weight * inverse + zero).clamp(0.0, 2.0 * zero - 1.0) + ROUND);
    *codes = rounded.map(|value| value.to_bits() as u8);
    let levels = rounded.map(|value| value - ROUND - zero);
    let dot = |other: &[f32; BLOCK]| fold(std::array::from_fn(|i| levels[i] * other[i]), |a, b| a + b);
    dot(weights) / dot(&levels).max(1.0)
}

/// A pairwise reduction, which vectorizes where a running total would not.
#[inline(always)]
fn fold(mut values: [f32; BLOCK], combine: impl Fn(f32, f32) -> f32) -> f32 {
    for width in [16, 8, 4, 2, 1] {
        for i in 0..width {
            values[i] = combine(values[i], values[i + width]);
        }
    }
    values[0]
}
