//! `/v1/completions`

use dewar_chat::{Format, Gap, TextStream, Tokenizer};
use dewar_engine::Request;
use serde_json::{Map, Value, json};

use super::reply::{Choice, Reply, token_name};
use super::{MAX_ALTERNATIVES, MAX_CHOICES, OpenAiOptions};
use crate::admission::AdmissionPermit;
use crate::error::{ApiError, Result};
use crate::fields::Fields;
use crate::generation::{Delta, Generation, for_choice};
use crate::limits::ECHOED_LOGPROBS;
use crate::options::{Options, token_ids};
use crate::repetition::Repetition;
use crate::service::guidance;
use crate::{format, unsupported_fields};

const DEFAULT_MAX_TOKENS: usize = 16;

pub enum Prompt<'a> {
    Text(&'a str),
    Tokens(Vec<u32>),
}

/// `most` is how many there may be.
pub fn prompts<'a>(fields: &Fields<'a>, key: &str, most: usize) -> Result<Option<Vec<Prompt<'a>>>> {
    let one = |value: &'a Value| match value {
        Value::String(text) => Some(Prompt::Text(text)),
        _ => token_ids(value).map(Prompt::Tokens),
    };
    let expected = format!("a string, a list of token ids, or a list of at most {most} of either");
    fields.optional(key, &expected, |value| match one(value) {
        Some(prompt) => Some(vec![prompt]),
        None => value.as_array().filter(|list| list.len() <= most)?.iter().map(one).collect(),
    })
}

pub fn start(permit: &AdmissionPermit, fields: &Fields) -> Result<Reply<TextChoice>> {
    let service = &permit.service;
    let (mut options, own) = (Options::read(service, fields, "max_tokens")?, OpenAiOptions::read(fields)?);
    unsupported_fields::check_prompt(fields)?;
    let infill = fields.text("suffix")?.filter(|suffix| !suffix.is_empty()).zip(service.chat.infill);
    if infill.is_some() {
        fields.unsupported("echo", &[json!(false)])?;
        options.request.end_tokens.extend(options.stop_conditions.infill_end_tokens(service));
    }
    // Only a template knows where reasoning is.
    for key in ["reasoning_budget_tokens", "thinking_token_budget"] {
        fields.unsupported(key, &[json!(-1)])?;
    }
    let guide = service.chat.guide_to(format::read(service, fields, Format::Text)?);
    let (guidance, relaxed) = guidance(guide.map_err(|cause| fields.invalid("response_format", cause))?);
    let max_tokens =
        if options.has_limit { options.request.max_tokens } else { DEFAULT_MAX_TOKENS.max(options.request.min_tokens) };
    let adds_special = fields.flag_or("add_special_tokens", true)?;
    let (logprobs, echo) = (fields.count("logprobs", MAX_ALTERNATIVES)?, fields.flag("echo")?);
    let (tokenizer, context) = (&service.chat.tokenizer, service.context());
    let mut echoed = 0;
    let start_choices = |prompt| {
        let (prompt, text) = match (prompt, infill) {
            (Prompt::Text(prefix), Some((suffix, infill))) => {
                let prompt = infill.prompt(tokenizer, &Gap { prefix, suffix, files: None }, context, None);
                (prompt.map_err(|cause| ApiError::unreadable("prompt", cause, context))?.0, None)
            }
            (Prompt::Tokens(_), Some(_)) => return Err(fields.invalid("prompt", "must be text, beside a `suffix`")),
            (Prompt::Text(text), None) => (
                tokenizer
                    .encode_within(text, adds_special, context)
                    .map_err(|cause| ApiError::unreadable("prompt", cause, context))?,
                Some(text),
            ),
            (Prompt::Tokens(ids), None) => (ids, None),
        };
        echoed += logprobs.filter(|_| echo).map_or(0, |top| (top + 1) * prompt.len() * own.choices);
        if echoed > ECHOED_LOGPROBS {
            return Err(fields.invalid("logprobs", format!("with `echo`, must give at most {ECHOED_LOGPROBS} in all")));
        }
        let decoded = || {
            String::from_utf8_lossy(&prompt.iter().flat_map(|&id| tokenizer.bytes(id)).collect::<Vec<_>>()).into_owned()
        };
        let echo_text = echo.then(|| text.map_or_else(decoded, str::to_owned));
        let repetition = options.stop_conditions.stops_loops(service).then(|| Repetition::new(decoded(), true));
        let added = tokenizer.encode("", adds_special).unwrap_or_default();
        let is_unwritten = |&&id: &&u32| text.is_some_and(|text| !text.as_bytes().starts_with(&tokenizer.bytes(id)));
        let (unwritten, guidance) = (added.iter().take_while(is_unwritten).count(), guidance.clone());
        let request = Request { prompt, max_tokens, guidance, logprobs, score_prompt: echo, ..options.request.clone() };
        let (logprobs, token_ids) = (logprobs.is_some(), own.token_ids);
        let start = |index| {
            let text = options.stop_conditions.apply(TextStream::continuation(options.stop_conditions.stops.clone()));
            let generation = Generation::start(permit, for_choice(&request, index), text);
            let generation = generation.map(|generation| generation.watched(repetition.clone(), None, relaxed.clone()));
            let choice = TextChoice { echo_text: echo_text.clone(), unwritten, logprobs, token_ids, offset: 0 };
            Ok((generation.map_err(|invalid| ApiError::refused("prompt", invalid))?, choice))
        };
        (0..own.choices).map(start).collect::<Result<Vec<_>>>()
    };
    let prompts = fields.required("prompt", |fields, key| prompts(fields, key, MAX_CHOICES))?;
    if prompts.len() * own.choices > MAX_CHOICES {
        return Err(fields.invalid("n", format!("must give at most {MAX_CHOICES} choices for all prompts together")));
    }
    let choices = prompts.into_iter().map(start_choices).collect::<Result<Vec<_>>>()?;
    Ok(Reply::new(service, options.stream, own, choices.into_iter().flatten().collect()))
}

