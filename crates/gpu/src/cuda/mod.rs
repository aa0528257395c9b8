//! NVIDIA's cards, through the driver alone. Its library is loaded at run time, and it compiles the committed PTX.

mod call;
mod card;
mod graphs;
mod memory;
mod queue;
mod stream;

pub use card::{Card, Module};
pub use stream::CudaStream;

/// Made from `kernels/` by `.ci/cuda write`.
pub const PTX: &str = concat!(include_str!("kernels.ptx"), "\0");
