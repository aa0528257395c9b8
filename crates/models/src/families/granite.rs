//! Granite 3, dense and with experts: Llama's stack with four constant factors.

use dewar_formats::Result;

use crate::attention::SelfAttention;
use crate::decoder::Decoder;
use crate::experts::Moe;
use crate::layer::{FeedForward, Layer};
use crate::{Config, Family, Model, Weights};

pub const DENSE: Family = Family {
    // In GGUF, the usual scale is the default.
    defaults: &[("attention_multiplier", "1.0")],
    assumes: &[("num_local_experts", "0")],
    gguf_interleaved_rope: true,
    prefers_f16_kv: true,
    ..Family::new(&["granite"], &["granite"], |config, root| stack(config, root, FeedForward::Mlp))
};

pub const WITH_EXPERTS: Family = Family {
    model_types: &["granitemoe"],
    gguf_architectures: &["granitemoe"],
    build: |config, root| {
        let moe = Moe { count_key: "num_local_experts", width_key: "intermediate_size", ..Moe::PLAIN };
        stack(config, root, FeedForward::Experts(moe))
    },
    assumes: &[],
    names: &[
        ("mlp.gate", "block_sparse_moe.router.layer"),
        ("mlp.gate", "block_sparse_moe.router"),
        ("mlp.experts.gate_up_proj", "block_sparse_moe.input_linear"),
        ("mlp.experts.down_proj", "block_sparse_moe.output_linear"),
        ("mlp", "block_sparse_moe"),
    ],
    ..DENSE
};

fn stack(config: &Config, root: &Weights, feed_forward: FeedForward) -> Result<Model> {
    let factor = |key| -> Result<_> { Ok(config.settings.positive(key)?.map(|factor| factor as f32)) };
    // llama.cpp uses this key as Granite's switch for RoPE.
    let rope = config.settings.flag("rope_finetuned")?.unwrap_or(true);
    let attention = SelfAttention { rope, scale: factor("attention_multiplier")?, ..SelfAttention::PLAIN };
    let residual_scale = factor("residual_multiplier")?.unwrap_or(1.0);
    let decoder = Decoder {
        embedding_scale: factor("embedding_multiplier")?.unwrap_or(1.0),
        logit_scale: factor("logits_scaling")?.map_or(1.0, f32::recip),
        ..Decoder::new(config, root)?
    };
    decoder.stack(root, |_| Ok(Layer { feed_forward, residual_scale, ..Layer::attending(attention) }))
}
