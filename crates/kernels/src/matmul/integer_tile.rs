//! The int8 matmul microkernel for quantized weights.
//!
//! A block gives an exact integer sum, which includes its sub-block scales and is rounded to f32 once. Within a
//! quantization group those are scaled by their activations' scales and added in column order. The group's own scale
//! comes last, and then its bias.

use super::tile::{Line, SLICE_LINES, Slice, Source, Tile, Weights, load_floats};
use crate::codes::{Field, KINDS, as_kind, fields};
use crate::dot::{add_products, read_in_order};
use crate::isa::Isa;
use crate::sizes::LINE;
use crate::{BLOCK, Block, Codes, LANES, Layout, Levels, SubScales};

/// The steps of four columns in a block.
const STEPS: usize = BLOCK / 4;

#[derive(Clone, Copy)]
pub struct IntegerTile<const KIND: usize>;

impl<const KIND: usize> IntegerTile<KIND> {
    /// The first group of `weights`, which are checked to be whole groups of this kind.
    #[inline(always)]
    fn first_group<I: Isa>(isa: I, weights: Weights<'_>) -> Group<'_, I> {
        let Layout::Codes(stored) = weights.layout else { panic!("an integer tile takes codes") };
        let codes = as_kind(const { KINDS[KIND] }, stored);
        assert!(codes.group_size == stored.group_size && weights.cols.is_multiple_of(codes.group_size));
        assert!(weights.bytes.len() == weights.cols / codes.group_size * codes.group_bytes());
        let mut table = [0; 16];
        if let Levels::Table { levels, .. } = codes.levels {
            for code in 0..16 {
                table[code] = (i32::from(levels[code]) + codes.factors().zero::<I>()) as u8;
            }
        }
        Group { codes, table: isa.load_table(&table), bytes: weights.bytes, first_vector: weights.first_vector }
    }
}

impl<const KIND: usize> Tile for IntegerTile<KIND> {
    type Input = Block;
    const INPUT_COLS: usize = BLOCK;
    const SLICE_COLS: Option<usize> = if KINDS[KIND].0 < 8 { Some(SLICE_LINES / (2 * STEPS) * BLOCK) } else { None };

    #[inline(always)]
    fn expand<I: Isa>(isa: I, weights: Weights, slice: &mut Slice) {
        let first = Self::first_group(isa, Weights { first_vector: 0, ..weights });
        for bytes in weights.bytes.chunks_exact(first.codes.group_bytes()) {
            for block in 0..first.codes.group_size / BLOCK {
                unrolled!(step in [0, 1, 2, 3, 4, 5, 6, 7] {
                    for v in 0..2 {
                        let codes = Group { bytes, ..first }.unpack(isa, block, step, v);
                        isa.store_codes(codes, bytemuck::cast_mut(slice.push()));
                    }
                });
            }
        }
    }

