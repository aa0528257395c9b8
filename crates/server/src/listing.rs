//! `/v1/models`, and llama.cpp's `/props`. Neither loads a model.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::Uri;
use axum::response::{IntoResponse, Response};
use dewar_cluster::ServedModel;
use serde_json::{Value, json};

use crate::App;
use crate::card::Capability;
use crate::error::Result;
use crate::models::{Entry, Wanted};

/// A model's entry, with the fields of OpenAI, of Anthropic and of llama.cpp's router.
fn model(ServedModel { name, context, vision, capabilities, .. }: &ServedModel, state: &str) -> Value {
    json!({
        "id": name, "object": "model", "created": 0, "owned_by": "dewar", "max_model_len": context,
        "type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z", "max_input_tokens": context,
        "lifecycle": "active", "vision": vision, "abilities": capabilities, "status": {"value": state},
    })
}

pub async fn models(State(app): State<Arc<App>>, uri: Uri) -> Result<Response> {
    app.opened()?;
    let mut all = Vec::from_iter(app.models.cards().await?.iter().map(|card| card.served()));
    let of_peers = app.config.peering.iter().flat_map(|peering| peering.models());
    all.extend(Vec::from_iter(of_peers.filter(|served| all.iter().all(|own| own.name != served.name))));
    Ok(describe(uri.path(), &all, &app.models.entries()))
}

/// The first of `all` stands for any other name.
pub fn describe(path: &str, all: &[ServedModel], entries: &[Entry]) -> Response {
    let state = |name: &str| entries.iter().find(|entry| entry.card.name == name).map_or("unloaded", Entry::state);
    let model = |served: &ServedModel| model(served, state(&served.name));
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

/// The `model` of a query string.
pub fn queried(uri: &Uri) -> Option<String> {
    form_urlencoded::parse(uri.query()?.as_bytes()).find(|(key, _)| key == "model").map(|(_, name)| name.into())
}

pub async fn props(State(app): State<Arc<App>>, uri: Uri) -> Result<Json<Value>> {
    app.opened()?;
    let card = app.models.choose(&Wanted { name: queried(&uri), capability: None, is_strict: false }).await?;
    let entry = app.models.entries().into_iter().find(|entry| entry.card.name == card.name);
    let service = entry.as_ref().and_then(|entry| Some(&entry.loaded.as_ref()?.service));
    let params = service.map(|service| service.sampling(service.defaults)).map_or(json!({}), |sampling| {
        json!({"temperature": sampling.temperature, "top_k": sampling.top_k, "top_p": sampling.top_p,
            "min_p": sampling.min_p, "repeat_penalty": sampling.repetition_penalty})
    });
    let has_tools = card.can(Capability::Tools);
    Ok(Json(json!({
        "default_generation_settings": {"n_ctx": card.context, "params": params},
        "total_slots": dewar_engine::MAX_NUM_SEQS,
        "model_alias": card.name,
        "model_path": card.name,
        "chat_template": card.template,
        "chat_template_caps": {"supports_tools": has_tools, "supports_tool_calls": has_tools, "supports_system_role": true},
        "modalities": {"vision": card.can(Capability::Vision), "audio": false},
        "build_info": concat!("dewar-", env!("CARGO_PKG_VERSION")),
        "is_sleeping": entry.is_none_or(|entry| entry.state() != "loaded"),
    })))
}
