//! Nemotron-H's MTP head: an attention block and then a MoE block.

use dewar_formats::Result;
use dewar_program::Op;

use crate::families::nemotron_h::{self, Block, block};
use crate::mtp::{Head, HeadPass};

pub fn build(head: &Head) -> Result<HeadPass> {
    let mut decoder = nemotron_h::decoder(head.config)?;
    let ([first, second], hidden) = ([0, 1].map(|index| head.layer("backbone", index)), decoder.hidden);
    let [embedded, before] = head.inputs(&mut decoder);
    let parts = vec![decoder.norm(embedded, &first, "enorm", hidden)?, decoder.norm(before, &first, "hnorm", hidden)?];
    let joined = decoder.program.push(Op::Join(parts));
    let stream = decoder.linear(joined, &first.precise(), "eh_proj", hidden)?;
    let normed = decoder.norm(stream, &first, "norm", hidden)?;
    let stream = block(&mut decoder, Block::Attention, &first, [stream, normed], true)?;
    let normed = match second.is_gguf() {
        true => decoder.norm(stream, &head.outer(), "post_attention_layernorm", hidden)?,
        false => decoder.norm(stream, &second, "norm", hidden)?,
    };
    let stream = block(&mut decoder, Block::Experts, &second, [stream, normed], false)?;
    let state = decoder.norm(stream, &second, "final_layernorm", hidden)?;
    Ok(HeadPass::new(decoder, [state; 2]))
}
