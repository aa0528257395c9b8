//! A text model's config (hyperparameters), under the names that Hugging Face's `config.json` gives them.

use dewar_formats::{Checkpoint, ModelMetadata, Result};
use serde_json::Value;

use crate::gguf;

pub struct Config {
    pub settings: ModelMetadata,
    /// The whole `config.json`, which may hold `settings` as its `text_config`.
    pub outer: ModelMetadata,
    pub gguf: Option<gguf::Origin>,
    pub tied_head: bool,
    /// RoPE rotates all of each head, whatever `partial_rotary_factor` says.
    pub full_rotary: bool,
    /// The rows of queries and keys are stored with each rotary pair side by side.
    pub interleaved_rope: bool,
}

impl Config {
    pub fn new(settings: ModelMetadata, tied_head: bool) -> Self {
        let outer = settings.clone();
        Self { settings, outer, gguf: None, tied_head, full_rotary: false, interleaved_rope: false }
    }

    /// `defaults` are in JSON.
    pub fn from_folder(stored: &ModelMetadata, defaults: &[(&str, &str)]) -> Result<Self> {
        let outer = stored.unread_copy();
        let mut settings = outer.section("text_config")?.unwrap_or_else(|| outer.clone());
        for (key, value) in defaults {
            settings.set_default(key, serde_json::from_str(value).expect("a family's default is JSON"));
        }
        let tied_head = outer.flag("tie_word_embeddings")?.or(settings.flag("tie_word_embeddings")?).unwrap_or(false);
        Ok(Self { outer, ..Self::new(settings, tied_head) })
    }

    pub fn from_gguf(checkpoint: &Checkpoint, architecture: &str) -> Result<Self> {
        let (settings, origin) = gguf::translate(checkpoint, architecture)?;
        let tied_head = checkpoint.shape("output.weight").is_none();
        Ok(Self { gguf: Some(origin), ..Self::new(settings, tied_head) })
    }

    /// What the file calls a setting.
    pub fn stored_name(&self, key: &str) -> String {
        self.gguf.as_ref().and_then(|gguf| gguf.stored_name(key)).unwrap_or(key).into()
    }

    /// The settings that nothing read, under the file's own names, less those whose published name `is_ignored`.
    pub fn unread(&self, is_ignored: impl Fn(&str) -> bool) -> Vec<(String, &Value)> {
        if let Some(gguf) = &self.gguf {
            return gguf.unread(|key| self.settings.was_read(key) || is_ignored(key));
        }
        let mut unread = self.outer.unread();
        // Some exports repeat the text model's settings beside its section.
        unread
            .retain(|(name, _)| !self.settings.was_read(name) && !is_ignored(name.trim_start_matches("text_config.")));
        unread
    }

    pub fn size(&self, key: &str) -> Result<usize> {
        self.settings.required(key, ModelMetadata::dimension)
    }

    /// The head count under `key`, and that of the heads they share, which must divide it.
    pub fn shared_heads(&self, key: &str, shared_key: &str) -> Result<(usize, usize)> {
        let heads = self.size(key)?;
        let shared = self.settings.dimension(shared_key)?.unwrap_or(heads);
        if !heads.is_multiple_of(shared) {
            return Err(self.settings.error(format!("`{key}` ({heads}) is no multiple of `{shared_key}` ({shared})")));
        }
        Ok((heads, shared))
    }
}
