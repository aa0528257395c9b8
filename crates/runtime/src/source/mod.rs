//! A model's files: on this machine, or still on the hub and known by their headers.

mod hub_settings;
mod other_stores;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use dewar_formats::{Checkpoint, HEAD_FILES, HeaderOnlyFile};
use dewar_hub::{Entry, FileHeader, Modelfile, OtherModel, PendingDownload, Repo, Source, Store};
use dewar_models::Sidecar;
use dewar_models::drafters::{self, Kind};

pub use other_stores::{other_models, other_stores};

use crate::config::NoDownloads;
use crate::error::PlanError;
use crate::home::Home;
use crate::observer::Observer;

#[derive(Clone)]
pub struct ModelSource {
    /// The name that replies carry.
    pub name: String,
    pub path: PathBuf,
    /// Whether it was found in another program's store.
    pub(crate) is_unverified: bool,
    /// For one of Ollama's.
    pub(crate) modelfile: Option<Modelfile>,
    remote: Option<Arc<Remote>>,
}

struct Remote {
    repo: Repo,
    download: PendingDownload,
    headers: Vec<HeaderOnlyFile>,
}

pub fn store(home: &Home) -> Result<Store> {
    Ok(Store::new(home.models()?, hub_settings::cache()))
}

fn header_only(FileHeader { path, size, bytes }: FileHeader) -> HeaderOnlyFile {
    HeaderOnlyFile { path, size, head: bytes }
}

/// Returns all, with those that were `known`.
fn fetch_headers(download: &PendingDownload, known: &mut Vec<FileHeader>) -> Result<Vec<HeaderOnlyFile>> {
    download.add_headers(known, |header| header_only(header.clone()).holds_header())?;
    Ok(known.iter().cloned().map(header_only).collect())
}

fn add_sidecars(download: &mut PendingDownload, is_wanted: impl Fn(&Sidecar) -> bool) {
    for sidecar in Sidecar::ALL.into_iter().filter(is_wanted) {
        download.add_sidecar(|model, files| Some(sidecar.choose(model, files)?.0));
    }
}

fn cannot_download<E: Into<anyhow::Error>>(repo: &Repo) -> impl Fn(E) -> PlanError {
    |cause| PlanError::Download { repo: repo.to_string(), cause: cause.into() }
}

/// A path's last part alone, since the rest is nobody else's business.
fn local_name(path: &Path) -> String {
    let named = if path.file_name().is_some() { path.to_owned() } else { path.canonicalize().unwrap_or_default() };
    let name = if named.is_dir() { named.file_name() } else { named.file_stem() };
    name.unwrap_or_default().to_string_lossy().into_owned()
}

impl ModelSource {
    /// The name that replies would carry. The hub is not asked.
    pub fn name_of(model: &Path, home: &Home) -> Result<String> {
        Ok(match Self::of_ollama(model, home) {
            Some(found) => found.name,
            None => match Source::parse(model)? {
                Source::Local(path) => local_name(&path),
                Source::Hub(repo) => repo.to_string(),
            },
        })
    }

    /// Ollama's model of this name, unless that is a path, an alias or a model in Dewar's store.
    pub(crate) fn of_ollama(model: &Path, home: &Home) -> Option<OtherModel> {
        let name = model.to_str().filter(|name| !model.exists() && Entry::aliased(name).is_none())?;
        let is_stored = |repo| store(home).is_ok_and(|store| matches!(store.find(&repo), Ok(Some(_))));
        other_stores()
            .find_ollamas(name)
            .filter(|_| !matches!(Source::parse(model), Ok(Source::Hub(repo)) if is_stored(repo.clone())))
    }

    pub(crate) fn from_other(OtherModel { name, path, modelfile, .. }: OtherModel) -> Result<Self, PlanError> {
        let path = path.map_err(|cause| PlanError::BadModel(format!("{name}: {cause}")))?;
        Ok(Self { name, modelfile, ..Self::local(&path) })
    }

    /// A copy that another program has, if it is whole and Dewar's store has none.
    pub(crate) fn in_place(repo: &Repo, home: &Home) -> Result<Option<Self>> {
        let is_whole = |path: &PathBuf| {
            let loads = || Checkpoint::open(path).and_then(|checkpoint| dewar_models::load(&checkpoint, None)).is_ok();
            (!path.is_dir() || ["tokenizer.json", "tokenizer_config.json"].iter().all(|name| path.join(name).exists()))
                && loads()
        };
        let copies = if store(home)?.find(repo)?.is_some() { Vec::new() } else { other_stores().find(repo) };
        Ok(copies.into_iter().find(is_whole).map(|path| Self { is_unverified: true, ..Self::stored(repo, path) }))
    }

    pub(crate) fn local(path: &Path) -> Self {
        Self { name: local_name(path), path: path.to_owned(), is_unverified: false, modelfile: None, remote: None }
    }

    fn stored(repo: &Repo, path: PathBuf) -> Self {
        Self { name: repo.to_string(), path, is_unverified: false, modelfile: None, remote: None }
    }

    /// Looks in the store, and then in Hugging Face's cache.
    pub(crate) fn cached(repo: &Repo, home: &Home) -> Result<Option<Self>> {
        let found = store(home)?.find_offline(repo)?;
        Ok(found.map(|path| Self { is_unverified: home.revision(&path).is_none(), ..Self::stored(repo, path) }))
    }

