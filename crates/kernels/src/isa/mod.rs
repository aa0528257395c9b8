//! The SIMD abstraction that kernels are generic over, with run-time detection of AVX2, AVX-512, VNNI and NEON.

/// Defines methods whose bodies are intrinsics of the implementing instruction set.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($(fn $name:ident($($arg:ident: $type:ty),*) $(-> $result:ty)? $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($arg: $type),*) $(-> $result)? {
            // SAFETY: `self` exists only where the CPU has the instructions, and each load or store goes through a
            // reference to an array of its full size.
            unsafe { $body }
        }
    )*};
}

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

use crate::sizes::LINE;
use crate::{LANES, PANEL, Tier};

#[derive(Clone, Copy)]
pub enum Any {
    Portable(portable::Portable),
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2<false>),
    #[cfg(target_arch = "x86_64")]
    AvxVnni(avx2::Avx2<true>),
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512),
    #[cfg(target_arch = "aarch64")]
    Neon(neon::Neon<false, false>),
    #[cfg(target_arch = "aarch64")]
    NeonDotprod(neon::Neon<true, false>),
    #[cfg(target_arch = "aarch64")]
    NeonI8mm(neon::Neon<true, true>),
}

impl Any {
    pub fn detect(tier: Tier) -> Option<Self> {
        match tier {
            Tier::Portable => Some(Self::Portable(portable::Portable)),
            #[cfg(target_arch = "x86_64")]
            Tier::Avx2 => avx2::Avx2::detect().map(Self::Avx2),
            #[cfg(target_arch = "x86_64")]
            Tier::Avx512Vnni | Tier::Avx512Bf16 => avx512::Avx512::detect(tier.has_bf16()).map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            Tier::AvxVnni => avx2::Avx2::detect().map(Self::AvxVnni),
            #[cfg(target_arch = "aarch64")]
            Tier::Neon => neon::Neon::detect(false).map(Self::Neon),
            #[cfg(target_arch = "aarch64")]
            Tier::NeonDotprod => neon::Neon::detect(false).map(Self::NeonDotprod),
            #[cfg(target_arch = "aarch64")]
            Tier::NeonI8mm | Tier::NeonBf16 => neon::Neon::detect(tier.has_bf16()).map(Self::NeonI8mm),
            _ => None,
        }
    }
}

/// An IQ codebook's entries (points), each as a word with its magnitudes' ranks in the places of their 4-bit codes.
#[repr(C, align(64))]
pub struct Points {
    pub words: [u32; 4096],
    /// The first ones in 16 bits: the upper half is raised by `16 / width`, into the unused bits of the lower.
    pub folded: [u16; 1024],
}

/// A codebook index for each output. Its low byte is in `low`, and its `high_bits` upper bits are at bit `at` of
/// `high`.
#[derive(Clone, Copy)]
pub struct Indexes<'a> {
    pub low: &'a [u8; PANEL],
    pub high: &'a [u8; PANEL],
    pub at: usize,
    pub high_bits: usize,
}

/// The numbers that an integer sum multiplies by activations.
#[derive(Clone, Copy)]
pub struct Factors {
    pub bits: usize,
    /// Whether they stand for numbers around zero, rather than from zero up.
    pub is_centred: bool,
    /// The steps of four columns in one sum: four or eight.
    pub steps: usize,
    /// Whether the activations may be below zero. Softmax weights are not, and their factors are signed bytes as they are.
    pub has_signed_rows: bool,
}

impl Factors {
    /// Whole bytes, raised by 128.
    pub const BYTES: Self = Self { bits: 8, is_centred: true, steps: 8, has_signed_rows: true };

    /// What is multiplied, less the number that it stands for.
    #[inline(always)]
    pub fn zero<I: Isa>(self) -> i32 {
        (i32::from(self.is_centred) << (self.bits - 1)) - if self.bits == 8 && I::CENTRES_BYTES { 128 } else { 0 }
    }

    /// Whether a 16-bit sum that starts by cancelling the zero point ends in range, though it may wrap on the way.
    #[inline(always)]
    pub fn starts_in_words(self) -> bool {
        self.is_centred && self.steps << (self.bits - 1) <= 128
    }
}

