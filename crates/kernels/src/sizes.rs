//! The fixed sizes that all kernels share: SIMD width, activation block, weight panel and cache line.

/// The floats in a vector.
pub const LANES: usize = 16;
/// The columns that share an activation scale.
pub const BLOCK: usize = 32;
/// The outputs in a panel: two vectors.
pub const PANEL: usize = 2 * LANES;
/// A cache line, and one vector of codes: four columns for each of sixteen outputs.
pub(crate) const LINE: usize = 4 * LANES;
