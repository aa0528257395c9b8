//! The route table, and the small routes.

use std::sync::Arc;

use axum::extract::State;
use axum::http::{Method, Request, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use dewar_cluster::ServedModel;
use serde::Serialize;
use serde_json::{Value, json};
use tower::ServiceExt;

use crate::admission::ApiRequest;
use crate::error::{ApiError, Result};
use crate::fields::Fields;
use crate::limits::TOKENIZED_BYTES;
use crate::{App, anthropic, judging, openai, page, responses, status};

/// The routes whose body may name a model.
pub const MODEL_ROUTES: [&str; 10] = [
    "/tokenize",
    "/apply-template",
    "/v1/completions",
    "/v1/chat/completions",
    "/v1/responses",
    "/v1/responses/input_tokens",
    "/v1/messages",
    "/v1/messages/count_tokens",
    "/v1/systemone",
    "/v1/judgments",
];

pub fn router(app: Arc<App>) -> Router {
    page::routes()
        .route("/health", get(async || Json(json!({"status": "ok"}))))
        .route("/ready", get(ready))
        .route("/status", get(status::status))
        .route("/metrics", get(status::metrics))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(models))
        .route("/tokenize", post(tokenize))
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
        .fallback(no_route)
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, format!("{} does not take {method}", uri.path()))
        })
        .with_state(app)
}

/// What the log and the metrics call a path. It is never the path itself, which a client may fill with anything.
pub fn pattern(path: &str) -> &'static str {
    let fixed = MODEL_ROUTES.into_iter().chain(["/health", "/ready", "/status", "/metrics", "/v1/models"]);
    fixed.into_iter().find(|route| *route == path).unwrap_or(match path {
        _ if path.starts_with("/v1/models/") => "/v1/models/{name}",
        _ if path.starts_with("/v1/responses/") && path.ends_with("/input_items") => "/v1/responses/{id}/input_items",
        _ if path.starts_with("/v1/responses/") => "/v1/responses/{id}",
        _ if path == dewar_cluster::HELLO_PATH => "/peer",
        _ if page::has(path) => "/",
        _ => "unknown",
    })
}

/// Corrects the path of a client whose base URL lacks `/v1`, has one too many, or ends in a slash. `/completions` is
/// left alone, since llama.cpp answers it in a form of its own.
pub fn normalized_uri(uri: &Uri) -> Option<Uri> {
    let steps: Vec<_> = uri.path().split('/').filter(|step| !step.is_empty()).collect();
    let route = &steps[steps.iter().take_while(|step| **step == "v1").count()..];
    let prefix = match *route.first()? {
        "chat" | "responses" | "messages" | "models" | "systemone" | "judgments" => "/v1",
        "completions" if route.len() < steps.len() => "/v1",
        "health" | "ready" | "tokenize" | "apply-template" => "",
        _ => return None,
    };
    format!("{prefix}/{}{}", route.join("/"), uri.query().map_or(String::new(), |query| format!("?{query}")))
        .parse()
        .ok()
}

async fn no_route(uri: Uri) -> ApiError {
    let hint = if uri.path().starts_with("/completion") { "; OpenAI's is /v1/completions" } else { "" };
    ApiError::new(StatusCode::NOT_FOUND, format!("there is no route {}{hint}", uri.path()))
}

async fn ready(State(app): State<Arc<App>>) -> Result<Json<Value>> {
    app.ready()?;
    app.health_error().await.map_or(Ok(Json(json!({"status": "ready"}))), |error| Err(ApiError::busy(error)))
}

/// A model's entry, with both OpenAI's and Anthropic's fields.
fn model(ServedModel { name, context, vision, .. }: &ServedModel) -> Value {
    json!({
        "id": name, "object": "model", "created": 0, "owned_by": "dewar", "max_model_len": context,
        "type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z", "max_input_tokens": context,
        "lifecycle": "active", "vision": vision,
    })
}

async fn models(State(app): State<Arc<App>>, uri: Uri) -> Result<Response> {
    let service = app.loaded()?;
    let others =
        app.config.peering.iter().flat_map(|peering| peering.models()).filter(|served| served.name != service.name);
    Ok(describe_models(uri.path(), &app.served_model().into_iter().chain(others).collect::<Vec<_>>()))
}

/// The first of `all` serves any other name.
pub fn describe_models(path: &str, all: &[ServedModel]) -> Response {
    if let Some(wanted) = path.strip_prefix("/v1/models/") {
        let wanted = percent_encoding::percent_decode_str(wanted).decode_utf8_lossy();
        return Json(all.iter().find(|served| served.is_called(&wanted)).or(all.first()).map(model)).into_response();
    }
    let (data, names): (Vec<_>, Vec<_>) = all.iter().map(|one| (model(one), &one.name)).unzip();
    let described = |name| json!({"name": name, "description": "Served by Dewar", "release_date": ""});
    Json(json!({
        "object": "list", "data": data, "has_more": false, "first_id": names.first(), "last_id": names.last(),
        "models": names.iter().map(described).collect::<Vec<_>>(),
    }))
    .into_response()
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

async fn apply_template(request: ApiRequest) -> Result<Response> {
    request
        .answer(|service, fields| {
            let prompt = service.measure(&openai::conversation(service, fields)?, fields, "messages")?;
            Ok(Json(json!({"prompt": prompt.text()})).into_response())
        })
        .await
}

/// Answers a request from within the process. An error is its message.
pub async fn ask(app: &Arc<App>, path: &str, body: &Value) -> std::result::Result<Value, String> {
    let request = Request::post(path).body(body.to_string()).map_err(|cause| cause.to_string())?;
    let (head, body) = router(app.clone()).oneshot(request).await.into_response().into_parts();
    if let Some(error) = head.extensions.get::<ApiError>() {
        return Err(error.message.clone());
    }
    let bytes = axum::body::to_bytes(body, usize::MAX).await.map_err(|cause| cause.to_string())?;
    serde_json::from_slice(&bytes).map_err(|cause| cause.to_string())
}
