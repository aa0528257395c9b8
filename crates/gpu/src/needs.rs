//! Estimates a program's GPU memory, and whether it can run there, without opening a device.

use dewar_program::{Footprint, Op, Program};

use crate::plan::{self, Compiled, MOST_EXPERTS, MOST_ROUTES, PAGES, Plan, SLOTS};
use crate::pool::Pool;
use crate::{Limits, Traits, state};

pub struct Needs {
    pub footprint: Footprint,
    /// The most bytes of pages and slots that the device's largest buffers can hold.
    pub most_cache: usize,
    /// The largest of the ops' parts of a page, and of a slot.
    pub largest_parts: [usize; 2],
    /// Whether a step's values fit one buffer.
    pub values_fit: bool,
}

/// The bytes that a step may read back.
pub(crate) fn output_size(compiled: &Compiled, limits: Limits) -> usize {
    let words = |plan: &Plan| plan.output.stride + plan.shortlist.stride;
    let sizes =
        compiled.plans.iter().map(|plan| 4 * words(plan) * plan.output.rows.count([limits.rows, limits.outputs]));
    sizes.max().unwrap_or(0).max(handoff_size(compiled, limits))
}

/// A layer's rows and staged weights.
fn handoff_size(compiled: &Compiled, limits: Limits) -> usize {
    let shape = compiled.plans[0].split_plan.as_ref().map(|split_plan| split_plan.shape);
    shape.map_or(0, |shape| 4 * limits.rows * shape.hidden + shape.staged_size(limits.split_channels))
}

/// An error says what the program has that no shader can run.
pub fn check_support(program: &Program) -> Result<(), &'static str> {
    program.ops().iter().try_for_each(|op| match op {
        Op::Experts { experts, .. } if experts.routing.top_k > MOST_ROUTES || experts.ups.len() > MOST_EXPERTS => {
            Err("a GPU routes a token to at most 128 of 2,048 experts")
        }
        _ => Ok(()),
    })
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

        Self {
            footprint: Footprint { weights: banks.size(), scratch, page, slot },
            // Small slots never come near their limit, since few are kept without a page.
            most_cache: if slot > page { most(PAGES).min(most(SLOTS)) } else { most(PAGES) },
            largest_parts: state.parts.each_ref().map(|parts| parts.iter().copied().max().unwrap_or(0)),
            values_fit: values <= traits.largest_buffer,
        }
    }
}
