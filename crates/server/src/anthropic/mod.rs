//! Anthropic's Messages.

mod reply;
mod request;

use axum::Json;
use axum::response::Response;
use dewar_chat::ReplyStart;
use serde_json::{Value, json};

use crate::admission::{AdmissionPermit, ApiRequest};
use crate::error::Result;
use crate::fields::Fields;
use crate::generation::Turn;
use crate::options::Options;
use crate::sse::Reply;
use reply::Blocks;

pub async fn messages(request: ApiRequest) -> Result<Response> {
    request.start(start).await?.respond().await
}

pub async fn count_tokens(request: ApiRequest) -> Result<Json<Value>> {
    request
        .answer(|service, fields| {
            let prompt = service.measure(&request::conversation(service, fields)?, fields, "messages")?;
            Ok(Json(json!({"input_tokens": prompt.tokens.len()})))
        })
        .await
}

fn start(permit: &AdmissionPermit, fields: &Fields) -> Result<Reply<Blocks>> {
    let service = &permit.service;
    let (options, conversation) =
        (Options::read(service, fields, "max_tokens")?, request::conversation(service, fields)?);
    fields.unsupported("n", &[json!(1)])?;
    let display = fields.object("thinking").unwrap_or(None).map_or(Ok(None), |thinking| thinking.text("display"))?;
    let turn = Turn::new(permit, "messages", options.request, &conversation, options.stop_conditions)?;
    let will_think = turn.reply_start == ReplyStart::Reasoning
        || turn.reply_start == ReplyStart::Either && conversation.thinking == Some(true);
    let serializer = Blocks::new(&service.name, will_think, display == Some("omitted"));
    Ok(Reply { generation: turn.start(0)?, serializer, stream: options.stream })
}
