//! Asks a running Dewar about itself.

use std::io::IsTerminal;
use std::net::{TcpStream, ToSocketAddrs};
use std::time::Duration;

use anyhow::{Result, bail};
use dewar_server::SERVER_NAME;
use serde_json::Value;
use ureq::http::{Request, Response};

use crate::ui::stderr::say;
use crate::ui::terminal;

const ASK_EVERY: Duration = Duration::from_millis(250);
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

/// It goes straight to the address, and takes any status as an answer.
pub fn agent(limit: Option<Duration>) -> ureq::Agent {
    ureq::Agent::config_builder()
        .http_status_as_error(false)
        .proxy(None)
        .max_redirects(0)
        .timeout_global(limit)
        .build()
        .into()
}

pub fn status_route(model: &str) -> String {
    format!("/status?model={}", String::from_iter(form_urlencoded::byte_serialize(model.as_bytes())))
}

/// Waits out a Dewar that is still loading, and shows how far it has come.
pub fn ask_when_ready(port: u16, route: &str, key: Option<&str>) -> Result<Probe> {
    let mut spinner = None;
    loop {
        let probe = ask("127.0.0.1", port, route, key)?;
        let Probe::Busy(reason) = &probe else { return Ok(probe) };
        let line = format!("Waiting for the Dewar on port {port}: {reason}");
        let start = || {
            if !std::io::stderr().is_terminal() {
                say!("{line}");
            }
            terminal::spinner(String::new())
        };
        spinner.get_or_insert_with(start).set_message(line);
        std::thread::sleep(ASK_EVERY);
    }
}

/// An address as in a URL. A server's `DEWAR_HOST` may be one that can only be listened on.
pub fn reachable_host(host: &str) -> String {
    match host.trim_matches(['[', ']']) {
        "0.0.0.0" => "127.0.0.1".into(),
        "::" => "[::1]".into(),
        host if host.contains(':') => format!("[{host}]"),
        host => host.into(),
    }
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
    let limit = if body.is_some() { WORK_LIMIT } else { ANSWER_LIMIT };
    let (client, url) = (agent(Some(limit)), format!("http://{host}:{port}{route}"));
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
