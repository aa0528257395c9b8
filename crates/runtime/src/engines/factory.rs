//! Starts native engines for one planned model: the first, and any after an idle release or a failover.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, ensure};
use dewar_cpu::{ExpertCounts, Storage, Streaming};
use dewar_engine::disk::DiskOptions;
use dewar_engine::{EncoderEngine, Engine, IdleRelease, ModelLimits, Native, Options, REPLY_ROWS};
use dewar_formats::Checkpoint;
use dewar_gpu::{SplitReport, SplitState, SplitWatch};
use dewar_program::{Program, TextEncoder};
use rayon::ThreadPool;
use serde::{Deserialize, Serialize};

use super::vision::LazyTower;
use super::watch::{self, Reload, Watch, Watched};
use crate::backend::{SplitRequest, StartOptions};
use crate::calibration::CalibrationFile;
use crate::config::ModelConfig;
use crate::home::Home;
use crate::loading::Loading;
use crate::plan::{Drafters, Placement};

/// What is kept of a plan once its model has been loaded. It holds no file open.
pub struct EngineFactory {
    pub config: ModelConfig,
    pub name: String,
    pub path: PathBuf,
    pub drafters: Drafters,
    pub tower: Option<LazyTower>,
    pub text_encoder: Option<Arc<TextEncoder>>,
    pub vocab_size: usize,
    pub home: Home,
    pub pool: Arc<ThreadPool>,
    pub watch: Arc<Watch>,
    pub loading: Arc<Loading>,
    /// The fingerprint of the weights, if they are released when idle.
    pub released: OnceLock<[u8; 32]>,
    pub expert_counts: Arc<ExpertCounts>,
}

#[derive(Deserialize, Serialize)]
struct Remembered {
    fingerprint: [u8; 32],
}

pub struct Running {
    pub engine: Box<dyn Engine>,
    pub placement: Placement,
    pub split: SplitWatch,
}

impl EngineFactory {
    pub fn start(self: &Arc<Self>, program: &Program, placement: Placement) -> Result<Running> {
        if let Some(encoder) = &self.text_encoder {
            return self.start_encoder(program, encoder, placement);
        }
        let ModelConfig { cache_disk, idle_release, ffn_split, packed_disk, .. } = self.config;
        let Placement { ref backend, limits, footprint, memory, .. } = placement;
        let needs_fingerprint =
            cache_disk.is_some() || idle_release.is_some() || ffn_split.is_some() || packed_disk.is_some();
        let fingerprint = needs_fingerprint.then(|| self.fingerprint(program));
        let split = match ffn_split.zip(fingerprint).filter(|_| limits.split_channels > 0) {
            Some((share, fingerprint)) => {
                Some(SplitRequest { share, fingerprint, calibrations: self.home.calibrations()? })
            }
            None => None,
        };
        let storage = packed_disk.and_then(|quota| self.home.packed(quota).ok()).map(|store| {
            let streaming =
                placement.streamed.map(|it| Streaming { room: it.room, counts: self.expert_counts.clone() });
            Storage { store, model: self.name.clone(), streaming }
        });
        let options = StartOptions { limits, memory, vocab_size: self.vocab_size, split, storage };
        let (executor, split) =
            self.loading.during(format!("loading {}", self.name), program, || backend.start(program, options))?;
        let reload = fingerprint.map(|fingerprint| {
            let this = self.clone();
            Box::new(move || this.reload_same(fingerprint)) as Reload
        });
        let executor = Watched::new(executor, program, backend.info().maps_weights, self.watch.clone())?;
        let executor = Box::new(executor.repairing_by(reload));
        self.watch.start(program, &self.path);
        let split =
            split.unwrap_or_else(|| SplitWatch::off(ffn_split.map_or("--ffn-split is off", |_| placement.no_split)));
        let report = split.get().clone();
        ffn_split.inspect(|_| log_split(&report));

        let prefill_rows = limits.rows - REPLY_ROWS;
        let limits = ModelLimits {
            vocab_size: self.vocab_size,
            context: memory.context,
            needs_checkpoints: footprint.needs_checkpoints(),
        };
        let mut options = Options::new(limits, footprint, memory.cache);
        (options.prefill_rows, options.drafting) = (prefill_rows, self.drafters.drafting());
        // From the disk, a smaller chunk would take nearly as long.
        let least_rows = if placement.streamed.is_some() { prefill_rows } else { program.rows_for_all_experts() };
        options.least_prefill_rows = least_rows.max(report.minimum_rows);
        if let Some((quota, fingerprint)) = cache_disk.zip(fingerprint) {
            let (folder, model) = (self.home.disk_cache()?, self.name.clone());
            let suffix = if report.state == SplitState::Split { ", with --ffn-split" } else { "" };
            // An earlier release kept a sliding window's keys in ordinary pages.
            let layout = if footprint.window_page > 0 { ", window pages" } else { "" };
            let numerics_version = backend.numerics_version() + layout + suffix;
            options.disk = Some(DiskOptions { folder, quota, model, fingerprint, numerics_version });
        }
        if let Some((after, fingerprint)) = idle_release.zip(fingerprint) {
            let (this, _) = (self.clone(), self.released.set(fingerprint));
            let reload = move || this.reload_same(fingerprint).map_err(|cause| format!("{cause:#}"));
            options.idle_release = Some(IdleRelease { after, reload: Box::new(reload) });
        }
        options.vision = self
            .tower
            .clone()
            .filter(|_| placement.vision_bytes > 0)
            .map(|tower| tower.on(backend.clone(), self.pool.clone()));
        let engine = Native::start(executor, options).context("cannot start the engine's threads")?;
        tracing::debug!(
            model = self.name,
            device = backend.info().name(),
            context = memory.context,
            "the engine has started"
        );
        Ok(Running { engine: Box::new(engine), placement, split })
    }

