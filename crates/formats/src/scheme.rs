//! The common block-quantization scheme that every quantized format is unpacked to, without loss.

use half::f16;

use crate::Float;

/// How a row of unsigned codes becomes weights: `scale * sub_scale * level(code) + bias * sub_bias`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Scheme {
    pub bits: usize,
    pub levels: Levels,
    /// The number of columns that share a scale and a bias.
    pub group_size: usize,
    /// The type of scales and biases.
    pub float: Float,
    pub sub_scales: SubScales,
}

/// What a code stands for. Only `Affine` codes have a bias.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Levels {
    /// The code itself.
    Affine,
    /// The code less `2^(bits - 1)`.
    Centred,
    Table(&'static [i8; 16]),
    /// An E4M3 float.
    Fp8,
}

/// The kind of sub-block scales, as in K-quants. Each block of 32 columns has two bytes for them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum SubScales {
    /// There are none, and both factors are 1.
    None,
    /// A signed sub-scale and a signed sub-bias.
    Whole,
    /// A signed sub-scale for each 16 columns.
    Halves,
    /// An E4M3 sub-scale for each 16 columns.
    Fp8Halves,
    /// For each 16 columns, a sub-scale in the low nibble and a negated sub-bias in the high one.
    NibbleHalves,
}

/// The FP4 (E2M1) values, doubled so that they are integers.
pub(crate) const DOUBLED_FP4: Levels = Levels::Table(&[0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]);

/// Widens E4M3 by way of f16, whose exponent's bias is larger by eight. Its NaN, which no weight is, reads as 480.
fn fp8(byte: u8) -> f32 {
    f16::from_bits(u16::from(byte & 0x80) << 8 | u16::from(byte & 0x7F) << 7).to_f32() * 256.0
}

/// `2^(exponent - 127 - halvings)`, as a little-endian bf16.
pub(crate) fn power_of_two(exponent: u8, halvings: u8) -> [u8; 2] {
    let bits: u16 = match i32::from(exponent) - i32::from(halvings) {
        normal @ 1.. => (normal as u16) << 7,
        subnormal => 0x40 >> -subnormal,
    };
    bits.to_le_bytes()
}

impl Scheme {
    pub const fn affine(bits: usize, group_size: usize, float: Float) -> Self {
        Self { bits, levels: Levels::Affine, group_size, float, sub_scales: SubScales::None }
    }

    pub const fn has_biases(self) -> bool {
        matches!(self.levels, Levels::Affine)
    }

    fn level(self, code: u8) -> f32 {
        match self.levels {
            Levels::Affine => code.into(),
            Levels::Centred => f32::from(code) - (1 << (self.bits - 1)) as f32,
            Levels::Table(table) => table[usize::from(code)].into(),
            Levels::Fp8 => fp8(code),
        }
    }
}

/// One row's parts. Those that its scheme lacks are empty.
#[derive(Clone, Debug)]
pub struct QuantRow {
    pub codes: Vec<u8>,
    /// Little-endian values of the scheme's float type, as are the biases.
    pub scales: Vec<u8>,
    pub biases: Vec<u8>,
    pub sub_scales: Vec<[u8; 2]>,
}

impl QuantRow {
    pub fn new(scheme: Scheme, cols: usize) -> Self {
        let float_bytes = cols / scheme.group_size * scheme.float.size();
        Self {
            codes: vec![0; cols],
            scales: vec![0; float_bytes],
            biases: vec![0; if scheme.has_biases() { float_bytes } else { 0 }],
            sub_scales: vec![[0; 2]; if scheme.sub_scales == SubScales::None { 0 } else { cols / 32 }],
        }
    }

    pub fn decode(&self, scheme: Scheme, out: &mut [f32]) {
        let group = if scheme.sub_scales == SubScales::None { scheme.group_size } else { 16 };
        for (index, (weights, codes)) in out.chunks_mut(group).zip(self.codes.chunks(group)).enumerate() {
            let pair = self.sub_scales.get(index / 2).copied().unwrap_or_default();
            let (half, signed) = (pair[index % 2], |byte: u8| f32::from(byte as i8));
            let (sub_scale, sub_bias) = match scheme.sub_scales {
                SubScales::None => (1.0, 1.0),
                SubScales::Whole => (signed(pair[0]), signed(pair[1])),
                SubScales::Halves => (signed(half), 1.0),
                SubScales::Fp8Halves => (fp8(half), 1.0),
                SubScales::NibbleHalves => (f32::from(half & 15), -f32::from(half >> 4)),
            };
            let outer = |factors: &[u8]| scheme.float.get(factors, index * group / scheme.group_size);
            let scale = outer(&self.scales) * sub_scale;
            let bias = if scheme.has_biases() { outer(&self.biases) * sub_bias } else { 0.0 };
            for (weight, &code) in weights.iter_mut().zip(codes) {
                *weight = scale * scheme.level(code) + bias;
            }
        }
    }
}
