//! Decides where a model runs, with which drafter, and in how much memory. Only headers are read, never weights.

mod choice;
mod draft;
pub mod modelfile;
mod offload;
mod placement;
mod streaming;
pub mod vision;

use anyhow::Result;
use dewar_chat::Chat;
use dewar_cpu::KvDtype;
use dewar_engine::MemoryPlan;
use dewar_formats::{Checkpoint, Container, Quant};
use dewar_hub::ForAgents;
use dewar_models::Model;
use dewar_program::{Pipeline, Program, Task, Tower};
use dewar_server::{Defaults, Details, ModelCard, ModelMemory};

pub use draft::Drafters;
pub use placement::{Placement, Streamed};

use crate::backend::DeviceMemory;
use crate::budget::MemoryBudget;
use crate::config::{Device, Draft, KvCache, ModelConfig, path_digest};
use crate::error::{MemoryLimit, PlanError, TooLarge, Warning};
use crate::host::{Backends, Host};
use crate::source::ModelSource;
use crate::speed::{self, ESTIMATED_TOKENS, TokenBytes};
use choice::Placed;
pub(crate) use choice::{place, remember_offload};
use placement::Misfit;

pub struct LoadPlan {
    pub config: ModelConfig,
    pub source: ModelSource,
    /// Its program has the drafter's ops too.
    pub model: Model,
    pub placement: Placement,
    /// Where the model goes on if its GPU fails.
    pub(crate) fallback: Option<Placement>,
    pub drafters: Drafters,
    /// What the catalog has measured to be best for requests with tools.
    pub agent_defaults: Defaults,
    pub(crate) checkpoint: Checkpoint,
    /// What is left to download, if the model or its drafter is still on the hub.
    pub missing_bytes: Option<u64>,
    pub warnings: Vec<Warning>,
}

impl LoadPlan {
    pub fn context(&self) -> usize {
        self.placement.memory.context
    }

    pub fn quant(&self) -> Option<Quant> {
        self.config.quant.flatten()
    }

    pub fn stored_bytes(&self) -> usize {
        self.checkpoint.stored_bytes()
    }

    /// Its share among several models.
    pub fn memory(&self) -> ModelMemory {
        let Placement { backend, footprint, memory, .. } = &self.placement;
        let is_on_card = DeviceMemory::of(&**backend, 0).own.is_some();
        if !self.placement.is_whole() {
            // Its cache cannot be traded for another model's, since it lies among experts or on several devices.
            let members = self.placement.pipeline.as_ref().filter(|_| is_on_card).map(|it| (it.head(), &it.members[0]));
            let (limit, beside) =
                members.map_or((memory.limit, 0), |(head, cpu)| (head.memory.limit, cpu.memory.limit));
            return ModelMemory { is_on_card, fixed: limit, beside, least_cache: 0, most_cache: 0 };
        }
        let is_caching = self.model.text_encoder.is_none();
        let least_cache =
            if is_caching { MemoryPlan::cache_for(*footprint, memory.context).min(memory.cache) } else { memory.cache };
        // A GPU's pools pad the cache in proportion to its size.
        let padding = self.placement.cache_padding;
        let fixed = memory.limit.saturating_sub(memory.cache + padding)
            + (padding as f64 * least_cache as f64 / memory.cache.max(1) as f64) as usize;
        ModelMemory { is_on_card, fixed, beside: 0, least_cache, most_cache: memory.cache }
    }

    /// It takes the model's tokenizer to make.
    pub fn card(&self) -> Result<ModelCard, PlanError> {
        let (chat, sees) = (Chat::load_with(&self.checkpoint, &self.config.template)?, self.placement.vision_bytes > 0);
        Ok(ModelCard {
            system: self.source.modelfile.as_ref().and_then(|modelfile| modelfile.system.clone()),
            details: self.details(),
            ..ModelCard::new(self.source.name.clone(), &chat, &self.model.task, self.context(), sees)
        })
    }

