//! How a mixture of experts fits the CPU's memory when its experts stay on the disk.

use std::sync::Arc;

use dewar_engine::{MemoryPlan, PREFILL_ROWS, Shortfall};
use dewar_models::Model;
use dewar_program::Footprint;

use super::placement::{Placement, Streamed, step_limits};
use super::vision::VisionPlacement;
use crate::backend::{Backend, MemoryNeeds, Streamable};
use crate::config::{AGENT_CONTEXT, ModelConfig};

/// Each chunk of a prompt reads nearly all experts, so the largest that fits is taken.
pub const STREAMED_PREFILL_ROWS: [usize; 4] = [2048, 1024, 512, PREFILL_ROWS];

const MARGIN: usize = 96 << 20;

impl Streamable {
    /// With no more experts in memory than there must be.
    pub fn least(self, whole: Footprint) -> Footprint {
        Footprint { weights: whole.weights - self.experts + self.least_experts, ..whole }
    }

    /// With a `cache` of so many bytes, and `spare` ones beyond it and the `least` footprint.
    pub fn with(self, whole: Footprint, cache: usize, spare: usize) -> (Footprint, Streamed) {
        // Experts fill the plan at once, so a part is kept back for what lies outside it, such as a GPU driver's code.
        let spare = spare - (spare / 8).min(MARGIN);
        let cached = (self.least_experts + spare).min(self.experts);
        let streamed =
            Streamed { bytes: self.experts, cached, room: self.activations + cache + spare, file_bytes: whole.weights };
        (Footprint { weights: whole.weights - self.experts + cached, ..whole }, streamed)
    }
}

/// The cache's part of the `spare` bytes that it shares with experts: an agent's context, within half of them.
fn cache_among_experts(footprint: Footprint, spare: usize, config: &ModelConfig, model: &Model) -> usize {
    let for_context = |context: usize| MemoryPlan::cache_for(footprint, context.min(model.context));
    let wanted = config.context.map_or(for_context(AGENT_CONTEXT).min(spare / 2), for_context);
    wanted.max(spare / 8).max(for_context(PREFILL_ROWS)).min(spare)
}

/// `None` if the backend cannot stream any of the model.
pub fn place_streamed(
    backend: &Arc<dyn Backend>,
    limit: usize,
    config: &ModelConfig,
    model: &Model,
) -> Option<Result<Placement, Shortfall>> {
    let program = model.program.with_lookahead(model.program.layers());
    let tower_bytes = model.tower.as_ref().map_or(0, |tower| VisionPlacement::new(tower, &**backend).total_bytes);
    let with = |rows: usize| {
        let limits = step_limits(config, model, rows);
        let MemoryNeeds { footprint: whole, streamable, .. } = backend.needs(&program, limits);
        let (streamable, sizes) = (streamable?, (model.vocab_size, model.context));
        let plan = |reserved: usize| {
            let least = Footprint { scratch: whole.scratch + reserved, ..streamable.least(whole) };
            let spare = MemoryPlan::new(least, sizes, config.context, Some(limit), limit)?.cache;
            let cache = cache_among_experts(least, spare, config, model);
            let context = config.context.unwrap_or(model.context.min(MemoryPlan::longest(least, cache)));
            let (footprint, streamed) = streamable.with(whole, cache, spare - cache);
            let memory = MemoryPlan { limit, cache, context };
            let placement =
                Placement::new(backend.clone(), limits, footprint, memory, "the model does not run on a GPU");
            Ok((Placement { streamed: Some(streamed), vision_bytes: reserved, ..placement }, spare))
        };
        // Neither the tower nor a prompt's activations may take much from the experts.
        let seeing = plan(tower_bytes).ok().filter(|&(_, spare)| 3 * tower_bytes <= spare);
        let found = seeing.map_or_else(|| plan(0), Ok);
        let is_roomy = found.as_ref().is_ok_and(|&(_, spare)| 3 * streamable.activations <= spare);
        (is_roomy || rows == PREFILL_ROWS).then(|| found.map(|(placement, _)| placement))
    };
    STREAMED_PREFILL_ROWS.into_iter().find_map(with)
}
