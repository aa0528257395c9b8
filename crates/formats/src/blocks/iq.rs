//! GGUF's IQ1, IQ2 and IQ3 codebook quants. A block holds indexes into a codebook, which ggml calls a grid, and signs.
//!
//! No type has more than eight magnitudes, so each weight expands to a 4-bit code: a magnitude's rank, and a sign above
//! it. IQ1's entries are of -1, 0 and 1 instead, and its sign is that of an eighth which is added to a whole entry. That
//! sign counts as the top bit of an index.

use half::f16;

use crate::{Float, Levels, Scheme, SubScales};

#[allow(non_camel_case_types, reason = "these are the format's own names")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum IqType {
    IQ2_XXS,
    IQ2_XS,
    IQ2_S,
    IQ3_XXS,
    IQ3_S,
    IQ1_S,
    IQ1_M,
}

/// What a block of 256 weights holds, in one form for all the types.
pub struct IqBlock {
    /// An f16, in the type's `unit`.
    pub scale: [u8; 2],
    /// One codebook index for each point (a vector of 4 or 8 weights). Types with 8 use only the first half.
    pub indexes: [u16; 64],
    /// A bit for each column of each run of 32. IQ1 has none.
    pub signs: [u32; 8],
    /// For each run, `n` for a sub-scale of `2n + 1`: one for the whole of it, or one for each half.
    pub sub_scales: [[u8; 2]; 8],
}

/// The codebooks in the order of `IqType`, with a byte for each weight. IQ1's two types share one.
/// `tools/make_grids.py` writes the file.
const CODEBOOKS: &[u8; 33_792] = include_bytes!("grids.bin");

const IQ2_LEVELS: [i8; 16] = signed([8, 25, 43, 0, 0, 0, 0, 0]);
const IQ3_XXS_LEVELS: [i8; 16] = signed([4, 12, 20, 28, 36, 44, 52, 62]);
const IQ3_S_LEVELS: [i8; 16] = signed([1, 3, 5, 7, 9, 11, 13, 15]);
/// In eighths.
const IQ1_LEVELS: [i8; 16] = [-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7, 0, 0, 0, 0, 0];

/// IQ1's 2,048 entries with an eighth added, and then with it taken off.
static IQ1_CODES: [u8; 2 * 16_384] = {
    let (mut codes, mut at) = ([0; _], 0);
    while at < 16_384 {
        let rank = CODEBOOKS[17_408 + at].wrapping_add(1);
        (codes[at], codes[16_384 + at]) = (rank, rank | 8);
        at += 1;
    }
    codes
};

const fn signed(magnitudes: [i8; 8]) -> [i8; 16] {
    let (mut levels, mut rank) = ([0; 16], 0);
    while rank < 8 {
        (levels[rank], levels[8 + rank]) = (magnitudes[rank], -magnitudes[rank]);
        rank += 1;
    }
    levels
}

const fn ranks<const N: usize>(start: usize, levels: &[i8; 16]) -> [u8; N] {
    let (mut ranks, mut at) = ([0; N], 0);
    while at < N {
        while levels[ranks[at] as usize] != CODEBOOKS[start + at] as i8 {
            ranks[at] += 1;
        }
        at += 1;
    }
    ranks
}

impl IqType {
    pub const ALL: [Self; 7] =
        [Self::IQ2_XXS, Self::IQ2_XS, Self::IQ2_S, Self::IQ3_XXS, Self::IQ3_S, Self::IQ1_S, Self::IQ1_M];

    pub const fn scheme(self) -> Scheme {
        let (levels, sub_scales) = match self {
            Self::IQ2_XXS => (&IQ2_LEVELS, SubScales::Whole),
            Self::IQ2_XS | Self::IQ2_S => (&IQ2_LEVELS, SubScales::Halves),
            Self::IQ3_XXS => (&IQ3_XXS_LEVELS, SubScales::Whole),
            Self::IQ3_S => (&IQ3_S_LEVELS, SubScales::Whole),
            Self::IQ1_S => (&IQ1_LEVELS, SubScales::Whole),
            Self::IQ1_M => (&IQ1_LEVELS, SubScales::Halves),
        };
        Scheme { bits: 4, levels: Levels::Table(levels), group_size: 256, float: Float::F32, sub_scales }
    }

    pub const fn size(self) -> usize {
        match self {
            Self::IQ2_XXS => 66,
            Self::IQ2_XS => 74,
            Self::IQ2_S => 82,
            Self::IQ3_XXS => 98,
            Self::IQ3_S => 110,
            Self::IQ1_S => 50,
            Self::IQ1_M => 56,
        }
    }

    /// The number of weights in one codebook entry.
    pub const fn width(self) -> usize {
        if matches!(self, Self::IQ3_XXS | Self::IQ3_S) { 4 } else { 8 }
    }

    pub const fn unit(self) -> f32 {
        match self {
            Self::IQ3_S => 1.0,
            Self::IQ3_XXS => 0.25,
            _ => 0.125,
        }
    }

