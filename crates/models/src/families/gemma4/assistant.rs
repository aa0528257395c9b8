//! Gemma 4's drafter, which transformers calls its assistant: a few narrow layers without keys or values of their own.
//! They attend to what the model's last sliding layer and its last full one have cached, all from one position.

use dewar_formats::{Checkpoint, Container, ModelMetadata, Result};
use dewar_program::{Attention, Mask, Op, Reach, Rope, Value};

use super::{FAMILY, add_normed};

use crate::audit::same_size;
use crate::decoder::Decoder;
use crate::families::gemma3;
use crate::mtp::{Head, HeadPass};
use crate::{Config, Weights};

const MODEL_TYPE: &str = "gemma4_assistant";
const ARCHITECTURE: &str = "gemma4-assistant";

pub fn is_assistant(file: &Checkpoint) -> bool {
    let has = |key, name: &str| file.settings().get(key).is_some_and(|found| found == name);
    has("model_type", MODEL_TYPE) || has("general.architecture", ARCHITECTURE)
}

/// Also returns the width of the model that it was made for.
fn config(source: &Checkpoint) -> Result<(Config, usize)> {
    let size = |key: &str| source.settings().required(key, ModelMetadata::dimension);
    if !is_assistant(source) {
        return Err(source.settings().error("this is no drafter for Gemma 4"));
    }
    if source.container() == Container::Folder {
        return Ok((
            Config::from_folder(source.settings(), FAMILY.aliases, FAMILY.defaults)?,
            size("backbone_hidden_size")?,
        ));
    }
    // GGUF counts all its blocks as a head's.
    let mut config = Config::from_gguf(source, ARCHITECTURE)?;
    config.settings.set("num_hidden_layers", size(&format!("{ARCHITECTURE}.block_count"))?.into());
    Ok((config, size(&format!("{ARCHITECTURE}.embedding_length_out"))?))
}

pub fn build(head: &Head) -> Result<HeadPass> {
    let (Head { model, source, .. }, (config, backbone)) = (head, &config(head.source)?);
    let root = head.weights.clone().named(FAMILY.names, FAMILY.gguf_names);
    same_size(source, "`backbone_hidden_size`", *backbone, model.for_drafters.embedding.cols())?;
    same_size(source, "vocabulary", config.size("vocab_size")?, model.vocab_size)?;
    let (heads, cached) = (config.size("num_attention_heads")?, Vec::from_iter(model.program.attention_layers()));
    let last_of_kind = |slides: bool| {
        let layer = cached.iter().rposition(|(_, shape)| shape.mask.window.is_some() == slides);
        let layer = layer.filter(|&layer| heads.is_multiple_of(cached[layer].1.kv_heads));
        let layer = layer.ok_or_else(|| config.settings.error("the model has no layer whose keys it can read"))?;
        let (shape, reach) = (cached[layer].1, Reach::BeforeSegment);
        Ok((layer, Attention { heads, mask: Mask { reach, ..shape.mask }, ..shape }))
    };
    let kinds = [last_of_kind(false)?, last_of_kind(true)?];
    let mut decoder =
        gemma3::decoder(config, kinds[0].1)?.with_two_ropes(&root, kinds.map(|(_, shape)| shape.head_dim))?;
    let (hidden, body, windows) = (decoder.hidden, root.at("model"), config.windows(|index| index % 6 != 5)?);

    let [embedded, state] = head.inputs(&mut decoder);
    let embedded = decoder.scaled(embedded, (*backbone as f32).sqrt());
    let joined = decoder.program.push(Op::Join(vec![embedded, state]));
    let mut stream = decoder.linear(joined, &root.precise(), "pre_projection", hidden)?;
    for (index, window) in windows.iter().enumerate() {
        let (layer, is_last) = (body.at(&format!("layers.{index}")), index + 1 == windows.len());
        let normed = decoder.norm(stream, &layer, "input_layernorm", hidden)?;
        let attended =
            attend(&mut decoder, &layer.at("self_attn"), normed, kinds[usize::from(window.is_some() && !is_last)])?;
        stream = add_normed(&mut decoder, &layer, stream, (attended, "post_attention_layernorm"))?;
        if is_last {
            stream = decoder.program.push(Op::SelectRows(stream));
        }
        let normed = decoder.norm(stream, &layer, "pre_feedforward_layernorm", hidden)?;
        let update = decoder.mlp_of(&layer.at("mlp"), normed, config.size_at("intermediate_size", index)?)?;
        stream = add_normed(&mut decoder, &layer, stream, (update, "post_feedforward_layernorm"))?;
        stream = decoder.scaled(stream, layer.floats("layer_scalar", &[1])?[0]);
    }
    let normed = decoder.norm(stream, &body, "norm", hidden)?;
    let state = decoder.linear(normed, &root.precise(), "post_projection", *backbone)?;
    // Some have clusters of tokens, to score only a part of the vocabulary. Scoring all of it drafts no worse.
    let (scope, module) = if root.has_module("lm_head") { (&root, "lm_head") } else { (&body, "embed_tokens") };
    let lm_head = Some(scope.precise().linear(module, model.vocab_size, hidden)?);
    Ok(HeadPass { pass: decoder.program, normed, state, lm_head })
}

fn attend(decoder: &mut Decoder, attn: &Weights, input: Value, (layer, shape): (usize, Attention)) -> Result<Value> {
    let queries = decoder.linear(input, attn, "q_proj", shape.heads * shape.head_dim)?;
    let queries = decoder.norm(queries, attn, "q_norm", shape.head_dim)?;
    // Its scores are not scaled, so the op's division is cancelled.
    let queries = decoder.scaled(queries, (shape.head_dim as f32).sqrt());
    let rope = if shape.mask.window.is_some() { &decoder.sliding_rope } else { &decoder.rope };
    let rope = Rope { is_pinned: true, ..rope.clone().expect("it has both") };
    let queries = decoder.program.push(Op::Rope(queries, rope));
    let attended = decoder.program.push(Op::CrossAttention { queries, layer, shape });
    decoder.linear(attended, attn, "o_proj", decoder.hidden)
}
