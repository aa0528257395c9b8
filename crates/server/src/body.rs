//! Receives a request's body within its limits, and reads it as JSON.

use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Bytes, HttpBody};
use axum::extract::Request;
use axum::http::{StatusCode, header};
use http_body_util::BodyExt;
use serde::Deserialize;
use serde_json::{Map, Value};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout_at};

use crate::error::{ApiError, Result};
use crate::limits::*;

/// Bytes that are charged to the shared budget as they arrive.
pub struct Body {
    bytes: Vec<u8>,
    charge: OwnedSemaphorePermit,
    is_zstd: bool,
}

fn too_large() -> ApiError {
    ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, format!("the body is over {} MiB", BODY_BYTES >> 20))
}

fn malformed(problem: impl std::fmt::Display) -> ApiError {
    ApiError::new(StatusCode::BAD_REQUEST, format!("the body {problem}"))
}

/// Takes a body of this size from the budget.
pub fn charge(budget: &Arc<Semaphore>, size: usize) -> Result<OwnedSemaphorePermit> {
    let owed = size.saturating_sub(FREE_BODY_BYTES).min(SHARED_BODY_BYTES) as u32;
    let spent = |_| ApiError::busy(format!("other bodies fill the {} MiB that all share", SHARED_BODY_BYTES >> 20));
    budget.clone().try_acquire_many_owned(owed).map_err(spent)
}

impl Body {
    fn empty(budget: &Arc<Semaphore>, is_zstd: bool) -> Self {
        Self { bytes: Vec::new(), charge: charge(budget, 0).expect("nothing is owed"), is_zstd }
    }

    pub async fn receive(request: Request, budget: &Arc<Semaphore>) -> Result<Self> {
        let (head, mut incoming) = request.into_parts();
        let text = |name| head.headers.get(name).map(|value| value.to_str().unwrap_or("?").to_ascii_lowercase());
        let unsupported = |problem| Err(ApiError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, problem));
        if text(header::CONTENT_TYPE).is_some_and(|kind| kind.starts_with("multipart/")) {
            return unsupported("the body must be JSON, with no attached files");
        }
        let mut body = match text(header::CONTENT_ENCODING).as_deref() {
            None | Some("" | "identity" | "utf-8") => Self::empty(budget, false),
            Some("zstd") => Self::empty(budget, true),
            Some(_) => return unsupported("the only `Content-Encoding` that is taken is zstd"),
        };
        let began = Instant::now();
        if incoming.size_hint().lower() > BODY_BYTES as u64 {
            return Err(too_large());
        }
        loop {
            let deadline = began + UPLOAD_TIME + Duration::from_secs((body.bytes.len() / UPLOAD_RATE) as u64);
            let slow = |_| {
                ApiError::new(StatusCode::REQUEST_TIMEOUT, "the body took too long to arrive")
                    .with_code("request_timeout")
            };
            let Some(frame) = timeout_at(deadline, incoming.frame()).await.map_err(slow)? else { return Ok(body) };
            frame.map_err(|_| malformed("ended early"))?.data_ref().map_or(Ok(()), |bytes| body.add(bytes))?;
        }
    }

    /// Which queue it waits in to be parsed: that for small bodies, large ones, images or PDFs. The last two may take
    /// many seconds, however small they are.
    pub fn size_class(&self) -> usize {
        let has = |text: &str| memchr::memmem::find(&self.bytes, text.as_bytes()).is_some();
        match has(";base64,") || has("\"base64\"") {
            // `%PDF` in base64.
            _ if has("JVBERi") => 3,
            true => 2,
            false => usize::from(self.is_zstd || self.bytes.len() > FREE_BODY_BYTES),
        }
    }

    fn add(&mut self, bytes: &[u8]) -> Result<()> {
        let size = self.bytes.len() + bytes.len();
        if size > BODY_BYTES {
            return Err(too_large());
        }
        self.charge.merge(charge(self.charge.semaphore(), size.saturating_sub(self.charge.num_permits()))?);
        // Doubling would ask for twice the largest body.
        self.bytes.reserve_exact(size.next_power_of_two().min(BODY_BYTES) - self.bytes.len());
        self.bytes.extend_from_slice(bytes);
        Ok(())
    }

    fn decompress(self) -> Result<Self> {
        let damaged = |cause| malformed(format!("is not valid zstd: {cause}"));
        let (mut plain, mut chunk) = (Self::empty(self.charge.semaphore(), false), vec![0; 64 << 10]);
        let mut decoder = zstd::Decoder::with_buffer(&self.bytes[..]).map_err(damaged)?;
        loop {
            match decoder.read(&mut chunk).map_err(damaged)? {
                0 => return Ok(plain),
                read => plain.add(&chunk[..read])?,
            }
        }
    }

    fn plain(self) -> Result<Self> {
        let mut plain = if self.is_zstd { self.decompress()? } else { self };
        // Rejecting these would break the conversation for good, since clients resend its text.
        dewar_chat::replace_lone_surrogates(&mut plain.bytes);
        Ok(plain)
    }

    /// The JSON object, and the share of the body budget that accounts for its memory.
    pub fn parse(self) -> Result<(Map<String, Value>, OwnedSemaphorePermit)> {
        let Self { bytes, charge, .. } = self.plain()?;
        Ok((object(&bytes)?, charge))
    }

    /// What `look` finds in the object, and the plain bytes, which hold the charge.
    pub fn inspect<T>(self, look: fn(&Map<String, Value>) -> T) -> Result<(Bytes, T)> {
        let plain = self.plain()?;
        let found = look(&object(&plain.bytes)?);
        Ok((Bytes::from_owner(plain), found))
    }
}

