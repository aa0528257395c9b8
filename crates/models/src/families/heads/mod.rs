//! Each family's multi-token prediction (MTP) head.

pub mod nemotron_h;
pub mod qwen3_5;
pub mod qwen4_exp;
