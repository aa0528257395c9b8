//! Linear layers. A task is a panel or a few, over all rows.

use std::ops::Range;

use bytemuck::Pod;
use dewar_kernels::{BLOCK, Block, Form, Grid, GridMut, Input, PANEL, Panel};

use super::{Context, Scratch, Space};
use crate::frame::{Frame, OPENING, Var};
use crate::pool::Pool;
use crate::weights::{Packed, Unit};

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

    fn first_var(self) -> Var {
        let (Self::Floats(var) | Self::Blocks { blocks: var, .. }) = self;
        var
    }
}

/// The rows that a product works on.
#[derive(Clone)]
pub struct Rows<'a> {
    /// Those of the output.
    pub range: Range<usize>,
    /// Those of the input, when they differ.
    pub picks: Option<&'a [usize]>,
    /// The runs that open their sequences, counted from the first of these rows.
    pub opening: &'a [Range<usize>],
}

impl<'a> Rows<'a> {
    fn all(frame: &'a Frame, var: Var) -> Self {
        Self { range: 0..frame.rows(var), picks: None, opening: frame.opening(var) }
    }

    /// # Safety
    ///
    /// An earlier stage finished the variable.
    unsafe fn of<T: Pod>(&self, frame: &'a Frame, var: Var) -> Grid<'a, T> {
        // SAFETY: passed on to the caller.
        let all = unsafe { frame.read(var) };
        self.picks.map_or_else(|| all.sub(self.range.clone()), |picks| all.pick(picks))
    }
}

pub struct Product {
    pub input: Operand,
    pub weights: Packed,
    pub bias: Option<Vec<f32>>,
}

impl Product {
    /// The panels of a task, when each has `count` of them. That is a multiple of those in a unit.
    pub fn task_panels(&self, task: usize, count: usize) -> Range<usize> {
        task * count..self.weights.panels.min((task + 1) * count)
    }

    fn multiply(&self, context: &Context, rows: &Rows, panels: Range<usize>, space: &mut Space, mut out: GridMut<f32>) {
        let (unit, count) = (&self.weights.unit, rows.range.len());
        for first in panels.clone().step_by(unit.panels()) {
            let bytes = self.weights.bytes(context.weights, first / unit.panels());
            let columns =
                (first - panels.start) * PANEL..(panels.end.min(first + unit.panels()) - panels.start) * PANEL;
            let out = out.sub(0..count, columns);
            match unit {
                Unit::Panel(panel) => self.multiply_panel(context, rows, panel, bytes, out),
                Unit::Lattice(lattice, panel) => {
                    let [expanded] = space.take([panel.size() / 4]).map(bytemuck::cast_slice_mut);
                    context.kernels.expand(lattice, bytes, expanded);
                    self.multiply_panel(context, rows, panel, expanded, out);
                }
                Unit::Trellis(group) => {
                    let [scratch] = space.take([unit.scratch_size(count) / 4]);
                    // SAFETY: an earlier stage finished the input.
                    let input = unsafe { rows.of(context.frame, self.input.first_var()) };
                    context.kernels.multiply_trellis(*group, bytes, input, scratch, out);
                }
            }
        }
        if let Some(bias) = &self.bias {
            for row in 0..count {
                out.row(row).iter_mut().zip(&bias[panels.start * PANEL..]).for_each(|(out, bias)| *out += bias);
            }
        }
    }

    fn multiply_panel(&self, context: &Context, rows: &Rows, panel: &Panel, bytes: &[u8], mut out: GridMut<f32>) {
        let multiply = |input, out: GridMut<f32>| context.kernels.multiply(panel, bytes, input, out);
        match self.input {
            // SAFETY: an earlier stage finished the input.
            Operand::Floats(input) => multiply(Input::Floats(unsafe { rows.of(context.frame, input) }), out),
            Operand::Blocks { blocks, remainder, .. } => {
                // SAFETY: the same.
                let read = |var| unsafe { rows.of(context.frame, var) };
                multiply(Input::Blocks(read(blocks)), out.sub(0..rows.range.len(), 0..PANEL));
                for opening in rows.opening {
                    let extra = &mut [0.0; OPENING * PANEL][..opening.len() * PANEL];
                    multiply(Input::Blocks(read(remainder).sub(opening.clone())), GridMut::new(extra, PANEL));
                    for (row, extra) in opening.clone().zip(extra.chunks(PANEL)) {
                        out.row(row).iter_mut().zip(extra).for_each(|(out, extra)| *out += extra);
                    }
                }
            }
        }
    }

