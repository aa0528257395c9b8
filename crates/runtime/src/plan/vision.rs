//! Where a model's vision tower runs, and the memory that it takes.

use std::sync::Arc;

use dewar_engine::ENCODER_CACHE_IMAGES;
use dewar_program::{Footprint, PAGE_TOKENS, Tower};

use crate::backend::{Backend, StepLimits};

pub struct VisionPlacement {
    pub backend: Arc<dyn Backend>,
    pub limits: StepLimits,
    /// The KV pages of the largest image.
    pub cache_bytes: usize,
    /// All that the tower takes once it is in use.
    pub total_bytes: usize,
}

impl VisionPlacement {
    pub fn new(tower: &Tower, models_backend: &dyn Backend) -> Self {
        let patches = tower.most_patches();
        let limits = StepLimits { rows: patches, outputs: 0, context: patches, split_channels: 0 };
        let backend = models_backend.for_encoder(&tower.program, limits);
        let Footprint { weights, scratch, page, .. } = backend.needs(&tower.program, limits).footprint;
        let cache_bytes = patches.div_ceil(PAGE_TOKENS) * page;
        let total_bytes =
            weights + scratch + cache_bytes + tower.host_size() + ENCODER_CACHE_IMAGES * tower.output_size();
        Self { backend, limits, cache_bytes, total_bytes }
    }
}
