//! Attaches a drafter for speculative decoding to its target model. The drafter's state lives in the model's KV pages
//! and recurrent-state slots, and the model's steps update it, so the caches store and restore it with no extra code.

use std::sync::Arc;

use crate::{Op, Program, ShortHead, Value};

/// How a drafter's passes are used. Each segment starts with the newest token, which the model has not yet run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DraftStyle {
    /// Autoregressive drafting, by an MTP head or a draft model. Pass 0 predicts the token after a segment's last. Any
    /// columns after the logits are a hidden state, which is fed back as `Op::InputEmbeddings` for the next draft
    /// token.
    Chain { vocab_size: usize },
    /// Block drafting (DFlash). Pass 0 takes `size` tokens, all masks but the first, and predicts the token at each
    /// mask.
    ///
    /// With `candidates`, only that many of a row's best tokens count, and a vector `h` follows the logits. Pass 1
    /// yields two vectors for any token, and after `p` the candidate `c` has its score raised by
    /// `sum(first(p) * h * second(c))`.
    Block { vocab_size: usize, size: usize, mask_token: u32, candidates: Option<usize> },
}

impl Program {
    /// Adds a last pass. It writes no state, so it is no part of the fingerprint.
    pub fn attach_short_head(&mut self, pass: Program, tokens: Arc<[u32]>) {
        assert!(self.short_head.is_none() && tokens.is_sorted());
        self.short_head = Some(ShortHead { pass: self.passes.len(), tokens });
        self.passes.push(pass);
    }

    pub fn short_head(&self) -> Option<&ShortHead> {
        self.short_head.as_ref()
    }

    /// Appends the ops of `context` that the drafter's state depends on. Its `InputEmbeddings` ops are replaced, in
    /// order, by the model's `hidden_states`.
    pub fn attach(&mut self, context: &Program, hidden_states: &[Value], passes: Vec<Program>) {
        let mut hidden_states = self.keep_all_rows_of(hidden_states).into_iter();
        self.drafter_start = Some(self.ops.len());
        let mut renamed = Vec::new();
        for op in context.state_ops() {
            let value = op.map(|op| match op {
                Op::InputEmbeddings(_) => hidden_states.next().expect("each has a hidden state"),
                op => self.push(op.with_inputs(|input| Option::expect(renamed[input.0], "inputs are kept"))),
            });
            renamed.push(value);
        }
        self.passes = passes;
    }

    /// Dead-code elimination: keeps only the ops that state depends on. Attention whose result is unused becomes
    /// `Store`.
    fn state_ops(&self) -> Vec<Option<Op>> {
        let (mut read, mut kept) = (vec![false; self.ops.len()], vec![None; self.ops.len()]);
        for (index, op) in self.ops.iter().enumerate().rev() {
            kept[index] = match *op {
                Op::Attention { keys, values, shape, .. } if !read[index] => Some(Op::Store { keys, values, shape }),
                _ => (read[index] || op.has_state()).then(|| op.clone()),
            };
            kept[index].iter().flat_map(Op::inputs).for_each(|input| read[input.0] = true);
        }
        kept
    }

    /// Moves `SelectRows` after these values, so that they have every row. Returns the values' new ids.
    fn keep_all_rows_of(&mut self, values: &[Value]) -> Vec<Value> {
        let Some(&Value(last)) = values.iter().filter(|&&value| self.shape(value).selected).max_by_key(|value| value.0)
        else {
            return values.to_vec();
        };
        let mut unselected = Vec::new();
        *self = self.rewritten(|new, Value(index), renamed| {
            let value = match &self.ops[index] {
                Op::SelectRows(input) => renamed[input.0],
                op => new.push(op.clone().with_inputs(|input| renamed[input.0])),
            };
            unselected.push(value);
            if index == last { new.push(Op::SelectRows(value)) } else { value }
        });
        values.iter().map(|value| unselected[value.0]).collect()
    }
}
