//! Fused row-wise ops, such as RMSNorm, RoPE and quantization. A row passes through all of a stage's ops while it is in
//! cache.

use dewar_kernels::{InputFormat, Kernels};
use dewar_program::{Activation, DynamicConv, Function, Lookup, Norm, Rope, Step};

use super::{Context, Scratch};
use crate::buffers::Var;
use crate::pool::Pool;
use crate::weights::Packed;

pub enum RowOp {
    Embed(Packed),
    Lookup(Lookup),
    InputEmbeddings,
    Norm(Var, Norm),
    Rope {
        input: Var,
        head_dim: usize,
        table: usize,
    },
    Gate(Var, Var, Activation),
    Add(Var, Var),
    Join(Vec<Var>),
    Apply(Vec<Var>, Function),
    DynamicConv(Var, Var, DynamicConv),
    Select(Var),
    Quantize(Var, InputFormat),
    /// For attention-sink tokens, the error of quantizing the first variable into the second.
    Remainder(Var, Var, InputFormat),
}

/// RoPE's sines and cosines for a step's positions, computed once for all layers.
pub struct RopeTable {
    pairs: usize,
    sin: Vec<f32>,
    cos: Vec<f32>,
}

impl RopeTable {
    pub fn new(rope: &Rope, step: Step) -> Self {
        let (sin, cos) = rope.sin_cos_table(step).unzip();
        Self { pairs: rope.frequencies.len(), sin, cos }
    }
}

pub fn run(ops: &[(Var, RowOp)], context: &Context, pool: &mut Pool<Scratch>) {
    pool.run(context.buffers.rows(ops[0].0), |row, _| ops.iter().for_each(|(out, op)| op.apply(context, row, *out)));
}

impl RowOp {
    pub fn inputs(&self) -> Vec<Var> {
        match *self {
            Self::Embed(_) | Self::Lookup(_) | Self::InputEmbeddings => vec![],
            Self::Join(ref parts) | Self::Apply(ref parts, _) => parts.clone(),
            Self::Norm(input, _) | Self::Rope { input, .. } | Self::Select(input) | Self::Quantize(input, _) => {
                vec![input]
            }
            Self::Gate(a, b, _) | Self::Add(a, b) | Self::DynamicConv(a, b, _) | Self::Remainder(a, b, _) => vec![a, b],
        }
    }

    /// Such an op begins a stage, since those rows must be complete.
    pub fn reads_other_rows(&self) -> bool {
        matches!(self, Self::Select(_) | Self::DynamicConv(..))
    }

