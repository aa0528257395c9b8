//! The models in a folder that holds a repository's files, as another program has downloaded them.

use std::fs;
use std::path::{Path, PathBuf};

use crate::Repo;
use crate::client::RemoteFile;
use crate::selection::{Selection, select, variants};

/// Such a folder may be made of links, which could form a loop.
const DEEPEST: usize = 4;

/// A folder's visible entries, by name.
pub fn entries(folder: &Path, are_folders: bool) -> Vec<(String, PathBuf)> {
    let named = |entry: fs::DirEntry| (entry.file_name().to_string_lossy().into_owned(), entry.path());
    let mut found: Vec<_> = folder.read_dir().into_iter().flatten().flatten().map(named).collect();
    found.retain(|(name, path)| !name.starts_with('.') && path.is_dir() == are_folders);
    found.sort();
    found
}

fn files(folder: &Path, prefix: &str, depth: usize) -> Vec<RemoteFile> {
    let file = |(name, path): (String, PathBuf)| {
        let size = path.metadata().map_or(0, |found| found.len());
        RemoteFile { path: format!("{prefix}{name}"), size, ..RemoteFile::default() }
    };
    let inner = entries(folder, true).into_iter().filter(|_| depth > 0);
    let inner = inner.flat_map(|(name, path)| files(&path, &format!("{prefix}{name}/"), depth - 1));
    entries(folder, false).into_iter().map(file).chain(inner).collect()
}

/// A model's folder or file, and the size of its weights.
fn locate(folder: &Path, repo: &Repo, files: &[RemoteFile]) -> Option<(PathBuf, u64)> {
    let (path, weights) = match select(repo, files).ok()? {
        Selection::Gguf(parts) => (folder.join(&parts[0].path), parts),
        Selection::Folder { weights, .. } => (folder.into(), weights),
    };
    Some((path, weights.iter().map(|file| file.size).sum()))
}

pub fn find(folder: &Path, repo: &Repo) -> Option<PathBuf> {
    Some(locate(folder, repo, &files(folder, "", DEEPEST))?.0)
}

/// Each model's name, its folder or file, and its size.
pub fn list(folder: &Path, id: &str) -> Vec<(Repo, PathBuf, u64)> {
    let files = files(folder, "", DEEPEST);
    let model = |variant: Option<String>| {
        let repo = Repo { id: id.into(), variant, revision: None };
        let (path, bytes) =
            locate(folder, &repo, &files).filter(|(path, _)| repo.variant.is_some() || path == folder)?;
        Some((repo, path, bytes))
    };
    [None].into_iter().chain(variants(id, &files).into_iter().map(Some)).filter_map(model).collect()
}
