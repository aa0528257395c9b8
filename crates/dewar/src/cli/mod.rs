//! Every command and option, each defined once.

mod cluster;
mod engines;
mod values;

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{BoolishValueParser, PathBufValueParser, TypedValueParser};
use clap::{Args, Parser, Subcommand, ValueEnum};

pub use cluster::{ClusterAction, ClusterArgs, PeerArgs};
pub use engines::{EngineArgs, EngineKind};
use values::*;

pub const DEFAULT_PORT: u16 = 8000;

#[derive(Parser)]
#[command(version, about)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Serve a model over HTTP
    Serve(ServeArgs),
    /// Answer one prompt, or chat in the terminal
    Run(RunArgs),
    /// Run Claude Code on a model on this machine
    Claude(LaunchArgs),
    /// Run Codex on a model on this machine
    Codex(LaunchArgs),
    /// Run OpenCode on a model on this machine
    Opencode(LaunchArgs),
    /// Run pi on a model on this machine
    Pi(LaunchArgs),
    /// Run Hermes on a model on this machine
    Hermes(LaunchArgs),
    /// Run aider on a model on this machine
    Aider(LaunchArgs),
    /// Run goose on a model on this machine
    Goose(LaunchArgs),
    /// Check a model, download it, and print where it is
    Pull(PullArgs),
    /// List the models that have been downloaded, or the catalog
    List(ListArgs),
    /// Remove a model that has been downloaded
    Rm(RmArgs),
    /// Measure this machine, and show how a model would fit it
    Doctor(DoctorArgs),
    /// Show who can reach a running server, what it keeps, and what it is doing
    Status(StatusArgs),
    /// Measure speed and memory, beside the machine's limits
    Bench(BenchArgs),
    /// Show or clear the prompts that are kept on disk
    Cache(CacheArgs),
    /// List your other machines and their models, or make and share the secret that joins them
    Cluster(ClusterArgs),
}

#[derive(Args, Clone, Default)]
pub struct ModelArgs {
    /// An alias from `dewar list --catalog`, owner/repo[:variant][@revision], a folder or a .gguf file [default: the
    /// best alias that fits]
    #[arg(long, short, env = "DEWAR_MODEL")]
    pub model: Option<PathBuf>,
    /// The most tokens in a prompt and its reply [default: the model's own limit]
    #[arg(long, env = "DEWAR_CONTEXT", value_name = "N", value_parser = from_one_to(1 << 24))]
    pub context: Option<usize>,
    /// Threads to compute with [default: the performance cores that this process may use]
    #[arg(long, env = "DEWAR_THREADS", value_name = "N", value_parser = from_one_to(1024))]
    pub threads: Option<usize>,
    /// Where the model runs
    #[arg(long, env = "DEWAR_DEVICE", value_enum, default_value_t = Device::Auto)]
    pub device: Device,
    /// How a GPU multiplies by weights
    #[arg(long, env = "DEWAR_GPU_METHOD", value_enum, default_value_t = GpuMethod::Auto)]
    pub gpu_method: GpuMethod,
    /// Give the CPU a share of a GPU's feed-forward work on prompts, such as 0.3; auto measures it. This changes answers
    /// a little, and they no longer repeat bit for bit
    #[arg(long, env = "DEWAR_FFN_SPLIT", value_name = "auto|off|SHARE", default_value = "off", value_parser = share_or_off)]
    pub ffn_split: OrOff<dewar_gpu::Share>,
    /// Quantize float weights on loading
    #[arg(long, env = "DEWAR_QUANT", value_enum, default_value_t = Quantize::None)]
    pub quant: Quantize,
    /// How precisely the CPU keeps keys and values
    #[arg(long, env = "DEWAR_KV_CACHE", value_enum, default_value_t = KvCache::Auto)]
    pub kv_cache: KvCache,
    /// What guesses tokens ahead, which makes replies faster and never changes them: whatever pays, nothing, text that
    /// was seen before, the model's MTP head, or a drafter that is named like --model
    #[arg(long, env = "DEWAR_DRAFT", value_name = "auto|off|lookup|mtp|MODEL", default_value = "auto",
          value_parser = PathBufValueParser::new().map(Draft::from))]
    pub draft: Draft,
    #[command(flatten)]
    pub memory: MemoryArgs,
    /// Refuse whatever would listen beyond this machine or send a request off it, downloads included
    #[arg(long, env = "DEWAR_PRIVATE", value_parser = BoolishValueParser::new())]
    pub private: bool,
    /// Download nothing: use the models that Dewar or Hugging Face's cache has
    #[arg(long, env = "DEWAR_OFFLINE", value_parser = BoolishValueParser::new())]
    pub offline: bool,
    #[command(flatten)]
    pub disk: DiskArgs,
}