    pub(crate) fn details(&self) -> Details {
        let mut options = self.config.given.clone();
        options.insert("model".into(), path_digest(&self.source.path));
        let quant = self.quant().map_or("none", |quant| if quant == Quant::Bits4 { "4bit" } else { "8bit" });
        options.insert("quant".into(), quant.into());
        let (checkpoint, is_gguf) = (&self.checkpoint, self.checkpoint.container() == Container::Gguf);
        let family = checkpoint.settings().text(if is_gguf { "general.architecture" } else { "model_type" });
        Details {
            format: if is_gguf { "gguf" } else { "safetensors" },
            family: family.unwrap_or(None).unwrap_or_default().into(),
            parameters: self.model.parameters(),
            quantization: checkpoint.main_type(),
            width: self.model.width(),
            bytes: self.stored_bytes(),
            options,
            modified: self.source.path.metadata().and_then(|found| found.modified()).ok(),
        }
    }

    /// An error for a model that embeds or reranks.
    pub fn check_generates(&self) -> Result<(), PlanError> {
        let refusal = || PlanError::GeneratesNothing { model: self.source.name.clone() };
        (self.model.task == Task::Generate).then_some(()).ok_or_else(refusal)
    }

    /// The bytes of weights, keys and values that must be read to decode a token after `context` others.
    pub fn decode_bytes(&self, context: usize) -> usize {
        self.model.program.decode_bytes(context, self.placement.backend.info().kv_element_bytes)
    }

    /// What the CPU's kernels run of the model, if anything.
    pub fn cpu_part(&self) -> Option<Program> {
        let part = match &self.placement.pipeline {
            Some(pipeline) => Some(Pipeline::new(&self.model.program, &pipeline.offload).parts.swap_remove(0)),
            None => (self.placement.backend.info().kind == "cpu").then(|| self.model.program.clone()),
        };
        part.filter(|part| !part.ops().is_empty())
    }

    pub fn token_bytes(&self) -> TokenBytes {
        let (part, Placement { backend, streamed, .. }) = (self.cpu_part().unwrap_or_default(), &self.placement);
        let cpu = part.decode_bytes(ESTIMATED_TOKENS, backend.info().kv_element_bytes);
        let disk = streamed.map_or(0, |streamed| speed::missed(part.routed_bytes(), streamed.cached, streamed.bytes));
        TokenBytes { gpu: self.decode_bytes(ESTIMATED_TOKENS).saturating_sub(cpu), cpu, disk }
    }

    /// The model's program without any drafter's ops.
    pub fn own_program(&self) -> Result<Program> {
        Ok(dewar_models::load_for(&self.checkpoint, self.quant(), self.config.context)?.program)
    }
}

/// `drafter` is the one that the configuration or the catalog names.
pub fn plan(
    host: &Host,
    config: &ModelConfig,
    source: &ModelSource,
    drafter: Option<&ModelSource>,
) -> Result<LoadPlan, PlanError> {
    let (inputs, mut warnings) = (Inputs { config, source, drafter }, Vec::new());
    let checkpoint = source.open().map_err(|cause| inputs.bad_model(cause))?;
    let mut model = inputs.load(&checkpoint)?;
    let config = &fitted(config, &mut model);
    let inputs = Inputs { config, ..inputs };
    inputs.check(&model, &checkpoint, &mut warnings)?;
    let agent_defaults = agent_defaults(&model.program);
    let tower = inputs.load_tower(&checkpoint, &mut warnings);
    model.tower.clone_from(&tower);

    let mut backends = host.backends(inputs.kv_dtype(&model, &checkpoint))?;
    if let Some(why) = placement::reason_to_leave_cuda(&*backends.preferred, config, &model)
        && let Some(other) = host.gpu_without_cuda()
    {
        warnings.push(Warning::NotOnCuda { gpu: other.info().device, why });
        backends.preferred = other.clone();
    }
    let (drafters, placed) = inputs.place_with_drafter(&backends, &mut model, &checkpoint, &mut warnings)?;
    let Placed { chosen: placement, fallback, warning } = placed.map_err(|misfit| inputs.misfit(host, misfit))?;
    warnings.extend(warning);
    warnings.extend((tower.is_some() && placement.vision_bytes == 0).then_some(Warning::NoMemoryForVision));

    // Before a download, it is worth knowing that the tokenizer and the template will load too.
    if inputs.sources().any(ModelSource::is_remote) {
        Chat::load_with(&checkpoint, &config.template).map_err(|cause| inputs.bad_model(cause))?;
    }
    let used = [source].into_iter().chain(drafter.filter(|_| drafters.named_file().is_some()));
    let missing = used.filter(|source| source.is_remote()).map(ModelSource::missing_bytes);
    Ok(LoadPlan {
        config: config.clone(),
        source: source.clone(),
        missing_bytes: missing.reduce(u64::saturating_add),
        model,
        placement,
        fallback,
        drafters,
        agent_defaults,
        checkpoint,
        warnings,
    })
}

