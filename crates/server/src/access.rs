//! Access control: the API key, the `Host` check against DNS rebinding, and the allowed CORS origins.

use std::net::IpAddr;

use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header};

use crate::error::{ApiError, Result};
use crate::warn::warn_once;

#[derive(Default)]
pub struct Access {
    /// The key's hash, which compares in constant time and is no secret.
    key: Option<blake3::Hash>,
    hosts: Vec<String>,
    origins: Vec<String>,
}

/// The name alone, in the form in which names are compared.
pub fn host_name(host: &str) -> Option<String> {
    if host.parse::<IpAddr>().is_ok() {
        return Some(host.to_ascii_lowercase());
    }
    let authority: Authority = host.parse().ok().filter(|_| !host.contains('@'))?;
    Some(authority.host().trim_matches(['[', ']']).trim_end_matches('.').to_ascii_lowercase())
}

/// As a browser sends it, or `*`.
pub fn origin_name(origin: &str) -> Option<String> {
    let origin = origin.trim_end_matches('/').to_ascii_lowercase();
    let Some((scheme, host)) = origin.split_once("://") else { return (origin == "*").then_some(origin) };
    let default_port = if scheme == "https" { ":443" } else { ":80" };
    let is_valid = host_name(host).is_some() && !host.contains('*');
    is_valid.then(|| origin.strip_suffix(default_port).unwrap_or(&origin).into())
}

/// A header that is repeated, or is not text, reads as empty.
fn only<'a>(headers: &'a HeaderMap, name: &HeaderName) -> Option<&'a str> {
    let mut values = headers.get_all(name).iter();
    values.next().map(|first| first.to_str().ok().filter(|_| values.next().is_none()).unwrap_or_default())
}

impl Access {
    /// The names must come from `host_name` and `origin_name`.
    pub fn new(key: Option<&str>, hosts: Vec<String>, origins: Vec<String>) -> Self {
        Self { key: key.map(|key| blake3::hash(key.as_bytes())), hosts, origins }
    }

    pub fn has_key(&self) -> bool {
        self.key.is_some()
    }

    pub fn origins(&self) -> &[String] {
        &self.origins
    }

    /// Guards against DNS rebinding, in which a web page points its own name at this machine.
    pub(crate) fn check_host(&self, headers: &HeaderMap, local: IpAddr) -> Result<()> {
        let Some(host) = only(headers, &header::HOST) else { return Ok(()) };
        let name = host_name(host).unwrap_or_default();
        let is_ours = |address: IpAddr| {
            address.is_unspecified()
                || address.to_canonical().is_loopback()
                || address.to_canonical() == local.to_canonical()
        };
        if name == "localhost" || name.parse().is_ok_and(is_ours) || self.hosts.contains(&name) {
            return Ok(());
        }
        let name = format!("{name:.100}");
        Err(forbidden(format!("the host {name:?} is not allowed; the server's owner can add it with --allowed-host")))
    }

    /// Returns the origin of an allowed cross-origin request, and `None` if the request is not cross-origin.
    pub(crate) fn check_origin(&self, headers: &HeaderMap) -> Result<Option<HeaderValue>> {
        let Some(origin) = only(headers, &header::ORIGIN) else { return Ok(None) };
        let own_host = origin.strip_prefix("http://").or(origin.strip_prefix("https://"));
        if own_host.zip(only(headers, &header::HOST)).is_some_and(|(own, host)| own.eq_ignore_ascii_case(host)) {
            return Ok(None);
        }
        if self.origins.iter().any(|allowed| allowed == "*" || allowed.eq_ignore_ascii_case(origin)) {
            return Ok(headers.get(header::ORIGIN).cloned());
        }
        let origin = format!("{origin:.100}");
        let message =
            format!("the origin {origin:?} is not allowed; the server's owner can add it with --allowed-origin");
        // The browser hides this error from its page, so it is logged too.
        warn_once(&message);
        Err(forbidden(message))
    }

    pub(crate) fn check_key(&self, headers: &HeaderMap) -> Result<()> {
        let Some(key) = self.key else { return Ok(()) };
        let bearer = only(headers, &header::AUTHORIZATION).and_then(|value| value.split_once(' '));
        let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, token)| token.trim());
        let offered = [bearer, only(headers, &HeaderName::from_static("x-api-key"))];
        if offered.into_iter().flatten().any(|offered| blake3::hash(offered.as_bytes()) == key) {
            return Ok(());
        }
        let message = "the key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`";
        Err(ApiError::new(StatusCode::UNAUTHORIZED, message).with_code("invalid_api_key"))
    }
}

fn forbidden(message: String) -> ApiError {
    ApiError::new(StatusCode::FORBIDDEN, message)
}
