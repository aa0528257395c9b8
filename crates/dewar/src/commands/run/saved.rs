//! The last chat, for `--continue`, and the lines that were typed.

use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use dewar_engine::disk::MAX_AGE;
use dewar_runtime::Home;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

const VERSION: u32 = 1;
const MOST_LINES: usize = 500;

#[derive(Default, Deserialize, Serialize)]
pub struct Transcript {
    /// As it was named, or `None` for the default.
    pub model: Option<String>,
    pub system: Option<String>,
    pub messages: Vec<Value>,
}

#[derive(Deserialize, Serialize)]
struct Stored<T> {
    version: u32,
    contents: T,
}

pub struct Saved {
    pub folder: PathBuf,
}

impl Saved {
    /// It removes what has expired.
    pub fn open(home: &Home) -> Result<Self> {
        let saved = Self { folder: home.folder()?.join("chat") };
        let is_expired = |file: &fs::DirEntry| {
            file.metadata().and_then(|it| it.modified()).is_ok_and(|time| time.elapsed().is_ok_and(|age| age > MAX_AGE))
        };
        saved.files().filter(is_expired).for_each(|file| _ = fs::remove_file(file.path()));
        Ok(saved)
    }

    fn files(&self) -> impl Iterator<Item = fs::DirEntry> {
        self.folder.read_dir().into_iter().flatten().flatten()
    }

    pub fn bytes(&self) -> u64 {
        self.files().filter_map(|file| file.metadata().ok()).map(|found| found.len()).sum()
    }

    pub fn clear(&self) -> io::Result<()> {
        self.files().try_for_each(|file| fs::remove_file(file.path()))
    }

    fn read<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let path = self.folder.join(name);
        let read = || match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            bytes => {
                let Stored { version, contents } = serde_json::from_slice(&bytes?)?;
                anyhow::ensure!(version == VERSION, "a later Dewar has written it");
                Ok(Some(contents))
            }
        };
        read().with_context(|| format!("{} cannot be read", path.display()))
    }

    /// A failure is only a warning.
    fn write(&self, name: &str, contents: impl Serialize) {
        let write = || -> Result<()> {
            // Only its owner can read a temporary file.
            let mut file =
                fs::create_dir_all(&self.folder).and_then(|()| tempfile::NamedTempFile::new_in(&self.folder))?;
            file.write_all(&serde_json::to_vec(&Stored { version: VERSION, contents })?)?;
            Ok(file.persist(self.folder.join(name)).map(drop)?)
        };
        write().unwrap_or_else(|cause| tracing::warn!("the chat is not kept in {}: {cause}", self.folder.display()));
    }

    pub fn transcript(&self) -> Result<Option<Transcript>> {
        self.read("last.json")
    }

    pub fn keep_transcript(&self, transcript: &Transcript) {
        self.write("last.json", transcript);
    }

    pub fn lines(&self) -> Vec<String> {
        self.read("lines.json").unwrap_or_default().unwrap_or_default()
    }

    pub fn keep_lines(&self, lines: &[String]) {
        self.write("lines.json", &lines[lines.len().saturating_sub(MOST_LINES)..]);
    }
}
