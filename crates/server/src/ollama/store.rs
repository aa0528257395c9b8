//! `/api/pull` and `/api/delete`, which change Dewar's own store.

use std::sync::Arc;

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::sync::watch;

use crate::admission::{ApiRequest, Parsed};
use crate::error::{ApiError, ApiProtocol, Result};
use crate::fields::Fields;
use crate::models::Library;
use crate::paths::ollama_model;
use crate::sse::{KEEP_ALIVE, ndjson};

/// The work goes on if its client leaves, and keeps its place in the queue.
fn change<T: Send + 'static>(
    parsed: Parsed,
    work: impl FnOnce(&dyn Library, &str) -> std::result::Result<T, String> + Send + 'static,
) -> impl Future<Output = Result<T>> {
    let work = tokio::task::spawn_blocking(move || {
        let fields = Fields::root(&parsed.values);
        let name = ollama_model(&fields)?.ok_or_else(|| fields.invalid("model", "is required"))?;
        let no_store =
            || ApiError::new(StatusCode::NOT_IMPLEMENTED, "this server has one model, and no store to change");
        let outcome = work(&**parsed.app.models.library.get().ok_or_else(no_store)?, name.trim_end_matches(":latest"));
        (outcome.map_err(|cause| ApiError::new(StatusCode::BAD_REQUEST, cause)), parsed).0
    });
    async { work.await.map_err(|_| ApiError::fault())? }
}

pub async fn pull(request: ApiRequest) -> Result<Response> {
    let parsed = request.admit().await?;
    let is_streamed = Fields::root(&parsed.values).flag_or("stream", true)?;
    // A slow reader misses steps, and holds nothing up.
    let (sender, mut latest) = watch::channel(json!({"status": "pulling manifest"}));
    let progress = move |file: &str, done: u64, size: u64| {
        // Clients tell the bars apart by a digest.
        let hash = blake3::hash(file.as_bytes()).to_string();
        let status = format!("pulling {}", &hash[..12]);
        sender.send_replace(
            json!({"status": status, "digest": format!("sha256:{hash}"), "total": size, "completed": done}),
        );
    };
    latest.mark_changed();
    let outcome = change(parsed, move |library, name| library.pull(name, Arc::new(progress)));
    if !is_streamed {
        return outcome.await.map(|()| Json(json!({"status": "success"})).into_response());
    }
    let steps = stream::unfold(latest, async |mut latest| {
        tokio::time::timeout(KEEP_ALIVE, latest.changed()).await.unwrap_or(Ok(())).ok()?;
        let step: Value = latest.borrow_and_update().clone();
        Some((step, latest))
    });
    let last =
        async { outcome.await.map_or_else(|error| error.body(ApiProtocol::Ollama), |()| json!({"status": "success"})) };
    Ok(ndjson(steps.chain(stream::once(last))))
}

pub async fn delete(request: ApiRequest) -> Result<()> {
    let was_stored = change(request.admit().await?, |library, name| library.remove(name)).await?;
    was_stored.then_some(()).ok_or_else(|| ApiError::new(StatusCode::NOT_FOUND, "Dewar's own store has no such model"))
}
