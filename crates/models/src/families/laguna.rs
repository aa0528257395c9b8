//! Laguna: Qwen3-MoE with a biased sigmoid router, a shared expert and gated attention. Its sliding layers have a RoPE
//! and a number of heads of their own.

use dewar_formats::Result;
use dewar_program::Attention;

use super::qwen3;
use crate::attention::{OutputGate, SelfAttention};
use crate::decoder::Decoder;
use crate::experts::{Moe, Shared};
use crate::layer::{FeedForward, Layer, Mixer};
use crate::{Config, Family, Model, Weights};

pub const FAMILY: Family = Family {
    aliases: &[
        ("num_attention_heads", "num_attention_heads_per_layer"),
        ("routed_scaling_factor", "moe_routed_scaling_factor"),
    ],
    defaults: &[
        ("head_dim", "128"),
        ("sliding_window", "512"),
        ("first_k_dense_replace", "1"),
        ("rope_parameters", r#"{"full_attention": {"rope_theta": 5e5, "partial_rotary_factor": 0.5}}"#),
    ],
    assumes: &[("expert_gating_func", "2"), ("norm_topk_prob", "true")],
    // The gate's own shape says whether it is for each head.
    ignored_settings: &["gating", "gating_types", "intermediate_size"],
    names: &[
        ("self_attn.gate_proj", "self_attn.g_proj"),
        ("mlp.shared_expert", "mlp.shared_experts"),
        ("mlp.gate", "mlp.gate.proj"),
    ],
    ..Family::new(&["laguna"], &["laguna"], build)
};

fn build(config: &Config, root: &Weights) -> Result<Model> {
    let (windows, dense) = (config.windows(|index| root.is_gguf() && index % 4 != 0)?, config.dense_layers()?);
    let (head_dim, keys) = (config.size("head_dim")?, ["num_attention_heads", "num_key_value_heads"]);
    let shape = |index| -> Result<_> {
        let (heads, kv_heads) = config.check_sharing(keys, config.size_at(keys[0], index)?, config.size(keys[1])?)?;
        Ok(Attention::new(heads, kv_heads, head_dim))
    };
    let logit_cap =
        config.settings.number("moe_router_logit_softcapping")?.map(|cap| cap as f32).filter(|&cap| cap > 0.0);
    let moe = Moe { sigmoid: true, shared: Shared::Added, logit_cap, ..Moe::PLAIN };
    Decoder::with_attention(config, shape(0)?)?.with_two_ropes(root, [head_dim; 2])?.stack(root, |index| {
        let (shape, output_gate) = (Some(shape(index)?), Some(OutputGate::Softplus));
        let attention = SelfAttention { shape, output_gate, window: windows[index], ..qwen3::ATTENTION };
        Ok(Layer::new(Mixer::Attention(attention), FeedForward::dense_or(dense[index], moe)))
    })
}