    /// Downloads at most the small files and the headers. If downloads are forbidden, the hub is not asked at all.
    pub(crate) fn resolve(
        repo: &Repo,
        no_downloads: Option<NoDownloads>,
        home: &Home,
        observer: &dyn Observer,
    ) -> Result<Self, PlanError> {
        if let Some(by) = no_downloads.or(hub_settings::is_offline().then_some(NoDownloads::HubVariable)) {
            return Self::cached(repo, home)?.ok_or(PlanError::DownloadForbidden { repo: repo.to_string(), by });
        }
        match store(home)?.find(repo)? {
            Some(path) => Ok(Self::stored(repo, path)),
            None => Self::on_hub(repo, home, observer),
        }
    }

    /// Whether the store has the model, and the hub a newer version that may be downloaded.
    pub fn is_outdated(repo: &Repo, home: &Home) -> Result<bool> {
        let store = store(home)?;
        Ok(!hub_settings::is_offline()
            && store.find(repo)?.is_some()
            && store.is_outdated(repo, &hub_settings::client()?)?)
    }

    /// As the hub has it now, whatever is stored.
    pub fn on_hub(repo: &Repo, home: &Home, observer: &dyn Observer) -> Result<Self, PlanError> {
        let store = store(home)?;
        let remote = || -> Result<_> {
            let (mut download, mut known) = (store.prepare_download(repo, &hub_settings::client()?)?, Vec::new());
            // What is wrong with the model is for its plan to say.
            if let Ok(model) = Checkpoint::from_headers(&download.path(), &fetch_headers(&download, &mut known)?) {
                add_sidecars(&mut download, |sidecar| sidecar.suits(&model));
            }
            let headers = fetch_headers(&download, &mut known)?;
            Ok(Remote { repo: repo.clone(), download, headers })
        };
        let _checking = observer.checking(repo);
        let remote = remote().map_err(cannot_download(repo))?;
        let source = Self::stored(repo, remote.download.path());
        Ok(Self { remote: Some(Arc::new(remote)), ..source })
    }

    /// Downloads a repository without reading its headers, or checking that the disk has room.
    pub fn download_unchecked(
        repo: &Repo,
        is_outdated: bool,
        home: &Home,
        observer: &dyn Observer,
    ) -> Result<Self, PlanError> {
        let store = store(home)?;
        let download = || -> Result<_> {
            let mut pending = store.prepare_download(repo, &hub_settings::client()?)?;
            add_sidecars(&mut pending, |_| true);
            Ok(pending.download(&mut *observer.download_progress(repo))?)
        };
        Ok(Self::stored(
            repo,
            store.find(repo)?.filter(|_| !is_outdated).map_or_else(download, Ok).map_err(cannot_download(repo))?,
        ))
    }

    /// The same model, with its weights on this machine.
    pub fn download(&self, observer: &dyn Observer) -> Result<Self, PlanError> {
        let Some(Remote { repo, download, .. }) = self.remote.as_deref() else { return Ok(self.clone()) };
        let path = download.check_space().and_then(|()| download.download(&mut *observer.download_progress(repo)));
        Ok(Self::stored(repo, path.map_err(cannot_download(repo))?))
    }

    pub(crate) fn mmproj(&self) -> Option<&Path> {
        self.modelfile.as_ref()?.projector.as_deref()
    }

    pub fn is_remote(&self) -> bool {
        self.remote.is_some()
    }

    /// Whether it only drafts for another model, and cannot run alone.
    pub fn is_drafter(&self) -> bool {
        self.open_drafter().is_ok_and(|found| drafters::kind(&found) != Kind::Model)
    }

    pub(crate) fn missing_bytes(&self) -> u64 {
        self.remote.as_ref().map_or(0, |remote| remote.download.missing_bytes())
    }

    /// Names the files in a loader's message by their repository, since their scratch folder is about to go.
    pub(crate) fn hide_scratch_folder(&self, message: String) -> String {
        let Some(Remote { repo, download, .. }) = self.remote.as_deref() else { return message };
        message.replace(&download.scratch().display().to_string(), &repo.id)
    }

    /// The model's MTP head, if that has a file of its own. `own` is the model's checkpoint.
    pub(crate) fn mtp_head(&self, own: &Checkpoint) -> Option<Self> {
        let beside = Sidecar::DraftHead.find(&self.path, self.headers()).filter(|_| Sidecar::DraftHead.suits(own));
        beside.map(|(path, _)| Self { path, ..self.clone() }).or_else(|| self.head_in_folder())
    }

    fn head_in_folder(&self) -> Option<Self> {
        let is_there = |path: &PathBuf| path.is_file() || self.headers().iter().any(|file| file.path == *path);
        let path = HEAD_FILES.iter().map(|file| self.path.join(file)).find(is_there)?;
        Some(Self { path, ..self.clone() })
    }

    pub(crate) fn headers(&self) -> &[HeaderOnlyFile] {
        self.remote.as_ref().map_or(&[], |remote| &remote.headers)
    }

    pub(crate) fn open(&self) -> dewar_formats::Result<Checkpoint> {
        Checkpoint::from_headers(&self.path, self.headers())
    }

    pub(crate) fn is_lone_tensors(&self) -> bool {
        !self.path.is_dir() && self.path.extension().is_some_and(|found| found.eq_ignore_ascii_case("safetensors"))
    }

    /// A drafter may also be an MTP head's file, or a folder with nothing else in it.
    pub(crate) fn open_drafter(&self) -> dewar_formats::Result<Checkpoint> {
        if let Some(head) = self.head_in_folder().filter(|_| !self.path.join("config.json").exists()) {
            return head.open_drafter();
        }
        if self.is_lone_tensors() { Checkpoint::tensors_from_headers(&self.path, self.headers()) } else { self.open() }
    }
}
