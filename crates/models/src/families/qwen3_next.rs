//! Qwen3-Next and Qwen3-Coder-Next: Qwen3.5 MoE without vision, and with Gated DeltaNet's projections fused.

use super::qwen3_5_moe;
use crate::Family;

pub const FAMILY: Family = Family {
    model_types: &["qwen3_next"],
    gguf_architectures: &["qwen3next"],
    tower: None,
    ignored_tensors: &[],
    ..qwen3_5_moe::FAMILY
};
