//! Detects that a memory-mapped file has changed. Any process may write to the file, and the map shows that at once.

use std::fs::{File, Metadata};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::SystemTime;

use crate::{Error, Result};

/// A file's `stat` data. Any write changes it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stamp {
    len: u64,
    pub(crate) written: Option<SystemTime>,
    /// The ctime, which no program can set back.
    touched: [i64; 2],
    inode: u64,
    /// The link count, mode, user and group.
    link_and_mode: [u64; 4],
}

impl Stamp {
    /// `None` if there is no such file.
    pub fn at(path: &Path) -> Option<Self> {
        path.metadata().ok().map(|found| Self::of(&found))
    }

    /// Names one version of one file, from run to run.
    pub fn digest(&self) -> [u8; 32] {
        let written = self.written.and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok());
        let fields = (self.len, written.unwrap_or_default().as_nanos(), self.touched, self.inode);
        blake3::hash(format!("{fields:?}").as_bytes()).into()
    }

    fn of(found: &Metadata) -> Self {
        #[cfg(unix)]
        let (touched, inode, link_and_mode) = {
            use std::os::unix::fs::MetadataExt;
            let link_and_mode = [found.nlink(), found.mode().into(), found.uid().into(), found.gid().into()];
            ([found.ctime(), found.ctime_nsec()], found.ino(), link_and_mode)
        };
        #[cfg(not(unix))]
        let (touched, inode, link_and_mode) = Default::default();
        Self { len: found.len(), written: found.modified().ok(), touched, inode, link_and_mode }
    }
}

struct Inner {
    path: PathBuf,
    file: File,
    /// The digest of its stamp when it was opened.
    version: [u8; 32],
    /// `None` once it has changed.
    stamp: Mutex<Option<Stamp>>,
    is_unreadable: AtomicBool,
    consumed: AtomicUsize,
}

/// A handle on a mapped file, for checking that it is unchanged. It does not keep the map alive.
#[derive(Clone)]
pub struct Source(Arc<Inner>);

impl Source {
    pub(crate) fn open(path: &Path) -> std::io::Result<(Self, Stamp)> {
        let file = File::open(path)?;
        let stamp = Stamp::of(&file.metadata()?);
        let (path, version) = (path.into(), stamp.digest());
        let inner = Inner {
            path,
            file,
            version,
            stamp: Some(stamp.clone()).into(),
            is_unreadable: false.into(),
            consumed: 0.into(),
        };
        Ok((Self(Arc::new(inner)), stamp))
    }

    pub(crate) fn file(&self) -> &File {
        &self.0.file
    }

    /// Set when a read of the map has failed, and given zeros.
    pub(crate) fn is_unreadable(&self) -> &AtomicBool {
        &self.0.is_unreadable
    }

    pub fn path(&self) -> &Path {
        &self.0.path
    }

    /// The bytes that have been read and let go again, counted each time. It shows how far a load has come.
    pub fn consumed(&self) -> &AtomicUsize {
        &self.0.consumed
    }

    /// `Stamp::digest` of the file as it was opened.
    pub fn version(&self) -> [u8; 32] {
        self.0.version
    }

    /// Succeeds if all that has been read from the map so far is what the file held when it was opened.
    pub fn check(&self) -> Result<()> {
        let Inner { path, file, stamp, is_unreadable, .. } = &*self.0;
        let mut stamp = stamp.lock().unwrap_or_else(PoisonError::into_inner);
        let now = Stamp::of(&file.metadata().map_err(|cause| Error::new(path, cause))?);
        *stamp = stamp.take().and_then(|known| {
            // Linking, moving, removing and `chmod` touch a file too, and leave its contents alone.
            let has_moved = || Stamp::at(path).is_none_or(|there| there.inode != now.inode);
            let is_explained = now.touched == known.touched || now.link_and_mode != known.link_and_mode || has_moved();
            ((now.len, now.written) == (known.len, known.written) && is_explained).then_some(now)
        });
        match (stamp.is_none(), is_unreadable.load(Ordering::SeqCst)) {
            (true, _) => Err(Error::new(path, "the file has changed while it was in use")),
            (_, true) => Err(Error::new(path, "a part of the file could not be read")),
            _ => Ok(()),
        }
    }

    /// The sources without duplicates.
    pub fn distinct<'a>(all: impl IntoIterator<Item = &'a Self>) -> Vec<Self> {
        let mut known = std::collections::HashSet::new();
        all.into_iter().filter(|source| known.insert(Arc::as_ptr(&source.0))).cloned().collect()
    }
}
