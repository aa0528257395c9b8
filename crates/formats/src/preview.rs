//! Files of which only the start is at hand. That is enough to check a model and plan its memory before a download.

use std::path::{Path, PathBuf};

use crate::bytes::Bytes;
use crate::folder::has_extension;
use crate::{Result, gguf};

/// Reads as its head, and then zeros.
pub struct HeaderOnlyFile {
    pub path: PathBuf,
    pub size: u64,
    pub head: Vec<u8>,
}

impl HeaderOnlyFile {
    /// False if more of the file's start is needed. A damaged header counts as held, so that opening reports it.
    pub fn holds_header(&self) -> bool {
        /// safetensors refuses any header that is longer.
        const LONGEST: u64 = 100_000_000;
        if self.head.len() as u64 >= self.size {
            return true;
        }
        if has_extension(&self.path, "gguf") {
            return !gguf::ends_in_header(&self.head);
        }
        let Some((len, rest)) = self.head.split_first_chunk() else { return false };
        !(rest.len() as u64 + 1..=LONGEST.min(self.size)).contains(&u64::from_le_bytes(*len))
    }
}

/// The disk, with some previews laid over it.
#[derive(Clone, Copy)]
pub struct Files<'a>(pub &'a [HeaderOnlyFile]);

impl<'a> Files<'a> {
    fn preview(self, path: &Path) -> Option<&'a HeaderOnlyFile> {
        self.0.iter().find(|preview| preview.path == path)
    }

    pub fn exists(self, path: &Path) -> bool {
        self.preview(path).is_some() || path.exists()
    }

    pub fn map(self, path: &Path) -> Result<Bytes> {
        self.preview(path).map_or_else(|| Bytes::map(path), Bytes::padded)
    }
}
