//! What is piped to `dewar run`.

use std::io::{self, IsTerminal, Read};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result};

use crate::ui::stderr::say;
use crate::ui::terminal;

/// Scripts often leave a pipe open that they never write to. Beside a prompt, one that is silent for this long is left
/// out.
const PATIENCE: Duration = Duration::from_secs(5);
/// A longer wait is explained.
const MOMENT: Duration = Duration::from_secs(1);

/// Standard input, which is being read. `None` says that its first byte has come.
pub struct Piped(Receiver<Option<io::Result<String>>>);

impl Piped {
    /// `None` in a terminal.
    pub fn start() -> Option<Self> {
        let (sender, receiver) = mpsc::channel();
        let read = move || {
            let mut first = Vec::new();
            let begun = io::stdin().take(1).read_to_end(&mut first).inspect(|_| _ = sender.send(None));
            sender.send(Some(begun.and_then(|_| io::read_to_string(first.chain(io::stdin())))))
        };
        (!io::stdin().is_terminal()).then(|| std::thread::spawn(read)).map(|_| Self(receiver))
    }

    /// All of it. Unless it `is_needed`, that is nothing if it does not begin soon.
    pub fn text(self, mut is_needed: bool) -> Result<String> {
        let mut has_waited = false;
        loop {
            match self.0.recv_timeout(if has_waited { PATIENCE - MOMENT } else { MOMENT }) {
                Ok(None) => is_needed = true,
                Ok(Some(text)) => {
                    let text = text.context("cannot read standard input as text")?;
                    return Ok(terminal::as_typed(&text).trim_end().to_owned());
                }
                Err(RecvTimeoutError::Timeout) if !std::mem::replace(&mut has_waited, true) => {
                    say!("Waiting for standard input; `< /dev/null` says that there is none.");
                }
                Err(RecvTimeoutError::Timeout) if is_needed => {}
                Err(_) => {
                    let seconds = PATIENCE.as_secs();
                    tracing::warn!(
                        "nothing was piped in for {seconds} s, so the prompt stands alone; --wait-for-input waits"
                    );
                    return Ok(String::new());
                }
            }
        }
    }
}