    #[inline(always)]
    fn run<I: Isa, S: Source, const V: usize, const R: usize>(
        isa: I,
        weights: Weights,
        mut source: S,
        rows: [&[Block]; R],
        products: &mut [[I::Floats; V]; R],
    ) {
        assert!(weights.first_vector + V <= 2 && rows.iter().all(|row| row.len() >= weights.cols / BLOCK));
        assert!(!S::IS_EXPANDED || source.lines().len() >= weights.cols / BLOCK * 2 * STEPS);
        let first_vector = if V == 2 { 0 } else { weights.first_vector };
        let first = Self::first_group(isa, Weights { first_vector, ..weights });
        let (codes, blocks) = (first.codes, first.codes.group_size / BLOCK);
        for (index, bytes) in weights.bytes.chunks_exact(codes.group_bytes()).enumerate() {
            let group = Group { bytes, ..first };
            // SAFETY: each row was checked to have a block for each of the panel's.
            let inputs =
                |block: usize| core::array::from_fn(|r| unsafe { rows[r].get_unchecked(index * blocks + block) });
            let mut totals = [[isa.splat(0.0); V]; R];
            for block in 0..blocks {
                let size = codes.block_start(1) - if block == 0 { 0 } else { codes.block_start(0) };
                source.prefetch(isa, bytes.as_ptr().wrapping_add(codes.block_start(block + 1) - size), size);
                let expanded = source.lines().as_ptr().cast::<BlockLines>().wrapping_add(index * blocks + block);
                let inputs: [&Block; R] = inputs(block);
                let sums: [[_; V]; R] = group.block_sums(
                    isa,
                    block,
                    inputs,
                    #[inline(always)]
                    |step, v| match S::IS_EXPANDED {
                        // SAFETY: there were checked to be so many lines for each block.
                        true => isa.load_codes(bytemuck::cast_ref(unsafe {
                            &(*expanded)[step].get_unchecked(first_vector + v).0
                        })),
                        false => group.unpack(isa, block, step, v),
                    },
                );
                for r in 0..R {
                    let scale = isa.splat(read_in_order(&inputs[r].scale));
                    for v in 0..V {
                        totals[r][v] = match const { matches!(KINDS[KIND].3, Some(BLOCK)) } {
                            true => isa.mul(sums[r][v], scale),
                            false => isa.mul_add(sums[r][v], scale, totals[r][v]),
                        };
                    }
                }
            }
            group.add_scaled(isa, 0, totals, products);
            if codes.is_affine() {
                let mut totals = [[isa.splat(0.0); V]; R];
                for block in 0..blocks {
                    group.add_sub_biases(isa, block, inputs(block), &mut totals);
                }
                group.add_scaled(isa, 1, totals, products);
            }
        }
    }
}

/// A block's expanded codes.
type BlockLines = [[Line; 2]; STEPS];

/// One quantization group of weights, which `bytes` start with.
#[derive(Clone, Copy)]
struct Group<'a, I: Isa> {
    codes: Codes,
    /// The factor for each code, if there is a table.
    table: I::Codes,
    bytes: &'a [u8],
    first_vector: usize,
}

