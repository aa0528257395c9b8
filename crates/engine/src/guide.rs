//! How a request limits the tokens of its reply, as a grammar does.

use std::sync::Arc;

/// Follows one reply. Its answers must depend on nothing but the tokens so far.
pub trait Guide: Send {
    fn permits(&mut self, token: u32) -> bool;
    /// Far slower than `permits`. If it is empty, any token stands.
    fn permitted(&mut self) -> Vec<u32>;
    fn advance(&mut self, token: u32);
    /// A copy that can go on by itself.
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
