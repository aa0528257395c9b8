//! The DFlash and DFlash2 block drafters. A small Qwen3 stack predicts a whole block of mask tokens at once. It attends
//! to the block, and to keys and values projected from the target model's hidden states.

use dewar_formats::{Checkpoint, ModelMetadata, Quant, Result};
use dewar_program::{DraftStyle, DynamicConv, Mask, Op, Program, Reach, Value};

use crate::audit::{self, same_size};
use crate::decoder::Decoder;
use crate::families::qwen3;
use crate::weights::select_outputs;
use crate::{Config, Model, Weights};

pub fn attach(model: &mut Model, drafter: &Checkpoint, quant: Option<Quant>) -> Result<DraftStyle> {
    let (outer, root) = (drafter.settings(), Weights::new(drafter, quant));
    // Related drafters have the same tensors, but read their draft tokens from other rows.
    let kind = outer.get("architectures").and_then(|kinds| kinds[0].as_str());
    if let Some(other) = kind.filter(|kind| !["DFlashDraftModel", "DFlash2DraftModel"].contains(kind)) {
        return Err(outer.error(format!("the drafter `{other}` is not supported")));
    }
    let (mut config, section) = (Config::from_folder(outer, &[], &[])?, outer.section("dflash_config")?);
    config.full_rotary = true;
    audit::check_values(&config, &audit::SWIGLU)?;
    let settings = |key| section.as_ref().filter(|section| section.get(key).is_some()).unwrap_or(outer);
    let size = |key| settings(key).required(key, ModelMetadata::dimension);
    let (vocab_size, hidden, depth) =
        (model.vocab_size, model.for_drafters.embedding.cols(), model.for_drafters.hidden_states.len());
    same_size(drafter, "vocabulary", config.size("vocab_size")?, vocab_size)?;
    same_size(drafter, "width", config.size("hidden_size")?, hidden)?;
    same_size(drafter, "count of layers to read", outer.dimension("num_target_layers")?.unwrap_or(depth), depth)?;
    for key in ["input_embedding_scale", "output_multiplier", "final_logit_softcapping"] {
        if settings(key).number(key)?.is_some_and(|value| value != if key.ends_with("capping") { 0.0 } else { 1.0 }) {
            return Err(outer.error(format!("`{key}` is not supported")));
        }
    }
    let mask_token = settings("mask_token_id").required("mask_token_id", ModelMetadata::integer)?;
    let mask_token = u32::try_from(mask_token).ok().filter(|&token| (token as usize) < vocab_size);
    let mask_token = mask_token.ok_or_else(|| outer.error("`mask_token_id` is outside the vocabulary"))?;
    let masks = masks(&config)?;
    let ids = match settings("target_layer_ids").numbers("target_layer_ids")? {
        Some(ids) => ids,
        None => default_layer_ids(depth, masks.len()),
    };
    let hidden_states =
        ids.iter().map(|&id| model.for_drafters.hidden_states.get(id as usize).copied().filter(|_| id >= 0.0));
    let hidden_states = hidden_states.collect::<Option<Vec<_>>>().filter(|hidden_states| !hidden_states.is_empty());
    let hidden_states = hidden_states
        .ok_or_else(|| outer.error(format!("`target_layer_ids` must name some of the model's {depth} layers")))?;

    same_size(drafter, "width of a layer's output", hidden, model.program.shape(hidden_states[0]).width)?;

    let second_version = root.has("candidate_selector.hidden_projection.weight");
    let conv = second_version.then(|| Ok((size("conv_kernel_size")?, size("conv_group_size")?))).transpose()?;
    if conv.is_some_and(|(_, group)| !hidden.is_multiple_of(group)) {
        return Err(outer.error("`hidden_size` is no multiple of `conv_group_size`"));
    }
    let context = context(Decoder::new(&config, &root)?, &root, hidden_states.len(), masks.len())?;
    let mut decoder = Decoder::new(&config, &root)?;
    let mut stream = decoder.program.push(Op::Embed(model.for_drafters.embedding.clone()));
    for (index, mask) in masks.into_iter().enumerate() {
        let layer = root.at(&format!("layers.{index}"));
        decoder.attention.mask = mask;
        stream =
            sublayer(&mut decoder, stream, &layer, ["input_layernorm", "attention_conv"], conv, |decoder, input| {
                qwen3::ATTENTION.build(decoder, &layer.at("self_attn"), input, None)
            })?;
        let mlp = |decoder: &mut Decoder, input| decoder.mlp(&layer.at("mlp"), input, "intermediate_size");
        stream = sublayer(&mut decoder, stream, &layer, ["post_attention_layernorm", "mlp_conv"], conv, mlp)?;
    }
    let stream = decoder.program.push(Op::SelectRows(stream));
    let state = decoder.norm(stream, &root, "norm", hidden)?;
    let logits = decoder.program.push(Op::Linear(state, model.for_drafters.head.clone()));
    let (mut passes, mut candidates) = (Vec::new(), None);
    if second_version {
        let (selector, rank) = (root.at("candidate_selector").precise(), size("selector_rank")?);
        let projected = decoder.linear(state, &selector, "hidden_projection", rank)?;
        decoder.program.push(Op::Join(vec![logits, projected]));
        passes.push(codebooks(&selector, vocab_size, rank)?);
        candidates = Some(size("selector_top_k")?);
    }
    passes.insert(0, decoder.program);
    let size = settings("block_size").dimension("block_size")?.unwrap_or(16);
    model.program.attach(&context, &hidden_states, passes);
    Ok(DraftStyle::Block { vocab_size, size, mask_token, candidates })
}

