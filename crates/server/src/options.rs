//! The request fields that every route which generates takes.

use dewar_chat::TextStream;
use dewar_engine::{Priority, Request, Sampling};
use serde_json::Value;

use crate::error::Result;
use crate::fields::{Fields, whole};
use crate::limits::{STOP_BYTES, STOP_TOKENS, STOPS};
use crate::{Service, unsupported_fields};

pub struct Options {
    /// Without its prompt and scoring, which each route reads in its own way.
    pub request: Request,
    pub has_limit: bool,
    pub stop_conditions: StopConditions,
    pub stream: bool,
}

/// What stops a reply, besides its end tokens and its length limit.
#[derive(Clone)]
pub struct StopConditions {
    pub stops: Vec<String>,
    /// If set, neither a repetition loop nor text after a tool call stops the reply.
    pub ignore_eos: bool,
    pub min_tokens: usize,
    shows_stop: bool,
    shows_controls: bool,
}

impl StopConditions {
    /// What ends a filled gap, beside the model's usual end tokens.
    pub fn infill_end_tokens(&self, service: &Service) -> impl Iterator<Item = u32> + use<> {
        service.chat.infill.filter(|_| !self.ignore_eos).into_iter().flat_map(|infill| infill.end_tokens())
    }

    /// Whether a reply may be ended for repeating itself.
    pub fn stops_loops(&self, service: &Service) -> bool {
        service.stops_loops && !self.ignore_eos && self.min_tokens == 0
    }

    pub fn apply(&self, text: TextStream) -> TextStream {
        let text = text.showing(self.shows_stop, self.shows_controls).at_least(self.min_tokens);
        if self.ignore_eos { text.unending() } else { text }
    }
}

/// What a bias of `false` comes to.
const BAN: f32 = -100.0;

impl Options {
    /// `limit_key` is the route's own name for the most tokens.
    pub fn read(service: &Service, fields: &Fields, limit_key: &str) -> Result<Self> {
        let few_ids = |value| token_ids(value).filter(|ids| ids.len() <= STOP_TOKENS);
        let mut end_tokens = fields
            .optional("stop_token_ids", &format!("a list of at most {STOP_TOKENS} token ids"), few_ids)?
            .unwrap_or_default();
        let ignore_eos = fields.flag("ignore_eos")?;
        if !ignore_eos {
            end_tokens.extend(&service.chat.end_tokens);
        }
        let mut sampling = sampling(fields, service.sampling(service.defaults_for(fields)))?;
        let mut penalty_window = no_more_than(fields, "repeat_last_n")?;
        if penalty_window == Some(0) {
            (sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty) = (1.0, 0.0, 0.0);
        }
        penalty_window.take_if(|window| *window >= service.context() || !sampling.has_penalties());
        unsupported_fields::check_reply(fields, &sampling)?;
        let limit = token_limit(fields, limit_key)?;
        let min_tokens = no_more_than(fields, "min_tokens")?.filter(|&least| least < usize::MAX).unwrap_or(0);
        if limit.is_some_and(|limit| limit < min_tokens) {
            return Err(fields.invalid("min_tokens", "must not be more than the limit on tokens"));
        }
        let given_stops = [stops(fields, "stop")?, stops(fields, "stop_sequences")?].concat();
        let request = Request {
            max_tokens: limit.unwrap_or(usize::MAX),
            min_tokens,
            sampling,
            penalty_window,
            logit_bias: logit_bias(service, fields)?,
            end_tokens,
            reports_progress: fields.flag("return_progress")? && fields.flag("stream")?,
            cache_salt: fields.text("cache_salt")?.map(str::to_owned),
            priority: read_priority(fields)?,
            ..Request::default()
        };
        let stop_conditions = StopConditions {
            stops: if given_stops.is_empty() { service.stops.clone() } else { given_stops },
            min_tokens,
            ignore_eos,
            shows_stop: fields.flag("include_stop_str_in_output")? || fields.flag("no_stop_trim")?,
            shows_controls: fields.flag_or("skip_special_tokens", true).map(|skips| !skips)?,
        };
        Ok(Self { request, has_limit: limit.is_some(), stop_conditions, stream: fields.flag("stream")? })
    }
}

