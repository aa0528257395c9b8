//! AVX2 with FMA and F16C: two registers a vector, and `vpmaddubsw` or AVX-VNNI for the integer sums.

use core::arch::asm;
use core::arch::x86_64::*;

use super::{Factors, Indexes, Isa, Points, field_mask};
use crate::{LANES, Tier};

#[derive(Clone, Copy)]
pub struct Avx2<const VNNI: bool>(());

cpufeatures::new!(features, "avx2", "fma", "f16c");
cpufeatures::new!(vnni, "avxvnni");

impl<const VNNI: bool> Avx2<VNNI> {
    pub fn detect() -> Option<Self> {
        (features::get() && (!VNNI || vnni::get())).then_some(Self(()))
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
fn enabled<R>(body: impl FnOnce() -> R) -> R {
    body()
}

#[target_feature(enable = "avx2,fma,f16c,avxvnni")]
fn with_vnni<R>(body: impl FnOnce() -> R) -> R {
    body()
}

type Floats = [__m256; 2];
type Ints = [__m256i; 2];

/// Products accumulate in 16 bits for as long as they cannot overflow.
#[derive(Clone, Copy)]
pub struct Sums {
    narrow: Ints,
    wide: Ints,
    /// What `narrow` is multiplied by as it is widened.
    scales: Ints,
}

/// How many pairs of products fit in 16 bits: without a start, 8 for 4-bit codes, down to 1 for whole bytes.
#[inline(always)]
fn narrow_steps(factors: Factors) -> usize {
    if factors.starts_in_words() { factors.steps } else { factors.steps.min(1 << 7usize.saturating_sub(factors.bits)) }
}

/// The expression, for each half of a vector.
macro_rules! halves {
    ($half:ident => $value:expr) => {
        [
            {
                let $half = 0;
                $value
            },
            {
                let $half = 1;
                $value
            },
        ]
    };
}

/// An optimization barrier. Without it the compiler finishes one row's sums before it starts the next, and spills all
/// the codes that the rows share.
#[inline]
#[target_feature(enable = "avx2")]
fn pinned(mut sum: __m256i) -> __m256i {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {0} */", inout(ymm_reg) sum, options(nomem, nostack, preserves_flags)) };
    sum
}

#[inline]
#[target_feature(enable = "avx2")]
pub fn sum_of_eight(eight: __m256) -> f32 {
    let four = _mm_add_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
    let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
    _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
}

#[inline]
#[target_feature(enable = "avx2")]
pub fn max_of_eight(eight: __m256) -> f32 {
    let four = _mm_max_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
    let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
    _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
}

/// `psadbw` sums unsigned bytes, so each is first raised by 128.
#[inline]
#[target_feature(enable = "avx2")]
pub fn sum_of_bytes(signed: __m128i) -> i32 {
    let sums = _mm_sad_epu8(_mm_xor_si128(signed, _mm_set1_epi8(i8::MIN)), _mm_setzero_si128());
    _mm_cvtsi128_si32(_mm_add_epi32(sums, _mm_unpackhi_epi64(sums, sums))) - 16 * 128
}

#[inline]
#[target_feature(enable = "avx2")]
pub fn fp8_in_f16(bytes: &[u8; LANES]) -> __m256i {
    // SAFETY: the load is as large as the array.
    let wide = _mm256_cvtepi8_epi16(unsafe { _mm_loadu_si128(bytes.as_ptr().cast()) });
    _mm256_and_si256(_mm256_slli_epi16::<7>(wide), _mm256_set1_epi16(0xBF80_u16 as i16))
}

/// The codebook entries of eight outputs.
#[inline]
#[target_feature(enable = "avx2")]
pub fn gather_eight(points: &Points, indexes: Indexes, first: usize) -> __m256i {
    let mask = _mm256_set1_epi32(((1 << indexes.high_bits.min(4)) - 1) << 8);
    // SAFETY: each load is of a slice of eight bytes. No index has more than twelve bits, so each is inside the table.
    unsafe {
        let low = _mm256_cvtepu8_epi32(_mm_loadl_epi64(indexes.low[first..][..8].as_ptr().cast()));
        let high = _mm256_cvtepu8_epi32(_mm_loadl_epi64(indexes.high[first..][..8].as_ptr().cast()));
        let high = _mm256_and_si256(_mm256_sll_epi32(high, _mm_cvtsi32_si128(8 - indexes.at as i32)), mask);
        _mm256_i32gather_epi32::<4>(points.words.as_ptr().cast(), _mm256_or_si256(low, high))
    }
}

impl<const VNNI: bool> Isa for Avx2<VNNI> {
    type Floats = Floats;
    type Codes = Ints;
    type Sums = Sums;

    const TILE_SUMS: usize = 4;
    const TILE_ROWS: usize = 4;
    const FLOAT_ROWS: usize = 6;
    /// On Zen 3, this decodes a seventh faster than the usual distance.
    const STREAM_LEAD: usize = 2048;
    const CENTRES_BYTES: bool = !VNNI;
    const SUMS_IN_WORDS: bool = !VNNI;

    fn tier(self) -> Tier {
        if VNNI { Tier::AvxVnni } else { Tier::Avx2 }
    }

    #[inline(always)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        // SAFETY: `detect` found these features.
        unsafe { if VNNI { with_vnni(body) } else { enabled(body) } }
    }

    intrinsics! {
        fn prefetch(address: *const u8) { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
        fn prefetch_once(address: *const u8) { _mm_prefetch::<_MM_HINT_NTA>(address.cast()) }

        fn splat(value: f32) -> Floats { [_mm256_set1_ps(value); 2] }
        fn load(values: &[f32; LANES]) -> Floats { halves!(h => _mm256_loadu_ps(values[8 * h..].as_ptr())) }
        fn load_f16(bits: &[u16; LANES]) -> Floats {
            halves!(h => _mm256_cvtph_ps(_mm_loadu_si128(bits[8 * h..].as_ptr().cast())))
        }
        fn load_bf16(bits: &[u16; LANES]) -> Floats {
            let wide = halves!(h => _mm256_cvtepu16_epi32(_mm_loadu_si128(bits[8 * h..].as_ptr().cast())));
            halves!(h => _mm256_castsi256_ps(_mm256_slli_epi32::<16>(wide[h])))
        }
        fn load_paired_bf16(pairs: &[[u16; 2]; LANES], half: usize) -> Floats {
            halves!(h => {
                let words = _mm256_loadu_si256(pairs[8 * h..].as_ptr().cast());
                _mm256_castsi256_ps(match half {
                    0 => _mm256_slli_epi32::<16>(words),
                    _ => _mm256_and_si256(words, _mm256_set1_epi32(!0xFFFF)),
                })
            })
        }
        fn load_i8(values: &[i8; LANES]) -> Floats {
            halves!(h => _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(values[8 * h..].as_ptr().cast()))))
        }
        fn load_fp8(bytes: &[u8; LANES]) -> Floats {
            let bits = fp8_in_f16(bytes);
            [_mm256_cvtph_ps(_mm256_castsi256_si128(bits)), _mm256_cvtph_ps(_mm256_extracti128_si256::<1>(bits))]
        }
        fn load_nibbles(bytes: &[u8; LANES], at: u32) -> Floats {
            let wide = halves!(h => _mm256_cvtepu8_epi32(_mm_loadl_epi64(bytes[8 * h..].as_ptr().cast())));
            let moved = halves!(h => _mm256_srl_epi32(wide[h], _mm_cvtsi32_si128(at as i32)));
            halves!(h => _mm256_cvtepi32_ps(_mm256_and_si256(moved[h], _mm256_set1_epi32(15))))
        }
        fn store(values: Floats, out: &mut [f32; LANES]) {
            halves!(h => _mm256_storeu_ps(out[8 * h..].as_mut_ptr(), values[h]));
        }
        fn store_f16(values: Floats, out: &mut [u16; LANES]) {
            let narrow = halves!(h => _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(values[h]));
            _mm256_storeu_si256(out.as_mut_ptr().cast(), _mm256_set_m128i(narrow[1], narrow[0]))
        }
        fn store_i8(values: Floats, out: &mut [i8; LANES]) -> i32 {
            let words = _mm256_packs_epi32(_mm256_cvtps_epi32(values[0]), _mm256_cvtps_epi32(values[1]));
            let bytes = _mm_packs_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256::<1>(words));
            // Packing works within 128-bit lanes, which leaves the middle two groups of four swapped.
            _mm_storeu_si128(out.as_mut_ptr().cast(), _mm_shuffle_epi32::<0b11_01_10_00>(bytes));
            sum_of_bytes(bytes)
        }