/// A configuration without what has no meaning for this model, since one server's options are for all of its models.
fn fitted(config: &ModelConfig, model: &mut Model) -> ModelConfig {
    // Their own is up to 40,960, whose cache would be several times their weights.
    const USUAL_POOLED_CONTEXT: usize = 8192;
    let within = config.context.map(|asked| asked.min(model.context));
    if model.task == Task::Generate {
        return ModelConfig { context: config.context_cap.map_or(config.context, |_| within), ..config.clone() };
    }
    model.context = within.unwrap_or(model.context.min(USUAL_POOLED_CONTEXT));
    let idle_release = config.idle_release.filter(|_| model.text_encoder.is_none());
    ModelConfig {
        context: within,
        draft: Draft::Off,
        cache_disk: None,
        ffn_split: None,
        cpu_moe: None,
        gpu_layers: config.gpu_layers.filter(|&layers| layers == 0),
        idle_release,
        wants_vision: false,
        ..config.clone()
    }
}

#[derive(Clone, Copy)]
struct Inputs<'a> {
    config: &'a ModelConfig,
    source: &'a ModelSource,
    drafter: Option<&'a ModelSource>,
}

impl<'a> Inputs<'a> {
    fn sources(self) -> impl Iterator<Item = &'a ModelSource> {
        [self.source].into_iter().chain(self.drafter)
    }

    fn describe(self, cause: impl Into<anyhow::Error>) -> String {
        self.sources().fold(format!("{:#}", cause.into()), |message, source| source.hide_scratch_folder(message))
    }

    fn bad_model(self, cause: impl Into<anyhow::Error>) -> PlanError {
        PlanError::BadModel(self.describe(cause))
    }

    fn load(self, checkpoint: &Checkpoint) -> Result<Model, PlanError> {
        let model = dewar_models::load_for(checkpoint, self.config.quant.flatten(), self.config.context);
        let mut model = model.map_err(|cause| self.bad_model(cause))?;
        let cap = self.config.context_cap.map(|cap| self.config.context.unwrap_or(cap));
        model.context = model.context.min(cap.unwrap_or(usize::MAX));
        Ok(model)
    }

    fn load_tower(self, checkpoint: &Checkpoint, warnings: &mut Vec<Warning>) -> Option<Tower> {
        let ModelConfig { quant, wants_vision: true, image_pixels, .. } = *self.config else { return None };
        let tower = dewar_models::vision::load(
            checkpoint,
            self.source.mmproj(),
            self.source.headers(),
            quant.flatten(),
            image_pixels,
        );
        tower.map_err(|cause| warnings.push(Warning::BadVisionTower { cause: self.describe(cause) })).ok()?
    }

    fn check(self, model: &Model, checkpoint: &Checkpoint, warnings: &mut Vec<Warning>) -> Result<(), PlanError> {
        let name = || self.source.name.clone();
        let unverified = self.sources().filter(|source| source.is_unverified);
        warnings.extend(unverified.map(|source| Warning::Unverified { path: source.path.clone() }));
        let unused = self.source.modelfile.as_ref().map(modelfile::unused).filter(|parts| !parts.is_empty());
        warnings.extend(unused.map(|parts| Warning::ModelfileUnused { model: name(), parts }));
        if !model.unknown_settings.is_empty() {
            warnings.push(Warning::UnknownSettings { model: name(), keys: model.unknown_settings.clone() });
        }
        if self.config.quant.flatten().is_some() && checkpoint.is_quantized() {
            warnings.push(Warning::AlreadyQuantized { model: name() });
        }
        if self.config.cpu_moe.is_some_and(|layers| layers > 0) && model.program.experts().next().is_none() {
            warnings.push(Warning::NoExperts { model: name() });
        }
        match self.config.context.filter(|&asked| asked > model.context) {
            Some(asked) => Err(PlanError::ContextTooLong { model: name(), asked, own: model.context }),
            None => Ok(()),
        }
    }

    fn kv_dtype(self, model: &Model, checkpoint: &Checkpoint) -> KvDtype {
        let is_quantized = self.config.quant.flatten().is_some() || checkpoint.is_quantized();
        match self.config.kv_cache {
            _ if model.text_encoder.is_some() => KvDtype::F16,
            KvCache::Auto if is_quantized && !model.prefers_f16_kv => KvDtype::Int8,
            KvCache::Bits8 => KvDtype::Int8,
            KvCache::Auto | KvCache::F16 => KvDtype::F16,
        }
    }

    /// Attaches to `model` the first drafter that loads and fits. Only under `Draft::Auto` may one be left out.
    fn place_with_drafter(
        self,
        backends: &Backends,
        model: &mut Model,
        checkpoint: &Checkpoint,
        warnings: &mut Vec<Warning>,
    ) -> Result<(Drafters, Result<Placed, Misfit>), PlanError> {
        let (config, tower) = (self.config, model.tower.clone());
        let has_vision =
            |placed: &Result<Placed, _>| placed.as_ref().is_ok_and(|placed| placed.chosen.vision_bytes > 0);
        let is_whole = |placed: &Result<Placed, _>| placed.as_ref().is_ok_and(|placed| placed.chosen.is_whole());
        let alone = place(backends, config, model, self.source);
        for candidate in draft::candidates(
            &config.draft,
            self.source,
            checkpoint,
            self.drafter.filter(|_| model.task == Task::Generate),
        )? {
            let (drafter, is_mtp_head) = (candidate.name.clone(), candidate.is_mtp_head);
            let cause = match Drafters::attach(config, candidate, model, checkpoint, warnings) {
                Ok(drafters) => {
                    // A separate drafter may take gigabytes, which a context that has been cut needs more.
                    let placed = place(backends, config, model, self.source);
                    let context = placed.as_ref().map(|placed| placed.chosen.memory.context);
                    let fits =
                        context.is_ok_and(|context| is_mtp_head || config.is_enough_context(context, model.context));
                    let costs_nothing =
                        has_vision(&placed) >= has_vision(&alone) && is_whole(&placed) >= is_whole(&alone);
                    if fits && costs_nothing || config.draft != Draft::Auto {
                        return Ok((drafters, placed));
                    }
                    None
                }
                Err(cause) if config.draft == Draft::Auto => Some(self.describe(cause)),
                Err(cause) => {
                    let (model, cause) = (self.source.name.clone(), self.describe(cause));
                    return Err(PlanError::BadDrafter { model, drafter, is_mtp_head, cause });
                }
            };
            warnings.push(Warning::DrafterLeftOut { drafter, is_mtp_head, cause });
            *model = self.load(checkpoint)?;
            model.tower.clone_from(&tower);
        }
        Ok((Drafters::without_weights(&config.draft), alone))
    }

    fn misfit(self, host: &Host, misfit: Misfit) -> PlanError {
        let (shortfall, no_streaming) = match misfit {
            Misfit::Memory(shortfall) => (shortfall, None),
            Misfit::Disk(shortfall, why) => (shortfall, Some(why)),
            Misfit::Unsupported(why) => return PlanError::Unsupported(why),
        };
        let limit = match (self.config.max_memory, host.config.device) {
            (Some(_), _) => MemoryLimit::Configured,
            (None, Device::Gpu) => MemoryLimit::Gpu,
            (None, _) if self.config.gpu_layers.is_some_and(|layers| layers > 0) && host.gpu().is_some() => {
                MemoryLimit::Gpu
            }
            (None, _) => MemoryLimit::Machine,
        };
        let model = self.source.name.clone();
        let smaller = MemoryBudget::new(host, self.config).best().filter(|entry| entry.name != model);
        PlanError::TooLarge(
            TooLarge { model, shortfall, limit, no_streaming, smaller: smaller.map(|entry| entry.alias) }.into(),
        )
    }
}

fn agent_defaults(program: &Program) -> Defaults {
    let measured = ForAgents::of(program.active_weights() as u64);
    measured.map_or_else(Defaults::default, |measured| Defaults {
        temperature: Some(measured.temperature),
        thinking: Some(measured.thinking),
        parallel_calls: Some(measured.parallel_calls),
        coaching: Some(measured.coaching),
        ..Defaults::default()
    })
}
