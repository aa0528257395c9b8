//! Qwen3.5, 3.6 and 3.8 MoE: the dense family with a mixture of experts in place of each MLP.

use super::{heads, qwen3_5};
use crate::Family;
use crate::experts::{Moe, Shared};
use crate::layer::FeedForward;

pub const FAMILY: Family = Family {
    model_types: &["qwen3_5_moe", "qwen3_5_moe_text"],
    gguf_architectures: &["qwen35moe"],
    build: |config, root| qwen3_5::stack(config, root, FeedForward::Experts(MOE)),
    head: Some(heads::qwen3_5::with_experts),
    assumes: &[
        ("attn_output_gate", "true"),
        ("output_gate_type", "swish|silu"),
        ("decoder_sparse_step", "1"),
        ("mlp_only_layers", "[]"),
        ("expert_gating_func", "1"),
    ],
    ignored_settings: &["full_attention_interval", "intermediate_size", "vision_config", "language_model_only"],
    ..qwen3_5::FAMILY
};

pub const MOE: Moe = Moe { shared: Shared::Gated, ..Moe::PLAIN };
