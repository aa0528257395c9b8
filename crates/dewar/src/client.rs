//! Asks a running Dewar about itself.

use std::net::{TcpStream, ToSocketAddrs};
use std::time::Duration;

use anyhow::{Result, bail};
use dewar_server::SERVER_NAME;
use serde_json::Value;
use ureq::http::{Request, Response};

const ANSWER_LIMIT: Duration = Duration::from_secs(5);
/// For a request that runs the model.
const WORK_LIMIT: Duration = Duration::from_secs(60);

pub enum Probe {
    Nothing,
    AnotherProgram,
    /// With its reason.
    Busy(String),
    Answer(Value),
}

/// `host` is as in a URL. The key goes only to a Dewar that has asked for one.
pub fn ask(host: &str, port: u16, route: &str, key: Option<&str>) -> Result<Probe> {
    send(host, port, route, key, None)
}

/// The same, as a POST if there is a body.
pub fn send(host: &str, port: u16, route: &str, key: Option<&str>, body: Option<&Value>) -> Result<Probe> {
    let mut addresses = format!("{host}:{port}").to_socket_addrs().into_iter().flatten();
    if port == 0 || !addresses.any(|address| TcpStream::connect_timeout(&address, ANSWER_LIMIT).is_ok()) {
        return Ok(Probe::Nothing);
    }
    let config = ureq::Agent::config_builder().http_status_as_error(false).proxy(None).max_redirects(0);
    let limit = if body.is_some() { WORK_LIMIT } else { ANSWER_LIMIT };
    let (client, url): (ureq::Agent, _) =
        (config.timeout_global(Some(limit)).build().into(), format!("http://{host}:{port}{route}"));
    let request = |key: Option<&str>| {
        let head = key.into_iter().fold(Request::builder().uri(&url), |head, key| head.header("x-api-key", key));
        match body {
            Some(body) => client.run(head.method("POST").body(body.to_string())?),
            None => client.run(head.body(())?),
        }
    };
    let is_dewar = |answer: &Response<_>| answer.headers().get("server").is_some_and(|name| name == SERVER_NAME);
    let Some(mut answer) = request(None).ok().filter(is_dewar) else { return Ok(Probe::AnotherProgram) };
    if answer.status() == 401 && key.is_some() {
        answer = request(key)?;
    }
    let body: Value = serde_json::from_reader(answer.body_mut().as_reader()).unwrap_or_default();
    let reason = body["error"]["message"].as_str().unwrap_or("it gave no reason").replace(char::is_control, " ");
    match answer.status().as_u16() {
        200 => Ok(Probe::Answer(body)),
        503 => Ok(Probe::Busy(reason)),
        401 => bail!("the Dewar on port {port} needs its key, in DEWAR_API_KEY or --api-key"),
        _ => bail!("the Dewar on port {port} refused: {reason}"),
    }
}
