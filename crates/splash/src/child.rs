//! The engine's process and its pipes.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::PathBuf;
use std::process::{self, Command, Stdio};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::wire::{Event, WireError, read_event};

/// A clean stop may spend six seconds on its cache.
const STOP_PATIENCE: Duration = Duration::from_secs(10);
const KEPT_LINES: usize = 6;

/// Waits for its input to end, which it does however Dewar ends. macOS has no signal for a parent's death.
const GUARD: &str =
    r#"read -r _; kill "$1"; for _ in 1 2 3 4 5 6 7 8 9 10; do kill -0 "$1" || exit; sleep 1; done; kill -9 "$1""#;

#[derive(Clone, Debug)]
pub struct Launch {
    pub binary: PathBuf,
    pub arguments: Vec<OsString>,
}

/// `None` when its output has ended.
pub type Heard = Result<Option<(u16, Event)>, WireError>;

pub struct Child {
    process: process::Child,
    guard: process::Child,
    /// Dropping it closes the child's input.
    writer: Option<mpsc::Sender<Vec<u8>>>,
    log: Arc<Mutex<VecDeque<String>>>,
    log_reader: JoinHandle<()>,
}

/// In a group of its own, so that Ctrl-C leaves it to finish what Dewar is waiting for.
fn spawn(command: &mut Command) -> io::Result<process::Child> {
    #[cfg(unix)]
    std::os::unix::process::CommandExt::process_group(command, 0);
    command.stdin(Stdio::piped()).spawn()
}

impl Child {
    pub fn start(launch: &Launch, mut hear: impl FnMut(Heard) + Send + 'static) -> io::Result<Self> {
        let mut command = Command::new(&launch.binary);
        command
            .args(&launch.arguments)
            .env_remove("DEWAR_API_KEY")
            .env_remove("DEWAR_UPSTREAM_KEY")
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut process = spawn(&mut command)?;
        let mut command = Command::new("/bin/sh");
        command.args(["-c", GUARD, "sh", &process.id().to_string()]).stdout(Stdio::null()).stderr(Stdio::null());
        let guard = spawn(&mut command).inspect_err(|_| drop(process.kill().and_then(|()| process.wait())))?;
        let (Some(mut input), Some(output), Some(errors)) =
            (process.stdin.take(), process.stdout.take(), process.stderr.take())
        else {
            unreachable!("all three are pipes")
        };

        // A mask is larger than a pipe, so writing must not keep anything from being read.
        let (writer, frames) = mpsc::channel::<Vec<u8>>();
        thread::spawn(move || frames.into_iter().try_for_each(|frame| input.write_all(&frame)));
        thread::spawn(move || {
            let mut output = BufReader::new(output);
            loop {
                let heard = read_event(&mut output);
                let is_last = !matches!(heard, Ok(Some(_)));
                hear(heard);
                if is_last {
                    return;
                }
            }
        });
        let log = Arc::new(Mutex::new(VecDeque::new()));
        let (lines, mut errors) = (log.clone(), BufReader::new(errors));
        let log_reader = thread::spawn(move || {
            let mut line = Vec::new();
            while (&mut errors).take(1000).read_until(b'\n', &mut line).is_ok_and(|len| len > 0) {
                let mut lines = lines.lock().expect("no holder panics");
                lines.push_back(
                    String::from_utf8_lossy(&std::mem::take(&mut line)).replace(char::is_control, " ").trim().into(),
                );
                if lines.len() > KEPT_LINES {
                    lines.pop_front();
                }
            }
        });
        Ok(Self { process, guard, writer: Some(writer), log, log_reader })
    }

    pub fn send(&self, frame: Vec<u8>) {
        // If the pipe has broken, the reader is about to say so.
        self.writer.iter().for_each(|writer| _ = writer.send(frame.clone()));
    }

    fn wait_until(&mut self, patience: Duration, is_done: impl Fn(&mut Self) -> bool) -> bool {
        let began = Instant::now();
        while !is_done(self) {
            if began.elapsed() > patience {
                return false;
            }
            thread::sleep(Duration::from_millis(10));
        }
        true
    }

    fn has_ended(&mut self) -> bool {
        !matches!(self.process.try_wait(), Ok(None))
    }

    /// Closes its input, then asks it to end. Dropping it does the rest.
    pub fn stop(mut self) {
        self.writer = None;
        if !self.wait_until(STOP_PATIENCE, Self::has_ended) {
            #[cfg(unix)]
            // SAFETY: `kill` touches no memory, and the id is still our child's, since it has not been reaped.
            unsafe {
                libc::kill(self.process.id() as libc::pid_t, libc::SIGTERM)
            };
            self.wait_until(STOP_PATIENCE, Self::has_ended);
        }
    }

    /// The last lines of its log, which alone explain a start that failed.
    pub fn last_words(mut self) -> String {
        self.wait_until(Duration::from_millis(500), |child| child.log_reader.is_finished());
        self.log.lock().expect("no holder panics").make_contiguous().join(" ")
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        for process in [&mut self.guard, &mut self.process] {
            let _ = process.kill().and_then(|()| process.wait());
        }
    }
}
