//! Matrix multiplication, cut into tiles. All rows meet a tile's weights while those are in cache, so a pass reads
//! each weight from memory once.

use crate::float_tile::FloatTile;
use crate::integer_tile::IntegerTile;
use crate::isa::Isa;
use crate::layout::LINE;
use crate::{BLOCK, Block, Float, Grid, GridMut, Kernels, LANES, Layout, Panel};

#[derive(Clone, Copy)]
pub enum Input<'a> {
    /// For float weights.
    Floats(Grid<'a, f32>),
    /// For quantized weights, in their `Form`.
    Blocks(Grid<'a, Block>),
}

/// Weights to ask memory for while a tile works: `lines` cache lines for each block of columns.
#[derive(Clone, Copy)]
pub(crate) struct Ahead {
    next: *const u8,
    lines: usize,
}

impl Ahead {
    #[inline(always)]
    pub fn fetch(&mut self, isa: impl Isa) {
        for _ in 0..self.lines {
            isa.prefetch(self.next);
            self.next = self.next.wrapping_add(LINE);
        }
    }
}

/// The innermost loop for one kind of weights.
pub(crate) trait Tile: Copy {
    type Input: Copy;

    /// The products of `R` rows with the `P` panels in `weights`.
    fn run<I: Isa, const P: usize, const R: usize>(
        isa: I,
        panel: &Panel,
        weights: &[u8],
        rows: [&[Self::Input]; R],
        ahead: Ahead,
    ) -> [[I::Floats; P]; R];
}

struct Job<'a> {
    panel: &'a Panel,
    weights: &'a [u8],
    out: GridMut<'a, f32>,
}

impl Kernels {
    /// Fills `out` with the products of each input row and an even number of panels.
    pub fn multiply(self, panel: &Panel, weights: &[u8], input: Input, out: GridMut<f32>) {
        assert!(out.cols().is_multiple_of(2 * LANES) && weights.len() == out.cols() / LANES * panel.size);
        with_isa!(self, |isa| choose_tile(isa, Job { panel, weights, out }, input))
    }
}

fn choose_tile<I: Isa>(isa: I, job: Job, input: Input) {
    match (job.panel.layout, input) {
        (Layout::Float(float), Input::Floats(input)) => match float {
            Float::F32 => run::<I, FloatTile<{ Float::F32 as u8 }>>(isa, job, input),
            Float::F16 => run::<I, FloatTile<{ Float::F16 as u8 }>>(isa, job, input),
            Float::Bf16 => run::<I, FloatTile<{ Float::Bf16 as u8 }>>(isa, job, input),
        },
        (Layout::Codes(codes), Input::Blocks(input)) => match (codes.bits, codes.affine) {
            (4, false) => run::<I, IntegerTile<4, false>>(isa, job, input),
            (5, false) => run::<I, IntegerTile<5, false>>(isa, job, input),
            (6, false) => run::<I, IntegerTile<6, false>>(isa, job, input),
            (_, false) => run::<I, IntegerTile<8, false>>(isa, job, input),
            (4, true) => run::<I, IntegerTile<4, true>>(isa, job, input),
            (5, true) => run::<I, IntegerTile<5, true>>(isa, job, input),
            (6, true) => run::<I, IntegerTile<6, true>>(isa, job, input),
            (_, true) => run::<I, IntegerTile<8, true>>(isa, job, input),
        },
        _ => panic!("float weights take floats, and quantized weights take blocks"),
    }
}

fn run<I: Isa, T: Tile>(isa: I, job: Job, input: Grid<T::Input>) {
    assert_eq!(input.rows(), job.out.rows());
    if const { I::TILE_PANELS == 2 } { sweep::<I, T, 2>(isa, job, input) } else { sweep::<I, T, 1>(isa, job, input) }
}

fn sweep<I: Isa, T: Tile, const P: usize>(isa: I, mut job: Job, input: Grid<T::Input>) {
    let (panel, rows) = (job.panel, input.rows());
    let (tiles, blocks) = (rows.div_ceil(I::TILE_ROWS), panel.cols.div_ceil(BLOCK));
    // The next panels are fetched evenly over all the work on these.
    let lines = (P * panel.size / LINE).div_ceil((tiles * blocks).max(1));
    for (index, weights) in job.weights.chunks_exact(P * panel.size).enumerate() {
        let mut first = 0;
        for tile in 0..tiles {
            let count = (rows - first).div_ceil(tiles - tile);
            let fetched = tile * blocks * lines * LINE;
            let next = weights.as_ptr_range().end.wrapping_add(fetched);
            let ahead = Ahead { next, lines: if fetched < weights.len() { lines } else { 0 } };
            let mut out = job.out.sub(first..first + count, index * P * LANES..(index + 1) * P * LANES);
            macro_rules! tiles {
                ($($rows:literal)*) => {$(
                    if const { $rows <= I::TILE_ROWS } && count == $rows {
                        let (inputs, out) = (core::array::from_fn(|row| input.row(first + row)), &mut out);
                        enter!(isa, store(isa, T::run::<I, P, $rows>(isa, panel, weights, inputs, ahead), out));
                    }
                )*};
            }
            tiles!(1 2 3 4 5 6);
            first += count;
        }
    }
}

#[inline(always)]
fn store<I: Isa, const P: usize, const R: usize>(isa: I, products: [[I::Floats; P]; R], out: &mut GridMut<f32>) {
    assert!(out.rows() == R && out.cols() == P * LANES);
    for row in 0..R {
        for panel in 0..P {
            isa.store(products[row][panel], &mut out.row(row).as_chunks_mut().0[panel]);
        }
    }
}

/// Loads sixteen values of a float type.
///
/// # Safety
///
/// `address` points to sixteen readable values of that type.
#[inline(always)]
pub(crate) unsafe fn load_floats<I: Isa>(isa: I, float: Float, address: *const u8) -> I::Floats {
    // SAFETY: the caller vouches for the bytes, and unaligned reads need nothing more.
    unsafe {
        match float {
            Float::F16 => isa.load_f16(&address.cast::<[u16; LANES]>().read_unaligned()),
            Float::Bf16 => isa.load_bf16(&address.cast::<[u16; LANES]>().read_unaligned()),
            Float::F32 => isa.load(&address.cast::<[f32; LANES]>().read_unaligned()),
        }
    }
}
