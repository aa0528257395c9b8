//! The description of a model family (an architecture). `families` lists them.

use dewar_formats::Result;

use crate::names::Names;
use crate::towers::TowerKind;
use crate::{Config, Model, Weights, mtp};

/// Settings have the names of `config.json`. In the lists of what is ignored, `*` stands for any text.
pub struct Family {
    pub model_types: &'static [&'static str],
    pub gguf_architectures: &'static [&'static str],
    pub build: fn(&Config, &Weights) -> Result<Model>,
    pub head: Option<mtp::Build>,
    pub tower: Option<&'static TowerKind>,
    /// As JSON, what transformers gives the family for a setting that its folder leaves out.
    pub defaults: &'static [(&'static str, &'static str)],
    /// Each usual setting, and what its folders call it instead.
    pub aliases: Names,
    /// Settings that `build` assumes, each with its accepted values separated by `|`. They override the audit's own.
    pub assumes: &'static [(&'static str, &'static str)],
    /// What its files may hold that has no effect on the text model. Anything else that `build` leaves is refused.
    pub ignored_settings: &'static [&'static str],
    pub ignored_tensors: &'static [&'static str],
    /// What its folders call the modules of a layer, where that is not the usual name.
    pub names: Names,
    /// The same for its GGUF files.
    pub gguf_names: Names,
    /// Whether GGUF permutes the rows of Q and K for interleaved RoPE (llama.cpp's `NORM` type, as opposed to `NEOX`).
    pub gguf_interleaved_rope: bool,
    /// Whether an 8-bit KV cache costs it so much accuracy that it has one only on request.
    pub prefers_f16_kv: bool,
    /// Whether it reads a text both ways, and so generates none.
    pub is_encoder: bool,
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
            tower: None,
            defaults: &[],
            aliases: &[],
            assumes: &[],
            ignored_settings: &[],
            ignored_tensors: &[],
            names: &[],
            gguf_names: &[],
            gguf_interleaved_rope: false,
            prefers_f16_kv: false,
            is_encoder: false,
        }
    }
}
