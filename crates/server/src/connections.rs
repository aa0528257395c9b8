//! Accepts connections, with limits and timeouts so that no slow or idle client can stall the server.

use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr};
use std::pin::pin;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use axum::Router;
use axum::body::{Body, Bytes, HttpBody};
use axum::http::{Extensions, Response, header};
use http_body_util::BodyExt;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::{Notify, Semaphore};
use tokio_io_timeout::TimeoutWriter;

use crate::limits::*;
use crate::{App, middleware, routes};

/// Long enough for idle connections to close.
const MAKE_ROOM: Duration = Duration::from_millis(10);

pub fn listen(address: SocketAddr) -> std::io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    #[cfg(unix)]
    socket.set_reuseaddr(true)?;
    socket.set_send_buffer_size(SEND_BUFFER_BYTES)?;
    socket.bind(address)?;
    socket.listen(2 * OPEN_CONNECTIONS as u32)
}

/// Answers requests until the future is dropped.
pub async fn serve(listener: TcpListener, app: Arc<App>) -> Infallible {
    let (router, crowded) = (routes::router(app.clone()), Arc::new(Notify::new()));
    let handshakes = Arc::new(Semaphore::new(HANDSHAKES));
    loop {
        let has_room = app.connections.load(Ordering::Relaxed) < OPEN_CONNECTIONS;
        // An error mostly means that the process has no descriptor left.
        let Some((stream, remote)) = (if has_room { listener.accept().await.ok() } else { None }) else {
            crowded.notify_waiters();
            tokio::time::sleep(MAKE_ROOM).await;
            continue;
        };
        let Ok(local) = stream.local_addr().map(|address| address.ip().to_canonical()) else { continue };
        // A token's event is small, and should not wait for the next.
        let _ = stream.set_nodelay(true);
        let is_local = remote.ip().to_canonical().is_loopback() || remote.ip().to_canonical() == local;
        let connection =
            Connection { app: app.clone(), router: router.clone(), crowded: crowded.clone(), local, is_local };
        let clients_address = app.config.peering.as_ref().and_then(|peering| peering.clients_address);
        if clients_address.is_none_or(|address| address.is_unspecified() || address == local) {
            let counted = Counted::new(&app, |app| &app.connections);
            tokio::spawn(async move {
                connection.serve_anyone(stream, clients_address.is_some()).await;
                drop(counted);
            });
        } else if let Ok(permit) = handshakes.clone().try_acquire_owned() {
            tokio::spawn(async move {
                let Some(stream) = connection.prove(stream).await else { return };
                let _counted = (drop(permit), Counted::new(&connection.app, |app| &app.connections));
                connection.serve(stream, true).await;
            });
        }
    }
}

/// Adds one to a count while it lives.
struct Counted(Arc<App>, fn(&App) -> &AtomicUsize);

impl Counted {
    fn new(app: &Arc<App>, count: fn(&App) -> &AtomicUsize) -> Self {
        count(app).fetch_add(1, Ordering::Relaxed);
        Self(app.clone(), count)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.1(&self.0).fetch_sub(1, Ordering::Relaxed);
    }
}

/// Since when a connection has had no request.
#[derive(Clone)]
struct Idle(Arc<Mutex<Option<Instant>>>);

impl Idle {
    fn set(&self, since: Option<Instant>) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = since;
    }

    fn has_lasted(&self, time: Duration) -> bool {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).is_some_and(|since| since.elapsed() > time)
    }
}

/// Lives until an answer's body has been sent.
struct Answering {
    idle: Idle,
    _counted: Counted,
}

impl Drop for Answering {
    fn drop(&mut self) {
        self.idle.set(Some(Instant::now()));
    }
}

/// Keeps a response counted until its bytes are written. hyper drops a body once it has the bytes, but drops the bytes
/// only after writing them.
struct Unsent {
    bytes: Bytes,
    _held: Arc<(Answering, Extensions)>,
}

impl AsRef<[u8]> for Unsent {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

struct Connection {
    app: Arc<App>,
    router: Router,
    crowded: Arc<Notify>,
    /// The address that the other end reached.
    local: IpAddr,
    is_local: bool,
}

impl Connection {
    fn is_over_limit(&self) -> bool {
        self.app.connections.load(Ordering::Relaxed) > CONNECTIONS
    }

    async fn prove(&self, stream: TcpStream) -> Option<impl AsyncRead + AsyncWrite + Unpin + use<>> {
        self.app.config.peering.as_ref()?.cluster.accept(stream).await
    }

    /// Peers use the clients' port, and are known by their first byte.
    async fn serve_anyone(self, stream: TcpStream, takes_peers: bool) {
        let (mut first, began) = ([0], Instant::now());
        while takes_peers && tokio::time::timeout(IDLE_WHEN_FULL, stream.peek(&mut first)).await.is_err() {
            if self.is_over_limit() || began.elapsed() > HEADER_TIME {
                return;
            }
        }
        if first != [dewar_cluster::FIRST_BYTE] {
            self.serve(stream, false).await;
        } else if let Some(stream) = self.prove(stream).await {
            self.serve(stream, true).await;
        }
    }

    async fn serve(self, mut stream: impl AsyncRead + AsyncWrite + Unpin, is_peer: bool) {
        if self.is_over_limit() {
            self.crowded.notify_waiters();
            tokio::time::sleep(MAKE_ROOM).await;
        }
        let (idle, is_surplus) = (Idle(Arc::new(Mutex::new(Some(Instant::now())))), self.is_over_limit());
        let answer = |request: hyper::Request<_>| {
            idle.set(None);
            let answering = Answering { idle: idle.clone(), _counted: Counted::new(&self.app, |app| &app.answering) };
            let connection = middleware::ConnectionInfo {
                local: self.local,
                is_local: self.is_local,
                is_peer,
                is_surplus: is_surplus && self.is_over_limit(),
            };
            let response = middleware::answer(&self.app, self.router.clone(), request.map(Body::new), connection);
            async move {
                let (mut head, body) = response.await.into_parts();
                if let Some(length) = body.size_hint().exact().filter(|&length| length > 0) {
                    head.headers.insert(header::CONTENT_LENGTH, length.into());
                }
                let held = Arc::new((answering, std::mem::take(&mut head.extensions)));
                let hold = move |bytes| Bytes::from_owner(Unsent { bytes, _held: held.clone() });
                Ok::<_, Infallible>(Response::from_parts(head, body.map_frame(move |frame| frame.map_data(&hold))))
            }
        };
        {
            let mut watched = pin!(TimeoutWriter::new(&mut stream));
            watched.as_mut().set_timeout_pinned(Some(WRITE_TIME));
            let mut http = http1::Builder::new();
            http.timer(TokioTimer::new()).header_read_timeout(HEADER_TIME).max_buf_size(HEADER_BYTES).writev(true);
            let mut talk = pin!(http.serve_connection(TokioIo::new(watched), service_fn(answer)));
            loop {
                tokio::select! {
                    // A request that has arrived is read before its connection is judged idle.
                    biased;
                    _ = &mut talk => break,
                    () = self.crowded.notified() => if idle.has_lasted(IDLE_WHEN_FULL) { return },
                }
            }
        }
        let _ = stream.shutdown().await;
        let (began, mut dropped) = (Instant::now(), vec![0; 16 << 10]);
        while let Ok(Ok(1..)) = tokio::time::timeout(LINGER_TIME, stream.read(&mut dropped)).await
            && began.elapsed() < UPLOAD_TIME
        {}
    }
}
