//! Model families. Each is a function from a checkpoint to a program.
//!
//! Internal to Dewar: this API may change in any release.

mod config;
mod decoder;
pub mod drafters;
mod experts;
mod flint;
mod gguf;
mod llama;
mod nemotron_h;
mod qwen3;
mod qwen3_5;
mod qwen3_5_moe;
mod qwen4_exp;
mod rope;
pub mod vision;
mod weights;

use dewar_formats::{Checkpoint, Container, Matrix, Quant, Result, Settings};
use dewar_program::{Linear, Program, Tower, Value};

use config::Config;
use drafters::mtp;
use weights::Weights;

pub struct Model {
    pub program: Program,
    pub vocab_size: usize,
    /// The longest sequence that the model was made for.
    pub context: usize,
    /// `load` leaves it out.
    pub tower: Option<Tower>,
    taps: Taps,
}

/// What a drafter may borrow from its model.
struct Taps {
    embedding: Matrix,
    head: Linear,
    /// Each layer's output.
    layers: Vec<Value>,
    /// What an MTP head reads.
    state: Value,
}

struct Family {
    model_types: &'static [&'static str],
    gguf_architectures: &'static [&'static str],
    build: fn(&Config, &Weights) -> Result<Model>,
    head: Option<mtp::Build>,
}

const FAMILIES: &[Family] = &[
    Family { model_types: &["llama"], gguf_architectures: &["llama"], build: llama::build, head: None },
    Family { model_types: &["qwen3"], gguf_architectures: &["qwen3"], build: qwen3::build, head: None },
    Family {
        model_types: &["qwen3_5", "qwen3_5_text"],
        gguf_architectures: &["qwen35"],
        build: qwen3_5::build,
        head: Some(mtp::qwen3_5::dense),
    },
    Family {
        model_types: &["qwen3_5_moe", "qwen3_5_moe_text"],
        gguf_architectures: &["qwen35moe"],
        build: qwen3_5_moe::build,
        head: Some(mtp::qwen3_5::with_experts),
    },
    Family {
        model_types: &["qwen4_exp", "qwen4_exp_text"],
        gguf_architectures: &["qwen4exp"],
        build: qwen4_exp::build,
        head: Some(mtp::qwen4_exp::build),
    },
    Family {
        model_types: &["nemotron_h"],
        gguf_architectures: &["nemotron_h", "nemotron_h_moe"],
        build: nemotron_h::build,
        head: Some(mtp::nemotron_h::build),
    },
    Family { model_types: &["flint"], gguf_architectures: &["flint"], build: flint::build, head: None },
];

/// Checks the settings and every tensor's shape. Large weights are not read.
pub fn load(checkpoint: &Checkpoint, quant: Option<Quant>) -> Result<Model> {
    let (family, config) = identify(checkpoint)?;
    (family.build)(&config, &Weights::new(checkpoint, quant))
}

fn identify(checkpoint: &Checkpoint) -> Result<(&'static Family, Config)> {
    let settings = checkpoint.settings();
    let is_gguf = checkpoint.container() == Container::Gguf;
    let name = settings.required(if is_gguf { "general.architecture" } else { "model_type" }, Settings::text)?;
    let names = |family: &'static Family| {
        if is_gguf { family.gguf_architectures } else { family.model_types }
    };
    let Some(family) = FAMILIES.iter().find(|family| names(family).contains(&name)) else {
        let known: Vec<_> = FAMILIES.iter().map(|family| names(family)[0]).collect();
        return Err(settings.error(format!("unknown architecture `{name}`; Dewar runs {}", known.join(", "))));
    };
    let config = if is_gguf { gguf::config(checkpoint, name)? } else { Config::from_folder(settings)? };
    if name != "flint" && config.settings.flag("use_sliding_window")? == Some(true) {
        return Err(settings.error("`use_sliding_window` is not supported"));
    }
    Ok((family, config))
}
