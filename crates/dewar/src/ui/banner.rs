//! The lines that announce a server. `dewar status` shows them too.

use std::net::SocketAddr;

use dewar_runtime::LoadedModel;
use dewar_server::Summary;
use serde_json::{Value, json};

use super::layout;

pub fn summary(Summary { reach, runs, keeps, .. }: &Summary) -> String {
    format!("Reach     {reach}\nRuns      {runs}\nKeeps     {}", keeps.join("\n          "))
}

pub fn model(LoadedModel { service, place, placement, .. }: &LoadedModel, address: SocketAddr) -> String {
    let (name, context) = (&service.name, service.context());
    if service.task != dewar_engine::Task::Generate {
        return format!("Serving {name} at http://{address} on {place}, for texts of up to {context} tokens");
    }
    let formats = formats(service.chat.tool_format().name, service.chat.reasoning_format());
    let defaults = defaults(&json!(service.defaults.or(service.agent_defaults)));
    let layout = placement.as_ref().map(layout::of).map_or(String::new(), |holdings| layout::lines(&holdings));
    format!(
        "{layout}Formats   {formats}\n{defaults}Serving {name} at http://{address} on {place}, and a context of {context} tokens"
    )
}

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

/// `peers` is as in `/status`.
pub fn peers(peers: &Value) -> Vec<String> {
    let line = |peer: &Value| {
        let text = |path| peer.pointer(path).and_then(Value::as_str).unwrap_or_default().replace(char::is_control, " ");
        let model = match text("/model/engine").as_str() {
            "" => "no model".into(),
            "upstream" => format!("{}, through an upstream that sees the prompts too", text("/model/name")),
            _ => format!("{}, context {}", text("/model/name"), peer["model"]["context"]),
        };
        format!("{} at {}: {model}", text("/machine"), text("/address"))
    };
    let lines: Vec<_> = peers.as_array().into_iter().flatten().map(line).collect();
    let none =
        "None found. Each needs `dewar serve --cluster`; where mDNS is blocked, name them with --peer HOST:PORT.";
    if lines.is_empty() { vec![none.into()] } else { lines }
}

/// The stored type of a model in `/status`, and what it is quantized to on loading.
pub fn weights(model: &Value) -> String {
    let stored = model["quantization"].as_str().filter(|stored| !stored.is_empty()).unwrap_or("unknown");
    let quant = model["quant"].as_str().or(model["options"]["quant"].as_str()).filter(|&quant| quant != "none");
    quant.map_or(stored.into(), |quant| format!("{quant} from {stored}"))
}

pub fn state(model: &Value) -> String {
    match model["state"].as_str().unwrap_or_default() {
        "sleeping" => "released while idle".into(),
        state => state.into(),
    }
}
