//! The matmul microkernels for float and FP8 weights: f32 activations, and one multiply-add for each column in order.

use super::{Prefetch, Tile, Weights, load_floats};
use crate::isa::Isa;
use crate::{BLOCK, Float, LANES, Layout, PANEL};

/// `FLOAT` is a `Float` as a number.
#[derive(Clone, Copy)]
pub struct FloatTile<const FLOAT: u8>;

impl<const FLOAT: u8> Tile for FloatTile<FLOAT> {
    type Input = f32;

    #[inline(always)]
    fn run<I: Isa, const V: usize, const R: usize>(
        isa: I,
        Weights { panel, bytes, first_vector }: Weights,
        rows: [&[f32]; R],
        mut prefetch: Prefetch,
    ) -> [[I::Floats; V]; R] {
        let float = const { [Float::F32, Float::F16, Float::Bf16][FLOAT as usize] };
        assert!(panel.layout == Layout::Float(float) && bytes.len() == panel.size && first_vector + V <= 2);
        assert!(rows.iter().all(|row| row.len() >= panel.cols));
        let column_size = PANEL * float.size();
        let mut products = [[isa.splat(0.0); V]; R];
        for first in (0..panel.cols).step_by(BLOCK) {
            prefetch.fetch(isa, bytes[first * column_size..].as_ptr(), BLOCK * column_size);
            for column in first..panel.cols.min(first + BLOCK) {
                for v in 0..V {
                    // SAFETY: the panel holds two vectors for each column.
                    let weight = unsafe { load_floats(isa, float, bytes.as_ptr(), 2 * column + first_vector + v) };
                    for r in 0..R {
                        // SAFETY: each row was checked to have all the columns.
                        let input = unsafe { *rows[r].get_unchecked(column) };
                        products[r][v] = isa.mul_add(weight, isa.splat(input), products[r][v]);
                    }
                }
            }
        }
        products
    }
}

/// Each quantization group's sum is scaled, and the groups are added in column order.
#[derive(Clone, Copy)]
pub struct Fp8Tile;

impl Tile for Fp8Tile {
    type Input = f32;

    #[inline(always)]
    fn run<I: Isa, const V: usize, const R: usize>(
        isa: I,
        Weights { panel, bytes, first_vector }: Weights,
        rows: [&[f32]; R],
        mut prefetch: Prefetch,
    ) -> [[I::Floats; V]; R] {
        let Layout::Fp8 { group_size, float } = panel.layout else { panic!("the tile takes FP8") };
        assert!(bytes.len() == panel.size && first_vector + V <= 2 && rows.iter().all(|row| row.len() >= panel.cols));
        let (mut products, size) = ([[isa.splat(0.0); V]; R], PANEL * (float.size() + group_size));
        for (first, stored) in (0..panel.cols).step_by(group_size).zip(bytes.chunks_exact(size)) {
            let mut sums = [[isa.splat(0.0); V]; R];
            let columns = stored[PANEL * float.size()..].as_chunks::<LANES>().0.as_chunks::<2>().0;
            for (first, columns) in (first..).step_by(BLOCK).zip(columns.chunks(BLOCK)) {
                prefetch.fetch(isa, columns.as_ptr().cast(), (BLOCK + 4) * PANEL);
                for (column, weights) in (first..).zip(columns) {
                    for v in 0..V {
                        let weight = isa.load_fp8(&weights[(first_vector + v) & 1]);
                        for r in 0..R {
                            // SAFETY: each row was checked to have all the columns, which are whole groups.
                            let input = unsafe { *rows[r].get_unchecked(column) };
                            sums[r][v] = isa.mul_add(weight, isa.splat(input), sums[r][v]);
                        }
                    }
                }
            }
            for v in 0..V {
                // SAFETY: a group starts with two vectors of scales.
                let scale =
                    isa.mul(unsafe { load_floats(isa, float, stored.as_ptr(), first_vector + v) }, isa.splat(256.0));
                for r in 0..R {
                    products[r][v] = isa.mul_add(sums[r][v], scale, products[r][v]);
                }
            }
        }
        products
    }
}
