//! Flash-Next's MTP head, which reads the residual streams before the final hyper-connection mixer. Each stream is
//! normalized separately, as in transformers, exllamav3 and llama.cpp; mlx-vlm normalizes them together.

use dewar_formats::Result;
use dewar_program::{Function, Op};

use crate::decoder::Decoder;
use crate::families::qwen4_exp::{layer, mix, norm_weight_offset};
use crate::mtp::{Head, HeadPass};

pub fn build(head: &Head) -> Result<HeadPass> {
    let (mut decoder, outer) = (Decoder::new(head.config, &head.root)?, head.outer().precise());
    decoder.norm_weight_offset = if head.is_own { norm_weight_offset(&head.root) } else { f32::from(!outer.is_gguf()) };
    let (hidden, count) = (decoder.hidden, head.config.size("hc_count")?);
    let [embedded, before] = head.inputs(&mut decoder);
    let embedded = decoder.norm(embedded, &outer, "pre_fc_norm_embedding", hidden)?;
    let before = decoder.norm_in_parts(before, &outer, "pre_fc_norm_hidden", count)?;
    // GGUF joins the two projections into one.
    let projected = (!outer.is_gguf()).then(|| decoder.linear(embedded, &outer, "fc_embedding", hidden)).transpose()?;
    let stream = |index: usize| {
        let state = decoder.apply(&[before], Function::Columns(index * hidden..(index + 1) * hidden));
        let Some(projected) = projected else {
            let joined = decoder.program.push(Op::Join(vec![embedded, state]));
            return decoder.linear(joined, &outer, "fc", hidden);
        };
        let state = decoder.linear(state, &outer, "fc_hidden", hidden)?;
        Ok(decoder.program.push(Op::Add(projected, state)))
    };
    let streams = (0..count).map(stream).collect::<Result<_>>()?;
    let streams = decoder.program.push(Op::Join(streams));
    let streams = layer(&mut decoder, &head.layer("model", 0), streams, true, true)?;
    let mixed = mix(&mut decoder, &outer.at("hyper_connection_mixer"), streams, false)?.0;
    Ok(HeadPass::new(decoder, [mixed, streams]))
}
