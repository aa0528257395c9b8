//! The options of `bench` and `check`.

use std::path::PathBuf;

use clap::builder::BoolishValueParser;
use clap::{Args, Subcommand};
use dewar_bench::Suite;
use dewar_bench::gpu::Stage;

use super::ModelArgs;
use super::values::*;

#[derive(Args)]
pub struct BenchArgs {
    #[command(flatten)]
    pub model: ModelArgs,
    /// What to measure
    #[arg(long, env = "DEWAR_SUITE", default_value = "speed", value_parser = SUITES.parser())]
    pub suite: Measured,
    /// The prompt's length [default: 4096 for the conversations suite, and otherwise 256]
    #[arg(long, env = "DEWAR_PROMPT_TOKENS", value_name = "N", value_parser = from_one_to(1 << 24))]
    pub prompt_tokens: Option<usize>,
    /// The tokens to decode after the prompt [default: 160 for the drafting suite, and otherwise 64]
    #[arg(long, env = "DEWAR_DECODE_TOKENS", value_name = "N", value_parser = from_one_to(1 << 24))]
    pub decode_tokens: Option<usize>,
    /// How often to measure; the medians are reported [default: 5 for the speed suite with a prompt under 4096, and
    /// otherwise 3]
    #[arg(long, env = "DEWAR_ROUNDS", value_name = "N", value_parser = from_one_to(1000))]
    pub rounds: Option<usize>,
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
    /// The one stage of the gpu suite to run [default: all]
    #[arg(long, env = "DEWAR_STAGE", value_parser = STAGES.parser())]
    pub stage: Option<Stage>,
    /// The file that the gpu suite appends to [default: dewar-gpu-report.jsonl]
    #[arg(long, env = "DEWAR_REPORT", value_name = "FILE")]
    pub report: Option<PathBuf>,
    /// The most seconds for each stage of the gpu suite [default: 450]
    #[arg(long, env = "DEWAR_TIME_LIMIT", value_name = "SECONDS", value_parser = from_one_to(1 << 20))]
    pub time_limit: Option<usize>,
    /// The gpu suite starts a process for each of its items
    #[arg(long, hide = true, requires = "stage")]
    pub item: Option<String>,
    /// Print the report as JSON
    #[arg(long, env = "DEWAR_JSON", value_parser = BoolishValueParser::new())]
    pub json: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Measured {
    Model(Suite),
    Gpu,
}

const STAGES: Words<Stage> = Words(&[
    ("parity", Stage::Parity, "Whether the GPU is close to the reference, and exact"),
    ("tuning", Stage::Tuning, "The fastest tile sizes, which are remembered"),
    ("speed", Stage::Speed, "Prefill and decode at several depths, beside --peer"),
]);

const SUITES: Words<Measured> = Words(&[
    ("speed", Measured::Model(Suite::Speed), "Prefill, decode and memory, beside the machine's limits"),
    (
        "conversations",
        Measured::Model(Suite::Conversations),
        "Four streams at once, and prompts reused from memory and from disk",
    ),
    (
        "endurance",
        Measured::Model(Suite::Endurance),
        "Time and memory over 1,000 turns, as cached conversations pile up",
    ),
    ("drafting", Measured::Model(Suite::Drafting), "Agent-like work, with drafting and without"),
    (
        "latency",
        Measured::Model(Suite::Latency),
        "Steps of a few rows, and the time from starting a server to its first token",
    ),
    ("agent", Measured::Model(Suite::Agent), "Recorded runs of a coding agent, replayed"),
    ("gpu", Measured::Gpu, "A report on this machine's GPU, with models of its own"),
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
