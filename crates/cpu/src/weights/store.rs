//! The folder of packed weights. An entry is `KEY.weights` and its label, `KEY.json`. Entries are added by one process at
//! a time, which holds `lock`, and a process that uses one holds a shared lock on it.

use std::ffi::OsString;
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use dewar_formats::{Source, Stamp};
use serde::{Deserialize, Serialize};

use super::direct;
use super::expert_cache::READERS;
use super::file::{Expected, SEAL, VERSION};

const LOCK: &str = "lock";
/// The file that is being written.
const DRAFT: &str = "draft";
/// What is left free on the disk, even by a model that cannot run without it.
const DISK_MARGIN: u64 = 1 << 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quota {
    /// Half of the free space, or nearly all for a model that streams.
    Auto,
    Bytes(u64),
}

#[derive(Clone)]
pub struct Store {
    pub folder: PathBuf,
    pub quota: Quota,
}

#[derive(Deserialize, Serialize)]
struct Label {
    version: u32,
    model: String,
    /// When the weights were finished. Any later write moves that.
    written: SystemTime,
    /// The model's files, each with the digest of its stamp.
    sources: Vec<(OsString, String)>,
}

impl Label {
    fn of(weights: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(weights.with_extension("json")).ok()?).ok()
    }

    fn is_outdated(&self) -> bool {
        let digest = |path: &OsString| Stamp::at(Path::new(path)).map(|stamp| hex(stamp.digest()));
        self.sources.iter().any(|(path, known)| digest(path).as_ref() != Some(known))
    }
}

fn hex(digest: [u8; 32]) -> String {
    blake3::Hash::from(digest).to_hex()[..32].into()
}

pub struct StoredWeights {
    pub path: PathBuf,
    /// `None` if its label is lost.
    pub model: Option<String>,
    pub bytes: u64,
    pub last_use: Option<SystemTime>,
}

impl StoredWeights {
    fn is_in_use(&self) -> bool {
        File::open(&self.path).is_ok_and(|file| matches!(file.try_lock(), Err(TryLockError::WouldBlock)))
    }
}

/// A process that has the weights open keeps them.
pub fn remove(weights: &Path) -> io::Result<()> {
    [weights, &weights.with_extension("json"), &weights.with_extension(SEAL)].into_iter().try_for_each(|path| {
        match fs::remove_file(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed,
        }
    })
}

/// Keeps an entry from being evicted.
pub struct Claim {
    pub path: PathBuf,
    _lock: File,
}

