//! The models that Ollama, LM Studio and Hugging Face's libraries have downloaded. Dewar reads them in place.

mod ollama;

use std::path::PathBuf;

pub use ollama::Modelfile;

use crate::repo::is_plain_path;
use crate::repo_folder::{self, entries};
use crate::{Entry, Repo, shared_cache};

/// Before a name, it picks Ollama's model where an alias of the catalog would win.
const OLLAMA_PREFIX: &str = "ollama:";

#[derive(Clone, Default)]
pub struct OtherStores {
    pub ollama: Vec<PathBuf>,
    pub lm_studio: Option<PathBuf>,
    pub hugging_face: Option<PathBuf>,
}

pub struct OtherModel {
    pub name: String,
    /// The program whose store has it.
    pub owner: &'static str,
    pub bytes: u64,
    /// Where it is, or why it cannot be run.
    pub path: Result<PathBuf, String>,
    pub modelfile: Option<Modelfile>,
}

impl OtherStores {
    pub fn list(&self) -> Vec<OtherModel> {
        let mut folders = Vec::new();
        for (publisher, path) in self.lm_studio.iter().flat_map(|root| entries(root, true)) {
            folders.extend(
                entries(&path, true).into_iter().map(|(name, path)| ("LM Studio", format!("{publisher}/{name}"), path)),
            );
        }
        if let Some(cache) = &self.hugging_face {
            let current =
                |id: String| Some(("Hugging Face", id.clone(), shared_cache::current(cache, &Repo::unchecked(&id))?));
            folders.extend(shared_cache::ids(cache).into_iter().filter_map(current));
        }
        let mut all = self.of_ollama();
        for (owner, id, folder) in folders.into_iter().filter(|(_, id, _)| is_plain_path(id)) {
            for (repo, path, bytes) in repo_folder::list(&folder, &id) {
                all.push(OtherModel { name: repo.to_string(), owner, bytes, path: Ok(path), modelfile: None });
            }
        }
        all
    }

    fn of_ollama(&self) -> Vec<OtherModel> {
        let mut all: Vec<_> = self.ollama.iter().flat_map(|root| ollama::list(root)).collect();
        for model in all.iter_mut().filter(|model| Entry::aliased(&model.name).is_some()) {
            model.name.insert_str(0, OLLAMA_PREFIX);
        }
        all
    }

    /// As in Ollama, a name without a tag has `latest`.
    pub fn find_ollamas(&self, name: &str) -> Option<OtherModel> {
        let bare = |name: &str| name.trim_start_matches(OLLAMA_PREFIX).trim_end_matches(":latest").to_lowercase();
        self.of_ollama().into_iter().find(|model| bare(&model.name) == bare(name))
    }

    /// Each copy of a repository's model, whole or not.
    pub fn find(&self, repo: &Repo) -> Vec<PathBuf> {
        let of_lm_studio = self.lm_studio.as_ref().filter(|_| repo.revision.is_none());
        let of_lm_studio = of_lm_studio.and_then(|root| repo_folder::find(&root.join(&repo.id), repo));
        of_lm_studio
            .into_iter()
            .chain(self.hugging_face.as_ref().and_then(|cache| shared_cache::find(cache, repo)))
            .collect()
    }
}
