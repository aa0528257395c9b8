//! What the GPU report is asked for.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Parity,
    Tuning,
    Speed,
}

pub struct Config {
    /// `None` runs all in turn.
    pub stage: Option<Stage>,
    pub report: PathBuf,
    /// For each stage.
    pub time_limit: Duration,
    pub rounds: usize,
    /// The folder of llama.cpp's programs.
    pub peer: Option<PathBuf>,
    pub json: bool,
    /// The options that give another process the same GPU and threads.
    pub host_arguments: Vec<OsString>,
}
