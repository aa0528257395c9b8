//! The hub's HTTP API.

use std::time::Duration;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use ureq::Body;
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};

use crate::name::is_plain;
use crate::{Error, Repo, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
const SILENCE_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Clone, Debug, Deserialize)]
pub(crate) struct RemoteFile {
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

pub struct Client {
    agent: ureq::Agent,
    endpoint: String,
    token: Option<String>,
}

impl Client {
    /// The token goes to `endpoint` alone, and not to where it redirects.
    pub fn new(endpoint: &str, token: Option<String>) -> Self {
        let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
        let config = ureq::Agent::config_builder()
            .tls_config(tls.build())
            .http_status_as_error(false)
            .redirect_auth_headers(ureq::config::RedirectAuthHeaders::SameHost)
            .timeout_resolve(Some(CONNECT_TIMEOUT))
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(SILENCE_TIMEOUT))
            .user_agent("dewar");
        Self { agent: config.build().into(), endpoint: endpoint.trim_end_matches('/').into(), token }
    }

    /// The commit that the revision names now, and the files at the top of it.
    pub(crate) fn list(&self, repo: &Repo) -> Result<(String, Vec<RemoteFile>)> {
        #[derive(Deserialize)]
        struct Revision {
            sha: String,
        }
        let api = format!("{}/api/models/{}", self.endpoint, repo.id);
        let url = format!("{api}/revision/{}", repo.revision.as_deref().unwrap_or("main").replace('/', "%2F"));
        let Revision { sha } = self.json(&url)?;
        if !is_plain(&sha) {
            return Err(Error::Hub { url, cause: "the reply names no commit".into() });
        }
        let mut files: Vec<RemoteFile> = self.json(&format!("{api}/tree/{sha}"))?;
        files.retain(|file| is_plain(&file.path));
        Ok((sha, files))
    }

    pub(crate) fn file_url(&self, repo: &Repo, commit: &str, file: &RemoteFile) -> String {
        format!("{}/{}/resolve/{commit}/{}", self.endpoint, repo.id, file.path)
    }

    fn json<T: DeserializeOwned>(&self, url: &str) -> Result<T> {
        let body = self.get(url, 0)?.body_mut().read_to_vec().map_err(|cause| Error::network(url, cause))?;
        serde_json::from_slice(&body)
            .map_err(|cause| Error::Hub { url: url.into(), cause: format!("the reply is not the hub's: {cause}") })
    }

    /// Asks for the bytes from `start` on. A server may send them all instead.
    pub(crate) fn get(&self, url: &str, start: u64) -> Result<Response<Body>> {
        let mut request = self.agent.get(url);
        if let Some(token) = &self.token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        if start > 0 {
            request = request.header("Range", format!("bytes={start}-"));
        }
        let response = request.call().map_err(|cause| Error::network(url, cause))?;
        let status = response.status();
        let meaning = match status.as_u16() {
            200 | 206 => return Ok(response),
            401 | 403 => "the model does not exist, or needs an HF_TOKEN with access to it",
            404 => "there is no such model, revision or file",
            429 | 500.. => return Err(Error::network(url, status)),
            _ => "the hub refused",
        };
        Err(Error::Hub { url: url.into(), cause: format!("{meaning} ({status})") })
    }
}

impl Error {
    pub(crate) fn network(url: &str, cause: impl ToString) -> Self {
        Self::Network { url: url.into(), cause: cause.to_string() }
    }
}
