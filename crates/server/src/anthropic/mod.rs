//! Anthropic's Messages.

mod reply;
mod request;

use axum::Json;
use axum::response::Response;
use dewar_chat::ReplyStart;
use serde_json::{Value, json};

use crate::call::{AdmissionPermit, Call};
use crate::error::Result;
use crate::events::Reply;
use crate::fields::Fields;
use crate::generation::Turn;
use crate::options::Options;
use reply::Blocks;

pub async fn messages(call: Call) -> Result<Response> {
    call.start(start).await?.respond().await
}

pub async fn count_tokens(call: Call) -> Result<Json<Value>> {
    call.answer(|service, fields| {
        Ok(Json(
            json!({"input_tokens": service.measure(&request::conversation(service, fields)?, fields, "messages")?.tokens.len()}),
        ))
    })
    .await
}

fn start(permit: &AdmissionPermit, fields: &Fields) -> Result<Reply<Blocks>> {
    let service = &permit.service;
    let (options, conversation) =
        (Options::read(service, fields, "max_tokens")?, request::conversation(service, fields)?);
    fields.unsupported("n", &[json!(1)])?;
    let display = fields.object("thinking").unwrap_or(None).map_or(Ok(None), |thinking| thinking.text("display"))?;
    let turn = Turn::new(permit, "messages", options.request, &conversation, options.ends)?;
    let will_think = turn.opening == ReplyStart::Reasoning
        || turn.opening == ReplyStart::Either && conversation.thinking == Some(true);
    let presenter = Blocks::new(&service.name, will_think, display == Some("omitted"));
    Ok(Reply { generation: turn.start(0)?, presenter, stream: options.stream })
}