impl ModelArgs {
    pub fn flag_against_downloads(&self) -> Option<&'static str> {
        self.private.then_some("--private").or(self.offline.then_some("--offline"))
    }
}

#[derive(Args, Clone, Copy, Default)]
pub struct MemoryArgs {
    /// The most memory to use, such as 8GiB [default: the weights, and half of the machine's other memory]
    #[arg(long, env = "DEWAR_MAX_MEMORY", value_name = "SIZE", value_parser = size)]
    pub max_memory: Option<u64>,
}

impl MemoryArgs {
    pub fn limit(self) -> Option<usize> {
        self.max_memory.map(|bytes| bytes.min(isize::MAX as u64) as usize)
    }
}

#[derive(Args, Clone, Default)]
pub struct DiskArgs {
    /// The most disk space for kept prompts; off writes nothing
    #[arg(long, env = "DEWAR_CACHE_DISK", value_name = "SIZE|off", default_value = "10GiB", value_parser = size_or_off)]
    pub cache_disk: OrOff<u64>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, ValueEnum)]
pub enum Device {
    /// A real GPU that holds the model, or else the CPU
    #[default]
    Auto,
    /// Vector kernels for this CPU
    Cpu,
    /// A GPU, through Metal, Vulkan or DirectX 12
    Gpu,
    /// Plain f32: slow, and the yardstick for the others
    Reference,
}

#[derive(Clone, Copy, Default, ValueEnum)]
pub enum GpuMethod {
    /// integer, unless only cooperative passes the check at start
    #[default]
    Auto,
    /// Exact sums of 8-bit blocks
    Integer,
    /// Cooperative matrices, where the GPU has them
    Cooperative,
}

#[derive(Clone, Copy, Default, ValueEnum)]
pub enum Quantize {
    /// Run the weights as stored
    #[default]
    None,
    #[value(name = "8bit")]
    Bits8,
    #[value(name = "4bit")]
    Bits4,
}

#[derive(Clone, Copy, Default, ValueEnum)]
pub enum KvCache {
    /// 8bit if the weights are quantized, and otherwise f16
    #[default]
    Auto,
    /// Half the memory, and faster in long contexts
    #[value(name = "8bit")]
    Bits8,
    F16,
}

#[derive(Clone, Default, PartialEq)]
pub enum Draft {
    #[default]
    Auto,
    Off,
    Lookup,
    Mtp,
    Model(PathBuf),
}

impl Draft {
    const WORDS: [(&str, Self); 4] =
        [("auto", Self::Auto), ("off", Self::Off), ("lookup", Self::Lookup), ("mtp", Self::Mtp)];

    pub fn as_flag_value(&self) -> PathBuf {
        match self {
            Self::Model(path) => path.clone(),
            _ => Self::WORDS.iter().find(|(_, draft)| draft == self).expect("the others are words").0.into(),
        }
    }
}

impl From<PathBuf> for Draft {
    fn from(value: PathBuf) -> Self {
        Self::WORDS
            .into_iter()
            .find(|(word, _)| value.as_os_str() == *word)
            .map_or(Self::Model(value), |(_, draft)| draft)
    }
}

