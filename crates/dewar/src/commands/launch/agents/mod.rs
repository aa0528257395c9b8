//! Each agent's set-up. The user's own settings are loaded as always, and what follows `--` comes last.

mod aider;
mod claude;
mod codex;
mod goose;
mod hermes;
mod opencode;
mod pi;

use std::ffi::OsString;
use std::ops::RangeInclusive;

use anyhow::Result;

pub use aider::AIDER;
pub use claude::CLAUDE;
pub use codex::CODEX;
pub use goose::GOOSE;
pub use hermes::HERMES;
pub use opencode::OPENCODE;
pub use pi::PI;

use super::setup::{Setup, Target};

/// For agents whose settings name the variable that holds a key.
const KEY_VARIABLE: &str = "DEWAR_AGENT_KEY";

pub struct Agent {
    pub program: &'static str,
    pub install: &'static str,
    /// The tokens of its first prompt, in an empty project.
    pub first_prompt: usize,
    /// Its first request, with some room to work.
    pub least_context: usize,
    /// The major versions that are known to send all prompts to the server that they are given.
    pub majors: RangeInclusive<u32>,
    /// Its flags and subcommands whose very purpose is to use another server.
    pub runs_elsewhere: &'static [&'static str],
    pub set_up: fn(&Target, Vec<OsString>) -> Result<Setup>,
}
