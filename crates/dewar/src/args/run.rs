//! The options of `dewar run`.

use std::path::PathBuf;

use clap::Args;
use clap::builder::BoolishValueParser;
use serde_json::{Map, Value, json};

use super::values::*;
use super::{DEFAULT_PORT, EngineArgs, KeyArgs, ModelArgs, SamplingArgs};

#[derive(Args)]
pub struct RunArgs {
    #[command(flatten)]
    pub model: ModelArgs,
    /// The system prompt
    #[arg(long, short, env = "DEWAR_SYSTEM", value_name = "TEXT")]
    pub system: Option<String>,
    /// Go on with the last chat
    #[arg(long = "continue", env = "DEWAR_CONTINUE", value_parser = BoolishValueParser::new())]
    pub continues: bool,
    /// A text file, a PDF or an image to go before the first prompt; repeat it for several
    #[arg(long, short, visible_alias = "attach", env = "DEWAR_FILE", value_name = "FILE")]
    pub file: Vec<PathBuf>,
    /// The same, for an image or a PDF alone
    #[arg(long, env = "DEWAR_IMAGE", value_name = "FILE")]
    pub image: Vec<PathBuf>,
    /// After each reply, show its tokens and speeds
    #[arg(long, visible_alias = "stats", env = "DEWAR_SPEEDS", value_parser = BoolishValueParser::new())]
    pub speeds: bool,
    /// Beside a prompt, wait for piped text however long it takes to begin [default: 5 s]
    #[arg(long, env = "DEWAR_WAIT_FOR_INPUT", value_parser = BoolishValueParser::new())]
    pub wait_for_input: bool,
    /// The port of a running Dewar, which answers if it has the model with these options; 0 always loads it here
    #[arg(long, env = "DEWAR_PORT", default_value_t = DEFAULT_PORT)]
    pub port: u16,
    #[command(flatten)]
    pub key: KeyArgs,
    /// It follows any text that is piped in; with neither, a chat starts. Without --model, a model's name may come
    /// first
    pub prompt: Vec<String>,
    #[command(flatten)]
    pub request: RequestArgs,
    #[command(flatten)]
    pub engine: EngineArgs,
}

#[derive(Args)]
#[command(next_help_heading = "Replies")]
pub struct RequestArgs {
    /// The most tokens in a reply [default: until the context is full]
    #[arg(long, short = 'n', visible_alias = "n-predict", env = "DEWAR_MAX_TOKENS", value_name = "N",
          value_parser = from_one_to(u32::MAX.into()))]
    max_tokens: Option<usize>,
    #[command(flatten)]
    sampling: SamplingArgs,
    /// Above 1, tokens that have occurred are less likely [default: the model's recommendation]
    #[arg(long, visible_alias = "repeat-penalty", env = "DEWAR_REPETITION_PENALTY", value_name = "FACTOR",
          value_parser = factor)]
    repetition_penalty: Option<f64>,
    /// Lowers each token that the reply has used, by -2 to 2 [default: the model's recommendation]
    #[arg(long, env = "DEWAR_PRESENCE_PENALTY", value_name = "P", value_parser = penalty, allow_negative_numbers = true)]
    presence_penalty: Option<f64>,
    /// The same for each time that it has been used [default: the model's recommendation]
    #[arg(long, env = "DEWAR_FREQUENCY_PENALTY", value_name = "P", value_parser = penalty, allow_negative_numbers = true)]
    frequency_penalty: Option<f64>,
    /// Makes sampling repeatable [default: a fresh one]
    #[arg(long, env = "DEWAR_SEED", value_name = "N")]
    seed: Option<u64>,
    /// A text that ends a reply; repeat it for several
    #[arg(long, env = "DEWAR_STOP", value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
}

impl RequestArgs {
    /// Those that were given, as the fields of a request.
    pub fn fields(&self) -> Map<String, Value> {
        let SamplingArgs { temperature, top_p, top_k, min_p, thinking } = self.sampling;
        let Value::Object(mut fields) = json!({
            "max_tokens": self.max_tokens, "temperature": temperature, "top_p": top_p, "top_k": top_k, "min_p": min_p,
            "thinking": thinking, "repetition_penalty": self.repetition_penalty, "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty, "seed": self.seed, "stop": (!self.stop.is_empty()).then_some(&self.stop),
        }) else {
            unreachable!("it is an object")
        };
        fields.retain(|_, value| !value.is_null());
        fields
    }

    /// One option and its value, as the chat's `/set` takes them.
    pub fn field(name: &str, value: &str) -> Result<(String, Value), String> {
        let bare = Self::augment_args(clap::Command::new("set").no_binary_name(true)).mut_args(|arg| arg.env(None));
        let names = Vec::from_iter(bare.get_arguments().filter_map(clap::Arg::get_long)).join(", ");
        let matches = bare.try_get_matches_from([format!("--{}={value}", name.replace('_', "-"))]);
        let parsed = matches.and_then(|matches| <Self as clap::FromArgMatches>::from_arg_matches(&matches));
        let parsed = parsed.map_err(|error| match error.kind() {
            clap::error::ErrorKind::ValueValidation => format!("{name} {}", super::config_file::reason(&error)),
            _ => format!("/set takes a value for one of {names}"),
        })?;
        Ok(parsed.fields().into_iter().next().expect("one was given"))
    }
}
