//! The route table, and the small routes.

use std::sync::Arc;

use axum::extract::State;
use axum::http::{Method, Request, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde::Serialize;
use serde_json::{Value, json};
use tower::ServiceExt;

use crate::admission::ApiRequest;
use crate::error::{ApiError, ApiProtocol, Result};
use crate::fields::Fields;
use crate::limits::TOKENIZED_BYTES;
use crate::options::token_ids;
use crate::{App, anthropic, attachments, infill, judging, listing, ollama, openai, page, pooling, responses, status};

pub fn router(app: Arc<App>) -> Router {
    page::routes()
        .route("/health", get(async || Json(json!({"status": "ok"}))))
        .route("/ready", get(ready))
        .route("/status", get(status::status))
        .route("/metrics", get(status::metrics))
        .route("/v1/models", get(listing::models))
        .route("/v1/models/{*name}", get(listing::models))
        .route("/tokenize", post(tokenize))
        .route("/detokenize", post(detokenize))
        .route("/apply-template", post(apply_template))
        .route("/v1/completions", post(openai::completions))
        .route("/v1/chat/completions", post(openai::chat))
        .route("/v1/responses", post(responses::create))
        .route("/v1/responses/input_tokens", post(responses::input_tokens))
        .route("/v1/responses/{id}/input_items", get(responses::input_items))
        .route("/v1/responses/{id}", get(responses::retrieve).delete(responses::delete))
        .route("/v1/messages", post(anthropic::messages))
        .route("/v1/messages/count_tokens", post(anthropic::count_tokens))
        .route("/v1/systemone", post(judging::system_one))
        .route("/v1/judgments", post(judging::judgments))
        .route("/v1/embeddings", post(pooling::embeddings))
        .route("/v1/rerank", post(pooling::rerank))
        .route("/infill", post(infill::infill))
        .route("/props", get(listing::props))
        .merge(ollama::routes())
        .fallback(no_route)
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, format!("{} does not take {method}", uri.path()))
        })
        .with_state(app)
}

async fn no_route(uri: Uri) -> ApiError {
    let hint = if uri.path().starts_with("/completion") { "; OpenAI's is /v1/completions" } else { "" };
    ApiError::new(StatusCode::NOT_FOUND, format!("there is no route {}{hint}", uri.path()))
}

async fn ready(State(app): State<Arc<App>>) -> Result<Json<Value>> {
    // This route needs no key, so it does not name what is loading.
    app.opened().map_err(|_| ApiError::busy("the model is still loading"))?;
    app.ready()?;
    app.health_error().await.map_or(Ok(Json(json!({"status": "ready"}))), |error| Err(ApiError::busy(error)))
}

async fn tokenize(request: ApiRequest) -> Result<Response> {
    #[derive(Serialize)]
    struct Tokens {
        tokens: Vec<u32>,
    }
    request
        .answer(|service, fields| {
            let text = fields.required("content", Fields::text)?;
            if text.len() > TOKENIZED_BYTES {
                let message = format!("`content` is over {} MiB", TOKENIZED_BYTES >> 20);
                return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message));
            }
            fields.unsupported("with_pieces", &[json!(false)])?;
            let (tokenizer, adds_special) = (&service.chat.tokenizer, fields.flag("add_special_tokens")?);
            let escaped = (!fields.flag_or("parse_special", true)?).then(|| tokenizer.escape_special(text));
            let tokens =
                tokenizer.encode(escaped.as_deref().unwrap_or(text), fields.flag_or("add_special", adds_special)?);
            Ok(Json(Tokens { tokens: tokens.map_err(|cause| fields.invalid("content", cause))? }).into_response())
        })
        .await
}

async fn detokenize(request: ApiRequest) -> Result<Response> {
    request
        .answer(|service, fields| {
            let tokenizer = &service.chat.tokenizer;
            let limit = tokenizer.id_limit().max(service.engine.limits().vocab_size as u32);
            let known = |value| token_ids(value).filter(|ids| ids.iter().all(|&id| id < limit));
            let ids = fields.optional("tokens", &format!("a list of token ids below {limit}"), known)?;
            let ids = ids.ok_or_else(|| fields.invalid("tokens", "is required"))?;
            let text = tokenizer.decode(&ids).map_err(|cause| fields.invalid("tokens", cause))?;
            // The names of llama.cpp and of vLLM.
            Ok(Json(json!({"content": text, "prompt": text})).into_response())
        })
        .await
}

async fn apply_template(request: ApiRequest) -> Result<Response> {
    request
        .answer(|service, fields| {
            let prompt = service.measure(&openai::conversation(service, fields)?, fields, "messages")?.text();
            let mut answer = json!({"prompt": prompt});
            if attachments::has_note(&prompt) {
                answer["has_unseen_files"] = true.into();
            }
            Ok(Json(answer).into_response())
        })
        .await
}

/// Answers a POST from within the process, with an error in OpenAI's shape.
pub async fn respond(app: &Arc<App>, path: &str, body: String) -> Response {
    let mut response = match Request::post(path).body(body) {
        Ok(request) => router(app.clone()).oneshot(request).await.into_response(),
        Err(cause) => ApiError::internal(cause).into_response(),
    };
    response.extensions_mut().remove::<ApiError>().map_or(response, |error| error.in_protocol(ApiProtocol::OpenAi))
}

/// The same for a whole answer. An error is its message.
pub async fn ask(app: &Arc<App>, path: &str, body: &Value) -> std::result::Result<Value, String> {
    let (head, body) = respond(app, path, body.to_string()).await.into_parts();
    let bytes = axum::body::to_bytes(body, usize::MAX).await.map_err(|cause| cause.to_string())?;
    let answer: Value = serde_json::from_slice(&bytes).map_err(|cause| cause.to_string())?;
    if head.status.is_success() {
        Ok(answer)
    } else {
        Err(answer["error"]["message"].as_str().unwrap_or_default().into())
    }
}
