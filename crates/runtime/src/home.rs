//! Where Dewar keeps things. Everything that it writes lies under one folder.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use dewar_cpu::{Quota, Store};

/// A system without a cache folder is an error only once something must be stored.
#[derive(Clone)]
pub struct Home(Option<PathBuf>);

impl Home {
    pub fn at(folder: &Path) -> Self {
        Self(Some(folder.into()))
    }

    pub fn from_environment() -> Self {
        let chosen = std::env::var_os("DEWAR_HOME").filter(|path| !path.is_empty()).map(PathBuf::from);
        Self(chosen.or_else(|| Some(dirs::cache_dir()?.join("dewar"))))
    }

    pub fn folder(&self) -> Result<&Path> {
        self.0.as_deref().context("there is no cache folder; set DEWAR_HOME")
    }

    pub fn models(&self) -> Result<PathBuf> {
        Ok(self.folder()?.join("models"))
    }

    pub fn disk_cache(&self) -> Result<PathBuf> {
        Ok(self.folder()?.join("cache"))
    }

    pub fn packed(&self, quota: Quota) -> Result<Store> {
        Ok(Store { folder: self.folder()?.join("packed"), quota })
    }

    /// Remembered hashes of models' weights.
    pub fn fingerprints(&self) -> Result<PathBuf> {
        Ok(self.packed(Quota::Auto)?.folder.join("fingerprints"))
    }

    /// Each of Splash's models has a folder in this one.
    pub fn splash_cache(&self) -> Result<PathBuf> {
        Ok(self.folder()?.join("splash-cache"))
    }

    pub fn calibrations(&self) -> Result<PathBuf> {
        Ok(self.folder()?.join("calibration"))
    }

    /// The hub's commit, if `path` is a model in the store.
    pub(crate) fn revision(&self, path: &Path) -> Option<String> {
        let commit = path.strip_prefix(self.models().ok()?).ok()?.iter().nth(2)?;
        Some(commit.to_string_lossy().into())
    }
}
