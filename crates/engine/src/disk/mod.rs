//! The disk tier of the prefix cache: one file for each KV page or recurrent-state slot, named by its key. There is no
//! index, so any number of servers can share the folder. `docs/caching.md` describes the format.

mod file;
mod folder;
mod writer;

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, mpsc};
use std::time::{Duration, SystemTime};

use dewar_program::Snapshot;

pub use folder::{Namespace, clear, list};

use crate::key::Key;
use writer::{Job, Work, Writer};

/// Shorter sequences are not stored, since they are quick to prefill again.
pub const MIN_TOKENS: usize = 512;
/// How long a file is kept after its last use.
pub const MAX_AGE: Duration = Duration::from_secs(14 * 24 * 60 * 60);
/// The most pages that may wait for the writer. One recurrent-state slot may wait as well.
pub(crate) const PAGES_IN_FLIGHT: usize = 8;

#[derive(Clone)]
pub struct DiskOptions {
    pub folder: PathBuf,
    /// The most bytes in the folder, for all models together.
    pub quota: u64,
    /// The model's name, used only when the cache is listed.
    pub model: String,
    /// This and `numerics_version` identify everything that decides the bits of cached state.
    pub fingerprint: [u8; 32],
    pub numerics_version: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Part {
    Page,
    Slot,
}

#[derive(Clone, Copy)]
pub(crate) enum Use {
    At(SystemTime),
    /// A later turn of the conversation has superseded the entry. It is kept for one more day, and is evicted first.
    Superseded,
}

/// One file of the cache.
#[derive(Clone)]
struct Entry {
    path: PathBuf,
    /// Keys the checksum, so that a file under another's name fails it.
    checksum_key: [u8; 32],
}

#[derive(Default)]
struct Shared {
    /// Files that failed their checksum, until they are written again. They are tracked here because a read-only folder
    /// would not let them be deleted.
    damaged: Mutex<HashSet<PathBuf>>,
    /// The pages, the slots, and the jobs of any kind, that the writer has yet to finish.
    in_flight: [AtomicUsize; 3],
}

const JOBS: usize = 2;

impl Shared {
    fn damaged(&self) -> MutexGuard<'_, HashSet<PathBuf>> {
        self.damaged.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }
}

pub(crate) struct Disk {
    identity: [u8; 32],
    namespace: PathBuf,
    shared: Arc<Shared>,
    jobs: mpsc::Sender<Job>,
}

impl Disk {
    /// Creates nothing until there is something to keep.
    pub fn start(options: DiskOptions) -> std::io::Result<Self> {
        let identity = blake3::keyed_hash(&options.fingerprint, options.numerics_version.as_bytes());
        let (namespace, shared) = (options.folder.join(&identity.to_hex()[..32]), Arc::<Shared>::default());
        let (jobs, queue) = mpsc::channel();
        let writer = Writer::new(options, namespace.clone(), shared.clone());
        std::thread::Builder::new().name("dewar-disk".into()).spawn(move || writer.run(&queue))?;
        Ok(Self { identity: identity.into(), namespace, shared, jobs })
    }

    fn entry(&self, key: Key, part: Part) -> Entry {
        let extension = if part == Part::Page { "page" } else { "slot" };
        let checksum_key =
            blake3::Hasher::new_keyed(&self.identity).update(&key.0).update(extension.as_bytes()).finalize();
        Entry {
            path: self.namespace.join(format!("{}.{extension}", &checksum_key.to_hex()[..32])),
            checksum_key: checksum_key.into(),
        }
    }

    pub fn has(&self, key: Key, part: Part) -> bool {
        let path = self.entry(key, part).path;
        let is_live =
            |found: std::fs::Metadata| found.is_file() && found.modified().is_ok_and(|used| !folder::is_expired(used));
        path.metadata().is_ok_and(is_live) && !self.shared.damaged().contains(&path)
    }

    /// Whether `out` now holds the entry.
    pub fn read(&self, key: Key, part: Part, out: &mut [u8]) -> bool {
        let entry = self.entry(key, part);
        let whole = file::read(&entry, out).is_ok();
        if !whole {
            self.shared.damaged().insert(entry.path);
        }
        whole
    }

    pub fn has_room(&self, part: Part) -> bool {
        self.shared.in_flight[part as usize].load(Ordering::Acquire)
            < if part == Part::Page { PAGES_IN_FLIGHT } else { 1 }
    }

    pub fn is_idle(&self) -> bool {
        self.shared.in_flight[JOBS].load(Ordering::Acquire) == 0
    }

    pub fn write(&self, key: Key, part: Part, time: SystemTime, bytes: Snapshot) {
        self.shared.in_flight[part as usize].fetch_add(1, Ordering::Relaxed);
        self.send(Job { entry: self.entry(key, part), work: Work::Write(part, time, bytes) });
    }

    pub fn mark(&self, key: Key, part: Part, used: Use) {
        self.send(Job { entry: self.entry(key, part), work: Work::Mark(used) });
    }

    fn send(&self, job: Job) {
        self.shared.in_flight[JOBS].fetch_add(1, Ordering::Relaxed);
        // If the writer thread is gone, the cache just stops growing.
        let _ = self.jobs.send(job);
    }
}
