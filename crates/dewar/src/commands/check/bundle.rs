//! A bundle's format. Each version must stay readable.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

const FORMAT: &str = "dewar-bundle";
const VERSION: u64 = 1;

/// Facts by their names. One that only one side of a comparison has counts as the same.
pub type Facts = BTreeMap<String, String>;

#[derive(Deserialize, Serialize)]
pub struct Bundle {
    format: String,
    version: u64,
    #[serde(flatten)]
    pub origin: Origin,
    pub cases: Vec<Case>,
}

#[derive(Deserialize, Serialize)]
pub struct Origin {
    pub model: Facts,
    pub engine: Facts,
    pub device: Facts,
    /// What changes no answer.
    pub settings: Facts,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct Case {
    pub name: String,
    pub request: Map<String, Value>,
    pub prompt_tokens: Vec<u32>,
    pub tokens: Vec<u32>,
    pub logprobs: Vec<f64>,
    /// The text of each token.
    pub pieces: Vec<String>,
    /// What the client is given, without the calls' ids.
    pub message: Value,
    /// llama.cpp's.
    pub timings: Value,
}

impl Bundle {
    pub fn new(origin: Origin, cases: Vec<Case>) -> Self {
        Self { format: FORMAT.into(), version: VERSION, origin, cases }
    }

    pub fn read(path: &Path) -> Result<Self> {
        let (text, name) = (super::read_text(path)?, path.display());
        let damaged = || format!("{name} is damaged, or is no bundle; `dewar check record` makes one");
        let value: Value = serde_json::from_str(&text).with_context(damaged)?;
        ensure!(value["format"] == FORMAT, damaged());
        let version = value["version"].as_u64().with_context(damaged)?;
        ensure!(version <= VERSION, "{name} has version {version}, and this Dewar reads up to {VERSION}; upgrade it");
        let bundle: Self = serde_json::from_value(value).with_context(damaged)?;
        let is_whole = |case: &Case| [case.logprobs.len(), case.pieces.len()] == [case.tokens.len(); 2];
        ensure!(!bundle.cases.is_empty() && bundle.cases.iter().all(is_whole), damaged());
        Ok(bundle)
    }

    /// The file appears whole or not at all.
    pub fn write(&self, path: &Path) -> Result<()> {
        let mut draft = draft_beside(path)?;
        writeln!(draft, "{}", serde_json::to_string_pretty(self)?)?;
        Ok(draft.persist(path).map(drop)?)
    }

    /// Tokens a second: reading prompts, and decoding.
    pub fn speeds(&self) -> [f64; 2] {
        let sum = |key, less: f64| {
            self.cases.iter().map(|case| (case.timings[key].as_f64().unwrap_or(0.0) - less).max(0.0)).sum::<f64>()
        };
        [sum("prompt_n", 0.0) / sum("prompt_ms", 0.0), sum("predicted_n", 1.0) / sum("predicted_ms", 0.0)]
            .map(|rate| rate * 1e3)
    }
}

pub fn draft_beside(path: &Path) -> Result<tempfile::NamedTempFile> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let draft = tempfile::NamedTempFile::new_in(folder).map_err(|cause| std::io::Error::from(cause.kind()));
    draft.with_context(|| format!("cannot write {}; name a file in another folder", path.display()))
}
