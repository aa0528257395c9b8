//! The cluster's reverse proxy: decides whether a request runs here or on a peer, and answers peers' hellos.

mod relay;

use axum::Json;
use axum::body::Bytes;
use axum::extract::Request;
use axum::http::{HeaderMap, Method, StatusCode};
use axum::response::{IntoResponse, Response};
use dewar_cluster::{Cluster, HELLO_PATH, INSTANCE_HEADER, Member, PREFIX_HASHES_HEADER, PrefixHashes};
use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::body::Body;
use crate::error::{ApiError, Result};
use crate::{App, Peering, listing, paths};
use relay::ProxiedRequest;

/// In each answer of a server that has peers.
pub const MACHINE_HEADER: &str = "x-dewar-machine";
const STORED_PATH: &str = "/v1/responses/";

pub enum Outcome {
    Answered(Response),
    Ours(Request),
}

/// A peer's request runs here or nowhere, so there can be no loop.
pub fn from_peer(peering: &Peering, app: &App, request: Request) -> Result<Outcome> {
    let text = |name| request.headers().get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
    let hashes = PrefixHashes::from_header(text(PREFIX_HASHES_HEADER));
    if request.uri().path() == HELLO_PATH {
        return Ok(Outcome::Answered(
            Json(peering.cluster.hello(app.served_models(), app.queued(), &hashes)).into_response(),
        ));
    }
    if text(INSTANCE_HEADER) != peering.cluster.instance {
        return Err(ApiError::busy(format!("{} has started again; try again", peering.cluster.machine)));
    }
    peering.cluster.remember(&hashes);
    Ok(Outcome::Ours(request))
}

pub async fn from_client(peering: &Peering, app: &App, request: Request) -> Result<Outcome> {
    let (method, path) = (request.method().clone(), request.uri().path().to_owned());
    if app.is_draining() || app.opened().is_err() && peering.absent.get().is_none() {
        return Ok(Outcome::Ours(request));
    }
    if method == Method::POST && paths::MODEL_ROUTES.contains(&path.as_str()) {
        return dispatch(peering, app, request).await;
    }
    let stored = path.strip_prefix(STORED_PATH).map(|rest| rest.trim_end_matches("/input_items"));
    if let Some(id) = stored.filter(|_| [Method::GET, Method::DELETE].contains(&method))
        && crate::responses::find(app, id).is_err()
    {
        let owner = response_owner(peering.cluster.members(), id).await.ok_or_else(crate::responses::not_stored)?;
        let address = request.uri().path_and_query().map_or(path.clone(), ToString::to_string);
        return ProxiedRequest::bare(method, address).run(vec![owner], None).await.map(Outcome::Answered);
    }
    let Some((model, summary)) = peering.absent.get().filter(|_| method == Method::GET) else {
        return Ok(Outcome::Ours(request));
    };
    let answer = match path.as_str() {
        "/ready" => holders_of_absent(peering, model).map(|_| Json(json!({"status": "ready"})).into_response())?,
        "/status" => {
            let (head, body) =
                ProxiedRequest::bare(method, path).run(holders_of_absent(peering, model)?, None).await?.into_parts();
            let bytes = axum::body::to_bytes(body, usize::MAX).await.map_err(ApiError::internal)?;
            let status = serde_json::from_slice(&bytes).map_err(ApiError::internal)?;
            (head, Json(crate::json::with(status, json!({"summary": summary, "peers": peering.status()}))))
                .into_response()
        }
        _ if path.starts_with("/v1/models") => match peering.models() {
            models if models.is_empty() => return Err(none_holds(model)),
            models => listing::describe(&path, &models, &[]),
        },
        _ => return Ok(Outcome::Ours(request)),
    };
    Ok(Outcome::Answered(answer))
}

fn holders_of_absent(peering: &Peering, model: &str) -> Result<Vec<Member>> {
    Some(peering.cluster.holders(model)).filter(|all| !all.is_empty()).ok_or_else(|| none_holds(model))
}

async fn dispatch(peering: &Peering, app: &App, request: Request) -> Result<Outcome> {
    let (head, body) = request.into_parts();
    let body = Body::receive(Request::from_parts(head.clone(), body), &app.body_budget).await?;
    let (bytes, (model, earlier, hashes)) = app.prepare(body.size_class(), || body.inspect(routing_hints)).await?;
    let is_a_peers = |name: &str| peering.models().iter().any(|served| served.is_exactly(name));
    let is_ours = |name: &String| {
        app.served_models().iter().any(|served| served.is_exactly(name) || served.is_called(name) && !is_a_peers(name))
    };
    let mut wanted = model.filter(|name| !is_ours(name)).map(|name| (peering.cluster.holders(&name), name));
    if let Some((holders, name)) = wanted.as_mut().filter(|(holders, _)| holders.is_empty()) {
        peering.cluster.settled().await;
        *holders = peering.cluster.holders(name);
    }
    let (holders, model) = match (wanted.filter(|(holders, _)| !holders.is_empty()), peering.absent.get()) {
        (Some(wanted), _) => wanted,
        (None, Some((model, _))) => (holders_of_absent(peering, model)?, model.clone()),
        (None, None) => {
            // The route charges the body budget again when it reads the body.
            let mut request = Request::from_parts(head, Bytes::copy_from_slice(&bytes).into());
            *request.headers_mut() = HeaderMap::new();
            return Ok(Outcome::Ours(request));
        }
    };
    let owner = match earlier.filter(|_| holders.len() > 1) {
        Some(id) => response_owner(holders.clone(), &id).await,
        None => None,
    };
    let ranked = match owner {
        Some(owner) => vec![owner],
        None => Cluster::rank(holders, &model, &hashes).await,
    };
    let deadline = app.config.request_timeout.and_then(|limit| tokio::time::Instant::now().checked_add(limit));
    let proxied = ProxiedRequest { method: head.method, path: head.uri.path().into(), body: bytes, hashes };
    proxied.run(ranked, deadline).await.map(Outcome::Answered)
}

fn none_holds(model: &str) -> ApiError {
    ApiError::busy(format!("this machine cannot hold {model}, and no peer that holds it is there; see `dewar cluster`"))
}

/// The model that a request names, its `previous_response_id`, and its prefix hashes.
fn routing_hints(request: &serde_json::Map<String, Value>) -> (Option<String>, Option<String>, PrefixHashes) {
    let text = |name| request.get(name).and_then(Value::as_str).map(String::from);
    (text("model"), text("previous_response_id"), PrefixHashes::of(request))
}

/// Finds the member that has stored the response with this id.
async fn response_owner(members: Vec<Member>, id: &str) -> Option<Member> {
    if !id.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_') {
        return None;
    }
    let ask = async |member: Member| {
        let answer =
            ProxiedRequest::bare(Method::GET, format!("{STORED_PATH}{id}")).run(vec![member.clone()], None).await;
        answer.is_ok_and(|answer| answer.status() == StatusCode::OK).then_some(member)
    };
    join_all(members.into_iter().map(ask)).await.into_iter().flatten().next()
}
