//! The int8 matmul microkernel for quantized weights. Each sub-block gives an exact integer sum, which is scaled and
//! added to the output in column order.

use super::{Prefetch, Tile, Weights, load_floats};
use crate::codes::{KINDS, as_kind, fields};
use crate::dot::{add_products, read_in_order};
use crate::isa::Isa;
use crate::sizes::LINE;
use crate::{BLOCK, Block, Codes, LANES, Layout, Levels, SubScales};

#[derive(Clone, Copy)]
pub struct IntegerTile<const KIND: usize>;

impl<const KIND: usize> Tile for IntegerTile<KIND> {
    type Input = Block;

    #[inline(always)]
    fn run<I: Isa, const V: usize, const R: usize>(
        isa: I,
        Weights { panel, bytes, first_vector }: Weights,
        rows: [&[Block]; R],
        mut prefetch: Prefetch,
    ) -> [[I::Floats; V]; R] {
        let Layout::Codes(stored) = panel.layout else { panic!("an integer tile takes codes") };
        let codes = as_kind(const { KINDS[KIND] }, stored);
        assert!(codes == stored && bytes.len() == panel.size && first_vector + V <= 2);
        assert!(rows.iter().all(|row| row.len() >= panel.cols / BLOCK));
        let first_vector = if V == 2 { 0 } else { first_vector };

        let levels = if let Levels::Table(table) = codes.levels { *table } else { [0; 16] };
        let table = isa
            .load_table(&(u128::from_ne_bytes(bytemuck::cast(levels)) ^ u128::from_ne_bytes([0x80; 16])).to_ne_bytes());

        let mut products = [[isa.splat(0.0); V]; R];
        let mut column = 0;
        for group in bytes.chunks_exact(codes.group_bytes()) {
            for in_group in 0..codes.group_size / BLOCK {
                // SAFETY: each row was checked to have a block for each of the panel's.
                let inputs = core::array::from_fn(|r| unsafe { rows[r].get_unchecked(column) });
                let block = WeightBlock { codes, table, group, start: codes.block_start(in_group), first_vector };
                let size = codes.block_start(1) - if in_group == 0 { 0 } else { codes.block_start(0) };
                prefetch.fetch(isa, group.as_ptr().wrapping_add(codes.block_start(in_group + 1) - size), size);
                unrolled!(sub_block in [0, 1] {
                    if sub_block < BLOCK / codes.sub_block_size() {
                        block.add_sub_block::<V, R>(isa, sub_block, inputs, &mut products);
                    }
                });
                column += 1;
            }
        }
        products
    }
}

/// One block of weights. `group` holds the bytes of a whole quantization group, and `start` is the block's offset
/// there.
#[derive(Clone, Copy)]
struct WeightBlock<'a, I: Isa> {
    codes: Codes,
    /// The levels raised by 128, if there is a table.
    table: I::Codes,
    group: &'a [u8],
    start: usize,
    first_vector: usize,
}

impl<I: Isa> WeightBlock<'_, I> {
    #[inline(always)]
    fn add_sub_block<const V: usize, const R: usize>(
        self,
        isa: I,
        sub_block: usize,
        inputs: [&Block; R],
        products: &mut [[I::Floats; V]; R],
    ) {
        let (bits, has_totals) = (self.codes.factor_bits(), matches!(self.codes.sub_scales, SubScales::NibbleHalves));
        let (steps, mut starts) = (self.codes.sub_block_size() / 4, [0; R]);
        for r in 0..R {
            starts[r] =
                if self.codes.is_affine() && (bits < 8 || !I::CENTRES_BYTES) { 0 } else { inputs[r].starts[sub_block] };
        }
        let sums: [[_; V]; R] = add_products(
            isa,
            bits,
            sub_block * steps..(sub_block + 1) * steps,
            inputs,
            starts,
            #[inline(always)]
            |step, v| self.step_codes(isa, step, v),
        );
        let (mut scales, mut biases) = ([isa.splat(0.0); V], [isa.splat(0.0); V]);
        for v in 0..V {
            scales[v] = self.factor(isa, 0, sub_block, v);
            if self.codes.is_affine() {
                biases[v] = self.factor(isa, 1, sub_block, v);
            }
        }
        for r in 0..R {
            let scale = isa.splat(read_in_order(&inputs[r].scale));
            for v in 0..V {
                products[r][v] = isa.mul_add(isa.finish_sums(sums[r][v]), isa.mul(scales[v], scale), products[r][v]);
            }
            if self.codes.is_affine() {
                let total = if has_totals {
                    f32::from_bits(read_in_order(&inputs[r].starts[sub_block]) as u32)
                } else {
                    read_in_order(&inputs[r].total)
                };
                for v in 0..V {
                    products[r][v] = isa.mul_add(biases[v], isa.splat(total), products[r][v]);
                }
            }
        }
    }

    /// The codes of the four columns at `step`.
    #[inline(always)]
    fn step_codes(self, isa: I, step: usize, v: usize) -> I::Codes {
        let (low, high) = fields(self.codes.bits, step);
        let codes = isa.field(self.line(isa, low.line, v), low.width, low.at, low.shift);
        match (high, self.codes.levels) {
            (Some(high), _) => isa.or(codes, isa.field(self.line(isa, high.line, v), high.width, high.at, high.shift)),
            (None, Levels::Table(_)) => isa.look_up(self.table, codes),
            (None, _) => codes,
        }
    }

    #[inline(always)]
    fn line(self, isa: I, line: usize, v: usize) -> I::Codes {
        // SAFETY: a block starts with a line of each of two vectors for each bit, and bytes need no alignment.
        isa.load_codes(unsafe {
            &*self.group.as_ptr().add(self.start + (2 * line + self.first_vector + v) * LINE).cast()
        })
    }

    /// A sub-block's scales (`part` 0) or biases (1): those of its group, times its own sub-block scales.
    #[inline(always)]
    fn factor(self, isa: I, part: usize, sub_block: usize, v: usize) -> I::Floats {
        let (group, vector) = (self.group.as_ptr(), self.first_vector + v);
        // SAFETY: a group starts with two vectors of each part that its codes have.
        let outer = unsafe { load_floats(isa, self.codes.float, group, 2 * part + vector) };
        let byte = match self.codes.sub_scales {
            SubScales::None => return outer,
            SubScales::Whole => part,
            _ => sub_block,
        };
        // SAFETY: such a block ends with four vectors of sub-block scales.
        let sub_scales: &[u8; LANES] =
            unsafe { &*group.add(self.start + self.codes.lines_size() + (2 * byte + vector) * LANES).cast() };
        match self.codes.sub_scales {
            SubScales::Fp8Halves => isa.mul(isa.mul(outer, isa.splat(256.0)), isa.load_fp8(sub_scales)),
            SubScales::NibbleHalves if part == 0 => isa.mul(outer, isa.load_nibbles(sub_scales, 0)),
            SubScales::NibbleHalves => isa.mul(isa.sub(isa.splat(0.0), outer), isa.load_nibbles(sub_scales, 4)),
            _ => isa.mul(outer, isa.load_i8(bytemuck::cast_ref(sub_scales))),
        }
    }
}
