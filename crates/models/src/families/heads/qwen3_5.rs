//! Qwen3.5's MTP head: one layer of gated attention, with a dense or MoE feed-forward block like its model's.

use dewar_formats::Result;
use dewar_program::Op;

use crate::audit::same_size;
use crate::decoder::{Decoder, mean};
use crate::families::{qwen3_5, qwen3_5_moe};
use crate::layer::{FeedForward, Layer};
use crate::mtp::{Head, HeadPass, prefix};
use crate::{Config, Weights};

const INPUT_NORMS: [&str; 2] = ["pre_fc_norm_embedding", "pre_fc_norm_hidden"];
const LAYER_NORMS: [(&str, &str); 4] =
    [("", "input_layernorm"), ("", "post_attention_layernorm"), ("self_attn.", "q_norm"), ("self_attn.", "k_norm")];
/// In published heads, the input norm's mean weight is under -0.5 when zero-centred, and over 0.25 once 1 is added.
const LEAST_SHIFTED_MEAN: f32 = 0.15;
/// Old oQ packs did not add 1 to some norm weights. Their mean is then at least this far below that of the model's
/// norms.
const REPAIR_MARGIN: f32 = 0.4;

pub fn dense(head: &Head) -> Result<HeadPass> {
    build(head, FeedForward::Mlp)
}

pub fn with_experts(head: &Head) -> Result<HeadPass> {
    build(head, FeedForward::Experts(qwen3_5_moe::MOE))
}

fn build(head: &Head, feed_forward: FeedForward) -> Result<HeadPass> {
    let (Head { config, root, source, .. }, outer, layer) = (head, head.outer(), head.layer("model", 0));
    let mut decoder = Decoder::new(config, root)?;
    let hidden = decoder.hidden;
    if let Some(&[width]) = outer.shape("norm.weight") {
        same_size(source, "width", width, hidden)?;
    }
    let input_weight = mean(&outer.floats("pre_fc_norm_embedding.weight", &[hidden])?);
    let is_official = head.is_own && qwen3_5::norm_weight_offset(config, root)? == 1.0;
    if is_official || !outer.is_gguf() && input_weight < LEAST_SHIFTED_MEAN {
        decoder.norm_weight_offset = 1.0;
    } else if prefix(source).is_some_and(|prefix| !prefix.is_empty()) {
        decoder.repairs = repairs(config, root, head.model.for_drafters.hidden_states.len())?;
    }

    let parts = head.inputs(&mut decoder).into_iter().zip(INPUT_NORMS);
    let parts = parts.map(|(part, norm)| decoder.norm(part, &outer, norm, hidden)).collect::<Result<_>>()?;
    let joined = decoder.program.push(Op::Join(parts));
    let stream = decoder.linear(joined, &outer.precise(), "fc", hidden)?;
    let stream =
        Layer { feed_forward, ..Layer::attending(qwen3_5::ATTENTION) }.build(&mut decoder, &layer, stream, true)?;
    let state = decoder.norm(stream, &outer, "norm", hidden)?;
    Ok(HeadPass::new(decoder, [state; 2]))
}

/// Each norm of the head, with the mean weight below which it must still be zero-centred.
fn repairs(config: &Config, root: &Weights, layers: usize) -> Result<Vec<(&'static str, f32)>> {
    let (body, offset) = (root.text_model().0, qwen3_5::norm_weight_offset(config, root)?);
    let least = |names: &mut dyn Iterator<Item = String>| -> Result<f32> {
        let weights = names.filter_map(|name| Some(body.floats(&name, body.shape(&name)?)));
        let means = weights.map(|weights| Ok(mean(&weights?))).collect::<Result<Vec<_>>>()?;
        Ok(mean(&means) + offset - REPAIR_MARGIN)
    };
    let mut repairs = INPUT_NORMS.map(|norm| (norm, 0.0)).to_vec();
    repairs.push(("norm", least(&mut ["norm.weight".into()].into_iter())?));
    for (scope, norm) in LAYER_NORMS {
        repairs.push((norm, least(&mut (0..layers).map(|layer| format!("layers.{layer}.{scope}{norm}.weight")))?));
    }
    Ok(repairs)
}