impl Store {
    /// Of any version, most recently used first. A draft is listed too, without a model.
    pub fn list(&self) -> io::Result<Vec<StoredWeights>> {
        let entries = match self.folder.read_dir() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries?.flatten().map(|entry| entry.path()),
        };
        let describe = |path: PathBuf| {
            let last_use = path.with_extension("json").metadata().and_then(|label| label.modified()).ok();
            let (bytes, model) = (path.metadata().ok()?.len(), Label::of(&path).map(|label| label.model));
            Some(StoredWeights { path, model, bytes, last_use })
        };
        let is_ours = |path: &PathBuf| path.extension().is_some_and(|it| it == "weights") || path.ends_with(DRAFT);
        let mut all = Vec::from_iter(entries.filter(is_ours).filter_map(describe));
        all.sort_by_key(|stored| std::cmp::Reverse(stored.last_use));
        Ok(all)
    }

    /// Returns what it held.
    pub fn clear(&self) -> io::Result<Vec<StoredWeights>> {
        let all = self.list()?;
        all.iter().try_for_each(|stored| remove(&stored.path)).map(|()| all)
    }

    /// Removes the entries whose models have changed or gone, and what a killed process left. It does nothing while
    /// another process is packing. Returns the bytes that it has freed.
    pub fn prune(&self) -> io::Result<u64> {
        let lock = if self.folder.exists() { self.lock(false)? } else { None };
        lock.map_or(Ok(0), |_lock| self.remove_useless())
    }

    fn remove_useless(&self) -> io::Result<u64> {
        let is_useless = |stored: &StoredWeights| Label::of(&stored.path).is_none_or(|label| label.is_outdated());
        self.list()?.into_iter().filter(is_useless).map(|stored| remove(&stored.path).map(|()| stored.bytes)).sum()
    }

    /// `None` if another process has it, unless this one `waits`.
    fn lock(&self, waits: bool) -> io::Result<Option<File>> {
        let mut builder = fs::DirBuilder::new();
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
        builder.recursive(true).create(&self.folder)?;
        let file = File::create(self.folder.join(LOCK))?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) if waits => {
                tracing::info!("Waiting for another Dewar, which is packing weights.");
                file.lock().map(|()| Some(file))
            }
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error),
            Ok(()) => Ok(Some(file)),
        }
    }

    /// The most bytes that all entries together may take, once `coming` more have been downloaded to the same disk.
    pub fn room(&self, is_streamed: bool, coming: u64) -> u64 {
        let held: u64 = self.list().unwrap_or_default().iter().map(|stored| stored.bytes).sum();
        let free = self.folder.ancestors().find_map(|folder| fs4::available_space(folder).ok()).unwrap_or(0);
        let usable = (free + held).saturating_sub(coming);
        let on_disk = if is_streamed { usable - DISK_MARGIN.min(usable / 8) } else { usable / 2 };
        if let Quota::Bytes(quota) = self.quota { quota.min(on_disk) } else { on_disk }
    }

    /// Evicts the least recently used, but only if that makes enough room.
    fn make_room(&self, needed: u64, is_streamed: bool) -> io::Result<()> {
        let (room, mut all) = (self.room(is_streamed, 0), self.list()?);
        let (mut held, mut victims) = (all.iter().map(|stored| stored.bytes).sum::<u64>(), Vec::new());
        // A model that can do without the store does not push out one that is far larger, and slow to pack again.
        all.retain(|stored| !stored.is_in_use() && (is_streamed || stored.bytes <= room));
        while held + needed > room {
            let Some(victim) = all.pop() else {
                let (needed, left) = (needed.div_ceil(1 << 20), room.saturating_sub(held) >> 20);
                let why = format!("they take {needed} MiB, and the disk and --packed-disk leave {left} MiB");
                return Err(io::Error::new(io::ErrorKind::StorageFull, why));
            };
            held -= victim.bytes;
            victims.push(victim.path);
        }
        victims.iter().try_for_each(|victim| remove(victim))
    }

    fn path(&self, expected: &Expected) -> PathBuf {
        self.folder.join(hex(expected.key.into())).with_extension("weights")
    }

    /// `None` unless the entry is whole, and has not been written to since.
    pub(super) fn claim(&self, expected: &Expected) -> Option<Claim> {
        let path = self.path(expected);
        let (file, label) = (File::open(&path).ok()?, Label::of(&path)?);
        // A file system without locks only loses the protection from eviction.
        let _ = file.lock_shared();
        let found = file.metadata().ok()?;
        (found.len() == expected.size() as u64 && found.modified().ok()? == label.written).then(|| {
            let label = File::options().write(true).open(path.with_extension("json"));
            let _ = label.and_then(|label| label.set_modified(SystemTime::now()));
            Claim { path, _lock: file }
        })
    }

    /// Packs the entry, unless another process does so first. Only a model that streams waits for its turn.
    pub(super) fn add(
        &self,
        expected: &Expected,
        model: &str,
        sources: &[Source],
        is_streamed: bool,
    ) -> io::Result<Claim> {
        let _lock =
            self.lock(is_streamed)?.ok_or_else(|| io::Error::other("another Dewar is packing weights there"))?;
        if let Some(claim) = self.claim(expected) {
            return Ok(claim);
        }
        let (path, draft) = (self.path(expected), self.folder.join(DRAFT));
        remove(&path)?;
        self.remove_useless()?;
        self.make_room(expected.size() as u64, is_streamed)?;
        if expected.size() >= 1 << 30 {
            tracing::info!("Packing the weights of {model} into {}. This is done once.", self.folder.display());
        }
        let write = || {
            let mut options = File::options();
            options.write(true).create(true);
            let file = if is_streamed { direct::open(&draft, &options) } else { options.open(&draft) }?;
            expected.write(&file)?;
            sources.iter().try_for_each(Source::check).map_err(io::Error::other)?;
            // Streamed experts are checked only as they are read, which would be a late time to find a torn file.
            if is_streamed {
                file.sync_all()?;
            }
            drop(file);
            let named = |source: &Source| Ok((std::path::absolute(source.path())?.into(), hex(source.version())));
            let sources = sources.iter().map(named).collect::<io::Result<_>>()?;
            let label =
                Label { version: VERSION, model: model.into(), written: draft.metadata()?.modified()?, sources };
            fs::write(path.with_extension("json"), serde_json::to_vec(&label)?)?;
            fs::rename(&draft, &path)
        };
        write().inspect_err(|_| _ = remove(&draft).and_then(|()| remove(&path)))?;
        self.claim(expected).ok_or_else(|| io::Error::other("they were removed at once"))
    }

    /// The bytes a second at which experts would be read. It writes a file to find out.
    pub fn read_bandwidth(&self) -> io::Result<f64> {
        let (_lock, draft) = (self.lock(true)?, self.folder.join(DRAFT));
        let measured = remove(&draft).and_then(|()| direct::read_bandwidth(&draft, READERS));
        remove(&draft).and(measured)
    }
}
