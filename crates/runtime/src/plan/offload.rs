//! Divides a model that no card holds alone. Routed experts leave the cards first, since a token reads few of them, and
//! then whole layers.

use std::sync::Arc;

use dewar_engine::{MemoryPlan, PREFILL_ROWS, Shortfall};
use dewar_models::Model;
use dewar_program::{Footprint, Offload, Pipeline, STATE_KINDS};

use super::placement::{Placement, step_limits};
use super::streaming::STREAMED_PREFILL_ROWS;
use super::vision::VisionPlacement;
use crate::backend::{Backend, DeviceMemory, Member, MemoryNeeds, PipelineBackend, StepLimits};
use crate::config::ModelConfig;
use crate::host::Backends;
use crate::machine;

/// An earlier division is kept, and with it the disk cache, unless it leaves more than so many layers too many to the CPU.
const TOLERATED_LAYERS: usize = 2;

/// The first of `0..end` that `holds`, if all after it do too.
fn first(end: usize, holds: impl Fn(usize) -> bool) -> Option<usize> {
    let found = Vec::from_iter(0..end).partition_point(|&value| !holds(value));
    (found < end).then_some(found)
}

#[derive(Clone, Copy)]
pub struct Divider<'a> {
    pub backends: &'a Backends<'a>,
    /// The best comes first, and gets the last layers.
    pub cards: &'a [Arc<dyn Backend>],
    pub config: &'a ModelConfig,
    pub model: &'a Model,
    /// The tokens that must fit.
    pub context: usize,
    pub has_vision: bool,
    pub may_stream: bool,
}

/// A device under one division.
struct Share {
    backend: Arc<dyn Backend>,
    needs: MemoryNeeds,
    /// All but the cache.
    fixed: usize,
    limit: usize,
    /// The most that it takes of each byte of the whole cache, with its padding and without.
    padded_ratio: f64,
    ratio: f64,
}

impl Share {
    fn needed(&self, cache: usize) -> usize {
        self.fixed + (cache as f64 * self.padded_ratio).ceil() as usize
    }

    /// The largest whole cache of which it can hold its part.
    fn most_cache(&self, limit: usize) -> usize {
        let in_memory = limit.saturating_sub(self.fixed) as f64 / self.padded_ratio;
        in_memory.min(self.needs.most_cache as f64 / self.ratio) as usize
    }
}

