//! The layout of block-quantized weights in a panel. A weight is `scale * sub_scale * level(code) + bias * sub_bias`.
//!
//! For each quantization group, a panel holds the scales, the biases, and then the group's blocks of 32 columns. A
//! block is its cache lines of codes, `[line, vector]`, and then one line of sub-block scales if there are any: each
//! output's first byte, then its second.

use crate::isa::{Factors, Isa};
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
    /// A level for each code. Each fits in `bits` bits, with its sign.
    Table { levels: &'static [i8; 16], bits: usize },
}

impl Levels {
    pub fn table(levels: &'static [i8; 16]) -> Self {
        Self::Table { levels, bits: if levels.iter().all(|level| (-16..16).contains(level)) { 5 } else { 8 } }
    }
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

    #[inline(always)]
    pub(crate) fn factors(self) -> Factors {
        let bits = if let Levels::Table { bits, .. } = self.levels { bits } else { self.bits };
        Factors { bits, is_centred: !self.is_affine(), steps: self.sub_block_size() / 4, has_signed_rows: true }
    }

    /// Whether the integer sums need the `starts` of their activations.
    #[inline(always)]
    pub(crate) fn has_starts<I: Isa>(self) -> bool {
        self.factors().zero::<I>() != 0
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
                let code: i32 = fields(self.bits, column / 4).map(read).iter().sum();
                let level = match self.levels {
                    Levels::Affine => code,
                    Levels::Centred => code - (1 << (self.bits - 1)),
                    Levels::Table { levels, .. } => levels[code as usize].into(),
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

/// A block has eight steps of four columns, in `bits` lines a vector. These are the parts of a step's codes, and those
/// that it does not need have no width. As many steps as possible lie in one piece, since each piece costs a shift and
/// a mask. The others take the bits that are left.
#[inline(always)]
pub(crate) fn fields(bits: usize, step: usize) -> [Field; 3] {
    #[inline(always)]
    fn top(line: usize, width: u32, shift: u32) -> Field {
        Field { line, width, at: 8 - width, shift }
    }
    let (none, per_line) = (Field { line: 0, width: 0, at: 0, shift: 0 }, 8 / bits);
    let Some(rest) = step.checked_sub(bits * per_line) else {
        let at = (step % per_line * bits) as u32;
        return [Field { line: step / per_line, width: bits as u32, at, shift: 0 }, none, none];
    };
    match (bits, rest) {
        (3, _) => [top(rest, 2, 0), Field { line: 2, width: 1, at: 6 + rest as u32, shift: 2 }, none],
        (5, 0 | 1) => [top(rest, 3, 0), top(3 + rest, 2, 3), none],
        (5, _) => {
            [top(2, 3, 0), Field { line: 3, width: 1, at: 5, shift: 3 }, Field { line: 4, width: 1, at: 5, shift: 4 }]
        }
        _ => [top(3 * rest, 2, 0), top(3 * rest + 1, 2, 2), top(3 * rest + 2, 2, 4)],
    }
}

/// One output's four bytes in each of a block's lines.
fn code_words<const BITS: usize>(codes: &[u8; BLOCK]) -> [u32; BITS] {
    let mut words = [0; BITS];
    for step in 0..BLOCK / 4 {
        let four = u32::from_le_bytes(codes.as_chunks().0[step]);
        for Field { line, width, at, shift } in fields(BITS, step) {
            words[line] |= (four >> shift & (0x0101_0101 * ((1 << width) - 1))) << at;
        }
    }
    words
}

/// A format with a specialized integer tile: the bits, the kind of levels, the sub-block scales, and the group size and
/// the scales' type if they are fixed.
pub type Kind = (usize, Levels, SubScales, Option<usize>, Option<Float>);

pub const KINDS: [Kind; 21] = [
    (4, Levels::Centred, SubScales::None, Some(32), Some(Float::F16)),
    (5, Levels::Centred, SubScales::None, Some(32), Some(Float::F16)),
    (8, Levels::Centred, SubScales::None, Some(32), Some(Float::F16)),
    (3, Levels::Centred, SubScales::Halves, Some(256), Some(Float::F16)),
    (6, Levels::Centred, SubScales::Halves, Some(256), Some(Float::F16)),
    (2, Levels::Affine, SubScales::NibbleHalves, Some(256), Some(Float::F16)),
    (4, Levels::Affine, SubScales::Whole, Some(256), Some(Float::F16)),
    (5, Levels::Affine, SubScales::Whole, Some(256), Some(Float::F16)),
    (2, Levels::Affine, SubScales::None, None, None),
    (3, Levels::Affine, SubScales::None, None, None),
    (4, Levels::Affine, SubScales::None, None, None),
    (5, Levels::Affine, SubScales::None, None, None),
    (6, Levels::Affine, SubScales::None, None, None),
    (8, Levels::Affine, SubScales::None, None, None),
    (4, any_table(8), SubScales::None, Some(32), Some(Float::F16)),
    (4, any_table(5), SubScales::None, Some(32), Some(Float::Bf16)),
    (4, any_table(8), SubScales::Whole, Some(256), None),
    (4, any_table(5), SubScales::Whole, Some(256), None),
    (4, any_table(8), SubScales::Halves, Some(256), None),
    (4, any_table(5), SubScales::Halves, Some(256), None),
    (4, any_table(5), SubScales::Fp8Halves, None, Some(Float::F32)),
];

const fn any_table(bits: usize) -> Levels {
    Levels::Table { levels: &[0; 16], bits }
}

/// `stored` with the fields that the kind fixes replaced by the kind's, so that they are compile-time constants.
#[inline(always)]
pub fn as_kind((bits, levels, sub_scales, group_size, float): Kind, stored: Codes) -> Codes {
    let levels = match levels {
        Levels::Table { levels: any, bits } => {
            Levels::Table { levels: if let Levels::Table { levels, .. } = stored.levels { levels } else { any }, bits }
        }
        _ => levels,
    };
    let (group_size, float) = (group_size.unwrap_or(stored.group_size), float.unwrap_or(stored.float));
    Codes { bits, levels, group_size, float, sub_scales }
}

pub fn kind_of(codes: Codes) -> Option<usize> {
    KINDS.iter().position(|&kind| as_kind(kind, codes) == codes)
}
