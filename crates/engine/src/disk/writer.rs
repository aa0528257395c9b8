//! The thread that writes the cache's files, and keeps the folder within its quota and its age limit.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant, SystemTime};
use std::{fs, io};

use dewar_program::Snapshot;

use super::folder::{self, LABEL, Stored};
use super::{DiskOptions, Entry, JOBS, Part, Shared, Use, file};

const SWEEP_EVERY: Duration = Duration::from_secs(60 * 60);
/// A temporary file this old was left by a process that died.
const TEMPORARY_AGE: Duration = Duration::from_secs(60);
/// The folder is measured again after this part of the quota has been written, since other servers write to it too.
const ALLOWANCE_DIVISOR: u64 = 16;
const LABEL_BYTES: u64 = 512;

pub struct Job {
    pub entry: Entry,
    pub work: Work,
}

pub enum Work {
    Write(Part, SystemTime, Snapshot),
    Mark(Use),
}

pub struct Writer {
    options: DiskOptions,
    namespace: PathBuf,
    shared: Arc<Shared>,
    /// The bytes that may be written before the folder is measured again.
    allowance: u64,
    /// The size and time of the last file that did not fit. No file at least as large and as old will fit either.
    refused: Option<(u64, SystemTime)>,
    /// The disk, and not the quota, set the limit when the folder was last measured.
    is_disk_short: bool,
    warned: bool,
}

impl Writer {
    pub fn new(options: DiskOptions, namespace: PathBuf, shared: Arc<Shared>) -> Self {
        Self { options, namespace, shared, allowance: 0, refused: None, is_disk_short: false, warned: false }
    }

    pub fn run(mut self, queue: &Receiver<Job>) {
        loop {
            self.attempt(|writer| {
                writer.sweep(0, SystemTime::now());
                Ok(())
            });
            let next_sweep = Instant::now() + SWEEP_EVERY;
            while let Some(wait) = next_sweep.checked_duration_since(Instant::now()) {
                match queue.recv_timeout(wait) {
                    Ok(job) => self.finish(job),
                    Err(RecvTimeoutError::Timeout) => {}
                    Err(RecvTimeoutError::Disconnected) => return,
                }
            }
        }
    }

    /// The engine waits for every job, so no failure may end this thread.
    fn attempt(&mut self, work: impl FnOnce(&mut Self) -> io::Result<()>) {
        let outcome = catch_unwind(AssertUnwindSafe(|| work(self)));
        if let Err(cause) = outcome.unwrap_or_else(|_| Err(io::Error::other("Dewar met a fault of its own")))
            && !std::mem::replace(&mut self.warned, true)
        {
            let folder = self.options.folder.display();
            tracing::warn!("cannot write to the disk cache in {folder}: {cause}; serving goes on");
        }
    }

    fn finish(&mut self, Job { entry, work }: Job) {
        match work {
            Work::Mark(used) => _ = file::mark(&entry.path, used),
            Work::Write(part, time, bytes) => {
                self.attempt(|writer| writer.write(&entry, (*bytes).as_ref(), time));
                drop(bytes);
                self.shared.in_flight[part as usize].fetch_sub(1, Ordering::Release);
            }
        }
        self.shared.in_flight[JOBS].fetch_sub(1, Ordering::Release);
    }

    fn write(&mut self, entry: &Entry, bytes: &[u8], time: SystemTime) -> io::Result<()> {
        let size = (file::HEADER_LEN + bytes.len()) as u64;
        if self.allowance < size {
            if self.refused.is_none_or(|(least, latest)| size < least || time > latest) {
                file::create_folder(&self.options.folder)?;
                self.sweep(size, time);
            }
            if self.allowance < size {
                self.refused = Some((size, time));
                return if self.is_disk_short { Err(io::Error::other("the disk is nearly full")) } else { Ok(()) };
            }
        }
        self.allowance -= size;
        // `dewar cache clear` may have removed the namespace at any time.
        let label = self.namespace.join(LABEL);
        if !label.exists() {
            let DiskOptions { model, numerics_version, .. } = &self.options;
            let contents =
                serde_json::json!({"version": file::VERSION, "model": model, "arithmetic": numerics_version});
            file::create_folder(&self.namespace)?;
            file::publish(&label, &[contents.to_string().as_bytes()], time)?;
        }
        file::write(entry, bytes, time)?;
        self.shared.damaged().remove(&entry.path);
        Ok(())
    }

    /// Removes what has expired, and then the oldest files from before `time`, until a file of `size` fits.
    fn sweep(&mut self, size: u64, time: SystemTime) {
        let namespaces = folder::namespaces(&self.options.folder).unwrap_or_default();
        let mut files: Vec<Stored> = namespaces.iter().flat_map(|namespace| folder::files(namespace)).collect();
        files.sort_by_key(|file| file.last_use);
        let mut used = files.iter().map(|file| file.bytes).sum::<u64>() + (namespaces.len() as u64 + 1) * LABEL_BYTES;
        // Whatever the quota, half of the room that the cache could take is left to others.
        let room = fs4::available_space(&self.options.folder).map_or(u64::MAX, |free| free.saturating_add(used) / 2);
        let quota = self.options.quota.min(room);
        self.is_disk_short = room < self.options.quota;
        let wanted = if size == 0 || size > quota { 0 } else { size.max(quota / ALLOWANCE_DIVISOR) };
        for file in files {
            let is_temporary = file.path.extension().is_some_and(|extension| extension == file::TEMPORARY);
            let goes = match is_temporary {
                true => file.last_use.elapsed().is_ok_and(|age| age > TEMPORARY_AGE),
                false => used + wanted > quota && file.last_use < time,
            };
            if goes && fs::remove_file(&file.path).is_ok() {
                used -= file.bytes;
            }
        }
        self.allowance = wanted.min(quota.saturating_sub(used));
        for namespace in namespaces.iter().filter(|namespace| folder::files(namespace).is_empty()) {
            let _ = fs::remove_file(namespace.join(LABEL)).and_then(|()| fs::remove_dir(namespace));
        }
    }
}
