//! What to measure.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use dewar_runtime::Backend;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Suite {
    Speed,
    Conversations,
    Endurance,
    Drafting,
    Latency,
    Agent,
}

pub struct BenchConfig {
    pub suite: Suite,
    pub prompt_tokens: Option<usize>,
    pub decode_tokens: Option<usize>,
    pub rounds: usize,
    /// The folders of llama.cpp's programs, and of ik_llama.cpp's.
    pub peer: Option<PathBuf>,
    pub peer_ik: Option<PathBuf>,
    pub peer_draft: Option<PathBuf>,
    pub runs: Option<PathBuf>,
    pub json: bool,
    /// The options that make `dewar serve` run the planned model, without `--draft` and `--context`.
    pub server_arguments: Vec<OsString>,
    /// The value of `--draft` for the servers that draft.
    pub draft: PathBuf,
}

pub fn peer_program(flag: &str, folder: &Path, name: &str, model: &Path) -> Result<PathBuf> {
    let program = folder.join(format!("{name}{}", std::env::consts::EXE_SUFFIX));
    ensure!(program.is_file(), "{flag} {} holds no {name}", folder.display());
    ensure!(model.is_file(), "{flag} needs a GGUF file as --model, and {} is a folder", model.display());
    Ok(program)
}

/// The peer's `-ngl`, which gives it the kind of device that Dewar has.
pub fn gpu_layers(backend: &dyn Backend) -> &'static str {
    if backend.memory().is_some() { "999" } else { "0" }
}
