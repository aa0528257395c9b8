//! What multi-token prediction (MTP, or NextN) heads share. A head predicts the next token from a token's embedding and
//! the hidden state of the position before it.

use dewar_formats::{Checkpoint, Result};
use dewar_program::{Linear, Op, Program, Value};

use crate::decoder::Decoder;
use crate::{Config, Model, Weights};

/// The tensor prefix in official releases, oQ packs, text-only exports, and a head that is stored alone.
const PREFIXES: [&str; 4] = ["mtp.", "language_model.mtp.", "model.mtp.", ""];

/// What a family needs to build its head.
pub struct Head<'a> {
    pub config: &'a Config,
    pub model: &'a Model,
    /// The model's tensors.
    pub root: Weights<'a>,
    pub source: &'a Checkpoint,
    /// The head's tensors. In GGUF they are one more layer's.
    pub weights: Weights<'a>,
    /// Whether they are stored with the model's.
    pub is_own: bool,
}

/// A head's graph, without its LM head.
pub struct HeadPass {
    pub pass: Program,
    /// The input of the LM head, and the hidden state for the next draft token.
    pub normed: Value,
    pub state: Value,
    /// `None` if it has the model's.
    pub lm_head: Option<Linear>,
}

impl HeadPass {
    pub fn new(decoder: Decoder, [normed, state]: [Value; 2]) -> Self {
        Self { pass: decoder.program, normed, state, lm_head: None }
    }
}

pub type Build = fn(&Head) -> Result<HeadPass>;

impl<'a> Head<'a> {
    /// In GGUF, a head's layers are folded into one, which is under `scope`.
    pub fn layer(&self, scope: &str, index: usize) -> Weights<'a> {
        match self.weights.is_gguf() {
            true => self.weights.at(&format!("{scope}.layers.{}", self.model.for_drafters.hidden_states.len())),
            false => self.weights.at(&format!("layers.{index}")),
        }
    }

    /// The Qwen heads' tensors outside their layer.
    pub fn outer(&self) -> Weights<'a> {
        if self.weights.is_gguf() { self.layer("model", 0) } else { self.weights.clone() }
    }

    /// Each token's embedding, and the previous position's hidden state. In the model's steps these are the model's
    /// hidden states. When drafting, the head's own replace them after the first row.
    pub fn inputs(&self, decoder: &mut Decoder) -> [Value; 2] {
        // The first token has no state before it.
        decoder.attention.mask.skipped = 1;
        let embedded = decoder.program.push(Op::Embed(self.model.for_drafters.embedding.clone()));
        let states = decoder
            .program
            .push(Op::InputEmbeddings(self.model.program.shape(self.model.for_drafters.mtp_state).width));
        [embedded, decoder.program.push(Op::TokenShift(states))]
    }
}

/// How the names of a head's tensors start, in its model's folder.
pub fn scopes() -> Vec<String> {
    PREFIXES.into_iter().filter(|prefix| !prefix.is_empty()).map(Into::into).collect()
}

pub fn prefix(source: &Checkpoint) -> Option<&'static str> {
    let is_used = |prefix: &&str| match *prefix {
        "" => ["pre_fc_norm_hidden", "layers.0.hnorm"].iter().any(|norm| source.has_module(norm)),
        _ => source.names().any(|name| name.starts_with(prefix)),
    };
    PREFIXES.into_iter().find(is_used)
}

/// Whether the checkpoint has any MTP tensors. The config is no evidence: converters drop the head but keep its keys.
pub fn has_head(source: &Checkpoint) -> bool {
    prefix(source).is_some() || source.names().any(|name| name.contains(".nextn."))
}
