//! GGUF's names for settings and tensors, so that families need only know the published ones.

mod settings;
mod tensors;

pub use settings::{Origin, config};
pub use tensors::tensor_name;
