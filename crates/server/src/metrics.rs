//! The Prometheus metrics: counters, gauges and latency histograms.

use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use dewar_engine::{DraftCounts, EngineStats, Event};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::metrics::{counter, gauge};
use prometheus_client::registry::{Metric, Registry};

type Counter = counter::Counter<f64, AtomicU64>;
type Gauge = gauge::Gauge<f64, AtomicU64>;
type ByModel<M> = Family<[(&'static str, String); 1], M>;

/// What the server is doing at the time of a scrape.
pub struct Snapshot {
    pub is_ready: bool,
    pub connections: usize,
    pub queue_requests: usize,
    pub queue_size: usize,
    pub resident_bytes: usize,
    pub engine: EngineStats,
}

type Reading = fn(&Snapshot) -> usize;

const GAUGES: [(&str, &str, Reading); 9] = [
    ("ready", "Whether new requests are taken", |now| now.is_ready.into()),
    ("connections", "Open connections", |now| now.connections),
    ("queue_requests", "Requests that run or wait", |now| now.queue_requests),
    ("queue_size", "The most requests that may run or wait", |now| now.queue_size),
    ("running_replies", "Replies that the engine is working on", |now| now.engine.running),
    ("waiting_replies", "Replies that wait for the engine", |now| now.engine.waiting),
    ("cache_bytes", "Memory for running and cached conversations", |now| now.engine.cache_bytes),
    ("cache_limit_bytes", "The most memory that conversations may take", |now| now.engine.cache_limit),
    ("resident_bytes", "The process's memory", |now| now.resident_bytes),
];

pub struct Metrics {
    pub replies: Counter,
    pub refused: Counter,
    failed: Counter,
    prompt_tokens: Counter,
    cached_tokens: Counter,
    prefill_seconds: Counter,
    generated_tokens: Counter,
    decoded_tokens: Counter,
    decode_seconds: Counter,
    drafted_tokens: Counter,
    accepted_tokens: Counter,
    /// The counters above by name, as `/status` lists them.
    pub totals: Vec<(&'static str, Counter)>,
    engine_restarts: Counter,
    requests: Family<[(&'static str, String); 2], Counter>,
    model_gauges: [ByModel<Gauge>; 2],
    model_counters: [ByModel<Counter>; 2],
    time_to_first_token: Histogram,
    time_between_tokens: Histogram,
    gauges: [Gauge; GAUGES.len()],
    registry: Registry,
}

fn registered<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
    registry.register(name, help, metric.clone());
    metric
}

impl Default for Metrics {
    fn default() -> Self {
        let (mut owned, mut totals) = (Registry::with_prefix("dewar"), Vec::new());
        let registry = &mut owned;
        let mut total = |name, help| {
            let counter = registered(registry, name, help, Counter::default());
            totals.push((name, counter.clone()));
            counter
        };
        Self {
            replies: total("replies", "Replies that were begun"),
            failed: total("failed_replies", "Replies that the engine failed"),
            refused: total("refused_requests", "Requests that were told to come back later"),
            prompt_tokens: total("prompt_tokens", "Tokens in prompts that were read to their end"),
            cached_tokens: total("cached_tokens", "Prompt tokens that came from the prefix cache or the disk"),
            prefill_seconds: total("prefill_seconds", "Time spent on those prompts, summed over requests"),
            generated_tokens: total("generated_tokens", "Tokens in replies"),
            decoded_tokens: total("decoded_tokens", "Tokens in replies, after each reply's first"),
            decode_seconds: total("decode_seconds", "Time spent on decoded tokens, summed over replies"),
            drafted_tokens: total("drafted_tokens", "Draft tokens that were verified"),
            accepted_tokens: total("accepted_tokens", "Draft tokens that were accepted"),
            totals,
            engine_restarts: registered(
                registry,
                "engine_restarts",
                "Times that the engine has started again",
                Counter::default(),
            ),
            requests: registered(registry, "requests", "HTTP requests, by route and status", Family::default()),
            model_gauges: [
                ("model_loaded", "Whether a model is in memory"),
                ("model_memory_bytes", "A model's weights and cache"),
            ]
            .map(|(name, help)| registered(registry, name, help, Family::default())),
            model_counters: [
                ("model_requests", "Requests for a model"),
                ("model_loads", "Times that a model was loaded"),
            ]
            .map(|(name, help)| registered(registry, name, help, Family::default())),
            time_to_first_token: registered(
                registry,
                "time_to_first_token_seconds",
                "Time from a request's arrival to each reply's first token",
                Histogram::new(exponential_buckets(1.0 / 64.0, 2.0, 17)),
            ),
            time_between_tokens: registered(
                registry,
                "inter_token_latency_seconds",
                "Time between two tokens of a reply",
                Histogram::new(exponential_buckets(1.0 / 1024.0, 2.0, 15)),
            ),
            gauges: GAUGES.map(|(name, help, _)| registered(registry, name, help, Gauge::default())),
            registry: owned,
        }
    }
}

impl Metrics {
    pub fn count_request(&self, route: &str, status: u16) {
        self.requests.get_or_create(&[("route", route.into()), ("status", status.to_string())]).inc();
    }

    /// `counts` are its requests and its loads so far.
    pub fn show_model(&self, name: &str, is_loaded: bool, bytes: usize, counts: [u64; 2]) {
        // A name is a file's, and the encoder writes a label as it is.
        let label = [("model", name.replace(['"', '\\', '\n'], "_"))];
        for (gauge, value) in self.model_gauges.iter().zip([is_loaded.into(), bytes]) {
            gauge.get_or_create(&label).set(value as f64);
        }
        for (counter, count) in self.model_counters.iter().zip(counts) {
            let counter = counter.get_or_create(&label);
            counter.inc_by((count as f64 - counter.get()).max(0.0));
        }
    }

    /// The share of prompt tokens that came from a cache. Like the rates below, it is `None` until there are any.
    pub fn cache_reuse(&self) -> Option<f64> {
        ratio(self.cached_tokens.get(), &self.prompt_tokens)
    }

    pub fn prefill_speed(&self) -> Option<f64> {
        ratio(self.prompt_tokens.get() - self.cached_tokens.get(), &self.prefill_seconds)
    }

    pub fn decode_speed(&self) -> Option<f64> {
        ratio(self.decoded_tokens.get(), &self.decode_seconds)
    }

    pub fn draft_acceptance(&self) -> Option<f64> {
        ratio(self.accepted_tokens.get(), &self.drafted_tokens)
    }

    /// All metrics, in the OpenMetrics text format.
    pub fn encode(&self, now: &Snapshot) -> Result<String, std::fmt::Error> {
        self.gauges.iter().zip(GAUGES).for_each(|(gauge, (.., read))| _ = gauge.set(read(now) as f64));
        self.engine_restarts.inc_by((now.engine.restarts as f64 - self.engine_restarts.get()).max(0.0));
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.registry).map(|()| text)
    }
}

fn ratio(part: f64, whole: &Counter) -> Option<f64> {
    Some(part / whole.get()).filter(|ratio| ratio.is_finite())
}

/// Adds one reply's events to the metrics.
pub struct Meter {
    pub prompt: usize,
    arrived: Instant,
    /// The counts and the time that came with the last token.
    last: Option<(DraftCounts, Duration)>,
}

impl Meter {
    pub fn new(prompt: usize, arrived: Instant) -> Self {
        Self { prompt, arrived, last: None }
    }

    pub fn count(&mut self, metrics: &Metrics, event: &Event) {
        match *event {
            Event::Prefilled { cached, elapsed, .. } => {
                metrics.prompt_tokens.inc_by(self.prompt as f64);
                metrics.cached_tokens.inc_by(cached as f64);
                metrics.prefill_seconds.inc_by(elapsed.as_secs_f64());
            }
            Event::Token { drafts, elapsed, .. } => {
                metrics.generated_tokens.inc();
                // The first token comes with the prefill, and is no part of the decoding.
                let Some((before, then)) = self.last.replace((drafts, elapsed)) else {
                    return metrics.time_to_first_token.observe(self.arrived.elapsed().as_secs_f64());
                };
                let seconds = elapsed.saturating_sub(then).as_secs_f64();
                metrics.decoded_tokens.inc();
                metrics.decode_seconds.inc_by(seconds);
                metrics.time_between_tokens.observe(seconds);
                metrics.drafted_tokens.inc_by((drafts.checked - before.checked) as f64);
                metrics.accepted_tokens.inc_by((drafts.accepted - before.accepted) as f64);
            }
            Event::Failed(_) => _ = metrics.failed.inc(),
            _ => {}
        }
    }
}
