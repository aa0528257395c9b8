//! The IQ2 and IQ3 types, whose blocks hold signs and indexes into a grid of magnitudes.
//!
//! No type has more than eight magnitudes, so each weight expands to a 4-bit code: a magnitude's rank, and a sign above
//! it. Eight codes make a word, with the first four in its bytes' low nibbles and the rest in the high ones.

use half::f16;

use crate::{Float, Levels, Scheme, Subs};

#[allow(non_camel_case_types, reason = "these are the format's own names")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum GridType {
    IQ2_XXS,
    IQ2_XS,
    IQ2_S,
    IQ3_XXS,
    IQ3_S,
}

/// The five grids in the order of `GridType`, a byte for each magnitude. `tools/make_grids.py` writes it.
const GRIDS: &[u8; 17_408] = include_bytes!("grids.bin");

const IQ2_LEVELS: [i8; 16] = signed([8, 25, 43, 0, 0, 0, 0, 0]);
const IQ3_XXS_LEVELS: [i8; 16] = signed([4, 12, 20, 28, 36, 44, 52, 62]);
const IQ3_S_LEVELS: [i8; 16] = signed([1, 3, 5, 7, 9, 11, 13, 15]);

static IQ2_XXS: [u32; 256] = words(0, 8, &IQ2_LEVELS);
static IQ2_XS: [u32; 512] = words(2048, 8, &IQ2_LEVELS);
static IQ2_S: [u32; 1024] = words(6144, 8, &IQ2_LEVELS);
static IQ3_XXS: [u32; 256] = words(14_336, 4, &IQ3_XXS_LEVELS);
static IQ3_S: [u32; 512] = words(15_360, 4, &IQ3_S_LEVELS);
/// The sign bits of a word, from eight signs. Where seven are stored, the eighth makes their count even.
static SIGNS: [u32; 256] = signs();
static EVEN_SIGNS: [u32; 128] = signs();

const fn signed(magnitudes: [i8; 8]) -> [i8; 16] {
    let (mut levels, mut rank) = ([0; 16], 0);
    while rank < 8 {
        (levels[rank], levels[8 + rank]) = (magnitudes[rank], -magnitudes[rank]);
        rank += 1;
    }
    levels
}

const fn shift(column: usize) -> usize {
    column % 4 * 8 + column / 4 * 4
}

const fn words<const N: usize>(start: usize, width: usize, levels: &[i8; 16]) -> [u32; N] {
    let (mut words, mut at) = ([0; N], 0);
    while at < N * width {
        let mut rank = 0;
        while levels[rank] != GRIDS[start + at] as i8 {
            rank += 1;
        }
        words[at / width] |= (rank as u32) << shift(at % width);
        at += 1;
    }
    words
}

const fn signs<const N: usize>() -> [u32; N] {
    let (mut words, mut at) = ([0; N], 0);
    while at < 8 * N {
        let stored = (at / 8) as u32;
        let all = if N == 128 { stored | (stored.count_ones() % 2) << 7 } else { stored };
        words[at / 8] |= (all >> (at % 8) & 1) << (3 + shift(at % 8));
        at += 1;
    }
    words
}

impl GridType {
    pub const fn scheme(self) -> Scheme {
        let (levels, subs) = match self {
            Self::IQ2_XXS => (&IQ2_LEVELS, Subs::Whole),
            Self::IQ2_XS | Self::IQ2_S => (&IQ2_LEVELS, Subs::Halves),
            Self::IQ3_XXS => (&IQ3_XXS_LEVELS, Subs::Whole),
            Self::IQ3_S => (&IQ3_S_LEVELS, Subs::Whole),
        };
        Scheme { bits: 4, levels: Levels::Table(levels), span: 256, float: Float::F32, subs }
    }

    pub const fn size(self) -> usize {
        match self {
            Self::IQ2_XXS => 66,
            Self::IQ2_XS => 74,
            Self::IQ2_S => 82,
            Self::IQ3_XXS => 98,
            Self::IQ3_S => 110,
        }
    }

    /// Gives `put` the index, the four words and the sub-factors of each 32 columns of a block. Returns its scale.
    #[inline(always)]
    pub fn expand(self, block: &[u8], mut put: impl FnMut(usize, [u32; 4], [u8; 2])) -> f32 {
        /// Written out, since a closure that is called four times is not always inlined.
        macro_rules! four {
            (|$index:ident| $word:expr) => { four!($index, $word, 0 1 2 3) };
            ($index:ident, $word:expr, $($value:literal)*) => { [$({ let $index: usize = $value; $word }),*] };
        }
        let (scale, body) = block[..self.size()].split_at(2);
        let byte = |at: usize| usize::from(body[at]);
        let word = |at: usize| u32::from_le_bytes(*body[at..].first_chunk().expect("it is inside the block"));
        let even_signs = |packed: u32, index: usize| EVEN_SIGNS[(packed >> (7 * index) & 127) as usize];
        let odd = |nibble: usize| 2 * (nibble & 15) as u8 + 1;
        for run in 0..8 {
            let (words, subs) = match self {
                Self::IQ2_XXS => {
                    let rest = word(8 * run + 4);
                    (four!(|i| IQ2_XXS[byte(8 * run + i)] | even_signs(rest, i)), [odd(rest as usize >> 28), 0])
                }
                Self::IQ2_XS => {
                    let pair = |i: usize| byte(8 * run + 2 * i) | byte(8 * run + 2 * i + 1) << 8;
                    let subs = byte(64 + run);
                    (four!(|i| IQ2_XS[pair(i) & 511] | EVEN_SIGNS[pair(i) >> 9]), [odd(subs), odd(subs >> 4)])
                }
                Self::IQ2_S => {
                    let index = |i: usize| byte(4 * run + i) | (byte(64 + run) >> (2 * i) & 3) << 8;
                    let subs = byte(72 + run);
                    (four!(|i| IQ2_S[index(i)] | SIGNS[byte(32 + 4 * run + i)]), [odd(subs), odd(subs >> 4)])
                }
                Self::IQ3_XXS => {
                    let (rest, half) = (word(64 + 4 * run), |i: usize| IQ3_XXS[byte(8 * run + i)]);
                    (four!(|i| half(2 * i) | half(2 * i + 1) << 4 | even_signs(rest, i)), [odd(rest as usize >> 28), 0])
                }
                Self::IQ3_S => {
                    let high = byte(64 + run);
                    let half = |i: usize| IQ3_S[byte(8 * run + i) | high << (8 - i) & 256];
                    let words = four!(|i| half(2 * i) | half(2 * i + 1) << 4 | SIGNS[byte(72 + 4 * run + i)]);
                    (words, [odd(byte(104 + run / 2) >> (run % 2 * 4)), 0])
                }
            };
            put(run, words, subs);
        }
        let unit = match self {
            Self::IQ3_S => 1.0,
            Self::IQ3_XXS => 0.25,
            _ => 0.125,
        };
        f16::from_le_bytes([scale[0], scale[1]]).to_f32_const() * unit
    }

    pub(super) fn unpack(self, block: &[u8], codes: &mut [u8], subs: &mut [[u8; 2]]) -> f32 {
        self.expand(block, |run, words, pair| {
            subs[run] = pair;
            for (column, code) in codes[32 * run..][..32].iter_mut().enumerate() {
                *code = (words[column / 8] >> shift(column % 8) & 15) as u8;
            }
        })
    }
}
