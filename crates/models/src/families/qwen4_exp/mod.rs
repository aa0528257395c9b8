//! Qwen3.8-Flash-Next: Qwen3.5 MoE with hyper-connections (several residual streams), sparse attention with an indexer,
//! and n-gram embeddings. Qwen4 is the same, and its dense models have plain MLPs and no n-grams.

mod ngrams;

use dewar_formats::Result;
use dewar_program::{Activation, Conv, Function, Indexer, Op, PAGE_TOKENS, Rope, Value};

use super::{heads, qwen3_5, qwen3_5_moe};
use crate::decoder::Decoder;
use crate::delta_net::delta_net;
use crate::weights::select_outputs;
use crate::{Config, Family, Model, Weights};

pub const FAMILY: Family = Family {
    head: Some(heads::qwen4_exp::build),
    tower: qwen3_5::FAMILY.tower,
    assumes: &[
        ("attn_output_gate", "true"),
        ("output_gate_type", "sigmoid|swish|silu"),
        ("indexer_kv_heads", "1"),
        ("mlp_only_layers", "[]"),
        ("expert_gating_func", "1"),
    ],
    #[rustfmt::skip]
    ignored_settings: &[
        "full_attention_interval", "intermediate_size", "vision_config", "language_model_only", "number_of_conv_states",
        "mtp",
        // The n-gram table's own tensors say the same, if there is one.
        "*ngram*", "ple_*", "seed",
    ],
    ignored_tensors: qwen3_5::FAMILY.ignored_tensors,
    ..Family::new(
        &["qwen4_exp", "qwen4_exp_text", "qwen4", "qwen4_text", "qwen4_moe", "qwen4_moe_text"],
        &["qwen4exp"],
        build,
    )
};

fn build(config: &Config, root: &Weights) -> Result<Model> {
    let ((body, outer), attends) = (root.text_model(), qwen3_5::attention_layers(config)?);
    let mut decoder = Decoder::new(config, root)?;
    decoder.norm_weight_offset = norm_weight_offset(root);
    let with_ngrams = config.settings.numbers("ple_layer_ids")?.unwrap_or_default();
    let (embedding, embedded) = decoder.embed(&body, "embed_tokens")?;
    let mut streams = decoder.program.push(Op::Join(vec![embedded; config.size("hc_count")?]));
    let mut outputs = Vec::new();
    for (index, &has_attention) in attends.iter().enumerate() {
        let weights = body.at(&format!("layers.{index}"));
        decoder.program.mark_layer_edge();
        if let Some(table) = with_ngrams.iter().position(|&id| id == (index + 1) as f64) {
            streams = ngrams::inject(&mut decoder, root, &weights.at("ple"), table, streams)?;
        }
        streams = layer(&mut decoder, &weights, streams, has_attention, index + 1 == attends.len())?;
        outputs.push(streams);
    }
    decoder.program.mark_layer_edge();
    let mixed = mix(&mut decoder, &body.at("hyper_connection_mixer"), streams, false)?.0;
    decoder.finish(&outer, embedding, outputs, [mixed, streams])
}

/// The norm weights are zero-centred, except in GGUF and in the MLX layout that fuses the hyper-connection's two
/// projections. Those have 1 added already.
pub fn norm_weight_offset(root: &Weights) -> f32 {
    let is_apart = root.text_model().0.has_module("layers.0.attn_hyper_connection.block_inject_weight");
    if is_apart && !root.is_gguf() { 1.0 } else { 0.0 }
}

pub fn layer(decoder: &mut Decoder, layer: &Weights, streams: Value, attends: bool, is_last: bool) -> Result<Value> {
    let mut streams = sublayer(decoder, &layer.at("attn_hyper_connection"), streams, |decoder, input| match attends {
        true => {
            let top_blocks = select_blocks(decoder, &layer.at("self_attn.indexer"), input)?;
            qwen3_5::ATTENTION.build(decoder, &layer.at("self_attn"), input, Some(top_blocks))
        }
        false => {
            // GGUF has no key for it.
            let is_sigmoid = layer.is_gguf() || decoder.config.settings.text("output_gate_type")? == Some("sigmoid");
            delta_net(
                decoder,
                &layer.at("linear_attn"),
                input,
                if is_sigmoid { Activation::Sigmoid } else { Activation::Silu },
            )
        }
    })?;
    if is_last {
        streams = decoder.program.push(Op::SelectRows(streams));
    }
    sublayer(decoder, &layer.at("mlp_hyper_connection"), streams, |decoder, input| {
        match decoder.config.settings.get("num_experts") {
            Some(_) => qwen3_5_moe::MOE.build(decoder, &layer.at("mlp"), input),
            None => decoder.mlp(&layer.at("mlp"), input, "intermediate_size"),
        }
    })
}

