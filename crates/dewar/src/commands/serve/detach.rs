//! `dewar serve --detach`: starts the server as a process of its own, and shows its log until it is ready.

use std::fs::{self, File};
use std::io::{self, IsTerminal, Read, Seek};
use std::process::{Command, ExitCode, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};

use crate::args::{EngineKind, ServeArgs};
use crate::client::{self, Probe};
use crate::ui::progress::planner;
use crate::ui::stderr::say;
use crate::ui::{terminal, wording};
use crate::{exposure, files, servers};

const LOOK_EVERY: Duration = Duration::from_millis(50);
/// A longer log is moved aside at the next start.
const LOG_BYTES: u64 = 10 << 20;

pub fn detach(args: &ServeArgs) -> Result<ExitCode> {
    exposure::check(args)?;
    // The server could not ask before a large download.
    if args.model.model.is_none()
        && !args.on_demand
        && args.engine.engine == EngineKind::Native
        && io::stdin().is_terminal()
    {
        planner(&args.model.host()?).fetch(&args.model_config()).map_err(wording::error)?;
    }
    let folder = servers::folder()?;
    let name = if args.port == 0 { format!("free-{}", std::process::id()) } else { args.port.to_string() };
    let path = folder.join(name).with_extension("log");
    let open = || {
        fs::create_dir_all(&folder)?;
        let is_in_use = servers::running().is_ok_and(|all| all.iter().any(|server| server.address.port() == args.port));
        if !is_in_use && path.metadata().is_ok_and(|found| found.len() > LOG_BYTES) {
            fs::rename(&path, path.with_extension("old"))?;
        }
        let (log, mut reader) = (files::owner_only().append(true).open(&path)?, File::open(&path)?);
        reader.seek(io::SeekFrom::End(0)).map(|_| (log, reader))
    };
    let (log, mut reader) = open().with_context(|| path.display().to_string())?;

    let (mut command, mut words) =
        (Command::new(std::env::current_exe()?), Vec::from_iter(std::env::args_os().skip(1)));
    let end = words.iter().position(|word| word == "--").unwrap_or(words.len());
    words.splice(end..end, ["--detached-log".into(), path.clone().into()]);
    command.args(words).stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
    #[cfg(unix)]
    // SAFETY: `setsid` is a bare system call, so it may be made between fork and exec.
    unsafe {
        std::os::unix::process::CommandExt::pre_exec(&mut command, || {
            libc::setsid();
            Ok(())
        })
    };
    let (mut child, spinner, mut unshown) = (command.spawn()?, terminal::spinner("Starting".into()), Vec::new());
    loop {
        let exit = child.try_wait()?;
        reader.read_to_end(&mut unshown)?;
        let lines =
            Vec::from_iter(unshown.drain(..unshown.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1)));
        let lines = String::from_utf8_lossy(&lines);
        // The requests are this process's own questions.
        lines.lines().filter(|line| !line.contains(dewar_server::REQUEST_TARGET)).for_each(|line| say!("{line}"));
        if exit.is_some() {
            return Ok(ExitCode::FAILURE);
        }
        // The server is ready a moment before its start-up lines are written, and this is their last.
        if lines.contains("\nServing ") || lines.contains("\\nServing ") || lines.starts_with("Serving ") {
            drop(spinner);
            say!("It goes on as process {}. `dewar logs` shows its log, and `dewar stop` ends it.", child.id());
            return Ok(ExitCode::SUCCESS);
        }
        if let Some(own) = servers::running()?.into_iter().find(|server| server.process_id == child.id())
            && let Ok(Probe::Busy(reason)) =
                client::ask(&own.host(), own.address.port(), "/status", args.key.api_key.as_deref())
        {
            spinner.set_message(terminal::sentence(&reason));
        }
        std::thread::sleep(LOOK_EVERY);
    }
}
