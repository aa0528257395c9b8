//! `dewar status`

use std::io::{self, Write};

use anyhow::{Context, Result, bail};
use indicatif::HumanBytes;
use serde_json::Value;

use crate::args::StatusArgs;
use crate::client::{self, Probe};
use crate::ui::{banner, terminal};

pub fn status(args: &StatusArgs) -> Result<()> {
    let (host, port) = (client::reachable_host(&args.host), args.port);
    let status = match client::ask(&host, port, "/status", args.key.api_key.as_deref())? {
        Probe::Answer(status) => status,
        Probe::Nothing => bail!("no Dewar runs at {host}:{port}; start `dewar serve`, or give its --port"),
        Probe::AnotherProgram => {
            bail!("{host}:{port} is held by another program, or an older Dewar; try another --port")
        }
        Probe::Busy(reason) => bail!("the Dewar at {host}:{port} cannot answer yet: {reason}; try again in a moment"),
    };
    let report = if args.json { format!("{status:#}") } else { in_words(&status)? };
    Ok(writeln!(io::stdout(), "{}", terminal::harmless(&report))?)
}

fn in_words(status: &Value) -> Result<String> {
    let summary = serde_json::from_value(status["summary"].clone()).context("the server's status has no summary")?;
    let at = |path: &str| status.pointer(path).unwrap_or(&Value::Null);
    let text = |path| at(path).as_str().map_or_else(|| at(path).to_string(), Into::into);
    let bytes = |path| at(path).as_u64().map_or("an unknown size".into(), |bytes| HumanBytes(bytes).to_string());
    let figure = |path, scale: f64, unit| {
        at(path).as_f64().map_or("none yet".into(), |value| format!("{:.1}{unit}", value * scale))
    };
    let aside = |path, label| at(path).as_str().map_or(String::new(), |value| format!(", {label}{value}"));
    let drafters: Vec<_> = at("/model/drafters").as_array().into_iter().flatten().filter_map(Value::as_str).collect();
    let drafters = if drafters.is_empty() { "nothing".into() } else { drafters.join(" and ") };
    let uptime =
        humantime::format_duration(std::time::Duration::from_secs(at("/uptime_seconds").as_u64().unwrap_or(0)));
    let peers = match at("/peers") {
        Value::Null => String::new(),
        peers => format!("Peers     {}\n", banner::peers(peers).join("\n          ")),
    };
    let misses = at("/cache/last_miss/explanation").as_str().map_or(String::new(), |last| {
        format!(", turns that missed {}\n          In the last of them, {last}.", text("/cache/misses"))
    });
    let formats = banner::formats(&text("/model/tool_format"), at("/model/reasoning_format").as_str());
    let defaults = banner::defaults(at("/defaults/with_tools"));
    let (models, is_loaded) = (at("/models").as_array().map_or(&[][..], Vec::as_slice), !at("/device").is_null());
    let formats = if is_loaded { format!("Formats   {formats}\n") } else { String::new() };
    let is_released = models.iter().any(|model| model["name"] == *at("/model/name") && model["state"] == "sleeping");
    let released = if is_released { "; released while idle, and the next request loads it" } else { "" };
    let mut lines = vec![
        format!("{}\n{formats}{defaults}{peers}", banner::summary(&summary)),
        format!(
            "Server    Dewar {}, process {}{}, {}{}, up for {uptime}, engine restarts {}",
            text("/version"),
            text("/process_id"),
            aside("/machine", "on "),
            text("/state"),
            aside("/trouble", "since "),
            text("/engine_restarts")
        ),
        format!(
            "Model     {}{}, weights {}, context {}, drafting with {drafters}{released}",
            text("/model/name"),
            aside("/model/revision", "revision "),
            banner::weights(at("/model")),
            text("/model/context")
        ),
        format!(
            "Device    {}{}, threads {}",
            text("/device/name"),
            aside("/device/kernels", "kernels "),
            text("/device/threads")
        ),
        format!(
            "Memory    {} of at most {}, weights {}",
            bytes("/memory/resident_bytes"),
            bytes("/memory/limit_bytes"),
            bytes("/memory/weight_bytes")
        ),
        format!(
            "Queue     {} of {} places, replies running {} and waiting {}",
            text("/queue/requests"),
            text("/queue/size"),
            text("/queue/running"),
            text("/queue/waiting")
        ),
        format!(
            "Cache     {} of {}, prompt tokens reused {}{misses}",
            bytes("/cache/bytes"),
            bytes("/cache/limit_bytes"),
            figure("/cache/reuse", 100.0, "%")
        ),
        format!(
            "Speeds    prompts {}, replies {}, draft tokens accepted {}",
            figure("/speeds/prefill_tokens_per_second", 1.0, " tok/s"),
            figure("/speeds/decode_tokens_per_second", 1.0, " tok/s"),
            figure("/speeds/draft_acceptance", 100.0, "%")
        ),
    ];
    lines.retain(|line| is_loaded || !line.starts_with("Model") && !line.starts_with("Device"));
    lines.extend(at("/loading").as_str().map(|progress| format!("Busy      {progress}")));
    let reading = |_| {
        format!("Busy      reading prompts, {} of {} tokens", text("/queue/prefill/done"), text("/queue/prefill/total"))
    };
    lines.extend(at("/queue/prefill").as_object().map(reading));
    if models.len() > 1 || !is_loaded {
        let each = Vec::from_iter(models.iter().map(model_line)).join("\n          ");
        lines.push(format!("Models    {}", if each.is_empty() { "none loaded yet" } else { &each }));
    }
    Ok(lines.join("\n"))
}

fn model_line(model: &Value) -> String {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let ([name, purpose], state) = ([&model["name"], &model["capabilities"][0]].map(text), banner::state(model));
    let memory = model["memory_bytes"].as_u64().filter(|&bytes| bytes > 0);
    let memory = memory.map_or(String::new(), |bytes| format!(" in {}", HumanBytes(bytes)));
    format!(
        "{name}, for {purpose}: {state}{memory}, context {}, requests {}, weights {}",
        model["context"],
        model["requests"],
        banner::weights(model)
    )
}
