//! Builds a model from a checkpoint: detect the family, build its program, and audit what was left unread.

use dewar_formats::{Checkpoint, Quant, Result};

use crate::{Model, Weights, audit, families, purpose};

/// Checks the settings and every tensor's shape, and that none of either was left out of account. Large weights are
/// read only to tell whether a stored head is a copy of a tied embedding.
pub fn load(checkpoint: &Checkpoint, quant: Option<Quant>) -> Result<Model> {
    load_for(checkpoint, quant, None)
}

/// `context` is the most that the user asked for, which decides between LongRoPE's two sets of frequencies.
pub fn load_for(checkpoint: &Checkpoint, quant: Option<Quant>, context: Option<usize>) -> Result<Model> {
    let (family, mut config) = families::detect(checkpoint)?;
    (config.asked_context, config.purpose) = (context, purpose::read(checkpoint, &config.settings)?);
    audit::check_assumptions(family, &config)?;
    let model = (family.build)(&config, &Weights::new(checkpoint, quant).named(family.names, family.gguf_names))?;
    let unknown_settings = audit::check_settings(family, &config)?;
    audit::check_tensors(checkpoint, family, &config)?;
    let context = model.context.min(config.purpose.most_tokens.unwrap_or(usize::MAX));
    Ok(Model { context, unknown_settings, prefers_f16_kv: family.prefers_f16_kv, ..model })
}

/// Whether its architecture is one of Dewar's, whatever else may be wrong with it.
pub fn is_known_family(checkpoint: &Checkpoint) -> bool {
    families::detect(checkpoint).is_ok()
}
