//! Estimates a program's GPU memory and dispatch count, without opening a device.

use dewar_program::{Footprint, Op, Program};

use crate::plan::{self, Compiled, PAGES, Plan, SLOTS};
use crate::pool::Pool;
use crate::tables::Counts;
use crate::{Limits, Traits, state};

pub struct Needs {
    pub footprint: Footprint,
    /// The most bytes of pages and slots that the device's largest buffers can hold.
    pub most_cache: usize,
    /// The largest of the ops' parts of a page, and of a slot.
    pub largest_parts: [usize; 2],
    /// Whether a step's values fit one buffer.
    pub values_fit: bool,
    /// The number of dispatches to decode one token.
    pub dispatches: usize,
    /// A lower bound on that: the longest path of ops that each need the whole result of the one before.
    pub least_dispatches: usize,
    pub weight_bytes_read: usize,
}

/// The bytes that a step may read back.
pub(crate) fn output_size(compiled: &Compiled, limits: Limits) -> usize {
    let sizes = compiled
        .plans
        .iter()
        .map(|plan| 4 * plan.output.stride * plan.output.rows.count([limits.rows, limits.outputs]));
    sizes.max().unwrap_or(0).max(handoff_size(compiled, limits))
}

/// A layer's rows and staged weights.
fn handoff_size(compiled: &Compiled, limits: Limits) -> usize {
    let shape = compiled.plans[0].split_plan.as_ref().map(|split_plan| split_plan.shape);
    shape.map_or(0, |shape| 4 * limits.rows * shape.hidden + shape.staged_size(limits.split_channels))
}

fn least_dispatches(program: &Program) -> usize {
    let mut depths: Vec<usize> = Vec::new();
    for op in program.ops() {
        let own = match op {
            Op::GatedMlp { .. } | Op::Experts { .. } => 2,
            Op::Linear(..)
            | Op::Attention { .. }
            | Op::Indexer { .. }
            | Op::DeltaRule { .. }
            | Op::MambaScan { .. } => 1,
            _ => 0,
        };
        depths.push(own + op.inputs().iter().map(|input| depths[input.0]).max().unwrap_or(0));
    }
    depths.into_iter().max().unwrap_or(0)
}

impl Needs {
    pub fn of(program: &Program, traits: Traits, limits: Limits) -> Self {
        let compiled = plan::compile(program, traits, limits);
        let Compiled { plans, banks, state } = &compiled;
        let [page, slot] = [PAGES, SLOTS].map(|kind| state.size(kind));
        let dispatches = || plans.iter().flat_map(Plan::all_dispatches);
        let params: usize = dispatches().map(|dispatch| 4 * dispatch.params.word_count()).sum();
        let values = 4 * plans.iter().map(|plan| plan.len).max().unwrap_or(0);
        // The output is in a staging buffer, and again on the host.
        let scratch = values + params + 2 * output_size(&compiled, limits) + state::reserved(PAGES, limits) * page;
        // The second device's own rows: its input twice, its result, and its channels three times.
        let scratch = scratch
            + 3 * handoff_size(&compiled, Limits { split_channels: 0, ..limits })
            + 12 * limits.rows * limits.split_channels;
        let most = |kind: usize| {
            Pool::most_entries(&state.parts[kind], state::reserved(kind, limits), traits.largest_buffer)
                .saturating_mul(state.size(kind).max(1))
        };

        let counts = Counts::of_rows(1);
        let launches = plans[0].dispatches.iter().flat_map(|dispatch| &dispatch.launches);
        Self {
            footprint: Footprint { weights: banks.size(), scratch, page, slot },
            // Small slots never come near their limit, since few are kept without a page.
            most_cache: if slot > page { most(PAGES).min(most(SLOTS)) } else { most(PAGES) },
            largest_parts: state.parts.each_ref().map(|parts| parts.iter().copied().max().unwrap_or(0)),
            values_fit: values <= traits.largest_buffer,
            // The extra one signals the fence.
            dispatches: 1 + launches.filter(|launch| !(launch.grid)(counts).contains(&0)).count(),
            least_dispatches: least_dispatches(program),
            weight_bytes_read: plans[0].dispatches.iter().map(|dispatch| dispatch.weight_bytes).sum(),
        }
    }
}
