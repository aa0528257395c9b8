//! `/status` and `/metrics`

use std::sync::Arc;
use std::sync::atomic::Ordering;

use axum::Json;
use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use serde_json::{Map, Value, json};

use crate::App;
use crate::error::{ApiError, Result};
use crate::metrics::Snapshot;

pub async fn status(State(app): State<Arc<App>>) -> Result<Json<Value>> {
    let (service, (_, info)) = (app.loaded()?, app.model.get().expect("it is loaded"));
    let (stats, metrics, device) = (service.engine.stats(), &app.metrics, (info.device)());
    let as_json = |value: f64| if value.fract() == 0.0 { json!(value as u64) } else { json!(value) };
    let error = app.health_error().await;
    let has_failed = stats.has_stopped || error.is_some();
    let states = [(app.is_draining(), "stopping"), (has_failed, "failed"), (stats.is_restarting, "restarting")];
    let state = states.into_iter().find_map(|(holds, state)| holds.then_some(state)).unwrap_or("ready");
    let (misses, last_miss) = service.cache_misses.report();
    Ok(Json(json!({
        "summary": info.summary,
        "version": env!("CARGO_PKG_VERSION"),
        "state": state,
        "trouble": error,
        "engine": {"name": device.engine, "is_exact": device.is_exact},
        "uptime_seconds": app.started.elapsed().as_secs(),
        "engine_restarts": stats.restarts,
        "model": {"name": service.name, "revision": info.revision, "context": service.context(),
            "drafters": info.drafters, "vision": service.media.image_config.is_some(),
            "tool_format": service.chat.tool_format().name, "reasoning_format": service.chat.reasoning_format(),
            "chat_template": info.template, "date": info.date, "attention_parity_tokens": info.attention_parity},
        "defaults": {"all": service.defaults, "with_tools": service.defaults.or(service.agent_defaults),
            "stop_loops": service.stops_loops},
        "device": {"name": device.device, "kernels": device.kernels, "threads": info.threads},
        "machine": app.config.peering.as_ref().map(|peering| &peering.cluster.machine),
        "peers": app.config.peering.as_ref().map(|peering| peering.status()),
        "ffn_split": device.ffn_split,
        "ane_ffn": device.ane_ffn,
        "memory": {
            "resident_bytes": (info.resident_bytes)(), "limit_bytes": device.memory_limit,
            "weight_bytes": if stats.has_released_weights { 0 } else { device.weight_bytes },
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
    })))
}

pub async fn metrics(State(app): State<Arc<App>>) -> Result<Response> {
    let (is_ready, model) = (app.ready().is_ok() && app.health_error().await.is_none(), app.model.get());
    let now = Snapshot {
        is_ready,
        connections: app.connections.load(Ordering::Relaxed),
        queue_requests: app.queued(),
        queue_size: app.config.queue_size,
        resident_bytes: model.and_then(|(_, info)| (info.resident_bytes)()).unwrap_or(0),
        engine: model.map(|(service, _)| service.engine.stats()).unwrap_or_default(),
    };
    let text = app.metrics.encode(&now).map_err(ApiError::internal)?;
    Ok(([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text).into_response())
}
