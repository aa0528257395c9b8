//! `/v1/embeddings`, and what Ollama's routes share with it.

use axum::Json;
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use dewar_engine::Task;
use serde::Serialize;
use serde_json::{Value, json};

use super::Batch;
use crate::admission::{AdmissionPermit, ApiRequest};
use crate::error::{ApiError, Result};
use crate::fields::{Fields, whole};
use crate::limits::TEXTS;
use crate::openai::{Prompt, prompts};

pub struct Embedding {
    pub batch: Batch,
    dimensions: usize,
    pub normalizes: bool,
}

impl Embedding {
    /// `key` holds the texts. `cuts` is what a request without `truncate` gets.
    pub fn start(permit: &AdmissionPermit, fields: &Fields, key: &str, cuts: bool) -> Result<Self> {
        let Task::Embed { width, ref prefix, lowercases } = permit.service.task else { return Err(ApiError::fault()) };
        let within = |value: &Value| whole(value).filter(|count| (1..=width).contains(count));
        let dimensions =
            fields.optional("dimensions", &format!("a whole number from 1 to {width}"), within)?.unwrap_or(width);
        fields.unsupported("embd_normalize", &[json!(2)])?;
        fields.unsupported("add_special_tokens", &[json!(true)])?;
        fields.unsupported("prompt_name", &[])?;
        let (normalizes, mut batch) = (fields.flag_or("normalize", true)?, Batch::new(permit, fields, cuts)?);
        batch.request.selected_logits = (0..dimensions as u32).collect();
        let is_empty = fields.get(key).is_some_and(|input| *input == json!([]));
        let inputs = prompts(fields, key, TEXTS)?.ok_or_else(|| fields.invalid(key, "is required"))?;
        for (index, input) in inputs.into_iter().enumerate().filter(|_| !is_empty) {
            let field = format!("{key}[{index}]");
            match input {
                Prompt::Text(text) => {
                    let text = format!("{prefix}{text}");
                    batch.submit_texts(permit, &field, &[&if lowercases { text.to_lowercase() } else { text }])?;
                }
                Prompt::Tokens(mut tokens) => {
                    if batch.may_cut && tokens.len() > batch.most {
                        (_, batch.was_cut) = (tokens.truncate(batch.most), true);
                    }
                    batch.submit(permit, &field, tokens, None)?;
                }
            }
        }
        Ok(Self { batch, dimensions, normalizes })
    }

    /// A shortened vector is normalized after it is cut.
    pub async fn vectors(&mut self) -> Result<Vec<Vec<f32>>> {
        let mut vectors = self.batch.outputs().await?;
        for vector in &mut vectors {
            vector.truncate(self.dimensions);
            let length = vector.iter().map(|&value| f64::from(value) * f64::from(value)).sum::<f64>().sqrt();
            if self.normalizes && length > 0.0 {
                vector.iter_mut().for_each(|value| *value = (f64::from(*value) / length) as f32);
            }
        }
        Ok(vectors)
    }
}

/// `Value` would write each float with the digits of an f64.
#[derive(Serialize)]
#[serde(untagged)]
enum Encoded {
    Floats(Vec<f32>),
    Base64(String),
}

#[derive(Serialize)]
struct Item {
    object: &'static str,
    index: usize,
    embedding: Encoded,
}

#[derive(Serialize)]
struct List {
    object: &'static str,
    model: String,
    data: Vec<Item>,
    usage: Value,
}

pub async fn embeddings(request: ApiRequest) -> Result<Response> {
    let start = |permit: &AdmissionPermit, fields: &Fields| {
        let is_base64 = match fields.text("encoding_format")?.unwrap_or("float") {
            format @ ("float" | "base64") => format == "base64",
            _ => return Err(fields.invalid("encoding_format", "must be float or base64")),
        };
        Ok((Embedding::start(permit, fields, "input", false)?, is_base64))
    };
    let (mut embedding, is_base64) = request.start(start).await?;
    let (vectors, Batch { model, tokens, .. }) = (embedding.vectors().await?, embedding.batch);
    let item = move |(index, vector): (usize, Vec<f32>)| {
        let bytes = || Vec::from_iter(vector.iter().flat_map(|value| value.to_le_bytes()));
        let embedding = if is_base64 { Encoded::Base64(STANDARD.encode(bytes())) } else { Encoded::Floats(vector) };
        Item { object: "embedding", index, embedding }
    };
    let usage = json!({"prompt_tokens": tokens, "total_tokens": tokens});
    let write = move || {
        Json(List { object: "list", model, data: vectors.into_iter().enumerate().map(item).collect(), usage })
            .into_response()
    };
    tokio::task::spawn_blocking(write).await.map_err(|_| ApiError::fault())
}
