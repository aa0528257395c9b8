//! What the server accepts. `docs/server.md` lists these for users.

use std::time::Duration;

pub const BODY_BYTES: usize = 128 << 20;
/// For all bodies together, coming or going, beyond each one's first `FREE_BODY_BYTES`. So large ones cannot keep out
/// small ones.
pub const SHARED_BODY_BYTES: usize = 512 << 20;
pub const FREE_BODY_BYTES: usize = 256 << 10;
pub const JSON_DEPTH: usize = 128;
/// Each takes some 80 bytes once it is parsed.
pub const JSON_VALUES: usize = 1 << 22;
pub const SCHEMA_DEPTH: usize = 64;
/// For the routes that tokenize a text whole, however long the context is.
pub const TOKENIZED_BYTES: usize = 32 << 20;
/// The requests that are being parsed and tokenized at once, in each `Body::size_class`.
pub const PREPARATIONS: usize = 2;
pub const ATTACHED_FILES: usize = 1024;
pub const ATTACHED_TEXT_BYTES: usize = 64 << 20;
/// To embed or to rerank.
pub const TEXTS: usize = 2048;
pub const STOPS: usize = 64;
pub const STOP_BYTES: usize = 4096;
pub const STOP_TOKENS: usize = 4096;
/// In all echoed prompts of a request, alternatives included.
pub const ECHOED_LOGPROBS: usize = 1 << 21;

pub const CONNECTIONS: usize = 1024;
/// Connections beyond `CONNECTIONS` are accepted up to this count, only to get a 503. Further ones wait in the OS's
/// backlog.
pub const OPEN_CONNECTIONS: usize = 2 * CONNECTIONS;
/// Connections from the network that have yet to prove the cluster's secret. They take no place of a client's.
pub const HANDSHAKES: usize = 256;
pub const HEADER_BYTES: usize = 64 << 10;
pub const HEADER_TIME: Duration = Duration::from_secs(30);
/// When connections run out, one that has had no request for this long gives way.
pub const IDLE_WHEN_FULL: Duration = Duration::from_secs(2);
/// An upload gets this long, and as long again as its bytes take at `UPLOAD_RATE`.
pub const UPLOAD_TIME: Duration = Duration::from_secs(30);
pub const UPLOAD_RATE: usize = 512 << 10;
/// The write timeout, for a client that has stopped reading.
pub const WRITE_TIME: Duration = Duration::from_secs(60);
/// A write wakes only once a third of the buffer is free. In the megabytes that it would grow to, a slow reader looks
/// like one that has stopped.
pub const SEND_BUFFER_BYTES: u32 = 96 << 10;
/// Closing a socket with unread input resets it, and the client may lose its answer. So input is dropped until
/// there is this much silence, or for `UPLOAD_TIME`.
pub const LINGER_TIME: Duration = Duration::from_secs(2);
/// For requests to finish when the server is told to stop.
pub const DRAIN_TIME: Duration = Duration::from_secs(30);