    fn start_encoder(&self, program: &Program, encoder: &Arc<TextEncoder>, placement: Placement) -> Result<Running> {
        let Placement { ref backend, limits, memory, .. } = placement;
        let executor = backend.executor(program, limits, memory.cache)?;
        let executor = Box::new(Watched::new(executor, program, backend.info().maps_weights, self.watch.clone())?);
        self.watch.start(program, &self.path);
        let limits = ModelLimits { vocab_size: self.vocab_size, context: memory.context, needs_checkpoints: false };
        let engine =
            EncoderEngine::start(executor, encoder.clone(), limits).context("cannot start the engine's thread")?;
        Ok(Running { engine: Box::new(engine), split: SplitWatch::off(placement.no_split), placement })
    }

    /// It takes a reading of all weights, so it is remembered beside the packed ones for as long as the files stay.
    fn fingerprint(&self, program: &Program) -> [u8; 32] {
        let hash = || self.loading.during(format!("checking {}", self.name), program, || program.fingerprint());
        self.pool.install(|| {
            let Some(folder) = self.config.packed_disk.and_then(|_| self.home.fingerprints().ok()) else {
                return hash();
            };
            let file = CalibrationFile::new(&folder, "", program.identity());
            file.recall().map(|Remembered { fingerprint }| fingerprint).unwrap_or_else(|| {
                let fingerprint = hash();
                // Where it cannot be written the weights cannot be either, and that is reported.
                let _ = watch::check(&program.sources()).map(|()| file.write(Remembered { fingerprint }));
                fingerprint
            })
        })
    }

    /// Reads the model's files again, as its plan did.
    pub fn reload(&self) -> Result<Program> {
        let (checkpoint, quant) = (Checkpoint::open(&self.path)?, self.config.quant.flatten());
        let mut model = dewar_models::load_for(&checkpoint, quant, self.config.context)?;
        ensure!(model.vocab_size == self.vocab_size, "{}", self.has_changed());
        self.drafters.attach_again(&mut model, &checkpoint, quant)?;
        checkpoint.check_sources()?;
        Ok(model.program)
    }

    /// Why a request would fail, if that lies with the model's files.
    pub fn file_fault(&self) -> Option<String> {
        self.watch.fault(|| self.released.get().map_or(Ok(()), |&known| self.reload_same(known).map(drop)))
    }

    /// The caches hold what the first weights computed, so no others will do.
    fn reload_same(&self, fingerprint: [u8; 32]) -> Result<Program> {
        tracing::debug!(model = self.name, "reading the weights again");
        let program = self.reload()?;
        ensure!(self.fingerprint(&program) == fingerprint, "{}", self.has_changed());
        Ok(program)
    }

    fn has_changed(&self) -> String {
        let drafter = self.drafters.file().map_or(String::new(), |file| format!(" or {}", file.display()));
        format!("{}{drafter} has changed; restart the server to use it", self.path.display())
    }
}

fn log_split(SplitReport { state, reason, .. }: &SplitReport) {
    match state {
        SplitState::Split => tracing::info!(
            "--ffn-split is on: {reason}. Answers will differ a little from unsplit ones, and may differ from run to run."
        ),
        _ => tracing::warn!("--ffn-split is off, since {reason}"),
    }
}