impl Divider<'_> {
    fn layers(self) -> usize {
        self.model.program.layers()
    }

    fn vision_bytes(self) -> usize {
        let tower = self.model.tower.as_ref().filter(|_| self.has_vision);
        tower.map_or(0, |tower| VisionPlacement::new(tower, &*self.cards[0]).total_bytes)
    }

    /// The CPU's and each card's, and the footprint of all.
    fn shares(self, offload: &Offload, limits: StepLimits) -> (Vec<Share>, Footprint) {
        let backends = [&self.backends.cpu].into_iter().chain(self.cards[..offload.cards.len()].iter().rev());
        let needs = |(part, backend): (dewar_program::Program, &Arc<dyn Backend>)| {
            let nothing = MemoryNeeds::exactly(Footprint::default());
            (backend.clone(), if part.ops().is_empty() { nothing } else { backend.needs(&part, limits) })
        };
        let all =
            Vec::from_iter(Pipeline::new(&self.model.program, offload).parts.into_iter().zip(backends).map(needs));
        let whole = Footprint::joined(all.iter().map(|(_, needs)| needs.footprint));
        // A card that holds a whole model is charged this too, which stands for its driver's.
        let overhead =
            MemoryPlan::overhead(Footprint::joined(all.iter().map(|(_, needs)| needs.padded)), self.model.vocab_size);
        let ratio = |part: Footprint| {
            STATE_KINDS
                .map(|kind| part.sizes()[kind] as f64 / whole.sizes()[kind].max(1) as f64)
                .into_iter()
                .fold(1e-9, f64::max)
        };
        let share = |(device, (backend, needs)): (usize, (Arc<dyn Backend>, MemoryNeeds))| {
            let memory = DeviceMemory::of(&*backend, self.backends.host.memory);
            let is_head = device == offload.cards.len();
            let fixed = needs.footprint.weights
                + needs.footprint.scratch
                + overhead
                + if is_head { self.vision_bytes() } else { 0 };
            let limit = memory.limit(self.config.max_memory).unwrap_or(memory.shared);
            Share { backend, needs, fixed, limit, padded_ratio: ratio(needs.padded), ratio: ratio(needs.footprint) }
        };
        (all.into_iter().enumerate().map(share).collect(), whole)
    }

    /// What the first card to be too small lacks.
    fn check_cards(self, offload: &Offload, limits: StepLimits) -> Result<(), Shortfall> {
        let (shares, whole) = self.shares(offload, limits);
        let cache = MemoryPlan::cache_for(whole, self.context);
        let is_full = |share: &&Share| !share.needs.step_fits || share.most_cache(share.limit) < cache;
        shares[1..].iter().find(is_full).map_or(Ok(()), |share| Err(self.shortfall(share, whole, share.limit)))
    }

    fn shortfall(self, share: &Share, whole: Footprint, limit: usize) -> Shortfall {
        let (needed, context) = (share.needed(MemoryPlan::cache_for(whole, self.context)), self.context);
        Shortfall { needed, limit, context, fits: MemoryPlan::longest(whole, share.most_cache(limit)).min(context - 1) }
    }

    /// Gives each card in turn as many as it holds of the last `most` layers. It gives up early if they must `all` fit.
    fn fill(self, cpu_experts: usize, most: usize, all: bool) -> Option<Offload> {
        let limits = step_limits(self.config, self.model, PREFILL_ROWS);
        let mut offload =
            Offload { cpu_layers: self.layers(), cpu_experts, cards: Vec::new(), is_streamed: self.may_stream };
        for card in 0..self.cards.len() {
            let left = most - (self.layers() - offload.cpu_layers);
            let with = |layers: usize| {
                let cards = [&[layers], &offload.cards[..]].concat();
                Offload { cpu_layers: offload.cpu_layers - layers, cards, ..offload }
            };
            let fits = |layers: usize| self.check_cards(&with(layers), limits).is_ok();
            if fits(left) {
                return Some(with(left));
            }
            let fewer =
                (!all || card + 1 < self.cards.len()).then(|| first(left, |fewer| fewer > 0 && fits(left - fewer)));
            let Some(fewer) = fewer.flatten() else { break };
            offload = with(left - fewer);
        }
        (!all && !offload.cards.is_empty()).then_some(offload)
    }

    /// The division that leaves least to the CPU, within what the configuration fixes.
    fn divide(self) -> Result<Offload, Shortfall> {
        let (layers, has_experts) = (self.layers(), self.model.program.experts().next().is_some());
        let on_cards = self.config.gpu_layers.unwrap_or(layers).min(layers);
        let chosen = if has_experts { self.config.cpu_moe.map(|count| count.min(layers)) } else { Some(0) };
        let cpu_experts =
            chosen.or_else(|| first(layers, |count| self.fill(count, on_cards, true).is_some())).unwrap_or(layers);
        self.fill(cpu_experts, on_cards, self.config.gpu_layers.is_some()).ok_or_else(|| {
            let least = self.config.gpu_layers.map_or(1, |_| on_cards);
            let offload =
                Offload { cpu_layers: layers - least, cpu_experts, cards: vec![least], is_streamed: self.may_stream };
            let limits = step_limits(self.config, self.model, PREFILL_ROWS);
            self.check_cards(&offload, limits).expect_err("the first card was tried with just these layers")
        })
    }

    pub fn place(self, earlier: Option<&Offload>) -> Result<Placement, Shortfall> {
        let (best, usual) = (self.divide()?, step_limits(self.config, self.model, PREFILL_ROWS));
        let still_serves = |earlier: &&Offload| {
            let is_close = earlier.cpu_layers <= best.cpu_layers + TOLERATED_LAYERS.min(best.cpu_layers)
                && earlier.cpu_experts <= best.cpu_experts + TOLERATED_LAYERS;
            let is_whole = earlier.cpu_layers + earlier.cards.iter().sum::<usize>() == self.layers();
            is_close && is_whole && earlier.cards.len() == best.cards.len() && self.check_cards(earlier, usual).is_ok()
        };
        let offload = earlier.filter(still_serves).unwrap_or(&best);
        let with = |is_streamed: bool, rows: usize| {
            let limits = step_limits(self.config, self.model, rows);
            self.plan(Offload { is_streamed, ..offload.clone() }, limits)
        };
        // Larger chunks come last, out of what the cards have left.
        let largest = |is_streamed, rows: &[usize]| {
            with(is_streamed, PREFILL_ROWS)
                .map(|usual| rows.iter().find_map(|&rows| with(is_streamed, rows).ok()).unwrap_or(usual))
        };
        largest(false, self.cards[0].info().large_prefill_rows.as_slice())
            .or_else(|shortfall| if self.may_stream { largest(true, &STREAMED_PREFILL_ROWS) } else { Err(shortfall) })
    }

    fn plan(self, offload: Offload, limits: StepLimits) -> Result<Placement, Shortfall> {
        let (mut shares, whole) = self.shares(&offload, limits);
        let (least_cache, host) = (MemoryPlan::cache_for(whole, self.context), self.backends.host);
        // A GPU without memory of its own takes just what it needs, out of the machine's.
        let mut machine = self.config.max_memory.unwrap_or(machine::memory_to_fill(host.memory));
        for card in shares[1..].iter_mut().filter(|card| DeviceMemory::of(&*card.backend, 0).own.is_none()) {
            card.limit = card.limit.min(card.needed(least_cache + 1));
            machine = machine.saturating_sub(card.limit);
        }
        let cpu = &mut shares[0];
        let streamable = cpu.needs.streamable.filter(|_| offload.is_streamed);
        cpu.fixed -= streamable.map_or(0, |it| it.experts - it.least_experts);
        cpu.limit = machine;
        if let Some(share) =
            shares.iter().find(|share| !share.needs.step_fits || share.most_cache(share.limit) < least_cache)
        {
            return Err(self.shortfall(share, whole, share.limit));
        }
        let on_cpu = least_cache.max(shares[0].most_cache(machine) / if streamable.is_some() { 8 } else { 2 });
        let cache = shares[1..].iter().map(|card| card.most_cache(card.limit)).fold(on_cpu, usize::min);
        let context = self.config.context.unwrap_or(self.model.context.min(MemoryPlan::longest(whole, cache)));
        let member = |share: &Share| Member {
            backend: share.backend.clone(),
            footprint: share.needs.footprint,
            memory: MemoryPlan {
                limit: share.needed(cache),
                cache: (cache as f64 * share.ratio).ceil() as usize,
                context,
            },
        };
        let mut members = Vec::from_iter(shares.iter().map(member));
        let streamed = streamable.map(|streamable| {
            let Member { footprint, memory, .. } = &mut members[0];
            let streamed;
            (*footprint, streamed) = streamable.with(*footprint, memory.cache, machine.saturating_sub(memory.limit));
            memory.limit = machine;
            streamed
        });
        let footprint = Footprint::joined(members.iter().map(|member| member.footprint));
        let memory = MemoryPlan { limit: members.iter().map(|member| member.memory.limit).sum(), cache, context };
        let offload = Offload { is_streamed: streamed.is_some(), ..offload };
        let pipeline = Arc::new(PipelineBackend { offload, members, pool: host.pool.clone() });
        let placement = Placement::new(pipeline.clone(), limits, footprint, memory, "the model is on several devices");
        Ok(Placement { vision_bytes: self.vision_bytes(), streamed, pipeline: Some(pipeline), ..placement })
    }
}

