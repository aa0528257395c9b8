//! Gemma 4: Gemma 3 with larger heads in its full layers. The MoE runs experts beside each MLP. The E-series shares the
//! cache among its last layers, and gives each layer an embedding of its own.

pub mod assistant;
mod layers;

use dewar_formats::Result;
use dewar_program::{Function, Lookup, Norm, Op, Scoring, Value};

use super::{gemma3, qwen3};
use crate::attention::{KvSource, SelfAttention};
use crate::decoder::Decoder;
use crate::expert_weights::ExpertWeights;
use crate::{Config, Family, Model, Weights, experts, towers};
use layers::LayerSizes;

pub const FAMILY: Family = Family {
    model_types: &["gemma4", "gemma4_text"],
    gguf_architectures: &["gemma4"],
    build,
    head: Some(assistant::build),
    tower: Some(&towers::gemma4::TOWER),
    aliases: &[
        ("num_experts_per_tok", "top_k_experts"),
        ("moe_intermediate_size", "expert_intermediate_size"),
        ("sliding_head_dim", "head_dim"),
    ],
    defaults: &[
        ("sliding_window", "512"),
        ("sliding_head_dim", "256"),
        ("hidden_size_per_layer_input", "256"),
        ("tie_word_embeddings", "true"),
        (
            "rope_parameters",
            r#"{"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}}"#,
        ),
    ],
    assumes: &[("hidden_activation", gemma3::GELU), ("use_bidirectional_attention", "vision")],
    #[rustfmt::skip]
    ignored_settings: &[
        "vision_*", "audio_*", "vocab_size_per_layer_input",
        // A dense model may still describe experts.
        "num_experts", "num_experts_per_tok", "moe_intermediate_size",
    ],
    names: &[("mlp.gate", "router.proj"), ("mlp.experts", "experts"), ("mlp.switch_mlp", "experts.switch_glu")],
    gguf_names: &[
        ("post_attention_layernorm", "post_attention_norm"),
        ("pre_feedforward_layernorm_2", "pre_ffw_norm_2"),
        ("post_feedforward_layernorm_1", "post_ffw_norm_1"),
        ("post_feedforward_layernorm_2", "post_ffw_norm_2"),
        ("router.scale", "ffn_gate_inp.scale"),
        ("router.per_expert_scale", "ffn_down_exps.scale"),
        ("per_layer_input_gate", "inp_gate"),
        ("per_layer_projection", "proj"),
        ("post_per_layer_input_norm", "post_norm"),
        ("layer_scalar", "layer_output_scale.weight"),
    ],
    ..gemma3::FAMILY
};

fn build(config: &Config, root: &Weights) -> Result<Model> {
    let (sizes, head_dims) = layers::read(config, root)?;
    let mut decoder = gemma3::decoder(config, sizes[0].attention)?.with_two_ropes(root, head_dims)?;
    let (body, count) = (root.text_model().0, sizes.len());
    let embedded = decoder.embed(&body, "embed_tokens")?;
    let own_inputs = per_layer_inputs(&mut decoder, &body, embedded.1, count)?;
    let has_experts = config
        .settings
        .flag("enable_moe_block")?
        .unwrap_or(root.is_gguf() && config.settings.get("num_experts").is_some());
    let mut cached = Vec::new();
    decoder.stack_on(root, embedded, |decoder, index, layer, stream| {
        let (LayerSizes { attention, window, mlp_width, has_values, shares_with }, hidden) =
            (sizes[index], decoder.hidden);
        let own = if has_values { KvSource::Projections } else { KvSource::KeyProjection };
        let source = shares_with.map_or(own, |earlier| KvSource::Shared(cached[earlier]));
        let attention = SelfAttention {
            shape: Some(attention),
            window,
            source,
            value_norm: true,
            scale: Some(1.0),
            ..qwen3::ATTENTION
        };
        let normed = decoder.norm(stream, layer, "input_layernorm", hidden)?;
        let (attended, keys_and_values) = attention.build_with_kv(decoder, &layer.at("self_attn"), normed, None)?;
        cached.push(keys_and_values);
        let stream = add_normed(decoder, layer, stream, (attended, "post_attention_layernorm"))?;
        let select = |decoder: &mut Decoder, all| {
            if index + 1 == count { decoder.program.push(Op::SelectRows(all)) } else { all }
        };
        let stream = select(decoder, stream);

        let normed = decoder.norm(stream, layer, "pre_feedforward_layernorm", hidden)?;
        let mut update = decoder.mlp_of(&layer.at("mlp"), normed, mlp_width)?;
        if has_experts {
            let dense = decoder.norm(update, layer, "post_feedforward_layernorm_1", hidden)?;
            let routed = routed(decoder, layer, stream)?;
            update = add_normed(decoder, layer, dense, (routed, "post_feedforward_layernorm_2"))?;
        }
        let mut stream = add_normed(decoder, layer, stream, (update, "post_feedforward_layernorm"))?;
        if let Some(all) = own_inputs {
            let width = decoder.program.shape(all).width / count;
            let own = decoder.apply(&[all], Function::Columns(index * width..(index + 1) * width));
            let own = select(decoder, own);
            let gate = decoder.linear(stream, &layer.precise(), "per_layer_input_gate", width)?;
            let gate = decoder.apply(&[gate], Function::TanhGelu);
            let gated = decoder.apply(&[own, gate], Function::Multiply);
            let update = decoder.linear(gated, &layer.precise(), "per_layer_projection", hidden)?;
            stream = add_normed(decoder, layer, stream, (update, "post_per_layer_input_norm"))?;
        }
        Ok(decoder.scaled(stream, layer.floats("layer_scalar", &[1])?[0]))
    })
}

