//! OpenAI's Responses.

mod input;
mod input_items;
mod item;
mod logprobs;
mod reply;
mod tools;

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, State};
use axum::http::{StatusCode, Uri};
use axum::response::Response;
use dewar_chat::{Conversation, Message, Role};
use dewar_engine::Request;
use serde_json::{Value, json};

use crate::admission::{AdmissionPermit, ApiRequest};
use crate::attachments::Attachments;
use crate::error::{ApiError, Result};
use crate::fields::Fields;
use crate::generation::Turn;
use crate::openai::MAX_ALTERNATIVES;
use crate::options::Options;
use crate::response_store::{History, NOT_STORED, Stored};
use crate::sse::Reply;
use crate::{App, Service, format, reading};
use input::Input;
use reply::Items;
use tools::Tools;

pub async fn create(request: ApiRequest) -> Result<Response> {
    request.start(start).await?.respond().await
}

pub async fn retrieve(State(app): State<Arc<App>>, Path(id): Path<String>) -> Result<Json<Value>> {
    Ok(Json(find(&app, &id)?.response.clone()))
}

pub async fn input_items(State(app): State<Arc<App>>, Path(id): Path<String>, uri: Uri) -> Result<Json<Value>> {
    input_items::page(&find(&app, &id)?.history.items, &uri).map(Json)
}

pub async fn input_tokens(request: ApiRequest) -> Result<Json<Value>> {
    request
        .answer(|service, fields| {
            let tokens = service.measure(&conversation(service, fields)?.0, fields, "input")?.tokens.len();
            Ok(Json(json!({"object": "response.input_tokens", "input_tokens": tokens})))
        })
        .await
}

pub async fn delete(State(app): State<Arc<App>>, Path(id): Path<String>) -> Result<Json<Value>> {
    app.opened()?;
    let was_stored = app.models.entries().iter().any(|entry| entry.responses.remove(&id));
    was_stored.then(|| Json(json!({"id": id, "object": "response", "deleted": true}))).ok_or_else(not_stored)
}

/// Among the responses of every model.
pub fn find(app: &App, id: &str) -> Result<Arc<Stored>> {
    app.opened()?;
    app.models.entries().iter().find_map(|entry| entry.responses.find(id)).ok_or_else(not_stored)
}

pub fn not_stored() -> ApiError {
    ApiError::new(StatusCode::NOT_FOUND, NOT_STORED)
}

fn start(permit: &AdmissionPermit, fields: &Fields) -> Result<Reply<Items>> {
    let service = &permit.service;
    let options = Options::read(service, fields, "max_output_tokens")?;
    fields.unsupported("background", &[json!(false)])?;
    fields.unsupported("n", &[json!(1)])?;
    let (conversation, history, tools) = conversation(service, fields)?;
    let summarizes = fields.object("reasoning")?.map_or(Ok(None), |reasoning| reasoning.text("summary"))?.is_some();
    let request = Request { logprobs: logprobs(fields)?, ..options.request };
    let turn = Turn::new(permit, "input", request, &conversation, options.stop_conditions)?;
    let serializer = Items::new(service, fields, tools, summarizes, fields.flag_or("store", true)?.then_some(history));
    Ok(Reply { generation: turn.start(0)?, serializer, stream: options.stream })
}

/// The count of alternatives, if log-probabilities are asked for.
fn logprobs(fields: &Fields) -> Result<Option<usize>> {
    let included = fields.optional("include", "a list", Value::as_array)?;
    let is_included = included.is_some_and(|names| names.iter().any(|name| name == "message.output_text.logprobs"));
    let alternatives = fields.count("top_logprobs", MAX_ALTERNATIVES)?.unwrap_or(0);
    Ok((is_included || alternatives > 0).then_some(alternatives))
}

fn conversation(service: &Service, fields: &Fields) -> Result<(Conversation, History, Tools)> {
    fields.unsupported("conversation", &[])?;
    fields.unsupported("prompt", &[])?;
    let attachments = Attachments::new(service, fields.text("cache_salt")?);
    let Input { history, items, tools } = Input::read(fields, &service.responses, &attachments)?;
    let instructions = fields.text("instructions")?.map(|text| Message::new(Role::System, text));
    let mut conversation = Conversation {
        messages: instructions.into_iter().chain(history.iter().cloned()).collect(),
        images: attachments.into_images(),
        tools: tools.offered(),
        ..reading::blank(service, fields)
    };
    reading::openai_tool_choice(fields, &mut conversation, tools::flat_name)?;
    let format = fields.object("text")?.map_or(Ok(None), |text| format::typed(&text, "format"))?;
    conversation.format = format.unwrap_or_default();
    let history = History { messages: history, items, images: conversation.images.clone() };
    Ok((reading::complete(service, fields, "input", conversation)?, history, tools))
}
