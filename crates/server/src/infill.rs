//! llama.cpp's `/infill`, which editors ask for the code at the cursor.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};
use dewar_chat::{Format, Gap, TextStream};
use dewar_engine::Request;
use futures_util::future::try_join_all;
use futures_util::{StreamExt, stream};
use serde_json::{Map, Value, json};

use crate::admission::{AdmissionPermit, ApiRequest};
use crate::error::{ApiError, ApiProtocol, Result};
use crate::fields::Fields;
use crate::generation::{FinishReason, Generation, for_choice};
use crate::json::with;
use crate::openai::MAX_CHOICES;
use crate::options::Options;
use crate::service::guidance;
use crate::warn::warn_once;
use crate::{format, unsupported_fields};

pub async fn infill(request: ApiRequest) -> Result<Response> {
    let (fillings, is_streamed) = request.start(start).await?;
    if is_streamed {
        let chunks = stream::select_all(fillings.into_iter().map(|filling| filling.chunks().boxed()));
        let event = |chunk: Value| Ok::<_, Infallible>(Event::default().data(chunk.to_string()));
        return Ok(Sse::new(chunks.map(event)).into_response());
    }
    let mut replies = try_join_all(fillings.into_iter().map(Filling::whole)).await?;
    Ok(Json(if replies.len() == 1 { replies.remove(0) } else { replies.into() }).into_response())
}

/// The fields as every other route has them, without those that only this one obeys.
fn usual_fields(fields: &Fields) -> Map<String, Value> {
    let is_usual = |key: &&str| !key.starts_with("input_") && !["n_indent", "t_max_predict_ms"].contains(key);
    let copy = |key: &str| Some((key.to_owned(), fields.get(key)?.clone()));
    let mut usual = Map::from_iter(fields.keys().filter(is_usual).filter_map(copy));
    // llama.cpp's sampler of this name keeps only the few likeliest tokens.
    if fields.get("samplers").and_then(Value::as_array).is_some_and(|names| names.contains(&json!("infill"))) {
        warn_once("a request names llama.cpp's `infill` sampler, in whose place Dewar takes the likeliest token");
        usual.remove("samplers");
        usual.insert("temperature".into(), 0.into());
    }
    usual
}

fn start(permit: &AdmissionPermit, fields: &Fields) -> Result<(Vec<Filling>, bool)> {
    let (service, usual) = (&permit.service, usual_fields(fields));
    let Options { mut request, stop_conditions, stream, .. } =
        Options::read(service, &Fields::root(&usual), "n_predict")?;
    unsupported_fields::check_prompt(fields)?;
    fields.unsupported("n_probs", &[json!(0)])?;
    request.end_tokens.extend(stop_conditions.infill_end_tokens(service));
    let guide = service.chat.guide_to(format::read(service, fields, Format::Text)?);
    let (guidance, _) = guidance(guide.map_err(|cause| fields.invalid("grammar", cause))?);

    let prefix = [fields.required("input_prefix", Fields::text)?, fields.text("prompt")?.unwrap_or_default()].concat();
    let files = fields.objects("input_extra")?.unwrap_or_default();
    let files =
        files.iter().map(|file| Ok((file.text("filename")?.unwrap_or("file"), file.required("text", Fields::text)?)));
    let gap = Gap {
        prefix: &prefix,
        suffix: fields.required("input_suffix", Fields::text)?,
        files: Some(files.collect::<Result<_>>()?),
    };
    let (context, infill) = (service.context(), service.chat.infill.ok_or_else(ApiError::fault)?);
    // The reply's room does not depend on `n_predict`, so a request that only warms the cache has the same prompt.
    let prompt = infill.prompt(&service.chat.tokenizer, &gap, 64 * context, Some(context - context.div_ceil(8)));
    let (prompt, was_cut) = prompt.map_err(|cause| ApiError::unreadable("input_prefix", cause, context))?;
    let request = Request { prompt, guidance, ..request };

    let time = fields.optional("t_max_predict_ms", "a number", Value::as_f64)?.filter(|&time| time > 0.0);
    let limits = LineLimits {
        least_indent: fields.count("n_indent", u32::MAX as usize)?.unwrap_or(0),
        time: time.and_then(|time| Duration::try_from_secs_f64(time / 1e3).ok()),
        indent: None,
    };
    let names = |value: &Value| value.as_array()?.iter().map(|name| name.as_str().map(Into::into)).collect();
    let picked: Vec<String> = fields.optional("response_fields", "a list of strings", names)?.unwrap_or_default();
    let (picked, count) = (Arc::new(picked), fields.count("n_cmpl", MAX_CHOICES)?.or(fields.count("n", MAX_CHOICES)?));
    let filling = |index| {
        let text = stop_conditions.apply(TextStream::continuation(stop_conditions.stops.clone()));
        let generation = Generation::start(permit, for_choice(&request, index), text);
        let generation = generation.map_err(|invalid| ApiError::refused("input_prefix", invalid))?;
        let fixed = json!({"index": index, "model": service.name, "truncated": was_cut});
        Ok(Filling { generation, limits, fixed, picked: picked.clone() })
    };
    Ok(((0..count.unwrap_or(1).max(1)).map(filling).collect::<Result<_>>()?, stream))
}

