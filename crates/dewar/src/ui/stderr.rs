//! The standard error, which the log and the commands share. A write to it never fails.

use std::io::{self, Write};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use tracing_appender::non_blocking::NonBlocking;

/// The most bytes that are held back. Later lines are dropped.
const HELD_BYTES: usize = 1 << 20;

static QUEUE: OnceLock<NonBlocking> = OnceLock::new();
static HELD: Mutex<Option<Vec<u8>>> = Mutex::new(None);

/// Writes a line that is part of a dialogue with the user, and so stays out of the log.
macro_rules! say {
    ($($arguments:tt)*) => {{
        let line = format!("{}\n", format_args!($($arguments)*));
        let _ = std::io::Write::write_all(&mut $crate::ui::stderr::Stderr, line.as_bytes());
    }};
}
pub(crate) use say;

pub struct Stderr;

impl Write for Stderr {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if let Some(held) = held().as_mut() {
            held.extend_from_slice(if held.len() < HELD_BYTES { line } else { &[] });
            return Ok(line.len());
        }
        let write = || QUEUE.get().map_or_else(|| io::stderr().write_all(line), |queue| queue.clone().write_all(line));
        let _ = super::terminal::without_spinner(write);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn held() -> MutexGuard<'static, Option<Vec<u8>>> {
    HELD.lock().unwrap_or_else(PoisonError::into_inner)
}

/// From now on another thread does the writing, so a pipe that nobody reads holds nothing up.
pub fn queue_on(queue: NonBlocking) {
    QUEUE.get_or_init(|| queue);
}

/// While it lives, lines are kept in memory, and not written across another program's screen.
pub struct HeldBack(());

impl HeldBack {
    pub fn start() -> Self {
        *held() = Some(Vec::new());
        Self(())
    }
}

impl Drop for HeldBack {
    fn drop(&mut self) {
        let lines = held().take();
        let _ = Stderr.write_all(&lines.unwrap_or_default());
    }
}
