//! Builds a model from a checkpoint: detect the family, build its program, and audit what was left unread.

use dewar_formats::{Checkpoint, Quant, Result};

use crate::{Model, Weights, audit, families};

/// Checks the settings and every tensor's shape, and that none of either was left out of account. Large weights are
/// read only to tell whether a stored head is a copy of a tied embedding.
pub fn load(checkpoint: &Checkpoint, quant: Option<Quant>) -> Result<Model> {
    let (family, config) = families::detect(checkpoint)?;
    audit::check_assumptions(family, &config)?;
    let model = (family.build)(&config, &Weights::new(checkpoint, quant).named(family.names))?;
    let unknown_settings = audit::check_settings(family, &config)?;
    audit::check_tensors(checkpoint, family, &config)?;
    Ok(Model { unknown_settings, prefers_f16_kv: family.prefers_f16_kv, ..model })
}
