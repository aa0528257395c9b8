//! Where a model runs: whole on a GPU, divided between cards and the CPU, whole on the CPU, or streamed from the disk. The
//! first of those that gives an agent its context is taken.

use std::sync::Arc;

use dewar_engine::{PREFILL_ROWS, Shortfall};
use dewar_models::Model;
use dewar_program::Offload;
use serde::{Deserialize, Serialize};

use super::offload::Divider;
use super::placement::{Misfit, Placement, check_support, place_on};
use super::streaming::place_streamed;
use crate::backend::{Backend, DeviceMemory};
use crate::calibration::CalibrationFile;
use crate::config::{AGENT_CONTEXT, ModelConfig};
use crate::error::{NoStreaming, UnusedGpu, Warning, WhyUnused};
use crate::home::Home;
use crate::host::Backends;
use crate::machine;
use crate::source::ModelSource;

pub struct Placed {
    pub chosen: Placement,
    pub fallback: Option<Placement>,
    pub warning: Option<Warning>,
}

#[derive(Deserialize, Serialize)]
struct Remembered {
    cpu_layers: usize,
    cpu_experts: usize,
    cards: Vec<usize>,
}

/// `None` where the user has fixed the division.
fn offload_file(
    home: &Home,
    config: &ModelConfig,
    source: &ModelSource,
    card: &dyn Backend,
) -> Option<CalibrationFile> {
    let setting = (source.path.to_string_lossy(), card.info().device, config.context, config.max_memory);
    let folder = home.calibrations().ok().filter(|_| config.gpu_layers.or(config.cpu_moe).is_none())?;
    Some(CalibrationFile::new(&folder, "offload-", setting))
}

/// A card's free memory differs from start to start, and another division would give other bits.
pub fn remember_offload(home: &Home, config: &ModelConfig, source: &ModelSource, placement: &Placement) {
    let Some(pipeline) = &placement.pipeline else { return };
    let Offload { cpu_layers, cpu_experts, cards, .. } = pipeline.offload.clone();
    let file = offload_file(home, config, source, &*pipeline.head().backend);
    file.inspect(|file| file.remember(Some(Remembered { cpu_layers, cpu_experts, cards })));
}

#[derive(Clone, Copy)]
struct Chooser<'a> {
    backends: &'a Backends<'a>,
    config: &'a ModelConfig,
    model: &'a Model,
    source: &'a ModelSource,
}

impl Chooser<'_> {
    fn memory(self, backend: &Arc<dyn Backend>) -> DeviceMemory {
        DeviceMemory::of(&**backend, self.backends.host.memory)
    }

    fn check_disk(self, placement: &Placement) -> Result<(), NoStreaming> {
        let Some(streamed) = placement.streamed else { return Ok(()) };
        let store = self.config.packed_disk.and_then(|quota| self.backends.host.home.packed(quota).ok());
        let (needed, store) = (streamed.file_bytes as u64, store.ok_or(NoStreaming::Off)?);
        let room = store.room(true, self.source.missing_bytes());
        if needed <= room { Ok(()) } else { Err(NoStreaming::NoRoom { needed, room, folder: store.folder }) }
    }

    /// On one backend, which streams only what it cannot hold.
    fn alone(self, backend: &Arc<dyn Backend>) -> Result<Placement, Misfit> {
        let Self { config, model, .. } = self;
        let whole = place_on(backend, self.memory(backend), config, model);
        let context = whole.as_ref().map_or(0, |whole| whole.memory.context);
        if config.is_enough_context(context, model.context) || backend.memory().is_some() {
            return whole;
        }
        let limit = config.max_memory.unwrap_or(machine::memory_to_fill(self.backends.host.memory));
        match (place_streamed(backend, limit, config, model), whole) {
            (Some(Ok(streamed)), whole) if streamed.memory.context > context => {
                match (self.check_disk(&streamed), whole) {
                    (Ok(()), _) => Ok(streamed),
                    (Err(why), Err(Misfit::Memory(shortfall))) => Err(Misfit::Disk(shortfall, why)),
                    (_, whole) => whole,
                }
            }
            (Some(Err(shortfall)), Err(_)) if config.packed_disk.is_some() => Err(Misfit::Memory(shortfall)),
            (_, whole) => whole,
        }
    }

    /// With the longest context that it can give, from an agent's down to `least`.
    fn divided(self, least: usize) -> Result<Placement, Shortfall> {
        let Self { backends, config, model, source } = self;
        let (host, first) = (backends.host, &backends.preferred);
        let others = host.cards_beside(first).iter().filter(|card| check_support(&***card, config, model).is_ok());
        let cards = &Vec::from_iter([first].into_iter().chain(others).cloned());
        let earlier = offload_file(&host.home, config, source, &**first).and_then(|file| file.recall());
        let earlier = earlier.map(|Remembered { cpu_layers, cpu_experts, cards }| Offload {
            cpu_layers,
            cpu_experts,
            cards,
            is_streamed: false,
        });
        let attempt = |context: usize, has_vision: bool| {
            let divider = Divider { backends, cards, config, model, context, has_vision, may_stream: false };
            divider.place(earlier.as_ref()).or_else(|shortfall| {
                let streamed = Divider { may_stream: true, ..divider }.place(earlier.as_ref());
                streamed.ok().filter(|streamed| self.check_disk(streamed).is_ok()).ok_or(shortfall)
            })
        };
        let mut context = config.context.unwrap_or(AGENT_CONTEXT.min(model.context));
        loop {
            let seeing = model.tower.as_ref().and_then(|_| attempt(context, true).ok());
            match seeing.map_or_else(|| attempt(context, false), Ok) {
                Err(_) if config.context.is_none() && context > least => context = (context / 4).max(least),
                outcome => return outcome,
            }
        }
    }
}

