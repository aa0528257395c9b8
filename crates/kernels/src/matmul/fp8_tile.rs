//! The matmul microkernel for FP8 weights, with f32 activations. Each quantization group's columns are summed in order.
//! Those sums are scaled, and added in order too.

use super::tile::{SLICE_LINES, Slice, Source, Tile, Weights, load_floats};
use crate::isa::Isa;
use crate::{BLOCK, Float, LANES, Layout, PANEL};

#[derive(Clone, Copy)]
pub struct Fp8Tile;

/// Each group's scales, and its columns of two vectors.
#[inline(always)]
fn groups<'a>(weights: Weights<'a>) -> impl Iterator<Item = (Float, &'a [u8], &'a [[[u8; LANES]; 2]])> {
    let Layout::Fp8 { group_size, float } = weights.layout else { panic!("the tile takes FP8") };
    let groups = weights.bytes.chunks_exact(PANEL * (float.size() + group_size)).take(weights.cols / group_size);
    groups.map(move |stored| {
        let (scales, columns) = stored.split_at(PANEL * float.size());
        (float, scales, columns.as_chunks().0.as_chunks().0)
    })
}

impl Tile for Fp8Tile {
    type Input = f32;
    const INPUT_COLS: usize = 1;
    const SLICE_COLS: Option<usize> = Some(SLICE_LINES / 2);

    #[inline(always)]
    fn expand<I: Isa>(isa: I, weights: Weights, slice: &mut Slice) {
        for (_, _, columns) in groups(weights) {
            for vector in columns.as_flattened() {
                isa.store(isa.load_fp8(vector), slice.push());
            }
        }
    }

    #[inline(always)]
    fn run<I: Isa, S: Source, const V: usize, const R: usize>(
        isa: I,
        weights: Weights,
        mut source: S,
        rows: [&[f32]; R],
        products: &mut [[I::Floats; V]; R],
    ) {
        assert!(weights.first_vector + V <= 2 && rows.iter().all(|row| row.len() >= weights.cols));
        assert!(!S::IS_EXPANDED || source.lines().len() >= 2 * weights.cols);
        let (first_vector, mut column) = (weights.first_vector, 0);
        for (float, scales, columns) in groups(weights) {
            let mut sums = [[isa.splat(0.0); V]; R];
            for columns in columns.chunks(BLOCK) {
                source.prefetch(isa, columns.as_ptr().cast(), (BLOCK + 4) * PANEL);
                for packed in columns {
                    for v in 0..V {
                        let weight = match S::IS_EXPANDED {
                            // SAFETY: there were checked to be two lines for each column.
                            true => isa.load(unsafe { &source.lines().get_unchecked(2 * column + first_vector + v).0 }),
                            false => isa.load_fp8(&packed[(first_vector + v) & 1]),
                        };
                        for r in 0..R {
                            // SAFETY: each row was checked to have all the columns.
                            let input = unsafe { *rows[r].get_unchecked(column) };
                            sums[r][v] = isa.mul_add(weight, isa.splat(input), sums[r][v]);
                        }
                    }
                    column += 1;
                }
            }
            for v in 0..V {
                // SAFETY: a group starts with two vectors of scales.
                let scale = unsafe { load_floats(isa, float, scales.as_ptr(), first_vector + v) };
                for r in 0..R {
                    products[r][v] = isa.mul_add(sums[r][v], isa.mul(scale, isa.splat(256.0)), products[r][v]);
                }
            }
        }
    }
}
