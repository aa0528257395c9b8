//! Every command and option, each defined once.

mod cluster;
mod config_file;
mod engines;
mod log;
mod measuring;
mod model;
mod replies;
mod run;
mod settings;
mod values;

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::BoolishValueParser;
use clap::{Args, Parser, Subcommand};
use dewar_runtime::ModelConfig;

pub use cluster::{ClusterAction, ClusterArgs, PeerArgs};
pub use engines::{EngineArgs, EngineKind};
pub use log::{LogArgs, LogFormat};
pub use measuring::*;
pub use model::*;
pub use replies::{ReplyArgs, SamplingArgs, TemplateArgs};
pub use run::{RequestArgs, RunArgs};
pub use settings::{Given, Settings, parse};
use values::*;

pub const DEFAULT_PORT: u16 = 8000;

#[derive(Parser)]
#[command(version, about)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub log: LogArgs,
    /// A TOML file of options, which flags and variables override [default: config.toml in DEWAR_HOME, or in the
    /// system's folder for settings under dewar/]
    #[arg(long, env = "DEWAR_CONFIG", value_name = "FILE|off", global = true, display_order = 99)]
    pub config: Option<PathBuf>,
}

#[derive(Subcommand)]
pub enum Command {
    /// Serve models over HTTP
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
    /// Check a model, download or update it, and print where it is
    Pull(PullArgs),
    /// List the models on this machine, or the catalog
    #[command(visible_alias = "ls")]
    List(ListArgs),
    /// Describe a model: its family, size, context and abilities
    Show(ShowArgs),
    /// Remove models that have been downloaded
    Rm(RmArgs),
    /// Measure this machine, and show how a model would fit it
    Doctor(DoctorArgs),
    /// Show who can reach a running server, what it keeps, and what it is doing
    Status(StatusArgs),
    /// List the servers that run on this machine, and their models
    Ps(PsArgs),
    /// Stop a server, or unload one of its models
    Stop(StopArgs),
    /// Show the log of a server that was started with --detach
    Logs(LogsArgs),
    /// Measure speed and memory, beside the machine's limits
    Bench(BenchArgs),
    /// Tell whether an upgrade, or anything else, has changed a model's answers
    #[command(subcommand)]
    Check(CheckAction),
    /// Show or clear the prompts and the packed weights that are kept on disk
    Cache(CacheArgs),
    /// List your other machines and their models, or make and share the secret that joins them
    Cluster(ClusterArgs),
    /// Print a shell's completions
    Completions { shell: clap_complete::Shell },
    /// Write the man pages into a folder
    Man { folder: PathBuf },
    /// Internal: the child process that reads a PDF for a server
    #[command(hide = true)]
    ReadPdf,
}

#[derive(Args)]
#[command(mut_arg("model", repeatable))]
pub struct ServeArgs {
    #[command(flatten)]
    pub model: ModelArgs,
    /// The same as --model
    #[arg(value_name = "MODEL")]
    named: Option<PathBuf>,
    /// Each --model after the first.
    #[arg(skip)]
    pub other_models: Vec<PathBuf>,
    /// Load any model on the disk that a request names, also from Ollama's, LM Studio's and Hugging Face's stores
    #[arg(long, env = "DEWAR_ON_DEMAND", value_parser = BoolishValueParser::new())]
    pub on_demand: bool,
    /// The address to listen on; any but a loopback one needs --api-key or --no-auth
    #[arg(long, env = "DEWAR_HOST", default_value = "127.0.0.1")]
    pub host: String,
    /// The port to listen on; 0 picks a free one
    #[arg(long, env = "DEWAR_PORT", default_value_t = DEFAULT_PORT)]
    pub port: u16,
    /// Further ports to listen on, such as 11434 for Ollama's clients and 8012 for llama.vim
    #[arg(long, env = "DEWAR_ALSO_PORT", value_name = "PORT", value_delimiter = ',',
          value_parser = clap::value_parser!(u16).range(1..))]
    pub also_port: Vec<u16>,
    /// Free the weights after this long without a request; the next one loads them again
    #[arg(long, env = "DEWAR_IDLE_RELEASE", value_name = "DURATION|off", default_value = "off",
          value_parser = duration_or_off)]
    pub idle_release: OrOff<Duration>,
    #[command(flatten)]
    pub key: KeyArgs,
    /// Let anyone who can reach --host use the server
    #[arg(long, env = "DEWAR_NO_AUTH", value_parser = BoolishValueParser::new())]
    pub no_auth: bool,
    /// Let other machines download and remove models through Ollama's API
    #[arg(long, env = "DEWAR_ALLOW_REMOTE_STORE", value_parser = BoolishValueParser::new())]
    pub allow_remote_store: bool,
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
    #[arg(long, env = "DEWAR_REQUEST_TIMEOUT", value_name = "DURATION|off", default_value = "off",
          value_parser = timeout)]
    pub request_timeout: OrOff<Duration>,
    /// Find the machines of this one's cluster, use their models, and let them use this one
    #[arg(long, env = "DEWAR_CLUSTER", value_parser = BoolishValueParser::new())]
    pub cluster: bool,
    #[command(flatten)]
    pub peers: PeerArgs,
    /// Leave the server running in the background, once it is ready; see `dewar ps`, `dewar logs` and `dewar stop`
    #[arg(long, short, env = "DEWAR_DETACH", value_parser = BoolishValueParser::new())]
    pub detach: bool,
    /// Internal: this is the process that --detach has started, and the file is its standard error.
    #[arg(long, hide = true)]
    pub detached_log: Option<PathBuf>,
    /// Print what would be served and how it fits, and start nothing
    #[arg(long)]
    pub check: bool,
    #[command(flatten)]
    pub replies: ReplyArgs,
    #[command(flatten)]
    pub engine: EngineArgs,
}

