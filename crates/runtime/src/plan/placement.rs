//! How a model fits one backend, with all of its weights in memory.

use std::sync::Arc;

use dewar_engine::{EncoderEngine, MemoryPlan, PREFILL_ROWS, REPLY_ROWS, STEP_OUTPUTS, Shortfall};
use dewar_gpu::Share;
use dewar_models::Model;
use dewar_program::{Footprint, PAGES, SLOTS, SplitShape, Tower, WINDOW_PAGES};

use super::vision::VisionPlacement;
use crate::backend::{Backend, DeviceMemory, MemoryNeeds, PipelineBackend, StepLimits};
use crate::config::{AGENT_CONTEXT, KvCache, ModelConfig};
use crate::error::NoStreaming;

#[derive(Clone)]
pub struct Placement {
    pub backend: Arc<dyn Backend>,
    pub limits: StepLimits,
    pub footprint: Footprint,
    pub memory: MemoryPlan,
    /// What a GPU's pools take beside the largest cache.
    pub(crate) cache_padding: usize,
    /// What the plan leaves for a vision tower. Zero if it has none.
    pub vision_bytes: usize,
    /// Why an FFN split that was asked for is not planned.
    pub(crate) no_split: &'static str,
    pub streamed: Option<Streamed>,
    /// `backend` again, if it is several devices.
    pub pipeline: Option<Arc<PipelineBackend>>,
}

/// The experts that the CPU reads from the disk.
#[derive(Clone, Copy, Debug)]
pub struct Streamed {
    /// All of them, and those that stay in memory even when the cache is full.
    pub bytes: usize,
    pub cached: usize,
    /// As `Streaming::room`.
    pub(crate) room: usize,
    /// The file that they are read from.
    pub file_bytes: usize,
}

impl Placement {
    pub(super) fn new(
        backend: Arc<dyn Backend>,
        limits: StepLimits,
        footprint: Footprint,
        memory: MemoryPlan,
        no_split: &'static str,
    ) -> Self {
        let (streamed, pipeline) = (None, None);
        Self { backend, limits, footprint, memory, cache_padding: 0, vision_bytes: 0, no_split, streamed, pipeline }
    }

    /// Whether all of it lies in one device's memory.
    pub fn is_whole(&self) -> bool {
        self.streamed.is_none() && self.pipeline.is_none()
    }
}

pub fn step_limits(config: &ModelConfig, model: &Model, prefill_rows: usize) -> StepLimits {
    let rows = prefill_rows.max(model.tower.as_ref().map_or(0, Tower::indivisible_rows)) + REPLY_ROWS;
    // Draft tokens may reach a little beyond the context.
    let context = config.context.unwrap_or(model.context) + STEP_OUTPUTS;
    StepLimits { rows, outputs: STEP_OUTPUTS, context, split_channels: 0 }
}

#[derive(Debug)]
pub enum Misfit {
    Memory(Shortfall),
    /// It would run if its experts could be streamed.
    Disk(Shortfall, NoStreaming),
    Unsupported(&'static str),
}

const NO_SPLIT_ON_CUDA: &str = "the split runs on Vulkan, and not on CUDA";

pub fn check_support(backend: &dyn Backend, config: &ModelConfig, model: &Model) -> Result<(), &'static str> {
    if backend.info().is_cuda() && config.kv_cache == KvCache::F16 {
        return Err("an f16 KV cache runs on Vulkan, and not on CUDA");
    }
    backend.check_support(&model.program)
}

pub fn reason_to_leave_cuda(backend: &dyn Backend, config: &ModelConfig, model: &Model) -> Option<&'static str> {
    let split = config.ffn_split.filter(|_| SplitShape::of(&model.program).is_ok()).map(|_| NO_SPLIT_ON_CUDA);
    check_support(backend, config, model).err().or(split).filter(|_| backend.info().is_cuda())
}