fn sublayer(
    decoder: &mut Decoder,
    connection: &Weights,
    streams: Value,
    inner: impl FnOnce(&mut Decoder, Value) -> Result<Value>,
) -> Result<Value> {
    let (input, shares) = mix(decoder, connection, streams, true)?;
    let output = inner(decoder, input)?;
    let update = decoder.apply(&[output, shares.expect("they were asked for")], Function::BroadcastMul);
    Ok(decoder.program.push(Op::Add(streams, update)))
}

/// The hyper-connection: mixes the residual streams into a sublayer's input. With `injects`, it also returns the
/// weights with which the sublayer's output is added to each stream.
pub fn mix(
    decoder: &mut Decoder,
    connection: &Weights,
    streams: Value,
    injects: bool,
) -> Result<(Value, Option<Value>)> {
    let (connection, count, rank) =
        (connection.precise(), decoder.config.size("hc_count")?, decoder.config.size("hc_lowrank")?);
    let (normed, width) = (decoder.norm_in_parts(streams, &connection, "hc_norm", count)?, count * decoder.hidden);
    let (low, shares) = if injects && !connection.has_module("block_inject_weight") && !connection.is_gguf() {
        let both = connection.linear("input_mix_weight_down", rank + count, width)?;
        let [low, shares] = [0..rank, rank..rank + count]
            .map(|rows| decoder.program.push(Op::Linear(normed, select_outputs(&both, rows))));
        (low, Some(shares))
    } else {
        let low = decoder.linear(normed, &connection, "input_mix_weight_down", rank)?;
        (low, injects.then(|| decoder.linear(normed, &connection, "block_inject_weight", count)).transpose()?)
    };
    let before = 1.0 / count as f32;
    let shares = shares.map(|shares| {
        decoder.apply(&[shares], Function::Activate { before, activation: Activation::Sigmoid, after: 2.0 })
    });
    let low = decoder.apply(&[low], Function::Activate { before, activation: Activation::Silu, after: 1.0 });
    let gate = decoder.linear(low, &connection, "input_mix_weight_up", width)?;
    let gated = decoder.program.push(Op::Gate { input: normed, gate, activation: Activation::Sigmoid });
    Ok((decoder.apply(&[gated], Function::Mean { parts: count }), shares))
}

fn select_blocks(decoder: &mut Decoder, indexer: &Weights, input: Value) -> Result<(Value, Indexer)> {
    let (config, indexer) = (decoder.config, indexer.precise());
    let (dim, block) = (config.size("indexer_head_dim")?, config.size("indexer_compress_ratio")?);
    let (width, budget) = (config.size("indexer_n_heads")? * dim, config.size("indexer_budget")? / block);
    let rope = decoder.rope.clone().expect("the family has RoPE");
    if !PAGE_TOKENS.is_multiple_of(block) || budget == 0 || 2 * rope.frequencies.len() > dim {
        return Err(config
            .settings
            .error(format!("an indexer of {budget} blocks of {block} tokens, with keys of {dim}, is not supported")));
    }
    let [queries, keys] = if indexer.is_gguf() {
        [decoder.linear(input, &indexer, "q_proj", width)?, decoder.linear(input, &indexer, "k_proj", dim)?]
    } else {
        let both = indexer.linear("index_qk_proj", width + dim, decoder.hidden)?;
        [0..width, width..width + dim].map(|rows| decoder.program.push(Op::Linear(input, select_outputs(&both, rows))))
    };
    // A block's key is the mean of its tokens' keys, with RoPE at the block's first position. A convolution computes
    // that mean at every token, and the indexer uses those that end a block.
    let mean = Conv { silu: false, ..Conv::new(vec![1.0 / block as f32; dim * block], block) };
    let keys = decoder.program.push(Op::Conv(keys, mean));
    let mut apply_rope = |value, norm, lag| -> Result<Value> {
        let normed = decoder.norm(value, &indexer, norm, dim)?;
        Ok(decoder.program.push(Op::Rope(normed, Rope { head_dim: dim, lag, ..rope.clone() })))
    };
    let (queries, keys) = (apply_rope(queries, "q_layernorm", 0)?, apply_rope(keys, "k_layernorm", block - 1)?);
    let shape = Indexer { dim, block, budget, skipped: decoder.attention.mask.skipped };
    Ok((decoder.program.push(Op::Indexer { queries, keys, indexer: shape }), shape))
}
