//! Hugging Face's own cache, which other programs fill. Dewar only reads it.

use std::path::{Path, PathBuf};

use crate::Repo;
use crate::client::RemoteFile;
use crate::repo::is_plain;
use crate::selection::{Selection, select};

/// The cache is made of links, which could form a loop.
const DEEPEST: usize = 4;

fn repo_folder(cache: &Path, repo: &Repo) -> PathBuf {
    cache.join(format!("models--{}", repo.id.replace('/', "--")))
}

pub fn snapshot(cache: &Path, repo: &Repo, commit: &str) -> PathBuf {
    repo_folder(cache, repo).join("snapshots").join(commit)
}

/// The model's folder or file, as of the commit that its revision last named.
pub fn find(cache: &Path, repo: &Repo) -> Option<PathBuf> {
    let revision = repo.revision.as_deref().unwrap_or("main");
    let named = std::fs::read_to_string(repo_folder(cache, repo).join("refs").join(revision)).ok();
    let commit = Some(named.as_deref().unwrap_or(revision).trim()).filter(|commit| is_plain(commit))?;
    let folder = whole_hash(cache, repo, commit).unwrap_or_else(|| snapshot(cache, repo, commit));
    Some(match select(repo, &files(&folder, "", DEEPEST)).ok()? {
        Selection::Gguf(parts) => folder.join(&parts[0].path),
        Selection::Folder { .. } => folder,
    })
}

/// The snapshot of a commit that is named by its first digits, as the catalog's are.
fn whole_hash(cache: &Path, repo: &Repo, start: &str) -> Option<PathBuf> {
    let mut snapshots = repo_folder(cache, repo).join("snapshots").read_dir().ok()?.flatten();
    let found = snapshots.find(|entry| start.len() >= 7 && entry.file_name().to_string_lossy().starts_with(start));
    found.map(|entry| entry.path())
}

fn files(folder: &Path, prefix: &str, depth: usize) -> Vec<RemoteFile> {
    let list = |entry: std::fs::DirEntry| {
        let path = format!("{prefix}{}", entry.file_name().to_string_lossy());
        match entry.path().is_dir() && depth > 0 {
            true => files(&entry.path(), &format!("{path}/"), depth - 1),
            false => vec![RemoteFile { path, ..RemoteFile::default() }],
        }
    };
    folder.read_dir().into_iter().flatten().flatten().flat_map(list).collect()
}
