//! Gives each stretch of a message's text the log-probabilities of the tokens that spelled it. Text lags behind its
//! tokens, and those of reasoning, tags and calls belong to no message.

use std::collections::VecDeque;

use dewar_chat::{Part, Tokenizer};
use serde_json::Value;

use crate::generation::Token;
use crate::openai::logprob_entry;

#[derive(Default)]
pub struct Logprobs {
    /// The bytes that no part has accounted for yet, and their tokens, each with its count of them.
    unshown: Vec<u8>,
    tokens: VecDeque<(usize, Option<Value>)>,
}

impl Logprobs {
    pub fn add(&mut self, tokenizer: &Tokenizer, token: &Token) {
        let Some(entry) = logprob_entry(tokenizer, token) else { return };
        let bytes = tokenizer.bytes(token.id);
        self.tokens.push_back((bytes.len(), Some(entry)));
        self.unshown.extend(bytes);
    }

    /// A token that lies in two parts goes with the first text.
    pub fn take(&mut self, part: &Part) -> Vec<Value> {
        let place = match part {
            Part::Text(text) | Part::Reasoning(text) => {
                memchr::memmem::rfind(&self.unshown, text.as_bytes()).map(|start| start..start + text.len())
            }
            Part::Call(_) | Part::Arguments(_) => None,
        };
        let (place, mut at, mut entries) = (place.unwrap_or(0..self.unshown.len()), 0, Vec::new());
        while let Some((len, entry)) = self.tokens.front_mut().filter(|_| at < place.end) {
            if at + *len > place.start && matches!(part, Part::Text(_)) {
                entries.extend(entry.take());
            }
            let used = (place.end - at).min(*len);
            (at, *len) = (at + used, *len - used);
            if *len == 0 {
                self.tokens.pop_front();
            }
        }
        self.unshown.drain(..place.end);
        entries
    }
}
