//! Shared, read-only byte ranges of a memory-mapped (mmap) file.

use std::ops::{Deref, Range};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::UNIX_EPOCH;

use memmap2::{Mmap, MmapMut, MmapOptions};

use crate::{Error, Result, Source};

struct Mapped {
    /// Before the map, so that it is dropped first.
    #[cfg(unix)]
    _guard: crate::bus_errors::Guard,
    map: Mmap,
    source: Source,
    /// When the file was written, in nanoseconds.
    written: u128,
}

enum Backing {
    Mapped(Mapped),
    Padded(MmapMut),
    Owned(Vec<u8>),
}

#[derive(Clone)]
pub struct Bytes {
    backing: Arc<Backing>,
    range: Range<usize>,
}

impl Bytes {
    /// Maps a weights file. An empty file, a Git LFS pointer or a web page gets an error that says so.
    pub fn map(path: &Path) -> Result<Self> {
        let fail = |cause| Error::new(path, cause);
        // Checked before opening, which would wait for ever on a pipe.
        if !path.metadata().map_err(fail)?.is_file() {
            return Err(Error::new(path, "not a regular file"));
        }
        let (source, stamp) = Source::open(path).map_err(fail)?;
        // SAFETY: the map is read-only. Another program may still change or cut the file. Any bytes are valid weights,
        // a read beyond the end gives zeros, and what was computed is used only after `Source::check`.
        let map = unsafe { Mmap::map(source.file()) }.map_err(fail)?;
        if map.is_empty() {
            return Err(Error::new(path, "the file is empty"));
        }
        let mapped = Mapped {
            #[cfg(unix)]
            _guard: crate::bus_errors::Guard::new(&map, &source)
                .ok_or_else(|| Error::new(path, "too many files are open"))?,
            written: stamp.written.and_then(|time| time.duration_since(UNIX_EPOCH).ok()).unwrap_or_default().as_nanos(),
            map,
            source,
        };
        reject_placeholder(path, &mapped.map)?;
        Ok(Self { range: 0..mapped.map.len(), backing: Arc::new(Backing::Mapped(mapped)) })
    }

    /// A file of `size` bytes that reads as `head` and then zeros. The zeros take no memory.
    pub fn padded(path: &Path, size: u64, head: &[u8]) -> Result<Self> {
        if size == 0 {
            return Err(Error::new(path, "the file is empty"));
        }
        reject_placeholder(path, head)?;
        let map = MmapOptions::new().len(usize::try_from(size).unwrap_or(usize::MAX)).no_reserve_swap().map_anon();
        let mut map =
            map.map_err(|cause| Error::new(path, format!("a file of {size} bytes cannot be mapped: {cause}")))?;
        map.iter_mut().zip(head).for_each(|(byte, known)| *byte = *known);
        Ok(Self { range: 0..map.len(), backing: Arc::new(Backing::Padded(map)) })
    }

    pub fn written(&self) -> u128 {
        if let Backing::Mapped(mapped) = &*self.backing { mapped.written } else { 0 }
    }

    pub fn source(&self) -> Option<&Source> {
        if let Backing::Mapped(mapped) = &*self.backing { Some(&mapped.source) } else { None }
    }

    /// Advises random access (`MADV_RANDOM`). If the kernel declines, it just keeps reading ahead.
    pub fn expect_lookups(&self) {
        #[cfg(unix)]
        if let Backing::Mapped(Mapped { map, .. }) = &*self.backing {
            let _ = map.advise_range(memmap2::Advice::Random, self.range.start, self.range.len());
        }
    }

    /// Asks for huge pages, which only some kernels and file systems give to a file.
    pub fn prefer_huge_pages(&self) {
        #[cfg(target_os = "linux")]
        if let Backing::Mapped(Mapped { map, .. }) = &*self.backing {
            let _ = map.advise(memmap2::Advice::HugePage);
        }
    }

    /// Hashes where `range` lies in which version of which file. Bytes that are in no file are hashed themselves.
    pub(crate) fn identify(&self, range: Range<usize>, hasher: &mut blake3::Hasher) {
        hasher.update(&(range.len() as u64).to_le_bytes());
        match self.source() {
            Some(source) => {
                hasher.update(&source.version()).update(&((self.range.start + range.start) as u64).to_le_bytes())
            }
            None => hasher.update(&self[range]),
        };
    }

    /// `len` bytes from `start`, if they are all there.
    pub fn slice(&self, start: usize, len: usize) -> Option<Self> {
        let end = start.checked_add(len).filter(|&end| end <= self.len())?;
        Some(Self { backing: self.backing.clone(), range: self.range.start + start..self.range.start + end })
    }

    /// Drops `range` from the resident set (`MADV_DONTNEED`). Reading it again pages it back in.
    pub fn release(&self, range: Range<usize>) {
        assert!(range.end <= self.len());
        self.source().inspect(|file| _ = file.consumed().fetch_add(range.len(), Ordering::Relaxed));
        #[cfg(unix)]
        if let Backing::Mapped(Mapped { map, .. }) = &*self.backing {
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
            Backing::Mapped(Mapped { map, .. }) => &map[self.range.clone()],
            Backing::Padded(map) => &map[self.range.clone()],
            Backing::Owned(bytes) => &bytes[self.range.clone()],
        }
    }
}

/// Rejects a Git LFS pointer or an HTML page that was downloaded in place of the file.
pub fn reject_placeholder(path: &Path, contents: &[u8]) -> Result<()> {
    if contents.starts_with(b"version https://git-lfs") {
        return Err(Error::new(path, "this is a Git LFS pointer, not the file itself; run `git lfs pull`"));
    }
    if contents.get(..14).is_some_and(|start| start.eq_ignore_ascii_case(b"<!doctype html")) {
        return Err(Error::new(path, "this is a web page, not the file itself; download the raw file"));
    }
    Ok(())
}
