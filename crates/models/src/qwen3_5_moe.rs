//! Qwen3.5, 3.6 and 3.8 with a mixture of experts in each MLP's place.

use dewar_formats::Result;
use dewar_program::{Activation, Function, Op, Scoring, Value};

use crate::decoder::Decoder;
use crate::{Config, Model, Weights, experts, qwen3_5};

pub fn build(config: &Config, root: &Weights) -> Result<Model> {
    qwen3_5::stack(config, root, mixture)
}

/// The routed experts, and a shared one behind a gate.
pub fn mixture(decoder: &mut Decoder, mlp: &Weights, input: Value) -> Result<Value> {
    let router = experts::router(decoder, mlp, input, "num_experts", Scoring::Softmax)?;
    let gate = decoder.linear(input, &mlp.exact(), "shared_expert_gate", 1)?;
    let routed = experts::routed(decoder, mlp, input, router, true)?;
    let shared = decoder.gated_mlp(&mlp.at("shared_expert"), input, "shared_expert_intermediate_size")?;
    let weight =
        decoder.apply(&[gate], Function::Activate { before: 1.0, activation: Activation::Sigmoid, after: 1.0 });
    let shared = decoder.apply(&[shared, weight], Function::Spread);
    Ok(decoder.program.push(Op::Add(routed, shared)))
}
