//! Tiled matmul (GEMM and GEMV). All rows are multiplied by a panel while it is in cache, so each weight is read from
//! memory once.
//!
//! For a few rows, a tile unpacks the weights in its registers. For many, the panel is expanded once, a slice of
//! columns at a time, and the tiles read that. Both do the same arithmetic.

mod bf16_tile;
mod float_tile;
mod fp8_tile;
mod integer_tile;
mod tile;

use core::ops::Range;

use crate::isa::Isa;
use crate::{Block, Float, Kernels, Layout, MatrixView, MatrixViewMut, PANEL, Panel};
use bf16_tile::Bf16Tile;
use float_tile::FloatTile;
use fp8_tile::Fp8Tile;
use integer_tile::IntegerTile;
use tile::{Ahead, Expanded, Prefetch, Slice, Tile, Weights};

#[derive(Clone, Copy)]
pub enum Input<'a> {
    /// For float weights.
    Floats(MatrixView<'a, f32>),
    /// For quantized weights, in their `InputFormat`.
    Blocks(MatrixView<'a, Block>),
}

impl Kernels {
    /// Fills `out` with the products of each input row and one panel. The bytes after the panel are prefetched.
    pub fn matmul(self, panel: &Panel, bytes: &[u8], input: Input, out: MatrixViewMut<f32>) {
        assert!(out.cols() == PANEL && bytes.len() == panel.size);
        with_isa!(self, |isa| choose_tile(isa, panel, bytes, input, out))
    }
}

fn choose_tile<I: Isa>(isa: I, panel: &Panel, bytes: &[u8], input: Input, out: MatrixViewMut<f32>) {
    let weights = Weights { layout: panel.layout, cols: panel.cols, bytes, first_vector: 0 };
    match (panel.layout, input) {
        (Layout::Float(float), Input::Floats(input)) => match float {
            Float::F32 => sweep::<I, FloatTile<{ Float::F32 as u8 }>>(isa, weights, input, out),
            Float::F16 => sweep::<I, FloatTile<{ Float::F16 as u8 }>>(isa, weights, input, out),
            Float::Bf16 => {
                if const { I::MAY_HAVE_BF16 } && isa.has_bf16() {
                    sweep::<I, Bf16Tile>(isa, weights, input, out)
                } else {
                    sweep::<I, FloatTile<{ Float::Bf16 as u8 }>>(isa, weights, input, out)
                }
            }
        },
        (Layout::Fp8 { .. }, Input::Floats(input)) => sweep::<I, Fp8Tile>(isa, weights, input, out),
        (Layout::Codes(codes), Input::Blocks(input)) => {
            macro_rules! tiles {
                ($($kind:literal)*) => {
                    match panel.kind {
                        $(Some($kind) => sweep::<I, IntegerTile<$kind>>(isa, weights, input, out),)*
                        _ => panic!("no tile takes {codes:?}"),
                    }
                };
            }
            tiles!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20)
        }
        _ => panic!("float weights take floats, and quantized weights take blocks"),
    }
}

fn sweep<I: Isa, T: Tile>(isa: I, weights: Weights, input: MatrixView<T::Input>, mut out: MatrixViewMut<f32>) {
    let rows = input.rows();
    assert_eq!(rows, out.rows());
    let mut whole = 0;
    if const { T::SLICE_COLS.is_some() } && rows >= I::EXPANDED_TILES * I::TILE_ROWS {
        macro_rules! tiles {
            ($($height:literal)*) => {$(
                if const { $height == if T::IS_BF16 { I::BF16_ROWS } else { I::TILE_ROWS } } {
                    whole = rows - rows % $height;
                    let (input, out) = (input.sub(0..whole), out.sub(0..whole, 0..PANEL));
                    if const { 2 * I::TILE_ROWS <= I::TILE_SUMS } {
                        sweep_expanded::<I, T, 2, $height>(isa, weights, input, out);
                    } else {
                        sweep_expanded::<I, T, 1, $height>(isa, weights, input, out);
                    }
                } else
            )* { unreachable!("no tile is so tall") }};
        }
        tiles!(2 4 6 8);
    }
    sweep_packed::<I, T>(isa, weights, input.sub(whole..rows), out.sub(whole..rows, 0..PANEL));
}

