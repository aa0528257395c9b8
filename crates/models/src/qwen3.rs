//! Qwen3: Llama's stack, with queries and keys normed head by head.

use dewar_formats::Result;
use dewar_program::Value;

use crate::decoder::Decoder;
use crate::{Config, Model, Weights};

pub fn build(config: &Config, root: &Weights) -> Result<Model> {
    Decoder::new(config, root)?.stack(&root.at("model"), root, |decoder, _, layer, input| {
        let attn = layer.at("self_attn");
        let queries = decoder.linear(input, &attn, "q_proj", decoder.attention_widths().0)?;
        let attended = normed_attention(decoder, &attn, input, queries)?;
        decoder.linear(attended, &attn, "o_proj", decoder.hidden)
    })
}

/// From projected queries to the input of `o_proj`.
pub fn normed_attention(decoder: &mut Decoder, attn: &Weights, input: Value, queries: Value) -> Result<Value> {
    let (kv_width, head_dim) = (decoder.attention_widths().1, decoder.attention.head_dim);
    let keys = decoder.linear(input, attn, "k_proj", kv_width)?;
    let values = decoder.linear(input, attn, "v_proj", kv_width)?;
    let queries = decoder.norm(queries, attn, "q_norm", head_dim)?;
    let keys = decoder.norm(keys, attn, "k_norm", head_dim)?;
    Ok(decoder.attend(queries, keys, values))
}
