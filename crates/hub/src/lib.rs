//! From a model's name to its files: the catalog, downloads and the store.
//!
//! Internal to Dewar: this API may change in any release.

mod address;
mod catalog;
mod client;
mod download;
mod file_header;
mod other_stores;
mod proxy;
mod repo;
mod repo_folder;
mod retry;
mod selection;
mod shared_cache;
mod source;
mod store;

use std::path::{Path, PathBuf};

pub use catalog::{CATALOG, Entry, ForAgents, Needs};
pub use client::Client;
pub use download::{Progress, Silent};
pub use file_header::FileHeader;
pub use other_stores::{Modelfile, OtherModel, OtherStores};
pub use repo::Repo;
pub use retry::Backoff;
pub use source::Source;
pub use store::{PendingDownload, Store, Stored};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Name(String),
    #[error("cannot reach {url}: {cause}; check the connection and HF_ENDPOINT, and try again: downloads resume")]
    Network { url: String, cause: String, was_answered: bool, asked_pause: Option<std::time::Duration> },
    #[error("{url}: there is no such model, revision or file; check the name (404 Not Found)")]
    NotFound { url: String },
    #[error("{url}: {cause}")]
    Hub { url: String, cause: String },
    #[error("{}: {cause}", path.display())]
    File { path: PathBuf, cause: String },
}

impl Error {
    fn file(path: &Path, cause: impl ToString) -> Self {
        Self::File { path: path.to_owned(), cause: cause.to_string() }
    }

    fn unwritable(path: &Path, cause: std::io::Error) -> Self {
        Self::file(path, format!("{cause}; make room, or set DEWAR_HOME to another folder"))
    }
}

pub type Result<T> = std::result::Result<T, Error>;
