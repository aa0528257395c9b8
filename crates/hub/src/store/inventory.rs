//! Lists and removes what the store holds.

use std::fs;
use std::path::{Path, PathBuf};

use super::{Manifest, Store, lock};
use crate::repo_folder::entries;
use crate::{Error, Progress, Repo, Result};

/// Each of a repository's names, with its manifest. That says which files are needed, so it must be understood.
fn manifests(folder: &Path, id: &str) -> Vec<(Repo, Result<Manifest>)> {
    let read = |(file, path): (String, PathBuf)| {
        let stem = file.strip_suffix(".json")?;
        let (revision, variant) =
            stem.split_once('+').map_or((stem, None), |(revision, variant)| (revision, Some(variant.into())));
        let repo =
            Repo { id: id.into(), variant, revision: (revision != "main").then(|| revision.replace("%2F", "/")) };
        let damaged = || Error::file(&path, format!("it is damaged; `dewar pull {repo}` writes it again"));
        let manifest = Manifest::read(&path).and_then(|found| found.ok_or_else(damaged));
        Some((repo, manifest))
    };
    entries(folder, false).into_iter().filter_map(read).collect()
}

fn understood(folder: &Path, id: &str) -> Result<Vec<Manifest>> {
    manifests(folder, id).into_iter().map(|(_, manifest)| manifest).collect()
}

/// The files in a folder and below it. A link may lead out of the store, so none is followed.
fn files_below(folder: &Path) -> Vec<(String, PathBuf)> {
    let inner = entries(folder, true).into_iter().filter(|(_, path)| !path.is_symlink());
    inner.flat_map(|(_, path)| files_below(&path)).chain(entries(folder, false)).collect()
}

/// Parts of files, and all that belongs to a commit which no name has.
fn unfinished(folder: &Path, manifests: &[Manifest]) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for (commit, snapshot) in entries(folder, true) {
        let is_abandoned = commit.bytes().all(|digit| digit.is_ascii_hexdigit())
            && manifests.iter().all(|manifest| manifest.commit != commit);
        let files = files_below(&snapshot).into_iter().filter(|(name, _)| is_abandoned || name.ends_with(".part"));
        found.extend(files.map(|(_, path)| path));
    }
    found
}

fn size_of_all(files: &[PathBuf]) -> u64 {
    files.iter().filter_map(|file| file.metadata().ok()).map(|found| found.len()).sum()
}

/// Returns the bytes freed. A file that Hugging Face's cache has too frees none.
fn delete(repo_folder: &Path, files: &[PathBuf]) -> Result<u64> {
    let found = files.iter().filter_map(|file| file.metadata().ok());
    #[cfg(unix)]
    let found = found.filter(|found| std::os::unix::fs::MetadataExt::nlink(found) == 1);
    let bytes = found.map(|found| found.len()).sum();
    for file in files.iter().filter(|file| file.exists()) {
        fs::remove_file(file).map_err(|cause| Error::file(file, cause))?;
        // This fails until a folder is empty.
        let _ = file.ancestors().skip(1).take_while(|folder| *folder != repo_folder).try_for_each(fs::remove_dir);
    }
    Ok(bytes)
}

/// Deletes the files of a manifest that is gone, but for those that a name needs. Returns the bytes freed.
pub(super) fn delete_unless_needed(folder: &Path, id: &str, Manifest { commit, files, .. }: &Manifest) -> Result<u64> {
    let others = understood(folder, id)?;
    let is_needed =
        |name: &String| others.iter().any(|other| other.commit == *commit && other.files.contains_key(name));
    let own = files.keys().filter(|name| !is_needed(name)).map(|name| folder.join(commit).join(name));
    delete(folder, &own.collect::<Vec<_>>())
}

/// A name in the store, or what unfinished downloads have left of a repository.
pub struct Stored {
    pub name: String,
    pub commit: Option<String>,
    pub bytes: u64,
    /// Where it is, or why it cannot be run.
    pub path: std::result::Result<PathBuf, String>,
}

impl Store {
    pub fn list(&self) -> Vec<Stored> {
        let mut listed = Vec::new();
        for (owner, owned) in entries(&self.root, true) {
            for (name, folder) in entries(&owned, true) {
                let id = format!("{owner}/{name}");
                listed.extend(manifests(&folder, &id).into_iter().map(|(repo, manifest)| match manifest {
                    Ok(manifest) => Stored {
                        name: repo.to_string(),
                        bytes: manifest.files.values().sum(),
                        path: manifest.model(&folder).ok_or("files are missing; pull it again".into()),
                        commit: Some(manifest.commit),
                    },
                    Err(cause) => {
                        Stored { name: repo.to_string(), commit: None, bytes: 0, path: Err(cause.to_string()) }
                    }
                }));
                let bytes = understood(&folder, &id).map_or(0, |all| size_of_all(&unfinished(&folder, &all)));
                let path = Err("unfinished; pull it again, or use `dewar rm --unfinished`".into());
                listed.extend((bytes > 0).then_some(Stored { name: id, commit: None, bytes, path }));
            }
        }
        listed
    }

    /// Removes a name's files, but for those that another name needs. Returns the bytes freed, if it was there.
    pub fn remove(&self, repo: &Repo, progress: &mut dyn Progress) -> Result<Option<u64>> {
        let (folder, path) = self.places(repo);
        if !path.exists() {
            return repo.formerly().map_or(Ok(None), |former| self.remove(&former, progress));
        }
        let _lock = lock(&folder.join("lock"), progress)?;
        understood(&folder, &repo.id)?;
        let Some(manifest) = Manifest::read(&path)? else { return Ok(None) };
        // The manifest goes first, so that a name never seems whole when it is not.
        fs::remove_file(&path).map_err(|cause| Error::file(&path, cause))?;
        delete_unless_needed(&folder, &repo.id, &manifest).map(Some)
    }

    /// For all of the repository's names. Returns the bytes freed.
    pub fn remove_unfinished(&self, repo: &Repo, progress: &mut dyn Progress) -> Result<u64> {
        let (folder, _) = self.places(repo);
        let _lock = folder.is_dir().then(|| lock(&folder.join("lock"), progress)).transpose()?;
        delete(&folder, &unfinished(&folder, &understood(&folder, &repo.id)?))
    }
}
