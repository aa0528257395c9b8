//! How `dewar run` reaches its model: through the HTTP API, of a running server or of one in this process that listens
//! nowhere.

use std::io::Read;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

use dewar_server::App;
use http_body_util::BodyExt;
use serde_json::Value;
use tokio::runtime::Runtime;

use crate::client;

/// How soon Ctrl-C is noticed while the server says nothing.
const LOOK_EVERY: Duration = Duration::from_millis(50);

#[derive(Clone)]
pub enum Link {
    Running { port: u16, key: Option<String> },
    Own(Arc<App>, Arc<Runtime>),
}

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("it was interrupted")]
    Interrupted,
    #[error("the prompt has {prompt} tokens, and the maximum context length is {context}")]
    TooLong { prompt: usize, context: usize },
    /// Without the name of the field, which means nothing to a person.
    #[error("{0}")]
    Other(String),
}

impl Failure {
    fn of(error: &Value) -> Self {
        let (message, field) =
            (error["message"].as_str().unwrap_or("the server gave no reason"), error["param"].as_str());
        // The wording of this error is fixed, since agents read it too.
        let numbers = Vec::from_iter(message.split(' ').filter_map(|word| word.parse().ok()));
        match numbers[..] {
            [prompt, context] if error["code"] == "context_length_exceeded" => Self::TooLong { prompt, context },
            _ => Self::Other(
                field.and_then(|field| message.strip_prefix(&format!("`{field}`: "))).unwrap_or(message).into(),
            ),
        }
    }
}

/// The JSON values of an answer: its one body, or each event of a stream. Dropping it hangs up.
pub struct Answer<'a> {
    pieces: Receiver<Result<Vec<u8>, String>>,
    unread: Vec<u8>,
    interrupted: &'a AtomicBool,
    task: Option<tokio::task::AbortHandle>,
}

impl Answer<'_> {
    /// `None` after a stream's last event.
    pub fn next(&mut self) -> Result<Option<Value>, Failure> {
        let text = loop {
            if self.interrupted.load(Ordering::Relaxed) {
                return Err(Failure::Interrupted);
            }
            if let Some(end) = self.unread.windows(2).position(|pair| pair == b"\n\n") {
                break Vec::from_iter(self.unread.drain(..end + 2));
            }
            match self.pieces.recv_timeout(LOOK_EVERY) {
                Ok(piece) => self.unread.extend(piece.map_err(Failure::Other)?),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => break std::mem::take(&mut self.unread),
            }
        };
        let text = text.strip_prefix(b"data: ").unwrap_or(&text).trim_ascii();
        if text == b"[DONE]" {
            return Ok(None);
        }
        let value: Value =
            serde_json::from_slice(text).map_err(|_| Failure::Other("the server's answer broke off".into()))?;
        if value["error"].is_object() { Err(Failure::of(&value["error"])) } else { Ok(Some(value)) }
    }
}

impl Drop for Answer<'_> {
    fn drop(&mut self) {
        self.task.iter().for_each(tokio::task::AbortHandle::abort);
    }
}

fn relay(url: &str, key: Option<&str>, body: String, pieces: &Sender<Result<Vec<u8>, String>>) -> anyhow::Result<()> {
    let request = key.into_iter().fold(client::agent(None).post(url), |request, key| request.header("x-api-key", key));
    let (mut answer, mut buffer) = (request.send(body)?.into_body().into_reader(), [0; 1 << 14]);
    loop {
        let count = answer.read(&mut buffer)?;
        if count == 0 || pieces.send(Ok(buffer[..count].to_vec())).is_err() {
            return Ok(());
        }
    }
}

impl Link {
    pub fn post<'a>(&self, route: &'static str, body: &Value, interrupted: &'a AtomicBool) -> Answer<'a> {
        let (body, (sender, pieces)) = (body.to_string(), mpsc::channel());
        let task = match self.clone() {
            Self::Running { port, key } => {
                std::thread::spawn(move || {
                    let outcome = relay(&format!("http://127.0.0.1:{port}{route}"), key.as_deref(), body, &sender);
                    outcome.map_err(|cause| sender.send(Err(format!("the Dewar on port {port} has gone: {cause}"))))
                });
                None
            }
            Self::Own(app, runtime) => {
                let relay = async move {
                    let mut answer = dewar_server::respond(&app, route, body).await.into_body();
                    while let Some(Ok(frame)) = answer.frame().await {
                        frame.into_data().into_iter().for_each(|bytes| _ = sender.send(Ok(bytes.into())));
                    }
                };
                Some(runtime.spawn(relay).abort_handle())
            }
        };
        Answer { pieces, unread: Vec::new(), interrupted, task }
    }

    /// Tells what a running server is loading, and how far that has come. It keeps no model alive.
    pub fn loading(&self) -> impl Fn() -> Option<String> + Send + use<> {
        let running = if let Self::Running { port, key } = self { Some((*port, key.clone())) } else { None };
        move || {
            let (port, key) = running.as_ref()?;
            let client::Probe::Answer(status) = client::ask("127.0.0.1", *port, "/status", key.as_deref()).ok()? else {
                return None;
            };
            status["loading"].as_str().map(Into::into)
        }
    }
}
