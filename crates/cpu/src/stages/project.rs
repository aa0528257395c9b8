//! Linear layers. A task is one panel, over all rows.

use dewar_kernels::{BLOCK, Block, Form, GridMut, Input, PANEL};
use dewar_program::Linear;

use super::{Context, Scratch};
use crate::frame::{OPENING, Var};
use crate::pool::Pool;
use crate::weights::Packed;

// A panel yields exactly one block of the next layer's input.
const _: () = assert!(PANEL == BLOCK);

/// A linear layer's input, as its weights need it.
#[derive(Clone, Copy)]
pub enum Operand {
    Floats(Var),
    /// Only the opening rows have a remainder.
    Blocks {
        blocks: Var,
        remainder: Var,
        form: Form,
    },
}

impl Operand {
    pub fn vars(self) -> Vec<Var> {
        match self {
            Self::Floats(var) => vec![var],
            Self::Blocks { blocks, remainder, .. } => vec![blocks, remainder],
        }
    }
}

pub struct Product {
    pub input: Operand,
    weights: Packed,
    bias: Option<Vec<f32>>,
}

impl Product {
    pub fn new(input: Operand, weights: Packed, linear: &Linear) -> Self {
        Self { input, weights, bias: linear.bias.clone() }
    }

    fn multiply(&self, context: &Context, index: usize, mut out: GridMut<f32>) {
        let (frame, rows, bytes) = (context.frame, out.rows(), self.weights.bytes(context.weights, index));
        let multiply = |input, out: GridMut<f32>| context.kernels.multiply(&self.weights.panel, bytes, input, out);
        match self.input {
            // SAFETY: an earlier stage finished the input.
            Operand::Floats(input) => multiply(Input::Floats(unsafe { frame.read(input) }), out.sub(0..rows, 0..PANEL)),
            Operand::Blocks { blocks, remainder, .. } => {
                // SAFETY: the same.
                let [all, remainder] = [blocks, remainder].map(|var| unsafe { frame.read(var) });
                multiply(Input::Blocks(all), out.sub(0..rows, 0..PANEL));
                for opening in frame.opening(blocks) {
                    let extra = &mut [0.0; OPENING * PANEL][..opening.len() * PANEL];
                    multiply(Input::Blocks(remainder.sub(opening.clone())), GridMut::new(extra, PANEL));
                    for (row, extra) in opening.clone().zip(extra.chunks(PANEL)) {
                        out.row(row).iter_mut().zip(extra).for_each(|(out, extra)| *out += extra);
                    }
                }
            }
        }
        if let Some(bias) = &self.bias {
            for row in 0..rows {
                out.row(row).iter_mut().zip(&bias[index * PANEL..]).for_each(|(out, bias)| *out += bias);
            }
        }
    }
}

pub fn run(products: &[(Var, Product)], context: &Context, pool: &mut Pool<Scratch>) {
    let rows = context.frame.rows(products[0].0);
    let panels = if rows == 0 { 0 } else { products.iter().map(|(_, product)| product.weights.panels).sum() };
    pool.run(panels, |mut index, _| {
        for (out, product) in products {
            if index < product.weights.panels {
                // SAFETY: this task alone has these columns.
                let out = unsafe { context.frame.write(*out, 0..rows, index * PANEL..(index + 1) * PANEL) };
                return product.multiply(context, index, out);
            }
            index -= product.weights.panels;
        }
    });
}

/// `silu(gate) * up`, quantized at once if the next layer needs that.
pub struct Gated {
    pub gate: Product,
    pub up: Product,
    pub out: Operand,
}

impl Gated {
    pub fn run(&self, context: &Context, pool: &mut Pool<Scratch>) {
        let Context { kernels, frame, .. } = *context;
        let rows = frame.rows(self.out.vars()[0]);
        pool.run(if rows == 0 { 0 } else { self.gate.weights.panels }, |index, scratch| {
            let [gate, up, gated, blocks] =
                scratch.take([PANEL, PANEL, PANEL, size_of::<Block>() / 4].map(|len| rows * len));
            self.gate.multiply(context, index, GridMut::new(gate, PANEL));
            self.up.multiply(context, index, GridMut::new(up, PANEL));
            kernels.silu_gate(up, gate, gated);
            match self.out {
                Operand::Blocks { blocks: var, remainder, form } => {
                    let blocks: &mut [Block] = bytemuck::cast_slice_mut(blocks);
                    kernels.quantize(gated, form, blocks);
                    // SAFETY: this task alone has this column of blocks.
                    let [mut out, mut remainder] =
                        [var, remainder].map(|var| unsafe { frame.write(var, 0..rows, index..index + 1) });
                    blocks.iter().enumerate().for_each(|(row, block)| out.row(row)[0] = *block);
                    for row in frame.opening(var).iter().flat_map(Clone::clone) {
                        kernels.quantize_remainder(
                            &gated[row * PANEL..][..PANEL],
                            &blocks[row..=row],
                            form,
                            remainder.row(row),
                        );
                    }
                }
                Operand::Floats(var) => {
                    // SAFETY: this task alone has these columns.
                    let mut out = unsafe { frame.write(var, 0..rows, index * PANEL..(index + 1) * PANEL) };
                    gated.chunks(PANEL).enumerate().for_each(|(row, values)| out.row(row).copy_from_slice(values));
                }
            }
        });
    }
}
