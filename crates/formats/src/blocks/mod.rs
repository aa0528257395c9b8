//! GGUF's block quantization types: the legacy quants (Q4_0 to Q8_0), K-quants, IQ quants, MXFP4 and NVFP4.

mod iq;

pub use iq::{IqBlock, IqType};

use crate::scheme::{DOUBLED_FP4, power_of_two};
use crate::{Float, Levels, QuantRow, Scheme, SubScales};

#[allow(non_camel_case_types, reason = "these are the format's own names")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum BlockType {
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q8_0,
    Q2_K,
    Q3_K,
    Q4_K,
    Q5_K,
    Q6_K,
    IQ4_NL,
    IQ4_XS,
    MXFP4,
    NVFP4,
    Iq(IqType),
}

const IQ4: Levels = Levels::Table(&[-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]);

impl BlockType {
    /// Each type with its `ggml_type` id.
    pub const ALL: [(u32, Self); 21] = [
        (2, Self::Q4_0),
        (3, Self::Q4_1),
        (6, Self::Q5_0),
        (7, Self::Q5_1),
        (8, Self::Q8_0),
        (10, Self::Q2_K),
        (11, Self::Q3_K),
        (12, Self::Q4_K),
        (13, Self::Q5_K),
        (14, Self::Q6_K),
        (16, Self::Iq(IqType::IQ2_XXS)),
        (17, Self::Iq(IqType::IQ2_XS)),
        (18, Self::Iq(IqType::IQ3_XXS)),
        (19, Self::Iq(IqType::IQ1_S)),
        (20, Self::IQ4_NL),
        (21, Self::Iq(IqType::IQ3_S)),
        (22, Self::Iq(IqType::IQ2_S)),
        (23, Self::IQ4_XS),
        (29, Self::Iq(IqType::IQ1_M)),
        (39, Self::MXFP4),
        (40, Self::NVFP4),
    ];

    pub fn name(self) -> String {
        if let Self::Iq(iq) = self { format!("{iq:?}") } else { format!("{self:?}") }
    }

    /// The scheme, and the stored size of one block of `group_size` weights.
    const fn describe(self) -> (Scheme, usize) {
        use Levels::{Affine, Centred};
        let (bits, levels, group_size, float, sub_scales, size) = match self {
            Self::Q4_0 => (4, Centred, 32, Float::F16, SubScales::None, 18),
            Self::Q4_1 => (4, Affine, 32, Float::F16, SubScales::None, 20),
            Self::Q5_0 => (5, Centred, 32, Float::F16, SubScales::None, 22),
            Self::Q5_1 => (5, Affine, 32, Float::F16, SubScales::None, 24),
            Self::Q8_0 => (8, Centred, 32, Float::F16, SubScales::None, 34),
            Self::Q2_K => (2, Affine, 256, Float::F16, SubScales::NibbleHalves, 84),
            Self::Q3_K => (3, Centred, 256, Float::F16, SubScales::Halves, 110),
            Self::Q4_K => (4, Affine, 256, Float::F16, SubScales::Whole, 144),
            Self::Q5_K => (5, Affine, 256, Float::F16, SubScales::Whole, 176),
            Self::Q6_K => (6, Centred, 256, Float::F16, SubScales::Halves, 210),
            Self::IQ4_NL => (4, IQ4, 32, Float::F16, SubScales::None, 18),
            Self::IQ4_XS => (4, IQ4, 256, Float::F16, SubScales::Whole, 136),
            Self::MXFP4 => (4, DOUBLED_FP4, 32, Float::Bf16, SubScales::None, 17),
            Self::NVFP4 => (4, DOUBLED_FP4, 64, Float::F32, SubScales::Fp8Halves, 36),
            Self::Iq(iq) => return (iq.scheme(), iq.size()),
        };
        (Scheme { bits, levels, group_size, float, sub_scales }, size)
    }

    pub const fn scheme(self) -> Scheme {
        self.describe().0
    }

    /// The stored size of one block of `scheme().group_size` weights.
    pub const fn size(self) -> usize {
        self.describe().1
    }

    /// Only NVFP4 has a `factor`, which is a tensor of its own.
    pub(crate) fn unpack(self, stored: &[u8], factor: f32, row: &mut QuantRow) {
        let scheme = self.scheme();
        let (float, pairs) =
            (scheme.float.size(), if scheme.sub_scales == SubScales::None { 0 } else { scheme.group_size / 32 });
        let blocks = stored.chunks_exact(self.size()).zip(row.codes.chunks_exact_mut(scheme.group_size));
        for (index, (block, codes)) in blocks.enumerate() {
            let (scale, sub_scales) =
                (&mut row.scales[float * index..][..float], &mut row.sub_scales[pairs * index..][..pairs]);
            let (factors, body) = match self {
                Self::Q2_K | Self::Q3_K | Self::Q6_K => {
                    let (body, factors) = block.split_at(block.len() - if scheme.has_biases() { 4 } else { 2 });
                    (factors, body)
                }
                Self::MXFP4 => (&power_of_two(block[0], 1)[..], &block[1..]),
                Self::NVFP4 => (&(factor / 2.0).to_le_bytes()[..], block),
                Self::Iq(iq) => (&iq.unpack(block, codes, sub_scales).to_le_bytes()[..], block),
                _ => block.split_at(if scheme.has_biases() { 4 } else { 2 }),
            };
            match scheme.float {
                Float::F32 => scale[..4].copy_from_slice(&factors[..4]),
                _ => scale[..2].copy_from_slice(&factors[..2]),
            }
            if scheme.has_biases() {
                row.biases[2 * index..][..2].copy_from_slice(&factors[2..4]);
            }
            self.unpack_body(body, codes, sub_scales);
        }
    }

