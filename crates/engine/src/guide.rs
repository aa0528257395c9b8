//! Constrained decoding: how a grammar restricts the tokens that the sampler may pick.

use std::sync::Arc;

/// The grammar state of one reply. Its answers must depend only on the tokens so far.
pub trait Guide: Send {
    fn permits(&mut self, token: u32) -> bool;
    /// The whole token mask. This is far slower than `permits`. If it is empty, any token is allowed.
    fn permitted(&mut self) -> Vec<u32>;
    fn advance(&mut self, token: u32);
    /// The likely tokens of the text that must come next. They are only drafted, and asking changes no other answer.
    fn forced_tokens(&mut self) -> Vec<u32> {
        Vec::new()
    }
    /// An independent copy of the state.
    fn fork(&self) -> Box<dyn Guide>;
}

/// Makes a guide for each reply.
#[derive(Clone)]
pub struct Guidance(pub Arc<dyn Fn() -> Box<dyn Guide> + Send + Sync>);

impl std::fmt::Debug for Guidance {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("Guidance")
    }
}
