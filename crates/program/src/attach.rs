//! Joins a drafter to its model. The drafter's state lies in the model's own pages and slots, and the model's steps
//! keep it up to date, so caches hold and restore it without knowing of it.

use crate::{Op, Program, Value};

/// How a drafter's passes are used. Each segment starts with the newest token, which the model has not yet run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DraftStyle {
    /// Pass 0 predicts the token after a segment's last. What it yields after the logits is that row's `Op::InputEmbeddings`
    /// when the segment is run again with one more token.
    Chain { vocab_size: usize },
    /// Pass 0 takes `size` tokens, all masks but the first, and predicts the token in each mask's place.
    ///
    /// With `candidates`, only that many of a row's best tokens count, and a vector `h` follows the logits. Pass 1
    /// yields two vectors for any token, and after `p` the candidate `c` gains `sum(first(p) * h * second(c))`.
    Block { vocab_size: usize, size: usize, mask_token: u32, candidates: Option<usize> },
}

impl Program {
    /// Appends as much of `context` as its state depends on. Its `InputEmbeddings` ops stand, in order, for the `hidden_states`.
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

    /// Each op, if state depends on it.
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

    /// Puts off `SelectRows` until after these values, and returns their new names.
    fn keep_all_rows_of(&mut self, values: &[Value]) -> Vec<Value> {
        let Some(&Value(last)) = values.iter().filter(|&&value| self.shape(value).selected).max_by_key(|value| value.0)
        else {
            return values.to_vec();
        };
        let mut renamed: Vec<Value> = Vec::new();
        let mut unselected = Vec::new();
        for (index, op) in std::mem::take(self).ops.into_iter().enumerate() {
            let value = match op {
                Op::SelectRows(input) => renamed[input.0],
                op => self.push(op.with_inputs(|input| renamed[input.0])),
            };
            unselected.push(value);
            renamed.push(if index == last { self.push(Op::SelectRows(value)) } else { value });
        }
        values.iter().map(|value| unselected[value.0]).collect()
    }
}
