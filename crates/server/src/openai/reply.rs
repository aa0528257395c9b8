//! The envelope around choices, as one JSON body or as server-sent events.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::SystemTime;

use axum::Json;
use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};
use dewar_chat::Tokenizer;
use futures_util::{StreamExt, future, stream};
use serde_json::{Value, json};

use super::OpenAiOptions;
use crate::Service;
use crate::error::{ApiError, ApiProtocol, Result};
use crate::generation::{Counts, Delta, FinishReason, Generation};
use crate::json::with;
use crate::opaque::id;
use crate::sse::KEEP_ALIVE;

/// How a route serializes one choice.
pub trait Choice: Send + 'static {
    const ID_PREFIX: &str;
    /// The `object` of a whole reply, and of a chunk.
    const OBJECTS: [&str; 2];

    /// The route's own fields of a streamed choice that adds nothing.
    fn empty() -> Value;

    /// The route's own fields of the choice, or `None` if a stream has nothing to say yet.
    fn serialize(&mut self, tokenizer: &Tokenizer, delta: &Delta, streamed: bool) -> Option<Value>;

    /// Where the route keeps `prompt_token_ids`: in the envelope or in the choice.
    const PROMPT_IDS_IN_ENVELOPE: bool;
}

pub struct Reply<C> {
    service: Arc<Service>,
    stream: bool,
    options: OpenAiOptions,
    choices: Vec<(Generation, C)>,
    id: String,
    created: u64,
}

impl<C: Choice> Reply<C> {
    pub fn new(service: &Arc<Service>, stream: bool, options: OpenAiOptions, choices: Vec<(Generation, C)>) -> Self {
        let created = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        Self { service: service.clone(), stream, options, choices, id: id(C::ID_PREFIX), created }
    }

    pub async fn respond(self) -> Result<Response> {
        let headers = self.choices.first().map(|(generation, _)| generation.relaxed.headers());
        Ok((headers, self.body().await?).into_response())
    }

    async fn body(mut self) -> Result<Response> {
        if self.stream {
            let chunks = stream::unfold(Some(self), async |reply| {
                let mut reply = reply?;
                let (chunks, more) = reply.next_chunks().await;
                Some((stream::iter(chunks), more.then_some(reply)))
            });
            let data = chunks.flatten().map(|chunk| chunk.to_string()).chain(stream::iter(["[DONE]".to_owned()]));
            return Ok(Sse::new(data.map(|data| Ok::<_, Infallible>(Event::default().data(data)))).into_response());
        }
        let mut body = self.envelope();
        // All at once, so that each meets its stop strings in time.
        let deltas = future::try_join_all(self.choices.iter_mut().map(|(generation, _)| generation.whole())).await?;
        // With log-probabilities, this can take long.
        let build = move || {
            deltas.iter().enumerate().for_each(|(index, delta)| _ = self.add_choice(&mut body, index, delta));
            body["usage"] = self.usage();
            body["timings"] = self.counts().timings();
            Json(body).into_response()
        };
        tokio::task::spawn_blocking(build).await.map_err(|_| ApiError::fault())
    }

    /// The chunks for the next delta of any choice, and whether more will follow.
    async fn next_chunks(&mut self) -> (Vec<Value>, bool) {
        let open = self.choices.iter_mut().enumerate().filter(|(_, (generation, _))| !generation.has_ended);
        let next = open.map(|(index, (generation, _))| Box::pin(async move { (index, generation.next().await) }));
        let Ok(((index, delta), ..)) = tokio::time::timeout(KEEP_ALIVE, future::select_all(next)).await else {
            let open = self.choices.iter().position(|(generation, _)| !generation.has_ended);
            return (vec![self.empty_chunk(open.unwrap_or(0))], true);
        };
        let delta = match delta {
            Ok(Delta { progress: Some(progress), .. }) => {
                return (vec![with(self.empty_chunk(index), json!({"prompt_progress": progress}))], true);
            }
            Ok(delta) => delta,
            Err(error) => return (vec![error.body(ApiProtocol::OpenAi)], false),
        };
        let mut chunk = self.envelope();
        if !self.add_choice(&mut chunk, index, &delta) {
            return (Vec::new(), true);
        }
        if self.choices.iter().any(|(generation, _)| !generation.has_ended) {
            return (vec![chunk], true);
        }
        let mut chunks = vec![chunk];
        if self.options.stream_usage {
            chunks.push(self.envelope());
            chunks[1]["usage"] = self.usage();
        }
        chunks.iter_mut().for_each(|chunk| chunk["timings"] = self.counts().timings());
        (chunks, false)
    }

    fn envelope(&self) -> Value {
        let object = C::OBJECTS[usize::from(self.stream)];
        json!({"id": self.id, "object": object, "created": self.created, "model": self.service.name, "choices": []})
    }

    fn empty_chunk(&self, index: usize) -> Value {
        with(self.envelope(), json!({"choices": [with(C::empty(), json!({"index": index, "finish_reason": null}))]}))
    }

    /// Whether there was anything to add.
    fn add_choice(&mut self, envelope: &mut Value, index: usize, delta: &Delta) -> bool {
        let tokenizer = &self.service.chat.tokenizer;
        let serialized = self.choices[index].1.serialize(tokenizer, delta, self.stream);
        let Some(serialized) = serialized else { return false };
        let reason = delta
            .finish_reason
            .as_ref()
            .map(|finish_reason| if *finish_reason == FinishReason::Length { "length" } else { "stop" });
        let mut choice = with(json!({"index": index, "finish_reason": reason}), serialized);
        if self.options.token_ids {
            choice["token_ids"] = delta.tokens.iter().map(|token| token.id).collect();
            if !delta.prompt.is_empty() {
                let holder = if C::PROMPT_IDS_IN_ENVELOPE { &mut *envelope } else { &mut choice };
                holder["prompt_token_ids"] = delta.prompt.iter().map(|token| token.id).collect();
            }
        }
        envelope["choices"].as_array_mut().expect("an envelope lists its choices").push(choice);
        true
    }

    /// A prompt counts once, however many choices it has.
    fn counts(&self) -> Counts {
        let each = self.choices.iter().enumerate().map(|(index, (generation, _))| match index % self.options.choices {
            0 => generation.counts,
            _ => Counts { prompt: 0, cached: 0, prompt_time: Default::default(), ..generation.counts },
        });
        each.fold(Counts::default(), |sum, counts| sum + counts)
    }

    fn usage(&self) -> Value {
        let counts = self.counts();
        json!({
            "prompt_tokens": counts.prompt,
            "completion_tokens": counts.generated,
            "total_tokens": counts.prompt + counts.generated,
            "prompt_tokens_details": {"cached_tokens": counts.cached},
            "completion_tokens_details": {"reasoning_tokens": counts.reasoning},
        })
    }
}

/// A token as log-probabilities name it. One that is not whole characters is spelled out, as OpenAI does.
pub fn token_name(bytes: Vec<u8>) -> String {
    String::from_utf8(bytes).unwrap_or_else(|error| {
        error.as_bytes().iter().fold("bytes:".to_owned(), |name, byte| format!("{name}\\x{byte:02x}"))
    })
}
