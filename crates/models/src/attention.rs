//! Grouped-query attention (GQA), with the options in which families differ: RoPE, sliding window, QK norm and sinks.

use dewar_formats::Result;
use dewar_program::{Activation, Indexer, Linear, Op, Rope, Value};

use crate::Weights;
use crate::decoder::Decoder;
use crate::weights::select_outputs;

#[derive(Clone, Copy)]
pub struct SelfAttention {
    /// Without RoPE, the layer has no position encoding (NoPE).
    pub rope: bool,
    /// A sliding window, which includes the query's own token.
    pub window: Option<usize>,
    /// Queries and keys get an RMSNorm for each head.
    pub qk_norm: bool,
    /// `q_proj` also yields a sigmoid gate on the result.
    pub output_gate: bool,
    /// Each head has a learned attention sink.
    pub sinks: bool,
    /// Takes the place of `1 / sqrt(head_dim)`.
    pub scale: Option<f32>,
}

impl SelfAttention {
    /// Plain GQA with RoPE, as in Llama.
    pub const PLAIN: Self =
        Self { rope: true, window: None, qk_norm: false, output_gate: false, sinks: false, scale: None };

    /// With `top_blocks` from an indexer, the attention is sparse.
    pub fn build(
        self,
        decoder: &mut Decoder,
        attn: &Weights,
        input: Value,
        top_blocks: Option<(Value, Indexer)>,
    ) -> Result<Value> {
        let (mut shape, (query_width, kv_width)) = (decoder.attention, decoder.attention_widths());
        let (dim, hidden) = (shape.head_dim, decoder.hidden);
        shape.mask.window = self.window.or(shape.mask.window);
        let paired = decoder.rope.clone().filter(|_| decoder.config.interleaved_rope);
        let rotary = |module, width| -> Result<Linear> {
            let stored = attn.linear(module, width, hidden)?;
            Ok(paired.as_ref().map(|rope| separate_pairs(&stored, rope)).unwrap_or(stored))
        };
        let mut project = |linear| decoder.program.push(Op::Linear(input, linear));
        let (gate, mut queries) = if self.output_gate {
            // Each head's query rows are followed by its gate rows.
            let both = attn.linear("q_proj", 2 * query_width, hidden)?;
            let rows = |offset| (0..query_width).map(move |row| row / dim * 2 * dim + offset + row % dim);
            (Some(project(select_outputs(&both, rows(dim)))), project(select_outputs(&both, rows(0))))
        } else {
            (None, project(rotary("q_proj", query_width)?))
        };
        let (mut keys, values) =
            (project(rotary("k_proj", kv_width)?), project(attn.linear("v_proj", kv_width, hidden)?));
        if self.qk_norm {
            (queries, keys) = (decoder.norm(queries, attn, "q_norm", dim)?, decoder.norm(keys, attn, "k_norm", dim)?);
        }
        if let Some(scale) = self.scale {
            // The op always divides by `sqrt(head_dim)`, so that is cancelled here.
            queries = decoder.scaled(queries, scale * (dim as f32).sqrt());
        }
        if self.rope {
            (queries, keys) = (decoder.apply_rope(queries), decoder.apply_rope(keys));
        }
        let sinks = self.sinks.then(|| attn.floats("sinks", &[shape.heads])).transpose()?;
        let mut attended = decoder.program.push(Op::Attention { queries, keys, values, shape, sinks, top_blocks });
        if let Some(gate) = gate {
            attended = decoder.program.push(Op::Gate { input: attended, gate, activation: Activation::Sigmoid });
        }
        decoder.linear(attended, attn, "o_proj", hidden)
    }
}

/// Undoes GGUF's permutation of Q and K, which interleaves the rows of each RoPE pair. The op needs NeoX order.
fn separate_pairs(stored: &Linear, rope: &Rope) -> Linear {
    let pairs = rope.frequencies.len();
    let source = |row: usize| {
        let column = row % rope.head_dim;
        if column < 2 * pairs { row - column + 2 * (column % pairs) + column / pairs } else { row }
    };
    select_outputs(stored, (0..stored.weight.rows()).map(source))
}
