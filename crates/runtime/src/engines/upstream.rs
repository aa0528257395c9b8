//! Other servers as the engine. Dewar keeps the tokenizer and the template, and sends them tokens.

use anyhow::Result;
use dewar_chat::Chat;
use dewar_formats::ModelMetadata;
use dewar_server::{DeviceInfo, ModelInfo, Service};
use dewar_upstream::{Options, Upstream};

use super::{LoadedModel, media};
use crate::config::{ModelConfig, UpstreamConfig};
use crate::error::PlanError;
use crate::planner::Planner;

pub struct UpstreamPlan {
    upstream: UpstreamConfig,
    config: ModelConfig,
    name: String,
    chat: Chat,
}

/// Words from all over the vocabulary, and the tokens that end a turn. Only the ids matter, since no text is sent, so
/// nothing here is what two builds of one tokenizer might split differently.
fn sample(chat: &Chat, vocabulary: &[Vec<u8>]) -> String {
    let is_word =
        |bytes: &&Vec<u8>| bytes.len() > 2 && bytes[0] == b' ' && bytes[1..].iter().all(u8::is_ascii_lowercase);
    let words: Vec<_> = vocabulary.iter().filter(is_word).collect();
    let ends = chat.end_tokens.iter().filter_map(|&id| vocabulary.get(id as usize));
    let pieces = words.iter().copied().step_by(words.len() / 100 + 1).chain(ends);
    pieces.fold("Hello".into(), |text, bytes| text + &*String::from_utf8_lossy(bytes))
}

impl UpstreamPlan {
    pub(super) fn new(planner: Planner, upstream: &UpstreamConfig, config: &ModelConfig) -> Result<Self, PlanError> {
        let source = planner.resolve(&upstream.model, config.no_downloads)?;
        let chat = if source.path.is_dir() {
            let metadata = ModelMetadata::read_optional(&source.path.join("config.json"))?;
            Chat::from_folder(&source.path, &metadata, &config.template)?
        } else {
            Chat::load_with(&source.open()?, &config.template)?
        };
        Ok(Self { upstream: upstream.clone(), config: config.clone(), name: source.name, chat })
    }

    pub(super) fn load(self) -> Result<LoadedModel> {
        let Self { upstream: UpstreamConfig { urls, key, .. }, config, name, chat } = self;
        let vocabulary: Vec<_> = (0..chat.tokenizer.id_limit()).map(|id| chat.tokenizer.bytes(id)).collect();
        let text = sample(&chat, &vocabulary);
        let sample = (text.clone(), chat.tokenizer.encode(&text, false)?);
        let upstream = Upstream::connect(Options { urls, key, context: config.context, sample, vocabulary });
        let service = Service::new(name, chat, Box::new(upstream.map_err(anyhow::Error::msg)?)).with(media(None));
        let device = || DeviceInfo { engine: "upstream", device: "upstream", ..DeviceInfo::default() };
        let info = ModelInfo { device: Box::new(device), ..ModelInfo::default() };
        Ok(LoadedModel::new(service, info, "its upstream".into(), &config))
    }
}
