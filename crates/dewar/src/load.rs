//! From the model options to a model that is ready to start.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use dewar_chat::{Chat, Overrides};
use dewar_engine::{MemoryPlan, Shortfall};
use dewar_formats::{Checkpoint, Quant};
use dewar_gpu::Share;
use dewar_hub::ForAgents;
use dewar_models::Model;
use dewar_program::Program;
use dewar_server::Defaults;

use crate::choice::{self, Room};
use crate::cli::{Device, Draft, ModelArgs, Quantize};
use crate::drafters::{self, Drafters};
use crate::engines::Started;
use crate::files::Files;
use crate::placement::{self, Placed, Placement};
use crate::start::Starter;
use crate::{machine, native, terminal, vision};

/// A model whose headers have been checked and whose memory has been planned. Its weights have not been read.
pub struct Opened {
    pub name: String,
    pub path: PathBuf,
    pub model: Model,
    pub stored_bytes: usize,
    pub threads: usize,
    pub placement: Placement,
    fallback: Option<Placement>,
    disk_quota: Option<u64>,
    ffn_split: Option<Share>,
    pub quant: Option<Quant>,
    overrides: Overrides,
    pub agent_defaults: Defaults,
    pub drafters: Drafters,
    checkpoint: Checkpoint,
    /// What is left to download, if the model or its drafter is still on the hub.
    pub missing_bytes: Option<u64>,
    /// For the user, once it is clear that this plan is the one.
    pub notes: Vec<String>,
}

impl Opened {
    /// `named` is the drafter that `--draft` or the catalog names.
    pub fn plan(args: &ModelArgs, files: &Files, named: Option<&Files>) -> Result<Self> {
        let (name, checkpoint) = (&files.name, files.open()?);
        let quant = match args.quant.unwrap_or_default() {
            Quantize::None => None,
            Quantize::Bits8 => Some(Quant::Bits8),
            Quantize::Bits4 => Some(Quant::Bits4),
        };
        let mut model = dewar_models::load(&checkpoint, quant)?;
        let agent_defaults = agent_defaults(&model.program);
        let mut notes: Vec<_> = [files].into_iter().chain(named).filter_map(Files::caveat).collect();
        if !model.unknown_settings.is_empty() {
            let keys = terminal::harmless(&model.unknown_settings.join("`, `"));
            notes.push(format!("warning: {name} has settings that Dewar does not know, and runs without: `{keys}`"));
        }
        if quant.is_some() && checkpoint.is_quantized() {
            notes.push(format!(
                "{name} is already quantized, and --quant changes only weights that are stored as floats."
            ));
        }
        if let Some(context) = args.context {
            ensure!(
                context <= model.context,
                "--context {context} is more than the {} tokens of {name}",
                model.context
            );
        }
        let threads = machine::threads(args.threads);
        let is_quantized = quant.is_some() || checkpoint.is_quantized();
        let mut candidates = drafters::candidates(&args.draft, files, &checkpoint, named)?.into_iter();
        let tower =
            args.image_pixels().map_or(Ok(None), |pixels| dewar_models::vision::load(&checkpoint, quant, pixels));
        let tower = tower
            .map_err(|cause| notes.push(format!("warning: the vision tower is left out: {cause}")))
            .unwrap_or(None);
        let has_tower = |placed: &Result<Placed, _>| placed.as_ref().is_ok_and(|placed| placed.chosen.tower_bytes > 0);
        model.tower.clone_from(&tower);
        let sees_alone = tower.is_some() && has_tower(&placement::place(args, &model, is_quantized, &mut Vec::new())?);
        let (drafters, placed) = loop {
            model.tower.clone_from(&tower);
            let candidate = candidates.next();
            let attached =
                Drafters::attach(&args.draft, candidate.as_ref(), (&mut model, &checkpoint), quant, &mut notes);
            let mut about_devices = Vec::new();
            let placed = placement::place(args, &model, is_quantized, &mut about_devices)?;
            let Some(candidate) = candidate else {
                notes.extend(about_devices);
                break (attached?, placed);
            };
            // A drafter may take gigabytes, which a context that has been cut needs more.
            let is_roomy = |placed: &Placed| choice::is_roomy(args, placed.chosen.plan.context, model.context);
            let fits = placed.as_ref().is_ok_and(|placed| !candidate.is_named || is_roomy(placed))
                && has_tower(&placed) >= sees_alone;
            let drafter = candidate.name;
            let note = match (attached, &args.draft) {
                (Ok(drafters), draft) if fits || *draft != Draft::Auto => {
                    notes.extend(about_devices);
                    break (drafters, placed);
                }
                (Ok(_), _) => format!("warning: {drafter} is left out, since there is no memory for it"),
                (Err(cause), Draft::Auto) => format!("warning: {drafter} is left out: {cause:#}"),
                (Err(cause), Draft::Mtp) => return Err(cause.context(format!("{drafter} cannot be used"))),
                (Err(cause), _) => return Err(cause.context(format!("{drafter} cannot draft for {name}"))),
            };
            notes.push(note);
            model = dewar_models::load(&checkpoint, quant)?;
        };
        let Placed { chosen: placement, fallback } =
            placed.map_err(|shortfall| too_little_memory(args, name, shortfall))?;
        if tower.is_some() && placement.tower_bytes == 0 {
            notes.push("warning: the vision tower is left out, since there is no memory for it; a lower --context or --max-image-pixels makes room".into());
        }
        let used = [files].into_iter().chain(named.filter(|_| drafters.named_file().is_some()));
        Ok(Self {
            stored_bytes: checkpoint.stored_bytes(),
            missing_bytes: used.filter(|files| files.is_remote()).map(Files::missing_bytes).reduce(u64::saturating_add),
            drafters,
            disk_quota: args.disk.cache_disk,
            name: name.clone(),
            path: files.path.clone(),
            model,
            threads,
            placement,
            fallback,
            ffn_split: args.ffn_split,
            quant,
            overrides: args.template.overrides(),
            agent_defaults,
            checkpoint,
            notes,
        })
    }

