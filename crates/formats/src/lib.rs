//! Model files as validated named tensors: safetensors folders, in floats or quantized, and GGUF.
//!
//! Internal to Dewar: this API may change in any release.

mod blocks;
#[cfg(unix)]
mod bus_errors;
mod bytes;
mod checkpoint;
mod files;
mod float;
mod folder;
mod gguf;
mod matrix;
mod metadata;
mod quantize;
mod scheme;
mod source;
mod storage;
mod tensor;
mod trellis;

use std::path::{Path, PathBuf};

pub use blocks::{BlockType, IqBlock, IqType};
pub use bytes::Bytes;
pub use checkpoint::{Checkpoint, Container};
pub use files::HeaderOnlyFile;
pub use float::Float;
pub use folder::HEAD_FILES;
pub use matrix::{Matrix, MatrixId};
pub use metadata::{ModelMetadata, read_text};
pub use quantize::Quant;
pub use scheme::{Levels, QuantRow, Scheme, SubScales};
pub use source::{Source, Stamp};
pub use storage::Encoding;
pub use trellis::{Codebook, HADAMARD_SIZE, Trellis, TrellisCode};

/// A file that cannot be used, and why.
#[derive(Debug, thiserror::Error)]
#[error("{}: {cause}", path.display())]
pub struct Error {
    path: PathBuf,
    cause: String,
}

impl Error {
    pub fn new(path: &Path, cause: impl ToString) -> Self {
        Self { path: path.to_owned(), cause: cause.to_string() }
    }
}

pub type Result<T> = std::result::Result<T, Error>;
