//! `/status` and `/metrics`

use std::sync::Arc;
use std::sync::atomic::Ordering;

use axum::Json;
use axum::extract::State;
use axum::http::{Uri, header};
use axum::response::{IntoResponse, Response};
use dewar_engine::EngineStats;
use serde_json::{Map, Value, json};

use crate::card::{Capability, Details, ModelCard};
use crate::error::{ApiError, Result};
use crate::json::with;
use crate::metrics::Snapshot;
use crate::models::{Entry, Loaded};
use crate::{App, listing};

/// Summed over the loaded models.
fn engine_stats(entries: &[Entry]) -> EngineStats {
    let each = entries.iter().filter_map(|entry| Some(entry.loaded.as_ref()?.service.engine.stats()));
    each.fold(EngineStats::default(), |sum, one| EngineStats {
        running: sum.running + one.running,
        waiting: sum.waiting + one.waiting,
        prefill: [0, 1].map(|part| sum.prefill[part] + one.prefill[part]),
        cache_bytes: sum.cache_bytes + one.cache_bytes,
        cache_limit: sum.cache_limit + one.cache_limit,
        encoded_images: sum.encoded_images + one.encoded_images,
        restarts: sum.restarts + one.restarts,
        is_restarting: sum.is_restarting || one.is_restarting,
        has_stopped: sum.has_stopped || one.has_stopped,
        has_released_weights: false,
    })
}

fn weight_bytes(Loaded { service, info }: &Loaded) -> usize {
    if service.engine.stats().has_released_weights { 0 } else { (info.device)().weight_bytes }
}

/// What a model holds: its weights, and its cache as it is now.
pub fn memory_bytes(entry: &Entry) -> usize {
    entry.loaded.as_ref().map_or(0, |loaded| weight_bytes(loaded) + loaded.service.engine.stats().cache_bytes)
}

fn listed(entry: &Entry) -> Value {
    let (Entry { card, requests, loads, .. }, stats) = (entry, engine_stats(std::slice::from_ref(entry)));
    json!({
        "name": card.name, "state": entry.state(), "capabilities": card.capability_names(), "context": card.context,
        "quantization": card.details.quantization, "quant": card.details.options.get("quant"),
        "device": entry.loaded.as_ref().map(|loaded| (loaded.info.device)().device), "memory_bytes": memory_bytes(entry),
        "running": stats.running, "waiting": stats.waiting, "requests": requests, "loads": loads,
    })
}

/// The fields that describe one model. Most are known only while it is loaded.
fn described(card: Option<&ModelCard>, loaded: Option<&Loaded>) -> Value {
    let model = card.map(|it| {
        let Details { quantization, options, .. } = &it.details;
        json!({"name": it.name, "context": it.context, "vision": it.can(Capability::Vision),
            "capabilities": it.capability_names(), "quantization": quantization, "options": options})
    });
    let Some(Loaded { service, info }) = loaded else { return json!({"model": model}) };
    let device = (info.device)();
    let more = json!({"revision": info.revision, "drafters": info.drafters,
        "tool_format": service.chat.tool_format().name, "reasoning_format": service.chat.reasoning_format(),
        "chat_template": info.template, "date": info.date, "attention_parity_tokens": info.attention_parity});
    json!({
        "engine": {"name": device.engine, "is_exact": device.is_exact},
        "model": with(model.into(), more),
        "defaults": {"all": service.defaults, "with_tools": service.defaults.or(service.agent_defaults),
            "stop_loops": service.stops_loops},
        "device": {"name": device.device, "kernels": device.kernels, "threads": info.threads},
        "offload": device.offload,
        "streaming": device.streaming,
        "ffn_split": device.ffn_split,
        "ane_ffn": device.ane_ffn,
    })
}

