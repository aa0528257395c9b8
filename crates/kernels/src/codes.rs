//! The layout of block-quantized weights in a panel. A weight is `scale * sub_scale * level(code) + bias * sub_bias`.
//!
//! For each quantization group, a panel holds the scales, the biases, and then the group's blocks of 32 columns. A
//! block is its cache lines of codes, `[line, vector]`, and then one line of sub-block scales if there are any: each
//! output's first byte, then its second.

use crate::sizes::LINE;
use crate::{BLOCK, Float, PANEL};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Codes {
    pub bits: usize,
    pub levels: Levels,
    /// The number of columns that share a scale and a bias.
    pub group_size: usize,
    pub float: Float,
    pub sub_scales: SubScales,
}

/// What a code stands for. Only `Affine` codes have a bias.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Levels {
    /// The code itself.
    Affine,
    /// The code less `2^(bits - 1)`.
    Centred,
    Table(&'static [i8; 16]),
}

/// The kind of sub-block scales, as in K-quants. Each output has two bytes for them in each block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SubScales {
    None,
    /// A signed sub-scale and a signed sub-bias.
    Whole,
    /// A signed sub-scale for each half of the block.
    Halves,
    /// An E4M3 sub-scale for each half.
    Fp8Halves,
    /// For each half, a sub-scale in the low nibble and a negated sub-bias in the high one.
    NibbleHalves,
}

/// One output's quantized weights, with scales and biases as little-endian bytes. Unused parts are empty.
pub struct RowParts<'a> {
    pub codes: &'a [u8],
    pub scales: &'a [u8],
    pub biases: &'a [u8],
    pub sub_scales: &'a [[u8; 2]],
}

impl Codes {
    #[inline(always)]
    pub(crate) fn is_affine(self) -> bool {
        matches!(self.levels, Levels::Affine)
    }

    /// The width of the unsigned numbers that are multiplied: codes, or a table's levels raised by 128.
    #[inline(always)]
    pub(crate) fn factor_bits(self) -> usize {
        if matches!(self.levels, Levels::Table(_)) { 8 } else { self.bits }
    }

    /// The zero point of those numbers.
    pub(crate) fn zero(self) -> i32 {
        if self.is_affine() { 0 } else { 1 << (self.factor_bits() - 1) }
    }

    /// The number of columns that share a sub-block scale, and so one integer sum.
    #[inline(always)]
    pub(crate) fn sub_block_size(self) -> usize {
        if matches!(self.sub_scales, SubScales::None | SubScales::Whole) { BLOCK } else { BLOCK / 2 }
    }

    #[inline(always)]
    pub(crate) fn lines_size(self) -> usize {
        2 * self.bits * LINE
    }

    /// The byte offset of a block within its group.
    #[inline(always)]
    pub(crate) fn block_start(self, block: usize) -> usize {
        let block_size = self.lines_size() + if matches!(self.sub_scales, SubScales::None) { 0 } else { LINE };
        (1 + usize::from(self.is_affine())) * PANEL * self.float.size() + block * block_size
    }

    #[inline(always)]
    pub(crate) fn group_bytes(self) -> usize {
        self.block_start(self.group_size / BLOCK)
    }

    /// Writes one output's part of a block, given its word in each line.
    #[inline(always)]
    fn put_block<const BITS: usize>(
        self,
        group: &mut [u8],
        block: usize,
        lane: usize,
        words: [u32; BITS],
        sub_scales: [u8; 2],
    ) {
        let (lines, rest) = group[self.block_start(block)..].split_at_mut(2 * BITS * LINE);
        for line in 0..BITS {
            lines.as_chunks_mut().0[line * PANEL + lane % PANEL] = words[line].to_le_bytes();
        }
        if !matches!(self.sub_scales, SubScales::None) {
            let pairs = &mut rest[..2 * PANEL];
            (pairs[lane % PANEL], pairs[PANEL + lane % PANEL]) = (sub_scales[0], sub_scales[1]);
        }
    }

    /// Writes one output's scale (`part` 0) or bias (1), which is the `index`th of `factors`.
    #[inline(always)]
    fn put_factor(self, group: &mut [u8], part: usize, lane: usize, factors: &[u8], index: usize) {
        match self.float {
            Float::F32 => group.as_chunks_mut::<4>().0[part * PANEL + lane] = factors.as_chunks().0[index],
            _ => group.as_chunks_mut::<2>().0[part * PANEL + lane] = factors.as_chunks().0[index],
        }
    }

    pub(crate) fn pack(self, lane: usize, row: &RowParts, panel: &mut [u8]) {
        match self.bits {
            2 => self.pack_groups::<2>(lane, row, panel),
            3 => self.pack_groups::<3>(lane, row, panel),
            4 => self.pack_groups::<4>(lane, row, panel),
            5 => self.pack_groups::<5>(lane, row, panel),
            6 => self.pack_groups::<6>(lane, row, panel),
            _ => self.pack_groups::<8>(lane, row, panel),
        }
    }

    fn pack_groups<const BITS: usize>(self, lane: usize, row: &RowParts, panel: &mut [u8]) {
        let blocks = self.group_size / BLOCK;
        for (index, group) in panel.chunks_exact_mut(self.group_bytes()).enumerate() {
            self.put_factor(group, 0, lane, row.scales, index);
            if self.is_affine() {
                self.put_factor(group, 1, lane, row.biases, index);
            }
            for block in 0..blocks {
                let at = index * blocks + block;
                let words = code_words::<BITS>(&row.codes.as_chunks().0[at]);
                self.put_block(group, block, lane, words, row.sub_scales.get(at).copied().unwrap_or_default());
            }
        }
    }

