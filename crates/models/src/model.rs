//! A loaded model: its program, its limits, and the hidden states that a drafter may read.

use dewar_formats::Matrix;
use dewar_program::{Linear, Program, Tower, Value};

pub struct Model {
    pub program: Program,
    pub vocab_size: usize,
    /// The longest sequence that the model was made for.
    pub context: usize,
    /// The vision encoder. `load` leaves it `None`, and `vision::load` builds it.
    pub tower: Option<Tower>,
    /// Keys of `config.json` that nothing read, and whose names do not suggest that they change the arithmetic.
    pub unknown_settings: Vec<String>,
    /// See `Family::prefers_f16_kv`.
    pub prefers_f16_kv: bool,
    pub(crate) for_drafters: DrafterInputs,
}

/// What a drafter may use of its target model: the embedding, the LM head and the hidden-state outputs.
pub struct DrafterInputs {
    pub embedding: Matrix,
    pub head: Linear,
    /// Each layer's output.
    pub hidden_states: Vec<Value>,
    /// The final hidden state, which an MTP head reads.
    pub mtp_state: Value,
}
