//! A model's files: on this machine, or still on the hub and known by their headers.

use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result};
use dewar_formats::{Checkpoint, HEAD_FILES, HeaderOnlyFile};
use dewar_hub::{FileHeader, PendingDownload, Repo, Source};

use crate::download::{self, Bars};
use crate::{hub_settings, terminal};

#[derive(Clone)]
pub struct Files {
    /// The name that replies carry.
    pub name: String,
    pub path: PathBuf,
    /// `None` for a path that the user gave.
    repo: Option<Repo>,
    remote: Option<Rc<Remote>>,
}

struct Remote {
    repo: Repo,
    offer: PendingDownload,
    previews: Vec<HeaderOnlyFile>,
}

fn preview(FileHeader { path, size, bytes }: FileHeader) -> HeaderOnlyFile {
    HeaderOnlyFile { path, size, head: bytes }
}

fn holds_header(head: &FileHeader) -> bool {
    preview(head.clone()).holds_header()
}

/// The name that replies would carry. The hub is not asked.
pub fn name(model: &Path) -> Result<String> {
    Ok(match Source::parse(model)? {
        Source::Local(path) => local_name(&path),
        Source::Hub(repo) => repo.to_string(),
    })
}

/// The last part alone, since the rest of a path is nobody else's business.
fn local_name(path: &Path) -> String {
    let named = if path.file_name().is_some() { path.to_owned() } else { path.canonicalize().unwrap_or_default() };
    let name = if named.is_dir() { named.file_name() } else { named.file_stem() };
    name.unwrap_or_default().to_string_lossy().into_owned()
}

impl Files {
    pub fn local(path: &Path) -> Self {
        Self { name: local_name(path), path: path.to_owned(), repo: None, remote: None }
    }

    /// No weights are downloaded, and the hub is not asked at all if there is a flag that forbids it.
    pub fn locate(model: &Path, forbidding_flag: Option<&str>) -> Result<Self> {
        match Source::parse(model)? {
            Source::Local(path) => Ok(Self::local(&path)),
            Source::Hub(repo) => Self::of(&repo, forbidding_flag),
        }
    }

    pub fn of(repo: &Repo, forbidding_flag: Option<&str>) -> Result<Self> {
        if let Some(variable) = hub_settings::offline().filter(|_| forbidding_flag.is_none()) {
            return Self::at_hand(repo)?.with_context(|| format!("{variable} forbids downloading {repo}"));
        }
        if let Some(flag) = forbidding_flag {
            let short = dewar_hub::Entry::named(&repo.to_string()).map_or(repo.to_string(), |entry| entry.alias.into());
            let missing = || format!("{flag} forbids downloading {repo}; first run `dewar pull {short}`");
            return Self::at_hand(repo)?.with_context(missing);
        }
        let store = download::store()?;
        if let Some(path) = store.find(repo)? {
            return Ok(Self::whole(repo, path));
        }
        let remote = || -> Result<_> {
            let offer = store.prepare_download(repo, &hub_settings::client()?)?;
            let previews = offer.headers(holds_header)?.into_iter().map(preview).collect();
            Ok(Remote { repo: repo.clone(), offer, previews })
        };
        let _spinner = terminal::spinner(format!("Checking {repo}"));
        let remote = remote().with_context(|| format!("cannot download {repo}"))?;
        let files = Self::whole(repo, remote.offer.path());
        Ok(Self { remote: Some(Rc::new(remote)), ..files })
    }

    /// In the store, or in Hugging Face's cache.
    pub fn at_hand(repo: &Repo) -> Result<Option<Self>> {
        Ok(download::store()?.find_offline(repo)?.map(|path| Self::whole(repo, path)))
    }

    fn whole(repo: &Repo, path: PathBuf) -> Self {
        Self { name: repo.to_string(), path, repo: Some(repo.clone()), remote: None }
    }

    pub fn is_remote(&self) -> bool {
        self.remote.is_some()
    }

    pub fn missing_bytes(&self) -> u64 {
        self.remote.as_ref().map_or(0, |remote| remote.offer.missing_bytes())
    }

    /// What to say about files that Hugging Face's cache has, and the store has not.
    pub fn caveat(&self) -> Option<String> {
        let is_unchecked = self.repo.is_some() && !self.is_remote() && download::revision(&self.path).is_none();
        is_unchecked.then(|| format!("Using {}, which cannot be checked against the hub.", self.path.display()))
    }

    /// The same model, with its weights on this machine.
    pub fn download(&self) -> Result<Self> {
        let Some(Remote { repo, offer, .. }) = self.remote.as_deref() else { return Ok(self.clone()) };
        let path = offer.check_space().and_then(|()| offer.download(&mut Bars::new(repo)));
        Ok(Self::whole(repo, path.with_context(|| format!("cannot download {repo}"))?))
    }

    /// Names a file by its repository, since the folder that stands for that is about to go.
    pub fn reword(&self, message: String) -> String {
        let Some(Remote { repo, offer, .. }) = self.remote.as_deref() else { return message };
        message.replace(&offer.scratch().display().to_string(), &repo.id)
    }

    /// The MTP head that has a file of its own in this folder.
    pub fn head(&self) -> Option<Self> {
        let is_there = |path: &PathBuf| path.is_file() || self.previews().iter().any(|file| file.path == *path);
        let path = HEAD_FILES.iter().map(|file| self.path.join(file)).find(is_there)?;
        Some(Self { path, ..self.clone() })
    }

    fn previews(&self) -> &[HeaderOnlyFile] {
        self.remote.as_ref().map_or(&[], |remote| &remote.previews)
    }

    pub fn open(&self) -> dewar_formats::Result<Checkpoint> {
        if self.is_remote() {
            Checkpoint::from_headers(&self.path, self.previews())
        } else {
            Checkpoint::open(&self.path)
        }
    }

    pub fn is_lone_tensors(&self) -> bool {
        !self.path.is_dir() && self.path.extension().is_some_and(|found| found.eq_ignore_ascii_case("safetensors"))
    }

    /// A drafter may also be a head's file, or a folder with nothing else.
    pub fn open_drafter(&self) -> Result<Checkpoint> {
        if let Some(head) = self.head().filter(|_| !self.path.join("config.json").exists()) {
            return head.open_drafter();
        }
        Ok(if self.is_lone_tensors() {
            Checkpoint::tensors_from_headers(&self.path, self.previews())
        } else {
            self.open()
        }?)
    }
}
