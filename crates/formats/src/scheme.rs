//! The one form that every quantized format is lowered to, without loss.

use crate::Float;

/// How a row of unsigned codes becomes weights:
///
/// `weight = scale * sub_scale * (code - zero) + bias * sub_bias`
///
/// A symmetric scheme has `zero = 2^(bits - 1)` and no bias. An affine one has `zero = 0`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scheme {
    pub bits: usize,
    pub affine: bool,
    /// The columns that share a scale and a bias.
    pub span: usize,
    /// The type of scales and biases.
    pub float: Float,
    /// The columns that share a sub-scale and a sub-bias. Without them, both are 1.
    pub sub_span: Option<usize>,
}

/// One row's parts. Those that its scheme lacks are empty.
#[derive(Clone, Debug)]
pub struct QuantRow {
    pub codes: Vec<u8>,
    /// Little-endian values of the scheme's float type, as are the biases.
    pub scales: Vec<u8>,
    pub biases: Vec<u8>,
    pub sub_scales: Vec<i8>,
    pub sub_biases: Vec<i8>,
}

impl QuantRow {
    pub fn new(scheme: Scheme, cols: usize) -> Self {
        let float_bytes = cols / scheme.span * scheme.float.size();
        let subs = scheme.sub_span.map_or(0, |span| cols / span);
        Self {
            codes: vec![0; cols],
            scales: vec![0; float_bytes],
            biases: vec![0; if scheme.affine { float_bytes } else { 0 }],
            sub_scales: vec![0; subs],
            sub_biases: vec![0; if scheme.affine { subs } else { 0 }],
        }
    }

    pub fn decode(&self, scheme: Scheme, out: &mut [f32]) {
        let group = scheme.sub_span.unwrap_or(scheme.span);
        let zero = if scheme.affine { 0.0 } else { (1 << (scheme.bits - 1)) as f32 };
        for (index, (weights, codes)) in out.chunks_mut(group).zip(self.codes.chunks(group)).enumerate() {
            let factor = |outer: &[u8], subs: &[i8]| {
                scheme.float.get(outer, index * group / scheme.span) * subs.get(index).map_or(1.0, |&sub| sub.into())
            };
            let scale = factor(&self.scales, &self.sub_scales);
            let bias = if scheme.affine { factor(&self.biases, &self.sub_biases) } else { 0.0 };
            for (weight, &code) in weights.iter_mut().zip(codes) {
                *weight = scale * (f32::from(code) - zero) + bias;
            }
        }
    }
}
