//! The record of a name's files. It is written last, so a name has one only when all of them are whole.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::download::has_size;
use crate::repo::{is_plain, is_plain_path};
use crate::selection::first_model;
use crate::{Error, Result};

/// Version 2 adds subfolders and the parts of a split GGUF. In version 3, the first GGUF file may be the model's
/// mmproj or draft head.
const NEWEST: u64 = 3;

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    version: u64,
    pub commit: String,
    /// Each file's size.
    pub files: BTreeMap<String, u64>,
}

impl Manifest {
    /// In the oldest version that can say it, so that earlier releases can share the store.
    pub fn new(commit: String, files: BTreeMap<String, u64>) -> Self {
        let ggufs: Vec<_> = files.keys().filter(|name| name.ends_with(".gguf")).collect();
        let version = match ggufs[..] {
            [first, ..] if Some(first) != first_model(files.keys()) => 3,
            _ if ggufs.len() > 1 || files.keys().any(|name| name.contains('/')) => 2,
            _ => 1,
        };
        Self { version, commit, files }
    }

    pub fn read(path: &Path) -> Result<Option<Self>> {
        // One that is missing or damaged is written anew, and files that are whole are kept.
        let found: serde_json::Value = serde_json::from_slice(&fs::read(path).unwrap_or_default()).unwrap_or_default();
        if found["version"].as_u64().is_some_and(|version| version > NEWEST) {
            return Err(Error::file(path, "a newer Dewar stored this model; upgrade to use it"));
        }
        let stays_inside = |found: &Self| is_plain(&found.commit) && found.files.keys().all(|name| is_plain_path(name));
        Ok(serde_json::from_value(found).ok().filter(stays_inside))
    }

    pub fn write(&self, path: &Path) -> std::io::Result<()> {
        let temporary = path.with_added_extension("part");
        let mut file = File::create(&temporary)?;
        file.write_all(&serde_json::to_vec_pretty(self)?)?;
        file.sync_all()?;
        fs::rename(temporary, path)
    }

    /// The first part of the GGUF model, or the folder, if all is there.
    pub fn model(&self, repo_folder: &Path) -> Option<PathBuf> {
        let folder = repo_folder.join(&self.commit);
        self.files.iter().all(|(name, &size)| has_size(&folder.join(name), size)).then(|| self.model_in(&folder))
    }

    pub fn model_in(&self, folder: &Path) -> PathBuf {
        first_model(self.files.keys()).map_or(folder.to_owned(), |name| folder.join(name))
    }
}
