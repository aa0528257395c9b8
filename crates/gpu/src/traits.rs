//! What is known of a GPU before any model is on it.

use crate::tuning::{CUDA_KNOBS, Knob, Tuning, WGSL_KNOBS};

/// Which kernels run a model. With each, the number of rows changes no bit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    /// WGSL with exact sums of 8-bit blocks, or plain f32 for float weights, added in one fixed order.
    Integer,
    /// WGSL with cooperative matrices of f16 with sums in f32, and few rows padded to a whole tile.
    Cooperative,
    /// CUDA, with exact sums of 8-bit blocks in attention too.
    Cuda,
}

impl Method {
    pub fn name(self) -> &'static str {
        match self {
            Self::Integer => "integer dots",
            Self::Cooperative => "cooperative matrices",
            Self::Cuda => "int8 tensor cores",
        }
    }

    /// The bytes of one element of a cached key or value.
    pub fn kv_element_bytes(self) -> usize {
        if self == Self::Cuda { 1 } else { 2 }
    }

    /// Those that matter most come first.
    pub fn knobs(self) -> &'static [Knob] {
        if self == Self::Cuda { &CUDA_KNOBS } else { &WGSL_KNOBS }
    }
}

/// The device capabilities that a plan depends on.
#[derive(Clone, Copy, Debug)]
pub struct Traits {
    pub method: Method,
    /// Found only for cooperative matrices.
    pub subgroup_width: usize,
    /// The most bytes that a kernel can be given in one buffer.
    pub largest_buffer: usize,
    pub tuning: Tuning,
}

impl Traits {
    /// The same on every card. The kernels count a buffer's words in 32 bits.
    pub fn cuda() -> Self {
        Self { method: Method::Cuda, subgroup_width: 32, largest_buffer: 15 << 30, tuning: Tuning::default() }
    }
}

/// A GPU's memory, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    /// A card's, and how much of it the driver offers beside what other programs hold.
    Own { size: usize, budget: Option<usize> },
    /// The machine's, and how much of it the driver lets the GPU hold.
    Shared { budget: Option<usize> },
}
