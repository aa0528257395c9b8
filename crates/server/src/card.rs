//! What is known of a model without loading it.

use std::collections::BTreeMap;
use std::time::SystemTime;

use dewar_chat::Chat;
use dewar_cluster::{ServedModel, plain_name};
use dewar_engine::Task;

/// What a request asks of a model.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Capability {
    Completion,
    Tools,
    Thinking,
    Vision,
    Insert,
    Embedding,
    Rerank,
}

impl Capability {
    /// Ollama's, but for the last.
    pub fn name(self) -> &'static str {
        ["completion", "tools", "thinking", "vision", "insert", "embedding", "rerank"][self as usize]
    }

    /// In words that follow "can".
    pub(crate) fn verb(self) -> &'static str {
        ["generate text", "call tools", "think", "see", "fill in the middle", "embed", "rerank"][self as usize]
    }
}

/// The facts of a model's files. An engine in another process leaves them empty.
#[derive(Clone, Default)]
pub struct Details {
    pub format: &'static str,
    pub family: String,
    pub parameters: usize,
    pub quantization: String,
    pub width: usize,
    pub bytes: usize,
    pub modified: Option<SystemTime>,
    /// Those that it is loaded with. A file is given as a hash of its path.
    pub options: BTreeMap<String, String>,
}

#[derive(Clone)]
pub struct ModelCard {
    pub name: String,
    /// Its short name in the catalog.
    pub alias: Option<String>,
    pub engine: &'static str,
    /// What this server gives it.
    pub context: usize,
    pub capabilities: Vec<Capability>,
    pub template: String,
    pub system: Option<String>,
    pub details: Details,
}

impl ModelCard {
    pub fn new(name: String, chat: &Chat, task: &Task, context: usize, sees: bool) -> Self {
        let generates = *task == Task::Generate;
        let capabilities = [
            (Capability::Completion, generates),
            (Capability::Tools, generates && chat.has_template()),
            (Capability::Thinking, generates && chat.reasoning_format().is_some()),
            (Capability::Vision, generates && sees),
            (Capability::Insert, generates && chat.infill.is_some()),
            (Capability::Embedding, matches!(task, Task::Embed { .. })),
            (Capability::Rerank, matches!(task, Task::Classify { .. } | Task::YesOrNo { .. })),
        ];
        let capabilities = capabilities.into_iter().filter_map(|(capability, has)| has.then_some(capability)).collect();
        let (template, details) = (chat.template_source().into(), Details::default());
        Self { name, alias: None, engine: "native", context, capabilities, template, system: None, details }
    }

    pub fn can(&self, capability: Capability) -> bool {
        self.capabilities.contains(&capability)
    }

    pub fn capability_names(&self) -> Vec<&'static str> {
        self.capabilities.iter().map(|capability| capability.name()).collect()
    }

    pub(crate) fn served(&self) -> ServedModel {
        let (name, alias, engine) = (self.name.clone(), self.alias.clone(), self.engine.into());
        let capabilities = self.capability_names().into_iter().map(Into::into).collect();
        ServedModel { name, alias, context: self.context, engine, vision: self.can(Capability::Vision), capabilities }
    }
}

/// How well `wanted` names a model, where lower is better. Ollama's clients add `:latest` and a host, and launchers use
/// a plain name.
pub fn closeness(wanted: &str, name: &str, alias: Option<&str>) -> Option<usize> {
    let bare = |name: &str| {
        let name = name.to_lowercase();
        name.trim_end_matches(":latest").trim_start_matches("hf.co/").trim_start_matches("huggingface.co/").to_owned()
    };
    let names = [name, alias.unwrap_or(name), &plain_name(name)];
    let exact = names[..2].iter().position(|name| *name == wanted);
    exact.or_else(|| Some(2 + names.iter().position(|name| bare(name) == bare(wanted))?))
}