/// The default `target_layer_ids`: evenly spaced from the second layer to the third from last.
fn default_layer_ids(depth: usize, count: usize) -> Vec<f64> {
    let place = |index: usize| (1.0 + index as f64 * (depth as f64 - 4.0) / (count - 1) as f64).round_ties_even();
    if count == 1 { vec![(depth / 2) as f64] } else { (0..count).map(place).collect() }
}

/// Each layer's attention mask. Unless `is_causal` is set, sliding layers are causal and full ones are not.
fn masks(config: &Config) -> Result<Vec<Mask>> {
    let (types, causal) =
        (config.settings.texts("layer_types")?.unwrap_or_default(), config.settings.flag("is_causal")?);
    let mask = |index: usize| {
        let slides = types.get(index) == Some(&"sliding_attention");
        let window = slides.then(|| config.size("sliding_window")).transpose()?;
        Ok(Mask { skipped: 0, window, reach: if causal.unwrap_or(slides) { Reach::Causal } else { Reach::Segment } })
    };
    (0..config.size("num_hidden_layers")?).map(mask).collect()
}

/// The graph that fills the drafter's KV cache from the target model's hidden states.
fn context(mut decoder: Decoder, root: &Weights, hidden_states: usize, layers: usize) -> Result<Program> {
    let (hidden, width, shape) = (decoder.hidden, decoder.attention_widths().1, decoder.attention);
    let states = (0..hidden_states).map(|_| decoder.program.push(Op::InputEmbeddings(hidden))).collect();
    let joined = decoder.program.push(Op::Join(states));
    let mixed = decoder.linear(joined, &root.precise(), "fc", hidden)?;
    let input = decoder.norm(mixed, root, "hidden_norm", hidden)?;
    for index in 0..layers {
        let attn = root.at(&format!("layers.{index}.self_attn"));
        let (keys, values) =
            (decoder.linear(input, &attn, "k_proj", width)?, decoder.linear(input, &attn, "v_proj", width)?);
        let keys = decoder.norm(keys, &attn, "k_norm", shape.head_dim)?;
        let keys = decoder.apply_rope(keys);
        decoder.program.push(Op::Store { keys, values, shape });
    }
    Ok(decoder.program)
}

/// A pre-norm residual block around `inner`. DFlash2 adds a dynamic convolution before and after it, and `conv` gives
/// the kernel size and the group size.
fn sublayer(
    decoder: &mut Decoder,
    stream: Value,
    layer: &Weights,
    [norm, conv_name]: [&str; 2],
    conv: Option<(usize, usize)>,
    inner: impl FnOnce(&mut Decoder, Value) -> Result<Value>,
) -> Result<Value> {
    let hidden = decoder.hidden;
    let normed = decoder.norm(stream, layer, norm, hidden)?;
    let update = match conv {
        None => inner(decoder, normed)?,
        Some((length, group)) => {
            let (conv, count) = (layer.at(conv_name).precise(), length * hidden / group);
            let taps = conv.floats("base_kernel", &[2, length, hidden])?;
            let projection = conv.linear("kernel_projection", 2 * count, hidden)?;
            let tap_deltas = [0, count].map(|first| {
                decoder.program.push(Op::Linear(normed, select_outputs(&projection, first..first + count)))
            });
            let dynamic_conv = |input, side: usize| {
                let taps = taps[side * length * hidden..][..length * hidden].to_vec();
                Op::DynamicConv { input, tap_deltas: tap_deltas[side], dynamic_conv: DynamicConv { taps, length } }
            };
            let input = decoder.program.push(dynamic_conv(normed, 0));
            let output = inner(decoder, input)?;
            decoder.program.push(dynamic_conv(output, 1))
        }
    };
    Ok(decoder.program.push(Op::Add(stream, update)))
}

fn codebooks(selector: &Weights, vocab_size: usize, rank: usize) -> Result<Program> {
    let mut program = Program::default();
    let rows = ["predecessor_codebook", "successor_codebook"]
        .into_iter()
        .map(|name| Ok(program.push(Op::Embed(selector.table(name, vocab_size, rank)?))))
        .collect::<Result<_>>()?;
    program.push(Op::Join(rows));
    Ok(program)
}
