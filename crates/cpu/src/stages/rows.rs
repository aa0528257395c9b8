//! Ops that work within a row. A row passes through all of a stage's ops while it is in cache.

use dewar_kernels::Form;
use dewar_program::{Activation, Blend, Function, Norm, Rope, Step};

use super::{Context, Scratch};
use crate::frame::Var;
use crate::pool::Pool;
use crate::weights::Packed;

pub enum RowOp {
    Embed(Packed),
    Given,
    Norm(Var, Norm),
    Rope {
        input: Var,
        head_dim: usize,
        turns: usize,
    },
    Gate(Var, Var, Activation),
    Add(Var, Var),
    Join(Vec<Var>),
    Apply(Vec<Var>, Function),
    Blend(Var, Var, Blend),
    Select(Var),
    Quantize(Var, Form),
    /// In opening rows, what quantizing the first variable into the second lost.
    Remainder(Var, Var, Form),
}

/// The sines and cosines of a step's positions, worked out once for all layers.
pub struct Turns {
    pairs: usize,
    sin: Vec<f32>,
    cos: Vec<f32>,
}

impl Turns {
    pub fn new(rope: &Rope, step: Step) -> Self {
        let (sin, cos) = rope.sin_cos_table(step).unzip();
        Self { pairs: rope.frequencies.len(), sin, cos }
    }
}

pub fn run(ops: &[(Var, RowOp)], context: &Context, pool: &mut Pool<Scratch>) {
    pool.run(context.frame.rows(ops[0].0), |row, _| ops.iter().for_each(|(out, op)| op.apply(context, row, *out)));
}

impl RowOp {
    pub fn inputs(&self) -> Vec<Var> {
        match *self {
            Self::Embed(_) | Self::Given => vec![],
            Self::Join(ref parts) | Self::Apply(ref parts, _) => parts.clone(),
            Self::Norm(input, _) | Self::Rope { input, .. } | Self::Select(input) | Self::Quantize(input, _) => {
                vec![input]
            }
            Self::Gate(a, b, _) | Self::Add(a, b) | Self::Blend(a, b, _) | Self::Remainder(a, b, _) => vec![a, b],
        }
    }

    /// Such an op begins a stage, since those rows must be complete.
    pub fn reads_other_rows(&self) -> bool {
        matches!(self, Self::Select(_) | Self::Blend(..))
    }

    fn apply(&self, context: &Context, row: usize, var: Var) {
        let Context { kernels, frame, .. } = *context;
        // SAFETY: this task alone has the row, and other rows are read only if an earlier stage finished them.
        let read = |input: &Var, row| unsafe { frame.read_row::<f32>(*input, row) };
        // SAFETY: this task alone has the row, and an op's output shares no buffer with its inputs.
        let out = || unsafe { frame.write_row::<f32>(var, row) };
        match self {
            Self::Embed(_) if context.step.embed_image(row, out()) => {}
            Self::Embed(table) => {
                table.decode_row(context.kernels, context.weights, context.tokens[row] as usize, out())
            }
            Self::Norm(input, norm) => kernels.rms_norm(read(input, row), norm.group, &norm.gain, norm.epsilon, out()),
            Self::Rope { input, head_dim, turns } => {
                let Turns { pairs, sin, cos } = &context.turns[*turns];
                let here = row * pairs..(row + 1) * pairs;
                kernels.rope(read(input, row), *head_dim, &sin[here.clone()], &cos[here], out());
            }
            Self::Gate(input, gate, Activation::Sigmoid) => {
                kernels.sigmoid_gate(read(input, row), read(gate, row), out())
            }
            Self::Gate(input, gate, Activation::Silu) => kernels.silu_gate(read(input, row), read(gate, row), out()),
            Self::Add(a, b) => kernels.add(read(a, row), read(b, row), out()),
            Self::Apply(inputs, Function::SquaredRelu) => kernels.squared_relu(read(&inputs[0], row), out()),
            Self::Apply(inputs, Function::TanhGelu) => {
                let mut gates = [0.0; 256];
                for (input, out) in read(&inputs[0], row).chunks(gates.len()).zip(out().chunks_mut(gates.len())) {
                    gates.iter_mut().zip(input).for_each(|(gate, &x)| *gate = Function::gelu_gate(x));
                    kernels.sigmoid_gate(input, &gates, out);
                }
            }
            Self::Apply(inputs, function) => {
                function.apply(read(&inputs[0], row), inputs.get(1).map_or(&[], |second| read(second, row)), out());
            }
            Self::Given => context.step.input_embeddings(row, out()),
            Self::Join(parts) => {
                let mut rest = out();
                for part in parts.iter().map(|part| read(part, row)) {
                    rest.split_off_mut(..part.len()).expect("the widths add up").copy_from_slice(part);
                }
            }
            Self::Blend(input, terms, blend) => {
                blend.apply(context.step.lineage(row).map(|row| read(input, row)), read(terms, row), out());
            }
            Self::Select(input) => out().copy_from_slice(read(input, context.selected[row])),
            Self::Quantize(input, form) => {
                // SAFETY: as for `out`.
                kernels.quantize(read(input, row), *form, unsafe { frame.write_row(var, row) })
            }
            Self::Remainder(input, blocks, form) => {
                if frame.opening(var).iter().any(|opening| opening.contains(&row)) {
                    // SAFETY: as for `read` and `out`.
                    let (blocks, out) = unsafe { (frame.read_row(*blocks, row), frame.write_row(var, row)) };
                    kernels.quantize_remainder(read(input, row), blocks, *form, out);
                }
            }
        }
    }
}