fn add_normed(decoder: &mut Decoder, layer: &Weights, sum: Value, (branch, norm): (Value, &str)) -> Result<Value> {
    let normed = decoder.norm(branch, layer, norm, decoder.hidden)?;
    Ok(decoder.program.push(Op::Add(sum, normed)))
}

/// The router reads the residual stream through a norm of its own.
fn routed(decoder: &mut Decoder, layer: &Weights, stream: Value) -> Result<Value> {
    let (hidden, moe) = (decoder.hidden, layer.at("mlp"));
    let weight = layer.floats("router.scale", &[hidden])?.iter().map(|gain| gain / (hidden as f32).sqrt()).collect();
    let normed = decoder.program.push(Op::Norm(stream, Norm { group: hidden, weight, epsilon: decoder.epsilon }));
    // GGUF names the router's two gains as if they were the weights' own scales.
    let (logits, mut routing) =
        experts::router(decoder, &moe.unscaled(), normed, ("num_experts", true), Scoring::Softmax)?;
    let (count, name) = (decoder.program.shape(logits).width, "router.per_expert_scale");
    routing.expert_scales = Some(layer.floats(name, &[count])?);
    let input = decoder.norm(stream, layer, "pre_feedforward_layernorm_2", hidden)?;
    experts::routed(decoder, &moe.unscaled(), input, (logits, routing), "moe_intermediate_size", ExpertWeights::Gated)
}

/// All layers' own inputs, side by side: a second embedding, mixed with a projection of the first.
fn per_layer_inputs(decoder: &mut Decoder, body: &Weights, embedded: Value, layers: usize) -> Result<Option<Value>> {
    let (config, key) = (decoder.config, "hidden_size_per_layer_input");
    if config.settings.integer(key)?.is_none_or(|width| width == 0) {
        return Ok(None);
    }
    let width = config.size(key)?;
    let table = body.exact().table("embed_tokens_per_layer", config.size("vocab_size")?, layers * width)?;
    table.expect_lookups();
    let padding = config.settings.integer("pad_token_id")?.or(body.padding_token()?).unwrap_or(0);
    let image_token = u32::try_from(padding).ok().filter(|&token| (token as usize) < table.rows());
    let image_token = image_token.ok_or_else(|| config.settings.error("`pad_token_id` is outside the vocabulary"))?;
    let looked_up = decoder.program.push(Op::Lookup(Lookup { table, image_token }));
    let looked_up = decoder.scaled(looked_up, (width as f32).sqrt());
    let projected = decoder.linear(embedded, &body.precise(), "per_layer_model_projection", layers * width)?;
    let projected = decoder.scaled(projected, (decoder.hidden as f32).sqrt().recip());
    let projected = decoder.norm(projected, body, "per_layer_projection_norm", width)?;
    let sum = decoder.program.push(Op::Add(projected, looked_up));
    Ok(Some(decoder.scaled(sum, std::f32::consts::FRAC_1_SQRT_2)))
}
