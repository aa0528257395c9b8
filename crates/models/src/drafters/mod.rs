//! Drafters for speculative decoding: MTP heads, DFlash and draft models. Attaching one adds passes to the target
//! model's program, and leaves its logits unchanged.

mod dflash;
mod mtp;
mod vocabulary;

use dewar_formats::{Checkpoint, Quant, Result};
use dewar_program::DraftStyle;

pub use crate::mtp::has_head;
pub use mtp::{attach_head, has_usable_head};
pub use vocabulary::{TokenMap, attach_short_head, likely_tokens};

use crate::Model;
use crate::audit::same_size;
use crate::families::gemma4::assistant::is_assistant;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// An MTP head that is stored without its model, or Gemma 4's drafter.
    Head,
    Dflash,
    /// A whole model. If its tokenizer differs, the caller must use `attach_model`.
    Model,
}

pub fn kind(drafter: &Checkpoint) -> Kind {
    let has_layers = drafter.names().any(|name| {
        ["model.layers.0.", "backbone.layers.0."].iter().any(|layer| name.contains(layer)) || name.starts_with("blk.0.")
    });
    match drafter.shape("hidden_norm.weight").is_some() || drafter.settings().get("dflash_config").is_some() {
        true => Kind::Dflash,
        false if has_head(drafter) && !has_layers || is_assistant(drafter) => Kind::Head,
        false => Kind::Model,
    }
}

/// `own` is the checkpoint that `model` came from. After an error, `model` is unchanged.
pub fn attach(model: &mut Model, own: &Checkpoint, drafter: &Checkpoint, quant: Option<Quant>) -> Result<DraftStyle> {
    match kind(drafter) {
        Kind::Head => attach_head(model, own, drafter, quant),
        Kind::Dflash => dflash::attach(model, drafter, quant),
        Kind::Model => attach_model(model, drafter, quant, |_| None),
    }
}

/// Attaches a whole model. `map` gets the size of its vocabulary, and returns `None` if it has the model's tokens.
pub fn attach_model(
    model: &mut Model,
    drafter: &Checkpoint,
    quant: Option<Quant>,
    map: impl FnOnce(usize) -> Option<TokenMap>,
) -> Result<DraftStyle> {
    let small = crate::load(drafter, quant)?;
    if small.task != dewar_program::Task::Generate {
        return Err(drafter.settings().error("it embeds or reranks, and generates no text"));
    }
    let program = match map(small.vocab_size) {
        Some(map) => map.translate(&small, drafter)?,
        None => same_size(drafter, "vocabulary", small.vocab_size, model.vocab_size).map(|()| small.program)?,
    };
    model.program.attach(&program, &[], vec![program.clone()]);
    Ok(DraftStyle::Chain { vocab_size: model.vocab_size })
}
