//! OpenAI's Completions and Chat Completions.

mod chat;
mod completions;
mod options;
mod reply;

use axum::response::Response;

use crate::error::Result;
use crate::routes::Call;

pub async fn chat(call: Call) -> Result<Response> {
    call.prepare(chat::start).await?.respond().await
}

pub async fn completions(call: Call) -> Result<Response> {
    call.prepare(completions::start).await?.respond().await
}
