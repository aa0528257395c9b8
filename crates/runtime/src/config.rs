//! What a user asks for, apart from how it was written.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use dewar_chat::Overrides;
use dewar_cpu::{Quota, Tier};
use dewar_formats::Quant;
use dewar_gpu::Share;
use dewar_hub::Entry;
use dewar_server::Defaults;

/// The tokens that a coding agent needs to be of use.
pub const AGENT_CONTEXT: usize = 32_768;

/// What holds for every model in a process.
#[derive(Clone, Copy, Default)]
pub struct HostConfig {
    pub threads: Option<usize>,
    pub device: Device,
    pub gpu_method: GpuMethod,
    /// `None` takes the best that the CPU has.
    pub cpu_tier: Option<Tier>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Device {
    #[default]
    Auto,
    Cpu,
    Gpu,
    Reference,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum GpuMethod {
    #[default]
    Auto,
    Integer,
    Cooperative,
    Cuda,
}

/// The default is the bare minimum: no vision, no disk cache and no limits. Users' defaults are the command line's.
#[derive(Clone, Default)]
pub struct ModelConfig {
    /// An alias, a repository or a path. `None` asks for the best model that fits.
    pub model: Option<PathBuf>,
    pub context: Option<usize>,
    /// Among several models: the longest that its context may be. A `context` beyond its own is then no error.
    pub context_cap: Option<usize>,
    pub max_memory: Option<usize>,
    /// `None` leaves it to the catalog, and `Some(None)` runs the weights as they are stored.
    pub quant: Option<Option<Quant>>,
    pub kv_cache: KvCache,
    pub draft: Draft,
    pub wants_vision: bool,
    /// The most pixels in an image. `None` leaves it to the model.
    pub image_pixels: Option<usize>,
    pub ffn_split: Option<Share>,
    pub template: Overrides,
    /// The disk cache's quota in bytes.
    pub cache_disk: Option<u64>,
    /// That of the store of packed weights, without which nothing is streamed.
    pub packed_disk: Option<Quota>,
    /// The last so many layers are on the GPU, and the first `cpu_moe` have their experts on the CPU. `None` leaves
    /// either to the plan.
    pub gpu_layers: Option<usize>,
    pub cpu_moe: Option<usize>,
    pub idle_release: Option<Duration>,
    pub no_downloads: Option<NoDownloads>,
    pub replies: ReplyConfig,
    /// The options that were given, by name. They are only reported, so that a client can tell whether the model suits it.
    pub given: BTreeMap<String, String>,
}

impl ModelConfig {
    /// The name of the file that replaces the model's template. Its folder is nobody else's business.
    pub fn template_name(&self) -> Option<String> {
        Some(self.template.template.as_ref()?.file_name()?.to_string_lossy().into())
    }

    /// Takes the quantization that a catalog entry has, unless one was given.
    pub(crate) fn as_in(&self, entry: Option<&Entry>) -> Self {
        let bits = entry.and_then(|entry| entry.bits);
        let own = bits.map(|bits| Some(if bits == 4 { Quant::Bits4 } else { Quant::Bits8 }));
        Self { quant: self.quant.or(own), ..self.clone() }
    }

    /// Whether a `planned` context is as long as was asked for, or else as an agent needs of the `longest` possible.
    pub(crate) fn is_enough_context(&self, planned: usize, longest: usize) -> bool {
        planned >= self.context.unwrap_or(AGENT_CONTEXT.min(longest))
    }
}

/// The type of the KV cache's elements.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum KvCache {
    #[default]
    Auto,
    Bits8,
    F16,
}

/// Where speculative decoding gets its draft tokens.
#[derive(Clone, Default, PartialEq)]
pub enum Draft {
    #[default]
    Auto,
    Off,
    /// Prompt lookup, also known as n-gram speculation.
    PromptLookup,
    /// The model's multi-token prediction head.
    Mtp,
    Model(PathBuf),
}

/// What forbids downloads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NoDownloads {
    Private,
    Offline,
    /// Hugging Face's `HF_HUB_OFFLINE`.
    HubVariable,
}

#[derive(Clone, Copy, Default)]
pub struct ReplyConfig {
    /// The values of the fields that a request leaves out.
    pub defaults: Defaults,
    /// Whether every request is an agent's, whether or not it has tools.
    pub is_for_agent: bool,
    pub stops_loops: bool,
}

/// What produces the tokens.
#[derive(Clone)]
pub enum EngineConfig {
    Native,
    Splash(SplashConfig),
    Upstream(UpstreamConfig),
}

#[derive(Clone)]
pub struct SplashConfig {
    pub binary: Option<PathBuf>,
    pub model: Option<PathBuf>,
    pub arguments: Vec<OsString>,
    pub disables_ane: bool,
    pub salts_conversations: bool,
    /// The quota of Splash's own disk cache, in bytes.
    pub persistent_cache: Option<u64>,
}

#[derive(Clone)]
pub struct UpstreamConfig {
    pub urls: Vec<String>,
    pub key: Option<String>,
    /// The model whose tokenizer and template are used.
    pub model: PathBuf,
}

/// Stands for a file among a model's options. Its path is nobody else's business.
pub fn path_digest(path: &Path) -> String {
    let path = path.canonicalize().unwrap_or(path.into());
    blake3::hash(path.as_os_str().as_encoded_bytes()).to_hex()[..16].into()
}
