//! From the model options to a running engine.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use dewar_chat::Chat;
use dewar_cpu::{Cells, Cpu, Kernels};
use dewar_engine::disk::DiskOptions;
use dewar_engine::{Capacity, IdleRelease, MemoryPlan, Native, Options, STEP_OUTPUTS, STEP_ROWS, Shortfall};
use dewar_formats::{Checkpoint, Quant};
use dewar_models::Model;
use dewar_program::reference::{self, Reference};
use dewar_program::{Executor, Footprint, Program};
use dewar_server::{About, Service, Summary};

use crate::choice::{self, Room};
use crate::cli::{Device, Draft, KvCache, ModelArgs, Quantize};
use crate::drafters::{self, Drafters};
use crate::files::Files;
use crate::{cache, download, machine};

/// A model whose headers have been checked and whose memory has been planned. Its weights have not been read.
pub struct Opened {
    pub name: String,
    pub path: PathBuf,
    pub model: Model,
    pub stored_bytes: usize,
    pub threads: usize,
    pub capacity: Capacity,
    pub footprint: Footprint,
    pub cache_bytes: usize,
    pub memory_limit: usize,
    disk_quota: Option<u64>,
    /// `None` for the reference executor.
    pub kernels: Option<Kernels>,
    quant: Option<Quant>,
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
        let quant = match args.quant {
            Quantize::None => None,
            Quantize::Bits8 => Some(Quant::Bits8),
            Quantize::Bits4 => Some(Quant::Bits4),
        };
        let mut model = dewar_models::load(&checkpoint, quant)?;
        let mut notes: Vec<_> = [files].into_iter().chain(named).filter_map(Files::caveat).collect();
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
        let cells = match args.kv_cache {
            KvCache::Auto if quant.is_some() || checkpoint.is_quantized() => Cells::Bytes,
            KvCache::Bits8 => Cells::Bytes,
            KvCache::Auto | KvCache::F16 => Cells::F16,
        };
        let kernels = (args.device != Device::Reference).then(|| Kernels::best().with_cells(cells));
        let mut candidates = drafters::candidates(&args.draft, files, &checkpoint, named)?.into_iter();
        let (drafters, footprint, plan) = loop {
            let candidate = candidates.next();
            let attached =
                Drafters::attach(&args.draft, candidate.as_ref(), (&mut model, &checkpoint), quant, &mut notes);
            let (footprint, plan) = plan_memory(args, &model, kernels, threads);
            let Some(candidate) = candidate else { break (attached?, footprint, plan) };
            // A drafter may take gigabytes, which a context that has been cut needs more.
            let fits =
                plan.is_ok_and(|plan| !candidate.is_named || choice::is_roomy(args, plan.context, model.context));
            let drafter = candidate.name;
            notes.push(match (attached, &args.draft) {
                (Ok(drafters), draft) if fits || *draft != Draft::Auto => break (drafters, footprint, plan),
                (Ok(_), _) => format!("warning: {drafter} is left out, since there is no memory for it"),
                (Err(cause), Draft::Auto) => format!("warning: {drafter} is left out: {cause:#}"),
                (Err(cause), Draft::Mtp) => return Err(cause.context(format!("{drafter} cannot be used"))),
                (Err(cause), _) => return Err(cause.context(format!("{drafter} cannot draft for {name}"))),
            });
            model = dewar_models::load(&checkpoint, quant)?;
        };
        let plan = plan.map_err(|shortfall| too_little_memory(args, name, shortfall))?;
        let used = [files].into_iter().chain(named.filter(|_| drafters.named_file().is_some()));
        Ok(Self {
            capacity: Capacity { vocab_size: model.vocab_size, context: plan.context, recurrent: footprint.slot > 0 },
            stored_bytes: checkpoint.stored_bytes(),
            cache_bytes: plan.cache,
            memory_limit: plan.limit,
            missing_bytes: used.filter(|files| files.is_remote()).map(Files::missing_bytes).reduce(u64::saturating_add),
            drafters,
            disk_quota: args.disk.cache_disk,
            name: name.clone(),
            path: files.path.clone(),
            model,
            threads,
            footprint,
            kernels,
            quant,
            checkpoint,
            notes,
        })
    }

    pub fn check_chat(&self) -> Result<()> {
        Ok(Chat::load(&self.checkpoint).map(drop)?)
    }

    pub fn has_float_weights(&self) -> bool {
        self.quant.is_none() && !self.checkpoint.is_quantized()
    }

    /// The bytes of weights, keys and values that must be read to decode a token after `context` others.
    pub fn decode_bytes(&self, context: usize) -> usize {
        let cell_size = self.kernels.map_or(4, |kernels| if kernels.cells == Cells::F16 { 2 } else { 1 });
        self.model.program.decode_bytes(context, cell_size)
    }

    pub fn device_name(&self) -> String {
        self.kernels.map_or("reference".into(), |kernels| format!("cpu ({})", kernels.tier().name()))
    }

    pub fn announcement(&self, address: SocketAddr) -> String {
        let (Self { name, threads, .. }, device, context) = (self, self.device_name(), self.capacity.context);
        format!(
            "Serving {name} at http://{address} on {device} with {threads} threads, and a context of {context} tokens"
        )
    }

    pub fn about(&self, summary: Summary) -> About {
        About {
            summary,
            revision: download::revision(&self.path),
            drafters: self.drafters.names(),
            device: if self.kernels.is_some() { "cpu" } else { "reference" },
            kernels: self.kernels.map(|kernels| kernels.tier().name()),
            threads: self.threads,
            weight_bytes: self.footprint.weights,
            memory_limit: self.memory_limit,
            resident_bytes: || machine::resident_memory(std::process::id()).map(|bytes| bytes as usize),
        }
    }

    /// Leaves room for one sequence of `context` tokens, with no disk cache.
    pub fn strip_down(&mut self, context: usize) {
        (self.capacity.context, self.disk_quota) = (context, None);
        self.cache_bytes = MemoryPlan::cache_for(self.footprint, context);
    }

    pub fn start(self, idle_release: Option<Duration>) -> Result<Service> {
        let Self { name, path, model, threads, kernels, quant, checkpoint, disk_quota, drafters, .. } = self;
        assert!(self.missing_bytes.is_none(), "a preview has zeros for weights");
        rayon::ThreadPoolBuilder::new().num_threads(threads).build_global().context("cannot start --threads")?;
        let least_prefill_rows = model.program.rows_for_all_experts();
        let weights = || -> Result<(Box<dyn Executor>, _)> {
            let fingerprint = (disk_quota.is_some() || idle_release.is_some()).then(|| model.program.fingerprint());
            Ok(match kernels {
                Some(kernels) => (Box::new(Cpu::new(&model.program, kernels, threads)?), fingerprint),
                None => (Box::new(Reference::new(model.program)), fingerprint),
            })
        };
        let (chat, weights) = rayon::join(move || Chat::load(&checkpoint), weights);
        let (chat, (executor, fingerprint)) = (chat?, weights.with_context(|| path.display().to_string())?);

        let mut options = Options::new(self.capacity, self.footprint, self.cache_bytes);
        (options.drafting, options.least_prefill_rows) = (drafters.drafting(), least_prefill_rows);
        if let Some((quota, fingerprint)) = disk_quota.zip(fingerprint) {
            options.disk = Some(DiskOptions {
                folder: cache::folder()?,
                quota,
                model: name.clone(),
                fingerprint,
                arithmetic: kernels.map_or(reference::ARITHMETIC.into(), Cpu::arithmetic),
                warn: |message| eprintln!("warning: {message}"),
            });
        }
        if let Some((after, fingerprint)) = idle_release.zip(fingerprint) {
            let reload = move || reload(&path, &drafters, quant, fingerprint).map_err(|cause| format!("{cause:#}"));
            options.idle_release = Some(IdleRelease { after, reload: Box::new(reload) });
        }
        let engine = Native::start(executor, options).context("cannot start the engine's threads")?;
        Ok(Service::new(name, chat, Box::new(engine)))
    }
}

