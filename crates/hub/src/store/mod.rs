//! Downloaded models. `docs/models.md` describes the layout, which later releases must keep reading.

mod inventory;
mod manifest;
mod pending_download;

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use crate::{Client, Error, Progress, Repo, Result, shared_cache};
pub use inventory::Stored;
use manifest::Manifest;
pub use pending_download::PendingDownload;

pub struct Store {
    root: PathBuf,
    shared_cache: Option<PathBuf>,
}

impl Store {
    /// Files that Hugging Face's `shared_cache` has are not downloaded again.
    pub fn new(root: PathBuf, shared_cache: Option<PathBuf>) -> Self {
        Self { root, shared_cache }
    }

    /// The model's folder or file, without the network: in the store, or else where the shared cache has it.
    pub fn find_offline(&self, repo: &Repo) -> Result<Option<PathBuf>> {
        let shared = |repo: &Repo| shared_cache::find(self.shared_cache.as_ref()?, repo);
        Ok(self.find(repo)?.or_else(|| shared(repo)).or_else(|| shared(&repo.formerly()?)))
    }

    /// The repository's folder, and the name's manifest.
    fn places(&self, repo: &Repo) -> (PathBuf, PathBuf) {
        let folder = self.root.join(&repo.id);
        let variant = repo.variant.as_ref().map_or(String::new(), |variant| format!("+{}", variant.to_lowercase()));
        let manifest = folder.join(format!("{}{variant}.json", repo.escaped_revision()));
        (folder, manifest)
    }

    /// Whether a name that the store has means another commit on the hub by now.
    pub fn is_outdated(&self, repo: &Repo, client: &Client) -> Result<bool> {
        let Some(Manifest { commit, .. }) = Manifest::read(&self.places(repo).1)? else { return Ok(false) };
        let is_pinned =
            repo.revision.as_ref().is_some_and(|revision| revision.len() >= 7 && commit.starts_with(revision));
        // The second is slower, and has the last word: it is the commit that a download would take.
        Ok(!is_pinned && client.commit(repo)? != commit && client.list(repo)?.0 != commit)
    }

    /// The model's folder or file, if the store has all of it.
    pub fn find(&self, repo: &Repo) -> Result<Option<PathBuf>> {
        let (folder, manifest) = self.places(repo);
        match (Manifest::read(&manifest)?.and_then(|manifest| manifest.model(&folder)), repo.formerly()) {
            (None, Some(former)) => self.find(&former),
            (found, _) => Ok(found),
        }
    }
}

/// Held until the file is dropped, or the process ends.
fn lock(path: &Path, progress: &mut dyn Progress) -> Result<File> {
    let file = File::create(path).map_err(|cause| Error::file(path, cause))?;
    if let Err(fs::TryLockError::WouldBlock) = file.try_lock() {
        progress.wait();
        file.lock().map_err(|cause| Error::file(path, cause))?;
    }
    Ok(file)
}