    #[inline(always)]
    fn unpack_body(self, body: &[u8], codes: &mut [u8], sub_scales: &mut [[u8; 2]]) {
        match self {
            Self::Q4_0 | Self::Q4_1 | Self::IQ4_NL | Self::MXFP4 => split_nibbles::<16>(body, codes),
            Self::Q5_0 | Self::Q5_1 => five_bit_codes(body, codes),
            Self::Q8_0 => codes.iter_mut().zip(body).for_each(|(code, signed)| *code = signed ^ 0x80),
            Self::Q2_K => {
                sub_scales.as_flattened_mut().copy_from_slice(&body[..16]);
                two_bit_codes(&body[16..], codes);
            }
            Self::Q3_K => {
                two_bit_codes(&body[32..], codes);
                add_bit(&body[..32], 2, codes);
                for (i, sub) in sub_scales.as_flattened_mut().iter_mut().enumerate() {
                    let (low, high) = (body[96 + i % 8] >> (i / 8 * 4) & 15, body[104 + i % 4] >> (i / 4 * 2) & 3);
                    *sub = (low | high << 4).wrapping_sub(32);
                }
            }
            Self::Q4_K | Self::Q5_K => {
                six_bit_factors(&body[..12], sub_scales);
                let (fifth_bits, nibbles) = body[12..].split_at(body.len() - 140);
                for (bytes, codes) in nibbles.chunks_exact(32).zip(codes.chunks_exact_mut(64)) {
                    split_nibbles::<32>(bytes, codes);
                }
                add_bit(fifth_bits, 4, codes);
            }
            Self::Q6_K => {
                six_bit_codes(body, codes);
                sub_scales.as_flattened_mut().copy_from_slice(&body[192..]);
            }
            Self::IQ4_XS => {
                for (i, (sub, codes)) in sub_scales.iter_mut().zip(codes.chunks_exact_mut(32)).enumerate() {
                    let (low, high) = (body[2 + i / 2] >> (i % 2 * 4) & 15, body[i / 4] >> (i % 4 * 2) & 3);
                    *sub = [(low | high << 4).wrapping_sub(32), 0];
                    split_nibbles::<16>(&body[6 + 16 * i..], codes);
                }
            }
            Self::NVFP4 => {
                for (i, (sub, codes)) in
                    sub_scales.as_flattened_mut().iter_mut().zip(codes.chunks_exact_mut(16)).enumerate()
                {
                    // These scales have no sign, and their NaN means zero.
                    *sub = if body[i] == 0x7F { 0 } else { body[i] & 0x7F };
                    split_nibbles::<8>(&body[4 + 8 * i..], codes);
                }
            }
            Self::Iq(_) => {}
        }
    }
}

/// `N` bytes hold `2 * N` codes: the low nibbles first, then the high ones.
fn split_nibbles<const N: usize>(bytes: &[u8], codes: &mut [u8]) {
    let bytes: [u8; N] = *bytes.first_chunk().expect("the block holds its nibbles");
    codes[..N].copy_from_slice(&bytes.map(|byte| byte & 15));
    codes[N..2 * N].copy_from_slice(&bytes.map(|byte| byte >> 4));
}

fn five_bit_codes(body: &[u8], codes: &mut [u8]) {
    split_nibbles::<16>(&body[4..], codes);
    for (column, code) in codes.iter_mut().enumerate() {
        *code |= (body[column / 8] >> (column % 8) & 1) << 4;
    }
}

/// Eight scales and eight minimums in twelve bytes. The last four of each borrow the top bits of the first four.
fn six_bit_factors(packed: &[u8], sub_scales: &mut [[u8; 2]]) {
    for i in 0..4 {
        let (scale, minimum, rest) = (packed[i], packed[i + 4], packed[i + 8]);
        sub_scales[i] = [scale & 63, (minimum & 63).wrapping_neg()];
        sub_scales[i + 4] = [rest & 15 | scale >> 6 << 4, (rest >> 4 | minimum >> 6 << 4).wrapping_neg()];
    }
}

/// Each 32 bytes hold four runs of 32 codes, the first run in the lowest bits.
fn two_bit_codes(bytes: &[u8], codes: &mut [u8]) {
    for (run, codes) in codes.chunks_exact_mut(32).enumerate() {
        codes.iter_mut().zip(&bytes[run / 4 * 32..]).for_each(|(code, byte)| *code = byte >> (run % 4 * 2) & 3);
    }
}

/// 32 bytes hold one more bit for each of eight runs of 32 codes.
fn add_bit(bytes: &[u8], place: u32, codes: &mut [u8]) {
    for (run, codes) in codes.chunks_exact_mut(32).enumerate() {
        codes.iter_mut().zip(bytes).for_each(|(code, byte)| *code |= (byte >> run & 1) << place);
    }
}

fn six_bit_codes(block: &[u8], codes: &mut [u8]) {
    for (half, codes) in codes.chunks_exact_mut(128).enumerate() {
        split_nibbles::<64>(&block[64 * half..], codes);
        let top_bits = &block[128 + 32 * half..][..32];
        for (quarter, codes) in codes.chunks_exact_mut(32).enumerate() {
            codes.iter_mut().zip(top_bits).for_each(|(code, byte)| *code |= (byte >> (2 * quarter) & 3) << 4);
        }
    }
}
