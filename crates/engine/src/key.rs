//! The prefix cache's key: a chained hash of a run of tokens and all tokens before it, like vLLM's block hash. The disk
//! cache derives its file names from these keys, so the hashing is part of its format.

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Key(pub [u8; 32]);

impl Key {
    /// The start of every hash chain. Requests with different cache salts get different ones, and so share nothing.
    pub fn salt_hash(salt: Option<&str>) -> Self {
        let mut hasher = blake3::Hasher::new();
        if let Some(salt) = salt {
            hasher.update(b"salt ").update(salt.as_bytes());
        }
        Self(hasher.finalize().into())
    }

    /// The key of the window page for the same tokens. No tokens give it, since it hashes no whole number of them.
    pub fn window(self) -> Self {
        Self(blake3::keyed_hash(&self.0, b"window").into())
    }

    pub fn child(self, tokens: &[u32]) -> Self {
        let bytes: Vec<u8> = tokens.iter().flat_map(|token| token.to_le_bytes()).collect();
        Self(blake3::keyed_hash(&self.0, &bytes).into())
    }
}
