//! The tile for float weights: f32 activations, and one multiply-add for each column in order.

use crate::isa::Isa;
use crate::multiply::{Ahead, Tile, load_floats};
use crate::{BLOCK, Float, LANES, Layout, Panel};

/// `FLOAT` is a `Float` as a number.
#[derive(Clone, Copy)]
pub struct FloatTile<const FLOAT: u8>;

impl<const FLOAT: u8> Tile for FloatTile<FLOAT> {
    type Input = f32;

    #[inline(always)]
    fn run<I: Isa, const P: usize, const R: usize>(
        isa: I,
        panel: &Panel,
        weights: &[u8],
        rows: [&[f32]; R],
        mut ahead: Ahead,
    ) -> [[I::Floats; P]; R] {
        let float = const { [Float::F32, Float::F16, Float::Bf16][FLOAT as usize] };
        assert!(panel.layout == Layout::Float(float) && weights.len() == P * panel.size);
        assert!(rows.iter().all(|row| row.len() >= panel.cols));
        let mut products = [[isa.splat(0.0); P]; R];
        for first in (0..panel.cols).step_by(BLOCK) {
            ahead.fetch(isa);
            for column in first..panel.cols.min(first + BLOCK) {
                for p in 0..P {
                    let offset = p * panel.size + column * LANES * float.size();
                    // SAFETY: each of the `P` panels holds a vector for each column.
                    let weight = unsafe { load_floats(isa, float, weights.as_ptr().add(offset)) };
                    for r in 0..R {
                        // SAFETY: each row was checked to have all the columns.
                        let input = unsafe { *rows[r].get_unchecked(column) };
                        products[r][p] = isa.mul_add(weight, isa.splat(input), products[r][p]);
                    }
                }
            }
        }
        products
    }
}
