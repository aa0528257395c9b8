//! The tile for quantized weights. Each group of columns gives an exact integer sum, which is scaled and added to
//! the output in column order.

use crate::isa::Isa;
use crate::layout::{LINE, fields};
use crate::multiply::{Ahead, Tile, Weights, load_floats};
use crate::{BLOCK, Block, Codes, LANES, Layout};

#[derive(Clone, Copy)]
pub struct IntegerTile<const BITS: usize, const AFFINE: bool, const SUBS: bool>;

/// Repeats `body` for each listed value. A plain loop this large is not always unrolled, and then its sums leave
/// their registers.
macro_rules! unrolled {
    ($name:ident in [$($value:literal),*] $body:block) => {$({
        let $name: usize = $value;
        $body
    })*};
}

impl<const BITS: usize, const AFFINE: bool, const SUBS: bool> Tile for IntegerTile<BITS, AFFINE, SUBS> {
    type Input = Block;

    #[inline(always)]
    fn run<I: Isa, const V: usize, const R: usize>(
        isa: I,
        Weights { panel, bytes, first_vector }: Weights,
        rows: [&[Block]; R],
        mut ahead: Ahead,
    ) -> [[I::Floats; V]; R] {
        let Layout::Codes(stored) = panel.layout else { panic!("an integer tile takes codes") };
        let codes =
            Codes::fixed(BITS, AFFINE, SUBS).unwrap_or(Codes { bits: BITS, affine: AFFINE, sub_span: None, ..stored });
        assert!(codes == stored && bytes.len() == panel.size && first_vector + V <= 2);
        assert!(rows.iter().all(|row| row.len() >= panel.cols / BLOCK));
        let first_vector = if V == 2 { 0 } else { first_vector };

        let mut products = [[isa.splat(0.0); V]; R];
        let mut column = 0;
        for span in bytes.chunks_exact(codes.span_size()) {
            for in_span in 0..codes.span / BLOCK {
                // SAFETY: each row was checked to have a block for each of the panel's.
                let inputs = core::array::from_fn(|r| unsafe { rows[r].get_unchecked(column) });
                let block = WeightBlock { codes, span, start: codes.block_start(in_span), first_vector };
                let size = codes.block_start(1) - if in_span == 0 { 0 } else { codes.block_start(0) };
                ahead.fetch(isa, span.as_ptr().wrapping_add(codes.block_start(in_span + 1) - size), size);
                unrolled!(group in [0, 1] {
                    if group < BLOCK / codes.group() {
                        block.add_group::<I, BITS, V, R>(isa, group, inputs, &mut products);
                    }
                });
                column += 1;
            }
        }
        products
    }
}

/// `start` is that of a block in `span`, which is a whole span of `codes`.
#[derive(Clone, Copy)]
struct WeightBlock<'a> {
    codes: Codes,
    span: &'a [u8],
    start: usize,
    first_vector: usize,
}

impl WeightBlock<'_> {
    #[inline(always)]
    fn add_group<I: Isa, const BITS: usize, const V: usize, const R: usize>(
        self,
        isa: I,
        group: usize,
        inputs: [&Block; R],
        products: &mut [[I::Floats; V]; R],
    ) {
        let steps = self.codes.group() / 4;
        let mut sums = [[isa.start_sums(0); V]; R];
        for r in 0..R {
            sums[r] = [isa.start_sums(inputs[r].starts[group]); V];
        }
        unrolled!(count in [0, 1, 2, 3, 4, 5, 6, 7] {
            if count < steps {
                let step = group * steps + count;
                let mut codes = [self.step_codes::<I, BITS>(isa, step, 0); V];
                for v in 1..V {
                    codes[v] = self.step_codes::<I, BITS>(isa, step, v);
                }
                for r in 0..R {
                    for v in 0..V {
                        sums[r][v] = isa.dot::<BITS>(sums[r][v], codes[v], inputs[r].fours[step], count);
                    }
                }
            }
        });
        let (mut scales, mut biases) = ([isa.splat(0.0); V], [isa.splat(0.0); V]);
        for v in 0..V {
            scales[v] = self.factor(isa, 0, group, v);
            if self.codes.affine {
                biases[v] = self.factor(isa, 1, 1, v);
            }
        }
        for r in 0..R {
            for v in 0..V {
                let scale = isa.mul(scales[v], isa.splat(inputs[r].scale));
                products[r][v] = isa.mul_add(isa.finish_sums::<BITS>(sums[r][v]), scale, products[r][v]);
                if self.codes.affine {
                    products[r][v] = isa.mul_add(biases[v], isa.splat(inputs[r].total), products[r][v]);
                }
            }
        }
    }

    /// The codes of the four columns at `step`.
    #[inline(always)]
    fn step_codes<I: Isa, const BITS: usize>(self, isa: I, step: usize, v: usize) -> I::Codes {
        // SAFETY: a block starts with `BITS` lines for each of two vectors, and bytes need no alignment.
        let lines = unsafe { &*self.span.as_ptr().add(self.start).cast::<[[[u8; LINE]; 2]; BITS]>() };
        let ((low, high), vector) = (fields(BITS, step), (self.first_vector + v) & 1);
        let codes = isa.field(isa.load_codes(&lines[low.line][vector]), low.width, low.at, low.shift);
        match high {
            Some(high) => {
                isa.or(codes, isa.field(isa.load_codes(&lines[high.line][vector]), high.width, high.at, high.shift))
            }
            None => codes,
        }
    }

    /// The span's scales (`part` 0) or biases (1), times one half of the block's sub-factors if it has any.
    #[inline(always)]
    fn factor<I: Isa>(self, isa: I, part: usize, sub_part: usize, v: usize) -> I::Floats {
        let (span, vector) = (self.span.as_ptr(), self.first_vector + v);
        // SAFETY: a span starts with two vectors of each part that its codes have.
        let outer = unsafe { load_floats(isa, self.codes.float, span, 2 * part + vector) };
        if self.codes.sub_span.is_none() {
            return outer;
        }
        // SAFETY: such a block ends with four vectors of sub-factors.
        let subs = unsafe { &*span.add(self.start + self.codes.lines_size() + (2 * sub_part + vector) * LANES).cast() };
        isa.mul(outer, isa.load_i8(subs))
    }
}
