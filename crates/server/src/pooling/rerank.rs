//! `/v1/rerank`, in the form of Cohere and Jina, or with `texts` in that of Text Embeddings Inference (TEI).

use axum::Json;
use dewar_engine::Task;
use serde_json::{Value, json};

use super::Batch;
use crate::admission::{AdmissionPermit, ApiRequest};
use crate::error::{ApiError, Result};
use crate::fields::Fields;
use crate::limits::TEXTS;

struct Ranking {
    batch: Batch,
    has_sigmoid: bool,
    is_tei: bool,
    top: usize,
    /// The documents, if the reply is to repeat them.
    returned: Option<Vec<String>>,
}

fn start(permit: &AdmissionPermit, fields: &Fields) -> Result<Ranking> {
    let (query, is_tei) = (fields.required("query", Fields::text)?, fields.get("texts").is_some());
    let key = if is_tei { "texts" } else { "documents" };
    let documents =
        fields.optional(key, &format!("a list of at most {TEXTS} strings, or objects with a `text`"), |value| {
            let documents = value.as_array().filter(|list| list.len() <= TEXTS)?.iter();
            documents.map(|document| document.get("text").unwrap_or(document).as_str()).collect::<Option<Vec<_>>>()
        })?;
    let documents = documents.ok_or_else(|| fields.invalid(key, "is required"))?;
    for key in ["instruction", "max_tokens_per_doc", "max_chunks_per_doc", "rank_fields"] {
        fields.unsupported(key, &[])?;
    }
    let (tokenizer, mut batch) = (&permit.service.chat.tokenizer, Batch::new(permit, fields, false)?);
    let query = tokenizer.escape_special(query);
    for (index, document) in documents.iter().enumerate() {
        let (field, document) = (format!("{key}[{index}]"), tokenizer.escape_special(document));
        match &permit.service.task {
            Task::YesOrNo { template, is_cut } => {
                ask(&mut batch, permit, &field, (template, *is_cut), [&query, &document])?
            }
            _ => batch.submit_texts(permit, &field, &[&query, &document])?,
        }
    }
    let has_sigmoid = permit.service.task != Task::Classify { has_sigmoid: false } && !fields.flag("raw_scores")?;
    let top = fields.count("top_n", usize::MAX)?.filter(|&top| top > 0).unwrap_or(usize::MAX);
    let returns = fields.flag("return_documents")? || fields.flag("return_text")?;
    Ok(Ranking {
        batch,
        has_sigmoid,
        is_tei,
        top,
        returned: returns.then(|| documents.into_iter().map(Into::into).collect()),
    })
}

/// Asks a language model for the logits of `yes` and `no`. Only the document is ever cut.
fn ask(
    batch: &mut Batch,
    permit: &AdmissionPermit,
    field: &str,
    (template, is_cut): (&str, bool),
    [query, document]: [&str; 2],
) -> Result<()> {
    let (tokenizer, unfit) =
        (&permit.service.chat.tokenizer, || ApiError::internal("this model's template or tokenizer is no reranker's"));
    let answers = if is_cut { Some((0, 1)) } else { tokenizer.id("yes").zip(tokenizer.id("no")) };
    batch.request.selected_logits = answers.map(|(yes, no)| vec![yes, no]).ok_or_else(unfit)?;
    let (before, after) = template.split_once("{document}").ok_or_else(unfit)?;
    let (before, after) =
        (before.replacen("{query}", query, 1), tokenizer.encode(after, false).map_err(ApiError::internal)?);
    let (text, room) = (format!("{before}{document}"), batch.most.saturating_sub(after.len()));
    let tokens =
        if batch.may_cut { tokenizer.encode_start(&text, room) } else { tokenizer.encode_within(&text, false, room) };
    let mut tokens = tokens.map_err(|cause| batch.unreadable(field, cause))?;
    let has_room = || tokenizer.encode_start(&before, room).is_ok_and(|opening| opening.len() < room);
    if batch.may_cut && tokens.len() > room {
        has_room().then_some(()).ok_or_else(|| ApiError::invalid("query", "leaves no room for a document"))?;
        (_, batch.was_cut) = (tokens.truncate(room), true);
    }
    batch.submit(permit, field, [tokens, after].concat(), None)
}

pub async fn rerank(request: ApiRequest) -> Result<Json<Value>> {
    let Ranking { mut batch, has_sigmoid, is_tei, top, returned } = request.start(start).await?;
    let score = |output: &Vec<f32>| {
        let logit = f64::from(output[0]) - output.get(1).copied().map_or(0.0, f64::from);
        if has_sigmoid { 1.0 / (1.0 + (-logit).exp()) } else { logit }
    };
    let mut ranked = Vec::from_iter(batch.outputs().await?.iter().map(score).enumerate());
    ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
    let result = |(index, score): (usize, f64)| match (is_tei, returned.as_ref().map(|texts| &texts[index])) {
        (true, None) => json!({"index": index, "score": score}),
        (true, Some(text)) => json!({"index": index, "score": score, "text": text}),
        (false, None) => json!({"index": index, "relevance_score": score}),
        (false, Some(text)) => json!({"index": index, "relevance_score": score, "document": {"text": text}}),
    };
    let (results, Batch { model, tokens, .. }) = (Value::from_iter(ranked.into_iter().take(top).map(result)), batch);
    let usage = json!({"prompt_tokens": tokens, "total_tokens": tokens});
    Ok(Json(if is_tei {
        results
    } else {
        json!({"object": "list", "model": model, "results": results, "usage": usage})
    }))
}
