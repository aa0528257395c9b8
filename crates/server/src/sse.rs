//! Server-sent events (SSE) for the protocols with named events: Anthropic's Messages and OpenAI's Responses. Ollama's
//! are bare lines of JSON. A reply that is not streamed comes from the same serializer.

use std::convert::Infallible;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::http::header;
use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, stream};
use serde_json::Value;
use tokio::time::Instant;

use crate::admission::in_time;
use crate::error::{ApiError, Result};
use crate::generation::{Counts, Delta, Generation};

/// Agents hang up on a stream that has only comments or pings for some minutes.
pub const KEEP_ALIVE: Duration = Duration::from_secs(10);

/// Turns a generation's deltas into one protocol's events. Each method adds its events to `out`.
pub trait StreamSerializer: Send + 'static {
    /// Each event is a line of JSON, with no SSE around it.
    const IS_NDJSON: bool = false;

    fn begin(&mut self, counts: Counts, out: &mut Vec<Value>);
    fn serialize(&mut self, delta: Delta, counts: Counts, out: &mut Vec<Value>);
    /// Sends a real event with no content, since agents do not count SSE comments or pings as activity.
    fn keep_alive(&mut self, out: &mut Vec<Value>);
    fn fail(&mut self, error: ApiError, out: &mut Vec<Value>);
    /// The whole response body, after the last delta.
    fn into_whole(self) -> Value;
}

pub struct Reply<P> {
    pub generation: Generation,
    pub serializer: P,
    pub stream: bool,
}

impl<P: StreamSerializer> Reply<P> {
    pub async fn respond(self) -> Result<Response> {
        Ok((self.generation.relaxed.headers(), self.body().await?).into_response())
    }

    async fn body(mut self) -> Result<Response> {
        let mut first = Vec::new();
        self.serializer.begin(self.generation.counts, &mut first);
        if !self.stream {
            while !self.generation.has_ended {
                let delta = self.generation.next().await?;
                self.serializer.serialize(delta, self.generation.counts, &mut Vec::new());
            }
            return Ok(Json(self.serializer.into_whole()).into_response());
        }
        let rest = stream::unfold((self, Instant::now()), async |(mut reply, mut last_news)| {
            let events = reply.next_events(&mut last_news).await?;
            Some((stream::iter(events), (reply, last_news)))
        });
        if P::IS_NDJSON {
            return Ok(ndjson(stream::iter(first).chain(rest.flatten())));
        }
        let named =
            |event: Value| Event::default().event(event["type"].as_str().unwrap_or_default()).data(event.to_string());
        Ok(Sse::new(stream::iter(first).chain(rest.flatten()).map(named).map(Ok::<_, Infallible>)).into_response())
    }

    async fn next_events(&mut self, last_news: &mut Instant) -> Option<Vec<Value>> {
        if self.generation.has_ended {
            return None;
        }
        let (mut out, due, mut is_news) = (Vec::new(), *last_news + KEEP_ALIVE, true);
        match in_time(Some(due), self.generation.next()).await.ok() {
            Some(Ok(delta)) => {
                is_news = delta.progress.is_none();
                self.serializer.serialize(delta, self.generation.counts, &mut out);
            }
            Some(Err(error)) => self.serializer.fail(error, &mut out),
            None => self.serializer.keep_alive(&mut out),
        }
        if is_news && !out.is_empty() {
            *last_news = Instant::now();
        }
        Some(out)
    }
}

pub fn ndjson(events: impl Stream<Item = Value> + Send + 'static) -> Response {
    let lines = events.map(|event| Ok::<_, Infallible>(format!("{event}\n")));
    ([(header::CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(lines)).into_response()
}
