//! GGUF's block types.

use crate::{Float, QuantRow, Scheme};

#[allow(non_camel_case_types, reason = "these are the format's own names")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BlockType {
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q8_0,
    Q4_K,
    Q5_K,
    Q6_K,
}

impl BlockType {
    pub const fn scheme(self) -> Scheme {
        let (bits, affine, span, sub_span) = match self {
            Self::Q4_0 => (4, false, 32, None),
            Self::Q4_1 => (4, true, 32, None),
            Self::Q5_0 => (5, false, 32, None),
            Self::Q5_1 => (5, true, 32, None),
            Self::Q8_0 => (8, false, 32, None),
            Self::Q4_K => (4, true, 256, Some(32)),
            Self::Q5_K => (5, true, 256, Some(32)),
            Self::Q6_K => (6, false, 256, Some(16)),
        };
        Scheme { bits, affine, span, float: Float::F16, sub_span }
    }

    /// The stored size of one block of `scheme().span` weights.
    pub const fn size(self) -> usize {
        match self {
            Self::Q4_0 => 18,
            Self::Q4_1 => 20,
            Self::Q5_0 => 22,
            Self::Q5_1 => 24,
            Self::Q8_0 => 34,
            Self::Q4_K => 144,
            Self::Q5_K => 176,
            Self::Q6_K => 210,
        }
    }

    pub(crate) fn unpack(self, stored: &[u8], row: &mut QuantRow) {
        let scheme = self.scheme();
        let blocks = stored.chunks_exact(self.size()).zip(row.codes.chunks_exact_mut(scheme.span));
        for (index, (block, codes)) in blocks.enumerate() {
            let scale_at = if self == Self::Q6_K { 208 } else { 0 };
            row.scales[2 * index..][..2].copy_from_slice(&block[scale_at..][..2]);
            if scheme.affine {
                row.biases[2 * index..][..2].copy_from_slice(&block[2..4]);
            }
            let body = &block[if scheme.affine { 4 } else { 2 }..];
            match self {
                Self::Q4_0 | Self::Q4_1 => split_nibbles::<16>(body, codes),
                Self::Q5_0 | Self::Q5_1 => five_bit_codes(body, codes),
                Self::Q8_0 => codes.iter_mut().zip(body).for_each(|(code, signed)| *code = signed ^ 0x80),
                Self::Q4_K | Self::Q5_K => {
                    six_bit_factors(&body[..12], &mut row.sub_scales[8 * index..], &mut row.sub_biases[8 * index..]);
                    k_codes(&body[12..], codes);
                }
                Self::Q6_K => {
                    six_bit_codes(block, codes);
                    let subs = row.sub_scales[16 * index..].iter_mut();
                    subs.zip(&block[192..208]).for_each(|(sub, &byte)| *sub = byte as i8);
                }
            }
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
fn six_bit_factors(packed: &[u8], scales: &mut [i8], biases: &mut [i8]) {
    for i in 0..4 {
        let (scale, minimum, rest) = (packed[i], packed[i + 4], packed[i + 8]);
        scales[i] = (scale & 63) as i8;
        scales[i + 4] = (rest & 15 | scale >> 6 << 4) as i8;
        biases[i] = -((minimum & 63) as i8);
        biases[i + 4] = -((rest >> 4 | minimum >> 6 << 4) as i8);
    }
}

/// 128 bytes of nibbles, after 32 bytes of fifth bits in Q5_K.
fn k_codes(body: &[u8], codes: &mut [u8]) {
    let (fifth_bits, nibbles) = body.split_at(body.len() - 128);
    for (bytes, codes) in nibbles.chunks_exact(32).zip(codes.chunks_exact_mut(64)) {
        split_nibbles::<32>(bytes, codes);
    }
    for (group, codes) in codes.chunks_exact_mut(32).enumerate() {
        codes.iter_mut().zip(fifth_bits).for_each(|(code, byte)| *code |= (byte >> group & 1) << 4);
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
