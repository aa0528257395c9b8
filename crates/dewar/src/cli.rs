//! Every command and option, each defined once.

use std::path::PathBuf;

use clap::builder::RangedU64ValueParser;
use clap::{Args, Parser, Subcommand, ValueEnum};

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
    /// Measure speed and memory, beside the machine's limits
    Bench(BenchArgs),
}

fn from_one_to(most: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=most)
}

#[derive(Args)]
pub struct ModelArgs {
    /// An alias (smol, smol:360m, smol:135m), owner/repo[:variant][@revision], a folder or a .gguf file [default: smol]
    #[arg(long, short, env = "DEWAR_MODEL")]
    pub model: Option<PathBuf>,
    /// The most tokens in a prompt and its reply [default: the model's own limit]
    #[arg(long, env = "DEWAR_CONTEXT", value_name = "N", value_parser = from_one_to(1 << 24))]
    pub context: Option<usize>,
    /// Threads to compute with [default: the cores that this process may use]
    #[arg(long, env = "DEWAR_THREADS", value_name = "N", value_parser = from_one_to(1024))]
    pub threads: Option<usize>,
    /// Where the model runs
    #[arg(long, env = "DEWAR_DEVICE", value_enum, default_value_t = Device::Auto)]
    pub device: Device,
    /// Quantize float weights on loading
    #[arg(long, env = "DEWAR_QUANT", value_enum, default_value_t = Quantize::None)]
    pub quant: Quantize,
    /// Speculative decoding
    #[arg(long, env = "DEWAR_DRAFT", value_enum, default_value_t = Off::Off)]
    pub draft: Off,
    /// Keeping prompts on disk
    #[arg(long, env = "DEWAR_CACHE_DISK", value_enum, default_value_t = Off::Off)]
    pub cache_disk: Off,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Device {
    /// The fastest one available
    Auto,
    /// Vector kernels for this CPU
    Cpu,
    /// Plain f32: slow, and the yardstick for the others
    Reference,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Quantize {
    /// Run the weights as stored
    None,
    #[value(name = "8bit")]
    Bits8,
    #[value(name = "4bit")]
    Bits4,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Off {
    Off,
}

#[derive(Args)]
pub struct ServeArgs {
    #[command(flatten)]
    pub model: ModelArgs,
    /// The loopback address to listen on
    #[arg(long, env = "DEWAR_HOST", default_value = "127.0.0.1")]
    pub host: String,
    /// The port to listen on; 0 picks a free one
    #[arg(long, env = "DEWAR_PORT", default_value_t = 8000)]
    pub port: u16,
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
}

fn temperature(text: &str) -> Result<f32, &'static str> {
    text.parse().ok().filter(|value| (0.0..=100.0).contains(value)).ok_or("must be a number from 0 to 100")
}

#[derive(Args)]
pub struct BenchArgs {
    #[command(flatten)]
    pub model: ModelArgs,
    /// The prompt's length
    #[arg(long, env = "DEWAR_PROMPT_TOKENS", value_name = "N", default_value_t = 256, value_parser = from_one_to(1 << 24))]
    pub prompt_tokens: usize,
    /// The tokens to decode after the prompt
    #[arg(long, env = "DEWAR_DECODE_TOKENS", value_name = "N", default_value_t = 64, value_parser = from_one_to(1 << 24))]
    pub decode_tokens: usize,
    /// How often to measure; the medians are reported
    #[arg(long, env = "DEWAR_ROUNDS", value_name = "N", default_value_t = 3, value_parser = from_one_to(1000))]
    pub rounds: usize,
    /// The folder of llama.cpp's programs, to run in turn with Dewar on the same GGUF file
    #[arg(long, env = "DEWAR_PEER", value_name = "DIR")]
    pub peer: Option<PathBuf>,
    /// Print the report as JSON
    #[arg(long, env = "DEWAR_JSON")]
    pub json: bool,
}
