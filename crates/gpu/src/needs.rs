//! Estimates a program's GPU memory, and whether it can run there, without opening a device.

use dewar_program::{DeltaRule, Footprint, MambaScan, Op, PAGES, Program, SLOTS, STATE_KINDS, WINDOW_PAGES};

use crate::layout::Layout;
use crate::plan::{self, Compiled, MOST_EXPERTS, MOST_ROUTES, MOST_STATE_DIM, Plan, cuda_runs};
use crate::pool::Pool;
use crate::{Limits, Method, Traits, state};

pub struct Needs {
    pub footprint: Footprint,
    /// The most bytes of pages and slots that the device's largest buffers can hold.
    pub most_cache: usize,
    /// The largest of the ops' parts of each kind of state.
    pub largest_parts: [usize; 3],
    /// Whether a step's values fit one buffer.
    pub values_fit: bool,
}

/// The bytes that a step may read back.
fn output_size(compiled: &Compiled, limits: Limits) -> usize {
    let words = |plan: &Plan| plan.output.stride + plan.shortlist.stride;
    let sizes =
        compiled.plans.iter().map(|plan| 4 * words(plan) * plan.output.rows.count([limits.rows, limits.outputs]));
    let transfers = compiled.plans[0].transfers.iter();
    let transfers = transfers.map(|it| it.vars.iter().map(|var| 4 * var.extent([limits.rows, limits.outputs])).sum());
    sizes.chain(transfers).max().unwrap_or(0).max(handoff_size(compiled, limits))
}

/// A layer's rows and staged weights.
fn handoff_size(compiled: &Compiled, limits: Limits) -> usize {
    let shape = compiled.plans[0].split_plan.as_ref().map(|split_plan| split_plan.shape);
    shape.map_or(0, |shape| 4 * limits.rows * shape.hidden + shape.staged_size(limits.split_channels))
}

/// An error says what the program has that no kernel can run, and who else can.
pub fn check_support(program: &Program, method: Method) -> Result<(), &'static str> {
    let mut ops = [program].into_iter().chain(program.passes()).flat_map(Program::ops);
    ops.try_for_each(|op| match op {
        Op::Experts { experts, .. } if experts.routing.top_k > MOST_ROUTES || experts.ups.len() > MOST_EXPERTS => {
            Err("a GPU routes a token to at most 128 of 2,048 experts")
        }
        _ if method != Method::Cuda => Ok(()),
        Op::Attention { shape, .. } | Op::Store { shape, .. } if !cuda_runs(*shape) => {
            Err("heads of over 512 dimensions run on Vulkan, and not on CUDA")
        }
        Op::DeltaRule { rule: DeltaRule { key_dim: dim, .. }, .. }
        | Op::MambaScan { scan: MambaScan { state_dim: dim, .. }, .. }
            if *dim > MOST_STATE_DIM =>
        {
            Err("a recurrent state of over 256 dimensions runs on Vulkan, and not on CUDA")
        }
        _ if op.matrices().into_iter().any(|matrix| Layout::of(matrix).is_trellis()) => {
            Err("EXL3 weights run on Vulkan, and not on CUDA")
        }
        _ => Ok(()),
    })
}

/// What CUDA's allocator may add. It gives a large buffer whole pages of 2 MiB.
fn rounding(Compiled { banks, state, .. }: &Compiled) -> usize {
    const PAGE: usize = 2 << 20;
    let large = banks.all.iter().map(|bank| bank.size()).filter(|&size| size > PAGE / 2);
    large.map(|size| size.next_multiple_of(PAGE) - size).sum::<usize>() + PAGE * state.parts.iter().flatten().count()
}

impl Needs {
    pub fn of(program: &Program, traits: Traits, limits: Limits) -> Self {
        let compiled = plan::compile(program, traits, limits);
        let Compiled { plans, banks, state } = &compiled;
        let sizes @ [page, slot, window_page] = STATE_KINDS.map(|kind| state.size(kind));
        let dispatches = || plans.iter().flat_map(Plan::all_dispatches);
        let params: usize = dispatches().map(|dispatch| 4 * dispatch.params.word_count()).sum();
        let values = 4 * plans.iter().map(|plan| plan.len).max().unwrap_or(0);
        // The output is in a staging buffer, and again on the host.
        let scratch = values
            + params
            + 2 * output_size(&compiled, limits)
            + state::reserved(PAGES, limits) * (page + window_page);
        // The second device's own rows: its input twice, its result, and its channels three times.
        let scratch = scratch
            + 3 * handoff_size(&compiled, Limits { split_channels: 0, ..limits })
            + 12 * limits.rows * limits.split_channels
            + if traits.method == Method::Cuda { rounding(&compiled) } else { 0 };
        let most = |kind: usize| {
            Pool::most_entries(&state.parts[kind], state::reserved(kind, limits), traits.largest_buffer)
                .saturating_mul(state.size(kind).max(1))
        };

        Self {
            footprint: Footprint { weights: banks.size(), scratch, ..Footprint::of_state(program, sizes, limits.rows) },
            // Small slots never come near their limit, since few are kept without a page.
            most_cache: most(PAGES).min(most(WINDOW_PAGES)).min(if slot > page { most(SLOTS) } else { usize::MAX }),
            largest_parts: state.parts.each_ref().map(|parts| parts.iter().copied().max().unwrap_or(0)),
            values_fit: values <= traits.largest_buffer,
        }
    }
}
