//! Measurements of this machine that are kept from run to run, each in a small JSON file.

use std::fs;
use std::path::{Path, PathBuf};

use dewar_cpu::Kernels;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;

#[derive(Deserialize, Serialize)]
struct Stored<T> {
    version: u32,
    #[serde(flatten)]
    contents: T,
}

#[derive(Clone)]
pub struct CalibrationFile(PathBuf);

impl CalibrationFile {
    /// `setting` is all that the measurement depends on.
    pub fn new(folder: &Path, prefix: &str, setting: impl Serialize) -> Self {
        let name = blake3::hash(&serde_json::to_vec(&setting).expect("a setting has no maps")).to_hex();
        Self(folder.join(format!("{prefix}{}.json", &name[..32])))
    }

    /// For a measurement of the CPU. Only a tier that was forced is part of the name, so older files are still found.
    pub fn for_tier(folder: &Path, prefix: &str, setting: impl Serialize, kernels: Kernels) -> Self {
        match kernels.tier() {
            tier if tier == Kernels::best().tier() => Self::new(folder, prefix, setting),
            tier => Self::new(folder, prefix, (setting, tier.name())),
        }
    }

    /// A file that cannot be read only costs another measurement.
    pub fn recall<T: DeserializeOwned>(&self) -> Option<T> {
        let Stored { version, contents } = serde_json::from_slice(&fs::read(&self.0).ok()?).ok()?;
        (version == VERSION).then_some(contents)
    }

    pub fn write(&self, contents: impl Serialize) -> std::io::Result<()> {
        fs::create_dir_all(self.0.parent().expect("it is in a folder"))?;
        fs::write(&self.0, serde_json::to_vec(&Stored { version: VERSION, contents })?)
    }

    /// `None` deletes the file. A failure is only a warning.
    pub fn remember(&self, contents: Option<impl Serialize>) {
        let delete = || if self.0.exists() { fs::remove_file(&self.0) } else { Ok(()) };
        if let Err(cause) = contents.map_or_else(delete, |contents| self.write(contents)) {
            tracing::warn!("{}: {cause}", self.0.display());
        }
    }
}
