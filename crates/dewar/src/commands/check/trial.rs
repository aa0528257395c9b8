//! Runs prompts through the server's own routes, and notes what they ran on.

use std::collections::BTreeSet;

use anyhow::{Context, Result, anyhow};
use dewar_runtime::{LoadedModel, ModelConfig, machine};
use dewar_server::{App, Config, Service};
use serde_json::{Map, Value, json};

use super::bundle::{Bundle, Case, Facts, Origin};
use super::prompts::{self, Prompts};
use crate::args::ModelArgs;
use crate::ui::progress::planner;
use crate::ui::{terminal, wording};

fn facts<const N: usize>(facts: [(&str, String); N]) -> Facts {
    facts.into_iter().map(|(name, value)| (name.into(), value)).collect()
}

fn short(hash: impl Into<blake3::Hash>) -> String {
    hash.into().to_hex()[..32].into()
}

pub fn run(args: &ModelArgs, mut prompts: Prompts) -> Result<Bundle> {
    // What the disk has kept would hide how prompts are read today.
    let (host, config) = (args.host()?, ModelConfig { cache_disk: None, ..args.config() });
    let plan = planner(&host).fetch(&config).map_err(wording::error)?;
    plan.check_generates().map_err(wording::error)?;
    let (name, program, backend) = (plan.source.name.clone(), plan.own_program()?, plan.placement.backend.info());
    let spinner = terminal::spinner(format!("Loading {name}"));
    let weights = host.install(|| program.fingerprint());
    let tower = plan.model.tower.as_ref().map(|tower| host.install(|| tower.program.fingerprint()));
    let formats: BTreeSet<_> = program.matrices().into_iter().map(|matrix| matrix.format()).collect();
    drop(program);
    let LoadedModel { service, info, .. } = plan.load(&host)?;

    let device = (info.device)();
    let offload = device
        .offload
        .map_or(String::new(), |it| format!("; --gpu-layers {:?} --cpu-moe {}", it.gpu_layers, it.cpu_moe_layers));
    let mut origin = Origin {
        model: facts([
            ("weights", short(weights)),
            ("quantization", Vec::from_iter(formats).join(", ")),
            ("tokenizer and template", short(service.chat.digest())),
            ("sampling defaults", sampling_defaults(&service)),
        ]),
        engine: facts([
            ("version", env!("CARGO_PKG_VERSION").into()),
            ("bits of a cached value", (8 * backend.kv_element_bytes).to_string()),
            ("split", device.ffn_split.map_or("off", |split| split.state).into()),
            ("image pixels", service.media.image_config.map_or(0, |image_config| image_config.most_pixels).to_string()),
        ]),
        device: facts([
            ("kind", device.device.into()),
            ("kernels", device.kernels.unwrap_or_default() + &offload),
            ("driver", backend.driver),
            ("system", format!("{} on {}", std::env::consts::OS, std::env::consts::ARCH)),
        ]),
        settings: facts([
            ("model", name),
            ("revision", info.revision.clone().unwrap_or_default()),
            ("cpu", machine::cpu_name()),
            ("threads", info.threads.to_string()),
            ("drafters", info.drafters.join(", ")),
            ("context", service.context().to_string()),
        ]),
    };
    origin.model.extend(tower.map(|hash| ("vision tower".into(), short(hash))));
    if !service.chat.has_template() {
        prompts::as_plain_texts(&mut prompts);
    }
    let (app, runtime) =
        (App::new(Config::default()), tokio::runtime::Builder::new_current_thread().enable_all().build()?);
    app.load(service, info, Default::default());
    let count = prompts.len();
    let run = |(number, (name, request)): (usize, (String, Map<String, Value>))| {
        spinner.set_message(format!("Running prompt {number} of {count}"));
        let is_chat = request.contains_key("messages");
        let mut body = Value::from(request.clone());
        (body["logprobs"], body["return_token_ids"]) = (if is_chat { json!(true) } else { json!(0) }, json!(true));
        let route = if is_chat { "/v1/chat/completions" } else { "/v1/completions" };
        let reply = runtime.block_on(dewar_server::ask(&app, route, &body)).map_err(|message| anyhow!(message));
        reply.and_then(|reply| case(name.clone(), request, &reply)).with_context(|| format!("the prompt {name:?}"))
    };
    Ok(Bundle::new(origin, (1..).zip(prompts).map(run).collect::<Result<_>>()?))
}

fn sampling_defaults(service: &Service) -> String {
    let it = service.chat.defaults;
    let penalties = [it.repetition_penalty, it.presence_penalty, it.frequency_penalty];
    format!("top_k {}, top_p {}, min_p {}, penalties {penalties:?}", it.top_k, it.top_p, it.min_p)
}

fn case(name: String, request: Map<String, Value>, reply: &Value) -> Result<Case> {
    let (choice, scores) = (&reply["choices"][0], &reply["choices"][0]["logprobs"]);
    let column = |in_chat: &str, in_completions: &str| match scores["content"].as_array() {
        Some(tokens) => tokens.iter().map(|token| token[in_chat].clone()).collect(),
        None => scores[in_completions].clone(),
    };
    let mut message = choice.get("message").cloned().unwrap_or_else(|| json!({"content": choice["text"]}));
    for call in message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten() {
        *call = json!({"function": call["function"]});
    }
    let prompt_tokens = choice.get("prompt_token_ids").unwrap_or(&reply["prompt_token_ids"]);
    Ok(Case {
        name,
        request,
        prompt_tokens: serde_json::from_value(prompt_tokens.clone())?,
        tokens: serde_json::from_value(choice["token_ids"].clone())?,
        logprobs: serde_json::from_value(column("logprob", "token_logprobs"))
            .context("a log-probability is not finite")?,
        pieces: serde_json::from_value(column("token", "tokens"))?,
        message,
        timings: reply["timings"].clone(),
    })
}
