//! `/v1/judgments`: one question, with the logits behind its answer.

use std::time::Instant;

use axum::Json;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::{OptionScorer, PROMPT_VERSION, Question, is_content, softmax, verdicts};
use crate::admission::{AdmissionPermit, ApiRequest};
use crate::error::Result;
use crate::fields::Fields;
use crate::generation::Generation;
use crate::json::with;

const FIELDS: [&str; 8] = ["id", "question", "state", "options", "model", "timeout", "priority", "cache_salt"];
const MOST_OPTIONS: usize = 16;

pub async fn judgments(request: ApiRequest) -> Result<Json<Value>> {
    let began = Instant::now();
    let (generation, reply) = request.start(start).await?;
    let verdict = verdicts(vec![generation]).await?.remove(0);
    let tokens = verdict.counts.prompt;
    let outcome = json!({
        "probabilities": softmax(&verdict.logits), "option_logits": verdict.logits, "input_tokens": tokens,
        "forward_seconds": verdict.counts.prompt_time.as_secs_f64(), "total_seconds": began.elapsed().as_secs_f64(),
        "usage": {"prompt_tokens": tokens, "completion_tokens": 0, "total_tokens": tokens},
        "timings": verdict.counts.timings(),
    });
    Ok(Json(with(reply, outcome)))
}

fn filled<'a>(fields: &Fields<'a>, key: &str) -> Result<Option<&'a str>> {
    fields.optional(key, "a string that is not empty", |value| value.as_str().filter(|text| !text.is_empty()))
}

/// With the part of the reply that is known at once.
fn start(permit: &AdmissionPermit, fields: &Fields) -> Result<(Generation, Value)> {
    if let Some(unknown) = fields.keys().find(|key| !FIELDS.contains(key)) {
        return Err(fields.invalid(&format!("{unknown:.100}"), "is not a field of this route"));
    }
    let (id, criterion) = (fields.required("id", filled)?, fields.required("question", filled)?);
    let state =
        fields.get("state").filter(|state| is_content(state) && ![json!(""), json!({}), json!([])].contains(state));
    let state = state.ok_or_else(|| fields.invalid("state", "must be a string, object or list that is not empty"))?;
    let listed = fields.required("options", Fields::objects)?;
    if !(2..=MOST_OPTIONS).contains(&listed.len()) {
        return Err(fields.invalid("options", format!("must hold 2 to {MOST_OPTIONS} options")));
    }
    let (mut ids, mut options) = (Vec::new(), Vec::new());
    for option in &listed {
        let id = option.required("id", Fields::text)?;
        if ids.contains(&id) {
            return Err(option.invalid("id", "must differ from the others"));
        }
        ids.push(id);
        options.push(json!({"description": option.required("description", Fields::text)?}));
    }

    let scorer = OptionScorer::new(permit, fields, state, "letter", options.len())?;
    let (request, prompt) = scorer.ask(&Question { criterion: Some(criterion.into()), options })?;
    let digest: String = Sha256::digest(prompt.text()).iter().map(|byte| format!("{byte:02x}")).collect();
    let reply = json!({
        "id": id, "option_ids": ids, "answer_token_ids": request.selected_logits, "model": {"id": permit.service.name},
        "prompt_sha256": digest, "prompt_version": PROMPT_VERSION,
        "readout": "The logits of the options' letters, after the prompt's last token",
        "probability_status": "Shares among these options alone, and not calibrated",
    });
    Ok((scorer.start(request)?, reply))
}
