//! Tiled matmul (GEMM and GEMV). All rows are multiplied by a panel while it is in cache, so each weight is read from
//! memory once.

mod float_tile;
mod integer_tile;

use core::ops::Range;

use crate::isa::Isa;
use crate::sizes::LINE;
use crate::{BLOCK, Block, Float, Kernels, LANES, Layout, MatrixView, MatrixViewMut, PANEL, Panel};
use float_tile::{FloatTile, Fp8Tile};
use integer_tile::IntegerTile;

/// The prefetch distance in bytes, when a single tile reads a panel.
const STREAM_LEAD: usize = 12_288;

#[derive(Clone, Copy)]
pub enum Input<'a> {
    /// For float weights.
    Floats(MatrixView<'a, f32>),
    /// For quantized weights, in their `InputFormat`.
    Blocks(MatrixView<'a, Block>),
}

/// What a tile prefetches while it runs.
#[derive(Clone, Copy)]
pub(crate) enum Prefetch {
    /// This tile alone reads the panel, so it fetches just ahead of itself.
    Stream,
    /// Several tiles read the panel. They share out fetching the next one, `lines` for each block of columns.
    Share { next: *const u8, lines: usize },
}

impl Prefetch {
    /// Called once for each block, with its weights.
    #[inline(always)]
    pub fn fetch(&mut self, isa: impl Isa, block: *const u8, size: usize) {
        match self {
            Self::Stream => {
                for offset in (0..size).step_by(LINE) {
                    isa.prefetch(block.wrapping_add(STREAM_LEAD + offset));
                }
            }
            Self::Share { next, lines } => {
                for _ in 0..*lines {
                    isa.prefetch(*next);
                    *next = next.wrapping_add(LINE);
                }
            }
        }
    }
}

/// A panel, and the first of its two vectors of outputs that a tile takes.
#[derive(Clone, Copy)]
pub(crate) struct Weights<'a> {
    pub panel: &'a Panel,
    pub bytes: &'a [u8],
    pub first_vector: usize,
}

/// A register-tiled microkernel for one kind of weights.
pub(crate) trait Tile: Copy {
    type Input: Copy;

    /// The products of `R` rows with `V` vectors of outputs.
    fn run<I: Isa, const V: usize, const R: usize>(
        isa: I,
        weights: Weights,
        rows: [&[Self::Input]; R],
        prefetch: Prefetch,
    ) -> [[I::Floats; V]; R];
}

impl Kernels {
    /// Fills `out` with the products of each input row and one panel. The bytes after the panel are prefetched.
    pub fn matmul(self, panel: &Panel, bytes: &[u8], input: Input, out: MatrixViewMut<f32>) {
        assert!(out.cols() == PANEL && bytes.len() == panel.size);
        with_isa!(self, |isa| choose_tile(isa, Weights { panel, bytes, first_vector: 0 }, input, out))
    }
}

fn choose_tile<I: Isa>(isa: I, weights: Weights, input: Input, out: MatrixViewMut<f32>) {
    match (weights.panel.layout, input) {
        (Layout::Float(float), Input::Floats(input)) => match float {
            Float::F32 => sweep::<I, FloatTile<{ Float::F32 as u8 }>>(isa, weights, input, out),
            Float::F16 => sweep::<I, FloatTile<{ Float::F16 as u8 }>>(isa, weights, input, out),
            Float::Bf16 => sweep::<I, FloatTile<{ Float::Bf16 as u8 }>>(isa, weights, input, out),
        },
        (Layout::Fp8 { .. }, Input::Floats(input)) => sweep::<I, Fp8Tile>(isa, weights, input, out),
        (Layout::Codes(codes), Input::Blocks(input)) => {
            macro_rules! tiles {
                ($($kind:literal)*) => {
                    match weights.panel.kind {
                        $(Some($kind) => sweep::<I, IntegerTile<$kind>>(isa, weights, input, out),)*
                        _ => panic!("no tile takes {codes:?}"),
                    }
                };
            }
            tiles!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17)
        }
        _ => panic!("float weights take floats, and quantized weights take blocks"),
    }
}

fn sweep<I: Isa, T: Tile>(isa: I, weights: Weights, input: MatrixView<T::Input>, mut out: MatrixViewMut<f32>) {
    let rows = input.rows();
    assert_eq!(rows, out.rows());
    let (tiles, blocks) = (rows.div_ceil(I::TILE_ROWS), weights.panel.cols.div_ceil(BLOCK));
    // A tile too tall for both vectors goes over the panel twice.
    let passes = tiles * if 2 * rows.div_ceil(tiles.max(1)) <= I::TILE_SUMS { 1 } else { 2 };
    let lines = (weights.bytes.len() / LINE).div_ceil((passes * blocks).max(1));
    let mut fetched = 0;
    let mut prefetch = || {
        let next = weights.bytes.as_ptr_range().end.wrapping_add(fetched);
        let lines = if fetched < weights.bytes.len() { lines } else { 0 };
        fetched += lines * blocks * LINE;
        if passes == 1 { Prefetch::Stream } else { Prefetch::Share { next, lines } }
    };
    let mut first = 0;
    for left in (1..=tiles).rev() {
        let rows = first..first + (rows - first).div_ceil(left);
        macro_rules! tiles {
            ($($height:literal)*) => {$(
                if const { $height <= I::TILE_ROWS } && rows.len() == $height {
                    if const { 2 * $height <= I::TILE_SUMS } {
                        tile::<I, T, 2, $height>(isa, weights, input, rows.clone(), &mut out, prefetch());
                    } else {
                        for first_vector in 0..2 {
                            let weights = Weights { first_vector, ..weights };
                            tile::<I, T, 1, $height>(isa, weights, input, rows.clone(), &mut out, prefetch());
                        }
                    }
                }
            )*};
        }
        tiles!(1 2 3 4 5 6);
        first = rows.end;
    }
}

fn tile<I: Isa, T: Tile, const V: usize, const R: usize>(
    isa: I,
    weights: Weights,
    input: MatrixView<T::Input>,
    rows: Range<usize>,
    out: &mut MatrixViewMut<f32>,
    prefetch: Prefetch,
) {
    let inputs = core::array::from_fn(|row| input.row(rows.start + row));
    let mut out = out.sub(rows, weights.first_vector * LANES..(weights.first_vector + V) * LANES);
    enter!(isa, {
        let products = T::run::<I, V, R>(isa, weights, inputs, prefetch);
        assert!(out.rows() == R && out.cols() == V * LANES);
        for r in 0..R {
            for v in 0..V {
                isa.store(products[r][v], &mut out.row(r).as_chunks_mut().0[v]);
            }
        }
    })
}

/// Loads the `vector`th sixteen values of a float type.
///
/// # Safety
///
/// Those values, counted from `address`, are readable.
#[inline(always)]
pub(crate) unsafe fn load_floats<I: Isa>(isa: I, float: Float, address: *const u8, vector: usize) -> I::Floats {
    // SAFETY: the caller vouches for the bytes, and unaligned reads need nothing more.
    unsafe {
        match float {
            Float::F16 => isa.load_f16(&address.cast::<[u16; LANES]>().add(vector).read_unaligned()),
            Float::Bf16 => isa.load_bf16(&address.cast::<[u16; LANES]>().add(vector).read_unaligned()),
            Float::F32 => isa.load(&address.cast::<[f32; LANES]>().add(vector).read_unaligned()),
        }
    }
}
