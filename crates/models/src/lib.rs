//! Model families. Each is a function from a checkpoint to a program.
//!
//! Internal to Dewar: this API may change in any release.

mod attention;
mod audit;
mod config;
mod decoder;
mod delta_net;
pub mod drafters;
mod expert_weights;
mod experts;
mod families;
mod family;
mod gguf;
mod latent_attention;
mod layer;
mod load;
mod mamba;
mod model;
mod mtp;
mod names;
mod purpose;
mod rope;
mod short_conv;
mod sidecar;
mod towers;
pub mod vision;
mod weights;

pub use load::{is_known_family, load, load_for};
pub use model::Model;
pub use sidecar::Sidecar;

use config::Config;
use family::Family;
use weights::Weights;