/// The caches hold what the first weights computed, so no others will do.
fn reload(path: &Path, drafters: &Drafters, quant: Option<Quant>, fingerprint: [u8; 32]) -> Result<Program> {
    let checkpoint = Checkpoint::open(path)?;
    let mut model = dewar_models::load(&checkpoint, quant)?;
    drafters.attach_again(&mut model, &checkpoint, quant)?;
    let what = drafters.file().map_or(String::new(), |file| format!(" or {}", file.display()));
    ensure!(
        model.program.fingerprint() == fingerprint,
        "{}{what} has changed; restart the server to use it",
        path.display()
    );
    Ok(model.program)
}

fn plan_memory(
    args: &ModelArgs,
    model: &Model,
    kernels: Option<Kernels>,
    threads: usize,
) -> (Footprint, Result<MemoryPlan, Shortfall>) {
    let footprint = match kernels {
        Some(kernels) => Cpu::footprint(&model.program, kernels, threads, STEP_ROWS, STEP_OUTPUTS),
        None => Reference::footprint(&model.program, STEP_ROWS, STEP_OUTPUTS),
    };
    let shape = (model.vocab_size, model.context);
    (footprint, MemoryPlan::new(footprint, shape, args.context, args.memory.limit(), machine::memory()))
}

fn too_little_memory(
    args: &ModelArgs,
    name: &str,
    Shortfall { needed, limit, context, fits }: Shortfall,
) -> anyhow::Error {
    let (needed, limit) = (needed.div_ceil(1 << 20), limit >> 20);
    let source = if args.memory.limit().is_some() { "--max-memory allows" } else { "this machine has" };
    let smaller = Room::new(args).best().filter(|entry| entry.name != name);
    let remedies = match (smaller.map(|entry| format!("a model that fits, such as {}", entry.alias)), fits) {
        (Some(model), 0) => format!("{model}, or --quant"),
        (None, 0) => "a smaller model or --quant".into(),
        (Some(model), _) => format!("--context {fits}, or {model}"),
        (None, _) => format!("--context {fits}"),
    };
    anyhow!(
        "{name} needs {needed} MiB for a context of {context} tokens, and {source} {limit} MiB; \
         try {remedies}, or --max-memory {needed}MiB"
    )
}
