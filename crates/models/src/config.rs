//! A text model's config (hyperparameters), under the names that Hugging Face's `config.json` gives them.

use dewar_formats::{Checkpoint, ModelMetadata, Result};
use serde_json::Value;

use crate::gguf;
use crate::names::Names;
use crate::purpose::Purpose;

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
    /// The user's `--context`.
    pub asked_context: Option<usize>,
    pub purpose: Purpose,
}

impl Config {
    pub fn new(settings: ModelMetadata, tied_head: bool) -> Self {
        let outer = settings.clone();
        Self {
            settings,
            outer,
            gguf: None,
            tied_head,
            full_rotary: false,
            interleaved_rope: false,
            asked_context: None,
            purpose: Purpose::default(),
        }
    }

    /// `defaults` are in JSON.
    pub fn from_folder(stored: &ModelMetadata, aliases: Names, defaults: &[(&str, &str)]) -> Result<Self> {
        let outer = stored.unread_copy();
        let mut settings = outer.section("text_config")?.unwrap_or_else(|| outer.clone());
        for (key, alias) in aliases {
            if let Some(value) = settings.get(alias).cloned() {
                settings.set(key, value);
            }
        }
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
        if self.gguf.is_some() && self.settings.get(key).is_some_and(Value::is_array) {
            let name = self.stored_name(key);
            return Err(self.settings.error(format!("`{name}` differs from layer to layer, which is not supported")));
        }
        self.settings.required(key, ModelMetadata::dimension)
    }

    /// A size that may be listed for each layer.
    pub fn size_at(&self, key: &str, layer: usize) -> Result<usize> {
        let Some(Value::Array(sizes)) = self.settings.get(key) else { return self.size(key) };
        let own = sizes.get(layer).map(|size| (format!("{}[{layer}]", self.stored_name(key)), size.clone()));
        let name = own.as_ref().map_or(key, |(name, _)| name).to_owned();
        ModelMetadata::new(self.settings.file(), own.into_iter().collect()).required(&name, ModelMetadata::dimension)
    }

    /// A positive constant.
    pub fn factor(&self, key: &str) -> Result<Option<f32>> {
        Ok(self.settings.positive(key)?.map(|factor| factor as f32))
    }

    /// For each layer, whether the list under `key` gives it one of the types `marked`, and not one of the `others`.
    pub fn layers_of(&self, key: &str, [marked, others]: [&[&str]; 2]) -> Result<Option<Vec<bool>>> {
        let Some(types) = self.settings.texts(key)? else { return Ok(None) };
        let is_marked = |index| match types.get(index) {
            Some(kind) if marked.contains(kind) || others.contains(kind) => Ok(marked.contains(kind)),
            _ => Err(self.settings.error(format!("`{key}` gives layer {index} no known type"))),
        };
        (0..self.size("num_hidden_layers")?).map(is_marked).collect::<Result<_>>().map(Some)
    }

    /// Each layer's sliding window. `slides` decides where the file has no `layer_types`.
    pub fn windows(&self, slides: impl Fn(usize) -> bool) -> Result<Vec<Option<usize>>> {
        let listed = self.layers_of("layer_types", [&["sliding_attention"], &["full_attention"]])?;
        let (layers, window) = (self.size("num_hidden_layers")?, self.settings.dimension("sliding_window")?);
        let listed = listed.unwrap_or_else(|| (0..layers).map(slides).collect());
        Ok(listed.into_iter().map(|slides| window.filter(|_| slides)).collect())
    }

    /// Which layers of a mixture of experts have a plain MLP.
    pub fn dense_layers(&self) -> Result<Vec<bool>> {
        let (settings, listed) = (&self.settings, self.layers_of("mlp_layer_types", [&["dense"], &["sparse"]])?);
        let (dense, leading) = (settings.numbers("mlp_only_layers")?, settings.integer("first_k_dense_replace")?);
        let step = settings.dimension("decoder_sparse_step")?.unwrap_or(1);
        let is_dense = |index: usize| match &dense {
            _ if !(index + 1).is_multiple_of(step) => true,
            Some(dense) => dense.contains(&(index as f64)),
            None => (index as i64) < leading.unwrap_or(0),
        };
        let layers = self.size("num_hidden_layers")?;
        Ok(listed.unwrap_or_else(|| (0..layers).map(is_dense).collect()))
    }

    /// Which layers of a hybrid attend. Those that do not have one of the types `others`.
    pub fn attending_layers(&self, others: &[&str]) -> Result<Vec<bool>> {
        let (layers, indexes) = (self.size("num_hidden_layers")?, self.settings.numbers("full_attn_idxs")?);
        let attends = |index: usize| indexes.as_ref().is_none_or(|indexes| indexes.contains(&(index as f64)));
        let listed = self.layers_of("layer_types", [&["full_attention", "attention"], others])?;
        Ok(listed.unwrap_or_else(|| (0..layers).map(attends).collect()))
    }

    /// The head count under `key`, and that of the heads they share, which must divide it.
    pub fn shared_heads(&self, key: &str, shared_key: &str) -> Result<(usize, usize)> {
        let heads = self.size(key)?;
        let shared = self.settings.get(shared_key).map_or(Ok(heads), |_| self.size(shared_key))?;
        self.check_sharing([key, shared_key], heads, shared)
    }

    pub fn check_sharing(&self, [key, shared_key]: [&str; 2], heads: usize, shared: usize) -> Result<(usize, usize)> {
        if !heads.is_multiple_of(shared) {
            return Err(self.settings.error(format!("`{key}` ({heads}) is no multiple of `{shared_key}` ({shared})")));
        }
        Ok((heads, shared))
    }
}