#[derive(Args)]
pub struct ServeArgs {
    #[command(flatten)]
    pub model: ModelArgs,
    /// The address to listen on; any but a loopback one needs --api-key or --no-auth
    #[arg(long, env = "DEWAR_HOST", default_value = "127.0.0.1")]
    pub host: String,
    /// The port to listen on; 0 picks a free one
    #[arg(long, env = "DEWAR_PORT", default_value_t = DEFAULT_PORT)]
    pub port: u16,
    /// Free the weights after this long without a request; the next one loads them again
    #[arg(long, env = "DEWAR_IDLE_RELEASE", value_name = "DURATION|off", default_value = "off", value_parser = duration_or_off)]
    pub idle_release: OrOff<Duration>,
    #[command(flatten)]
    pub key: KeyArgs,
    /// Let anyone who can reach --host use the server
    #[arg(long, env = "DEWAR_NO_AUTH", value_parser = BoolishValueParser::new())]
    pub no_auth: bool,
    /// Further names that clients may call this server by
    #[arg(long, env = "DEWAR_ALLOWED_HOST", value_name = "NAME", value_delimiter = ',', value_parser = host)]
    pub allowed_host: Vec<String>,
    /// Web sites whose pages may use the server, such as https://example.org, or * for all
    #[arg(long, env = "DEWAR_ALLOWED_ORIGIN", value_name = "ORIGIN", value_delimiter = ',', value_parser = origin)]
    pub allowed_origin: Vec<String>,
    /// The most requests that run or wait; further ones are told to come back
    #[arg(long, env = "DEWAR_QUEUE_SIZE", value_name = "N", default_value_t = dewar_server::Config::DEFAULT_QUEUE_SIZE,
          value_parser = from_one_to(1 << 20))]
    pub queue_size: usize,
    /// End a request that has waited and run for this long
    #[arg(long, env = "DEWAR_REQUEST_TIMEOUT", value_name = "DURATION|off", default_value = "off", value_parser = timeout)]
    pub request_timeout: OrOff<Duration>,
    /// Find the machines that have this one's cluster secret, use their models, and let them use this one
    #[arg(long, env = "DEWAR_CLUSTER", value_parser = BoolishValueParser::new())]
    pub cluster: bool,
    #[command(flatten)]
    pub peers: PeerArgs,
    /// Print what would be served and how it fits, and start nothing
    #[arg(long)]
    pub check: bool,
    #[command(flatten)]
    pub engine: EngineArgs,
}

#[derive(Args)]
pub struct KeyArgs {
    /// The server's key. Prefer the variable: other users can read a command line
    #[arg(long, env = "DEWAR_API_KEY", value_name = "KEY", hide_env_values = true, value_parser = KeyParser)]
    pub api_key: Option<String>,
}

#[derive(Args)]
pub struct StatusArgs {
    /// The server's address
    #[arg(long, env = "DEWAR_HOST", default_value = "127.0.0.1")]
    pub host: String,
    /// The server's port
    #[arg(long, env = "DEWAR_PORT", default_value_t = DEFAULT_PORT)]
    pub port: u16,
    #[command(flatten)]
    pub key: KeyArgs,
    /// Print the report as JSON
    #[arg(long, env = "DEWAR_JSON", value_parser = BoolishValueParser::new())]
    pub json: bool,
}

#[derive(Args)]
pub struct PullArgs {
    #[command(flatten)]
    pub name: NameArgs,
    /// Download it without checking that it loads, and fits the memory and the disk
    #[arg(long)]
    pub force: bool,
    /// Leave out the drafter that the catalog has for it
    #[arg(long, env = "DEWAR_NO_DRAFTER", value_parser = BoolishValueParser::new())]
    pub no_drafter: bool,
    #[command(flatten)]
    pub memory: MemoryArgs,
}

#[derive(Args)]
pub struct ListArgs {
    /// List the models that have an alias, and which of them fit
    #[arg(long)]
    pub catalog: bool,
    #[command(flatten)]
    pub memory: MemoryArgs,
    /// Print the report as JSON
    #[arg(long, env = "DEWAR_JSON", value_parser = BoolishValueParser::new())]
    pub json: bool,
}

#[derive(Args)]
pub struct DoctorArgs {
    #[command(flatten)]
    pub model: ModelArgs,
    /// Print the report as JSON
    #[arg(long, env = "DEWAR_JSON", value_parser = BoolishValueParser::new())]
    pub json: bool,
}

#[derive(Args)]
pub struct RmArgs {
    #[command(flatten)]
    pub name: NameArgs,
    /// Remove only what unfinished downloads from its repository have left
    #[arg(long)]
    pub unfinished: bool,
}

#[derive(Args)]
pub struct NameArgs {
    /// An alias, or owner/repo[:variant][@revision]
    pub model: PathBuf,
}

