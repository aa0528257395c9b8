//! Recurrent layers. A task takes some channels or a head through all of the step's tokens, in order.

use dewar_kernels::{DeltaToken, LANES, delta_state_len};
use dewar_program::{Activation, Conv, DeltaRule};

use super::{Context, Scratch};
use crate::frame::Var;
use crate::pool::Pool;

const TASK_CHANNELS: usize = 16 * LANES;

pub struct Convolve {
    pub input: Var,
    pub out: Var,
    /// `[vector of channels, tap, lane]`, as the window in a slot is.
    taps: Vec<f32>,
    length: usize,
    start: usize,
}

impl Convolve {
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
        Self { input, out, taps, length: conv.length, start }
    }

    pub fn run(&self, context: &Context, pool: &mut Pool<Scratch>) {
        let (frame, width) = (context.frame, context.frame.width(self.input));
        // SAFETY: an earlier stage finished the input.
        let input = unsafe { frame.read::<f32>(self.input) };
        pool.run(width.div_ceil(TASK_CHANNELS), |task, _| {
            let channels = task * TASK_CHANNELS..width.min((task + 1) * TASK_CHANNELS);
            let (first, end) = (channels.start * self.length, channels.end.next_multiple_of(LANES) * self.length);
            // SAFETY: this task alone has these channels.
            let mut out = unsafe { frame.write(self.out, 0..input.rows(), channels.clone()) };
            for (first_row, segment) in context.step.placed() {
                // SAFETY: the same, in every slot.
                let window = unsafe { context.state.slot(segment.slot).write(self.start + first..self.start + end) };
                for row in first_row..first_row + segment.tokens.len() {
                    let input = &input.row(row)[channels.clone()];
                    context.kernels.convolve(input, &self.taps[first..end], self.length, window, out.row(row));
                }
            }
        });
    }
}

pub struct Delta {
    pub qkv: Var,
    pub step: Var,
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
        let (frame, rule) = (context.frame, &self.rule);
        // SAFETY: earlier stages finished all three.
        let [qkv, step, write] = [self.qkv, self.step, self.write].map(|var| unsafe { frame.read::<f32>(var) });
        let len = delta_state_len(rule.key_dim, rule.value_dim);
        pool.run(rule.value_heads, |head, _| {
            let ([query, key, value], start) = (rule.columns(head), self.start + head * len);
            // SAFETY: this task alone has this head.
            let mut out =
                unsafe { frame.write(self.out, 0..qkv.rows(), head * rule.value_dim..(head + 1) * rule.value_dim) };
            for (first_row, segment) in context.step.placed() {
                // SAFETY: the same, in every slot.
                let state = unsafe { context.state.slot(segment.slot).write(start..start + len) };
                for row in first_row..first_row + segment.tokens.len() {
                    let token = DeltaToken {
                        query: &qkv.row(row)[query..][..rule.key_dim],
                        key: &qkv.row(row)[key..][..rule.key_dim],
                        value: &qkv.row(row)[value..][..rule.value_dim],
                        decay: rule.decay(head, step.row(row)[head]),
                        strength: Activation::Sigmoid.apply(write.row(row)[head]),
                        epsilon: DeltaRule::EPSILON,
                    };
                    context.kernels.delta_rule(&token, state, out.row(row));
                }
            }
        });
    }
}
