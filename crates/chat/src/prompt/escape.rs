//! Escapes special tokens in text from outside. Only the template and Dewar's own markup can write a control token.

use serde_json::Value;

use crate::tokenizer::ESCAPE_MARK;
use crate::{Call, Chat, Message};

/// Some templates act on these wherever they stand in a message, and cut them out.
const SWITCH_WORDS: [&str; 3] = ["/think", "/no_think", "/system_override"];

impl Chat {
    pub(super) fn escape_message(&self, message: &Message) -> Message {
        let call = |call: &Call| Call {
            id: self.tokenizer.escape_special(&call.id),
            name: self.tokenizer.escape_name(&call.name),
            arguments: call.arguments.iter().map(|(key, value)| self.escape_field(key, value, true)).collect(),
        };
        Message {
            role: message.role,
            content: self.escape_text(&message.content),
            reasoning: self.tokenizer.escape_special(&message.reasoning),
            calls: message.calls.iter().map(call).collect(),
            call_id: message.call_id.as_deref().map(|id| self.tokenizer.escape_special(id)),
        }
    }

    /// A switch counts only as a word of its own, and not as a part of `src/thinking.rs`.
    fn escape_text(&self, text: &str) -> String {
        let mut text = self.tokenizer.escape_special(text);
        for word in SWITCH_WORDS.into_iter().filter(|_| self.caps.has_switch_words) {
            let is_part = |at: &usize| {
                let after = text[at + word.len()..].trim_start_matches(['.', ',', '!']);
                [text[..*at].chars().next_back(), after.chars().next()]
                    .into_iter()
                    .flatten()
                    .any(|next| !next.is_whitespace())
            };
            let cuts = text.match_indices(word).map(|(at, _)| at).filter(is_part).map(|at| at + 1);
            let bounds: Vec<_> = [0].into_iter().chain(cuts).chain([text.len()]).collect();
            text = bounds.windows(2).map(|pair| &text[pair[0]..pair[1]]).collect::<Vec<_>>().join(ESCAPE_MARK);
        }
        text
    }

    pub(super) fn escape_special(&self, value: &Value, keys_are_names: bool) -> Value {
        match value {
            Value::String(text) => self.tokenizer.escape_special(text).into(),
            Value::Array(items) => items.iter().map(|item| self.escape_special(item, keys_are_names)).collect(),
            Value::Object(fields) => {
                fields.iter().map(|(key, item)| self.escape_field(key, item, keys_are_names)).collect()
            }
            other => other.clone(),
        }
    }

    pub(super) fn escape_field(&self, key: &str, item: &Value, keys_are_names: bool) -> (String, Value) {
        let item = match item {
            Value::String(name) if key == "name" => self.tokenizer.escape_name(name).into(),
            _ => self.escape_special(item, keys_are_names || key == "parameters"),
        };
        (if keys_are_names { self.tokenizer.escape_name(key) } else { self.tokenizer.escape_special(key) }, item)
    }
}
