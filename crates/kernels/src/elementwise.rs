//! Kernels over one row, of any length.

use crate::isa::Isa;
use crate::math::{load_at, store_at, sum_of_squares, times_sigmoid};
use crate::{Kernels, LANES};

/// Fills `out` with an expression of the named slices' vectors.
macro_rules! map_into {
    ($isa:ident, $out:expr, |$($input:ident),*| $value:expr) => {{
        let out: &mut [f32] = $out;
        $(assert!($input.len() >= out.len());)*
        for start in (0..out.len()).step_by(LANES) {
            $(let $input = load_at($isa, $input, start);)*
            store_at($isa, $value, out, start);
        }
    }};
}

impl Kernels {
    pub fn add(self, a: &[f32], b: &[f32], out: &mut [f32]) {
        vectorized!(self, |isa| map_into!(isa, out, |a, b| isa.add(a, b)))
    }

    /// `input * sigmoid(gate)`
    pub fn sigmoid_gate(self, input: &[f32], gate: &[f32], out: &mut [f32]) {
        vectorized!(self, |isa| map_into!(isa, out, |input, gate| times_sigmoid(isa, input, gate)))
    }

    /// `input * silu(gate)`
    pub fn silu_gate(self, input: &[f32], gate: &[f32], out: &mut [f32]) {
        vectorized!(self, |isa| map_into!(isa, out, |input, gate| isa.mul(input, times_sigmoid(isa, gate, gate))))
    }

    /// Norms each run of `gain.len()` values.
    pub fn rms_norm(self, input: &[f32], gain: &[f32], epsilon: f32, out: &mut [f32]) {
        vectorized!(self, |isa| {
            for (x, out) in input.chunks_exact(gain.len()).zip(out.chunks_exact_mut(gain.len())) {
                let scale = isa.splat(1.0 / libm::sqrtf(sum_of_squares(isa, x) / x.len() as f32 + epsilon));
                map_into!(isa, out, |x, gain| isa.mul(isa.mul(x, scale), gain));
            }
        })
    }

    /// In each head, turns column `i` with column `i + sin.len()`.
    pub fn rope(self, input: &[f32], head_dim: usize, sin: &[f32], cos: &[f32], out: &mut [f32]) {
        let pairs = sin.len();
        vectorized!(self, |isa| {
            for (head, out) in input.chunks_exact(head_dim).zip(out.chunks_exact_mut(head_dim)) {
                let (x, y) = head.split_at(pairs);
                map_into!(isa, &mut out[..pairs], |x, y, sin, cos| isa.sub(isa.mul(x, cos), isa.mul(y, sin)));
                map_into!(isa, &mut out[pairs..2 * pairs], |x, y, sin, cos| isa.add(isa.mul(y, cos), isa.mul(x, sin)));
                let unturned = &head[2 * pairs..];
                map_into!(isa, &mut out[2 * pairs..], |unturned| unturned);
            }
        })
    }
}
