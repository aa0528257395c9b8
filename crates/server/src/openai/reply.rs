//! The envelope around choices, as one JSON body or as server-sent events.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::Json;
use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};
use dewar_chat::Tokenizer;
use futures_util::{StreamExt, future, stream};
use serde_json::{Value, json};

use super::options::Options;
use crate::Service;
use crate::error::Result;
use crate::generation::{Counts, Ending, Generation, Piece};

/// How a route presents one choice.
pub trait Choice: Send + 'static {
    const ID_PREFIX: &str;
    /// The `object` of a whole reply, and of a chunk.
    const OBJECTS: [&str; 2];

    /// The route's own fields of the choice, or `None` if a stream has nothing to say yet.
    fn present(&mut self, tokenizer: &Tokenizer, piece: &Piece, streamed: bool) -> Option<Value>;

    /// Where the route keeps `prompt_token_ids`: in the envelope or in the choice.
    const PROMPT_IDS_IN_ENVELOPE: bool;
}

pub struct Reply<C> {
    service: Arc<Service>,
    options: Options,
    choices: Vec<(Generation, C)>,
    id: String,
    created: u64,
}

impl<C: Choice> Reply<C> {
    pub fn new(service: &Arc<Service>, options: Options, choices: Vec<(Generation, C)>) -> Self {
        let created = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let id = format!("{}-{:032x}", C::ID_PREFIX, fastrand::u128(..));
        Self { service: service.clone(), options, choices, id, created }
    }

    pub async fn respond(mut self) -> Result<Response> {
        if self.options.stream {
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
        let pieces = future::try_join_all(self.choices.iter_mut().map(|(generation, _)| generation.whole())).await?;
        pieces.iter().enumerate().for_each(|(index, piece)| _ = self.add_choice(&mut body, index, piece));
        body["usage"] = usage(self.counts());
        body["timings"] = timings(self.counts());
        Ok(Json(body).into_response())
    }

    /// The chunks for the next piece of any choice, and whether more will follow.
    async fn next_chunks(&mut self) -> (Vec<Value>, bool) {
        let open = self.choices.iter_mut().enumerate().filter(|(_, (generation, _))| !generation.has_ended);
        let next = open.map(|(index, (generation, _))| Box::pin(async move { (index, generation.next().await) }));
        let (index, piece) = match future::select_all(next.collect::<Vec<_>>()).await.0 {
            (index, Ok(piece)) => (index, piece),
            (_, Err(error)) => return (vec![error.body()], false),
        };
        let mut chunk = self.envelope();
        if !self.add_choice(&mut chunk, index, &piece) {
            return (Vec::new(), true);
        }
        if self.choices.iter().any(|(generation, _)| !generation.has_ended) {
            return (vec![chunk], true);
        }
        let mut chunks = vec![chunk];
        if self.options.stream_usage {
            chunks.push(self.envelope());
            chunks[1]["usage"] = usage(self.counts());
        }
        chunks.iter_mut().for_each(|chunk| chunk["timings"] = timings(self.counts()));
        (chunks, false)
    }

    fn envelope(&self) -> Value {
        let object = C::OBJECTS[usize::from(self.options.stream)];
        json!({"id": self.id, "object": object, "created": self.created, "model": self.service.name, "choices": []})
    }

    /// Whether there was anything to add.
    fn add_choice(&mut self, envelope: &mut Value, index: usize, piece: &Piece) -> bool {
        let tokenizer = &self.service.chat.tokenizer;
        let presented = self.choices[index].1.present(tokenizer, piece, self.options.stream);
        let Some(mut choice) = presented else { return false };
        choice["index"] = json!(index);
        choice["finish_reason"] =
            json!(piece.ending.map(|ending| if ending == Ending::Stop { "stop" } else { "length" }));
        if self.options.token_ids {
            choice["token_ids"] = piece.tokens.iter().map(|token| token.id).collect();
            if !piece.prompt.is_empty() {
                let holder = if C::PROMPT_IDS_IN_ENVELOPE { &mut *envelope } else { &mut choice };
                holder["prompt_token_ids"] = piece.prompt.iter().map(|token| token.id).collect();
            }
        }
        envelope["choices"].as_array_mut().expect("an envelope lists its choices").push(choice);
        true
    }

    fn counts(&self) -> Counts {
        self.choices.iter().fold(Counts::default(), |sum, (generation, _)| sum + generation.counts)
    }
}

fn usage(counts: Counts) -> Value {
    json!({
        "prompt_tokens": counts.prompt,
        "completion_tokens": counts.generated,
        "total_tokens": counts.prompt + counts.generated,
        "prompt_tokens_details": {"cached_tokens": counts.cached},
    })
}

fn timings(counts: Counts) -> Value {
    let milliseconds = |time: Duration| time.as_micros() as f64 / 1e3;
    json!({
        "cache_n": counts.cached,
        "prompt_n": counts.prompt - counts.cached,
        "prompt_ms": milliseconds(counts.prompt_time),
        "predicted_n": counts.generated,
        "predicted_ms": milliseconds(counts.generation_time),
        "draft_n": counts.drafted,
        "draft_n_accepted": counts.accepted,
    })
}

/// A token as log-probabilities name it. One that is not whole characters is spelled out, as OpenAI does.
pub fn token_name(bytes: Vec<u8>) -> String {
    String::from_utf8(bytes).unwrap_or_else(|error| {
        error.as_bytes().iter().fold("bytes:".to_owned(), |name, byte| format!("{name}\\x{byte:02x}"))
    })
}
