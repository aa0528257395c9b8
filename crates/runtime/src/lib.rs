//! From a model's name to a running engine. Data goes one way:
//!
//! `ModelConfig` -> `ModelSource` -> `LoadPlan` -> `LocalPlan` (the weights are on this machine) -> `LoadedModel`
//!
//! Nothing here parses arguments or prints. Planning returns its errors and warnings as types for the caller to word,
//! and a running engine writes to the log. A `Host` holds all that models share, so a process can load several.
//!
//! Internal to Dewar: this API may change in any release.

#![deny(clippy::print_stdout, clippy::print_stderr)]

mod backend;
mod budget;
mod calibration;
mod config;
mod engines;
mod error;
mod gpus;
mod home;
mod host;
mod library;
mod loading;
pub mod machine;
mod observer;
mod plan;
mod planner;
mod source;
mod speed;
#[cfg(test)]
mod testing;
#[cfg(test)]
mod tests;

pub use backend::{Backend, BackendInfo, DeviceMemory, DispatchCounts, GpuBackend, Member, PipelineBackend};
pub use budget::MemoryBudget;
pub use config::*;
pub use dewar_cpu::{Quota, Tier};
pub use dewar_formats::Quant;
pub use dewar_gpu::Share;
pub use engines::{EnginePlan, LoadedModel, SplashPlan};
pub use error::{CardKind, MemoryLimit, NoStreaming, PlanError, TooLarge, UnusedGpu, Warning, WhyUnused};
pub use gpus::{RACE_WIDTH, Speedup, fill_random_q4_0};
pub use home::Home;
pub use host::Host;
pub use library::{Configure, Holdings, ModelLibrary};
pub use loading::Loading;
pub use observer::{DefaultModel, Notice, Observer};
pub use plan::{LoadPlan, Placement, Streamed, plan};
pub use planner::{LocalPlan, Planner};
pub use source::{ModelSource, other_models, store};
pub use speed::{ESTIMATED_TOKENS, TokenBytes, USABLE_SPEED};
