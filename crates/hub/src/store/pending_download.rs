//! A pending download. Its config and tokenizer files come first, so that the model can be checked before its weights
//! are fetched.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tempfile::TempDir;

use super::inventory::delete_unless_needed;
use super::{Manifest, Store, lock};
use crate::client::RemoteFile;
use crate::download::{adopt, can_link, download, has_size};
use crate::selection::{INDEX, Selection, further_shards, select};
use crate::{Client, Error, FileHeader, Progress, Repo, Result, Silent, shared_cache};

/// For one companion file, and for all of a model's headers together. Both are read into memory.
const MOST_BYTES: u64 = 256 << 20;
const SCRATCH_PREFIX: &str = ".preview-";
const SCRATCH_LIFE: Duration = Duration::from_secs(24 * 60 * 60);

/// Dropping it leaves nothing behind.
pub struct PendingDownload {
    repo: Repo,
    client: Client,
    commit: String,
    companions: Vec<RemoteFile>,
    weights: Vec<RemoteFile>,
    /// The other files of a GGUF model's repository, such as vision towers.
    others: Vec<RemoteFile>,
    /// Holds the companions until the download starts.
    scratch: TempDir,
    folder: PathBuf,
    manifest_path: PathBuf,
    shared: Option<PathBuf>,
}

impl Store {
    /// Asks the hub for a model's list of files, and fetches all but the weights.
    pub fn prepare_download(&self, repo: &Repo, client: &Client) -> Result<PendingDownload> {
        let (commit, listed) = client.list(repo)?;
        let (companions, weights, others) = match select(repo, &listed)? {
            Selection::Folder { companions, weights } => (companions, weights, Vec::new()),
            Selection::Gguf(parts) => (Vec::new(), parts, listed.clone()),
        };
        let (folder, manifest_path) = self.places(repo);
        let mut pending = PendingDownload {
            scratch: self.scratch().map_err(|cause| Error::unwritable(&self.root, cause))?,
            shared: self.shared_cache.as_ref().map(|cache| shared_cache::snapshot(cache, repo, &commit)),
            repo: repo.clone(),
            client: client.clone(),
            commit,
            companions,
            weights,
            others,
            folder,
            manifest_path,
        };
        for file in &pending.companions {
            if file.size > MOST_BYTES {
                return Err(Error::Hub { url: pending.url(file), cause: "it is too large to be a model's".into() });
            }
            let target = pending.scratch().join(&file.path);
            fs::create_dir_all(target.parent().unwrap_or(&target)).map_err(|cause| Error::file(&target, cause))?;
            if !adopt(&pending.snapshot().join(&file.path), file, &target, &mut Silent) {
                pending.obtain(file, &target, &mut Silent)?;
            }
        }
        let index = fs::read(pending.scratch().join(INDEX)).unwrap_or_default();
        pending.weights.extend(further_shards(&index, &pending.weights, &listed));
        Ok(pending)
    }

    /// A new folder on the store's own disk. Those of processes that were killed go now.
    fn scratch(&self) -> std::io::Result<TempDir> {
        fs::create_dir_all(&self.root)?;
        for entry in self.root.read_dir()?.flatten() {
            let age = || entry.metadata().ok()?.modified().ok()?.elapsed().ok();
            if entry.file_name().to_string_lossy().starts_with(SCRATCH_PREFIX) && age() > Some(SCRATCH_LIFE) {
                let _ = fs::remove_dir_all(entry.path());
            }
        }
        tempfile::Builder::new().prefix(SCRATCH_PREFIX).tempdir_in(&self.root)
    }
}

impl PendingDownload {
    /// The folder that stands for the repository until the download starts.
    pub fn scratch(&self) -> &Path {
        self.scratch.path()
    }

    /// The model's folder or file, within the scratch folder.
    pub fn path(&self) -> PathBuf {
        self.manifest().model_in(self.scratch())
    }

    /// Puts after the weights the file that `choose` picks, given the model's path and those on offer.
    pub fn add_sidecar(&mut self, choose: impl Fn(&Path, &[PathBuf]) -> Option<PathBuf>) {
        let paths: Vec<_> = self.others.iter().map(|file| self.scratch().join(&file.path)).collect();
        let chosen = choose(&self.path(), &paths).and_then(|chosen| paths.iter().position(|path| *path == chosen));
        self.weights.extend(chosen.map(|index| self.others[index].clone()));
    }

