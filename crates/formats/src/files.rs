//! Header-only files, which are enough to validate a model and plan its memory before it is downloaded.

use std::path::{Path, PathBuf};

use crate::Result;
use crate::bytes::Bytes;

/// A file of which only the first bytes are known. The rest reads as zeros.
pub struct HeaderOnlyFile {
    pub path: PathBuf,
    pub size: u64,
    pub head: Vec<u8>,
}

/// The file system, overlaid with some header-only files.
#[derive(Clone, Copy)]
pub struct Files<'a>(pub &'a [HeaderOnlyFile]);

impl<'a> Files<'a> {
    fn header_file(self, path: &Path) -> Option<&'a HeaderOnlyFile> {
        self.0.iter().find(|header_file| header_file.path == path)
    }

    pub fn exists(self, path: &Path) -> bool {
        self.header_file(path).is_some() || path.exists()
    }

    pub fn map(self, path: &Path) -> Result<Bytes> {
        self.header_file(path).map_or_else(|| Bytes::map(path), |file| Bytes::padded(&file.path, file.size, &file.head))
    }
}
