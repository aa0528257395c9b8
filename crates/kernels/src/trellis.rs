//! Matmul with EXL3's trellis-coded weights. A group of 128 outputs stays packed, and is decoded to f16 panels a few
//! columns at a time.
//!
//! A group holds its inputs' scales and its outputs', in f16, and then for each 32 inputs its sixteen tiles as
//! `[word, tile]`. With one tile to a lane, all lanes find a state at the same bit.

use crate::isa::Isa;
use crate::{Float, Input, Kernels, LANES, Layout, MatrixView, MatrixViewMut, PANEL, Panel};

/// The size of the Hadamard transform, on both the inputs and the outputs.
pub const HADAMARD_SIZE: usize = 128;
const TILE: usize = 16;
/// The inputs that are decoded at a time.
const STRETCH: usize = 2 * HADAMARD_SIZE;

#[derive(Clone, Copy, Debug)]
pub enum Codebook {
    Default,
    Mcg,
    Mul1,
}

/// The shape of a matrix's groups.
#[derive(Clone, Copy, Debug)]
pub struct TrellisGroup {
    pub codebook: Codebook,
    /// The 32-bit words in a tile of 16 by 16 weights.
    pub tile_words: usize,
    pub cols: usize,
}

impl TrellisGroup {
    fn padded(self) -> usize {
        self.cols.next_multiple_of(HADAMARD_SIZE)
    }

    pub fn size(self) -> usize {
        2 * (self.padded() + HADAMARD_SIZE) + self.padded() / (2 * TILE) * self.tile_words * LANES * 4
    }

    /// `tiles` yields the eight tiles of each run of 16 inputs.
    pub fn pack<'a>(self, scales: [&[u8]; 2], tiles: impl Fn(usize) -> &'a [u8], mut out: &mut [u8]) {
        for scales in scales {
            out.split_off_mut(..scales.len()).expect("the group has room").copy_from_slice(scales);
        }
        let lines = out.as_chunks_mut::<4>().0.as_chunks_mut::<LANES>().0;
        for run in 0..self.padded() / TILE {
            for (index, word) in tiles(run).as_chunks().0.iter().enumerate() {
                lines[run / 2 * self.tile_words + index % self.tile_words][run % 2 * 8 + index / self.tile_words] =
                    *word;
            }
        }
    }

    pub const fn scratch_len(rows: usize) -> usize {
        STRETCH * HADAMARD_SIZE / 2 + rows * (STRETCH + 2 * HADAMARD_SIZE)
    }
}

impl Kernels {
    /// Fills `out` with the products of each input row and the first outputs of one group.
    pub fn matmul_trellis(
        self,
        group: TrellisGroup,
        bytes: &[u8],
        input: MatrixView<f32>,
        scratch: &mut [f32],
        mut out: MatrixViewMut<f32>,
    ) {
        let rows = input.rows();
        let (decoded, rest) = scratch[..TrellisGroup::scratch_len(rows)].split_at_mut(STRETCH * HADAMARD_SIZE / 2);
        let (rotated, rest) = rest.split_at_mut(rows * STRETCH);
        let (sums, part) = rest.split_at_mut(rows * HADAMARD_SIZE);
        let (scales, words) = bytes.split_at(2 * (group.padded() + HADAMARD_SIZE));
        let scales: &[[u16; LANES]] = bytemuck::cast_slice(scales);
        let words: &[[u32; LANES]] = bytemuck::cast_slice(words);
        sums.fill(0.0);
        for first in (0..group.padded()).step_by(STRETCH) {
            let (cols, decoded) = (STRETCH.min(group.padded() - first), bytemuck::cast_slice_mut(decoded));
            let words = &words[first / (2 * TILE) * group.tile_words..][..cols / (2 * TILE) * group.tile_words];
            let (panels, inputs) = (&mut decoded[..cols * HADAMARD_SIZE / 8], &mut *rotated);
            vectorized!(self, |isa| {
                decode(isa, group, words, panels);
                for (row, inputs) in inputs.chunks_exact_mut(STRETCH).enumerate() {
                    let source = &input.row(row)[first..group.cols.min(first + cols)];
                    inputs[..source.len()].copy_from_slice(source);
                    inputs[source.len()..].fill(0.0);
                    scale(isa, &mut inputs[..cols], &scales[first / LANES..]);
                    for run in inputs[..cols].as_chunks_mut().0 {
                        hadamard(run);
                    }
                }
            });
            let (panel, mut parts) =
                (Panel::new(Layout::Float(Float::F16), cols), MatrixViewMut::new(part, HADAMARD_SIZE));
            for (index, bytes) in
                bytemuck::cast_slice(decoded).chunks(panel.size()).take(HADAMARD_SIZE / PANEL).enumerate()
            {
                let out = parts.sub(0..rows, index * PANEL..(index + 1) * PANEL);
                self.matmul(&panel, bytes, Input::Floats(MatrixView::new(rotated, STRETCH)), out);
            }
            sums.iter_mut().zip(&*part).for_each(|(sum, part)| *sum += part);
        }
        vectorized!(self, |isa| {
            for (row, sums) in sums.as_chunks().0.iter().enumerate() {
                let sums: &[f32; HADAMARD_SIZE] = sums;
                let mut all =
                    core::array::from_fn(|output| sums[output % TILE * 8 + output / TILE] / HADAMARD_SIZE as f32);
                hadamard(&mut all);
                scale(isa, &mut all, &scales[group.padded() / LANES..]);
                let out = out.row(row);
                out.copy_from_slice(&all[..out.len()]);
            }
        })
    }
}

