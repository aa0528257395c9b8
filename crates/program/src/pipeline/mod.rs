//! A model on several devices. Its program is divided into parts, one for each, which hand values to each other.

mod executor;

use std::collections::{HashMap, HashSet};

pub use executor::{Part, Pipelined};

use crate::{Op, Program, Value};

/// Which device has what. The CPU has the first layers, and the cards follow in order.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Offload {
    pub cpu_layers: usize,
    /// The first so many layers have their routed experts on the CPU, wherever the rest of them is.
    pub cpu_experts: usize,
    /// The layers of each card. The last card also has the head and any drafter.
    pub cards: Vec<usize>,
    /// Whether the CPU reads its experts from the disk.
    pub is_streamed: bool,
}

impl Offload {
    /// The CPU is device 0.
    fn device(&self, layer: usize, op: &Op) -> usize {
        if layer < self.cpu_experts && matches!(op, Op::Experts { .. } | Op::Prefetch { .. }) {
            return 0;
        }
        let ends = [&self.cpu_layers].into_iter().chain(&self.cards).scan(0, |end, layers| {
            *end += layers;
            Some(*end)
        });
        ends.take_while(|&end| end <= layer).count().min(self.cards.len())
    }
}

/// One part's next `Op::Send`, and the other's `Op::Receive` for each of its values.
#[derive(Clone, Copy)]
struct Transfer {
    from: usize,
    to: usize,
}

pub struct Pipeline {
    /// The CPU's part, which may have no ops, and then each card's.
    pub parts: Vec<Program>,
    transfers: Vec<Transfer>,
}

impl Pipeline {
    pub fn new(program: &Program, offload: &Offload) -> Self {
        let streamed_layers = if offload.is_streamed { offload.cpu_layers.max(offload.cpu_experts) } else { 0 };
        let program = &program.with_lookahead(streamed_layers);
        let (devices, last) = (devices(program, offload), offload.cards.len());
        let mut pipeline = Self { parts: vec![Program::default(); last + 1], transfers: Vec::new() };
        // What each of the program's values is called in each part that has it.
        let mut names = HashMap::<(usize, Value), Value>::new();
        for (index, (op, &to)) in program.ops.iter().zip(&devices).enumerate() {
            if program.drafter_start == Some(index) {
                pipeline.parts[last].drafter_start = Some(pipeline.parts[last].ops.len());
            }
            for input in op.inputs() {
                if names.contains_key(&(to, input)) {
                    continue;
                }
                // Each transfer waits for its sender, so it takes along whatever else this run of ops will need.
                let run = (index..devices.len()).take_while(|&later| devices[later] == to);
                let origin = |value: Value| (devices[value.0], program.shape(value).selected);
                let mut values = Vec::from_iter(run.flat_map(|later| program.ops[later].inputs()));
                values.retain(|&value| origin(value) == origin(input) && !names.contains_key(&(to, value)));
                values.sort_by_key(|value| value.0);
                values.dedup();
                let from = devices[input.0];
                pipeline.parts[from].push(Op::Send(values.iter().map(|&value| names[&(from, value)]).collect()));
                for value in values {
                    names.insert((to, value), pipeline.parts[to].push(Op::Receive(program.shape(value))));
                }
                pipeline.transfers.push(Transfer { from, to });
            }
            let value = pipeline.parts[to].push(op.clone().with_inputs(|input| names[&(to, input)]));
            names.insert((to, Value(index)), value);
        }
        let head = &mut pipeline.parts[last];
        (head.passes, head.short_head) = (program.passes.clone(), program.short_head.clone());
        for op in head.passes.iter_mut().flat_map(|pass| &mut pass.ops) {
            if let Op::CrossAttention { layer, .. } = op {
                *layer = attention_ops(program).take(*layer).filter(|&index| devices[index] == last).count();
            }
        }
        pipeline
    }
}

fn attention_ops(program: &Program) -> impl Iterator<Item = usize> {
    (0..=program.output().0).filter(|&index| matches!(program.ops[index], Op::Attention { .. } | Op::Store { .. }))
}

/// The device of each op.
fn devices(program: &Program, offload: &Offload) -> Vec<usize> {
    let by_layer = program.ops.iter().enumerate().map(|(index, op)| offload.device(program.layer_of(Value(index)), op));
    let mut devices = Vec::from_iter(by_layer);
    // A drafter that attends to a layer's cache needs that cache on its own device.
    let layer = |op: &Op| if let Op::CrossAttention { layer, .. } = op { Some(*layer) } else { None };
    let attended: HashSet<_> = program.passes.iter().flat_map(Program::ops).filter_map(layer).collect();
    for (_, index) in attention_ops(program).enumerate().filter(|(layer, _)| attended.contains(layer)) {
        devices[index] = offload.cards.len();
    }
    devices
}
