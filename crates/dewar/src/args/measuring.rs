//! The options of `bench` and `check`.

use std::path::PathBuf;

use clap::builder::BoolishValueParser;
use clap::{Args, Subcommand};
use dewar_bench::Suite;

use super::ModelArgs;
use super::values::*;

#[derive(Args)]
pub struct BenchArgs {
    #[command(flatten)]
    pub model: ModelArgs,
    /// What to measure
    #[arg(long, env = "DEWAR_SUITE", default_value = "speed", value_parser = SUITES.parser())]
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
    /// The runs that the agent suite replays, from tools/agent_bench.py --out [default: built in]
    #[arg(long, env = "DEWAR_RUNS", value_name = "DIR")]
    pub runs: Option<PathBuf>,
    /// Print the report as JSON
    #[arg(long, env = "DEWAR_JSON", value_parser = BoolishValueParser::new())]
    pub json: bool,
}

const SUITES: Words<Suite> = Words(&[
    ("speed", Suite::Speed, "Prefill, decode and memory, beside the machine's limits"),
    ("conversations", Suite::Conversations, "Four streams at once, and prompts reused from memory and from disk"),
    ("endurance", Suite::Endurance, "Time and memory over 1,000 turns, as cached conversations pile up"),
    ("drafting", Suite::Drafting, "Agent-like work, with drafting and without"),
    ("latency", Suite::Latency, "Steps of a few rows, and the time from starting a server to its first token"),
    ("agent", Suite::Agent, "Recorded runs of a coding agent, replayed"),
]);

#[derive(Subcommand)]
pub enum CheckAction {
    /// Run some prompts, and keep their answers in a bundle
    Record {
        #[command(flatten)]
        args: CheckArgs,
        /// Your own prompts: texts between lines of ---, or Chat or Completions requests in JSON [default: built in]
        #[arg(long, env = "DEWAR_PROMPTS", value_name = "FILE")]
        prompts: Option<PathBuf>,
        /// Write over a file that is there
        #[arg(long)]
        force: bool,
    },
    /// Run a bundle's prompts again, and fail unless every bit is the same
    Compare(CheckArgs),
}

#[derive(Args)]
pub struct CheckArgs {
    /// The bundle
    pub file: PathBuf,
    #[command(flatten)]
    pub model: ModelArgs,
    /// Fail on malformed output too: loops, broken JSON and broken tool calls
    #[arg(long, env = "DEWAR_STRICT", value_parser = BoolishValueParser::new())]
    pub strict: bool,
    /// Print the report as JSON
    #[arg(long, env = "DEWAR_JSON", value_parser = BoolishValueParser::new())]
    pub json: bool,
}
