//! The matmul microkernel for float weights: f32 activations, and one multiply-add for each column in order.

use super::tile::{Source, Tile, Weights, load_floats};
use crate::isa::Isa;
use crate::{BLOCK, Float, LANES, Layout, PANEL};

/// `FLOAT` is a `Float` as a number.
#[derive(Clone, Copy)]
pub struct FloatTile<const FLOAT: u8>;

impl<const FLOAT: u8> FloatTile<FLOAT> {
    const FLOAT: Float = [Float::F32, Float::F16, Float::Bf16][FLOAT as usize];

    /// Adds the products of one column, the first or second (`half`) of the `pair`th two.
    ///
    /// # Safety
    ///
    /// The weights and each of the rows have that column, and `first_vector + V` is at most two.
    #[inline(always)]
    unsafe fn add_column<I: Isa, const V: usize, const R: usize>(
        isa: I,
        Weights { bytes, first_vector, .. }: Weights,
        [pair, half]: [usize; 2],
        rows: [&[f32]; R],
        products: &mut [[I::Floats; V]; R],
    ) {
        for v in 0..V {
            // SAFETY: the panel holds two vectors for each column, or for bf16 two of pairs for each two columns.
            let weight = unsafe {
                match Self::FLOAT {
                    Float::Bf16 => {
                        let pairs = bytes.as_ptr().cast::<[[u16; 2]; LANES]>().add(2 * pair + first_vector + v);
                        isa.load_paired_bf16(&pairs.read_unaligned(), half)
                    }
                    float => load_floats(isa, float, bytes.as_ptr(), 2 * (2 * pair + half) + first_vector + v),
                }
            };
            for r in 0..R {
                // SAFETY: the caller vouches for the column.
                let input = unsafe { *rows[r].get_unchecked(2 * pair + half) };
                products[r][v] = isa.mul_add(weight, isa.splat(input), products[r][v]);
            }
        }
    }
}

impl<const FLOAT: u8> Tile for FloatTile<FLOAT> {
    type Input = f32;
    const INPUT_COLS: usize = 1;
    const IS_PLAIN_FLOAT: bool = FLOAT != Float::Bf16 as u8;

    #[inline(always)]
    fn run<I: Isa, S: Source, const V: usize, const R: usize>(
        isa: I,
        weights: Weights,
        mut source: S,
        rows: [&[f32]; R],
        products: &mut [[I::Floats; V]; R],
    ) {
        let (Weights { layout, cols, bytes, first_vector }, pair_size) = (weights, 2 * PANEL * Self::FLOAT.size());
        assert!(layout == Layout::Float(Self::FLOAT) && bytes.len() >= layout.size(cols) && first_vector + V <= 2);
        assert!(rows.iter().all(|row| row.len() >= cols));
        // SAFETY: all of that was checked just now.
        unsafe {
            for first in (0..cols / 2).step_by(BLOCK / 2) {
                source.prefetch(isa, bytes.as_ptr().add(first * pair_size), BLOCK / 2 * pair_size);
                for pair in first..(cols / 2).min(first + BLOCK / 2) {
                    Self::add_column(isa, weights, [pair, 0], rows, products);
                    Self::add_column(isa, weights, [pair, 1], rows, products);
                }
            }
            if cols % 2 == 1 {
                Self::add_column(isa, weights, [cols / 2, 0], rows, products);
            }
        }
    }
}
