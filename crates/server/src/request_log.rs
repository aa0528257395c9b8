//! The access log: one line for each request. It holds counts and times, and no text that a client wrote.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use axum::http::{Method, StatusCode};
use dewar_engine::Event;

use crate::metrics::Metrics;
use crate::opaque;

/// The `tracing` target of these lines.
pub const REQUEST_TARGET: &str = "dewar::request";
/// nginx's status for a client that left before it was answered.
const CLIENT_LEFT: u16 = 499;

/// How a reply ended. Of a request's several, the worst counts.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outcome {
    Finished,
    Cancelled,
    Failed,
}

#[derive(Default)]
struct Tally {
    status: Option<StatusCode>,
    outcome: Option<Outcome>,
    cached_tokens: usize,
    new_tokens: usize,
    generated_tokens: usize,
    first_token: Option<Duration>,
    prefill: Duration,
    decode: Duration,
}

/// The line is written when this is dropped, which is after the answer's last byte or when the client leaves.
pub struct RequestLog {
    pub id: String,
    pub metrics: Arc<Metrics>,
    pub arrived: Instant,
    method: &'static str,
    route: &'static str,
    tally: Mutex<Tally>,
}

impl RequestLog {
    /// `route` is a pattern of ours, since a path is the client's text.
    pub fn new(metrics: &Arc<Metrics>, method: &Method, route: &'static str) -> Arc<Self> {
        let method = ["GET", "POST", "DELETE", "HEAD", "OPTIONS"].into_iter().find(|known| method == known);
        Arc::new(Self {
            id: opaque::id("req_"),
            metrics: metrics.clone(),
            arrived: Instant::now(),
            method: method.unwrap_or("other"),
            route,
            tally: Mutex::default(),
        })
    }

    fn tally(&self) -> MutexGuard<'_, Tally> {
        self.tally.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn set_status(&self, status: StatusCode) {
        self.tally().status = Some(status);
    }

    pub fn add_outcome(&self, outcome: Outcome) {
        let mut tally = self.tally();
        tally.outcome = tally.outcome.max(Some(outcome));
    }

    /// Counts an event of a reply whose prompt has `prompt` tokens. Replies run side by side, so the longest times
    /// count.
    pub fn count(&self, event: &Event, prompt: usize) {
        let mut tally = self.tally();
        match *event {
            Event::Prefilled { cached, elapsed, .. } => {
                tally.cached_tokens += cached;
                tally.new_tokens += prompt.saturating_sub(cached);
                tally.prefill = tally.prefill.max(elapsed);
            }
            Event::Token { elapsed, .. } => {
                tally.generated_tokens += 1;
                tally.first_token.get_or_insert_with(|| self.arrived.elapsed());
                tally.decode = tally.decode.max(elapsed);
            }
            _ => {}
        }
    }
}

fn milliseconds(time: Duration) -> f64 {
    (time.as_micros() / 100) as f64 / 10.0
}

impl Drop for RequestLog {
    fn drop(&mut self) {
        let (Self { id, method, route, .. }, tally) = (&*self, self.tally());
        let status = tally.status.map_or(CLIENT_LEFT, |status| status.as_u16());
        self.metrics.count_request(route, status);
        let outcome = tally.outcome.map(|outcome| match outcome {
            Outcome::Finished => "finished",
            Outcome::Cancelled => "cancelled",
            Outcome::Failed => "failed",
        });
        let ran = outcome.map(|_| &*tally);
        macro_rules! line {
            ($level:ident) => {
                tracing::$level!(
                    target: REQUEST_TARGET,
                    id = %id,
                    method = %method,
                    route = %route,
                    status,
                    outcome = outcome.map(tracing::field::display),
                    cached_tokens = ran.map(|ran| ran.cached_tokens),
                    new_tokens = ran.map(|ran| ran.new_tokens),
                    generated_tokens = ran.map(|ran| ran.generated_tokens),
                    first_token_ms = tally.first_token.map(milliseconds),
                    prefill_ms = ran.map(|ran| milliseconds(ran.prefill)),
                    decode_ms = ran.map(|ran| milliseconds(ran.decode)),
                    total_ms = milliseconds(self.arrived.elapsed()),
                )
            };
        }
        // Monitors, launchers and the page ask for these several times a second.
        let is_poll =
            ["/health", "/ready", "/status", "/metrics", "/peer", "/page/markdown"].contains(route) && status != 401;
        if is_poll { line!(debug) } else { line!(info) }
    }
}