/// A value of an implementing type proves that the CPU has its instructions.
pub trait Isa: Copy {
    /// Sixteen floats.
    type Floats: Copy;
    /// Four weight codes for each of sixteen outputs.
    type Codes: Copy;
    /// Sixteen integer accumulators.
    type Sums: Copy;

    /// The vectors of sums that fit in registers together, and the most rows in a tile.
    const TILE_SUMS: usize;
    const TILE_ROWS: usize;
    /// The rows in a tile of bf16 products, whose latency needs more sums.
    const BF16_ROWS: usize = Self::TILE_ROWS;
    /// Those of a tile of f32 or f16 weights, which has no integer sums beside its products.
    const FLOAT_ROWS: usize = Self::TILE_ROWS;
    /// Expanding weights pays from this many whole tiles on.
    const EXPANDED_TILES: usize = 4;
    /// The prefetch distance in bytes, when a single tile reads a panel.
    const STREAM_LEAD: usize = 12_288;
    /// Whether 8-bit codes are multiplied as `code - 128`.
    const CENTRES_BYTES: bool;
    /// Whether products are summed in 16 bits first. Widening those is a multiplication, so `scale_sums` is free.
    const SUMS_IN_WORDS: bool = false;
    /// Whether `dot_pairs` is faster than four calls of `dot`.
    const PAIRS_ROWS: bool = false;
    /// Whether some CPUs with this instruction set have bf16 dot products. They share all other kernels.
    const MAY_HAVE_BF16: bool = false;

    fn tier(self) -> Tier;
    #[inline(always)]
    fn has_bf16(self) -> bool {
        false
    }
    /// Runs `body` in a function compiled for this instruction set.
    fn enter<R>(self, body: impl FnOnce() -> R) -> R;
    /// Hints that a line will be read later on. Any address will do.
    fn prefetch(self, address: *const u8);
    /// Fetches ahead of a tile that alone reads a panel, and is now at these bytes.
    #[inline(always)]
    fn prefetch_stream(self, start: *const u8, size: usize) {
        for offset in (0..size).step_by(LINE) {
            self.prefetch(start.wrapping_add(Self::STREAM_LEAD + offset));
        }
    }
    /// Hints that a line will be read soon, and only once.
    fn prefetch_once(self, address: *const u8);

