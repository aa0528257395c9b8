//! Dynamic int8 quantization of activations, in blocks of 32 within a row, like ggml's Q8_1.

use bytemuck::{Pod, Zeroable};

use crate::isa::{Factors, Isa};
use crate::math::load_at;
use crate::{BLOCK, Codes, Kernels, LANES};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Block {
    /// The 32 signed bytes, four to a word.
    pub(crate) fours: [i32; BLOCK / 4],
    pub(crate) scale: f32,
    /// The sum of the block's values, which a weight's bias multiplies.
    pub(crate) total: f32,
    /// The initial value of each sub-block's integer sum, which cancels the weights' zero point. Affine codes have no
    /// zero point, so with two sub-blocks these hold the bits of each one's `total` instead.
    pub(crate) starts: [i32; 2],
}

impl Block {
    pub(crate) const ZERO: Self = Self { fours: [0; BLOCK / 4], scale: 0.0, total: 0.0, starts: [0; 2] };
}

/// The correction terms that activation blocks need for one kind of weights. Weights of equal format can share an
/// input.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct InputFormat {
    zero: i32,
    two_sub_blocks: bool,
    two_totals: bool,
    /// Whether a start is two 16-bit words: one for the first two columns of each four, and one for the others.
    starts_in_words: bool,
}

impl InputFormat {
    #[inline(always)]
    pub(crate) fn of<I: Isa>(_: I, factors: Factors) -> Self {
        let (zero, two_sub_blocks) = (factors.zero::<I>(), factors.steps < BLOCK / 4);
        let (two_totals, starts_in_words) =
            (two_sub_blocks && !factors.is_centred, I::SUMS_IN_WORDS && factors.starts_in_words());
        Self { zero, two_sub_blocks, two_totals, starts_in_words }
    }
}

impl Kernels {
    pub fn input_format(self, codes: Codes) -> InputFormat {
        with_isa!(self, |isa| InputFormat::of(isa, codes.factors()))
    }

    pub fn quantize(self, values: &[f32], format: InputFormat, out: &mut [Block]) {
        assert_eq!(values.len(), out.len() * BLOCK);
        vectorized!(self, |isa| {
            for (values, block) in values.as_chunks::<BLOCK>().0.iter().zip(out) {
                quantize_block(isa, [load_at(isa, values, 0), load_at(isa, values, LANES)], format, block);
            }
        })
    }

    /// Quantizes the error that `quantize` left in `blocks`. The two together have about 16 bits of precision.
    pub fn quantize_remainder(self, values: &[f32], blocks: &[Block], format: InputFormat, out: &mut [Block]) {
        assert!(values.len() == blocks.len() * BLOCK && out.len() == blocks.len());
        vectorized!(self, |isa| {
            for ((values, block), out) in values.as_chunks::<BLOCK>().0.iter().zip(blocks).zip(out) {
                let kept: &[i8; BLOCK] = bytemuck::cast_ref(&block.fours);
                let lost: [f32; BLOCK] = core::array::from_fn(|i| values[i] - block.scale * f32::from(kept[i]));
                quantize_block(isa, [load_at(isa, &lost, 0), load_at(isa, &lost, LANES)], format, out);
            }
        })
    }
}

#[inline(always)]
pub(crate) fn quantize_block<I: Isa>(isa: I, [a, b]: [I::Floats; 2], format: InputFormat, block: &mut Block) {
    let largest = isa.reduce_max(isa.max(isa.max(a, b), isa.sub(isa.splat(0.0), isa.min(a, b))));
    // The floor keeps the inverse finite. A block below it is as good as zero.
    let inverse = isa.splat(127.0 / largest.max(1e-30));
    let [first, second] = bytemuck::cast_mut::<_, [[i8; LANES]; 2]>(&mut block.fours);
    let sums = [isa.store_i8(isa.mul(a, inverse), first), isa.store_i8(isa.mul(b, inverse), second)];
    let sum = sums[0] + sums[1];
    block.scale = largest * (1.0 / 127.0);
    block.total = block.scale * sum as f32;
    block.starts = match format.two_totals {
        true => [(block.scale * sums[0] as f32).to_bits() as i32, (block.scale * sums[1] as f32).to_bits() as i32],
        false => [-format.zero * if format.two_sub_blocks { sums[0] } else { sum }, -format.zero * sums[1]],
    };
    if I::SUMS_IN_WORDS && format.starts_in_words {
        let mut pairs = [[0i16; 2]; 2];
        for (step, four) in bytemuck::cast::<_, [[i8; 4]; BLOCK / 4]>(block.fours).into_iter().enumerate() {
            for pair in 0..2 {
                pairs[step / 4][pair] += i16::from(four[2 * pair]) + i16::from(four[2 * pair + 1]);
            }
        }
        if !format.two_sub_blocks {
            pairs[0] = [pairs[0][0] + pairs[1][0], pairs[0][1] + pairs[1][1]];
        }
        let start = |sum: i16| sum.wrapping_mul(-format.zero as i16);
        block.starts = bytemuck::cast([start(pairs[0][0]), start(pairs[0][1]), start(pairs[1][0]), start(pairs[1][1])]);
    }
}