#[cfg(test)]
mod tests {
    use dewar_gpu::Memory;

    use crate::testing::{host_with_card, source};
    use crate::*;

    const MARGIN: usize = 512 << 20;

    #[test]
    #[ignore = "needs a GPU"]
    fn as_a_card_shrinks_experts_leave_it_and_then_layers_and_a_second_card_takes_them() {
        let (folder, source) = (tempfile::tempdir().unwrap(), source("qwen3_5_moe"));
        let mut host = Host { home: Home::at(folder.path()), ..host_with_card(1 << 30).0 };
        let card = host.open_gpu(&host.adapters()[0]).unwrap();
        let config = ModelConfig { context: Some(256), draft: Draft::Off, ..ModelConfig::default() };
        let plan_on = |host: &mut Host, usable: usize, cards: usize| {
            let sized = || {
                let mut card = card.clone();
                card.memory = Memory::Own { size: MARGIN + usable, budget: None };
                std::sync::Arc::new(card) as _
            };
            host.gpu.get_mut().unwrap().gpu = Some(sized());
            host.other_cards = Vec::from_iter((1..cards).map(|_| sized())).into();
            let plan = plan(host, &config, &source, None).unwrap();
            let members = plan.placement.pipeline.iter().flat_map(|pipeline| &pipeline.members[1..]);
            assert!(plan.context() == 256 && members.clone().all(|card| card.memory.limit <= usable));
            plan
        };
        let division = |plan: &LoadPlan| {
            let offload = &plan.placement.pipeline.as_ref()?.offload;
            Some((offload.cpu_layers, offload.cpu_experts, offload.cards.len()))
        };
        let (whole, step) = (plan_on(&mut host, 1 << 28, 1).memory().least(), 16 << 10);
        let sizes = (1..).map(|steps| whole - steps * step).take_while(|&size| size > 24 << 20);
        let mut found = Vec::from_iter(sizes.filter_map(|size| Some((division(&plan_on(&mut host, size, 1))?, size))));
        found.dedup_by_key(|(division, _)| *division);
        let divisions = Vec::from_iter(found.iter().map(|(division, _)| *division));
        assert_eq!(divisions, [(0, 1, 1), (0, 2, 1), (1, 2, 1)]);

        let size_for = |wanted| found.iter().find(|(division, _)| *division == wanted).unwrap().1;
        assert_eq!(division(&plan_on(&mut host, size_for((0, 1, 1)), 2)), Some((0, 0, 2)));
        // Once it has been loaded, a little more free memory does not move it.
        LocalPlan(plan_on(&mut host, size_for((0, 2, 1)), 1)).load(&host).unwrap();
        let later = [(0, 1, 1), (1, 2, 1)].map(|wanted| division(&plan_on(&mut host, size_for(wanted), 1)).unwrap());
        assert_eq!(later, [(0, 2, 1), (1, 2, 1)]);
    }
}
