//! OpenAI's Completions and Chat Completions.

mod chat;
mod completions;
mod reply;

use axum::response::Response;

pub use chat::{conversation, logprob_entry};
pub use completions::{Prompt, prompts};

use crate::admission::ApiRequest;
use crate::error::Result;
use crate::fields::{Fields, whole};

pub const MAX_ALTERNATIVES: usize = 20;
pub const MAX_CHOICES: usize = 128;

pub async fn chat(request: ApiRequest) -> Result<Response> {
    request.start(chat::start).await?.respond().await
}

pub async fn completions(request: ApiRequest) -> Result<Response> {
    request.start(completions::start).await?.respond().await
}

/// The fields that only these two routes have.
#[derive(Clone, Copy)]
struct OpenAiOptions {
    /// For each prompt.
    choices: usize,
    stream_usage: bool,
    token_ids: bool,
}

impl OpenAiOptions {
    fn read(fields: &Fields) -> Result<Self> {
        let count = |key| {
            fields.optional(key, &format!("a whole number from 1 to {MAX_CHOICES}"), |value| {
                whole(value).filter(|count| (1..=MAX_CHOICES).contains(count))
            })
        };
        let choices = count("n_cmpl")?.or(count("n")?).unwrap_or(1);
        fields.unsupported("best_of", &[1.into(), choices.into()])?;
        Ok(Self {
            choices,
            stream_usage: fields
                .object("stream_options")?
                .map_or(Ok(false), |options| options.flag("include_usage"))?,
            token_ids: fields.flag("return_token_ids")?,
        })
    }
}
