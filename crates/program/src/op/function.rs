//! Small row-wise functions, such as activations, scaling and bias, of one or two inputs.

use std::ops::Range;

use super::recurrent::softplus;
use crate::Activation;

#[derive(Clone, Debug)]
pub enum Function {
    /// `after * activation(before * x)`
    Activate {
        before: f32,
        activation: Activation,
        after: f32,
    },
    /// `relu(x)^2`
    SquaredRelu,
    /// Exact GELU, with `erf`.
    Gelu,
    /// GELU's tanh approximation, written as `x * sigmoid(gelu_gate(x))`.
    TanhGelu,
    Softplus,
    /// `cap * tanh(x / cap)`
    SoftCap(f32),
    /// To the least and the most. A NaN stays.
    Clamp([f32; 2]),
    /// Followed by an RMSNorm and `AddBias`, this makes a LayerNorm.
    SubtractMean,
    /// A row times a constant.
    Scale(f32),
    /// A row plus these values.
    AddBias(Vec<f32>),
    Columns(Range<usize>),
    /// The mean of a row's equal parts.
    Mean {
        parts: usize,
    },
    /// The first input, in as many equal parts as the second has columns, each times its column.
    Multiply,
    /// An outer product: one copy of the first input for each column of the second, multiplied by that column.
    BroadcastMul,
    /// A gate for each of the two inputs' equal parts: `sigmoid(sign(d) * sqrt(|d|))`, where `d` is the parts' scaled
    /// dot product.
    GateScore {
        parts: usize,
    },
}

impl Function {
    #[inline]
    pub fn gelu_gate(x: f32) -> f32 {
        1.595_769 * (x + 0.044_715 * x * x * x)
    }

    pub(crate) fn width(&self, inputs: &[usize]) -> usize {
        match (self, inputs) {
            (
                Self::Activate { .. } | Self::SquaredRelu | Self::Gelu | Self::TanhGelu | Self::SubtractMean,
                &[width],
            ) => width,
            (Self::Scale(_) | Self::Softplus | Self::SoftCap(_) | Self::Clamp(_), &[width]) => width,
            (Self::Multiply, &[width, parts]) if width.is_multiple_of(parts) => width,
            (Self::AddBias(values), &[width]) if values.len() == width => width,
            (Self::Columns(columns), &[width]) if columns.end <= width => columns.len(),
            (&Self::Mean { parts }, &[width]) if width.is_multiple_of(parts) => width / parts,
            (Self::BroadcastMul, &[width, parts]) => width * parts,
            (&Self::GateScore { parts }, &[a, b]) if a == b && a.is_multiple_of(parts) => parts,
            _ => panic!("{self:?} cannot take the widths {inputs:?}"),
        }
    }

    /// `second` is empty for a function of one row.
    pub fn apply(&self, first: &[f32], second: &[f32], out: &mut [f32]) {
        match *self {
            Self::Activate { before, activation, after } => {
                out.iter_mut().zip(first).for_each(|(out, x)| *out = after * activation.apply(before * x));
            }
            Self::SquaredRelu => out.iter_mut().zip(first).for_each(|(out, x)| *out = x.max(0.0) * x),
            Self::Gelu => {
                let share = |x: f32| 0.5 + 0.5 * libm::erff(x * std::f32::consts::FRAC_1_SQRT_2);
                out.iter_mut().zip(first).for_each(|(out, &x)| *out = x * share(x));
            }
            Self::TanhGelu => {
                out.iter_mut()
                    .zip(first)
                    .for_each(|(out, &x)| *out = x * Activation::Sigmoid.apply(Self::gelu_gate(x)));
            }
            Self::Softplus => out.iter_mut().zip(first).for_each(|(out, &x)| *out = softplus(x)),
            Self::SoftCap(cap) => out.iter_mut().zip(first).for_each(|(out, x)| *out = cap * libm::tanhf(x / cap)),
            Self::Clamp([least, most]) => out.iter_mut().zip(first).for_each(|(out, x)| *out = x.clamp(least, most)),
            Self::Multiply if first.len() == second.len() => {
                out.iter_mut().zip(first).zip(second).for_each(|((out, x), factor)| *out = x * factor);
            }
            Self::Multiply => {
                let size = first.len() / second.len();
                for ((out, part), factor) in out.chunks_mut(size).zip(first.chunks(size)).zip(second) {
                    out.iter_mut().zip(part).for_each(|(out, x)| *out = x * factor);
                }
            }
            Self::SubtractMean => {
                let mean = first.iter().sum::<f32>() / first.len() as f32;
                out.iter_mut().zip(first).for_each(|(out, x)| *out = x - mean);
            }
            Self::Scale(factor) => out.iter_mut().zip(first).for_each(|(out, x)| *out = x * factor),
            Self::AddBias(ref values) => {
                out.iter_mut().zip(first).zip(values).for_each(|((out, x), value)| *out = x + value);
            }
            Self::Columns(ref columns) => out.copy_from_slice(&first[columns.clone()]),
            Self::Mean { parts } => {
                out.fill(0.0);
                for part in first.chunks(out.len()) {
                    out.iter_mut().zip(part).for_each(|(out, x)| *out += x / parts as f32);
                }
            }
            Self::BroadcastMul => {
                for (out, weight) in out.chunks_mut(first.len()).zip(second) {
                    out.iter_mut().zip(first).for_each(|(out, x)| *out = x * weight);
                }
            }
            Self::GateScore { parts } => {
                let width = first.len() / parts;
                for (out, (a, b)) in out.iter_mut().zip(first.chunks(width).zip(second.chunks(width))) {
                    let d = a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>() / (width as f32).sqrt();
                    *out =
                        Activation::Sigmoid.apply(if d == 0.0 { 0.0 } else { d.abs().max(1e-6).sqrt() * d.signum() });
                }
            }
        }
    }
}
