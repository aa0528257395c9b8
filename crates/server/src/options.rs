//! The request fields that every route which generates takes.

use dewar_engine::{Priority, Request, Sampling};
use serde_json::{Value, json};

use crate::Service;
use crate::error::Result;
use crate::fields::Fields;
use crate::limits::{STOP_BYTES, STOP_TOKENS, STOPS};

pub struct Options {
    /// Without its prompt, length and scoring, which each route reads in its own way.
    pub request: Request,
    pub ends: Ends,
    pub stream: bool,
}

/// What ends a reply, beside its end tokens and its length.
#[derive(Clone)]
pub struct Ends {
    pub stops: Vec<String>,
    /// Under `ignore_eos`, neither a loop nor text after a call does.
    pub runs_on: bool,
}

impl Options {
    pub fn read(service: &Service, fields: &Fields, stops_key: &str) -> Result<Self> {
        // Any name is served by the loaded model.
        fields.text("model")?;
        fields.unsupported("min_tokens", &[json!(0)])?;
        let few_ids = |value| token_ids(value).filter(|ids| ids.len() <= STOP_TOKENS);
        let mut end_tokens = fields
            .optional("stop_token_ids", &format!("a list of at most {STOP_TOKENS} token ids"), few_ids)?
            .unwrap_or_default();
        let runs_on = fields.flag("ignore_eos")?;
        if !runs_on {
            end_tokens.extend(&service.chat.end_tokens);
        }
        let request = Request {
            sampling: sampling(fields, service.sampling(service.defaults_for(fields)))?,
            logit_bias: logit_bias(fields, service.engine.capacity().vocab_size)?,
            end_tokens,
            reports_progress: fields.flag("return_progress")? && fields.flag("stream")?,
            cache_salt: fields.text("cache_salt")?.map(str::to_owned),
            priority: read_priority(fields)?,
            ..Request::default()
        };
        let stops = fields.optional(
            stops_key,
            &format!("a string, or a list of at most {STOPS}, of up to {STOP_BYTES} bytes"),
            |value| {
                let stops = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
                (stops.len() <= STOPS).then(|| {
                    stops
                        .iter()
                        .map(|stop| stop.as_str().filter(|stop| stop.len() <= STOP_BYTES).map(str::to_owned))
                        .collect()
                })?
            },
        )?;
        Ok(Self { request, ends: Ends { stops: stops.unwrap_or_default(), runs_on }, stream: fields.flag("stream")? })
    }
}

pub fn token_ids(value: &Value) -> Option<Vec<u32>> {
    value.as_array()?.iter().map(|id| id.as_u64()?.try_into().ok()).collect()
}

pub fn token_limit(fields: &Fields, key: &str) -> Result<Option<usize>> {
    fields.optional(key, "a whole number, or -1 for no limit", |value| {
        if value == -1 { Some(usize::MAX) } else { value.as_u64()?.try_into().ok() }
    })
}

fn logit_bias(fields: &Fields, vocab_size: usize) -> Result<Vec<(u32, f32)>> {
    let entry = |(token, bias): (&String, &Value)| {
        let token = token.parse().ok().filter(|&token| (token as usize) < vocab_size)?;
        Some((token, bias.as_f64().filter(|bias| bias.abs() <= 100.0)? as f32))
    };
    let expected = format!("an object from token ids below {vocab_size} to numbers from -100 to 100");
    Ok(fields
        .optional("logit_bias", &expected, |value| {
            value.as_object().filter(|biases| biases.len() <= vocab_size)?.iter().map(entry).collect()
        })?
        .unwrap_or_default())
}

pub fn read_priority(fields: &Fields) -> Result<Priority> {
    Ok(fields.optional("priority", "foreground, normal, background or a whole number", priority)?.unwrap_or_default())
}

/// A name, or as in vLLM a number, where lower is sooner.
fn priority(value: &Value) -> Option<Priority> {
    match (value.as_str(), value.as_i64()) {
        (Some("foreground"), _) | (_, Some(..0)) => Some(Priority::Foreground),
        (Some("normal"), _) | (_, Some(0)) => Some(Priority::Normal),
        (Some("background"), _) | (_, Some(1..)) => Some(Priority::Background),
        _ => None,
    }
}

fn sampling(fields: &Fields, defaults: Sampling) -> Result<Sampling> {
    let top_k = fields.optional("top_k", "a whole number, or 0 or -1 to keep all tokens", |value| {
        value.as_i64().filter(|&count| count >= -1).map(|count| count.max(0) as usize)
    })?;
    // As in llama.cpp and vLLM, -1 asks for a fresh seed.
    let seed = |value: &Value| {
        value.as_u64().or(value.as_i64().map(|seed| if seed == -1 { defaults.seed } else { seed.cast_unsigned() }))
    };
    // llama.cpp's clients use the second name.
    let repetition =
        fields.number("repetition_penalty", 0.01..=100.0)?.or(fields.number("repeat_penalty", 0.01..=100.0)?);
    Ok(Sampling {
        temperature: fields.number("temperature", 0.0..=100.0)?.unwrap_or(defaults.temperature),
        top_k: top_k.unwrap_or(defaults.top_k),
        top_p: fields.number("top_p", 0.0..=1.0)?.unwrap_or(defaults.top_p),
        min_p: fields.number("min_p", 0.0..=1.0)?.unwrap_or(defaults.min_p),
        repetition_penalty: repetition.unwrap_or(defaults.repetition_penalty),
        presence_penalty: fields.number("presence_penalty", -2.0..=2.0)?.unwrap_or(defaults.presence_penalty),
        frequency_penalty: fields.number("frequency_penalty", -2.0..=2.0)?.unwrap_or(defaults.frequency_penalty),
        seed: fields.optional("seed", "a whole number", seed)?.unwrap_or(defaults.seed),
    })
}