/// Memory goes first to the context, then to the vision tower, and last to the buffers of an FFN split or larger steps.
pub fn place_on(
    backend: &Arc<dyn Backend>,
    device: DeviceMemory,
    config: &ModelConfig,
    model: &Model,
) -> Result<Placement, Misfit> {
    if let Some(encoder) = &model.text_encoder {
        return place_encoder(backend, device, config, model, encoder.host_size()).map_err(Misfit::Memory);
    }
    check_support(&**backend, config, model).map_err(Misfit::Unsupported)?;
    let shape = match backend.info() {
        info if info.can_split => SplitShape::of(&model.program),
        info if info.is_cuda() => SplitShape::of(&model.program).and(Err(NO_SPLIT_ON_CUDA)),
        _ => Err("the model does not run on a GPU"),
    };
    let (units, unit) = shape.map_or((1, 0), |shape| (shape.inner / shape.unit, shape.unit));
    let most_units = match config.ffn_split {
        None => 0,
        Some(Share::Auto) => units - 1,
        Some(Share::Fixed(share)) => ((share * units as f64).ceil() as usize).min(units - 1),
    };
    let tower_bytes = model.tower.as_ref().map(|tower| VisionPlacement::new(tower, &**backend).total_bytes);
    let with = |rows: usize, units: usize| {
        let limits = StepLimits { split_channels: units * unit, ..step_limits(config, model, rows) };
        let needs = backend.needs(&model.program, limits);
        let plan = |reserved| plan_memory(config, model, needs, device, reserved, backend.memory().is_some());
        let without = plan(0)?;
        let with = tower_bytes.and_then(|bytes| Some((plan(bytes).ok()?, bytes)));
        let with = with.filter(|(with, _)| config.is_enough_context(with.context, without.context));
        let (memory, vision_bytes) = with.unwrap_or((without, 0));
        let no_split = shape.err().unwrap_or("the context needs its memory");
        let (backend, footprint) = (backend.clone(), needs.footprint);
        let [padded, exact] = [needs.padded, footprint].map(|it| MemoryPlan::cache_for(it, memory.context) as f64);
        let cache_padding = (memory.cache as f64 * (padded / exact.max(1.0) - 1.0)) as usize;
        let placement = Placement::new(backend, limits, footprint, memory, no_split);
        Ok((Placement { cache_padding, vision_bytes, ..placement }, needs.step_fits))
    };
    let (plain, _) = with(PREFILL_ROWS, 0).map_err(Misfit::Memory)?;
    let losing_nothing = |(rows, units)| {
        let (larger, step_fits) = with(rows, units).ok()?;
        let keeps_context = config.is_enough_context(larger.memory.context, model.context);
        (step_fits && keeps_context && larger.vision_bytes >= plain.vision_bytes).then_some(larger)
    };
    // A split is calibrated for the usual chunk size.
    let splits = (1..=most_units).rev().map(|units| (PREFILL_ROWS, units));
    let large_steps = backend.info().large_prefill_rows.map(|rows| (rows, 0));
    Ok(splits.chain(large_steps).find_map(losing_nothing).unwrap_or(plain))
}

/// An encoder reads a text in one step, and keeps nothing, so it takes no more than its longest text needs.
fn place_encoder(
    backend: &Arc<dyn Backend>,
    device: DeviceMemory,
    config: &ModelConfig,
    model: &Model,
    host_bytes: usize,
) -> Result<Placement, Shortfall> {
    let (context, [rows, paged]) = (model.context, EncoderEngine::step_size(model.context));
    let limits = StepLimits { rows, outputs: rows, context, split_channels: 0 };
    let backend = backend.for_encoder(&model.program, limits);
    let MemoryNeeds { footprint, padded, .. } = backend.needs(&model.program, limits);
    // The rows that the host adds, and the results.
    let padded =
        Footprint { scratch: padded.scratch + host_bytes + 2 * rows * model.width() * size_of::<f32>(), ..padded };
    let plan =
        MemoryPlan::new(padded, (model.vocab_size, paged), Some(paged), device.limit(config.max_memory), device.shared);
    let (plan, cache) =
        (plan.map_err(|shortfall| Shortfall { context, fits: 0, ..shortfall })?, MemoryPlan::cache_for(padded, paged));
    let memory = MemoryPlan { limit: plan.limit - plan.cache + cache, cache, context };
    Ok(Placement::new(backend, limits, footprint, memory, "it is an encoder"))
}

