//! The disk cache's folder. Each pair of model and numerics version has a namespace, which is a subfolder. Nothing else
//! in the folder is ever touched.

use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{fs, io};

use super::MAX_AGE;

/// The file that names a namespace's model and numerics version.
pub const LABEL: &str = "about.json";

pub struct Stored {
    pub path: PathBuf,
    pub bytes: u64,
    pub last_use: SystemTime,
}

pub struct Namespace {
    pub path: PathBuf,
    pub model: Option<String>,
    pub numerics_version: Option<String>,
    pub files: usize,
    pub bytes: u64,
    pub last_use: Option<SystemTime>,
}

pub fn is_expired(last_use: SystemTime) -> bool {
    last_use.elapsed().is_ok_and(|age| age > MAX_AGE)
}

pub fn namespaces(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let entries = match folder.read_dir() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries?,
    };
    let is_namespace = |entry: &fs::DirEntry| {
        let name = entry.file_name().into_encoded_bytes();
        name.len() == 32 && name.iter().all(u8::is_ascii_hexdigit) && entry.file_type().is_ok_and(|kind| kind.is_dir())
    };
    Ok(entries.flatten().filter(is_namespace).map(|entry| entry.path()).collect())
}

/// Lists a namespace's files, without the label. It deletes expired files, and skips those that another process deletes
/// meanwhile.
pub fn files(namespace: &Path) -> Vec<Stored> {
    let stored = |entry: fs::DirEntry| {
        let found = entry.metadata().ok().filter(|_| entry.file_name() != LABEL)?;
        Some(Stored { path: entry.path(), bytes: found.len(), last_use: found.modified().ok()? })
    };
    let files = namespace.read_dir().into_iter().flatten().flatten().filter_map(stored);
    files.filter(|file| !(is_expired(file.last_use) && fs::remove_file(&file.path).is_ok())).collect()
}

/// Every namespace, whatever version made it, most recently used first.
pub fn list(folder: &Path) -> io::Result<Vec<Namespace>> {
    let describe = |path: PathBuf| {
        let label: serde_json::Value =
            serde_json::from_slice(&fs::read(path.join(LABEL)).unwrap_or_default()).unwrap_or_default();
        let (files, text) = (files(&path), |key: &str| label[key].as_str().map(str::to_owned));
        Namespace {
            model: text("model"),
            numerics_version: text("arithmetic"),
            files: files.len(),
            bytes: files.iter().map(|file| file.bytes).sum(),
            last_use: files.iter().map(|file| file.last_use).max(),
            path,
        }
    };
    let mut namespaces: Vec<_> = namespaces(folder)?.into_iter().map(describe).collect();
    namespaces.sort_by_key(|namespace| std::cmp::Reverse(namespace.last_use));
    Ok(namespaces)
}

/// Removes every namespace, and returns what they held.
pub fn clear(folder: &Path) -> io::Result<Vec<Namespace>> {
    const TRIES: usize = 5;
    let namespaces = list(folder)?;
    for namespace in &namespaces {
        // A running server may add or remove files meanwhile.
        let mut outcomes = (0..TRIES).map(|_| fs::remove_dir_all(&namespace.path));
        if !outcomes.any(|outcome| outcome.is_ok() || !namespace.path.exists()) {
            fs::remove_dir_all(&namespace.path)?;
        }
    }
    Ok(namespaces)
}
