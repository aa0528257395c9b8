//! The model families (architectures) and their registry.

mod flint;
mod granite;
mod heads;
mod llama;
mod nemotron_h;
pub mod qwen3;
mod qwen3_5;
mod qwen3_5_moe;
mod qwen4_exp;
mod smollm3;

use dewar_formats::{Checkpoint, Container, ModelMetadata, Result};

use crate::{Config, Family};

const FAMILIES: &[Family] = &[
    llama::FAMILY,
    smollm3::FAMILY,
    granite::DENSE,
    granite::WITH_EXPERTS,
    qwen3::FAMILY,
    qwen3_5::FAMILY,
    qwen3_5_moe::FAMILY,
    qwen4_exp::FAMILY,
    nemotron_h::FAMILY,
    flint::FAMILY,
];

/// Finds a checkpoint's family by its `model_type` or GGUF architecture, and reads its config.
pub fn detect(checkpoint: &Checkpoint) -> Result<(&'static Family, Config)> {
    let (settings, is_gguf) = (checkpoint.settings(), checkpoint.container() == Container::Gguf);
    let name = settings.required(if is_gguf { "general.architecture" } else { "model_type" }, ModelMetadata::text)?;
    let names = |family: &'static Family| if is_gguf { family.gguf_architectures } else { family.model_types };
    let Some(family) = FAMILIES.iter().find(|family| names(family).contains(&name)) else {
        let known: Vec<_> = FAMILIES.iter().map(|family| names(family)[0]).collect();
        return Err(settings.error(format!("unknown architecture `{name}`; Dewar runs {}", known.join(", "))));
    };
    let config = match is_gguf {
        true => Config { interleaved_rope: family.gguf_interleaved_rope, ..Config::from_gguf(checkpoint, name)? },
        false => Config::from_folder(settings, family.defaults)?,
    };
    Ok((family, config))
}