    /// # Safety
    ///
    /// Nothing else uses these rows and panels of `out` meanwhile.
    pub unsafe fn write(&self, context: &Context, rows: &Rows, panels: Range<usize>, scratch: &mut Scratch, out: Var) {
        // SAFETY: passed on to the caller.
        let out = unsafe { context.frame.write(out, rows.range.clone(), panels.start * PANEL..panels.end * PANEL) };
        self.multiply(context, rows, panels, &mut scratch.weights, out);
    }
}

pub fn run(products: &[(Var, Product)], context: &Context, pool: &mut Pool<Scratch>) {
    let rows = Rows::all(context.frame, products[0].0);
    let tasks = |product: &Product| product.weights.panels.div_ceil(product.weights.unit.panels());
    let count = if rows.range.is_empty() { 0 } else { products.iter().map(|(_, product)| tasks(product)).sum() };
    pool.run(count, |mut task, scratch| {
        for (out, product) in products {
            if task < tasks(product) {
                let panels = product.task_panels(task, product.weights.unit.panels());
                // SAFETY: this task alone has these columns.
                return unsafe { product.write(context, &rows, panels, scratch, *out) };
            }
            task -= tasks(product);
        }
    });
}

/// An MLP's inner values, quantized at once if the next layer needs that: `silu(gate) * up`, or else `relu(up)^2`.
pub struct Inner {
    pub gate: Option<Product>,
    pub up: Product,
    pub out: Operand,
}

impl Inner {
    pub fn vars(&self) -> Vec<Var> {
        self.gate.iter().map(|gate| gate.input).chain([self.up.input, self.out]).flat_map(Operand::vars).collect()
    }

    pub fn run(&self, context: &Context, pool: &mut Pool<Scratch>) {
        let rows = Rows::all(context.frame, self.out.first_var());
        let count = self.gate.iter().chain([&self.up]).map(|product| product.weights.unit.panels()).max().unwrap_or(1);
        pool.run(if rows.range.is_empty() { 0 } else { self.up.weights.panels.div_ceil(count) }, |task, scratch| {
            // SAFETY: this task alone has these columns.
            unsafe { self.write(context, &rows, self.up.task_panels(task, count), scratch) };
        });
    }

    /// # Safety
    ///
    /// Nothing else uses these rows and panels of the output meanwhile.
    pub unsafe fn write(&self, context: &Context, rows: &Rows, panels: Range<usize>, scratch: &mut Scratch) {
        let (&Context { kernels, frame, .. }, count, width) = (context, rows.range.len(), panels.len() * PANEL);
        let [gate, up, inner] = scratch.rows.take([count * width; 3]);
        if let Some(product) = &self.gate {
            product.multiply(context, rows, panels.clone(), &mut scratch.weights, GridMut::new(gate, width));
        }
        self.up.multiply(context, rows, panels.clone(), &mut scratch.weights, GridMut::new(up, width));
        if self.gate.is_some() {
            kernels.silu_gate(up, gate, inner)
        } else {
            kernels.squared_relu(up, inner)
        }
        match self.out {
            Operand::Blocks { blocks: var, remainder, form } => {
                let blocks: &mut [Block] =
                    bytemuck::cast_slice_mut(&mut up[..count * panels.len() * size_of::<Block>() / 4]);
                kernels.quantize(inner, form, blocks);
                // SAFETY: passed on to the caller.
                let [mut out, mut remainder] =
                    [var, remainder].map(|var| unsafe { frame.write(var, rows.range.clone(), panels.clone()) });
                for (row, blocks) in blocks.chunks(panels.len()).enumerate() {
                    out.row(row).iter_mut().zip(blocks).for_each(|(out, block)| *out = *block);
                }
                for row in rows.opening.iter().flat_map(Clone::clone) {
                    kernels.quantize_remainder(&inner[row * width..][..width], out.row(row), form, remainder.row(row));
                }
            }
            Operand::Floats(var) => {
                // SAFETY: passed on to the caller.
                let mut out = unsafe { frame.write(var, rows.range.clone(), panels.start * PANEL..panels.end * PANEL) };
                inner.chunks(width).enumerate().for_each(|(row, values)| out.row(row).copy_from_slice(values));
            }
        }
    }
}
