//! Linear layers. A task is one pair of panels, over all rows.

use dewar_kernels::{BLOCK, Block, Form, GridMut, Input, Layout};
use dewar_program::Linear;

use super::{Context, Scratch};
use crate::frame::Var;
use crate::pool::Pool;
use crate::weights::{PAIR, Packed};

// A pair of panels yields exactly one block of the next layer's input.
const _: () = assert!(PAIR == BLOCK);

pub struct Product {
    /// Floats or blocks, as the weights need.
    pub input: Var,
    weights: Packed,
    bias: Option<Vec<f32>>,
}

impl Product {
    pub fn new(input: Var, weights: Packed, linear: &Linear) -> Self {
        Self { input, weights, bias: linear.bias.clone() }
    }

    fn multiply(&self, context: &Context, pair: usize, mut out: GridMut<f32>) {
        let (panel, rows) = (&self.weights.panel, out.rows());
        // SAFETY: an earlier stage finished the input.
        let input = unsafe {
            match panel.layout() {
                Layout::Float(_) => Input::Floats(context.frame.read(self.input)),
                Layout::Codes(_) => Input::Blocks(context.frame.read(self.input)),
            }
        };
        context.kernels.multiply(panel, self.weights.pair(context.weights, pair), input, out.sub(0..rows, 0..PAIR));
        if let Some(bias) = &self.bias {
            for row in 0..rows {
                out.row(row).iter_mut().zip(&bias[pair * PAIR..]).for_each(|(out, bias)| *out += bias);
            }
        }
    }
}

pub fn run(products: &[(Var, Product)], context: &Context, pool: &mut Pool<Scratch>) {
    let rows = context.frame.rows(products[0].0);
    let pairs = if rows == 0 { 0 } else { products.iter().map(|(_, product)| product.weights.pairs).sum() };
    pool.run(pairs, |mut pair, _| {
        for (out, product) in products {
            if pair < product.weights.pairs {
                // SAFETY: this task alone has these columns.
                let out = unsafe { context.frame.write(*out, 0..rows, pair * PAIR..(pair + 1) * PAIR) };
                return product.multiply(context, pair, out);
            }
            pair -= product.weights.pairs;
        }
    });
}

/// `silu(gate) * up`, quantized at once if the next layer has a form.
pub struct Gated {
    pub gate: Product,
    pub up: Product,
    pub out: Var,
    pub form: Option<Form>,
}

impl Gated {
    pub fn run(&self, context: &Context, pool: &mut Pool<Scratch>) {
        let Context { kernels, frame, .. } = *context;
        let rows = frame.rows(self.out);
        pool.run(if rows == 0 { 0 } else { self.gate.weights.pairs }, |pair, scratch| {
            let [gate, up, gated, blocks] =
                scratch.take([PAIR, PAIR, PAIR, size_of::<Block>() / 4].map(|len| rows * len));
            self.gate.multiply(context, pair, GridMut::new(gate, PAIR));
            self.up.multiply(context, pair, GridMut::new(up, PAIR));
            kernels.silu_gate(up, gate, gated);
            match self.form {
                Some(form) => {
                    let blocks: &mut [Block] = bytemuck::cast_slice_mut(blocks);
                    kernels.quantize(gated, form, blocks);
                    // SAFETY: this task alone has this column of blocks.
                    let mut out = unsafe { frame.write(self.out, 0..rows, pair..pair + 1) };
                    blocks.iter().enumerate().for_each(|(row, block)| out.row(row)[0] = *block);
                }
                None => {
                    // SAFETY: this task alone has these columns.
                    let mut out = unsafe { frame.write(self.out, 0..rows, pair * PAIR..(pair + 1) * PAIR) };
                    gated.chunks(PAIR).enumerate().for_each(|(row, values)| out.row(row).copy_from_slice(values));
                }
            }
        });
    }
}
