//! The tile for float weights: f32 activations, and one multiply-add for each column in order.

use crate::isa::Isa;
use crate::multiply::{Ahead, Tile, Weights, load_floats};
use crate::{BLOCK, Float, Layout, PANEL};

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
        mut ahead: Ahead,
    ) -> [[I::Floats; V]; R] {
        let float = const { [Float::F32, Float::F16, Float::Bf16][FLOAT as usize] };
        assert!(panel.layout == Layout::Float(float) && bytes.len() == panel.size && first_vector + V <= 2);
        assert!(rows.iter().all(|row| row.len() >= panel.cols));
        let column_size = PANEL * float.size();
        let mut products = [[isa.splat(0.0); V]; R];
        for first in (0..panel.cols).step_by(BLOCK) {
            ahead.fetch(isa, bytes[first * column_size..].as_ptr(), BLOCK * column_size);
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
