//! `/v1/completions`

use std::sync::Arc;

use dewar_chat::{TextStream, Tokenizer};
use dewar_engine::Request;
use serde_json::{Map, Value, json};

use super::options::{MAX_ALTERNATIVES, Options, token_ids, token_limit};
use super::reply::{Choice, Reply, token_name};
use crate::Service;
use crate::error::{ApiError, Result};
use crate::fields::Fields;
use crate::generation::{Generation, Piece};

const DEFAULT_MAX_TOKENS: usize = 16;
const MAX_PROMPTS: usize = 128;

enum Prompt<'a> {
    Text(&'a str),
    Tokens(Vec<u32>),
}

fn prompts<'a>(fields: &Fields<'a>, key: &str) -> Result<Option<Vec<Prompt<'a>>>> {
    let one = |value: &'a Value| match value {
        Value::String(text) => Some(Prompt::Text(text)),
        _ => token_ids(value).map(Prompt::Tokens),
    };
    let expected = format!("a string, a list of token ids, or a list of at most {MAX_PROMPTS} of either");
    fields.optional(key, &expected, |value| match one(value) {
        Some(prompt) => Some(vec![prompt]),
        None => value.as_array().filter(|list| list.len() <= MAX_PROMPTS)?.iter().map(one).collect(),
    })
}

pub fn start(service: &Arc<Service>, fields: &Fields) -> Result<Reply<TextChoice>> {
    let options = Options::read(service, fields)?;
    fields.unsupported("best_of", &[json!(1)])?;
    fields.unsupported("suffix", &[json!("")])?;
    let max_tokens = token_limit(fields, "max_tokens")?.unwrap_or(DEFAULT_MAX_TOKENS);
    let (logprobs, echo) = (fields.count("logprobs", MAX_ALTERNATIVES)?, fields.flag("echo")?);
    let tokenizer = &service.chat.tokenizer;
    let start_choice = |prompt| {
        let (prompt, text) = match prompt {
            Prompt::Text(text) => {
                (tokenizer.encode(text, true).map_err(|cause| fields.invalid("prompt", cause))?, Some(text))
            }
            Prompt::Tokens(ids) => (ids, None),
        };
        let decoded = || {
            String::from_utf8_lossy(&prompt.iter().flat_map(|&id| tokenizer.bytes(id)).collect::<Vec<_>>()).into_owned()
        };
        let echo_text = echo.then(|| text.map_or_else(decoded, str::to_owned));
        let unwritten = if text.is_some() { tokenizer.encode("", true).map_or(0, |added| added.len()) } else { 0 };
        let request = Request { prompt, max_tokens, logprobs, score_prompt: echo, ..options.request.clone() };
        let generation = Generation::start(service, request, TextStream::continuation(options.stops.clone()));
        let choice =
            TextChoice { echo_text, unwritten, logprobs: logprobs.is_some(), token_ids: options.token_ids, offset: 0 };
        Ok((generation.map_err(|refusal| ApiError::refused("prompt", refusal))?, choice))
    };
    let choices = fields.required("prompt", prompts)?.into_iter().map(start_choice).collect::<Result<_>>()?;
    Ok(Reply::new(service, options, choices))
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
    const ID_PREFIX: &str = "cmpl";
    const OBJECTS: [&str; 2] = ["text_completion"; 2];
    const PROMPT_IDS_IN_ENVELOPE: bool = false;

    fn present(&mut self, tokenizer: &Tokenizer, piece: &Piece, _streamed: bool) -> Option<Value> {
        let echo_text = self.echo_text.take();
        if echo_text.is_none() && !self.token_ids && piece.tokens.is_empty() && piece.ending.is_none() {
            return None;
        }
        let echoed = if echo_text.is_some() { &piece.prompt[..] } else { &[] };
        let logprobs = self.logprobs.then(|| {
            let (mut names, mut logprobs, mut tops, mut offsets) = (vec![], vec![], vec![], vec![]);
            let echoed = echoed.iter().enumerate().map(|(index, token)| (token, index >= self.unwritten));
            for (token, in_text) in
                echoed.chain(piece.tokens.iter().map(|token| (token, !tokenizer.is_control(token.id))))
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
        Some(json!({"text": echo_text.unwrap_or_default() + &piece.text, "logprobs": logprobs}))
    }
}
