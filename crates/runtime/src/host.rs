//! What the models of a process share: the machine's threads, its GPU, and Dewar's folder.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result};
use dewar_cpu::{Kernels, KvDtype, Limits, Quota, Threads};
use dewar_gpu::{Adapter, Memory, Method};
use rayon::ThreadPool;
use serde::{Deserialize, Serialize};

use crate::backend::{Backend, CpuBackend, GpuBackend, ReferenceBackend};
use crate::calibration::CalibrationFile;
use crate::config::{Device, GpuMethod, HostConfig};
use crate::error::{PlanError, UnusedGpu, WhyUnused};
use crate::gpus::{self, Choice, Offered, Speedup};
use crate::home::Home;
use crate::loading::Loading;
use crate::machine;

pub struct Host {
    pub home: Home,
    pub loading: Arc<Loading>,
    pub(crate) config: HostConfig,
    /// Loading, hashing and the reference executor run here, and never on rayon's global pool.
    pub(crate) pool: Arc<ThreadPool>,
    /// The steps of every model on the CPU run here.
    pub(crate) step_threads: Arc<Threads>,
    pub(crate) kernels: Kernels,
    /// The machine's memory.
    pub(crate) memory: usize,
    /// The GPU is opened and checked when something first depends on it.
    pub(crate) gpu: OnceLock<Choice>,
    /// The choice among wgpu's, for a model that CUDA does not run.
    pub(crate) without_cuda: OnceLock<Choice>,
    /// The further cards that can share a model with `gpu`.
    pub(crate) other_cards: OnceLock<Vec<Arc<dyn Backend>>>,
    /// Bytes a second, from memory and from the disk.
    pub(crate) bandwidths: [OnceLock<Option<f64>>; 2],
}

/// The backends that a model may run on.
pub(crate) struct Backends<'a> {
    pub host: &'a Host,
    pub cpu: Arc<dyn Backend>,
    pub preferred: Arc<dyn Backend>,
    /// Under `Device::Auto`, the CPU takes a model that the GPU cannot.
    pub fallback: Option<Arc<dyn Backend>>,
}

#[derive(Deserialize, Serialize)]
struct Bandwidth {
    bytes_per_second: f64,
}

impl Host {
    pub fn new(config: HostConfig, home: Home) -> Result<Self> {
        let kernels = config.cpu_tier.map_or(Ok(Kernels::best()), |tier| {
            let others: Vec<_> = Kernels::available().map(|kernels| kernels.tier().name()).collect();
            Kernels::new(tier).with_context(|| {
                format!("--cpu-tier asks for {}, but this CPU has only these: {}", tier.name(), others.join(", "))
            })
        })?;
        let threads = config.threads.unwrap_or_else(machine::default_threads);
        let pool =
            rayon::ThreadPoolBuilder::new().num_threads(threads).thread_name(|index| format!("dewar-load-{index}"));
        let pool = Arc::new(pool.build().with_context(|| format!("cannot start {threads} threads"))?);
        Ok(Self {
            home,
            loading: Arc::default(),
            config,
            pool,
            step_threads: Arc::new(Threads::new(threads)),
            kernels,
            memory: machine::memory(),
            gpu: OnceLock::new(),
            without_cuda: OnceLock::new(),
            other_cards: OnceLock::new(),
            bandwidths: Default::default(),
        })
    }

    pub fn threads(&self) -> usize {
        self.pool.current_num_threads()
    }

    pub fn kernels(&self) -> Kernels {
        self.kernels
    }

