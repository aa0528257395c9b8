//! Loads a model's vision tower when the first image comes.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use dewar_engine::Vision;
use dewar_formats::{Checkpoint, Quant};
use dewar_program::{Encoder, ImageConfig, ImageStyle, Tower};
use rayon::ThreadPool;

use super::watch;
use crate::backend::Backend;
use crate::plan::vision::VisionPlacement;
use crate::source::ModelSource;

/// A tower that has been planned. It holds nothing of its file.
#[derive(Clone)]
pub struct LazyTower {
    pub image_config: ImageConfig,
    style: ImageStyle,
    path: PathBuf,
    mmproj: Option<PathBuf>,
    quant: Option<Quant>,
    stamp: [u8; 32],
    output_size: usize,
}

impl LazyTower {
    pub fn new(tower: &Tower, source: &ModelSource, quant: Option<Quant>) -> Self {
        let (image_config, stamp, output_size) = (tower.image_config, tower.stamp(), tower.output_size());
        Self {
            image_config,
            style: tower.style,
            path: source.path.clone(),
            mmproj: source.mmproj().map(Into::into),
            quant,
            stamp,
            output_size,
        }
    }

    pub fn on(self, models_backend: Arc<dyn Backend>, pool: Arc<ThreadPool>) -> Vision {
        let (largest_rows, style) = (self.output_size, self.style);
        Vision {
            load: Box::new(move || pool.install(|| self.load(&*models_backend)).map_err(|cause| format!("{cause:#}"))),
            largest_rows,
            style,
        }
    }

    fn load(&self, models_backend: &dyn Backend) -> Result<Encoder> {
        let tower = dewar_models::vision::load(
            &Checkpoint::open(&self.path)?,
            self.mmproj.as_deref(),
            &[],
            self.quant,
            Some(self.image_config.most_pixels),
        )?;
        let has_changed = || format!("{} has changed; restart the server to use it", self.path.display());
        let tower = &tower.filter(|tower| tower.stamp() == self.stamp).with_context(has_changed)?;
        let VisionPlacement { backend, limits, cache_bytes, .. } = VisionPlacement::new(tower, models_backend);
        let encoder = Encoder::new(tower, backend.executor(&tower.program, limits, cache_bytes)?);
        watch::check(&tower.program.sources())?;
        Ok(encoder)
    }
}
