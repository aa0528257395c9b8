//! The plain f32 executor, which the others are measured against.

use std::sync::Arc;

use anyhow::Result;
use dewar_program::reference::{NUMERICS_VERSION, Reference};
use dewar_program::{Executor, Program};
use rayon::ThreadPool;

use super::pooled::Pooled;
use super::{Backend, BackendInfo, MemoryNeeds, StepLimits};

#[derive(Clone)]
pub struct ReferenceBackend(pub Arc<ThreadPool>);

impl Backend for ReferenceBackend {
    fn info(&self) -> BackendInfo {
        BackendInfo { kind: "reference", kv_element_bytes: 4, maps_weights: true, ..BackendInfo::default() }
    }

    fn numerics_version(&self) -> String {
        NUMERICS_VERSION.into()
    }

    fn needs(&self, program: &Program, limits: StepLimits) -> MemoryNeeds {
        MemoryNeeds::exactly(Reference::footprint(program, limits.rows, limits.outputs))
    }

    fn executor(&self, program: &Program, _: StepLimits, _: usize) -> Result<Box<dyn Executor>> {
        Ok(Pooled::for_everything(Reference::new(program.clone()), &self.0))
    }

    fn for_encoder(&self, _: &Program, _: StepLimits) -> Arc<dyn Backend> {
        Arc::new(self.clone())
    }
}
