//! `/api/embed`, and the older `/api/embeddings`.

use std::time::Instant;

use axum::Json;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use serde_json::{Value, json};

use super::start;
use crate::admission::{AdmissionPermit, ApiRequest};
use crate::error::{ApiError, Result};
use crate::fields::Fields;
use crate::paths::ollama_model;
use crate::pooling::Embedding;
use crate::warn::warn;

#[derive(Serialize)]
struct Vectors {
    model: String,
    embeddings: Vec<Vec<f32>>,
    total_duration: u64,
    load_duration: u64,
    prompt_eval_count: usize,
    /// Dewar's own.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    truncated: bool,
}

/// A text that is too long is cut unless the request says otherwise, since this API's clients count on that.
async fn vectors(request: ApiRequest, key: &'static str) -> Result<Vectors> {
    let (began, mut parsed) = (Instant::now(), request.admit().await?);
    // Without a text, the model is only loaded.
    if parsed.values.get(key).is_none_or(|input| input.is_null() || input == "") {
        parsed.values.insert(key.into(), json!([]));
    }
    let read = move |permit: &AdmissionPermit, fields: &Fields| {
        let (load_time, model) = (began.elapsed(), ollama_model(fields)?.unwrap_or_default().to_owned());
        Ok((Embedding::start(permit, fields, key, true)?, load_time, model))
    };
    let (mut embedding, load_time, model) = start(parsed, read).await?;
    embedding.normalizes &= key == "input";
    let (embeddings, batch) = (embedding.vectors().await?, embedding.batch);
    if batch.was_cut {
        warn(&format!(
            "a text was cut to the context of {}, as Ollama's API does unless `truncate` is false",
            batch.model
        ));
    }
    let [total_duration, load_duration] = [began.elapsed(), load_time].map(|time| time.as_nanos() as u64);
    Ok(Vectors {
        model,
        embeddings,
        total_duration,
        load_duration,
        prompt_eval_count: batch.tokens,
        truncated: batch.was_cut,
    })
}

pub async fn embed(request: ApiRequest) -> Result<Response> {
    let vectors = vectors(request, "input").await?;
    tokio::task::spawn_blocking(|| Json(vectors).into_response()).await.map_err(|_| ApiError::fault())
}

pub async fn embeddings(request: ApiRequest) -> Result<Json<Value>> {
    Ok(Json(json!({"embedding": vectors(request, "prompt").await?.embeddings.pop().unwrap_or_default()})))
}