    /// Runs `work` so that what it does in parallel, such as hashing weights, keeps to this host's threads.
    pub fn install<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        self.pool.install(work)
    }

    /// Opens a GPU with its remembered tuning, and checks it.
    pub fn open_gpu(&self, adapter: &Adapter) -> Result<GpuBackend> {
        let calibrations = self.home.calibrations().ok();
        Ok(GpuBackend::open(
            adapter,
            self.config.gpu_method,
            self.kernels,
            (&self.pool, &self.step_threads),
            calibrations.as_deref(),
        )?)
    }

    fn cpu(&self, kv_dtype: KvDtype) -> CpuBackend {
        CpuBackend::new(self.kernels, kv_dtype, self.pool.clone(), self.step_threads.clone())
    }

    fn race_file(&self, gpu: &dyn Backend) -> Option<CalibrationFile> {
        let setting = (env!("CARGO_PKG_VERSION"), gpu.numerics_version(), machine::cpu_name(), self.threads());
        let folder = self.home.calibrations().ok()?;
        Some(CalibrationFile::for_tier(&folder, "race-", setting, self.kernels))
    }

    /// Races a GPU against the CPU on a model of `width`, and remembers the result.
    pub fn race(&self, gpu: &dyn Backend, width: usize) -> Result<Speedup> {
        let speedup = gpus::race(gpu, &self.cpu(KvDtype::Int8), width)?;
        self.race_file(gpu).inspect(|file| file.remember(Some(speedup)));
        Ok(speedup)
    }

    /// A result is kept, since a device that changed from start to start would change answers too.
    pub(crate) fn speedup(&self, gpu: &dyn Backend, width: usize) -> Result<Speedup, String> {
        let measure = || {
            tracing::info!("Timing {} against the CPU. This is done once.", gpu.info().device);
            self.race(gpu, width).map_err(|cause| format!("{cause:#}"))
        };
        self.race_file(gpu).and_then(|file| file.recall()).map_or_else(measure, Ok)
    }

    /// A result is kept, so that the default model stays the same from start to start.
    fn bandwidth(&self, prefix: &str, measure: impl FnOnce() -> Option<f64>) -> Option<f64> {
        let setting = (machine::cpu_name(), self.threads(), self.home.folder().ok());
        let file = self.home.calibrations().ok().map(|folder| CalibrationFile::new(&folder, prefix, setting));
        let known = file.as_ref().and_then(CalibrationFile::recall).map(|known: Bandwidth| known.bytes_per_second);
        let remember =
            |&bytes_per_second: &f64| file.iter().for_each(|it| it.remember(Some(Bandwidth { bytes_per_second })));
        known.filter(|&rate| rate > 0.0).or_else(|| measure().inspect(remember))
    }

    pub fn memory_bandwidth(&self) -> Option<f64> {
        let measure = || {
            let mut limits = Limits::new(self.kernels, self.threads(), (self.memory / 4).min(256 << 20)).ok()?;
            limits.read_bandwidths().into_iter().reduce(f64::max)
        };
        *self.bandwidths[0].get_or_init(|| self.bandwidth("memory-", measure))
    }

    /// Of the disk that has the packed weights. `None` if nothing can be written there.
    pub fn disk_bandwidth(&self) -> Option<f64> {
        let measure = || self.home.packed(Quota::Auto).ok()?.read_bandwidth().ok();
        *self.bandwidths[1].get_or_init(|| self.bandwidth("disk-", measure))
    }

    /// The GPUs that have the method that was asked for, best first.
    pub fn adapters(&self) -> Vec<Adapter> {
        match self.config.gpu_method {
            GpuMethod::Auto => Adapter::all(),
            GpuMethod::Cuda => Adapter::on_cuda(),
            GpuMethod::Integer | GpuMethod::Cooperative => Adapter::on_wgpu(),
        }
    }

    fn choose_gpu(&self, adapters: Vec<Adapter>, cards: Vec<gpus::Card>) -> Choice {
        let offer = |adapter: Adapter| Offered {
            name: adapter.name(),
            vendor: adapter.vendor(),
            is_software: adapter.is_software(),
            is_cuda: adapter.methods() == [Method::Cuda],
            open: Box::new(move || Ok(Arc::new(self.open_gpu(&adapter).map_err(|cause| cause.to_string())?))),
        };
        let offered: Vec<_> = adapters.into_iter().map(offer).collect();
        match self.config.device {
            Device::Gpu => Choice::first(&offered, cards),
            _ => Choice::auto(&offered, cards, |gpu| self.speedup(gpu, gpus::RACE_WIDTH)),
        }
    }

    /// The GPU that models run on, if they fit it.
    pub fn gpu(&self) -> Option<&Arc<dyn Backend>> {
        let choose = || match self.config.device {
            Device::Cpu | Device::Reference => Choice::default(),
            Device::Auto | Device::Gpu => self.choose_gpu(self.adapters(), gpus::cards(Path::new("/"))),
        };
        self.gpu.get_or_init(choose).gpu.as_ref()
    }

    /// The GPU that takes CUDA's place, unless CUDA was asked for.
    pub(crate) fn gpu_without_cuda(&self) -> Option<&Arc<dyn Backend>> {
        let adapters = || if self.config.gpu_method == GpuMethod::Auto { Adapter::on_wgpu() } else { Vec::new() };
        self.without_cuda.get_or_init(|| self.choose_gpu(adapters(), Vec::new())).gpu.as_ref()
    }

    /// The cards that can take layers from `first`. They are of its kind, since another API would offer it again.
    pub(crate) fn cards_beside(&self, first: &Arc<dyn Backend>) -> &[Arc<dyn Backend>] {
        let is_chosen = |choice: &&Choice| choice.gpu.as_ref().is_some_and(|gpu| Arc::ptr_eq(gpu, first));
        let Some(&Choice { index, .. }) = self.gpu.get().filter(is_chosen) else { return &[] };
        self.other_cards.get_or_init(|| {
            let adapters = self.adapters();
            let is_card = |adapter: &&Adapter| matches!(adapter.memory(), Memory::Own { .. });
            let is_alike = |adapter: &&Adapter| adapter.api() == adapters[index].api();
            let open = |adapter: &Adapter| {
                let failed = |cause: &_| tracing::warn!("{} is not used, since {cause}", adapter.name());
                self.open_gpu(adapter).inspect_err(failed).ok().map(|gpu| Arc::new(gpu) as _)
            };
            adapters.iter().skip(index + 1).filter(is_alike).filter(is_card).filter_map(open).collect()
        })
    }

    /// The GPUs that were passed over, if any has been looked for. One that was asked for and failed is an error instead.
    pub fn unused_gpus(&self) -> impl Iterator<Item = &UnusedGpu> {
        let has_none = self.config.device == Device::Gpu && self.gpu.get().is_some_and(|choice| choice.gpu.is_none());
        let is_error = move |unused: &UnusedGpu| has_none && matches!(unused.why, WhyUnused::Failed(_));
        self.gpu.get().into_iter().flat_map(|choice| &choice.unused).filter(move |unused| !is_error(unused))
    }

    pub(crate) fn backends(&self, kv_dtype: KvDtype) -> Result<Backends<'_>, PlanError> {
        let cpu: Arc<dyn Backend> = Arc::new(self.cpu(kv_dtype));
        let (preferred, fallback) = match (self.config.device, self.gpu().cloned()) {
            (Device::Reference, _) => (Arc::new(ReferenceBackend(self.pool.clone())) as _, None),
            (Device::Gpu, Some(gpu)) => (gpu, None),
            (Device::Gpu, None) => {
                return Err(match self.gpu.get().and_then(|choice| choice.unused.last()).cloned() {
                    Some(UnusedGpu { gpu, why: WhyUnused::Failed(cause) }) => PlanError::BadGpu { gpu, cause },
                    _ => PlanError::NoGpu,
                });
            }
            (_, Some(gpu)) => (gpu, Some(cpu.clone())),
            (_, None) => (cpu.clone(), None),
        };
        Ok(Backends { host: self, cpu, preferred, fallback })
    }
}
