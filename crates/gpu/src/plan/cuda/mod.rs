//! What the planner does otherwise for CUDA. Its kernels take a model's shapes as parameters, and not as constants.

mod attention;
mod matmul;
mod tail;

pub use attention::cuda_runs;
pub use matmul::{kernel_for, tile_shapes};