        fn add(a: Floats, b: Floats) -> Floats { halves!(h => _mm256_add_ps(a[h], b[h])) }
        fn sub(a: Floats, b: Floats) -> Floats { halves!(h => _mm256_sub_ps(a[h], b[h])) }
        fn mul(a: Floats, b: Floats) -> Floats { halves!(h => _mm256_mul_ps(a[h], b[h])) }
        fn div(a: Floats, b: Floats) -> Floats { halves!(h => _mm256_div_ps(a[h], b[h])) }
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats { halves!(h => _mm256_fmadd_ps(a[h], b[h], c[h])) }
        fn max(a: Floats, b: Floats) -> Floats { halves!(h => _mm256_max_ps(a[h], b[h])) }
        fn min(a: Floats, b: Floats) -> Floats { halves!(h => _mm256_min_ps(a[h], b[h])) }
        fn shift_to_exponent(values: Floats) -> Floats {
            halves!(h => _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(values[h]))))
        }
        fn reduce_sum(values: Floats) -> f32 { sum_of_eight(_mm256_add_ps(values[0], values[1])) }
        fn reduce_max(values: Floats) -> f32 { max_of_eight(_mm256_max_ps(values[0], values[1])) }

        fn load_codes(bytes: &[u8; 4 * LANES]) -> Ints {
            halves!(h => _mm256_loadu_si256(bytes[32 * h..].as_ptr().cast()))
        }
        fn field(codes: Ints, width: u32, from: u32, to: u32) -> Ints {
            let count = _mm_cvtsi32_si128(from.abs_diff(to) as i32);
            let moved = match from > to {
                true => halves!(h => _mm256_srl_epi16(codes[h], count)),
                false => halves!(h => _mm256_sll_epi16(codes[h], count)),
            };
            halves!(h => _mm256_and_si256(moved[h], _mm256_set1_epi8(field_mask(width, to) as i8)))
        }
        fn or(a: Ints, b: Ints) -> Ints { halves!(h => _mm256_or_si256(a[h], b[h])) }
        fn load_table(table: &[u8; 16]) -> Ints {
            [_mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast())); 2]
        }
        fn look_up(table: Ints, codes: Ints) -> Ints { halves!(h => _mm256_shuffle_epi8(table[h], codes[h])) }
        fn store_codes(codes: Ints, out: &mut [u8; 4 * LANES]) {
            halves!(h => _mm256_storeu_si256(out[32 * h..].as_mut_ptr().cast(), codes[h]));
        }
        fn gather(points: &Points, _width: usize, indexes: Indexes) -> [Ints; 2] {
            halves!(v => halves!(h => gather_eight(points, indexes, LANES * v + 8 * h)))
        }

        fn centre(codes: Ints) -> Ints {
            if VNNI { codes } else { halves!(h => _mm256_xor_si256(codes[h], _mm256_set1_epi8(i8::MIN))) }
        }

        fn start_sums(factors: Factors, start: i32) -> Sums {
            let (zero, start) = ([_mm256_setzero_si256(); 2], [_mm256_set1_epi32(start); 2]);
            let (narrow, wide) = if !VNNI && factors.starts_in_words() { (start, zero) } else { (zero, start) };
            Sums { narrow, wide, scales: [_mm256_set1_epi16(1); 2] }
        }
        fn scale_sums(fresh: Sums, scales: &[u8; LANES], is_nibble: bool, earlier: Option<Sums>) -> Sums {
            let bytes = _mm256_broadcastsi128_si256(_mm_loadu_si128(scales.as_ptr().cast()));
            let scales = halves!(h => {
                // Each lane's byte goes to all four of its bytes.
                let lanes = _mm256_add_epi32(_mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7), _mm256_set1_epi32(8 * h));
                let spread = _mm256_shuffle_epi8(bytes, _mm256_mullo_epi32(lanes, _mm256_set1_epi32(0x0101_0101)));
                if is_nibble { _mm256_and_si256(spread, _mm256_set1_epi16(15)) } else { _mm256_srai_epi16::<8>(spread) }
            });
            // No scaled sum has a wide start.
            Sums { narrow: fresh.narrow, wide: if let Some(earlier) = earlier { earlier.wide } else { fresh.wide }, scales }
        }
        fn dot(factors: Factors, sums: Sums, codes: Ints, four: i32, step: usize) -> Sums {
            let four = _mm256_set1_epi32(four);
            if VNNI {
                let (unsigned, signed) = if factors.has_signed_rows { (codes, [four; 2]) } else { ([four; 2], codes) };
                let wide = halves!(h => pinned(_mm256_dpbusd_avx_epi32(sums.wide[h], unsigned[h], signed[h])));
                return Sums { wide, ..sums };
            }
            let products = if !factors.has_signed_rows {
                halves!(h => _mm256_maddubs_epi16(four, codes[h]))
            } else if factors.bits == 8 {
                // Whole bytes would saturate, so they are centred and hand their signs to the activations.
                halves!(h => _mm256_maddubs_epi16(_mm256_abs_epi8(codes[h]), _mm256_sign_epi8(four, codes[h])))
            } else {
                halves!(h => _mm256_maddubs_epi16(codes[h], four))
            };
            let narrow = halves!(h => _mm256_add_epi16(sums.narrow[h], products[h]));
            if (step + 1).is_multiple_of(narrow_steps(factors)) {
                let wide = halves!(h => _mm256_add_epi32(sums.wide[h], _mm256_madd_epi16(narrow[h], sums.scales[h])));
                Sums { narrow: [_mm256_setzero_si256(); 2], wide: halves!(h => pinned(wide[h])), ..sums }
            } else {
                Sums { narrow: halves!(h => pinned(narrow[h])), ..sums }
            }
        }
        fn finish_sums(sums: Sums) -> Floats { halves!(h => _mm256_cvtepi32_ps(sums.wide[h])) }
    }

    fn peak_loop(self, rounds: u64) -> u64 {
        macro_rules! repeat {
            ($($instruction:literal),*) => {
                asm!(
                    "2:",
                    ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11",
                    $($instruction,)*
                    ".endr",
                    "dec rax",
                    "jnz 2b",
                    "vzeroupper",
                    inout("rax") rounds.max(1) => _,
                    clobber_abi("sysv64"),
                    options(nomem, nostack),
                )
            };
        }
        // SAFETY: `detect` found the instructions. The loop touches no memory, and only registers that a C call may
        // change.
        unsafe {
            match VNNI {
                true => repeat!("{{vex}} vpdpbusd ymm\\n, ymm14, ymm15"),
                false => repeat!("vpmaddubsw ymm12, ymm14, ymm15", "vpaddw ymm\\n, ymm\\n, ymm12"),
            }
        }
        rounds.max(1) * 12 * 32
    }
}
