//! The CPU, with one tier's kernels.

use std::sync::Arc;

use anyhow::Result;
use dewar_cpu::{Cpu, Kernels, KvDtype, Threads};
use dewar_program::{Executor, Program};
use rayon::ThreadPool;

use super::pooled::Pooled;
use super::{Backend, BackendInfo, MemoryNeeds, StepLimits};

pub struct CpuBackend {
    kernels: Kernels,
    pool: Arc<ThreadPool>,
    threads: Arc<Threads>,
}

impl CpuBackend {
    pub fn new(kernels: Kernels, kv_dtype: KvDtype, pool: Arc<ThreadPool>, threads: Arc<Threads>) -> Self {
        Self { kernels: kernels.with_kv_dtype(kv_dtype), pool, threads }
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
        MemoryNeeds::exactly(Cpu::footprint(program, self.kernels, threads, limits.rows, limits.outputs))
    }

    fn executor(&self, program: &Program, _: StepLimits, _: usize) -> Result<Box<dyn Executor>> {
        let cpu = self.pool.install(|| Cpu::sharing(program, self.kernels, self.threads.clone()))?;
        Ok(Pooled::for_loading(cpu, &self.pool))
    }

    /// A tower's keys and values are never quantized.
    fn for_encoder(&self, _: &Program, _: StepLimits) -> Arc<dyn Backend> {
        Arc::new(Self::new(self.kernels, KvDtype::F16, self.pool.clone(), self.threads.clone()))
    }
}
