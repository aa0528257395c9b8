//! Model families. Each is a function from a checkpoint to a program.
//!
//! Internal to Dewar: this API may change in any release.

mod attention;
mod audit;
mod config;
mod decoder;
mod delta_net;
pub mod drafters;
mod experts;
mod family;
mod flint;
mod gguf;
mod granite;
mod layer;
mod llama;
mod nemotron_h;
mod qwen3;
mod qwen3_5;
mod qwen3_5_moe;
mod qwen4_exp;
mod rope;
mod smollm3;
pub mod vision;
mod weights;

use dewar_formats::{Checkpoint, Matrix, Quant, Result};
use dewar_program::{Linear, Program, Tower, Value};

use config::Config;
use family::Family;
use weights::Weights;

pub struct Model {
    pub program: Program,
    pub vocab_size: usize,
    /// The longest sequence that the model was made for.
    pub context: usize,
    /// `load` leaves it out.
    pub tower: Option<Tower>,
    /// Keys of `config.json` that nothing read, and whose names do not suggest that they change the arithmetic.
    pub unknown_settings: Vec<String>,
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

/// Checks the settings and every tensor's shape, and that none of either was left out of account. Large weights are
/// read only to tell whether a stored head is a copy of a tied embedding.
pub fn load(checkpoint: &Checkpoint, quant: Option<Quant>) -> Result<Model> {
    let (family, config) = Family::of(checkpoint)?;
    audit::check_assumptions(family, &config)?;
    let model = (family.build)(&config, &Weights::new(checkpoint, quant).named(family.names))?;
    let unknown_settings = audit::check_settings(family, &config)?;
    audit::check_tensors(checkpoint, family, &config)?;
    Ok(Model { unknown_settings, ..model })
}