#[derive(Args)]
pub struct LaunchArgs {
    #[command(flatten)]
    pub model: ModelArgs,
    /// The port of a running Dewar to use, or else for one that ends with the agent [default: use 8000, or else
    /// start on a free one]
    #[arg(long, env = "DEWAR_PORT")]
    pub port: Option<u16>,
    #[command(flatten)]
    pub key: KeyArgs,
    /// Show the agent's set-up as a shell command, and run nothing
    #[arg(long, env = "DEWAR_PRINT", value_parser = BoolishValueParser::new())]
    pub print: bool,
    /// For the agent
    #[arg(last = true, value_name = "AGENT ARGUMENTS")]
    pub arguments: Vec<OsString>,
    #[command(flatten)]
    pub engine: EngineArgs,
}

#[derive(Args)]
pub struct RunArgs {
    #[command(flatten)]
    pub model: ModelArgs,
    /// The most tokens in a reply [default: until the context is full]
    #[arg(long, env = "DEWAR_MAX_TOKENS", value_name = "N", value_parser = from_one_to(u32::MAX.into()))]
    pub max_tokens: Option<usize>,
    /// 0 always picks the likeliest token [default: the model's recommendation]
    #[arg(long, env = "DEWAR_TEMPERATURE", value_name = "T", value_parser = temperature, allow_negative_numbers = true)]
    pub temperature: Option<f32>,
    /// Makes sampling repeatable [default: a fresh one]
    #[arg(long, env = "DEWAR_SEED", value_name = "N")]
    pub seed: Option<u64>,
    /// Without one, Dewar answers what is piped in, or starts a chat
    pub prompt: Vec<String>,
    #[command(flatten)]
    pub engine: EngineArgs,
}

#[derive(Args)]
pub struct BenchArgs {
    #[command(flatten)]
    pub model: ModelArgs,
    /// What to measure
    #[arg(long, env = "DEWAR_SUITE", value_enum, default_value_t = Suite::Speed)]
    pub suite: Suite,
    /// The prompt's length [default: 4096 for the conversations suite, and otherwise 256]
    #[arg(long, env = "DEWAR_PROMPT_TOKENS", value_name = "N", value_parser = from_one_to(1 << 24))]
    pub prompt_tokens: Option<usize>,
    /// The tokens to decode after the prompt [default: 160 for the drafting suite, and otherwise 64]
    #[arg(long, env = "DEWAR_DECODE_TOKENS", value_name = "N", value_parser = from_one_to(1 << 24))]
    pub decode_tokens: Option<usize>,
    /// How often to measure; the medians are reported
    #[arg(long, env = "DEWAR_ROUNDS", value_name = "N", default_value_t = 3, value_parser = from_one_to(1000))]
    pub rounds: usize,
    /// The folder of llama.cpp's programs, to run in turn with Dewar on the same GGUF file
    #[arg(long, env = "DEWAR_PEER", value_name = "DIR")]
    pub peer: Option<PathBuf>,
    /// The folder of ik_llama.cpp's programs, as a second peer in the speed suite
    #[arg(long, env = "DEWAR_PEER_IK", value_name = "DIR")]
    pub peer_ik: Option<PathBuf>,
    /// A smaller GGUF model that the peer may draft with, in the drafting suite
    #[arg(long, env = "DEWAR_PEER_DRAFT", value_name = "FILE", requires = "peer")]
    pub peer_draft: Option<PathBuf>,
    /// Print the report as JSON
    #[arg(long, env = "DEWAR_JSON", value_parser = BoolishValueParser::new())]
    pub json: bool,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Suite {
    /// Prefill, decode and memory, beside the machine's limits
    Speed,
    /// Four streams at once, and prompts reused from memory and from disk
    Conversations,
    /// Time and memory over 1,000 turns, as cached conversations pile up
    Endurance,
    /// Agent-like work, with drafting and without
    Drafting,
    /// Steps of a few rows, and the time from starting a server to its first token
    Latency,
}

#[derive(Args)]
pub struct CacheArgs {
    #[command(subcommand)]
    pub action: Option<CacheAction>,
    #[command(flatten)]
    pub disk: DiskArgs,
    /// Print the report as JSON
    #[arg(long, env = "DEWAR_JSON", value_parser = BoolishValueParser::new(), global = true)]
    pub json: bool,
}

#[derive(Subcommand)]
pub enum CacheAction {
    /// Remove all that is kept, for every model
    Clear,
}