pub fn place(backends: &Backends, config: &ModelConfig, model: &Model, source: &ModelSource) -> Result<Placed, Misfit> {
    let (chooser, preferred, layers) =
        (Chooser { backends, config, model, source }, &backends.preferred, model.program.layers());
    let is_gpu = preferred.memory().is_some();
    if !is_gpu || config.gpu_layers == Some(0) {
        let is_unheeded = !is_gpu && config.gpu_layers.is_some_and(|layers| layers > 0);
        let chosen = chooser.alone(if is_gpu { &backends.cpu } else { preferred })?;
        return Ok(Placed { chosen, fallback: None, warning: is_unheeded.then_some(Warning::NoGpuForLayers) });
    }
    let fallback = backends.fallback.as_ref().map(|cpu| chooser.alone(cpu));
    let on_cpu = fallback.as_ref().and_then(|fallback| fallback.as_ref().ok());
    let longest = on_cpu.map_or(0, |fallback| fallback.memory.context).min(model.context);
    let on_gpu = |chosen| Ok(Placed { chosen, fallback: on_cpu.cloned(), warning: None });
    let moves_experts = config.cpu_moe.is_some_and(|count| count > 0) && model.program.experts().next().is_some();
    let must_divide = moves_experts || config.gpu_layers.is_some_and(|count| count < layers);
    let whole = chooser.alone(preferred);
    let context = whole.as_ref().map_or(0, |whole| whole.memory.context);

    let can_divide = layers > 0 && !matches!(whole, Err(Misfit::Unsupported(_)));
    if can_divide && must_divide {
        return on_gpu(chooser.divided(PREFILL_ROWS.min(model.context)).map_err(Misfit::Memory)?);
    }
    // Where a GPU shares the machine's memory, dividing would gain none.
    if can_divide && !config.is_enough_context(context, model.context) && chooser.memory(preferred).own.is_some() {
        let least = longest.max(4 * context).clamp(PREFILL_ROWS, AGENT_CONTEXT).min(model.context);
        if let Ok(divided) = chooser.divided(least) {
            return on_gpu(divided);
        }
    }
    let why = match whole {
        Ok(whole) if config.is_enough_context(context, longest) => return on_gpu(whole),
        // What the user has asked for is done or refused.
        Err(misfit) if fallback.is_none() || config.gpu_layers.is_some() => return Err(misfit),
        Ok(whole) if config.gpu_layers.is_some() => return on_gpu(whole),
        Err(Misfit::Unsupported(why)) => WhyUnused::Unsupported(why),
        _ => WhyUnused::TooSmall { held_by_others: chooser.memory(preferred).held_by_others },
    };
    let warning = Warning::GpuNotUsed(UnusedGpu { gpu: preferred.info().device, why });
    Ok(Placed {
        chosen: fallback.expect("without one, the GPU has had the last word")?,
        fallback: None,
        warning: Some(warning),
    })
}
