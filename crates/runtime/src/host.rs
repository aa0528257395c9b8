//! What the models of a process share: the machine's threads, its GPU, and Dewar's folder.

use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result};
use dewar_cpu::KvDtype;
use rayon::ThreadPool;

use crate::backend::{Backend, CpuBackend, GpuBackend, GpuFault, ReferenceBackend};
use crate::config::{Device, HostConfig};
use crate::error::{PlanError, Warning};
use crate::home::Home;
use crate::machine;

pub struct Host {
    pub home: Home,
    pub(crate) config: HostConfig,
    /// Loading, hashing and the reference executor run here, and never on rayon's global pool.
    pub(crate) pool: Arc<ThreadPool>,
    /// The GPU is opened and checked for the first plan that could use it.
    pub(crate) gpu: OnceLock<Result<Option<GpuBackend>, GpuFault>>,
}

/// The backends that a model may run on.
pub(crate) struct Backends {
    pub preferred: Arc<dyn Backend>,
    /// Under `Device::Auto`, the CPU takes a model that the GPU cannot.
    pub fallback: Option<Arc<dyn Backend>>,
}

impl Host {
    pub fn new(config: HostConfig, home: Home) -> Result<Self> {
        let threads = config.threads.unwrap_or_else(machine::default_threads);
        let pool =
            rayon::ThreadPoolBuilder::new().num_threads(threads).thread_name(|index| format!("dewar-load-{index}"));
        let pool = Arc::new(pool.build().with_context(|| format!("cannot start {threads} threads"))?);
        Ok(Self { home, config, pool, gpu: OnceLock::new() })
    }

    pub fn threads(&self) -> usize {
        self.pool.current_num_threads()
    }

    /// Runs `work` so that what it does in parallel, such as hashing weights, keeps to this host's threads.
    pub fn install<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        self.pool.install(work)
    }

    /// Names a GPU that failed its check, and that plans have therefore passed over.
    pub(crate) fn gpu_warning(&self) -> Option<Warning> {
        let GpuFault { gpu, cause } = self.gpu.get()?.clone().err()?;
        (self.config.device == Device::Auto).then_some(Warning::BadGpu { gpu, cause })
    }

    pub(crate) fn backends(&self, kv_dtype: KvDtype) -> Result<Backends, PlanError> {
        let cpu: Arc<dyn Backend> = Arc::new(CpuBackend::new(kv_dtype, self.pool.clone()));
        let alone = |preferred| Ok(Backends { preferred, fallback: None });
        let is_asked_for = match self.config.device {
            Device::Cpu => return alone(cpu),
            Device::Reference => return alone(Arc::new(ReferenceBackend(self.pool.clone()))),
            device => device == Device::Gpu,
        };
        let open = || GpuBackend::open(self.config.gpu_method, is_asked_for, &self.pool);
        match (self.gpu.get_or_init(open).clone(), is_asked_for) {
            (Ok(Some(gpu)), _) => Ok(Backends { preferred: Arc::new(gpu), fallback: (!is_asked_for).then_some(cpu) }),
            (Ok(None), true) => Err(PlanError::NoGpu),
            (Ok(None) | Err(_), false) => alone(cpu),
            (Err(GpuFault { gpu, cause }), true) => Err(PlanError::BadGpu { gpu, cause }),
        }
    }
}