    /// The codebook as `[entry, weight]`. Each magnitude is replaced by its rank among the type's levels.
    pub fn ranks(self) -> &'static [u8] {
        match self {
            Self::IQ2_XXS => &const { ranks::<2048>(0, &IQ2_LEVELS) },
            Self::IQ2_XS => &const { ranks::<4096>(2048, &IQ2_LEVELS) },
            Self::IQ2_S => &const { ranks::<8192>(6144, &IQ2_LEVELS) },
            Self::IQ3_XXS => &const { ranks::<1024>(14_336, &IQ3_XXS_LEVELS) },
            Self::IQ3_S => &const { ranks::<2048>(15_360, &IQ3_S_LEVELS) },
            Self::IQ1_S | Self::IQ1_M => &IQ1_CODES,
        }
    }

    pub fn read(self, block: &[u8]) -> IqBlock {
        let (scale, body) = match self {
            // Its scale is the top nibbles of its last four 16-bit words.
            Self::IQ1_M => ([49, 53].map(|at| block[at] >> 4 | block[at + 2] & 0xF0), &block[..self.size()]),
            _ => ([block[0], block[1]], &block[2..self.size()]),
        };
        let byte = |at: usize| u16::from(body[at]);
        let short = |at: usize| byte(at) | byte(at + 1) << 8;
        let word = |at: usize| u32::from_le_bytes(*body[at..].first_chunk().expect("it is inside the block"));
        let nibbles = |at: usize| [body[at] & 15, body[at] >> 4];
        let mut read = IqBlock { scale, indexes: [0; 64], signs: [0; 8], sub_scales: [[0; 2]; 8] };
        for (run, indexes) in read.indexes.chunks_exact_mut(32 / self.width()).take(8).enumerate() {
            for (i, index) in indexes.iter_mut().enumerate() {
                *index = match self {
                    Self::IQ2_XXS | Self::IQ3_XXS => byte(8 * run + i),
                    Self::IQ2_XS => byte(8 * run + 2 * i) | (byte(8 * run + 2 * i + 1) & 1) << 8,
                    Self::IQ2_S => byte(4 * run + i) | (byte(64 + run) >> (2 * i) & 3) << 8,
                    Self::IQ3_S => byte(8 * run + i) | (byte(64 + run) >> i & 1) << 8,
                    Self::IQ1_S => {
                        let rest = short(32 + 2 * run);
                        byte(4 * run + i) | (rest >> (3 * i) & 7) << 8 | rest >> 15 << 11
                    }
                    Self::IQ1_M => byte(4 * run + i) | (short(32 + 2 * run) >> (4 * i) & 15) << 8,
                };
            }
            (read.signs[run], read.sub_scales[run]) = match self {
                Self::IQ2_XXS | Self::IQ3_XXS => {
                    let rest = word(if self == Self::IQ2_XXS { 8 * run + 4 } else { 64 + 4 * run });
                    (even_signs(|i| (rest >> (7 * i)) as u8 & 127), [(rest >> 28) as u8, 0])
                }
                Self::IQ2_XS => (even_signs(|i| body[8 * run + 2 * i + 1] >> 1), nibbles(64 + run)),
                Self::IQ2_S => (word(32 + 4 * run), nibbles(72 + run)),
                Self::IQ3_S => (word(72 + 4 * run), [nibbles(104 + run / 2)[run % 2], 0]),
                Self::IQ1_S => (0, [body[33 + 2 * run] >> 4 & 7, 0]),
                Self::IQ1_M => (0, [0, 3].map(|at| (short(48 + run / 2 * 2) >> (run % 2 * 6 + at)) as u8 & 7)),
            };
        }
        read
    }

    /// Returns the block's scale.
    pub(super) fn unpack(self, block: &[u8], codes: &mut [u8], sub_scales: &mut [[u8; 2]]) -> f32 {
        let (block, width, has_halves) =
            (self.read(block), self.width(), self.scheme().sub_scales == SubScales::Halves);
        for (point, index) in codes.chunks_exact_mut(width).zip(block.indexes) {
            point.copy_from_slice(&self.ranks()[usize::from(index) * width..][..width]);
        }
        for (run, codes) in codes.chunks_exact_mut(32).enumerate() {
            codes.iter_mut().zip(0..32).for_each(|(code, column)| *code |= (block.signs[run] >> column & 1) as u8 * 8);
            let [first, second] = block.sub_scales[run].map(|sub| 2 * sub + 1);
            sub_scales[run] = [first, if has_halves { second } else { 0 }];
        }
        f16::from_le_bytes(block.scale).to_f32_const() * self.unit()
    }
}

/// Four times eight signs, of which seven are stored. The eighth makes their count even.
fn even_signs(seven: impl Fn(usize) -> u8) -> u32 {
    u32::from_le_bytes([0, 1, 2, 3].map(|i| seven(i) | (seven(i).count_ones() as u8 & 1) << 7))
}
