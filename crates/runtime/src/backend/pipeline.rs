//! Several devices as one: the CPU and one or more cards, each with a part of the model.

use std::sync::Arc;

use anyhow::{Result, bail};
use dewar_gpu::SplitWatch;
use dewar_program::{Executor, Footprint, Offload, Pipeline, Pipelined, Program};
use rayon::ThreadPool;

use super::pooled::Pooled;
use super::*;

/// The check at start goes through the CPU's part too, so it is kept short.
const CHECKED_ROWS: usize = 67;

/// One device, and what the plan gives it.
#[derive(Clone)]
pub struct Member {
    pub backend: Arc<dyn Backend>,
    /// All zeros for a CPU that has no part.
    pub footprint: Footprint,
    /// Its `limit` is all that this device will hold.
    pub memory: MemoryPlan,
}

pub struct PipelineBackend {
    pub offload: Offload,
    /// The CPU, and then the cards.
    pub members: Vec<Member>,
    pub(crate) pool: Arc<ThreadPool>,
}

impl PipelineBackend {
    pub fn head(&self) -> &Member {
        self.members.last().expect("there is a card")
    }

    fn used(&self) -> impl DoubleEndedIterator<Item = &dyn Backend> {
        self.members.iter().filter(|member| member.footprint.weights > 0).map(|member| &*member.backend)
    }
}

impl Backend for PipelineBackend {
    fn info(&self) -> BackendInfo {
        let kernels = Vec::from_iter(self.used().rev().filter_map(|backend| backend.info().kernels));
        BackendInfo { kernels: Some(kernels.join(", with ")), can_split: false, ..self.head().backend.info() }
    }

    /// Streaming changes no bit, so it is no part of this.
    fn numerics_version(&self) -> String {
        let Offload { cpu_layers, cpu_experts, cards, .. } = &self.offload;
        let each = Vec::from_iter(self.used().map(Backend::numerics_version)).join(" + ");
        format!("{each}; layers {cpu_layers} and {cards:?}, experts of {cpu_experts} on the CPU")
    }

    fn memory(&self) -> Option<Memory> {
        self.head().backend.memory()
    }

    fn needs(&self, program: &Program, limits: StepLimits) -> MemoryNeeds {
        let parts = Pipeline::new(program, &self.offload).parts.into_iter().zip(&self.members);
        let used = parts.filter(|(part, _)| !part.ops().is_empty());
        MemoryNeeds::exactly(Footprint::joined(
            used.map(|(part, member)| member.backend.needs(&part, limits).footprint),
        ))
    }

    fn executor(&self, _: &Program, _: StepLimits, _: usize) -> Result<Box<dyn Executor>> {
        bail!("devices share only the model that they were planned for")
    }

    fn start(&self, program: &Program, options: StartOptions) -> Result<(Box<dyn Executor>, Option<SplitWatch>)> {
        let StartOptions { limits, memory, vocab_size, storage, .. } = options;
        let mut pipeline = Pipelined::new(program, self.offload.clone(), |device, part| {
            let Member { ref backend, footprint, memory } = self.members[device];
            let options = StartOptions { limits, memory, vocab_size, split: None, storage: storage.clone() };
            backend.start_part(part, options).map(|executor| (executor, footprint.sizes()))
        })?;
        // It would read most of the experts from the disk several times. Each card has passed a check of its own.
        if !self.offload.is_streamed {
            let rows = CHECKED_ROWS.min(memory.context);
            self.pool.install(|| dewar_gpu::check_row_counts(&mut pipeline, program, vocab_size, rows))?;
        }
        Ok((Pooled::for_loading(pipeline, &self.pool), None))
    }

    fn for_encoder(&self, tower: &Program, limits: StepLimits) -> Arc<dyn Backend> {
        self.head().backend.for_encoder(tower, limits)
    }

    fn health(&self) -> Health {
        let faults = self.used().map(Backend::health).filter(|health| !matches!(health, Health::Good));
        faults.max_by_key(|health| matches!(health, Health::Lost(_))).unwrap_or(Health::Good)
    }
}