impl<I: Isa> Group<'_, I> {
    /// The sums of a block's products, times its sub-block scales.
    #[inline(always)]
    fn block_sums<const V: usize, const R: usize>(
        self,
        isa: I,
        block: usize,
        inputs: [&Block; R],
        codes: impl Fn(usize, usize) -> I::Codes + Copy,
    ) -> [[I::Floats; V]; R] {
        let (factors, sub_scales) = (self.codes.factors(), self.codes.sub_scales);
        let scales_integers = I::SUMS_IN_WORDS && !matches!(sub_scales, SubScales::None | SubScales::Fp8Halves);
        let (mut sums, mut floats) = ([[isa.start_sums(factors, 0); V]; R], [[isa.splat(0.0); V]; R]);
        unrolled!(half in [0, 1] {
            if half < STEPS / factors.steps {
                for r in 0..R {
                    let start = if self.codes.has_starts::<I>() { inputs[r].starts[half] } else { 0 };
                    for v in 0..V {
                        let fresh = isa.start_sums(factors, start);
                        sums[r][v] = if scales_integers {
                            let is_nibble = matches!(sub_scales, SubScales::NibbleHalves);
                            let earlier = if half > 0 { Some(sums[r][v]) } else { None };
                            isa.scale_sums(fresh, self.sub_scales(block, half, v), is_nibble, earlier)
                        } else {
                            fresh
                        };
                    }
                }
                add_products(isa, factors, half * factors.steps, inputs, &mut sums, codes);
                for v in 0..V {
                    for r in 0..R {
                        let sum = isa.finish_sums(sums[r][v]);
                        // The first half's product is exact, so this rounds as the integer would.
                        floats[r][v] = match half {
                            _ if scales_integers || matches!(sub_scales, SubScales::None) => sum,
                            0 => isa.mul(sum, self.sub_scale(isa, block, half, v)),
                            _ => isa.mul_add(sum, self.sub_scale(isa, block, half, v), floats[r][v]),
                        };
                    }
                }
            }
        });
        floats
    }

    /// Adds what the group's bias multiplies: the sum of a block's activations, times its sub-block biases.
    #[inline(always)]
    fn add_sub_biases<const V: usize, const R: usize>(
        self,
        isa: I,
        block: usize,
        inputs: [&Block; R],
        totals: &mut [[I::Floats; V]; R],
    ) {
        let has_halves = matches!(self.codes.sub_scales, SubScales::NibbleHalves);
        unrolled!(half in [0, 1] {
            if half == 0 || has_halves {
                for r in 0..R {
                    let total = if has_halves { f32::from_bits(inputs[r].starts[half] as u32) } else { inputs[r].total };
                    for v in 0..V {
                        totals[r][v] = match self.codes.sub_scales {
                            SubScales::None => isa.add(isa.splat(total), totals[r][v]),
                            SubScales::Whole => {
                                isa.mul_add(self.sub_scale(isa, block, 1, v), isa.splat(total), totals[r][v])
                            }
                            _ => {
                                let negated = isa.load_nibbles(self.sub_scales(block, half, v), 4);
                                isa.mul_add(negated, isa.splat(total), totals[r][v])
                            }
                        };
                    }
                }
            }
        });
    }

    /// Adds `totals` times the group's scales (`part` 0) or biases (1).
    #[inline(always)]
    fn add_scaled<const V: usize, const R: usize>(
        self,
        isa: I,
        part: usize,
        totals: [[I::Floats; V]; R],
        products: &mut [[I::Floats; V]; R],
    ) {
        for v in 0..V {
            // SAFETY: a group starts with two vectors of each part that its codes have.
            let stored =
                unsafe { load_floats(isa, self.codes.float, self.bytes.as_ptr(), 2 * part + self.first_vector + v) };
            let factor = match self.codes.sub_scales {
                SubScales::Fp8Halves => isa.mul(stored, isa.splat(256.0)),
                SubScales::NibbleHalves if part == 1 => isa.sub(isa.splat(0.0), stored),
                _ => stored,
            };
            for r in 0..R {
                products[r][v] = isa.mul_add(totals[r][v], factor, products[r][v]);
            }
        }
    }

    /// The factors of a block's four columns at `step`.
    #[inline(always)]
    fn unpack(self, isa: I, block: usize, step: usize, v: usize) -> I::Codes {
        let fields = fields(self.codes.bits, step);
        let mut codes = self.field(isa, block, fields[0], v);
        unrolled!(part in [1, 2] {
            if fields[part].width > 0 {
                codes = isa.or(codes, self.field(isa, block, fields[part], v));
            }
        });
        match self.codes.levels {
            Levels::Table { .. } => isa.look_up(self.table, codes),
            _ if self.codes.bits == 8 => isa.centre(codes),
            _ => codes,
        }
    }

    #[inline(always)]
    fn field(self, isa: I, block: usize, Field { line, width, at, shift }: Field, v: usize) -> I::Codes {
        let start = self.codes.block_start(block) + (2 * line + self.first_vector + v) * LINE;
        // SAFETY: a block starts with a line of each of two vectors for each bit, and bytes need no alignment.
        isa.field(isa.load_codes(unsafe { &*self.bytes.as_ptr().add(start).cast() }), width, at, shift)
    }

    /// The first (`byte` 0) or second of each output's two bytes of sub-block scales.
    #[inline(always)]
    fn sub_scales(&self, block: usize, byte: usize, v: usize) -> &[u8; LANES] {
        let start = self.codes.block_start(block) + self.codes.lines_size();
        // SAFETY: only codes with sub-block scales ask, and their blocks end with four vectors of them.
        unsafe { &*self.bytes.as_ptr().add(start + (2 * byte + self.first_vector + v) * LANES).cast() }
    }

    #[inline(always)]
    fn sub_scale(self, isa: I, block: usize, byte: usize, v: usize) -> I::Floats {
        let bytes = self.sub_scales(block, byte, v);
        match self.codes.sub_scales {
            SubScales::Fp8Halves => isa.load_fp8(bytes),
            SubScales::NibbleHalves => isa.load_nibbles(bytes, 0),
            _ => isa.load_i8(bytemuck::cast_ref(bytes)),
        }
    }
}