    pub fn check_chat(&self) -> Result<()> {
        Ok(Chat::load_with(&self.checkpoint, &self.overrides).map(drop)?)
    }

    /// Without any drafter's part.
    pub fn own_program(&self) -> Result<Program> {
        Ok(dewar_models::load(&self.checkpoint, self.quant)?.program)
    }

    pub fn has_float_weights(&self) -> bool {
        self.quant.is_none() && !self.checkpoint.is_quantized()
    }

    /// The bytes of weights, keys and values that must be read to decode a token after `context` others.
    pub fn decode_bytes(&self, context: usize) -> usize {
        self.model.program.decode_bytes(context, self.placement.target.kv_element_bytes())
    }

    pub fn context(&self) -> usize {
        self.placement.plan.context
    }

    /// Leaves room for one sequence of `context` tokens, with no disk cache and no other device.
    pub fn strip_down(&mut self, context: usize) {
        let Placement { plan, footprint, .. } = &mut self.placement;
        (plan.context, plan.cache) = (context, MemoryPlan::cache_for(*footprint, context));
        (self.disk_quota, self.fallback) = (None, None);
    }

    pub fn start(self, idle_release: Option<Duration>) -> Result<Started> {
        let Self { name, path, model, threads, quant, checkpoint, disk_quota, drafters, ffn_split, overrides, .. } =
            self;
        assert!(self.missing_bytes.is_none(), "a preview has zeros for weights");
        rayon::ThreadPoolBuilder::new().num_threads(threads).build_global().context("cannot start --threads")?;
        let tower = model.tower.as_ref().map(|tower| vision::Planned::new(tower, &path, quant));
        let Model { program, vocab_size, .. } = { model };
        checkpoint.check_sources()?;
        let (watch, released) = Default::default();
        let starter = Starter {
            name,
            path,
            quant,
            drafters,
            tower,
            vocab_size,
            threads,
            disk_quota,
            idle_release,
            ffn_split,
            watch,
            released,
        };
        let mut started = native::serve(
            Arc::new(starter),
            (program, checkpoint, overrides),
            Placed { chosen: self.placement, fallback: self.fallback },
        )?;
        started.service.agent_defaults = self.agent_defaults;
        Ok(started)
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

#[derive(Debug, thiserror::Error)]
#[error("{name} needs {how_much}")]
pub struct TooLarge {
    pub name: String,
    how_much: String,
}

fn too_little_memory(args: &ModelArgs, name: &str, Shortfall { needed, limit, context, fits }: Shortfall) -> TooLarge {
    let (needed, limit) = (needed.div_ceil(1 << 20), limit >> 20);
    let source = if args.memory.limit().is_some() {
        "--max-memory allows"
    } else if args.device == Device::Gpu {
        "the GPU can hold"
    } else {
        "this machine has"
    };
    let smaller = Room::new(args).best().filter(|entry| entry.name != name);
    let remedies = match (smaller.map(|entry| format!("a model that fits, such as {}", entry.alias)), fits) {
        (Some(model), 0) => format!("{model}, or --quant"),
        (None, 0) => "a smaller model or --quant".into(),
        (Some(model), _) => format!("--context {fits}, or {model}"),
        (None, _) => format!("--context {fits}"),
    };
    let how_much = format!(
        "{needed} MiB for a context of {context} tokens, and {source} {limit} MiB; \
         try {remedies}, or --max-memory {needed}MiB"
    );
    TooLarge { name: name.into(), how_much }
}
