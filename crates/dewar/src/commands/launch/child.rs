//! Runs the agent in this terminal, and keeps out of its way.

use std::io;
use std::process::{Command, ExitCode};

use super::link::Link;
use super::progress::Progress;
use crate::ui::stderr::HeldBack;

/// Calls `after` once the agent has ended, and returns the agent's exit status.
#[cfg(unix)]
pub fn run(mut command: Command, link: Link, after: impl FnOnce()) -> io::Result<ExitCode> {
    use std::os::fd::AsFd;
    use std::os::unix::process::ExitStatusExt;

    use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM};

    // The terminal sends the agent its own Ctrl-C, which mostly means to stop a turn and not to leave.
    let wanted: Vec<_> = [SIGHUP, SIGINT, SIGQUIT, SIGTERM].into_iter().filter(|&signal| !is_ignored(signal)).collect();
    let mut signals = signal_hook::iterator::Signals::new(wanted.iter().chain(&[SIGCHLD]))?;
    let progress = Progress::start(link, std::fs::File::from(io::stderr().as_fd().try_clone_to_owned()?), is_raw)?;
    let mut child = command.spawn()?;
    let held = HeldBack::start();
    let status = loop {
        if let Some(status) = child.try_wait()? {
            break status;
        }
        for signal in signals.wait().filter(|signal| [SIGHUP, SIGTERM].contains(signal)) {
            // SAFETY: `kill` touches no memory, and the id is still our child's, since nobody has waited for it.
            unsafe { libc::kill(child.id() as libc::pid_t, signal) };
        }
    };
    drop((progress, held));
    for signal in wanted {
        signal_hook::flag::register_conditional_default(signal, std::sync::Arc::new(true.into()))?;
    }
    after();
    // A shell stops its script only if the command died of Ctrl-C.
    if status.signal() == Some(SIGINT) {
        signal_hook::low_level::emulate_default_handler(SIGINT)?;
    }
    Ok(ExitCode::from(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8))
}

/// A program that draws its own screen turns the terminal's line editing off.
#[cfg(unix)]
fn is_raw(terminal: &std::fs::File) -> bool {
    // SAFETY: zeros are a valid `termios`, the descriptor is open, and the call only fills the struct in.
    unsafe {
        let mut modes: libc::termios = std::mem::zeroed();
        libc::tcgetattr(std::os::fd::AsRawFd::as_raw_fd(terminal), &mut modes) != 0 || modes.c_lflag & libc::ICANON == 0
    }
}

/// As under `nohup`. The agent should then inherit that.
#[cfg(unix)]
fn is_ignored(signal: libc::c_int) -> bool {
    // SAFETY: zeros are a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}

#[cfg(not(unix))]
pub fn run(mut command: Command, link: Link, after: impl FnOnce()) -> io::Result<ExitCode> {
    let progress = Progress::start(link, io::stderr(), |_| true)?;
    let held = HeldBack::start();
    let status = command.status()?;
    drop((progress, held));
    after();
    Ok(ExitCode::from(status.code().unwrap_or(1) as u8))
}