/// Plans in the device's padded sizes, with `reserved` bytes left free. The plan's cache is without that padding.
fn plan_memory(
    config: &ModelConfig,
    model: &Model,
    MemoryNeeds { footprint, padded, most_cache, .. }: MemoryNeeds,
    device: DeviceMemory,
    reserved: usize,
    is_gpu: bool,
) -> Result<MemoryPlan, Shortfall> {
    let padded = Footprint { scratch: padded.scratch + reserved, ..padded };
    // Pages set the ratio, since there are far more of them than slots.
    let kind = [PAGES, WINDOW_PAGES].into_iter().find(|&kind| footprint.sizes()[kind] > 0).unwrap_or(SLOTS);
    let [with, without] = [padded, footprint].map(|it| it.sizes()[kind]);
    let scale = |bytes: usize, by: usize, over: usize| {
        usize::try_from(bytes as u128 * by.max(1) as u128 / over.max(1) as u128).unwrap_or(usize::MAX)
    };
    let plan = |limit| MemoryPlan::new(padded, (model.vocab_size, model.context), config.context, limit, device.shared);
    let (mut found, most) = (plan(device.limit(config.max_memory))?, scale(most_cache, with, without));
    // The default model is chosen to fill a GPU's share of memory, so an agent's context may need more than half the rest.
    let wanted = AGENT_CONTEXT.min(model.context);
    if is_gpu && found.context < wanted && config.context.or(config.max_memory).or(device.own).is_none() {
        let needed = found.limit - found.cache + MemoryPlan::cache_for(padded, wanted);
        found = plan(Some(needed.min(device.shared)))?;
    }
    if found.cache > most {
        found = plan(Some(found.limit - found.cache + most))?;
    }
    let cache = scale(found.cache, without, with).max(MemoryPlan::cache_for(footprint, found.context));
    Ok(MemoryPlan { cache, ..found })
}

#[cfg(test)]
mod tests {
    use dewar_cpu::KvDtype;
    use dewar_formats::{Float, Matrix};
    use dewar_program::{Linear, Op, Program};

    use super::*;
    use crate::config::Device;
    use crate::error::{UnusedGpu, Warning, WhyUnused};
    use crate::plan::place;
    use crate::testing::{host_with_card, llama};

    #[test]
    #[ignore = "needs a GPU"]
    fn auto_takes_a_card_only_if_it_holds_the_model() {
        let ample = llama(&host_with_card(1 << 30).0);
        assert!(ample.placement.backend.info().kind == "gpu" && ample.placement.memory.limit <= 512 << 20);
        assert_eq!(ample.placement.limits.rows, 1024 + REPLY_ROWS);
        assert!(ample.warnings.is_empty(), "{:?}", ample.warnings);
        let cramped = llama(&host_with_card(520 << 20).0);
        assert_eq!(cramped.placement.backend.info().kind, "cpu");
        assert!(matches!(
            cramped.warnings[..],
            [Warning::GpuNotUsed(UnusedGpu { why: WhyUnused::TooSmall { .. }, .. })]
        ));
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn a_splits_buffers_count_in_the_plan_and_yield_to_a_chosen_context() {
        let mut host = host_with_card(712 << 20).0;
        host.config.device = Device::Gpu;
        let (mut model, backends) = (llama(&host).0.model, host.backends(KvDtype::F16).unwrap());
        let linear = |rows: usize, cols: usize| Linear {
            weight: Matrix::from_floats(Float::F16, cols, vec![0; 2 * rows * cols]),
            bias: None,
        };
        (model.program, model.context) = (Program::default(), 1 << 20);
        let input = model.program.push(Op::InputEmbeddings(256));
        let (gate, up, down) = (linear(4096, 256), linear(4096, 256), linear(256, 4096));
        let output = model.program.push(Op::swiglu(input, [gate, up, down]));
        let shape = dewar_program::Attention::new(1, 1, 256);
        model.program.push(Op::attention([output; 3], shape));
        let source = crate::testing::source("llama");
        let plan = |splits: bool, context| {
            let config = ModelConfig { ffn_split: splits.then_some(Share::Auto), context, ..ModelConfig::default() };
            let Placement { limits, memory, .. } = place(&backends, &config, &model, &source).unwrap().chosen;
            (memory.context, limits.split_channels)
        };
        let whole = ModelConfig { context: Some(model.context), ..ModelConfig::default() };
        let Err(Misfit::Memory(Shortfall { fits: longest, .. })) = place(&backends, &whole, &model, &source) else {
            panic!("the card holds the whole context");
        };
        let ((_, none), (shorter, most)) = (plan(false, None), plan(true, None));
        assert!(shorter < longest && [none, most] == [0, 3584]);
        assert!((1..most).contains(&plan(true, Some(shorter.midpoint(longest))).1));
        assert_eq!(plan(true, Some(longest)), (longest, 0));
    }
}
