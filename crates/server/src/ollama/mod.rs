//! Ollama's API.

mod embed;
mod models;
mod reply;
mod request;
mod store;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{any, delete, get, post};
use axum::{Json, Router};
use serde_json::{Value, json};

use crate::App;
use crate::admission::{AdmissionPermit, ApiRequest, Parsed};
use crate::error::{ApiError, Result};
use crate::fields::Fields;
use crate::models::Wanted;
use crate::paths::ollama_model;
use reply::{Lines, Route};

/// The release that replies were compared with. Clients refuse a version that is too low.
const VERSION: &str = "0.24.0";

pub fn routes() -> Router<Arc<App>> {
    let refuse =
        async || ApiError::new(StatusCode::NOT_IMPLEMENTED, "Dewar runs models as they are, and makes or uploads none");
    let unserved = ["/api/create", "/api/copy", "/api/push", "/api/blobs/{digest}"];
    unserved
        .into_iter()
        .fold(Router::new(), |router, path| router.route(path, any(refuse)))
        .route("/api/version", get(async || Json(json!({"version": VERSION}))))
        .route("/api/tags", get(models::tags))
        .route("/api/ps", get(models::ps))
        .route("/api/show", post(models::show))
        .route("/api/chat", post(async |request| generate(request, Route::Chat).await))
        .route("/api/generate", post(async |request| generate(request, Route::Generate).await))
        .route("/api/embed", post(embed::embed))
        .route("/api/embeddings", post(embed::embeddings))
        .route("/api/pull", post(store::pull))
        .route("/api/delete", delete(store::delete))
}

fn timestamp(time: SystemTime) -> String {
    humantime::format_rfc3339_micros(time.clamp(SystemTime::UNIX_EPOCH, SystemTime::UNIX_EPOCH + 2 * FOREVER))
        .to_string()
}

/// Ollama's own command calls anything this far off "Forever".
const FOREVER: Duration = Duration::from_secs(200 * 365 * 24 * 60 * 60);

/// Seconds, or a duration as Go writes it. The inner `None` is for ever, which any negative one means.
fn keep_alive(fields: &Fields) -> Result<Option<Option<Duration>>> {
    fields.optional("keep_alive", "seconds, or a duration such as \"1h30m\"", |value| {
        let seconds = match value.as_f64().or_else(|| value.as_str()?.parse().ok()) {
            Some(seconds) => seconds,
            None if value.as_str()?.starts_with('-') => -1.0,
            None => humantime::parse_duration(value.as_str()?).ok()?.as_secs_f64(),
        };
        Some(Duration::try_from_secs_f64(seconds).ok().filter(|&time| time < FOREVER))
    })
}

/// As `Parsed::start`, with the request's `keep_alive` applied.
async fn start<T: Send + 'static>(
    parsed: Parsed,
    read: impl FnOnce(&AdmissionPermit, &Fields) -> Result<T> + Send + 'static,
) -> Result<T> {
    let (time, models) = (keep_alive(&Fields::root(&parsed.values))?, parsed.app.models.clone());
    let read = move |permit: &AdmissionPermit, fields: &Fields| {
        time.into_iter().for_each(|time| models.keep_alive(&permit.service.name, time));
        read(permit, fields)
    };
    parsed.start(read).await
}

/// A request with nothing to answer loads its model, or with a `keep_alive` of zero unloads it.
async fn generate(request: ApiRequest, route: Route) -> Result<Response> {
    let parsed = request.admit().await?;
    let fields = Fields::root(&parsed.values);
    let is_empty = |key| fields.get(key).is_none_or(|value: &Value| *value == "" || *value == json!([]));
    if !["messages", "prompt", "suffix", "images"].into_iter().all(is_empty) {
        return start(parsed, move |permit, fields| request::start(permit, fields, route)).await?.respond().await;
    }
    let (name, time, models) = (ollama_model(&fields)?, keep_alive(&fields)?, &parsed.app.models);
    let card = models.choose(&Wanted { name: name.map(Into::into), capability: None, is_strict: true }).await?;
    let unloads = time == Some(Some(Duration::ZERO));
    let _lease = if unloads { None } else { Some(models.lease(card.clone()).await?) };
    time.into_iter().for_each(|time| models.keep_alive(&card.name, time));
    Ok(Json(Lines::only(route, name.unwrap_or_default(), if unloads { "unload" } else { "load" })).into_response())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keep_alive_is_seconds_or_a_duration() {
        let read = |value| keep_alive(&Fields::root(json!({"keep_alive": value}).as_object().unwrap())).ok().flatten();
        let given = [json!(0), json!("0"), json!(1.5), json!("1h30m"), json!("5m0s"), json!("1.5s"), json!("0s")];
        assert_eq!(given.map(|it| read(it).unwrap().unwrap().as_millis()), [0, 0, 1500, 5_400_000, 300_000, 1500, 0]);
        assert_eq!(
            [json!(-1), json!("-1m"), json!(1e30), json!("soon")].map(read),
            [Some(None), Some(None), Some(None), None]
        );
    }
}
