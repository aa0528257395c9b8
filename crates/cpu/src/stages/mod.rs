//! The stages of a step, each a parallel loop. Tasks divide the outputs and never one output's sum, so the thread count
//! changes no bit.
//!
//! A stage's inputs were finished by earlier stages, and share no buffer with its outputs. Only a stage of row-wise
//! ops reads what it writes, each task within its own rows.

mod attention;
mod experts;
mod indexer;
mod matmul;
mod recurrent;
mod rows;
mod store;

use dewar_kernels::Kernels;
use dewar_program::{Branch, Step};

pub use attention::Attend;
pub use experts::{Moe, Prefetch};
pub use indexer::SelectBlocks;
pub use matmul::{GateUp, Matmul, Operand};
pub use recurrent::{Convolve, Delta, Mamba, NgramLookup, TokenShift};
pub use rows::{RopeTable, RowOp};
pub use store::Store;

use crate::buffers::{ActivationBuffers, Var};
use crate::pool::Pool;
use crate::state::State;
use crate::weights::Slabs;

pub struct Context<'a> {
    pub kernels: Kernels,
    /// The arena, or inside a MoE the expert's slab.
    pub weights: &'a [u8],
    pub slabs: Slabs<'a>,
    pub buffers: &'a ActivationBuffers,
    pub state: &'a State,
    pub step: Step<'a>,
    pub tokens: &'a [u32],
    pub selected: &'a [usize],
    /// The branches of each segment.
    pub branches: &'a [Vec<Branch>],
    pub rope_tables: &'a [RopeTable],
}

/// A thread's working memory.
#[derive(Default)]
pub struct Scratch {
    rows: Space,
    /// For weights that are decoded as they are used.
    weights: Space,
}

#[derive(Default)]
struct Space(Vec<f32>);

impl Space {
    /// Slices of the given lengths, each aligned to a cache line. They are not cleared.
    fn take<const N: usize>(&mut self, lens: [usize; N]) -> [&mut [f32]; N] {
        const LINE: usize = 16;
        let total = lens.iter().map(|len| len.next_multiple_of(LINE)).sum::<usize>() + LINE;
        if self.0.len() < total {
            self.0.resize(total, 0.0);
        }
        let skip = (self.0.as_ptr() as usize / size_of::<f32>()).wrapping_neg() % LINE;
        let mut rest = &mut self.0[skip..];
        lens.map(|len| &mut rest.split_off_mut(..len.next_multiple_of(LINE)).expect("there is room")[..len])
    }
}

/// Each row op and matmul is paired with the variable that it writes.
pub enum Stage {
    Rows(Vec<(Var, RowOp)>),
    Matmuls(Vec<(Var, Matmul)>),
    GateUp(GateUp),
    Moe(Moe),
    Prefetch(Prefetch),
    SelectBlocks(SelectBlocks),
    Attend(Attend),
    Store(Store),
    TokenShift(TokenShift),
    Convolve(Convolve),
    Delta(Delta),
    Mamba(Mamba),
    NgramLookup(NgramLookup),
    /// In a part of a pipeline, the step stops here for its caller to read or write these.
    Transfer(Vec<Var>),
}

impl Stage {
    /// Every variable that the stage reads or writes.
    pub fn vars(&self) -> Vec<Var> {
        match self {
            Self::Rows(ops) => ops.iter().flat_map(|(out, op)| op.inputs().into_iter().chain([*out])).collect(),
            Self::Matmuls(matmuls) => {
                matmuls.iter().flat_map(|(out, matmul)| matmul.input.vars().into_iter().chain([*out])).collect()
            }
            Self::GateUp(stage) => stage.vars(),
            Self::Moe(stage) => stage.vars(),
            Self::Prefetch(stage) => vec![stage.logits],
            Self::Transfer(vars) => vars.clone(),
            Self::SelectBlocks(stage) => vec![stage.queries, stage.keys, stage.out],
            Self::Attend(stage) => {
                let top_blocks = stage.top_blocks.map(|(top_blocks, _)| top_blocks);
                [stage.queries, stage.store.keys, stage.store.values, stage.out].into_iter().chain(top_blocks).collect()
            }
            Self::Store(stage) => vec![stage.keys, stage.values],
            Self::TokenShift(stage) => vec![stage.input, stage.out],
            Self::Convolve(stage) => vec![stage.input, stage.out],
            Self::Delta(stage) => vec![stage.qkv, stage.dt, stage.write, stage.out],
            Self::Mamba(stage) => vec![stage.input, stage.dt, stage.out],
            Self::NgramLookup(stage) => vec![stage.out],
        }
    }

