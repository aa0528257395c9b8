//! One address that may be a member, and how it is spoken to.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use http_body_util::{BodyExt, Full, Limited};
use hyper::body::{Bytes, Incoming};
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use serde::{Deserialize, Serialize};
use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use crate::{HANDSHAKE_TIME, HELLO_PATH, PREFIX_HASHES_HEADER, PrefixHashes};

const HELLO_BYTES: usize = 64 << 10;
const HELLO_TIME: Duration = Duration::from_secs(2);

/// What a member says of itself. Later releases may only add to it.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Hello {
    /// New at each start.
    pub instance: String,
    pub machine: String,
    pub model: Option<ServedModel>,
    /// Those that it serves beside its first.
    #[serde(default)]
    pub others: Vec<ServedModel>,
    /// The requests that run or wait there.
    pub load: usize,
    /// How many of the asker's prefix hashes its longest known prefix covers.
    pub depth: usize,
}

impl Hello {
    pub fn models(&self) -> impl Iterator<Item = &ServedModel> {
        self.model.iter().chain(&self.others)
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct ServedModel {
    pub name: String,
    pub alias: Option<String>,
    pub context: usize,
    pub engine: String,
    pub vision: bool,
    /// Empty from a release whose models all generate text.
    #[serde(default)]
    pub capabilities: Vec<String>,
}

impl ServedModel {
    pub fn is_exactly(&self, name: &str) -> bool {
        self.name == name || self.alias.as_deref() == Some(name)
    }

    pub fn is_called(&self, name: &str) -> bool {
        self.is_exactly(name) || plain_name(&self.name) == name
    }
}

/// What a launcher tells its agent to ask for: plain enough for any agent's settings.
pub fn plain_name(model: &str) -> String {
    let plain = |letter: char| if letter.is_ascii_alphanumeric() || "._".contains(letter) { letter } else { '-' };
    let name: String = model.rsplit('/').next().unwrap_or(model).chars().map(plain).collect();
    Some(name.trim_matches('-')).filter(|name| !name.is_empty()).unwrap_or("local").into()
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PeerError {
    #[error("it has not been asked yet")]
    Unasked,
    #[error("it does not answer")]
    Silent,
    #[error("nothing listens there")]
    Closed,
    #[error("it cannot be reached: {0}")]
    Unreachable(String),
    #[error("it did not prove the secret; it needs `dewar cluster join`, and `dewar serve --cluster`")]
    Stranger,
    #[error("the connection broke")]
    Broken,
    #[error("it is too busy to say what it holds, or speaks another protocol")]
    Unclear,
}

pub struct Peer {
    pub address: String,
    pub(crate) state: watch::Sender<Result<Hello, PeerError>>,
    pub(crate) leases: AtomicUsize,
    connector: TlsConnector,
}

impl Peer {
    pub(crate) fn new(address: String, connector: TlsConnector) -> Self {
        Self { address, state: watch::Sender::new(Err(PeerError::Unasked)), leases: AtomicUsize::new(0), connector }
    }

    /// Nothing of `request` is sent before the other end has proved the secret. Dropping the answer hangs up.
    pub async fn send(&self, request: Request<Full<Bytes>>) -> Result<Response<Incoming>, PeerError> {
        let connect = async {
            let unreachable = |cause: std::io::Error| match cause.kind() {
                std::io::ErrorKind::ConnectionRefused => PeerError::Closed,
                _ => PeerError::Unreachable(cause.to_string()),
            };
            let stream = TcpStream::connect(&self.address).await.map_err(unreachable)?;
            let _ = stream.set_nodelay(true);
            // Out of a larger buffer a slow client would read for so long that the peer took it to have stopped.
            let _ = SockRef::from(&stream).set_recv_buffer_size(128 << 10);
            // If this machine sleeps, it misses the other's hanging up.
            let _ = SockRef::from(&stream).set_tcp_keepalive(&TcpKeepalive::new().with_time(HANDSHAKE_TIME));
            // An address as the name keeps any name out of the greeting, which is not encrypted.
            let name = stream.peer_addr().map_err(unreachable)?.ip().into();
            self.connector.connect(name, stream).await.map_err(|_| PeerError::Stranger)
        };
        let stream = timeout(HANDSHAKE_TIME, connect).await.map_err(|_| PeerError::Silent)??;
        let talk = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await;
        let (mut sender, connection) = talk.map_err(|_| PeerError::Broken)?;
        tokio::spawn(connection);
        sender.send_request(request).await.map_err(|_| PeerError::Broken)
    }

    pub(crate) async fn hello(&self, hashes: &PrefixHashes) -> Result<Hello, PeerError> {
        let ask = async {
            let request =
                Request::get(HELLO_PATH).header(PREFIX_HASHES_HEADER, hashes.to_header()).body(Full::default());
            let answer = self.send(request.expect("its parts are valid")).await?.into_body();
            let bytes = Limited::new(answer, HELLO_BYTES).collect().await.map_err(|_| PeerError::Broken)?.to_bytes();
            serde_json::from_slice(&bytes).map_err(|_| PeerError::Unclear)
        };
        timeout(HELLO_TIME, ask).await.map_err(|_| PeerError::Silent)?
    }

    /// Ends when the peer is given up. A machine that loses power or sleeps closes no connection.
    pub async fn lost(&self) -> PeerError {
        let mut state = self.state.subscribe();
        let error = state.wait_for(Result::is_err).await.ok().and_then(|state| state.as_ref().err().cloned());
        error.unwrap_or(PeerError::Broken)
    }
}

/// A request in flight on a member. It counts towards that member's load before the member can report it.
pub struct Lease {
    pub peer: Arc<Peer>,
    pub hello: Hello,
}

impl Lease {
    pub fn new(peer: Arc<Peer>, hello: Hello) -> Self {
        peer.leases.fetch_add(1, Ordering::Relaxed);
        Self { peer, hello }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.peer.leases.fetch_sub(1, Ordering::Relaxed);
    }
}
