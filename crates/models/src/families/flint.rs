//! Flint: Qwen3's stack with attention sinks, sliding windows in most layers, and experts after the first few.

use dewar_formats::Result;

use super::qwen3;
use crate::attention::SelfAttention;
use crate::decoder::Decoder;
use crate::experts::{Moe, Shared};
use crate::layer::{FeedForward, Layer};
use crate::{Config, Family, Model, Weights};

pub const FAMILY: Family = Family {
    assumes: &[
        ("use_sliding_window", "true"),
        ("softmax_type", "learnable"),
        ("router_score_function", "sigmoid"),
        ("scoring_func", "sigmoid"),
        ("expert_gating_func", "2"),
    ],
    // It is unused if every layer is a MoE.
    ignored_settings: &["intermediate_size"],
    names: &[("self_attn.sinks", "self_attn.softmax_offset")],
    ..Family::new(&["flint"], &["flint"], build)
};

const MOE: Moe = Moe { sigmoid: true, shared: Shared::Added, ..Moe::PLAIN };

fn build(config: &Config, root: &Weights) -> Result<Model> {
    let (settings, layers) = (&config.settings, config.size("num_hidden_layers")?);
    let (types, dense) =
        (settings.texts("layer_types")?, settings.numbers("mlp_only_layers")?.unwrap_or(vec![0.0, 1.0]));
    let (window, sparse_step) =
        (settings.dimension("sliding_window")?.unwrap_or(513), settings.dimension("decoder_sparse_step")?);
    let (without_rope, rope_pattern) = (settings.numbers("no_rope_layer_indices")?, settings.get("rope_pattern"));
    Decoder::new(config, root)?.stack(root, |index| {
        let slides = match types.as_ref().map(|types| types.get(index)) {
            None => index >= 2 && index % 4 != 1 && index + 1 != layers,
            Some(Some(&"sliding_attention")) => true,
            Some(Some(&"full_attention")) => false,
            Some(_) => return Err(settings.error(format!("`layer_types` gives layer {index} no known type"))),
        };
        // Unless the file lists the NoPE layers, they are those with full attention.
        let listed = without_rope.as_ref().map(|listed| !listed.contains(&(index as f64)));
        let rope = listed.or(rope_pattern.map(|pattern| pattern[index] == true)).unwrap_or(slides);
        let attention = SelfAttention { rope, window: slides.then_some(window), sinks: true, ..qwen3::ATTENTION };
        let is_dense = dense.contains(&(index as f64)) || !(index + 1).is_multiple_of(sparse_step.unwrap_or(1));
        let feed_forward = if is_dense { FeedForward::Mlp } else { FeedForward::Experts(MOE) };
        Ok(Layer { feed_forward, ..Layer::attending(attention) })
    })
}
