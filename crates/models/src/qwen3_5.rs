//! Dense Qwen3.5, 3.6 and 3.8: Gated DeltaNet in most layers, and gated attention in the rest.

use dewar_formats::Result;
use dewar_program::{Activation, Conv, DeltaRule, KeySharing, Norm, Op, Value};

use crate::decoder::{Decoder, FeedForward};
use crate::qwen3::normed_attention;
use crate::weights::select_outputs;
use crate::{Config, Model, Weights};

pub fn build(config: &Config, root: &Weights) -> Result<Model> {
    stack(config, root, Decoder::mlp)
}

pub fn stack<'a>(config: &'a Config, root: &Weights, feed_forward: FeedForward<'a>) -> Result<Model> {
    let ((body, outer), attends) = (scopes(root), attention_layers(config)?);
    let mut decoder = Decoder::new(config, root)?;
    (decoder.gain_offset, decoder.feed_forward) = (gain_offset(config, root)?, feed_forward);
    decoder.stack(&body, &outer, |decoder, index, layer, input| match attends[index] {
        true => gated_attention(decoder, &layer.at("self_attn"), input),
        false => delta_net(decoder, &layer.at("linear_attn"), input, Activation::Silu),
    })
}

/// Where the layers are, and where the output head is. Official releases, MLX packs and text-only exports each nest
/// the text model in their own way.
pub fn scopes<'a>(root: &Weights<'a>) -> (Weights<'a>, Weights<'a>) {
    if root.has_scope("model.language_model") {
        (root.at("model.language_model"), root.clone())
    } else if root.has_scope("language_model.model") {
        (root.at("language_model.model"), root.at("language_model"))
    } else {
        (root.at("model"), root.clone())
    }
}

/// Converters add the one to each gain, and reshape the convolution from `[C, 1, taps]`.
pub fn gain_offset(config: &Config, root: &Weights) -> Result<f32> {
    let first_recurrent = attention_layers(config)?.iter().position(|attends| !attends).unwrap_or(0);
    let body = scopes(root).0;
    let conv = body.shape(&format!("layers.{first_recurrent}.linear_attn.conv1d.weight"));
    Ok(if root.is_gguf() || matches!(conv, Some([_, (2..), 1])) { 0.0 } else { 1.0 })
}

pub fn attention_layers(config: &Config) -> Result<Vec<bool>> {
    let (settings, layers) = (&config.settings, config.size("num_hidden_layers")?);
    let Some(types) = settings.texts("layer_types")? else {
        let interval = settings.dimension("full_attention_interval")?.unwrap_or(4);
        return Ok((1..=layers).map(|count| count.is_multiple_of(interval)).collect());
    };
    let attends = |index| match types.get(index) {
        Some(&("full_attention" | "indexed_attention" | "qwen_sparse_attention")) => Ok(true),
        Some(&"linear_attention") => Ok(false),
        _ => Err(settings.error(format!("`layer_types` gives layer {index} no known type"))),
    };
    (0..layers).map(attends).collect()
}

pub fn gated_attention(decoder: &mut Decoder, attn: &Weights, input: Value) -> Result<Value> {
    let (width, dim) = (decoder.attention_widths().0, decoder.attention.head_dim);
    // Each head's query rows are followed by its gate rows.
    let both = attn.linear("q_proj", 2 * width, decoder.hidden)?;
    let [gate, queries] = [dim, 0].map(|offset| {
        let rows = (0..width).map(|row| row / dim * 2 * dim + offset + row % dim);
        decoder.program.push(Op::Linear(input, select_outputs(&both, rows)))
    });
    let attended = normed_attention(decoder, attn, input, queries)?;
    let gated = decoder.program.push(Op::Gate { input: attended, gate, activation: Activation::Sigmoid });
    decoder.linear(gated, attn, "o_proj", decoder.hidden)
}

pub fn delta_net(decoder: &mut Decoder, net: &Weights, input: Value, activation: Activation) -> Result<Value> {
    let config = decoder.config;
    let (value_heads, key_heads) = config.shared_heads("linear_num_value_heads", "linear_num_key_heads")?;
    let (key_dim, value_dim) = (config.size("linear_key_head_dim")?, config.size("linear_value_head_dim")?);
    let channels = 2 * key_heads * key_dim + value_heads * value_dim;
    let length = config.size("linear_conv_kernel_dim")?;

    // GGUF reorders the value heads.
    let sharing = if net.is_gguf() { KeySharing::Tiled } else { KeySharing::Grouped };
    let (rate, step_bias) = (net.decay_rates(value_heads)?, net.floats("dt_bias", &[value_heads])?);
    let rule = DeltaRule { key_heads, key_dim, value_heads, value_dim, sharing, rate, step_bias };
    let conv = Conv::new(net.floats("conv1d.weight", &[channels, length])?, length);
    // This gain alone is never centred on zero.
    let norm = Norm { group: value_dim, gain: net.floats("norm.weight", &[value_dim])?, epsilon: decoder.epsilon };

    let qkv = decoder.linear(input, net, "in_proj_qkv", channels)?;
    let gate = decoder.linear(input, net, "in_proj_z", value_heads * value_dim)?;
    let step = decoder.linear(input, &net.precise(), "in_proj_a", value_heads)?;
    let write = decoder.linear(input, &net.precise(), "in_proj_b", value_heads)?;
    let qkv = decoder.program.push(Op::Conv(qkv, conv));
    let recalled = decoder.program.push(Op::DeltaRule { qkv, step, write, rule });
    let normed = decoder.program.push(Op::Norm(recalled, norm));
    let gated = decoder.program.push(Op::Gate { input: normed, gate, activation });
    decoder.linear(gated, net, "out_proj", decoder.hidden)
}