    fn splat(self, value: f32) -> Self::Floats;
    fn load(self, values: &[f32; LANES]) -> Self::Floats;
    fn load_f16(self, bits: &[u16; LANES]) -> Self::Floats;
    fn load_bf16(self, bits: &[u16; LANES]) -> Self::Floats;
    /// The first or second (`half`) of each pair.
    fn load_paired_bf16(self, pairs: &[[u16; 2]; LANES], half: usize) -> Self::Floats;
    fn load_i8(self, values: &[i8; LANES]) -> Self::Floats;
    /// E4M3, as a 256th of its value.
    fn load_fp8(self, bytes: &[u8; LANES]) -> Self::Floats;
    /// The four bits at bit `at` of each byte.
    fn load_nibbles(self, bytes: &[u8; LANES], at: u32) -> Self::Floats;
    fn store(self, values: Self::Floats, out: &mut [f32; LANES]);
    fn store_f16(self, values: Self::Floats, out: &mut [u16; LANES]);
    /// Rounds values within `-127..=127` to the nearest integer, ties to even, and returns the integers' sum.
    fn store_i8(self, values: Self::Floats, out: &mut [i8; LANES]) -> i32;

    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn sub(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn div(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a * b + c`
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    /// `b` where either is NaN, as is `min`.
    fn max(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn min(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// Shifts each lane's lowest bits into its exponent.
    fn shift_to_exponent(self, values: Self::Floats) -> Self::Floats;
    /// Both reductions fold the upper half onto the lower until one lane is left.
    fn reduce_sum(self, values: Self::Floats) -> f32;
    fn reduce_max(self, values: Self::Floats) -> f32;

    fn load_codes(self, bytes: &[u8; 4 * LANES]) -> Self::Codes;
    /// In each byte, moves the field of `width` bits at bit `from` to bit `to`, and clears the rest.
    fn field(self, codes: Self::Codes, width: u32, from: u32, to: u32) -> Self::Codes;
    fn or(self, a: Self::Codes, b: Self::Codes) -> Self::Codes;
    fn load_table(self, table: &[u8; 16]) -> Self::Codes;
    /// Replaces each byte, which is under 16, by its entry in a loaded table.
    fn look_up(self, table: Self::Codes, codes: Self::Codes) -> Self::Codes;
    fn store_codes(self, codes: Self::Codes, out: &mut [u8; 4 * LANES]);
    /// Looks up each output's codebook entry, which has `width` ranks.
    #[inline(always)]
    fn gather(self, points: &Points, _width: usize, indexes: Indexes) -> [Self::Codes; 2] {
        let (Indexes { low, high, at, high_bits }, mut words) = (indexes, [[0; 4]; PANEL]);
        for lane in 0..PANEL {
            let high = usize::from(high[lane]) >> at & ((1 << high_bits) - 1);
            words[lane] = points.words[high << 8 | usize::from(low[lane])].to_le_bytes();
        }
        let vectors = words.as_flattened().as_chunks().0;
        [self.load_codes(&vectors[0]), self.load_codes(&vectors[1])]
    }

    /// Puts whole bytes into the form that `dot` takes, as `CENTRES_BYTES` says.
    #[inline(always)]
    fn centre(self, codes: Self::Codes) -> Self::Codes {
        codes
    }

    /// `start` is one of a `Block`'s `starts`, or zero.
    fn start_sums(self, factors: Factors, start: i32) -> Self::Sums;
    /// Makes fresh sums come out times each lane's signed byte or low nibble, and plus any `earlier` sums.
    #[inline(always)]
    fn scale_sums(
        self,
        _fresh: Self::Sums,
        _scales: &[u8; LANES],
        _is_nibble: bool,
        _earlier: Option<Self::Sums>,
    ) -> Self::Sums {
        unreachable!("sums are scaled only where `SUMS_IN_WORDS` says so")
    }
    /// Adds to each sum the products of its four codes with four activations. `step` counts the calls since
    /// `start_sums`, and a sum is complete after all of the factors' steps.
    fn dot(self, factors: Factors, sums: Self::Sums, codes: Self::Codes, four: i32, step: usize) -> Self::Sums;
    /// `dot` for two rows and two steps at once. The sums are in an order of the instruction set's own.
    #[inline(always)]
    fn dot_pairs(self, _sums: [Self::Sums; 2], _codes: [Self::Codes; 2], _eights: [[i32; 2]; 2]) -> [Self::Sums; 2] {
        unreachable!("rows are paired only where `PAIRS_ROWS` says so")
    }
    /// Puts two rows' sums into that order, or back.
    #[inline(always)]
    fn transpose_pairs(self, sums: [Self::Sums; 2]) -> [Self::Sums; 2] {
        sums
    }
    fn finish_sums(self, sums: Self::Sums) -> Self::Floats;

    /// Rounds to the nearest bf16, ties to even, and stores them in pairs.
    #[inline(always)]
    fn store_bf16(self, _values: [Self::Floats; 2], _out: &mut [u32; LANES]) {
        unreachable!("bf16 is computed only where `has_bf16` says so")
    }
    /// Adds to each sum the products of its pair of bf16 weights with a pair of activations.
    #[inline(always)]
    fn dot_bf16(self, _sums: Self::Floats, _weights: Self::Codes, _pair: u32) -> Self::Floats {
        unreachable!("bf16 is computed only where `has_bf16` says so")
    }

    /// Runs the fastest 8-bit multiply-add loop there is, and returns the multiply-adds done.
    fn peak_loop(self, rounds: u64) -> u64;
}

/// The byte mask of a field of `width` bits at bit `at`.
#[inline(always)]
const fn field_mask(width: u32, at: u32) -> u8 {
    (((1u32 << width) - 1) << at) as u8
}