pub struct TextChoice {
    /// The prompt, until it has been echoed.
    echo_text: Option<String>,
    /// The prompt's first tokens, which the tokenizer added to its text.
    unwritten: usize,
    logprobs: bool,
    token_ids: bool,
    /// The characters in the tokens presented so far.
    offset: usize,
}

impl Choice for TextChoice {
    const ID_PREFIX: &str = "cmpl-";
    const OBJECTS: [&str; 2] = ["text_completion"; 2];
    const PROMPT_IDS_IN_ENVELOPE: bool = false;

    fn empty() -> Value {
        json!({"text": "", "logprobs": null})
    }

    fn serialize(&mut self, tokenizer: &Tokenizer, delta: &Delta, _streamed: bool) -> Option<Value> {
        let echo_text = self.echo_text.take();
        if echo_text.is_none() && !self.token_ids && delta.tokens.is_empty() && delta.finish_reason.is_none() {
            return None;
        }
        let echoed = if echo_text.is_some() { &delta.prompt[..] } else { &[] };
        let logprobs = self.logprobs.then(|| {
            let (mut names, mut logprobs, mut tops, mut offsets) = (vec![], vec![], vec![], vec![]);
            let echoed = echoed.iter().enumerate().map(|(index, token)| (token, index >= self.unwritten));
            for (token, in_text) in
                echoed.chain(delta.tokens.iter().map(|token| (token, !tokenizer.is_control(token.id))))
            {
                let bytes = tokenizer.bytes(token.id);
                offsets.push(self.offset);
                // Every character has exactly one byte that does not continue another.
                self.offset += bytes.iter().filter(|&&byte| in_text && byte & 0xC0 != 0x80).count();
                names.push(token_name(bytes));
                logprobs.push(token.score.as_ref().map(|score| score.logprob));
                // The chosen token is always among them.
                tops.push(token.score.as_ref().map(|score| {
                    let listed = score.top.iter().copied().chain([(token.id, score.logprob)]);
                    listed.map(|(id, logprob)| (token_name(tokenizer.bytes(id)), json!(logprob))).collect::<Map<_, _>>()
                }));
            }
            json!({"tokens": names, "token_logprobs": logprobs, "top_logprobs": tops, "text_offset": offsets})
        });
        Some(json!({"text": echo_text.unwrap_or_default() + &delta.parts.text(), "logprobs": logprobs}))
    }
}
