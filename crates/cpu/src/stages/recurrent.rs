//! Recurrent layers: token shift, conv1d, Gated DeltaNet, Mamba-2 and n-gram lookup. A task takes some channels or a
//! head through all of the step's tokens, in order.

use std::ops::Range;
use std::sync::Arc;

use dewar_kernels::{DeltaToken, LANES, MambaToken, delta_state_len, mamba_state_len};
use dewar_program::{Activation, Conv, DeltaRule, MambaScan, Ngrams};

use super::{Context, Scratch};
use crate::buffers::Var;
use crate::pool::Pool;

const TASK_CHANNELS: usize = 16 * LANES;

/// Calls `update` with each row and the state before it. A chain updates its recurrent-state slot, and each branch of a
/// tree updates a copy.
///
/// # Safety
///
/// Nothing else uses this `part` of any slot meanwhile.
unsafe fn scan(
    context: &Context,
    part: Range<usize>,
    scratch: &mut Scratch,
    mut update: impl FnMut(usize, &mut [f32]),
) {
    for ((first_row, segment), branches) in context.step.placed().zip(context.branches) {
        // SAFETY: passed on to the caller.
        let slot = unsafe { context.state.slot(segment.slot).write::<f32>(part.clone()) };
        for branch in branches {
            let state = match segment.parents {
                None => &mut *slot,
                Some(_) => {
                    let [copy] = scratch.rows.take([slot.len()]);
                    copy.copy_from_slice(slot);
                    copy
                }
            };
            branch.rows.iter().for_each(|row| update(first_row + row, state));
        }
    }
}

/// Yields the row of the token before.
pub struct TokenShift {
    pub input: Var,
    pub out: Var,
    /// Where that row is in a slot.
    pub part: Range<usize>,
}

impl TokenShift {
    pub fn run(&self, context: &Context, pool: &mut Pool<Scratch>) {
        pool.run(1, |_, scratch| {
            let update = |row, last: &mut [f32]| {
                // SAFETY: this is the only task, and an earlier stage finished the input.
                let (input, out) =
                    unsafe { (context.buffers.read_row(self.input, row), context.buffers.write_row(self.out, row)) };
                out.copy_from_slice(last);
                last.copy_from_slice(input);
            };
            // SAFETY: this is the only task.
            unsafe { scan(context, self.part.clone(), scratch, update) };
        });
    }
}

pub struct Convolve {
    pub input: Var,
    pub out: Var,
    /// `[vector of channels, tap, lane]`, as the window in a slot is.
    taps: Vec<f32>,
    length: usize,
    /// Empty if there is none.
    bias: Vec<f32>,
    silu: bool,
    start: usize,
}

impl Convolve {
    pub fn tasks(&self) -> usize {
        (self.taps.len() / self.length).div_ceil(TASK_CHANNELS)
    }

    pub fn slot_len(conv: &Conv) -> usize {
        conv.taps.len().next_multiple_of(conv.length * LANES)
    }

    /// `start` is where this layer starts in a slot.
    pub fn new(input: Var, out: Var, conv: &Conv, start: usize) -> Self {
        let mut taps = vec![0.0; Self::slot_len(conv)];
        for (index, &weight) in conv.taps.iter().enumerate() {
            let (channel, tap) = (index / conv.length, index % conv.length);
            taps[(channel / LANES * conv.length + tap) * LANES + channel % LANES] = weight;
        }
        Self {
            input,
            out,
            taps,
            length: conv.length,
            bias: conv.bias.clone().unwrap_or_default(),
            silu: conv.silu,
            start,
        }
    }

    pub fn run(&self, context: &Context, pool: &mut Pool<Scratch>) {
        let (buffers, width) = (context.buffers, context.buffers.width(self.input));
        // SAFETY: an earlier stage finished the input.
        let input = unsafe { buffers.read::<f32>(self.input) };
        pool.run(self.tasks(), |task, scratch| {
            let channels = task * TASK_CHANNELS..width.min((task + 1) * TASK_CHANNELS);
            let (first, end) = (channels.start * self.length, channels.end.next_multiple_of(LANES) * self.length);
            // SAFETY: this task alone has these channels.
            let mut out = unsafe { buffers.write(self.out, 0..input.rows(), channels.clone()) };
            let update = |row, window: &mut [f32]| {
                context.kernels.convolve(
                    &input.row(row)[channels.clone()],
                    (&self.taps[first..end], self.length),
                    self.bias.get(channels.clone()).unwrap_or_default(),
                    self.silu,
                    window,
                    out.row(row),
                );
            };
            // SAFETY: the same, in every slot.
            unsafe { scan(context, self.start + first..self.start + end, scratch, update) };
        });
    }
}

