//! Relays a request to a peer and its response back. If the peer is lost, the client gets an error in its own API
//! protocol.

use std::convert::Infallible;

use axum::body::{Body, Bytes};
use axum::http::{Method, Request, StatusCode, header};
use axum::response::Response;
use dewar_cluster::{INSTANCE_HEADER, Lease, Member, PREFIX_HASHES_HEADER, PeerError, PrefixHashes};
use futures_util::stream;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::admission::in_time;
use crate::error::{ApiError, ApiProtocol, Result};
use crate::json::with;

/// All that a peer is sent. None of the client's headers is part of it, so neither is its key.
pub struct ProxiedRequest {
    pub method: Method,
    pub path: String,
    pub body: Bytes,
    pub hashes: PrefixHashes,
}

struct Link {
    lease: Lease,
    deadline: Option<Instant>,
}

impl Link {
    async fn wait<T>(&self, work: impl Future<Output = std::result::Result<T, PeerError>>) -> Result<T> {
        let watched = async {
            tokio::select! {
                biased;
                outcome = work => outcome,
                error = self.lease.peer.lost() => Err(error),
            }
        };
        let machine = &self.lease.hello.machine;
        let lost = |error| ApiError::busy(format!("the peer {machine} was lost, since {error}; try again"));
        in_time(self.deadline, watched).await?.map_err(lost)
    }

    /// `None` at the end.
    async fn read(&self, body: &mut Incoming) -> Result<Option<Bytes>> {
        let frame = self.wait(async { body.frame().await.transpose().map_err(|_| PeerError::Broken) }).await?;
        Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
    }
}

impl ProxiedRequest {
    pub fn bare(method: Method, path: String) -> Self {
        Self { method, path, body: Bytes::new(), hashes: PrefixHashes::default() }
    }

    /// Tries the members in order, and fails over while one is lost or busy before the response starts.
    pub async fn run(&self, members: Vec<Member>, deadline: Option<Instant>) -> Result<Response> {
        let mut outcome = Err(ApiError::busy("the peers that held this model no longer do; try again"));
        for (peer, hello) in members {
            outcome = self.ask(Link { lease: Lease::new(peer, hello), deadline }).await;
            let status = outcome.as_ref().map_or_else(|error| error.status, Response::status);
            if status != StatusCode::SERVICE_UNAVAILABLE && status != 529 {
                break;
            }
        }
        outcome
    }

    async fn ask(&self, link: Link) -> Result<Response> {
        let request = Request::builder().method(&self.method).uri(&self.path);
        let request = request
            .header(INSTANCE_HEADER, &link.lease.hello.instance)
            .header(PREFIX_HASHES_HEADER, self.hashes.to_header());
        let request = request.body(Full::new(self.body.clone())).map_err(ApiError::internal)?;
        let (mut head, mut body) = link.wait(link.lease.peer.send(request)).await?.into_parts();
        for name in [header::CONNECTION, header::CONTENT_LENGTH, header::TRANSFER_ENCODING] {
            head.headers.remove(name);
        }
        if head.headers.get(header::CONTENT_TYPE).is_some_and(|kind| kind == "text/event-stream") {
            let events =
                Events { link, body, path: self.path.clone(), partial: Vec::new(), response: Value::Null, count: 0 };
            let events = stream::unfold(Some(events), async |events| events?.next().await);
            return Ok(Response::from_parts(head, Body::from_stream(events)));
        }
        let mut whole = Vec::new();
        while let Some(bytes) = link.read(&mut body).await? {
            whole.extend(bytes);
        }
        Ok(Response::from_parts(head, whole.into()))
    }
}

/// A relayed SSE stream. Only whole events are passed on, so that an error never follows half of one.
struct Events {
    link: Link,
    body: Incoming,
    path: String,
    partial: Vec<u8>,
    /// The `response` object from the first event of a Responses stream, for use in a failure event.
    response: Value,
    count: usize,
}

impl Events {
    async fn next(mut self) -> Option<(std::result::Result<Vec<u8>, Infallible>, Option<Self>)> {
        loop {
            match self.link.read(&mut self.body).await {
                Ok(bytes) => self.partial.extend(bytes?),
                Err(error) => return Some((Ok(self.failure(&error).into()), None)),
            }
            let Some(end) = memchr::memmem::rfind(&self.partial, b"\n\n") else { continue };
            let whole: Vec<_> = self.partial.drain(..end + 2).collect();
            for data in whole.split(|&byte| byte == b'\n').filter_map(|line| line.strip_prefix(b"data: ")) {
                if self.count == 0 {
                    self.response =
                        serde_json::from_slice(data).map_or(Value::Null, |event: Value| event["response"].clone());
                }
                self.count += 1;
            }
            return Some((Ok(whole), Some(self)));
        }
    }

    fn failure(self, error: &ApiError) -> String {
        match ApiProtocol::of(&self.path) {
            ApiProtocol::Anthropic => format!("event: error\ndata: {}\n\n", error.body(ApiProtocol::Anthropic)),
            _ if self.path == "/v1/responses" => {
                let failed = json!({"status": "failed", "error": {"code": "server_error", "message": error.message}});
                let response = with(with(json!({}), self.response), failed);
                let event = json!({"type": "response.failed", "response": response, "sequence_number": self.count});
                format!("event: response.failed\ndata: {event}\n\n")
            }
            protocol => format!("data: {}\n\ndata: [DONE]\n\n", error.body(protocol)),
        }
    }
}
