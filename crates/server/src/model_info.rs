//! What the command line tells the server about the loaded model and its device. `/status` reports it.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::card::Details;

/// What an owner most needs to know, in plain words.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Summary {
    pub reach: String,
    pub runs: String,
    pub keeps: Vec<String>,
    /// Whether a request may leave the machine.
    #[serde(default)]
    pub may_leave: bool,
}

/// Where the model runs just now.
#[derive(Clone, Default)]
pub struct DeviceInfo {
    pub engine: &'static str,
    /// Whether a request and its seed decide every bit of the reply.
    pub is_exact: bool,
    pub device: &'static str,
    pub kernels: Option<String>,
    pub weight_bytes: usize,
    pub memory_limit: usize,
    pub ffn_split: Option<FfnSplit>,
    pub offload: Option<OffloadStatus>,
    pub streaming: Option<StreamingStatus>,
    /// As a Splash child reports it.
    pub ane_ffn: Option<Value>,
}

/// How a model is divided among devices.
#[derive(Clone, Serialize)]
pub struct OffloadStatus {
    pub cpu_layers: usize,
    /// The layers whose routed experts are on the CPU.
    pub cpu_moe_layers: usize,
    /// For each card.
    pub gpu_layers: Vec<usize>,
}

/// Of a model whose experts are read from the disk. A use is of one expert in one step.
#[derive(Clone, Serialize)]
pub struct StreamingStatus {
    pub expert_bytes: usize,
    pub cached_bytes: usize,
    pub uses: u64,
    pub hits: u64,
    pub bytes_read: u64,
}

/// Its fields have the names that Splash gives them under `ane_ffn`.
#[derive(Clone, Serialize)]
pub struct FfnSplit {
    pub state: &'static str,
    pub share: f64,
    pub minimum_rows: usize,
    pub reason: String,
    pub split_commands: usize,
    pub evaluations: usize,
    pub ane_ms: f64,
    pub reruns: usize,
}

/// A model's share of the memory plan.
#[derive(Clone, Copy, Debug, Default)]
pub struct ModelMemory {
    /// Whether it lies in a card's own memory, which has a budget apart from the machine's.
    pub is_on_card: bool,
    /// All but its cache.
    pub fixed: usize,
    /// What a model on a card takes of the machine's memory as well.
    pub beside: usize,
    /// A cache for one whole context, and the most that it would take alone. Both are zero if `fixed` includes it.
    pub least_cache: usize,
    pub most_cache: usize,
}

impl ModelMemory {
    pub fn least(self) -> usize {
        self.fixed + self.least_cache
    }

    /// Its share of a card's memory, or of the machine's.
    pub fn part(self, is_on_card: bool) -> Option<Self> {
        let beside = (self.beside > 0 && !is_on_card).then(|| Self { fixed: self.beside, ..Self::default() });
        if self.is_on_card == is_on_card { Some(self) } else { beside }
    }
}

/// The facts about a model that only the code which loaded it knows.
pub struct ModelInfo {
    pub details: Details,
    pub memory: ModelMemory,
    /// The hub's commit, for a model that came from there.
    pub revision: Option<String>,
    /// Its short name in the catalog.
    pub alias: Option<String>,
    pub drafters: Vec<String>,
    pub threads: usize,
    /// How deep in a prompt a token takes as many multiply-adds in attention as in all else.
    pub attention_parity: Option<usize>,
    /// The file that took the place of the model's template, by its name alone, and what the template is told the date
    /// is.
    pub template: Option<String>,
    pub date: String,
    pub device: Box<dyn Fn() -> DeviceInfo + Send + Sync>,
    /// A health check for faults that the engine would find only by running. It may read files.
    pub health_error: Box<dyn Fn() -> Option<String> + Send + Sync>,
}

/// For an engine of which nothing is known.
impl Default for ModelInfo {
    fn default() -> Self {
        Self {
            details: Details::default(),
            memory: ModelMemory::default(),
            revision: None,
            alias: None,
            drafters: Vec::new(),
            threads: 0,
            attention_parity: None,
            template: None,
            date: dewar_chat::Date::default().to_string(),
            device: Box::new(|| DeviceInfo { engine: "unknown", device: "unknown", ..DeviceInfo::default() }),
            health_error: Box::new(|| None),
        }
    }
}