fn repeatable(model: clap::Arg) -> clap::Arg {
    let help = model.get_help().map(|help| format!("{help}. Repeat it to serve several"));
    model.action(clap::ArgAction::Append).help(help.unwrap_or_default())
}

impl ServeArgs {
    /// Whether this process only starts the server.
    pub fn detaches(&self) -> bool {
        self.detach && self.detached_log.is_none() && !self.check
    }

    pub fn model_config(&self) -> ModelConfig {
        ModelConfig { idle_release: self.idle_release, replies: self.replies.config(false), ..self.model.config() }
    }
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
    #[command(flatten)]
    pub disk: DiskArgs,
}

#[derive(Args)]
pub struct ListArgs {
    /// List the models that have an alias, and which of them fit
    #[arg(long)]
    pub catalog: bool,
    /// The device that the catalog's models should fit
    #[arg(long, env = "DEWAR_DEVICE", default_value = "auto", value_parser = model::DEVICES.parser())]
    pub device: dewar_runtime::Device,
    #[command(flatten)]
    pub memory: MemoryArgs,
    #[command(flatten)]
    pub disk: DiskArgs,
    /// Print the report as JSON
    #[arg(long, env = "DEWAR_JSON", value_parser = BoolishValueParser::new())]
    pub json: bool,
}

#[derive(Args)]
pub struct DoctorArgs {
    /// The same as --model
    #[arg(value_name = "MODEL")]
    named: Option<PathBuf>,
    #[command(flatten)]
    pub model: ModelArgs,
    /// Print the report as JSON
    #[arg(long, env = "DEWAR_JSON", value_parser = BoolishValueParser::new())]
    pub json: bool,
}

#[derive(Args)]
pub struct RmArgs {
    /// Each an alias, or owner/repo[:variant][@revision]
    #[arg(required = true, value_name = "MODEL")]
    pub models: Vec<PathBuf>,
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
    pub replies: ReplyArgs,
    #[command(flatten)]
    pub engine: EngineArgs,
}

impl LaunchArgs {
    pub fn model_config(&self) -> ModelConfig {
        ModelConfig { replies: self.replies.config(true), ..self.model.config() }
    }
}

#[derive(Args)]
pub struct ShowArgs {
    /// A model, named as for --model
    pub name: PathBuf,
    /// Print only its chat template
    #[arg(long)]
    pub template: bool,
    /// Ask nothing of the hub
    #[arg(long, env = "DEWAR_OFFLINE", value_parser = BoolishValueParser::new())]
    pub offline: bool,
    /// Refuse whatever would send a request off this machine
    #[arg(long, env = "DEWAR_PRIVATE", value_parser = BoolishValueParser::new())]
    pub private: bool,
    /// Print the report as JSON
    #[arg(long, env = "DEWAR_JSON", value_parser = BoolishValueParser::new())]
    pub json: bool,
}

#[derive(Args)]
pub struct PsArgs {
    #[command(flatten)]
    pub key: KeyArgs,
    /// Print the report as JSON
    #[arg(long, env = "DEWAR_JSON", value_parser = BoolishValueParser::new())]
    pub json: bool,
}

#[derive(Args)]
pub struct StopArgs {
    /// Unload this model, and leave its server running
    pub name: Option<String>,
    /// The server's port [default: that of the only one]
    #[arg(long, env = "DEWAR_PORT")]
    pub port: Option<u16>,
    /// Stop every server that `dewar ps` lists
    #[arg(long, conflicts_with = "name")]
    pub all: bool,
    #[command(flatten)]
    pub key: KeyArgs,
}

#[derive(Args)]
pub struct LogsArgs {
    /// The server's port [default: that of the one that wrote last]
    #[arg(long, env = "DEWAR_PORT")]
    pub port: Option<u16>,
    /// Go on printing what it writes
    #[arg(long, short)]
    pub follow: bool,
    /// Print only so many of the last lines
    #[arg(long, short = 'n', value_name = "N")]
    pub lines: Option<usize>,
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
    Clear {
        /// Remove only this kind
        only: Option<Kept>,
    },
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Kept {
    /// The state of conversations, and the last chat of `dewar run`
    Prompts,
    /// Packed weights
    Weights,
}
