//! Attaches a multi-token prediction (MTP) head to its model as a drafter.

use dewar_formats::{Checkpoint, Error, Quant, Result};
use dewar_program::{DraftStyle, Op};

use crate::mtp::{Head, HeadPass, has_head, prefix};
use crate::{Model, Weights, families};

/// Whether a model's own files hold a head of a kind that Dewar runs.
pub fn has_usable_head(own: &Checkpoint) -> bool {
    has_head(own) && families::detect(own).is_ok_and(|(family, _)| family.head.is_some())
}

/// `own` is the checkpoint that `model` came from, and may be the `source` too. After an error, `model` is unchanged.
pub fn attach_head(
    model: &mut Model,
    own: &Checkpoint,
    source: &Checkpoint,
    quant: Option<Quant>,
) -> Result<DraftStyle> {
    let (family, config) = families::detect(own)?;
    let Some(build) = family.head else {
        return Err(Error::new(
            source.path(),
            "only models of the Qwen3-Next, Qwen3.5, Flash-Next, Gemma 4 and Nemotron-H families can use an MTP head",
        ));
    };
    let (root, stored) = (Weights::new(own, quant), Weights::new(source, quant));
    let weights =
        prefix(source).and_then(|prefix| prefix.strip_suffix('.')).map_or(stored.clone(), |scope| stored.at(scope));
    let HeadPass { mut pass, normed, state, lm_head } =
        build(&Head { config: &config, model, root, source, weights, is_own: std::ptr::eq(own, source) })?;
    let logits = pass.push(Op::Linear(normed, lm_head.unwrap_or_else(|| model.for_drafters.head.clone())));
    pass.push(Op::Join(vec![logits, state]));
    model.program.attach(&pass, &[model.for_drafters.mtp_state], vec![pass.clone()]);
    Ok(DraftStyle::Chain { vocab_size: model.vocab_size })
}
