//! The servers that run with this `DEWAR_HOME`. Each has a file in `servers`, which it keeps locked for as long as it
//! lives, so a process id that has been used again misleads nobody.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::Result;
use dewar_runtime::Home;
use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;

#[derive(Deserialize, Serialize)]
pub struct Record {
    version: u32,
    pub process_id: u32,
    pub address: SocketAddr,
    /// The name of its log in the same folder, if it was detached.
    pub log: Option<String>,
}

pub fn folder() -> Result<PathBuf> {
    Ok(Home::from_environment().folder()?.join("servers"))
}

fn path(process_id: u32) -> Result<PathBuf> {
    Ok(folder()?.join(format!("{process_id}.json")))
}

fn is_locked(path: &Path) -> bool {
    File::open(path).is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
}

impl Record {
    pub fn is_running(&self) -> bool {
        path(self.process_id).is_ok_and(|path| is_locked(&path))
    }

    /// As in a URL, from this machine.
    pub fn host(&self) -> String {
        crate::client::reachable_host(&self.address.ip().to_string())
    }
}

/// By port. It removes the files of servers that were killed.
pub fn running() -> Result<Vec<Record>> {
    let files = folder()?.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    let read = |path: PathBuf| {
        let record: Record = serde_json::from_slice(&fs::read(&path).ok()?).ok()?;
        let is_running = is_locked(&path);
        let _ = if is_running { Ok(()) } else { fs::remove_file(&path) };
        is_running.then_some(record)
    };
    let mut records =
        Vec::from_iter(files.filter(|path| path.extension().is_some_and(|end| end == "json")).filter_map(read));
    records.sort_by_key(|record| record.address.port());
    Ok(records)
}

/// Lists this process until it is dropped.
pub struct Listing {
    path: PathBuf,
    _lock: File,
}

impl Listing {
    pub fn new(address: SocketAddr, log: Option<&Path>) -> Result<Self> {
        let (process_id, log) =
            (std::process::id(), log.and_then(Path::file_name).map(|name| name.to_string_lossy().into()));
        running()?;
        let path = path(process_id)?;
        let mut file = fs::create_dir_all(folder()?).and_then(|()| File::create(&path))?;
        file.lock()?;
        file.write_all(
            &serde_json::to_vec(&Record { version: VERSION, process_id, address, log }).map_err(io::Error::from)?,
        )?;
        Ok(Self { path, _lock: file })
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}
