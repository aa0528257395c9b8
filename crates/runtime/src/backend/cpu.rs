//! The CPU, with one tier's kernels.

use std::sync::Arc;

use anyhow::Result;
use dewar_cpu::{Cpu, Kernels, KvDtype, Sizes, Storage, Threads};
use dewar_gpu::SplitWatch;
use dewar_program::{Executor, Part, Program};
use rayon::ThreadPool;

use super::pooled::Pooled;
use super::{Backend, BackendInfo, MemoryNeeds, StartOptions, StepLimits, Streamable};

pub struct CpuBackend {
    kernels: Kernels,
    pool: Arc<ThreadPool>,
    threads: Arc<Threads>,
}

impl CpuBackend {
    pub fn new(kernels: Kernels, kv_dtype: KvDtype, pool: Arc<ThreadPool>, threads: Arc<Threads>) -> Self {
        Self { kernels: kernels.with_kv_dtype(kv_dtype), pool, threads }
    }

    fn load(&self, program: &Program, storage: Option<Storage>) -> Result<Cpu> {
        Ok(self.pool.install(|| Cpu::sharing(program, self.kernels, self.threads.clone(), storage))?)
    }
}

impl Backend for CpuBackend {
    fn info(&self) -> BackendInfo {
        BackendInfo {
            kind: "cpu",
            kernels: Some(self.kernels.tier().name().into()),
            kv_element_bytes: if self.kernels.kv_dtype == KvDtype::Int8 { 1 } else { 2 },
            ..BackendInfo::default()
        }
    }

    fn numerics_version(&self) -> String {
        Cpu::numerics_version(self.kernels)
    }

    fn needs(&self, program: &Program, limits: StepLimits) -> MemoryNeeds {
        let threads = self.pool.current_num_threads();
        let Sizes { footprint, activations, experts, least_experts } =
            Sizes::of(program, self.kernels, threads, limits.rows, limits.outputs);
        let streamable = (experts > least_experts).then_some(Streamable { experts, least_experts, activations });
        MemoryNeeds { streamable, ..MemoryNeeds::exactly(footprint) }
    }

    fn executor(&self, program: &Program, _: StepLimits, _: usize) -> Result<Box<dyn Executor>> {
        Ok(Pooled::for_loading(self.load(program, None)?, &self.pool))
    }

    fn start(&self, program: &Program, options: StartOptions) -> Result<(Box<dyn Executor>, Option<SplitWatch>)> {
        Ok((Pooled::for_loading(self.load(program, options.storage)?, &self.pool), None))
    }

    fn start_part(&self, program: &Program, options: StartOptions) -> Result<Box<dyn Part>> {
        Ok(Box::new(self.load(program, options.storage)?))
    }

    /// A tower's keys and values are never quantized.
    fn for_encoder(&self, _: &Program, _: StepLimits) -> Arc<dyn Backend> {
        Arc::new(Self::new(self.kernels, KvDtype::F16, self.pool.clone(), self.threads.clone()))
    }
}
