//! Flint: Qwen3's stack with attention sinks, sliding windows in most layers, and experts after the first few.

use dewar_formats::Result;
use dewar_program::{Op, Scoring, Value};

use crate::decoder::Decoder;
use crate::qwen3::normed_attention;
use crate::{Config, Model, Weights, experts};

pub fn build(config: &Config, root: &Weights) -> Result<Model> {
    let (settings, layers) = (&config.settings, config.size("num_hidden_layers")?);
    let (types, dense) =
        (settings.texts("layer_types")?, settings.numbers("mlp_only_layers")?.unwrap_or(vec![0.0, 1.0]));
    let (window, sparse_step) =
        (settings.dimension("sliding_window")?.unwrap_or(513), settings.dimension("decoder_sparse_step")?);
    let slides = |index: usize| match types.as_ref().map(|types| types.get(index)) {
        None => Ok(index >= 2 && index % 4 != 1 && index + 1 != layers),
        Some(Some(&"sliding_attention")) => Ok(true),
        Some(Some(&"full_attention")) => Ok(false),
        Some(_) => Err(settings.error(format!("`layer_types` gives layer {index} no known type"))),
    };
    let outer = if root.has_scope("language_model.model") { root.at("language_model") } else { root.clone() };
    let decoder = Decoder::new(config, root)?;
    let rope = decoder.rope.clone();
    decoder.stack(&outer.at("model"), &outer, |decoder, index, layer, input| {
        let is_dense = dense.contains(&(index as f64)) || !(index + 1).is_multiple_of(sparse_step.unwrap_or(1));
        decoder.feed_forward = if is_dense { Decoder::mlp } else { mixture };
        // The layers that see everything know no positions.
        decoder.attention.mask.window = slides(index)?.then_some(window);
        decoder.rope = rope.clone().filter(|_| decoder.attention.mask.window.is_some());
        let attn = layer.at("self_attn");
        let sinks =
            attn.floats(if attn.has("sinks") { "sinks" } else { "softmax_offset" }, &[decoder.attention.heads])?;
        decoder.sinks = Some(sinks);
        let queries = decoder.linear(input, &attn, "q_proj", decoder.attention_widths().0)?;
        let attended = normed_attention(decoder, &attn, input, queries)?;
        decoder.linear(attended, &attn, "o_proj", decoder.hidden)
    })
}

fn mixture(decoder: &mut Decoder, mlp: &Weights, input: Value) -> Result<Value> {
    let bias =
        ["expert_bias", "gate.expert_bias", "gate.e_score_correction_bias"].into_iter().find(|name| mlp.has(name));
    // A file may hold a bias that its config says not to use.
    let bias = bias.filter(|_| decoder.config.settings.get("router_expert_bias").is_none_or(|used| used != false));
    let bias = bias.map(|name| mlp.floats(name, &[decoder.config.size("num_experts")?])).transpose()?;
    let router = experts::router(decoder, mlp, input, "num_experts", Scoring::Sigmoid { bias })?;
    let routed = experts::routed(decoder, mlp, input, router, true)?;
    let shared = decoder.gated_mlp(&mlp.at("shared_expert"), input, "shared_expert_intermediate_size")?;
    Ok(decoder.program.push(Op::Add(routed, shared)))
}
