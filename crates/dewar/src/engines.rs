//! Starts the engine that `--engine` names.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;
use dewar_hub::Entry;
use dewar_server::{App, Defaults, ModelInfo, Service, Summary};
use serde_json::{Value, json};

use crate::cli::{EngineArgs, EngineKind, ModelArgs, ReplyArgs};
use crate::load::Opened;
use crate::{splash, upstream};

/// A model that answers.
pub struct Started {
    pub service: Service,
    /// Without its summary.
    pub about: ModelInfo,
    /// Where it runs, as words that follow its address.
    pub place: String,
}

/// Whom a server is started for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Clients {
    Any,
    /// Every request is an agent's, whether or not it has tools.
    Agent,
}

impl Started {
    /// Hands the model to the server, and returns the lines that announce it.
    pub fn load_into(
        self,
        app: &App,
        (address, summary): (SocketAddr, Summary),
        (model, replies): (&ModelArgs, ReplyArgs),
        clients: Clients,
    ) -> String {
        let Self { mut service, about, place } = self;
        let entry = Entry::named(&service.name);
        service.defaults =
            replies.defaults().or(if clients == Clients::Agent { service.agent_defaults } else { Defaults::default() });
        service.stops_loops = replies.stop_loops.unwrap_or(clients == Clients::Agent);
        let (name, context) = (&service.name, service.context());
        let formats = formats(service.chat.tool_format().name, service.chat.reasoning_format());
        let defaults = defaults(&json!(service.defaults.or(service.agent_defaults)));
        let lines = format!(
            "Formats   {formats}\n{defaults}Serving {name} at http://{address} on {place}, and a context of {context} tokens"
        );
        let (template, date) = (model.template.template_name(), model.template.date.unwrap_or_default().to_string());
        app.load(service, ModelInfo { summary, alias: entry.map(|entry| entry.alias.into()), template, date, ..about });
        lines
    }
}

/// For the start-up lines, and `dewar status`.
pub fn formats(tools: &str, reasoning: Option<&str>) -> String {
    let is_generic = dewar_chat::ToolFormat::named(tools).is_some_and(|format| format.is_generic());
    let caveat = if is_generic { " (a last resort, which the model may not know; see --tool-format)" } else { "" };
    format!("tool calls {tools}{caveat}, reasoning {}", reasoning.unwrap_or("none"))
}

/// A line with what a request that has tools gets unasked, from the fields of `Defaults`. Empty if that is nothing.
pub fn defaults(with_tools: &Value) -> String {
    let describe = |(key, value): (&String, &Value)| {
        let value = value
            .as_bool()
            .map(|is_on| if is_on { "on" } else { "off" }.into())
            .or(value.as_f64().map(|number| number.to_string()))?;
        Some(format!("--{} {value}", key.replace('_', "-")))
    };
    let flags: Vec<_> = with_tools.as_object().into_iter().flatten().filter_map(describe).collect();
    if flags.is_empty() { String::new() } else { format!("Defaults  with tools, {}\n", flags.join(" ")) }
}

pub fn start(engine: &EngineArgs, model: &ModelArgs, idle_release: Option<Duration>) -> Result<Started> {
    match engine.engine {
        EngineKind::Native => Opened::new(model)?.start(idle_release),
        EngineKind::Splash => splash::Found::new(engine, model, idle_release)?.start(engine),
        EngineKind::Upstream => upstream::start(engine, model),
    }
}
