//! Builds mixture-of-experts (MoE) blocks: the top-k router, and routed and shared experts in each stored layout.

use std::sync::Arc;

use dewar_formats::{Matrix, Result};
use dewar_program::{Activation, Experts, Function, Op, Routing, Scoring, Value};

use crate::decoder::Decoder;
use crate::{Config, Weights};

/// A MoE block of SwiGLU experts.
#[derive(Clone, Copy)]
pub struct Moe {
    /// The settings that give the number of experts, and their inner width.
    pub count_key: &'static str,
    pub width_key: &'static str,
    /// The router scores with a sigmoid instead of a softmax. An optional bias affects only the selection.
    pub sigmoid: bool,
    pub shared: Shared,
}

/// An expert that every token goes through.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shared {
    None,
    Added,
    /// Weighted by a sigmoid of the input.
    Gated,
}

impl Moe {
    pub const PLAIN: Self =
        Self { count_key: "num_experts", width_key: "moe_intermediate_size", sigmoid: false, shared: Shared::None };

    pub fn build(self, decoder: &mut Decoder, mlp: &Weights, input: Value) -> Result<Value> {
        let scoring =
            if self.sigmoid { Scoring::Sigmoid { bias: self.bias(decoder.config, mlp)? } } else { Scoring::Softmax };
        let router = router(decoder, mlp, input, self.count_key, scoring)?;
        let gate = (self.shared == Shared::Gated).then(|| decoder.linear(input, &mlp.exact(), "shared_expert_gate", 1));
        let (gate, routed) = (gate.transpose()?, routed(decoder, mlp, input, router, self.width_key, true)?);
        if self.shared == Shared::None {
            return Ok(routed);
        }
        let mut shared = decoder.mlp(&mlp.at("shared_expert"), input, "shared_expert_intermediate_size")?;
        if let Some(gate) = gate {
            let sigmoid = Function::Activate { before: 1.0, activation: Activation::Sigmoid, after: 1.0 };
            let weight = decoder.apply(&[gate], sigmoid);
            shared = decoder.apply(&[shared, weight], Function::BroadcastMul);
        }
        Ok(decoder.program.push(Op::Add(routed, shared)))
    }

    fn bias(self, config: &Config, mlp: &Weights) -> Result<Option<Vec<f32>>> {
        let name =
            ["expert_bias", "gate.expert_bias", "gate.e_score_correction_bias"].into_iter().find(|name| mlp.has(name));
        let bias = name.map(|name| mlp.floats(name, &[config.size(self.count_key)?])).transpose()?;
        // A file may hold a bias that its config says not to use.
        let is_used = config.settings.get("router_expert_bias").is_none_or(|used| used != false);
        Ok(bias.filter(|_| is_used))
    }
}

/// Returns the router's logits, and the top-k routing over `config[count_key]` experts.
pub fn router(
    decoder: &mut Decoder,
    moe: &Weights,
    input: Value,
    count_key: &str,
    scoring: Scoring,
) -> Result<(Value, Routing)> {
    let Config { settings, .. } = decoder.config;
    let (count, top_k) = (decoder.config.size(count_key)?, decoder.config.size("num_experts_per_tok")?);
    if top_k > count {
        return Err(settings.error(format!("`num_experts_per_tok` ({top_k}) is more than `{count_key}` ({count})")));
    }
    if settings.integer("n_group")?.is_some_and(|groups| groups > 1)
        && settings.get("topk_group") != settings.get("n_group")
    {
        return Err(settings.error("choosing among groups of experts (`n_group`) is not supported"));
    }
    let normalizes = settings.flag("norm_topk_prob")?.unwrap_or(true);
    let scale = settings.positive("routed_scaling_factor")?.unwrap_or(1.0) as f32;
    Ok((decoder.linear(input, &moe.exact(), "gate", count)?, Routing { top_k, scoring, normalizes, scale }))
}

pub fn routed(
    decoder: &mut Decoder,
    moe: &Weights,
    input: Value,
    (logits, routing): (Value, Routing),
    width_key: &str,
    gated: bool,
) -> Result<Value> {
    let [count, width] = [logits, input].map(|value| decoder.program.shape(value).width);
    let inner = decoder.config.size(width_key)?;
    let read = |name: &str, mlx_name: &str, rows, cols| -> Result<Vec<Matrix>> {
        let stacks = [format!("experts.{name}"), format!("switch_mlp.{name}"), format!("switch_mlp.{mlx_name}")];
        match stacks.iter().find(|stack| moe.has_module(stack) || moe.is_gguf()) {
            Some(stack) => moe.stack(stack, count, rows, cols),
            None => (0..count).map(|expert| moe.matrix(&format!("experts.{expert}.{name}"), rows, cols)).collect(),
        }
    };
    let (gates, ups) = if gated && moe.has_module("experts.gate_up_proj") {
        let halves = |both: Matrix| <[Matrix; 2]>::try_from(both.split(2)).ok().expect("there are two").into();
        let (gates, ups): (Vec<_>, Vec<_>) =
            moe.stack("experts.gate_up_proj", count, 2 * inner, width)?.into_iter().map::<(_, _), _>(halves).unzip();
        (Some(gates), ups)
    } else {
        (
            gated.then(|| read("gate_proj", "gate_proj", inner, width)).transpose()?,
            read("up_proj", "fc1", inner, width)?,
        )
    };
    let experts = Experts { routing, gates, ups, downs: read("down_proj", "fc2", width, inner)? };
    Ok(decoder.program.push(Op::Experts { input, logits, experts: Arc::new(experts) }))
}
