//! Linear layers. A task is one panel, over all rows.

use dewar_kernels::{BLOCK, Block, Form, GridMut, Input, Layout, PANEL};
use dewar_program::Linear;

use super::{Context, Scratch};
use crate::frame::Var;
use crate::pool::Pool;
use crate::weights::Packed;

// A panel yields exactly one block of the next layer's input.
const _: () = assert!(PANEL == BLOCK);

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

    fn multiply(&self, context: &Context, index: usize, mut out: GridMut<f32>) {
        let (panel, rows) = (&self.weights.panel, out.rows());
        // SAFETY: an earlier stage finished the input.
        let input = unsafe {
            match panel.layout() {
                Layout::Float(_) => Input::Floats(context.frame.read(self.input)),
                Layout::Codes(_) => Input::Blocks(context.frame.read(self.input)),
            }
        };
        context.kernels.multiply(panel, self.weights.bytes(context.weights, index), input, out.sub(0..rows, 0..PANEL));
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
        pool.run(if rows == 0 { 0 } else { self.gate.weights.panels }, |index, scratch| {
            let [gate, up, gated, blocks] =
                scratch.take([PANEL, PANEL, PANEL, size_of::<Block>() / 4].map(|len| rows * len));
            self.gate.multiply(context, index, GridMut::new(gate, PANEL));
            self.up.multiply(context, index, GridMut::new(up, PANEL));
            kernels.silu_gate(up, gate, gated);
            match self.form {
                Some(form) => {
                    let blocks: &mut [Block] = bytemuck::cast_slice_mut(blocks);
                    kernels.quantize(gated, form, blocks);
                    // SAFETY: this task alone has this column of blocks.
                    let mut out = unsafe { frame.write(self.out, 0..rows, index..index + 1) };
                    blocks.iter().enumerate().for_each(|(row, block)| out.row(row)[0] = *block);
                }
                None => {
                    // SAFETY: this task alone has these columns.
                    let mut out = unsafe { frame.write(self.out, 0..rows, index * PANEL..(index + 1) * PANEL) };
                    gated.chunks(PANEL).enumerate().for_each(|(row, values)| out.row(row).copy_from_slice(values));
                }
            }
        });
    }
}
