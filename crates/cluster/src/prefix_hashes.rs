//! Prefix hashes for cache-aware routing. They tell which peer has seen a conversation's prefix, without its tokenizer.

use std::collections::{HashSet, VecDeque};

use serde_json::{Map, Value};

/// A request carries at most `SENT` hashes. Its peer remembers the last `KEPT`, since an agent may rewrite its last
/// message.
const SENT: usize = 256;
const KEPT: usize = 4;
const REMEMBERED: usize = 1 << 14;
/// A plain prompt gets a hash after each run of this many bytes or tokens.
const RUN: usize = 64;

/// Hashes of ever longer prefixes of a request.
#[derive(Default)]
pub struct PrefixHashes(Vec<u64>);

/// Only the words count, since clients move cache hints and change a message's shape from turn to turn.
fn feed(hasher: &mut blake3::Hasher, value: &Value) {
    match value {
        Value::String(text) => _ = hasher.update(text.as_bytes()),
        Value::Number(number) => _ = hasher.update(&number.as_u64().unwrap_or(0).to_le_bytes()),
        Value::Array(items) => items.iter().for_each(|item| feed(hasher, item)),
        Value::Object(fields) => {
            let words = fields.iter().filter(|(name, _)| !["type", "cache_control"].contains(&name.as_str()));
            words.for_each(|(_, value)| feed(hasher, value));
        }
        Value::Null | Value::Bool(_) => {}
    }
}

impl PrefixHashes {
    pub fn of(request: &Map<String, Value>) -> Self {
        let (mut hasher, mut hashes) = (blake3::Hasher::new(), Vec::new());
        let field = |name| request.get(name).unwrap_or(&Value::Null);
        ["cache_salt", "system", "instructions"].into_iter().for_each(|name| feed(&mut hasher, field(name)));
        let mut hash = |hasher: &blake3::Hasher| {
            hashes.push(u64::from_le_bytes(*hasher.finalize().as_bytes().first_chunk().expect("it has 32 bytes")));
        };
        for value in ["messages", "input", "prompt"].map(field) {
            match value {
                Value::String(text) => text.as_bytes().chunks_exact(RUN).for_each(|run| hash(hasher.update(run))),
                Value::Array(items) => {
                    for (index, item) in items.iter().enumerate() {
                        feed(&mut hasher, item);
                        // Conversations that share no more than a system text should spread out.
                        let is_shared = item["role"] == "system" || item["role"] == "developer";
                        if !is_shared && (!item.is_number() || index % RUN == RUN - 1) {
                            hash(&hasher);
                        }
                    }
                }
                _ => {}
            }
        }
        Self(hashes.split_off(hashes.len().saturating_sub(SENT)))
    }

    pub fn to_header(&self) -> String {
        self.0.iter().map(|hash| format!("{hash:x}")).collect::<Vec<_>>().join(",")
    }

    pub fn from_header(text: &str) -> Self {
        Self(text.split(',').filter_map(|hash| u64::from_str_radix(hash, 16).ok()).take(SENT).collect())
    }
}

/// The conversations that this machine has run for others.
#[derive(Default)]
pub struct Seen {
    hashes: HashSet<u64>,
    order: VecDeque<u64>,
}

impl Seen {
    pub fn add(&mut self, PrefixHashes(hashes): &PrefixHashes) {
        self.order.extend(hashes.iter().rev().take(KEPT).filter(|&&hash| self.hashes.insert(hash)));
        self.order.drain(..self.order.len().saturating_sub(REMEMBERED)).for_each(|old| _ = self.hashes.remove(&old));
    }

    /// How many of the hashes the longest known prefix covers.
    pub fn depth(&self, PrefixHashes(hashes): &PrefixHashes) -> usize {
        hashes.iter().rposition(|hash| self.hashes.contains(hash)).map_or(0, |last| last + 1)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_later_turn_is_known_in_any_shape_and_a_shared_system_text_or_another_salt_is_not() {
        let hashes =
            |request: Value| PrefixHashes::from_header(&PrefixHashes::of(request.as_object().unwrap()).to_header());
        let say = |role, content: Value| json!({"role": role, "content": content});
        let (system, plain) = (say("system", json!("Be brief.")), say("user", json!("Hi")));
        let hinted = say("user", json!([{"type": "text", "text": "Hi", "cache_control": {"ttl": "1h"}}]));
        let mut seen = Seen::default();
        seen.add(&hashes(json!({"messages": [system, hinted]})));
        seen.add(&hashes(json!({"prompt": vec![7; 130]})));
        let depths = [
            json!({"messages": [system, plain, say("assistant", json!("Hello")), plain]}),
            json!({"messages": [system, say("user", json!("Bye"))]}),
            json!({"messages": [system, plain], "cache_salt": "mine"}),
            json!({"prompt": vec![7; 500]}),
        ];
        assert_eq!(depths.map(|request| seen.depth(&hashes(request))), [1, 0, 0, 2]);
    }
}