    /// Adds the headers that are not yet `known`: as much of each weights file's start as `is_enough` wants.
    pub fn add_headers(&self, known: &mut Vec<FileHeader>, is_enough: fn(&FileHeader) -> bool) -> Result<()> {
        for file in self.weights.iter().skip(known.len()) {
            let left = MOST_BYTES - known.iter().map(|header| header.bytes.len() as u64).sum::<u64>();
            let mut header = FileHeader { path: self.scratch().join(&file.path), size: file.size, bytes: Vec::new() };
            header.fill(&self.client, &self.url(file), left, is_enough)?;
            known.push(header);
        }
        Ok(())
    }

    /// What the weights will add to the store.
    pub fn missing_bytes(&self) -> u64 {
        let missing = |file: &RemoteFile| {
            let target = self.snapshot().join(&file.path);
            let held = target.metadata().or_else(|_| target.with_added_extension("part").metadata());
            file.size.saturating_sub(held.map_or(0, |held| held.len()))
        };
        let is_cached = |file: &RemoteFile| {
            self.shared.as_ref().is_some_and(|shared| can_link(&shared.join(&file.path), file, self.scratch()))
        };
        self.weights.iter().filter(|file| !is_cached(file)).map(missing).fold(0, u64::saturating_add)
    }

    pub fn check_space(&self) -> Result<()> {
        // A disk that will not say is given the chance.
        let (needed, free) = (self.missing_bytes(), fs4::available_space(self.scratch()).unwrap_or(u64::MAX));
        if needed <= free {
            return Ok(());
        }
        let (needed, free) = (needed.div_ceil(1 << 20), free >> 20);
        let cause = format!(
            "the download needs {needed} MiB, and the disk has {free} MiB free; \
             make room, or set DEWAR_HOME to a folder on another disk"
        );
        Err(Error::file(&self.folder, cause))
    }

    /// Returns the model's folder or file in the store.
    pub fn download(&self, progress: &mut dyn Progress) -> Result<PathBuf> {
        let create = |folder: &Path| fs::create_dir_all(folder).map_err(|cause| Error::file(folder, cause));
        create(&self.folder)?;
        let (_lock, snapshot) = (lock(&self.folder.join("lock"), progress)?, self.snapshot());
        create(&snapshot)?;
        for file in self.companions.iter().filter(|file| !has_size(&snapshot.join(&file.path), file.size)) {
            // This fails if the repository's folder is a link to another disk. The file is then fetched again.
            let _ = fs::rename(self.scratch().join(&file.path), snapshot.join(&file.path));
        }
        // Now, since a long download often ends with Ctrl-C.
        let _ = fs::remove_dir_all(self.scratch());
        // The name's earlier version stays whole until the new one is.
        let earlier = Manifest::read(&self.manifest_path)?.filter(|earlier| earlier.commit != self.commit);
        for file in self.companions.iter().chain(&self.weights) {
            let target = snapshot.join(&file.path);
            create(target.parent().unwrap_or(&snapshot))?;
            // Only a hash tells that a file is unchanged.
            let old = earlier.as_ref().filter(|_| file.lfs.is_some() && !has_size(&target, file.size));
            if !old
                .is_some_and(|old| adopt(&self.folder.join(&old.commit).join(&file.path), file, &target, &mut Silent))
            {
                self.obtain(file, &target, progress)?;
            }
        }
        let manifest = self.manifest();
        manifest.write(&self.manifest_path).map_err(|cause| Error::file(&self.manifest_path, cause))?;
        // What cannot be deleted now is listed as unfinished.
        earlier.inspect(|earlier| _ = delete_unless_needed(&self.folder, &self.repo.id, earlier));
        manifest.model(&self.folder).ok_or_else(|| Error::file(&snapshot, "the files changed during the download"))
    }

    fn obtain(&self, file: &RemoteFile, target: &Path, progress: &mut dyn Progress) -> Result<()> {
        let known = self.shared.as_ref().map(|shared| shared.join(&file.path));
        if has_size(target, file.size) || known.is_some_and(|known| adopt(&known, file, target, progress)) {
            return Ok(());
        }
        download(&self.client, &self.url(file), file, target, progress)
    }

    fn manifest(&self) -> Manifest {
        let files = self.companions.iter().chain(&self.weights).map(|file| (file.path.clone(), file.size));
        Manifest::new(self.commit.clone(), files.collect())
    }

    fn snapshot(&self) -> PathBuf {
        self.folder.join(&self.commit)
    }

    fn url(&self, file: &RemoteFile) -> String {
        self.client.file_url(&self.repo, &self.commit, file)
    }
}
