//! Llama, and the models that share its architecture, such as SmolLM2.

use dewar_formats::Result;
use dewar_program::{Linear, Op, Rope};

use crate::decoder::Decoder;
use crate::weights::select_outputs;
use crate::{Config, Model, Weights};

pub fn build(config: &Config, root: &Weights) -> Result<Model> {
    Decoder::new(config, root)?.stack(&root.at("model"), root, |decoder, _, layer, input| {
        let attn = layer.at("self_attn");
        let (query_width, kv_width) = decoder.attention_widths();
        let mut turned = |module, width| -> Result<_> {
            let stored = attn.linear(module, width, decoder.hidden)?;
            let linear = decoder
                .rope
                .as_ref()
                .filter(|_| attn.is_gguf())
                .map(|rope| separate_pairs(&stored, rope))
                .unwrap_or(stored);
            Ok(decoder.program.push(Op::Linear(input, linear)))
        };
        let (queries, keys) = (turned("q_proj", query_width)?, turned("k_proj", kv_width)?);
        let values = decoder.linear(input, &attn, "v_proj", kv_width)?;
        let attended = decoder.attend(queries, keys, values);
        decoder.linear(attended, &attn, "o_proj", decoder.hidden)
    })
}

/// GGUF stores the two rows of a rotary pair side by side. This moves them apart again.
fn separate_pairs(stored: &Linear, rope: &Rope) -> Linear {
    let pairs = rope.frequencies.len();
    let source = |row: usize| {
        let column = row % rope.head_dim;
        if column < 2 * pairs { row - column + 2 * (column % pairs) + column / pairs } else { row }
    };
    select_outputs(stored, (0..stored.weight.rows()).map(source))
}
