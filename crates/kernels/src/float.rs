//! Scalar conversions from the stored float types: f32, f16, bf16 and FP8 (E4M3).

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Float {
    F32,
    F16,
    Bf16,
}

impl Float {
    pub const fn size(self) -> usize {
        if matches!(self, Self::F32) { 4 } else { 2 }
    }

    pub(crate) fn read(self, bytes: &[u8], index: usize) -> f32 {
        let short = || u16::from_le_bytes(bytes.as_chunks().0[index]);
        match self {
            Self::F32 => f32::from_le_bytes(bytes.as_chunks().0[index]),
            Self::F16 => half::f16::from_bits(short()).to_f32(),
            Self::Bf16 => f32::from_bits(u32::from(short()) << 16),
        }
    }
}

/// E4M3 lies in f16's bits as a 256th of its value.
#[inline(always)]
pub(crate) fn fp8_in_f16(byte: u8) -> u16 {
    (byte as i8 as u16) << 7 & 0xBF80
}

pub(crate) fn widen_fp8(byte: u8) -> f32 {
    half::f16::from_bits(fp8_in_f16(byte)).to_f32() * 256.0
}
