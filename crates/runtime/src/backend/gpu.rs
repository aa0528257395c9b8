//! A GPU, through wgpu.

use std::sync::Arc;

use anyhow::Result;
use dewar_cpu::KvDtype;
use dewar_gpu::{Adapter, Device, Gpu, Method, Needs, SplitWatch};
use dewar_program::{Executor, Footprint, Op, Program};
use rayon::ThreadPool;

use super::pooled::Pooled;
use super::*;
use crate::config::GpuMethod;

/// The pools of pages and slots take this part more than what is in them, so that they seldom need moving.
const POOL_SLACK: usize = 8;

/// A GPU that has passed its check against the reference executor.
#[derive(Clone)]
pub struct GpuBackend {
    pub(crate) device: Arc<Device>,
    /// `None` for a GPU that shares the machine's memory.
    pub(crate) own_memory: Option<usize>,
    pool: Arc<ThreadPool>,
}

#[derive(Clone, Debug)]
pub struct GpuFault {
    pub gpu: String,
    pub cause: String,
}

impl GpuBackend {
    /// Takes the first adapter, and a software renderer only if that is allowed.
    pub fn open(method: GpuMethod, allows_software: bool, pool: &Arc<ThreadPool>) -> Result<Option<Self>, GpuFault> {
        let Some(adapter) = Adapter::all().into_iter().find(|adapter| allows_software || !adapter.is_software()) else {
            return Ok(None);
        };
        let open = |method| {
            let device = Arc::new(Device::open(&adapter, method)?);
            dewar_gpu::check_against_reference(&device).map(|()| device)
        };
        let device = pool.install(|| match method {
            GpuMethod::Integer => open(Method::Integer),
            GpuMethod::Cooperative => open(Method::Cooperative),
            GpuMethod::Auto => open(Method::Integer).or_else(|cause| open(Method::Cooperative).map_err(|_| cause)),
        });
        let device = device.map_err(|cause| GpuFault { gpu: adapter.name(), cause: cause.to_string() })?;
        Ok(Some(Self { device, own_memory: adapter.own_memory(), pool: pool.clone() }))
    }

    fn load(&self, program: &Program, limits: StepLimits, cache_bytes: usize) -> Result<Gpu> {
        Ok(self.pool.install(|| Gpu::new(program, self.device.clone(), limits, cache_bytes))?)
    }
}

impl Backend for GpuBackend {
    fn info(&self) -> BackendInfo {
        let Device { name, driver, traits, .. } = &*self.device;
        BackendInfo {
            kind: "gpu",
            device: name.clone(),
            driver: driver.clone(),
            kernels: Some(format!("{name}, {}", traits.method.name())),
            kv_element_bytes: 2,
            maps_weights: false,
            can_fail: true,
            can_split: true,
        }
    }

    fn numerics_version(&self) -> String {
        self.device.numerics_version()
    }

    fn check_support(&self, program: &Program) -> Result<(), &'static str> {
        let is_too_wide = |op: &Op| matches!(op, Op::Experts { experts, .. } if experts.routing.top_k > 128);
        if program.ops().iter().any(is_too_wide) { Err("a GPU routes a token to at most 128 experts") } else { Ok(()) }
    }

    /// A card's memory is all for the taking, less what its driver and a desktop need. Of shared memory, a Mac lets
    /// its GPU hold two thirds.
    fn memory(&self) -> DeviceMemory {
        let own = self.own_memory.map(|bytes| bytes.saturating_sub((bytes / 10).max(512 << 20)));
        DeviceMemory { own, shared: machine::memory() / 3 * 2 }
    }

    fn needs(&self, program: &Program, limits: StepLimits) -> MemoryNeeds {
        let Needs { footprint, largest_parts, most_cache, .. } = Needs::of(program, self.device.traits, limits);
        // While a pool moves, its largest part is there twice.
        let [page, slot] = [(footprint.page, largest_parts[0]), (footprint.slot, largest_parts[1])]
            .map(|(size, part)| size + size.div_ceil(POOL_SLACK) + part);
        MemoryNeeds { footprint, padded: Footprint { page, slot, ..footprint }, most_cache }
    }

    fn executor(&self, program: &Program, limits: StepLimits, cache_bytes: usize) -> Result<Box<dyn Executor>> {
        Ok(Pooled::for_loading(self.load(program, limits, cache_bytes)?, &self.pool))
    }

    fn start(&self, program: &Program, options: StartOptions) -> Result<(Box<dyn Executor>, Option<SplitWatch>)> {
        let StartOptions { limits, memory, vocab_size, split } = options;
        let mut gpu = self.load(program, limits, memory.cache + memory.cache / POOL_SLACK)?;
        self.pool.install(|| {
            gpu.warm_up()?;
            dewar_gpu::check_row_counts(&mut gpu, program, vocab_size, limits.rows.min(memory.context))
        })?;
        let threads = self.pool.current_num_threads();
        let split = split.map(|split| ffn_split::start(&mut gpu, split, &self.device, limits, threads)).transpose()?;
        Ok((Pooled::for_loading(gpu, &self.pool), split))
    }

    /// The tower goes to the CPU if an image's activations do not fit one of the GPU's buffers.
    fn for_vision(&self, tower: &Program, limits: StepLimits) -> Arc<dyn Backend> {
        if Needs::of(tower, self.device.traits, limits).values_fit {
            Arc::new(self.clone())
        } else {
            Arc::new(CpuBackend::new(KvDtype::F16, self.pool.clone()))
        }
    }

    fn health(&self) -> Health {
        match self.device.check() {
            Err(cause) => Health::Lost(cause.to_string()),
            Ok(()) => self.device.fallback_reason().map_or(Health::Good, Health::Degraded),
        }
    }

    fn dispatch_counts(&self, program: &Program, limits: StepLimits) -> Option<DispatchCounts> {
        let Needs { dispatches, least_dispatches, weight_bytes_read, .. } =
            Needs::of(program, self.device.traits, limits);
        Some(DispatchCounts { dispatches, least_dispatches, weight_bytes_read })
    }
}
