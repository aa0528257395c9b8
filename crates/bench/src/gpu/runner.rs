//! Runs an item in a process of its own, so that a driver that hangs or crashes costs only that item.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::children::running;

fn failure(why: String) -> Value {
    json!({"failed": true, "summary": why})
}

/// Also kills the peer that it may have started.
fn kill(child: &mut Child) {
    #[cfg(unix)]
    // SAFETY: `kill` touches no memory, and the group is still our child's, since nobody has waited for it.
    unsafe {
        libc::kill(-(child.id() as libc::pid_t), libc::SIGKILL)
    };
    let _ = child.kill();
}

/// Gives `take` each JSON line that the command writes, and one more if it fails or passes its `limit`. It runs in a
/// scratch folder under `parent`.
pub fn run(
    command: &mut Command,
    parent: &std::path::Path,
    limit: Duration,
    mut take: impl FnMut(Value) -> Result<()>,
) -> Result<()> {
    let folder = std::fs::create_dir_all(parent).and_then(|()| tempfile::TempDir::with_prefix_in("bench-", parent));
    let folder = folder.with_context(|| parent.display().to_string())?;
    #[cfg(unix)]
    std::os::unix::process::CommandExt::process_group(command, 0);
    let mut child = command.current_dir(&folder).stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
    running().push((child.id(), folder.path().into()));
    let (output, (sender, lines)) = (BufReader::new(child.stdout.take().expect("it is piped")), mpsc::channel());
    std::thread::spawn(move || output.lines().map_while(Result::ok).try_for_each(|line| sender.send(line)));

    let (deadline, mut has_failed) = (Instant::now() + limit, false);
    let is_late = loop {
        match lines.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
            Ok(line) => {
                // A driver may print here too.
                let record = serde_json::from_str(&line)
                    .ok()
                    .filter(Value::is_object)
                    .unwrap_or_else(|| json!({"summary": line}));
                has_failed |= record["failed"] == true;
                if let Err(cause) = take(record) {
                    break Err(cause);
                }
            }
            Err(cause) => break Ok(cause == RecvTimeoutError::Timeout),
        }
    };
    running().retain(|(process, _)| *process != child.id());
    if !matches!(is_late, Ok(false)) {
        kill(&mut child);
    }
    match (child.wait()?, is_late?) {
        (_, true) => take(failure(format!("it was stopped after {} s", limit.as_secs()))),
        (status, _) if !status.success() && !has_failed => take(failure(format!("it ended with {status}"))),
        _ => Ok(()),
    }
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn what_an_item_wrote_is_kept_when_it_crashes_or_hangs() {
        let parent = tempfile::tempdir().unwrap();
        let summaries = |script: &str, seconds| {
            let (mut command, mut found) = (Command::new("sh"), Vec::new());
            command.args(["-c", &format!("echo '{{\"summary\": \"one\"}}'; touch model; {script}")]);
            let take = |record: Value| {
                found.push(record["summary"].as_str().unwrap().to_owned());
                Ok(())
            };
            run(&mut command, parent.path(), Duration::from_secs(seconds), take).unwrap();
            found
        };
        assert_eq!(summaries("echo a driver speaks", 600), ["one", "a driver speaks"]);
        assert_eq!(summaries("exit 3", 600), ["one", "it ended with exit status: 3"]);
        assert_eq!(summaries("sleep 600", 1).last().unwrap(), "it was stopped after 1 s");
        assert_eq!(parent.path().read_dir().unwrap().count(), 0);
    }
}
