//! What a family says of itself, and the list of them.

use dewar_formats::{Checkpoint, Container, ModelMetadata, Result};

use crate::drafters::mtp;
use crate::weights::Names;
use crate::{
    Config, Model, Weights, flint, granite, llama, nemotron_h, qwen3, qwen3_5, qwen3_5_moe, qwen4_exp, smollm3,
};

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

/// Settings have the names of `config.json`. In the lists of what is ignored, `*` stands for any text.
pub struct Family {
    pub model_types: &'static [&'static str],
    pub gguf_architectures: &'static [&'static str],
    pub build: fn(&Config, &Weights) -> Result<Model>,
    pub head: Option<mtp::Build>,
    /// As JSON, what transformers gives the family for a setting that its folder leaves out.
    pub defaults: &'static [(&'static str, &'static str)],
    /// Settings that `build` takes for granted, each with the values that agree, between bars.
    pub assumes: &'static [(&'static str, &'static str)],
    /// What its files may hold that has no effect on the text model. Anything else that `build` leaves is refused.
    pub ignored_settings: &'static [&'static str],
    pub ignored_tensors: &'static [&'static str],
    /// What its folders call the modules of a layer, where that is not the usual name.
    pub names: Names,
    /// Whether GGUF reorders the rows of queries and keys, for a RoPE that pairs neighbours.
    pub gguf_pairs_neighbours: bool,
}

impl Family {
    pub const fn new(
        model_types: &'static [&'static str],
        gguf_architectures: &'static [&'static str],
        build: fn(&Config, &Weights) -> Result<Model>,
    ) -> Self {
        Self {
            model_types,
            gguf_architectures,
            build,
            head: None,
            defaults: &[],
            assumes: &[],
            ignored_settings: &[],
            ignored_tensors: &[],
            names: &[],
            gguf_pairs_neighbours: false,
        }
    }

    pub fn of(checkpoint: &Checkpoint) -> Result<(&'static Self, Config)> {
        let (settings, is_gguf) = (checkpoint.settings(), checkpoint.container() == Container::Gguf);
        let name =
            settings.required(if is_gguf { "general.architecture" } else { "model_type" }, ModelMetadata::text)?;
        let names = |family: &'static Self| if is_gguf { family.gguf_architectures } else { family.model_types };
        let Some(family) = FAMILIES.iter().find(|family| names(family).contains(&name)) else {
            let known: Vec<_> = FAMILIES.iter().map(|family| names(family)[0]).collect();
            return Err(settings.error(format!("unknown architecture `{name}`; Dewar runs {}", known.join(", "))));
        };
        let config = match is_gguf {
            true => Config { pairs_neighbours: family.gguf_pairs_neighbours, ..crate::gguf::config(checkpoint, name)? },
            false => Config::from_folder(settings, family.defaults)?,
        };
        Ok((family, config))
    }
}
