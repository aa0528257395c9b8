//! `/api/tags`, `/api/ps` and `/api/show`. None loads a model.

use std::sync::Arc;
use std::time::SystemTime;

use axum::Json;
use axum::extract::State;
use serde_json::{Value, json};

use super::{FOREVER, timestamp};
use crate::admission::ApiRequest;
use crate::card::{Capability, Details, ModelCard};
use crate::error::Result;
use crate::fields::Fields;
use crate::json::with;
use crate::models::Entry;
use crate::{App, paths, status};

fn family(details: &Details) -> &str {
    if details.family.is_empty() { "unknown" } else { &details.family }
}

fn details(details @ Details { format, parameters, quantization, .. }: &Details) -> Value {
    let size = match *parameters as f64 {
        count @ 1e9.. => format!("{:.1}B", count / 1e9),
        count => format!("{:.2}M", count / 1e6),
    };
    json!({"parent_model": "", "format": format, "family": family(details), "families": [family(details)],
        "parameter_size": size, "quantization_level": quantization})
}

fn modified(card: &ModelCard) -> String {
    timestamp(card.details.modified.unwrap_or(SystemTime::UNIX_EPOCH))
}

/// The digest tells versions apart. It is no hash of the weights, which listing does not read.
fn entry(card: &ModelCard) -> Value {
    let name = if card.name.contains(':') { card.name.clone() } else { format!("{}:latest", card.name) };
    let digest = blake3::hash(format!("{name} {} {}", card.details.bytes, modified(card)).as_bytes()).to_string();
    json!({"name": name, "model": name, "size": card.details.bytes, "digest": digest, "details": details(&card.details)})
}

pub async fn tags(State(app): State<Arc<App>>) -> Result<Json<Value>> {
    app.opened()?;
    let listed = |card: &Arc<ModelCard>| {
        with(entry(card), json!({"modified_at": modified(card), "capabilities": card.capability_names()}))
    };
    Ok(Json(json!({"models": Vec::from_iter(app.models.cards().await?.iter().map(listed))})))
}

pub async fn ps(State(app): State<Arc<App>>) -> Result<Json<Value>> {
    app.opened()?;
    let listed = |one: &Entry| {
        let (loaded, size) = (one.loaded.as_ref().filter(|_| !one.has_expired())?, status::memory_bytes(one));
        let on_gpu = if (loaded.info.device)().device == "gpu" { size } else { 0 };
        let expiry = timestamp(SystemTime::now() + one.time_left().unwrap_or(FOREVER));
        let own = json!({"size": size, "expires_at": expiry, "size_vram": on_gpu, "context_length": one.card.context});
        Some(with(entry(&one.card), own))
    };
    Ok(Json(json!({"models": Vec::from_iter(app.models.entries().iter().filter_map(listed))})))
}

pub async fn show(request: ApiRequest) -> Result<Json<Value>> {
    let parsed = request.parse().await?;
    let card = parsed.app.models.choose(&paths::wanted("/api/show", &Fields::root(&parsed.values))?).await?;
    let ModelCard { name, context, template, system, details: own, .. } = &*card;
    // Continue offers completions only for a template that has this word of Go's.
    let mark = if card.can(Capability::Insert) { "{# .Suffix #}" } else { "" };
    let shown = json!({
        "modelfile": format!("FROM {name}\n"),
        "parameters": format!("num_ctx {context}"),
        "template": format!("{template}{mark}"),
        "details": details(own),
        "model_info": {
            "general.architecture": family(own), "general.basename": name, "general.parameter_count": own.parameters,
            format!("{}.context_length", family(own)): context, format!("{}.embedding_length", family(own)): own.width,
        },
        "capabilities": card.capability_names(),
        "modified_at": modified(&card),
    });
    Ok(Json(with(shown, system.as_ref().map_or(json!({}), |system| json!({"system": system})))))
}
