//! A loaded model: its program, its limits, and the hidden states that a drafter may read.

use std::sync::Arc;

use dewar_formats::Matrix;
use dewar_program::{Linear, Program, Task, TextEncoder, Tower, Value};

pub struct Model {
    pub program: Program,
    pub task: Task,
    /// For a model that reads a text both ways, and so all at once.
    pub text_encoder: Option<Arc<TextEncoder>>,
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

impl Model {
    pub(crate) fn new(program: Program, context: usize, task: Task, for_drafters: DrafterInputs) -> Self {
        Self {
            program,
            task,
            text_encoder: None,
            vocab_size: for_drafters.embedding.rows(),
            context,
            tower: None,
            unknown_settings: Vec::new(),
            prefers_f16_kv: false,
            for_drafters,
        }
    }

    /// The width of its hidden states.
    pub fn width(&self) -> usize {
        self.for_drafters.embedding.cols()
    }

    /// The weights of its matrices, with a tied embedding counted once.
    pub fn parameters(&self) -> usize {
        let mut matrices = self.program.matrices();
        matrices.push(&self.for_drafters.embedding);
        let sizes = matrices.into_iter().map(|matrix| (matrix.id(), matrix.rows() * matrix.cols()));
        sizes.collect::<std::collections::HashMap<_, _>>().values().sum()
    }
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
