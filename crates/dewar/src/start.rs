//! From a placed program to a running engine.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use dewar_cpu::Cpu;
use dewar_engine::disk::DiskOptions;
use dewar_engine::{IdleRelease, ModelLimits, Native, Options};
use dewar_formats::{Checkpoint, Quant};
use dewar_gpu::{Gpu, Share, SplitState, SplitWatch};
use dewar_program::reference::{self, Reference};
use dewar_program::{Executor, Program};

use crate::drafters::Drafters;
use crate::placement::{POOL_SLACK, Placement, Target};
use crate::terminal::say;
use crate::watch::{Watch, Watched};
use crate::{cache, ffn_split, vision};

/// All that it takes to start an engine, on any device and at any time.
pub struct Starter {
    pub name: String,
    pub path: PathBuf,
    pub quant: Option<Quant>,
    pub drafters: Drafters,
    pub tower: Option<vision::Planned>,
    pub vocab_size: usize,
    pub threads: usize,
    pub disk_quota: Option<u64>,
    pub idle_release: Option<Duration>,
    pub ffn_split: Option<Share>,
    pub watch: Arc<Watch>,
    /// That of the weights which are released when idle.
    pub released: OnceLock<[u8; 32]>,
}

pub struct Running {
    pub engine: Native,
    pub placement: Placement,
    pub split: SplitWatch,
}

pub fn executor(program: &Program, placement: &Placement, threads: usize) -> Result<Box<dyn Executor>> {
    Ok(match &placement.target {
        Target::Reference => Box::new(Reference::new(program.clone())),
        &Target::Cpu(kernels) => Box::new(Cpu::new(program, kernels, threads)?),
        Target::Gpu(device, limits) => Box::new(Gpu::new(program, device.clone(), *limits, pool_bytes(placement))?),
    })
}

fn pool_bytes(placement: &Placement) -> usize {
    placement.plan.cache + placement.plan.cache / POOL_SLACK
}

impl Starter {
    pub fn start(self: &Arc<Self>, program: &Program, placement: Placement) -> Result<Running> {
        let needs_identity = self.disk_quota.is_some() || self.idle_release.is_some() || self.ffn_split.is_some();
        let fingerprint = needs_identity.then(|| program.fingerprint());
        let mut split =
            SplitWatch::off(if self.ffn_split.is_some() { placement.no_split } else { "--ffn-split is off" });
        let (executor, mut numerics_version): (Box<dyn Executor>, _) = match &placement.target {
            Target::Reference => (executor(program, &placement, self.threads)?, reference::NUMERICS_VERSION.into()),
            &Target::Cpu(kernels) => (executor(program, &placement, self.threads)?, Cpu::numerics_version(kernels)),
            Target::Gpu(device, limits) => {
                let mut gpu = Gpu::new(program, device.clone(), *limits, pool_bytes(&placement))?;
                gpu.warm_up()?;
                dewar_gpu::check_row_counts(
                    &mut gpu,
                    program,
                    self.vocab_size,
                    limits.rows.min(placement.plan.context),
                )?;
                if let Some((share, model)) = self.ffn_split.zip(fingerprint).filter(|_| limits.split_channels > 0) {
                    split = ffn_split::start(&mut gpu, share, (device, *limits), model, self.threads)?;
                }
                (Box::new(gpu), device.numerics_version())
            }
        };
        let maps_all = matches!(placement.target, Target::Reference);
        let executor = Box::new(Watched::new(executor, program, maps_all, self.watch.clone())?);
        self.watch.start(program, &self.path);
        if self.ffn_split.is_some() {
            say!("{}", ffn_split::announcement(&split.get()));
        }
        if split.get().state == SplitState::Split {
            numerics_version += ", with --ffn-split";
        }

        let Placement { footprint, plan, .. } = placement;
        let limits = ModelLimits { vocab_size: self.vocab_size, context: plan.context, recurrent: footprint.slot > 0 };
        let mut options = Options::new(limits, footprint, plan.cache);
        (options.drafting, options.least_prefill_rows) = (self.drafters.drafting(), program.rows_for_all_experts());
        options.least_prefill_rows = options.least_prefill_rows.max(split.get().minimum_rows);
        if let Some((quota, fingerprint)) = self.disk_quota.zip(fingerprint) {
            let (folder, model) = (cache::folder()?, self.name.clone());
            options.disk = Some(DiskOptions { folder, quota, model, fingerprint, numerics_version });
        }
        if let Some((after, fingerprint)) = self.idle_release.zip(fingerprint) {
            let (this, _) = (self.clone(), self.released.set(fingerprint));
            let reload = move || this.reload_same(fingerprint).map_err(|cause| format!("{cause:#}"));
            options.idle_release = Some(IdleRelease { after, reload: Box::new(reload) });
        }
        let tower = self.tower.clone().filter(|_| placement.tower_bytes > 0);
        options.vision = tower.map(|tower| tower.on(placement.target.clone(), self.threads));
        let engine = Native::start(executor, options).context("cannot start the engine's threads")?;
        Ok(Running { engine, placement, split })
    }

    /// Reads the model's files again.
    pub fn reload(&self) -> Result<Program> {
        let checkpoint = Checkpoint::open(&self.path)?;
        let mut model = dewar_models::load(&checkpoint, self.quant)?;
        ensure!(model.vocab_size == self.vocab_size, "{}", self.has_changed());
        self.drafters.attach_again(&mut model, &checkpoint, self.quant)?;
        checkpoint.check_sources()?;
        Ok(model.program)
    }

    /// Why a request would fail, if that lies with the model's files.
    pub fn trouble(&self) -> Option<String> {
        self.watch.trouble(|| self.released.get().map_or(Ok(()), |&known| self.reload_same(known).map(drop)))
    }

    /// The caches hold what the first weights computed, so no others will do.
    fn reload_same(&self, fingerprint: [u8; 32]) -> Result<Program> {
        let program = self.reload()?;
        ensure!(program.fingerprint() == fingerprint, "{}", self.has_changed());
        Ok(program)
    }

    fn has_changed(&self) -> String {
        let drafter = self.drafters.file().map_or(String::new(), |file| format!(" or {}", file.display()));
        format!("{}{drafter} has changed; restart the server to use it", self.path.display())
    }
}
