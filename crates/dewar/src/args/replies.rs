//! The options that shape prompts and replies.

use std::path::PathBuf;

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use dewar_chat::{Date, Overrides, ToolFormat};
use dewar_runtime::ReplyConfig;
use dewar_server::Defaults;

use super::values::*;

#[derive(Args)]
pub struct TemplateArgs {
    /// A Jinja file to use in place of the model's chat template
    #[arg(long, visible_alias = "chat-template-file", env = "DEWAR_CHAT_TEMPLATE", value_name = "FILE")]
    pub chat_template: Option<PathBuf>,
    /// How the model calls tools [default: as its template does]
    #[arg(long, env = "DEWAR_TOOL_FORMAT", value_name = "FORMAT",
          value_parser = PossibleValuesParser::new(ToolFormat::ALL.map(|format| format.name)).map(tool_format))]
    pub tool_format: Option<&'static ToolFormat>,
    /// The date that a template is told. With today, prompts change at midnight and are read again [default: fixed]
    #[arg(long, env = "DEWAR_DATE", value_name = "fixed|today|YYYY-MM-DD")]
    pub date: Option<Date>,
}

fn tool_format(name: String) -> &'static ToolFormat {
    ToolFormat::named(&name).expect("clap has checked the name")
}

impl TemplateArgs {
    pub fn overrides(&self) -> Overrides {
        Overrides {
            template: self.chat_template.clone(),
            tool_format: self.tool_format,
            date: self.date.unwrap_or_default(),
            ignores_template: false,
        }
    }
}

#[derive(Args, Clone, Copy)]
pub struct SamplingArgs {
    /// 0 always picks the likeliest token [default: the model's recommendation]
    #[arg(long, visible_alias = "temp", env = "DEWAR_TEMPERATURE", value_name = "T",
          value_parser = temperature, allow_negative_numbers = true)]
    pub temperature: Option<f64>,
    /// Sample from the likeliest tokens that together have this probability [default: the model's recommendation]
    #[arg(long, env = "DEWAR_TOP_P", value_name = "P", value_parser = probability, allow_negative_numbers = true)]
    pub top_p: Option<f64>,
    /// Sample from this many of the likeliest tokens; 0 keeps all [default: the model's recommendation]
    #[arg(long, env = "DEWAR_TOP_K", value_name = "N")]
    pub top_k: Option<usize>,
    /// Leave out tokens with less than this share of the likeliest one's probability [default: the model's
    /// recommendation]
    #[arg(long, env = "DEWAR_MIN_P", value_name = "P", value_parser = probability, allow_negative_numbers = true)]
    pub min_p: Option<f64>,
    /// Whether a model that can reason does so before it answers [default: as its template has it]
    #[arg(long, env = "DEWAR_THINKING", value_name = "on|off", value_parser = on_or_off)]
    pub thinking: Option<bool>,
}

impl SamplingArgs {
    pub fn defaults(self) -> Defaults {
        let Self { temperature, top_p, top_k, min_p, thinking } = self;
        Defaults { temperature, top_p, top_k, min_p, thinking, ..Defaults::default() }
    }
}

#[derive(Args, Clone, Copy)]
#[command(next_help_heading = "Replies (a request's own fields win)")]
pub struct ReplyArgs {
    #[command(flatten)]
    pub sampling: SamplingArgs,
    /// off allows one tool call a turn [default: on, unless the catalog knows better]
    #[arg(long, env = "DEWAR_PARALLEL_CALLS", value_name = "on|off", value_parser = on_or_off)]
    pub parallel_calls: Option<bool>,
    /// Keep a small model at work: make each reply a call or an answer, and remind it of the request [default: off,
    /// unless the catalog knows better]
    #[arg(long, env = "DEWAR_COACHING", value_name = "on|off", value_parser = on_or_off)]
    pub coaching: Option<bool>,
    /// End a reply that only repeats itself [default: on in the launchers, and off in serve]
    #[arg(long, env = "DEWAR_STOP_LOOPS", value_name = "on|off", value_parser = on_or_off, num_args = 0..=1,
          default_missing_value = "on")]
    pub stop_loops: Option<bool>,
}

impl ReplyArgs {
    pub fn config(self, is_for_agent: bool) -> ReplyConfig {
        ReplyConfig { defaults: self.defaults(), is_for_agent, stops_loops: self.stop_loops.unwrap_or(is_for_agent) }
    }

    pub fn defaults(self) -> Defaults {
        Defaults { parallel_calls: self.parallel_calls, coaching: self.coaching, ..self.sampling.defaults() }
    }
}