    /// The variables that go into pages or slots.
    pub fn state_inputs(&self) -> Vec<Var> {
        match self {
            Self::Rows(_) | Self::Matmuls(_) | Self::GateUp(_) | Self::Moe(_) | Self::NgramLookup(_) => vec![],
            Self::Prefetch(_) | Self::Transfer(_) => vec![],
            Self::SelectBlocks(stage) => vec![stage.keys],
            Self::Mamba(stage) => vec![stage.input, stage.dt],
            Self::Attend(Attend { store, .. }) | Self::Store(store) if store.is_shared => vec![],
            Self::Attend(Attend { store, .. }) | Self::Store(store) => vec![store.keys, store.values],
            Self::Convolve(Convolve { input, .. }) | Self::TokenShift(TokenShift { input, .. }) => vec![*input],
            Self::Delta(stage) => vec![stage.qkv, stage.dt, stage.write],
        }
    }

    /// Appends these rows of each state input to `kept`.
    pub fn keep(&self, context: &Context, rows: &[usize], kept: &mut Vec<f32>) {
        for var in self.state_inputs() {
            // SAFETY: no task is running.
            rows.iter().for_each(|&row| kept.extend_from_slice(unsafe { context.buffers.read_row(var, row) }));
        }
    }

    /// Updates the state from the `accepted` of the `rows` that `keep` took. Returns how many floats those were.
    pub fn replay(
        &self,
        context: &Context,
        pool: &mut Pool<Scratch>,
        kept: &[f32],
        rows: usize,
        accepted: &[usize],
    ) -> usize {
        let mut read = 0;
        for var in self.state_inputs() {
            let width = context.buffers.width(var);
            for (row, kept_row) in accepted.iter().enumerate() {
                // SAFETY: no task is running.
                unsafe { context.buffers.write_row(var, row) }
                    .copy_from_slice(&kept[read + kept_row * width..][..width]);
            }
            read += rows * width;
        }
        match self {
            Self::Rows(_)
            | Self::Matmuls(_)
            | Self::GateUp(_)
            | Self::Moe(_)
            | Self::Prefetch(_)
            | Self::Transfer(_) => {}
            Self::SelectBlocks(stage) => stage.store(context),
            Self::Attend(stage) => stage.store.run(context, pool),
            Self::Store(_)
            | Self::TokenShift(_)
            | Self::Convolve(_)
            | Self::Delta(_)
            | Self::Mamba(_)
            | Self::NgramLookup(_) => self.run(context, pool),
        }
        read
    }

    /// The name and the number of tasks of each of its loops, for one row that sees `keys` keys.
    pub fn loops(&self, keys: usize, threads: usize) -> Vec<(&'static str, usize)> {
        vec![match self {
            Self::Moe(stage) => return stage.loops(),
            Self::Prefetch(_) | Self::Transfer(_) => return Vec::new(),
            Self::Attend(stage) => return stage.loops(keys, threads),
            Self::Rows(_) | Self::NgramLookup(_) | Self::TokenShift(_) => ("row-wise ops", 1),
            Self::SelectBlocks(_) => ("the indexer", 1),
            Self::Matmuls(matmuls) => ("a linear layer", matmuls.iter().map(|(_, matmul)| matmul.tasks()).sum()),
            Self::GateUp(stage) => ("an MLP", stage.up.weights.panels.div_ceil(stage.task_width())),
            Self::Store(stage) => ("storing keys", stage.shape.kv_heads),
            Self::Convolve(stage) => ("convolution", stage.tasks()),
            Self::Delta(stage) => ("the delta rule", stage.rule.value_heads),
            Self::Mamba(stage) => ("Mamba's scan", stage.scan.heads),
        }]
    }

    pub fn run(&self, context: &Context, pool: &mut Pool<Scratch>) {
        match self {
            Self::Rows(ops) => rows::run(ops, context, pool),
            Self::Matmuls(matmuls) => matmul::run(matmuls, context, pool),
            Self::GateUp(stage) => stage.run(context, pool),
            Self::Moe(stage) => stage.run(context, pool),
            Self::Prefetch(stage) => stage.run(context, pool),
            Self::Transfer(_) => unreachable!("a step stops before it"),
            Self::SelectBlocks(stage) => stage.run(context, pool),
            Self::Mamba(stage) => stage.run(context, pool),
            Self::NgramLookup(stage) => stage.run(context, pool),
            Self::Attend(stage) => stage.run(context, pool),
            Self::Store(stage) => stage.run(context, pool),
            Self::TokenShift(stage) => stage.run(context, pool),
            Self::Convolve(stage) => stage.run(context, pool),
            Self::Delta(stage) => stage.run(context, pool),
        }
    }
}
