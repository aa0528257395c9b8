//! The store as the environment names it, and what a download shows.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use dewar_hub::{Progress, Repo, Store};
use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};

use crate::hub_settings;
use crate::terminal::say;

/// Everything that Dewar writes goes here.
pub fn home() -> Result<PathBuf> {
    let chosen = std::env::var_os("DEWAR_HOME").filter(|path| !path.is_empty()).map(PathBuf::from);
    chosen.or_else(|| Some(dirs::cache_dir()?.join("dewar"))).context("there is no cache folder; set DEWAR_HOME")
}

pub fn store() -> Result<Store> {
    Ok(Store::new(home()?.join("models"), hub_settings::cache()))
}

/// The hub's commit, if this is a model in the store.
pub fn revision(path: &Path) -> Option<String> {
    let commit = path.strip_prefix(home().ok()?.join("models")).ok()?.iter().nth(2)?;
    Some(commit.to_string_lossy().into())
}

pub struct Bars<'a> {
    repo: &'a Repo,
    bar: Option<ProgressBar>,
}

impl<'a> Bars<'a> {
    pub fn new(repo: &'a Repo) -> Self {
        Self { repo, bar: None }
    }
}

impl Progress for Bars<'_> {
    fn begin(&mut self, file: &str, size: u64) {
        const TEMPLATE: &str = "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}";
        if self.bar.take().is_none() {
            say!("Downloading {}", self.repo);
        }
        if !std::io::stderr().is_terminal() {
            say!("  {file} ({})", HumanBytes(size));
        }
        let bar = ProgressBar::new(size).with_style(ProgressStyle::with_template(TEMPLATE).expect("a valid template"));
        self.bar = Some(bar.with_message(file.to_owned()).with_finish(ProgressFinish::AndClear));
    }

    fn reach(&mut self, bytes: u64) {
        let Some(bar) = &self.bar else { return };
        let resumed = bar.position() == 0;
        bar.set_position(bytes);
        if resumed {
            bar.reset_eta();
        }
    }

    fn wait(&mut self) {
        say!("Waiting for another download of {}", self.repo);
    }
}