/// Ends a text at a line that is indented too little, or at the first line's end after some time.
#[derive(Clone, Copy)]
struct LineLimits {
    least_indent: usize,
    time: Option<Duration>,
    /// The current line's, while it has nothing else. The first line has none, since it begins at the cursor.
    indent: Option<usize>,
}

impl LineLimits {
    /// Where the text ends within this piece, if it does.
    fn end(&mut self, piece: &str, elapsed: Duration) -> Option<usize> {
        piece.char_indices().find_map(|(at, letter)| {
            match (letter, self.indent.take()) {
                ('\n', _) if self.time.is_some_and(|time| elapsed > time) => return Some(at + 1),
                ('\n', _) => self.indent = Some(0),
                (' ' | '\t' | '\r', Some(indent)) => self.indent = Some(indent + 1),
                (_, Some(indent)) if indent < self.least_indent => return Some(at),
                _ => {}
            }
            None
        })
    }
}

struct Filling {
    generation: Generation,
    limits: LineLimits,
    /// The fields that every last chunk has.
    fixed: Value,
    picked: Arc<Vec<String>>,
}

impl Filling {
    /// More text, and after the last of it the fields that end a reply.
    async fn next(&mut self) -> Result<(String, Option<Value>)> {
        let delta = self.generation.next().await?;
        let (mut text, counts) = (delta.parts.text(), self.generation.counts);
        let cut = self.limits.end(&text, counts.generation_time).map(|end| text.truncate(end));
        let (stop_type, word) = match (cut, delta.finish_reason) {
            (None, None) => return Ok((text, None)),
            (None, Some(FinishReason::EndToken)) => ("eos", String::new()),
            (None, Some(FinishReason::StopString(word))) => ("word", word),
            _ => ("limit", String::new()),
        };
        self.generation.has_ended = true;
        let speed =
            |tokens: usize, time: Duration| if time.is_zero() { 0.0 } else { tokens as f64 / time.as_secs_f64() };
        let speeds = json!({"prompt_per_second": speed(counts.prompt - counts.cached, counts.prompt_time),
            "predicted_per_second": speed(counts.generated, counts.generation_time)});
        let ending = json!({"stop": true, "stop_type": stop_type, "stopping_word": word, "tokens_evaluated": counts.prompt,
            "tokens_predicted": counts.generated, "tokens_cached": counts.prompt + counts.generated.saturating_sub(1),
            "timings": with(counts.timings(), speeds)});
        Ok((text, Some(with(self.fixed.clone(), ending))))
    }

    /// A picked field such as `timings/prompt_n` keeps that name.
    fn last_chunk(&self, content: String, ending: Value) -> Value {
        let whole = with(json!({"content": content}), ending);
        let pick = |name: &String| Some((name.clone(), whole.pointer(&format!("/{name}"))?.clone()));
        if self.picked.is_empty() { whole } else { self.picked.iter().filter_map(pick).collect() }
    }

    async fn whole(mut self) -> Result<Value> {
        let mut content = String::new();
        loop {
            let (text, ending) = self.next().await?;
            content += &text;
            if let Some(ending) = ending {
                return Ok(self.last_chunk(content, ending));
            }
        }
    }

    fn chunks(self) -> impl futures_util::Stream<Item = Value> {
        stream::unfold(Some(self), async |filling| {
            let mut filling = filling?;
            Some(match filling.next().await {
                Ok((text, None)) => {
                    (json!({"index": filling.fixed["index"], "content": text, "stop": false}), Some(filling))
                }
                Ok((text, Some(ending))) => (filling.last_chunk(text, ending), None),
                Err(error) => (error.body(ApiProtocol::OpenAi), None),
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_text_ends_at_a_line_that_is_indented_less_however_it_is_cut() {
        let text = "x = 1\n    y = 2\n\n      z\n  done\n";
        for size in 1..text.len() {
            let (mut limits, mut kept) = (LineLimits { least_indent: 4, time: None, indent: None }, String::new());
            for piece in text.as_bytes().chunks(size).map(|bytes| str::from_utf8(bytes).unwrap()) {
                let end = limits.end(piece, Duration::MAX);
                kept += &piece[..end.unwrap_or(piece.len())];
                if end.is_some() {
                    break;
                }
            }
            assert_eq!(kept, "x = 1\n    y = 2\n\n      z\n  ");
        }
        let mut timed = LineLimits { least_indent: 0, time: Some(Duration::from_secs(1)), indent: None };
        assert_eq!([0, 2].map(|seconds| timed.end("a\nb", Duration::from_secs(seconds))), [None, Some(2)]);
    }
}
