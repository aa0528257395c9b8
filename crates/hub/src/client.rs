//! The hub's HTTP API.

use std::time::Duration;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::WithoutBody;
use ureq::{Body, RequestBuilder};

use crate::repo::{is_plain, is_plain_path};
use crate::{Backoff, Error, Repo, Result, proxy, retry};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
const SILENCE_TIMEOUT: Duration = Duration::from_secs(120);
/// A page lists up to a thousand files.
const MOST_PAGES: usize = 200;

#[derive(Clone, Debug, Default, Deserialize)]
pub(crate) struct RemoteFile {
    #[serde(default, rename = "type")]
    pub kind: String,
    pub path: String,
    #[serde(default)]
    pub size: u64,
    pub lfs: Option<Lfs>,
}

#[derive(Clone, Debug, Deserialize)]
pub(crate) struct Lfs {
    /// The SHA-256 of the contents.
    pub oid: String,
}

#[derive(Clone)]
pub struct Client {
    agent: ureq::Agent,
    endpoint: String,
    token: Option<String>,
    pub(crate) backoff: Backoff,
}

impl Client {
    /// The token goes to `endpoint` alone, and not to where it redirects. `variable` reads those that name a proxy.
    pub fn new(
        endpoint: &str,
        token: Option<String>,
        variable: &dyn Fn(&str) -> Option<String>,
        backoff: Backoff,
    ) -> Result<Self> {
        let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
        let config = ureq::Agent::config_builder()
            .tls_config(tls.build())
            .proxy(proxy::named(endpoint, variable)?)
            .http_status_as_error(false)
            .redirect_auth_headers(ureq::config::RedirectAuthHeaders::SameHost)
            .timeout_resolve(Some(CONNECT_TIMEOUT))
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(SILENCE_TIMEOUT))
            .user_agent("dewar");
        Ok(Self { agent: config.build().into(), endpoint: endpoint.trim_end_matches('/').into(), token, backoff })
    }

    /// The commit that a revision names.
    pub(crate) fn commit(&self, repo: &Repo) -> Result<String> {
        #[derive(Deserialize)]
        struct Revision {
            sha: String,
        }
        let url = format!("{}/api/models/{}/revision/{}", self.endpoint, repo.id, repo.escaped_revision());
        // A machine without a network should hear so at once.
        let (Revision { sha }, _) = self.json(&url, false)?;
        if !is_plain(&sha) {
            return Err(Error::Hub { url, cause: "the reply names no commit".into() });
        }
        Ok(sha)
    }

    /// The commit that the revision names now, and all of its files.
    pub(crate) fn list(&self, repo: &Repo) -> Result<(String, Vec<RemoteFile>)> {
        let with_files = |commit: String| self.files(repo, &commit).map(|files| (commit, files));
        match with_files(self.commit(repo)?) {
            // A mirror may describe a model by one commit and hold another.
            Err(error @ Error::NotFound { .. }) => with_files(self.commit_of_files(repo)?.ok_or(error)?),
            outcome => outcome,
        }
    }

    /// The commit that the revision's files say they are from.
    fn commit_of_files(&self, repo: &Repo) -> Result<Option<String>> {
        let revision = repo.escaped_revision();
        let Some(file) = self.files(repo, &revision)?.pop() else { return Ok(None) };
        let url = self.file_url(repo, &revision, &file);
        // The header is on the hub's own reply, and not where that redirects.
        let head = || self.send(&url, self.agent.head(&url).config().max_redirects(0).build());
        let response = self.with_retries(true, head)?;
        let commit = response.headers().get("x-repo-commit").and_then(|commit| commit.to_str().ok());
        Ok(commit.filter(|commit| is_plain(commit)).map(Into::into))
    }

    fn files(&self, repo: &Repo, revision: &str) -> Result<Vec<RemoteFile>> {
        let tree = format!("{}/api/models/{}/tree/{revision}", self.endpoint, repo.id);
        let (mut files, mut url) = (Vec::new(), format!("{tree}?recursive=true"));
        for _ in 0..MOST_PAGES {
            let (page, next): (Vec<RemoteFile>, _) = self.json(&url, true)?;
            files.extend(page.into_iter().filter(|file| file.kind != "directory" && is_plain_path(&file.path)));
            url = match next {
                None => return Ok(files),
                Some(next) if next.starts_with(&format!("{}/", self.endpoint)) => next,
                // A mirror passes on its source's links. Only their cursor is taken, so the token stays here.
                Some(next) => format!("{tree}?{}", next.split_once('?').unwrap_or_default().1),
            };
        }
        Err(Error::Hub { url: tree, cause: "the list of files does not end".into() })
    }

    pub(crate) fn file_url(&self, repo: &Repo, commit: &str, file: &RemoteFile) -> String {
        format!("{}/{}/resolve/{commit}/{}", self.endpoint, repo.id, file.path)
    }

    /// The reply, and its link to a next page.
    fn json<T: DeserializeOwned>(&self, url: &str, was_reached: bool) -> Result<(T, Option<String>)> {
        self.with_retries(was_reached, || self.try_json(url))
    }

    fn with_retries<T>(&self, was_reached: bool, attempt: impl Fn() -> Result<T>) -> Result<T> {
        let mut failures = 0;
        loop {
            match attempt() {
                Err(error @ Error::Network { was_answered, .. }) if was_reached || was_answered => {
                    self.backoff.wait(error, &mut failures)?;
                }
                outcome => return outcome,
            }
        }
    }

    fn try_json<T: DeserializeOwned>(&self, url: &str) -> Result<(T, Option<String>)> {
        let mut response = self.get(url, None)?;
        let body = response.body_mut().read_to_vec().map_err(|cause| Error::network(url, cause))?;
        let reply = serde_json::from_slice(&body)
            .map_err(|cause| Error::Hub { url: url.into(), cause: format!("the reply is not the hub's: {cause}") })?;
        Ok((reply, response.headers().get_all("link").iter().find_map(|links| next_link(links.to_str().ok()?))))
    }

    /// Asks for the bytes from a start, to an end if there is one. A server may send them all instead.
    pub(crate) fn get(&self, url: &str, range: Option<(u64, Option<u64>)>) -> Result<Response<Body>> {
        let mut request = self.agent.get(url);
        if let Some((start, end)) = range {
            let last = end.map_or(String::new(), |end| (end - 1).to_string());
            request = request.header("Range", format!("bytes={start}-{last}"));
        }
        let response = self.send(url, request)?;
        if !matches!(response.status().as_u16(), 200 | 206) {
            return Err(Error::Hub { url: url.into(), cause: format!("the hub refused ({})", response.status()) });
        }
        Ok(response)
    }

    /// Any status below 400 is left to the caller.
    fn send(&self, url: &str, mut request: RequestBuilder<WithoutBody>) -> Result<Response<Body>> {
        if let Some(token) = &self.token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        let response = request.call().map_err(|cause| Error::network(url, cause))?;
        let status = response.status();
        let meaning = match status.as_u16() {
            ..=399 => return Ok(response),
            401 | 403 => {
                "the model does not exist, or needs a valid token with access to it, from HF_TOKEN or `hf auth login`"
            }
            404 => return Err(Error::NotFound { url: url.into() }),
            408 | 429 | 500.. => {
                let (cause, asked_pause) = (status.to_string(), retry::asked_pause(response.headers(), status == 429));
                return Err(Error::Network { url: url.into(), cause, was_answered: true, asked_pause });
            }
            _ => "the hub refused",
        };
        Err(Error::Hub { url: url.into(), cause: format!("{meaning} ({status})") })
    }
}

/// From a header such as `<URL>; rel="prev", <URL>; rel="next"`.
fn next_link(links: &str) -> Option<String> {
    let is_next = |field: &str| field.trim().replace('"', "").eq_ignore_ascii_case("rel=next");
    let mut links = links.split('<').filter_map(|link| link.split_once('>'));
    links.find(|(_, fields)| fields.split([';', ',']).any(is_next)).map(|(url, _)| url.into())
}

impl Error {
    pub(crate) fn network(url: &str, cause: impl ToString) -> Self {
        Self::Network { url: url.into(), cause: cause.to_string(), was_answered: false, asked_pause: None }
    }
}
