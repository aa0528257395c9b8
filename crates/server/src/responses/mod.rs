//! OpenAI's Responses.

mod input;
mod item;
mod reply;
mod store;
mod tools;

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::Response;
use dewar_chat::{Conversation, Message, Role};
use dewar_engine::Request;
use serde_json::{Value, json};

pub use store::Store;

use crate::attachments::Attachments;
use crate::call::{Call, Ticket};
use crate::error::{ApiError, Result};
use crate::events::Reply;
use crate::fields::Fields;
use crate::generation::Turn;
use crate::options::{Options, token_limit};
use crate::{App, reading};
use input::Input;
use reply::Items;
use store::History;

pub async fn create(call: Call) -> Result<Response> {
    call.start(start).await?.respond().await
}

pub async fn retrieve(State(app): State<Arc<App>>, Path(id): Path<String>) -> Result<Json<Value>> {
    app.loaded()?.responses.find(&id).map(|stored| Json(stored.response.clone())).ok_or_else(not_stored)
}

pub async fn delete(State(app): State<Arc<App>>, Path(id): Path<String>) -> Result<Json<Value>> {
    let was_stored = app.loaded()?.responses.remove(&id);
    was_stored.then(|| Json(json!({"id": id, "object": "response", "deleted": true}))).ok_or_else(not_stored)
}

pub fn not_stored() -> ApiError {
    ApiError::new(StatusCode::NOT_FOUND, store::NOT_STORED)
}

fn start(ticket: &Ticket, fields: &Fields) -> Result<Reply<Items>> {
    let service = &ticket.service;
    let options = Options::read(service, fields, "stop")?;
    fields.unsupported("background", &[json!(false)])?;
    fields.unsupported("conversation", &[])?;
    fields.unsupported("prompt", &[])?;
    let attachments = Attachments::new(service, fields.text("cache_salt")?);
    let Input { history, tools } = Input::read(fields, &service.responses, &attachments)?;
    let instructions = fields.text("instructions")?.map(|text| Message::new(Role::System, text));
    let mut conversation = Conversation {
        messages: instructions.into_iter().chain(history.iter().cloned()).collect(),
        pictures: attachments.into_pictures(),
        tools: tools.offered(),
        ..reading::blank(service, fields)
    };
    reading::openai_tool_choice(fields, &mut conversation, tools::flat_name)?;
    let mut summarizes = false;
    if let Some(reasoning) = fields.object("reasoning")? {
        reading::effort(&reasoning, "effort", &mut conversation)?;
        summarizes = reasoning.text("summary")?.is_some();
    }
    if let Some(format) = fields.object("text")?.map_or(Ok(None), |text| text.object("format"))? {
        conversation.format = reading::format(&format, &format)?;
    }
    let conversation = reading::complete(service, fields, "input", conversation)?;

    let max_tokens = token_limit(fields, "max_output_tokens")?.unwrap_or(usize::MAX);
    let kept = (fields.get("store").is_none() || fields.flag("store")?)
        .then(|| History { messages: history, pictures: conversation.pictures.clone() });
    let turn = Turn::new(ticket, "input", Request { max_tokens, ..options.request }, &conversation, options.ends)?;
    let presenter = Items::new(service, fields, tools, summarizes, kept);
    Ok(Reply { generation: turn.start(0)?, presenter, stream: options.stream })
}
