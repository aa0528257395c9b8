//! The memory that a program takes on the CPU, from its plan alone.

use dewar_kernels::Kernels;
use dewar_program::{Footprint, PASS_OUTPUTS, Program};

use crate::plan::{self, Plan};
use crate::stages::Stage;
use crate::state::State;
use crate::{buffers, weights};

/// A thread's stack and scratch.
const THREAD_BYTES: usize = 1 << 19;

#[derive(Clone, Copy)]
pub struct Sizes {
    /// With all weights in memory.
    pub footprint: Footprint,
    /// The part of its scratch that grows with a step's rows.
    pub activations: usize,
    /// The part of its weights that can be streamed, and how much of that must then be in memory.
    pub experts: usize,
    pub least_experts: usize,
}

impl Sizes {
    /// For steps of at most `rows` rows and `outputs` outputs.
    pub fn of(program: &Program, kernels: Kernels, threads: usize, rows: usize, outputs: usize) -> Self {
        let (plans, packer) = plan::compile(program, kernels);
        let plan = &plans[0];
        let sizes = |(which, plan): (usize, &Plan)| {
            buffers::buffer_sizes(&plan.places, [rows, if which == 0 { outputs } else { PASS_OUTPUTS }])
        };
        let sizes: Vec<_> = plans.iter().enumerate().map(sizes).collect();
        let activations = (0..).map_while(|buffer| sizes.iter().filter_map(|plan| plan.get(buffer)).max()).sum();
        // Every row of a tree is an output.
        let kept: usize = plan.stages.iter().flat_map(Stage::state_inputs).map(|var| plan.places[var.0].width).sum();
        let attention = |stage: &Stage| {
            if let Stage::Attend(stage) = stage { stage.picked_size() + stage.partials_size() } else { 0 }
        };
        let attention = plan.stages.iter().map(attention).max().unwrap_or(0);
        let footprint = Footprint {
            weights: packer.size(),
            scratch: activations
                + outputs * kept * size_of::<f32>()
                + threads * (THREAD_BYTES + packer.scratch_size(rows) + attention),
            ..Footprint::of_state(program, State::new(plan.state).sizes(), rows)
        };
        let [experts, least_experts] = weights::expert_bytes(&packer);
        Self { footprint, activations, experts, least_experts }
    }
}
