//! Which release of an agent is installed. A new major one may have new ways to reach its own providers.

use std::io::{Read, Seek};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

/// Python agents take long to start on a busy machine.
const PATIENCE: Duration = Duration::from_secs(60);

/// All that a command prints, if it succeeds in time.
pub fn printed(command: &mut Command, with_errors: bool) -> Option<String> {
    // Not a pipe, which a child's own children could hold open.
    let (mut file, began) = (tempfile::tempfile().ok()?, Instant::now());
    let errors = if with_errors { file.try_clone().ok()?.into() } else { Stdio::null() };
    let mut child = command.stdin(Stdio::null()).stdout(file.try_clone().ok()?).stderr(errors).spawn().ok()?;
    while child.try_wait().ok()?.is_none() {
        if began.elapsed() > PATIENCE {
            child.kill().ok()?;
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    let mut text = String::new();
    file.rewind().and_then(|()| file.read_to_string(&mut text)).ok()?;
    child.wait().ok()?.success().then_some(text)
}

pub fn major(program: &Path) -> Option<u32> {
    major_in(&printed(Command::new(program).arg("--version"), true)?)
}

fn major_in(text: &str) -> Option<u32> {
    text.split_whitespace().find_map(|word| {
        let (major, rest) = word.trim_start_matches('v').split_once('.')?;
        major.parse().ok().filter(|_| rest.starts_with(|letter: char| letter.is_ascii_digit()))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_agents_way_to_say_its_version_is_read() {
        let said = [
            "2.1.358 (Claude Code)",
            "codex-cli 0.177.3",
            "opencode v2.2.5",
            "Hermes Agent v0.19.0 (2026.7.20)",
            " 1.52.0",
            "1. No",
        ];
        assert_eq!(said.map(major_in), [Some(2), Some(0), Some(2), Some(0), Some(1), None]);
    }
}
