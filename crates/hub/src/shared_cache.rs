//! Hugging Face's own cache, which other programs fill. Dewar only reads it.

use std::path::{Path, PathBuf};

use crate::repo::is_plain;
use crate::{Repo, repo_folder};

fn repo_folder(cache: &Path, repo: &Repo) -> PathBuf {
    cache.join(format!("models--{}", repo.id.replace('/', "--")))
}

pub fn snapshot(cache: &Path, repo: &Repo, commit: &str) -> PathBuf {
    repo_folder(cache, repo).join("snapshots").join(commit)
}

/// The files of the commit that a repository's revision last named.
pub fn current(cache: &Path, repo: &Repo) -> Option<PathBuf> {
    let revision = repo.revision.as_deref().unwrap_or("main");
    let named = std::fs::read_to_string(repo_folder(cache, repo).join("refs").join(revision)).ok();
    let commit = Some(named.as_deref().unwrap_or(revision).trim()).filter(|commit| is_plain(commit))?;
    Some(whole_hash(cache, repo, commit).unwrap_or_else(|| snapshot(cache, repo, commit)))
}

/// The model's folder or file.
pub fn find(cache: &Path, repo: &Repo) -> Option<PathBuf> {
    repo_folder::find(&current(cache, repo)?, repo)
}

/// Each `owner/repo` that it has anything of.
pub fn ids(cache: &Path) -> Vec<String> {
    let id = |(name, _): (String, PathBuf)| Some(name.strip_prefix("models--")?.replacen("--", "/", 1));
    repo_folder::entries(cache, true).into_iter().filter_map(id).collect()
}

/// The snapshot of a commit that is named by its first digits, as the catalog's are.
fn whole_hash(cache: &Path, repo: &Repo, start: &str) -> Option<PathBuf> {
    let mut snapshots = repo_folder(cache, repo).join("snapshots").read_dir().ok()?.flatten();
    let found = snapshots.find(|entry| start.len() >= 7 && entry.file_name().to_string_lossy().starts_with(start));
    found.map(|entry| entry.path())
}