    fn apply(&self, context: &Context, row: usize, var: Var) {
        let Context { kernels, buffers, .. } = *context;
        // SAFETY: this task alone has the row, and other rows are read only if an earlier stage finished them.
        let read = |input: &Var, row| unsafe { buffers.read_row::<f32>(*input, row) };
        // SAFETY: this task alone has the row, and an op's output shares no buffer with its inputs.
        let out = || unsafe { buffers.write_row::<f32>(var, row) };
        match self {
            Self::Embed(_) if context.step.embed_image(row, out()) => {}
            Self::Embed(table) => {
                table.decode_row(context.kernels, context.weights, context.tokens[row] as usize, out())
            }
            Self::Lookup(lookup) => lookup.apply(context.step.text_token(row), out()),
            Self::Norm(input, norm) => {
                kernels.rms_norm(read(input, row), norm.group, &norm.weight, norm.epsilon, out())
            }
            Self::Rope { input, head_dim, table } => {
                let RopeTable { pairs, sin, cos } = &context.rope_tables[*table];
                let here = row * pairs..(row + 1) * pairs;
                kernels.rope(read(input, row), *head_dim, &sin[here.clone()], &cos[here], out());
            }
            Self::Gate(input, gate, Activation::Sigmoid) => {
                kernels.sigmoid_gate(read(input, row), read(gate, row), out())
            }
            Self::Gate(input, gate, Activation::Silu) => kernels.silu_gate(read(input, row), read(gate, row), out()),
            Self::Add(a, b) => kernels.add(read(a, row), read(b, row), out()),
            Self::Apply(inputs, Function::SquaredRelu) => kernels.squared_relu(read(&inputs[0], row), out()),
            Self::Apply(inputs, Function::SoftCap(cap)) => kernels.soft_cap(read(&inputs[0], row), *cap, out()),
            Self::Apply(inputs, Function::TanhGelu) => {
                gated(kernels, read(&inputs[0], row), Function::gelu_gate, out())
            }
            Self::Apply(inputs, Function::Gelu) => gated(kernels, read(&inputs[0], row), erf_gate, out()),
            Self::Apply(inputs, Function::SubtractMean) => subtract_mean(read(&inputs[0], row), out()),
            Self::Apply(inputs, function) => {
                function.apply(read(&inputs[0], row), inputs.get(1).map_or(&[], |second| read(second, row)), out());
            }
            Self::InputEmbeddings => context.step.input_embeddings(row, out()),
            Self::Join(parts) => {
                let mut rest = out();
                for part in parts.iter().map(|part| read(part, row)) {
                    rest.split_off_mut(..part.len()).expect("the widths add up").copy_from_slice(part);
                }
            }
            Self::DynamicConv(input, tap_deltas, dynamic_conv) => {
                dynamic_conv.apply(
                    context.step.ancestors(row).map(|row| read(input, row)),
                    read(tap_deltas, row),
                    out(),
                );
            }
            Self::Select(input) => out().copy_from_slice(read(input, context.selected[row])),
            Self::Quantize(input, format) => {
                // SAFETY: as for `out`.
                kernels.quantize(read(input, row), *format, unsafe { buffers.write_row(var, row) })
            }
            Self::Remainder(input, blocks, format) => {
                if buffers.sink_rows(var).iter().any(|sink_rows| sink_rows.contains(&row)) {
                    // SAFETY: as for `read` and `out`.
                    let (blocks, out) = unsafe { (buffers.read_row(*blocks, row), buffers.write_row(var, row)) };
                    kernels.quantize_remainder(read(input, row), blocks, *format, out);
                }
            }
        }
    }
}

/// `x * sigmoid(gate(x))`
fn gated(kernels: Kernels, input: &[f32], gate: impl Fn(f32) -> f32, out: &mut [f32]) {
    let mut gates = [0.0; 256];
    for (input, out) in input.chunks(gates.len()).zip(out.chunks_mut(gates.len())) {
        gates.iter_mut().zip(input).for_each(|(out, &x)| *out = gate(x));
        kernels.sigmoid_gate(input, &gates, out);
    }
}

/// The logit of the normal distribution's CDF, as a fitted odd polynomial. `erf` itself would take as long as BERT's
/// matmuls.
fn erf_gate(x: f32) -> f32 {
    const COEFFICIENTS: [f32; 6] =
        [-1.142_161_3e-7, 5.624_902e-6, -9.479_567e-5, -1.147_132_7e-4, 7.272_984e-2, 1.595_745_8];
    let squared = (x * x).min(36.0);
    x * COEFFICIENTS.iter().fold(0.0, |sum, coefficient| sum * squared + coefficient)
}

/// With sums side by side, since one alone waits for each addition.
fn subtract_mean(input: &[f32], out: &mut [f32]) {
    let (mut sums, (chunks, rest)) = ([0.0; 16], input.as_chunks::<16>());
    chunks.iter().for_each(|chunk| sums.iter_mut().zip(chunk).for_each(|(sum, x)| *sum += x));
    let mean = sums.iter().chain(rest).sum::<f32>() / input.len() as f32;
    out.iter_mut().zip(input).for_each(|(out, x)| *out = x - mean);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gelu_follows_its_definition() {
        let input = Vec::from_iter((-4096..4096).map(|step| step as f32 / 256.0));
        let [mut found, mut expected] = [(); 2].map(|()| vec![0.0; input.len()]);
        gated(Kernels::best(), &input, erf_gate, &mut found);
        Function::Gelu.apply(&input, &[], &mut expected);
        let errors = found.iter().zip(&expected).map(|(found, expected)| (found - expected).abs());
        assert!(errors.fold(0.0, f32::max) < 2e-5);
    }
}