/// Fills four f16 panels, whose outputs are in the order `[column of a tile, tile]`.
#[inline(always)]
fn decode<I: Isa>(isa: I, group: TrellisGroup, words: &[[u32; LANES]], panels: &mut [[u16; 8]]) {
    let (count, cols) = (group.tile_words, panels.len() * 8 / HADAMARD_SIZE);
    for (pair, words) in words.chunks_exact(count).enumerate() {
        for state in 0..TILE * TILE {
            // The trellis is tail-biting: the bit stream wraps round. Each word is read from its top bit down.
            let last = (state + 1) * count / 8 - 1;
            let (word, spare) = (last / 32, 31 - last as u32 % 32);
            let (before, here) = (&words[word.checked_sub(1).unwrap_or(count - 1)], &words[word]);
            let mut states = [0; LANES];
            for lane in 0..LANES {
                states[lane] = (before[lane] << 1 << (31 - spare) | here[lane] >> spare) & 0xFFFF;
            }
            let mut values = [0; LANES];
            isa.store_f16(look_up(isa, group.codebook, states), &mut values);
            let (thread, part) = (state / 8, state % 8);
            let (input, output) = (thread % 4 * 2 + part % 2 + part / 2 % 2 * 8, thread / 4 + part / 4 * 8);
            for (half, values) in values.as_chunks().0.iter().enumerate() {
                panels[(output / 4 * cols + (2 * pair + half) * TILE + input) * 4 + output % 4] = *values;
            }
        }
    }
}

#[inline(always)]
fn look_up<I: Isa>(isa: I, codebook: Codebook, states: [u32; LANES]) -> I::Floats {
    let (factor, term) = match codebook {
        Codebook::Default => (89_226_354, 64_248_484),
        Codebook::Mcg => (0xCBAC_1FED, 0),
        Codebook::Mul1 => {
            let mut sums = [0.0; LANES];
            for lane in 0..LANES {
                let mixed = states[lane].wrapping_mul(0x83DC_D12D);
                let pairs = (mixed & 0x00FF_00FF) + (mixed >> 8 & 0x00FF_00FF);
                sums[lane] = (1024 + (pairs & 0xFFFF) + (pairs >> 16)) as i32 as f32;
            }
            return isa.mul_add(isa.load(&sums), isa.load_f16(&[0x1EEE; LANES]), isa.load_f16(&[0xC931; LANES]));
        }
    };
    let mut halves = [[0; LANES]; 2];
    for lane in 0..LANES {
        let pair = states[lane].wrapping_mul(factor).wrapping_add(term) & 0x8FFF_8FFF ^ 0x3B60_3B60;
        (halves[0][lane], halves[1][lane]) = (pair as u16, (pair >> 16) as u16);
    }
    isa.add(isa.load_f16(&halves[0]), isa.load_f16(&halves[1]))
}

#[inline(always)]
fn scale<I: Isa>(isa: I, values: &mut [f32], scales: &[[u16; LANES]]) {
    for (values, scales) in values.as_chunks_mut().0.iter_mut().zip(scales) {
        isa.store(isa.mul(isa.load(values), isa.load_f16(scales)), values);
    }
}

/// The Hadamard transform, unscaled. Each of its seven rounds has the same shape, which vectorizes.
#[inline(always)]
fn hadamard(values: &mut [f32; HADAMARD_SIZE]) {
    for _ in 0..HADAMARD_SIZE.ilog2() {
        let before = *values;
        for i in 0..HADAMARD_SIZE / 2 {
            let (a, b) = (before[i], before[HADAMARD_SIZE / 2 + i]);
            (values[2 * i], values[2 * i + 1]) = (a + b, a - b);
        }
    }
}
