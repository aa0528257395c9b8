//! Strings that clients hand back without reading them.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

/// Clients store these, so each version must stay readable.
const REASONING_PREFIX: &str = "dewar.1.";

/// A random id. It must be unguessable, since it may be all that guards a stored response.
pub fn id(prefix: &str) -> String {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).expect("the system has random numbers");
    format!("{prefix}{:032x}", u128::from_le_bytes(bytes))
}

/// Reasoning as a signature or `encrypted_content`. It is encoded, not secret.
pub fn wrap_reasoning(reasoning: &str) -> String {
    format!("{REASONING_PREFIX}{}", STANDARD.encode(reasoning))
}

/// Returns `None` for a signature that another server made.
pub fn unwrap_reasoning(wrapped: &str) -> Option<String> {
    String::from_utf8(STANDARD.decode(wrapped.strip_prefix(REASONING_PREFIX)?).ok()?).ok()
}
