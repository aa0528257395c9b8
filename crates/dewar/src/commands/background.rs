//! `dewar ps`, `dewar stop` and `dewar logs`

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use dewar_runtime::{Home, ModelSource};
use indicatif::HumanBytes;
use serde_json::{Value, json};

use crate::args::{KeyArgs, LogsArgs, PsArgs, StopArgs};
use crate::client::{self, Probe};
use crate::servers::{self, Record};
use crate::ui::{banner, terminal};

const LOOK_EVERY: Duration = Duration::from_millis(50);

/// Its `/status`, or why there is none.
fn status(server: &Record, key: &KeyArgs) -> Result<Value, String> {
    match client::ask(&server.host(), server.address.port(), "/status", key.api_key.as_deref()) {
        Ok(Probe::Answer(status)) => Ok(status),
        Ok(Probe::Busy(reason)) => Err(reason),
        Ok(Probe::Nothing | Probe::AnotherProgram) => Err("it does not answer".into()),
        Err(cause) => Err(cause.to_string()),
    }
}

fn models(status: &Value) -> &[Value] {
    status["models"].as_array().map_or(&[], Vec::as_slice)
}

pub fn ps(args: &PsArgs) -> Result<()> {
    let (all, mut out) =
        (Vec::from_iter(servers::running()?.into_iter().map(|it| (status(&it, &args.key), it))), io::stdout());
    if args.json {
        let describe = |(status, server): &(Result<Value, String>, Record)| {
            json!({"process_id": server.process_id, "url": format!("http://{}", server.address), "is_detached": server.log.is_some(),
                "models": status.as_ref().ok().map(models), "problem": status.as_ref().err()})
        };
        return Ok(writeln!(out, "{:#}", json!({"servers": Vec::from_iter(all.iter().map(describe))}))?);
    }
    if all.is_empty() {
        return Ok(writeln!(out, "No server is running. `dewar serve --detach` starts one.")?);
    }
    let mut rows = vec![["PROCESS", "ADDRESS", "MODEL", "WEIGHTS", "CONTEXT", "MEMORY", "STATE"].map(String::from)];
    for (status, Record { process_id, address, .. }) in &all {
        let row = |[name, weights, context, memory, state]: [String; 5]| {
            [process_id.to_string(), address.to_string(), name, weights, context, memory, state]
        };
        let of_model = |model: &Value| {
            let (name, memory) =
                (model["name"].as_str().unwrap_or_default(), HumanBytes(model["memory_bytes"].as_u64().unwrap_or(0)));
            row([
                name.into(),
                banner::weights(model),
                model["context"].to_string(),
                memory.to_string(),
                banner::state(model),
            ])
        };
        match status.as_ref().map(models) {
            Ok(models @ [_, ..]) => rows.extend(models.iter().map(of_model)),
            other => rows.push(row(
                ["-", "-", "-", "-", other.err().map_or("no model is loaded", String::as_str)].map(String::from)
            )),
        }
    }
    let widths: [_; 7] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    for row in &rows {
        let cells = Vec::from_iter(row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")));
        writeln!(out, "{}", terminal::harmless(cells.join("  ").trim_end()))?;
    }
    Ok(())
}

pub fn stop(args: &StopArgs) -> Result<()> {
    let (mut all, port) = (servers::running()?, args.port.filter(|&port| port != 0 && !args.all));
    all.retain(|server| port.is_none_or(|port| server.address.port() == port));
    let place = port.map_or(String::new(), |port| format!(" on port {port}"));
    ensure!(
        !all.is_empty() || args.all,
        "no server is running{place}; `dewar ps` lists those of this user and DEWAR_HOME"
    );
    if let Some(name) = &args.name {
        return unload(name, &all, &args.key);
    }
    ensure!(
        all.len() < 2 || args.all,
        "{} servers are running; give the --port of one from `dewar ps`, or --all",
        all.len()
    );
    all.iter().try_for_each(terminate)?;
    let spinner = terminal::spinner("Waiting for requests to end, and for the disk cache to be written".into());
    while all.iter().any(Record::is_running) {
        std::thread::sleep(LOOK_EVERY);
    }
    drop(spinner);
    Ok(all.iter().try_for_each(|server| writeln!(io::stdout(), "Stopped the server at {}", server.address))?)
}

#[cfg(unix)]
fn terminate(server: &Record) -> Result<()> {
    let process =
        libc::pid_t::try_from(server.process_id).ok().filter(|&id| id > 1).context("its record is damaged")?;
    // SAFETY: `kill` touches no memory. The second signal wakes a process that has been suspended.
    let [sent, _] = [libc::SIGTERM, libc::SIGCONT].map(|signal| unsafe { libc::kill(process, signal) });
    ensure!(
        sent == 0 || !server.is_running(),
        "process {process} cannot be stopped: it is another user's, or in a container"
    );
    Ok(())
}

#[cfg(not(unix))]
fn terminate(server: &Record) -> Result<()> {
    bail!("on this system, end process {} yourself", server.process_id)
}

fn unload(typed: &str, all: &[Record], key: &KeyArgs) -> Result<()> {
    let (resolved, mut count) = (ModelSource::name_of(Path::new(typed), &Home::from_environment()).ok(), 0);
    for server in all {
        let status = status(server, key).map_err(|why| anyhow::anyhow!("the server at {}: {why}", server.address))?;
        let names = models(&status)
            .iter()
            .filter(|model| model["state"] != "unloaded")
            .filter_map(|model| model["name"].as_str());
        for name in names.filter(|&name| name == typed || Some(name) == resolved.as_deref()) {
            let body = json!({"model": name, "keep_alive": 0});
            client::send(&server.host(), server.address.port(), "/api/generate", key.api_key.as_deref(), Some(&body))?;
            writeln!(
                io::stdout(),
                "Unloading {} at {}; a request loads it again",
                terminal::harmless(name),
                server.address
            )?;
            count += 1;
        }
    }
    if count == 0 {
        bail!("no server has {typed} loaded; see `dewar ps`");
    }
    Ok(())
}

fn log_path(port: Option<u16>) -> Result<PathBuf> {
    let (folder, running) = (servers::folder()?, servers::running()?);
    let modified = |path: &PathBuf| path.metadata().and_then(|found| found.modified()).ok();
    let found = match port.map(|port| (port, running.iter().find(|server| server.address.port() == port))) {
        Some((_, Some(server))) => server.log.as_ref().map(|name| folder.join(name)),
        Some((port, None)) => Some(folder.join(format!("{port}.log"))),
        None => {
            let files = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
            files.filter(|path| path.extension().is_some_and(|end| end == "log")).max_by_key(modified)
        }
    };
    found.filter(|path| path.exists()).context("there is no such log; only `dewar serve --detach` keeps one")
}

pub fn logs(args: &LogsArgs) -> Result<()> {
    let (path, mut bytes, mut out) = (log_path(args.port.filter(|&port| port != 0))?, Vec::new(), io::stdout().lock());
    let mut file = File::open(&path).with_context(|| path.display().to_string())?;
    file.read_to_end(&mut bytes)?;
    let lines = Vec::from_iter(bytes.split_inclusive(|&byte| byte == b'\n'));
    out.write_all(&lines[lines.len().saturating_sub(args.lines.unwrap_or(usize::MAX))..].concat())?;
    loop {
        out.flush()?;
        if !args.follow {
            return Ok(());
        }
        std::thread::sleep(4 * LOOK_EVERY);
        io::copy(&mut file, &mut out)?;
    }
}
