//! Shared, read-only ranges of a mapped file.

use std::fs::File;
use std::ops::{Deref, Range};
use std::path::Path;
use std::sync::Arc;

use memmap2::Mmap;

use crate::{Error, Result};

enum Backing {
    Mapped(Mmap),
    Owned(Vec<u8>),
}

#[derive(Clone)]
pub struct Bytes {
    backing: Arc<Backing>,
    range: Range<usize>,
}

impl Bytes {
    /// Maps a weights file, naming the usual stand-ins for one.
    pub fn map(path: &Path) -> Result<Self> {
        let fail = |cause| Error::new(path, cause);
        // Checked before opening, which would wait for ever on a pipe.
        if !path.metadata().map_err(fail)?.is_file() {
            return Err(Error::new(path, "not a regular file"));
        }
        let file = File::open(path).map_err(fail)?;
        // SAFETY: the map is read-only. Like every reader of mapped weights, we rely on nobody rewriting the file
        // in place while it is in use.
        let map = unsafe { Mmap::map(&file) }.map_err(fail)?;
        if map.is_empty() {
            return Err(Error::new(path, "the file is empty"));
        }
        reject_stand_in(path, &map)?;
        Ok(Self { range: 0..map.len(), backing: Arc::new(Backing::Mapped(map)) })
    }

    /// `len` bytes from `start`, if they are all there.
    pub fn slice(&self, start: usize, len: usize) -> Option<Self> {
        let end = start.checked_add(len).filter(|&end| end <= self.len())?;
        Some(Self { backing: self.backing.clone(), range: self.range.start + start..self.range.start + end })
    }

    /// Stops counting `range` as resident. Reading it again brings it back.
    pub fn release(&self, range: Range<usize>) {
        assert!(range.end <= self.len());
        #[cfg(unix)]
        if let Backing::Mapped(map) = &*self.backing {
            // A read may map the whole huge page around it, so that goes too.
            const HUGE_PAGE: usize = 2 << 20;
            let start = (self.range.start + range.start) / HUGE_PAGE * HUGE_PAGE;
            let end = (self.range.start + range.end).next_multiple_of(HUGE_PAGE).min(map.len());
            // SAFETY: the pages of a read-only shared file map come back with the same contents.
            // A refusal only leaves them resident.
            let _ = unsafe { map.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, start, end - start) };
        }
    }
}

impl From<Vec<u8>> for Bytes {
    fn from(bytes: Vec<u8>) -> Self {
        Self { range: 0..bytes.len(), backing: Arc::new(Backing::Owned(bytes)) }
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &*self.backing {
            Backing::Mapped(map) => &map[self.range.clone()],
            Backing::Owned(bytes) => &bytes[self.range.clone()],
        }
    }
}

/// Recognises what a careless download leaves in a file's place.
pub fn reject_stand_in(path: &Path, contents: &[u8]) -> Result<()> {
    if contents.starts_with(b"version https://git-lfs") {
        return Err(Error::new(path, "this is a Git LFS pointer, not the file itself; run `git lfs pull`"));
    }
    if contents.get(..14).is_some_and(|start| start.eq_ignore_ascii_case(b"<!doctype html")) {
        return Err(Error::new(path, "this is a web page, not the file itself; download the raw file"));
    }
    Ok(())
}