impl AsRef<[u8]> for Body {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

fn object(bytes: &[u8]) -> Result<Map<String, Value>> {
    let text = bytes.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(bytes);
    str::from_utf8(text).map_err(|cause| malformed(format!("is not UTF-8: {cause}")))?;
    check_shape(text)?;
    let mut reader = serde_json::Deserializer::from_slice(text);
    reader.disable_recursion_limit();
    let values = Map::deserialize(&mut reader).and_then(|values| reader.end().map(|()| values));
    // Such an error may quote the whole body.
    values.map_err(|cause| malformed(format!("is not a valid JSON object: {:.200}", cause.to_string())))
}

/// Limits the depth and the count of values before parsing, which could exhaust the stack or memory.
fn check_shape(text: &[u8]) -> Result<()> {
    let (mut depth, mut values, mut rest) = (0usize, 1, text);
    let mut holds_json = false;
    while let Some((&byte, after)) = rest.split_first() {
        rest = after;
        match byte {
            b'"' => {
                let (string, after) = rest.split_at(string_length(rest));
                // A tool call's `arguments` string is parsed as JSON later, so its contents count too.
                if std::mem::replace(&mut holds_json, string == b"arguments") {
                    values += string.iter().map(|&byte| weight(byte)).sum::<usize>();
                }
                rest = after.get(1..).unwrap_or_default();
            }
            b'[' | b'{' => depth += 1,
            b']' | b'}' => depth = depth.saturating_sub(1),
            _ => {}
        }
        values += weight(byte);
        if depth > JSON_DEPTH {
            return Err(malformed(format!("is JSON nested more than {JSON_DEPTH} deep")));
        }
        if values > JSON_VALUES {
            let message = format!("the body has over {JSON_VALUES} JSON keys and values");
            return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message));
        }
    }
    Ok(())
}

/// The memory that a byte outside strings stands for, in values. A key costs as much as one.
fn weight(byte: u8) -> usize {
    match byte {
        b',' | b':' => 1,
        b'[' => 4,
        b'{' => 8,
        _ => 0,
    }
}

/// Up to the closing quote.
fn string_length(text: &[u8]) -> usize {
    let mut at = 0;
    while let Some(found) = text.get(at..).and_then(|rest| memchr::memchr2(b'"', b'\\', rest)) {
        if text[at + found] == b'"' {
            return at + found;
        }
        at += found + 2;
    }
    text.len()
}
