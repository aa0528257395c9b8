//! The middleware around every route: host and key checks, CORS, proxying to peers, error bodies, common headers and
//! the request log.

use std::net::IpAddr;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use axum::Router;
use axum::body::HttpBody;
use axum::extract::Request;
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::FutureExt;
use tower::ServiceExt;

use crate::error::{ApiError, ApiProtocol, Result};
use crate::limits::CONNECTIONS;
use crate::proxy::{self, MACHINE_HEADER, Outcome};
use crate::request_log::RequestLog;
use crate::{App, body, opaque, page, paths};

/// In the `Server` header of every answer, so that a launcher knows a Dewar that is still loading.
pub const SERVER_NAME: &str = "dewar";

pub struct ConnectionInfo {
    /// The address that the client reached.
    pub local: IpAddr,
    /// The client is on this machine.
    pub is_local: bool,
    /// The connection is over the limit, so its request gets a 503.
    pub is_surplus: bool,
    /// The other end has proved that it knows the cluster's secret.
    pub is_peer: bool,
}

/// An answer's extensions hold its log line and its charge to the bodies' budget, so they must live until it is sent.
pub async fn answer(app: &App, router: Router, mut request: Request, connection: ConnectionInfo) -> Response {
    if let Some(normalized_uri) = paths::normalized_uri(request.uri()) {
        *request.uri_mut() = normalized_uri;
    }
    let (protocol, mut origin) = (ApiProtocol::of(request.uri().path()), None);
    let log = RequestLog::new(&app.metrics, request.method(), paths::pattern(request.uri().path()));
    request.extensions_mut().insert(log.clone());
    let is_work = request.method() == Method::POST;
    let outcome = pass(app, router, request, &connection, &mut origin).await;
    let mut response = outcome.unwrap_or_else(IntoResponse::into_response);
    if let Some(error) = response.extensions_mut().remove::<ApiError>() {
        if is_work && error.status == StatusCode::SERVICE_UNAVAILABLE {
            app.metrics.refused.inc();
        }
        response = error.in_protocol(protocol);
    }
    let headers = response.headers_mut();
    let mut set = |name: &'static str, value| headers.insert(name, HeaderValue::from_static(value));
    set("server", SERVER_NAME);
    set("x-content-type-options", "nosniff");
    if connection.is_surplus || app.is_draining() {
        set("connection", "close");
    }
    if let Some(origin) = origin {
        set(
            "access-control-expose-headers",
            "retry-after, www-authenticate, x-dewar-machine, x-dewar-relaxed-schema, x-request-id, x-typesafe-request-id",
        );
        headers.append(header::VARY, HeaderValue::from_static("origin"));
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
    }
    if let Some(machine) = app.config.peering.as_ref().and_then(|peering| peering.cluster.machine.parse().ok()) {
        headers.entry(MACHINE_HEADER).or_insert(machine);
    }
    if matches!(protocol, ApiProtocol::SystemOne | ApiProtocol::Models) {
        headers.insert("x-typesafe-request-id", opaque::id("").try_into().expect("hex digits are valid"));
    }
    headers.insert("x-request-id", log.id.parse().expect("hex digits are valid"));
    log.set_status(response.status());
    response.extensions_mut().insert(log);
    response
}

async fn pass(
    app: &App,
    router: Router,
    request: Request,
    connection: &ConnectionInfo,
    origin: &mut Option<HeaderValue>,
) -> Result<Response> {
    let (access, headers, path) = (&app.config.access, request.headers(), request.uri().path());
    access.check_host(headers, connection.local)?;
    *origin = access.check_origin(headers)?;
    if connection.is_surplus {
        return Err(ApiError::busy(format!("all {CONNECTIONS} connections are in use")));
    }
    // A CORS preflight carries no key.
    if origin.is_some() && request.method() == Method::OPTIONS {
        let wanted = headers.get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned();
        let wanted = wanted.map(|names| [(header::ACCESS_CONTROL_ALLOW_HEADERS, names)]);
        let methods = [(header::ACCESS_CONTROL_ALLOW_METHODS, "GET, POST, DELETE")];
        return Ok((StatusCode::NO_CONTENT, methods, wanted, ()).into_response());
    }
    if !connection.is_peer && !["/health", "/ready"].contains(&path) && !page::has(path) {
        access.check_key(headers)?;
    }
    if paths::STORE_ROUTES.contains(&path) && !connection.is_local && !app.config.allows_remote_store {
        let message =
            "only this machine may change its models; the server's owner can allow others with --allow-remote-store";
        return Err(ApiError::new(StatusCode::FORBIDDEN, message));
    }
    let routed = async {
        let outcome = match &app.config.peering {
            Some(peering) if connection.is_peer => proxy::from_peer(peering, app, request)?,
            Some(peering) => proxy::from_client(peering, app, request).await?,
            None => Outcome::Ours(request),
        };
        Ok(match outcome {
            Outcome::Answered(response) => response,
            Outcome::Ours(request) => router.oneshot(request).await.into_response(),
        })
    };
    let mut response = AssertUnwindSafe(routed).catch_unwind().await.unwrap_or_else(|_| Err(ApiError::fault()))?;
    let charge = body::charge(&app.body_budget, response.body().size_hint().lower() as usize)?;
    response.extensions_mut().insert(Arc::new(charge));
    Ok(response)
}