/// The rows are whole tiles. Their products pass through `out` from one slice to the next.
fn sweep_expanded<I: Isa, T: Tile, const V: usize, const R: usize>(
    isa: I,
    weights: Weights,
    input: MatrixView<T::Input>,
    mut out: MatrixViewMut<f32>,
) {
    assert!(out.cols() == PANEL);
    enter!(isa, {
        let (mut slice, width) = (Slice::new(), T::SLICE_COLS.unwrap_or(weights.cols));
        for start in (0..weights.cols).step_by(width) {
            let weights = weights.slice(start..weights.cols.min(start + width));
            slice.clear();
            T::expand(isa, weights, &mut slice);
            let mut ahead = Ahead::new(weights, input.rows() / R * (2 / V));
            for first in (0..input.rows()).step_by(R) {
                let rows = core::array::from_fn(|r| &input.row(first + r)[start / T::INPUT_COLS..]);
                for first_vector in (0..2).step_by(V) {
                    let mut products = [[isa.splat(0.0); V]; R];
                    for r in 0..if start > 0 { R } else { 0 } {
                        for v in 0..V {
                            products[r][v] = isa.load(&out.row(first + r).as_chunks().0[first_vector + v]);
                        }
                    }
                    let source = Expanded { lines: slice.lines(), prefetch: ahead.share() };
                    T::run::<I, _, V, R>(isa, Weights { first_vector, ..weights }, source, rows, &mut products);
                    store_products(isa, products, &mut out, first, first_vector);
                }
            }
        }
    })
}

const fn tallest<I: Isa, T: Tile>() -> usize {
    if T::IS_PLAIN_FLOAT { I::FLOAT_ROWS } else { I::TILE_ROWS }
}

fn sweep_packed<I: Isa, T: Tile>(isa: I, weights: Weights, input: MatrixView<T::Input>, mut out: MatrixViewMut<f32>) {
    let rows = input.rows();
    let tiles = rows.div_ceil(tallest::<I, T>());
    // A tile too tall for both vectors goes over the panel twice.
    let passes = tiles * if 2 * rows.div_ceil(tiles.max(1)) <= I::TILE_SUMS { 1 } else { 2 };
    let mut ahead = Ahead::new(weights, passes);
    let mut prefetch = || if passes == 1 { Prefetch::Stream } else { Prefetch::Share(ahead.share()) };
    let mut first = 0;
    for left in (1..=tiles).rev() {
        let rows = first..first + (rows - first).div_ceil(left);
        macro_rules! tiles {
            ($($height:literal)*) => {$(
                if const { $height <= tallest::<I, T>() } && rows.len() == $height {
                    if const { 2 * $height <= I::TILE_SUMS } {
                        packed_tile::<I, T, 2, $height>(isa, weights, input, rows.clone(), &mut out, prefetch());
                    } else {
                        for first_vector in 0..2 {
                            let weights = Weights { first_vector, ..weights };
                            packed_tile::<I, T, 1, $height>(isa, weights, input, rows.clone(), &mut out, prefetch());
                        }
                    }
                }
            )*};
        }
        tiles!(1 2 3 4 5 6);
        first = rows.end;
    }
}

fn packed_tile<I: Isa, T: Tile, const V: usize, const R: usize>(
    isa: I,
    weights: Weights,
    input: MatrixView<T::Input>,
    rows: Range<usize>,
    out: &mut MatrixViewMut<f32>,
    prefetch: Prefetch,
) {
    let inputs = core::array::from_fn(|row| input.row(rows.start + row));
    enter!(isa, {
        let mut products = [[isa.splat(0.0); V]; R];
        T::run::<I, _, V, R>(isa, weights, prefetch, inputs, &mut products);
        store_products(isa, products, out, rows.start, weights.first_vector);
    })
}

#[inline(always)]
fn store_products<I: Isa, const V: usize, const R: usize>(
    isa: I,
    products: [[I::Floats; V]; R],
    out: &mut MatrixViewMut<f32>,
    first_row: usize,
    first_vector: usize,
) {
    assert!(first_row + R <= out.rows() && out.cols() == PANEL && first_vector + V <= 2);
    for r in 0..R {
        for v in 0..V {
            isa.store(products[r][v], &mut out.row(first_row + r).as_chunks_mut().0[first_vector + v]);
        }
    }
}