    pub(crate) fn decode_group(self, group: &[u8], lane: usize, out: &mut [f32]) {
        for (sub_block, weights) in out.chunks_exact_mut(self.sub_block_size()).enumerate() {
            let first = sub_block * self.sub_block_size();
            let block = &group[self.block_start(first / BLOCK)..];
            let (sub, half) = (|part: usize| block[self.lines_size() + part * PANEL + lane], sub_block % 2);
            let (sub_scale, sub_bias) = match self.sub_scales {
                SubScales::None => (1.0, 1.0),
                SubScales::Whole => (f32::from(sub(0) as i8), f32::from(sub(1) as i8)),
                SubScales::Halves => (f32::from(sub(half) as i8), 0.0),
                SubScales::Fp8Halves => (crate::float::widen_fp8(sub(half)), 0.0),
                SubScales::NibbleHalves => (f32::from(sub(half) & 15), -f32::from(sub(half) >> 4)),
            };
            let scale = self.float.read(group, lane) * sub_scale;
            let bias = if self.is_affine() { self.float.read(group, PANEL + lane) * sub_bias } else { 0.0 };
            for (column, weight) in (first % BLOCK..).zip(weights) {
                let read = |Field { line, width, at, shift }| {
                    (i32::from(block[4 * (line * PANEL + lane) + column % 4]) >> at & ((1 << width) - 1)) << shift
                };
                let (low, high) = fields(self.bits, column / 4);
                let code = read(low) | high.map_or(0, read);
                let level = if let Levels::Table(table) = self.levels {
                    table[code as usize].into()
                } else {
                    code - self.zero()
                };
                *weight = scale * level as f32 + bias;
            }
        }
    }
}

/// Where `width` of a code's bits, from bit `shift` up, lie in a block: in line `line`, at bit `at` of their byte.
#[derive(Clone, Copy)]
pub(crate) struct Field {
    pub line: usize,
    pub width: u32,
    pub at: u32,
    pub shift: u32,
}

/// A block has eight steps of four columns, in `bits` lines a vector. Codes of 3, 5 and 6 bits keep their low bits as
/// 2-bit or 4-bit codes do, and the rest in further lines.
#[inline(always)]
pub(crate) fn fields(bits: usize, step: usize) -> (Field, Option<Field>) {
    #[inline(always)]
    fn plane(first_line: usize, width: usize, step: usize) -> Field {
        let (width_bits, shift) = (width as u32, first_line as u32);
        Field { line: first_line + step * width / 8, width: width_bits, at: (step * width % 8) as u32, shift }
    }
    let low = 1 << bits.ilog2();
    (plane(0, low, step), if low < bits { Some(plane(low, bits - low, step)) } else { None })
}

/// One output's four bytes in each of a block's lines.
fn code_words<const BITS: usize>(codes: &[u8; BLOCK]) -> [u32; BITS] {
    let mut words = [0; BITS];
    for step in 0..BLOCK / 4 {
        let four = u32::from_le_bytes(codes.as_chunks().0[step]);
        let mut place = |Field { line, width, at, shift }| {
            words[line] |= (four >> shift & (0x0101_0101 * ((1 << width) - 1))) << at;
        };
        let (low, high) = fields(BITS, step);
        place(low);
        high.into_iter().for_each(place);
    }
    words
}

/// The formats that have a specialized integer tile: the bits, the kind of levels, the sub-block scales, and the group
/// size if it is fixed. With a fixed group size the scales are f16.
pub const KINDS: [(usize, Levels, SubScales, Option<usize>); 18] = [
    (4, Levels::Centred, SubScales::None, Some(32)),
    (5, Levels::Centred, SubScales::None, Some(32)),
    (8, Levels::Centred, SubScales::None, Some(32)),
    (3, Levels::Centred, SubScales::Halves, Some(256)),
    (6, Levels::Centred, SubScales::Halves, Some(256)),
    (2, Levels::Affine, SubScales::NibbleHalves, Some(256)),
    (4, Levels::Affine, SubScales::Whole, Some(256)),
    (5, Levels::Affine, SubScales::Whole, Some(256)),
    (2, Levels::Affine, SubScales::None, None),
    (3, Levels::Affine, SubScales::None, None),
    (4, Levels::Affine, SubScales::None, None),
    (5, Levels::Affine, SubScales::None, None),
    (6, Levels::Affine, SubScales::None, None),
    (8, Levels::Affine, SubScales::None, None),
    (4, ANY_TABLE, SubScales::None, None),
    (4, ANY_TABLE, SubScales::Whole, None),
    (4, ANY_TABLE, SubScales::Halves, None),
    (4, ANY_TABLE, SubScales::Fp8Halves, None),
];

const ANY_TABLE: Levels = Levels::Table(&[0; 16]);

/// `stored` with the fields that the kind fixes replaced by the kind's, so that they are compile-time constants.
#[inline(always)]
pub fn as_kind(
    (bits, levels, sub_scales, group_size): (usize, Levels, SubScales, Option<usize>),
    stored: Codes,
) -> Codes {
    let levels = match (levels, stored.levels) {
        (Levels::Table(any), stored) => Levels::Table(if let Levels::Table(table) = stored { table } else { any }),
        _ => levels,
    };
    match group_size {
        Some(group_size) => Codes { bits, levels, group_size, float: Float::F16, sub_scales },
        None => Codes { bits, levels, sub_scales, ..stored },
    }
}

pub fn kind_of(codes: Codes) -> Option<usize> {
    KINDS.iter().position(|&kind| as_kind(kind, codes) == codes)
}
