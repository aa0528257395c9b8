//! The speed to expect of a reply, from the bytes that a token reads of each memory and from measured bandwidths.

use crate::host::Host;

/// Below this many tokens a second, an agent's turn takes many minutes.
pub const USABLE_SPEED: f64 = 2.0;
/// The share of the memory's bandwidth that `dewar bench` measures for decoding.
const DECODE_SHARE: f64 = 0.7;
/// The prompt that estimates are for.
pub const ESTIMATED_TOKENS: usize = 256;

/// What one token reads. The bytes from the disk are among the CPU's too.
#[derive(Clone, Copy, Debug, Default)]
pub struct TokenBytes {
    pub gpu: usize,
    pub cpu: usize,
    pub disk: usize,
}

impl TokenBytes {
    /// Whether it is usable even from slow memory and a hard disk, so that nothing need be measured to know that.
    pub fn is_surely_usable(self) -> bool {
        (self.cpu as f64 / 5e9 + self.disk as f64 / 1e8) * USABLE_SPEED < 1.0
    }

    /// Tokens a second, before drafting. A GPU that has not been raced counts as taking no time. `None` if something
    /// that it needs cannot be measured.
    pub fn speed(self, host: &Host) -> Option<f64> {
        let speedup = host.gpu.get().and_then(|choice| choice.speedup);
        let on_gpu = speedup.map_or(0.0, |speedup| self.gpu as f64 / speedup.decode);
        let from_disk = if self.disk > 0 { self.disk as f64 / host.disk_bandwidth()? } else { 0.0 };
        let seconds = (self.cpu as f64 + on_gpu) / (DECODE_SHARE * host.memory_bandwidth()?) + from_disk;
        (seconds > 0.0).then(|| seconds.recip())
    }
}

/// How much of a token's `routed` bytes is not among the `cached` part of `all` experts. This takes every expert to be
/// as likely as any other, and real text does better.
pub fn missed(routed: usize, cached: usize, all: usize) -> usize {
    (routed as f64 * all.saturating_sub(cached) as f64 / all.max(1) as f64) as usize
}
