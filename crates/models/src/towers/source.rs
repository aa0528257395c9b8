//! A kind of vision encoder, and what one is built from.

use dewar_formats::{Checkpoint, ModelMetadata, Result};
use dewar_program::Tower;

use crate::{Config, Weights};

/// A GPU dispatch has one workgroup for each patch, and allows at most 65,535.
pub const MOST_PATCHES: usize = 1 << 15;

pub struct TowerKind {
    /// An mmproj's `clip.projector_type`.
    pub projector: &'static str,
    /// Where folders have its tensors. The first that has any counts.
    pub scopes: &'static [&'static str],
    pub build: fn(&TowerSource) -> Result<Tower>,
}

pub struct TowerSource<'a> {
    /// The text model's.
    pub model: &'a Checkpoint,
    pub config: &'a Config,
    /// All tensors of the encoder's file or folder, and the encoder's own.
    pub root: Weights<'a>,
    pub tower: Weights<'a>,
    /// The `vision_config`, and the image processor's config.
    pub settings: ModelMetadata,
    pub processor: ModelMetadata,
    /// The user's limit.
    pub most_pixels: Option<usize>,
}

impl<'a> TowerSource<'a> {
    /// With transformers' value for a setting that a folder leaves out.
    pub fn size_or(&self, key: &str, default: usize) -> Result<usize> {
        Ok(self.settings.dimension(key)?.unwrap_or(default))
    }

    /// A module beside the encoder. Exports differ in whether it is under `model`.
    pub fn outer(&self, scope: &str) -> Weights<'a> {
        let nested = format!("model.{scope}");
        self.root.at(if self.root.has_scope(&nested) { &nested } else { scope })
    }

    /// Fails with the key of the first setting that is at fault.
    pub fn check<const N: usize>(&self, faults: [(bool, &str); N]) -> Result<()> {
        match faults.into_iter().find(|fault| fault.0) {
            Some((_, key)) => Err(self.settings.error(format!("this `{key}` is not supported in a vision tower"))),
            None => Ok(()),
        }
    }

    /// The width of the model's embeddings, which the encoder must give.
    pub fn outputs(&self) -> Result<usize> {
        let inputs = self.config.size("hidden_size")?;
        match self.size_or("out_hidden_size", inputs)? {
            outputs if outputs == inputs => Ok(outputs),
            other => {
                Err(self.settings.error(format!("its `out_hidden_size` is {other}, and the model takes {inputs}")))
            }
        }
    }
}
