//! Running totals, and `/metrics`.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use dewar_engine::{Drafts, Event};
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;

use crate::App;
use crate::error::{ApiError, Result};

#[derive(Default)]
pub struct Totals {
    pub replies: Counter,
    pub failed: Counter,
    pub refused: Counter,
    prompt_tokens: Counter,
    cached_tokens: Counter,
    prefill_seconds: Counter<f64, AtomicU64>,
    generated_tokens: Counter,
    decoded_tokens: Counter,
    decode_seconds: Counter<f64, AtomicU64>,
    drafted_tokens: Counter,
    accepted_tokens: Counter,
}

/// Adds one reply's events to the totals.
pub struct Meter {
    totals: Arc<Totals>,
    prompt: usize,
    /// As of the last token.
    last: Option<(Drafts, Duration)>,
}

impl Meter {
    pub fn new(totals: &Arc<Totals>, prompt: usize) -> Self {
        Self { totals: totals.clone(), prompt, last: None }
    }

    pub fn count(&mut self, event: &Event) {
        let totals = &self.totals;
        match *event {
            Event::Prefilled { cached, elapsed, .. } => {
                totals.prompt_tokens.inc_by(self.prompt as u64);
                totals.cached_tokens.inc_by(cached as u64);
                totals.prefill_seconds.inc_by(elapsed.as_secs_f64());
            }
            Event::Token { drafts, elapsed, .. } => {
                totals.generated_tokens.inc();
                // The first token comes with the prompt.
                let Some((before, then)) = self.last.replace((drafts, elapsed)) else { return };
                totals.decoded_tokens.inc();
                totals.decode_seconds.inc_by(elapsed.saturating_sub(then).as_secs_f64());
                totals.drafted_tokens.inc_by((drafts.checked - before.checked) as u64);
                totals.accepted_tokens.inc_by((drafts.accepted - before.accepted) as u64);
            }
            Event::Failed(_) => _ = totals.failed.inc(),
            _ => {}
        }
    }
}

impl Totals {
    /// Each one's name, meaning and value.
    pub fn list(&self) -> [(&'static str, &'static str, f64); 11] {
        let whole = |counter: &Counter| counter.get() as f64;
        [
            ("replies", "Replies that were begun", whole(&self.replies)),
            ("failed_replies", "Replies that the engine failed", whole(&self.failed)),
            ("refused_requests", "Requests that were told to come back later", whole(&self.refused)),
            ("prompt_tokens", "Tokens in prompts that were read to their end", whole(&self.prompt_tokens)),
            ("cached_tokens", "Those of them that came from a cache", whole(&self.cached_tokens)),
            ("prefill_seconds", "Time spent on those prompts, summed over requests", self.prefill_seconds.get()),
            ("generated_tokens", "Tokens in replies", whole(&self.generated_tokens)),
            ("decoded_tokens", "Those of them after each reply's first", whole(&self.decoded_tokens)),
            ("decode_seconds", "Time spent on those, summed over replies", self.decode_seconds.get()),
            ("drafted_tokens", "Guesses that were checked", whole(&self.drafted_tokens)),
            ("accepted_tokens", "Guesses that were right", whole(&self.accepted_tokens)),
        ]
    }
}

pub async fn metrics(State(app): State<Arc<App>>) -> Result<Response> {
    let is_ready = app.ready().is_ok() && app.trouble().await.is_none();
    let mut registry = Registry::with_prefix("dewar");
    for (name, help, value) in app.totals.list() {
        registry.register(name, help, ConstCounter::new(value));
    }
    let model = app.model.get();
    let load = model.map(|(service, _)| service.engine.load()).unwrap_or_default();
    registry.register(
        "engine_restarts",
        "Times that the engine has started again",
        ConstCounter::new(load.restarts as f64),
    );
    for (name, help, value) in [
        ("ready", "Whether new requests are taken", usize::from(is_ready)),
        ("connections", "Open connections", app.connections.load(Ordering::Relaxed)),
        ("queue_requests", "Requests that run or wait", app.queued()),
        ("queue_size", "The most requests that may", app.config.queue_size),
        ("running_replies", "Replies that the engine is working on", load.running),
        ("waiting_replies", "Replies that wait for the engine", load.waiting),
        ("cache_bytes", "Memory for running and cached conversations", load.cache_bytes),
        ("cache_limit_bytes", "The most memory that they may take", load.cache_limit),
        ("resident_bytes", "The process's memory", model.and_then(|(_, about)| (about.resident_bytes)()).unwrap_or(0)),
    ] {
        registry.register(name, help, ConstGauge::new(value as f64));
    }
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &registry).map_err(ApiError::internal)?;
    Ok(([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text).into_response())
}