/// Of one model it describes the one that `?model=` names, or else the first.
pub async fn status(State(app): State<Arc<App>>, uri: Uri) -> Result<Json<Value>> {
    let (summary, entries) = (app.opened()?, app.models.entries());
    let named = match listing::queried(&uri) {
        Some(name) => app.models.find(&name).await?,
        None => None,
    };
    let card = named.or_else(|| app.models.at_hand().into_iter().next());
    let entry = entries.iter().find(|entry| card.as_ref().is_some_and(|card| card.name == entry.card.name));
    let (loaded, stats, metrics) =
        (entry.and_then(|entry| entry.loaded.as_deref()), engine_stats(&entries), &app.metrics);
    let as_json = |value: f64| if value.fract() == 0.0 { json!(value as u64) } else { json!(value) };
    let error = app.health_error().await;
    let has_failed = stats.has_stopped || error.is_some();
    let states = [(app.is_draining(), "stopping"), (has_failed, "failed"), (stats.is_restarting, "restarting")];
    let state = states.into_iter().find_map(|(holds, state)| holds.then_some(state)).unwrap_or("ready");
    let (misses, last_miss) = loaded.map(|loaded| loaded.service.cache_misses.report()).unwrap_or_default();
    let is_on_card = loaded.is_some_and(|loaded| loaded.info.memory.is_on_card);
    let shared = app.models.library.get().map(|library| library.budget(is_on_card)).filter(|&bytes| bytes < usize::MAX);
    let own = json!({
        "summary": summary,
        "version": env!("CARGO_PKG_VERSION"),
        "state": state,
        "trouble": error,
        "process_id": std::process::id(),
        "private": app.config.is_private,
        "loading": (app.config.loading)(),
        "uptime_seconds": app.started.elapsed().as_secs(),
        "engine_restarts": stats.restarts,
        "models": Vec::from_iter(entries.iter().map(listed)),
        "machine": app.config.peering.as_ref().map(|peering| &peering.cluster.machine),
        "peers": app.config.peering.as_ref().map(|peering| peering.status()),
        "memory": {
            "resident_bytes": (app.config.resident_bytes)(),
            "limit_bytes": shared.or(loaded.map(|loaded| (loaded.info.device)().memory_limit)),
            "weight_bytes": entries.iter().filter_map(|entry| entry.loaded.as_deref()).map(weight_bytes).sum::<usize>(),
        },
        "queue": {
            "requests": app.queued(), "size": app.config.queue_size, "running": stats.running, "waiting": stats.waiting,
            "prefill": (stats.prefill[1] > 0).then(|| json!({"done": stats.prefill[0], "total": stats.prefill[1]})),
            "connections": app.connections.load(Ordering::Relaxed),
        },
        "cache": {"bytes": stats.cache_bytes, "limit_bytes": stats.cache_limit, "encoded_images": stats.encoded_images,
            "reuse": metrics.cache_reuse(), "misses": misses, "last_miss": last_miss},
        "speeds": {
            "prefill_tokens_per_second": metrics.prefill_speed(),
            "decode_tokens_per_second": metrics.decode_speed(),
            "draft_acceptance": metrics.draft_acceptance(),
        },
        "totals": Map::from_iter(metrics.totals.iter().map(|(name, total)| (name.to_string(), as_json(total.get())))),
    });
    Ok(Json(with(own, described(card.as_deref(), loaded))))
}

pub async fn metrics(State(app): State<Arc<App>>) -> Result<Response> {
    let (is_ready, entries) = (app.ready().is_ok() && app.health_error().await.is_none(), app.models.entries());
    for entry in &entries {
        app.metrics.show_model(
            &entry.card.name,
            entry.loaded.is_some(),
            memory_bytes(entry),
            [entry.requests, entry.loads],
        );
    }
    let now = Snapshot {
        is_ready,
        connections: app.connections.load(Ordering::Relaxed),
        queue_requests: app.queued(),
        queue_size: app.config.queue_size,
        resident_bytes: (app.config.resident_bytes)().unwrap_or(0),
        engine: engine_stats(&entries),
    };
    let text = app.metrics.encode(&now).map_err(ApiError::internal)?;
    Ok(([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text).into_response())
}
