//! Dense Qwen3.5, 3.6 and 3.8: Gated DeltaNet in most layers, and gated attention in the rest.

use dewar_formats::Result;
use dewar_program::Activation;

use super::{heads, qwen3};
use crate::attention::{OutputGate, SelfAttention};
use crate::decoder::Decoder;
use crate::layer::{FeedForward, Layer, Mixer};
use crate::{Config, Family, Model, Weights, towers};

pub const FAMILY: Family = Family {
    head: Some(heads::qwen3_5::dense),
    tower: Some(&towers::qwen::TOWER),
    defaults: &[("partial_rotary_factor", "0.25")],
    assumes: &[("attn_output_gate", "true"), ("output_gate_type", "swish|silu"), ("num_experts", "0")],
    // `layer_types` overrides the interval.
    ignored_settings: &["full_attention_interval", "vision_config", "language_model_only"],
    ignored_tensors: &["model.visual.*", "vision_tower.*", "visual.*"],
    ..Family::new(&["qwen3_5", "qwen3_5_text"], &["qwen35"], |config, root| stack(config, root, FeedForward::Mlp))
};

pub const ATTENTION: SelfAttention = SelfAttention { output_gate: Some(OutputGate::WithQueries), ..qwen3::ATTENTION };

pub fn stack(config: &Config, root: &Weights, feed_forward: FeedForward) -> Result<Model> {
    let attends = attention_layers(config)?;
    Decoder { norm_weight_offset: norm_weight_offset(config, root)?, ..Decoder::new(config, root)? }.stack(
        root,
        |index| {
            let mixer = if attends[index] { Mixer::Attention(ATTENTION) } else { Mixer::DeltaNet(Activation::Silu) };
            Ok(Layer::new(mixer, feed_forward))
        },
    )
}

/// Hugging Face checkpoints have zero-centred RMSNorm weights, and the GGUF and MLX converters add 1 to them. An MLX
/// pack is recognised by its conv1d weight, which is `[C, taps, 1]` instead of `[C, 1, taps]`.
pub fn norm_weight_offset(config: &Config, root: &Weights) -> Result<f32> {
    let first_recurrent = attention_layers(config)?.iter().position(|attends| !attends).unwrap_or(0);
    let body = root.text_model().0;
    let conv = body.shape(&format!("layers.{first_recurrent}.linear_attn.conv1d.weight"));
    Ok(if root.is_gguf() || matches!(conv, Some([_, (2..), 1])) { 0.0 } else { 1.0 })
}

pub fn attention_layers(config: &Config) -> Result<Vec<bool>> {
    let attending = ["full_attention", "indexed_attention", "qwen_sparse_attention"];
    if let Some(listed) = config.layers_of("layer_types", [&attending, &["linear_attention"]])? {
        return Ok(listed);
    }
    let interval = config.settings.dimension("full_attention_interval")?.unwrap_or(4);
    Ok((1..=config.size("num_hidden_layers")?).map(|count| count.is_multiple_of(interval)).collect())
}