pub struct Delta {
    pub qkv: Var,
    pub dt: Var,
    pub write: Var,
    pub out: Var,
    pub rule: DeltaRule,
    /// Where this layer starts in a slot.
    pub start: usize,
}

impl Delta {
    pub fn slot_len(rule: &DeltaRule) -> usize {
        rule.value_heads * delta_state_len(rule.key_dim, rule.value_dim)
    }

    pub fn run(&self, context: &Context, pool: &mut Pool<Scratch>) {
        let (buffers, rule) = (context.buffers, &self.rule);
        // SAFETY: earlier stages finished all three.
        let [qkv, dt, write] = [self.qkv, self.dt, self.write].map(|var| unsafe { buffers.read::<f32>(var) });
        let len = delta_state_len(rule.key_dim, rule.value_dim);
        pool.run(rule.value_heads, |head, scratch| {
            let ([query, key, value], start) = (rule.columns(head), self.start + head * len);
            // SAFETY: this task alone has this head.
            let mut out =
                unsafe { buffers.write(self.out, 0..qkv.rows(), head * rule.value_dim..(head + 1) * rule.value_dim) };
            let update = |row, state: &mut [f32]| {
                let token = DeltaToken {
                    query: &qkv.row(row)[query..][..rule.key_dim],
                    key: &qkv.row(row)[key..][..rule.key_dim],
                    value: &qkv.row(row)[value..][..rule.value_dim],
                    decay: rule.decay(head, dt.row(row)[head]),
                    beta: Activation::Sigmoid.apply(write.row(row)[head]),
                    epsilon: DeltaRule::EPSILON,
                };
                context.kernels.delta_rule(&token, state, out.row(row));
            };
            // SAFETY: the same, in every slot.
            unsafe { scan(context, start..start + len, scratch, update) };
        });
    }
}

pub struct Mamba {
    pub input: Var,
    pub dt: Var,
    pub out: Var,
    pub scan: MambaScan,
    /// Where this layer starts in a slot.
    pub start: usize,
}

impl Mamba {
    pub fn slot_len(scan: &MambaScan) -> usize {
        scan.heads * mamba_state_len(scan.head_dim, scan.state_dim)
    }

    pub fn run(&self, context: &Context, pool: &mut Pool<Scratch>) {
        let (buffers, &MambaScan { heads, head_dim, state_dim, .. }) = (context.buffers, &self.scan);
        // SAFETY: earlier stages finished both.
        let [inputs, dts] = [self.input, self.dt].map(|var| unsafe { buffers.read::<f32>(var) });
        let len = mamba_state_len(head_dim, state_dim);
        pool.run(heads, |head, scratch| {
            let ([own, write, read], start) = (self.scan.columns(head), self.start + head * len);
            // SAFETY: this task alone has this head.
            let mut out = unsafe { buffers.write(self.out, 0..inputs.rows(), own..own + head_dim) };
            let update = |row, state: &mut [f32]| {
                let (all, (dt, decay)) = (inputs.row(row), self.scan.discretize(head, dts.row(row)[head]));
                let (input, write, read) =
                    (&all[own..][..head_dim], &all[write..][..state_dim], &all[read..][..state_dim]);
                context.kernels.mamba_scan(
                    &MambaToken { input, write, read, decay, dt, skip: self.scan.skip[head] },
                    state,
                    out.row(row),
                );
            };
            // SAFETY: the same, in every slot.
            unsafe { scan(context, start..start + len, scratch, update) };
        });
    }
}

/// Looks up n-grams. A slot holds the latest tokens.
pub struct NgramLookup {
    pub ngrams: Arc<Ngrams>,
    pub out: Var,
    pub start: usize,
}

impl NgramLookup {
    pub fn run(&self, context: &Context, pool: &mut Pool<Scratch>) {
        pool.run(1, |_, scratch| {
            let update = |row: usize, history: &mut [f32]| {
                // SAFETY: this is the only task.
                self.ngrams.look_up(context.tokens[row], history, unsafe { context.buffers.write_row(self.out, row) });
            };
            // SAFETY: the same.
            unsafe { scan(context, self.start..self.start + self.ngrams.history_len(), scratch, update) };
        });
    }
}
