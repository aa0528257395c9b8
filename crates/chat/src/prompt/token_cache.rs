//! The token cache: keeps the tokens of earlier turns, so that only a prompt's new suffix is tokenized.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use crate::tokenizer::pieces;
use crate::{Error, Tokenizer};

/// The tokens in one generation. An entry counts as `ENTRY_COST` more than it has.
const GENERATION: usize = 1 << 20;
const ENTRY_COST: usize = 128;

/// What has not been used for two generations is forgotten.
#[derive(Default)]
struct Generations {
    new: HashMap<blake3::Hash, Arc<[u32]>>,
    old: HashMap<blake3::Hash, Arc<[u32]>>,
    size: usize,
}

#[derive(Default)]
pub struct TokenCache(Mutex<Generations>);

impl TokenCache {
    /// The same as `Tokenizer::encode_within` without special tokens. Texts with different salts share nothing.
    pub fn encode(
        &self,
        tokenizer: &Tokenizer,
        text: &str,
        salt: Option<&str>,
        most: usize,
    ) -> Result<Vec<u32>, Error> {
        let salt = blake3::hash(format!("{salt:?}").as_bytes());
        let lock = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        pieces::encode(tokenizer, text, most, |piece, tokens| {
            let key = blake3::keyed_hash(salt.as_bytes(), piece.as_bytes());
            let known = lock().find(key);
            match known {
                Some(known) => tokens.extend_from_slice(&known),
                None => {
                    let new = tokenizer.encode_piece(piece, false)?;
                    tokens.extend_from_slice(&new);
                    lock().keep(key, new.into());
                }
            }
            Ok(())
        })
    }
}

impl Generations {
    fn find(&mut self, key: blake3::Hash) -> Option<Arc<[u32]>> {
        if let Some(tokens) = self.old.remove(&key) {
            self.keep(key, tokens);
        }
        self.new.get(&key).cloned()
    }

    fn keep(&mut self, key: blake3::Hash, tokens: Arc<[u32]>) {
        let size = tokens.len() + ENTRY_COST;
        if size > GENERATION {
            return;
        }
        if self.size + size > GENERATION {
            (self.old, self.size) = (std::mem::take(&mut self.new), 0);
        }
        self.size += size;
        self.new.insert(key, tokens);
    }
}