fn stops(fields: &Fields, key: &str) -> Result<Vec<String>> {
    let one = |stop: &Value| stop.as_str().filter(|stop| stop.len() <= STOP_BYTES).map(str::to_owned);
    let all = |value: &Value| {
        let stops = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        (stops.len() <= STOPS).then(|| stops.iter().map(one).collect())?
    };
    let expected = format!("a string, or a list of at most {STOPS}, of up to {STOP_BYTES} bytes");
    Ok(fields.optional(key, &expected, all)?.unwrap_or_default())
}

pub fn token_ids(value: &Value) -> Option<Vec<u32>> {
    value.as_array()?.iter().map(whole).collect()
}

fn no_more_than(fields: &Fields, key: &str) -> Result<Option<usize>> {
    fields.optional(key, "a whole number, or -1 for no limit", |value| {
        whole::<i128>(value).filter(|&count| count >= -1).map(|count| count.try_into().unwrap_or(usize::MAX))
    })
}

/// Of the vendors' names for the limit, the route's own wins. llama.cpp's `n_predict` applies as well.
fn token_limit(fields: &Fields, own_key: &str) -> Result<Option<usize>> {
    let mut limit = None;
    for key in [own_key, "max_tokens", "max_completion_tokens", "max_output_tokens"] {
        limit = limit.or(no_more_than(fields, key)?);
    }
    Ok(limit.into_iter().chain(no_more_than(fields, "n_predict")?).min())
}

/// OpenAI's object, or llama.cpp's list of pairs, in which a text stands for all of its tokens.
fn logit_bias(service: &Service, fields: &Fields) -> Result<Vec<(u32, f32)>> {
    let vocab_size = service.engine.limits().vocab_size;
    let entry = |tokens: Vec<u32>, bias: &Value| {
        let bias = if *bias == false { BAN } else { bias.as_f64().filter(|bias| bias.abs() <= 100.0)? as f32 };
        tokens.into_iter().map(|token| ((token as usize) < vocab_size).then_some((token, bias))).collect()
    };
    let pair = |pair: &Value| match &pair.as_array()?[..] {
        [Value::String(text), bias] => entry(service.chat.tokenizer.encode_within(text, false, vocab_size).ok()?, bias),
        [token, bias] => entry(vec![whole(token)?], bias),
        _ => None,
    };
    let all = |value: &Value| {
        let entries: Option<Vec<Vec<_>>> = match value {
            Value::Array(pairs) => pairs.iter().map(pair).collect(),
            _ => value.as_object()?.iter().map(|(token, bias)| entry(vec![token.parse().ok()?], bias)).collect(),
        };
        Some(entries?.concat()).filter(|biases| biases.len() <= vocab_size)
    };
    let expected = format!("an object from token ids below {vocab_size} to numbers from -100 to 100");
    Ok(fields.optional("logit_bias", &expected, all)?.unwrap_or_default())
}

pub fn read_priority(fields: &Fields) -> Result<Priority> {
    Ok(fields.optional("priority", "foreground, normal, background or a whole number", priority)?.unwrap_or_default())
}

/// A name, or as in vLLM a number, where lower is sooner.
fn priority(value: &Value) -> Option<Priority> {
    match (value.as_str(), whole::<i128>(value)) {
        (Some("foreground"), _) | (_, Some(..0)) => Some(Priority::Foreground),
        (Some("normal"), _) | (_, Some(0)) => Some(Priority::Normal),
        (Some("background"), _) | (_, Some(1..)) => Some(Priority::Background),
        _ => None,
    }
}

fn sampling(fields: &Fields, defaults: Sampling) -> Result<Sampling> {
    let top_k = fields.optional("top_k", "a whole number, or 0 or -1 to keep all tokens", |value| {
        whole::<i64>(value).filter(|&count| count >= -1).map(|count| count.max(0) as usize)
    })?;
    // As in llama.cpp and vLLM, -1 asks for a fresh seed.
    let seed = |value: &Value| {
        whole(value).or(whole(value).map(|seed: i64| if seed == -1 { defaults.seed } else { seed.cast_unsigned() }))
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
