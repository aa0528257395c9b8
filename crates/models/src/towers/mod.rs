//! Each kind of vision encoder (tower).

pub mod blocks;
pub mod gemma4;
mod processor;
pub mod qwen;
pub mod siglip;
mod source;

pub use source::{TowerKind, TowerSource};
