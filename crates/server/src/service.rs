//! A loaded model, and how a conversation becomes a request to it.

use std::sync::Arc;

use dewar_chat::{Chat, Conversation, Prompt, ReplyStart, Role};
use dewar_engine::{Engine, Guidance, Guide, Request, Sampling, Task};
use dewar_media::Media;

use crate::cache_misses::CacheMisses;
use crate::card::ModelCard;
use crate::error::ApiError;
use crate::fields::Fields;
use crate::relaxed::Relaxed;
use crate::response_store::Store;
use crate::warn;
use crate::{Defaults, ModelInfo};

/// A model that is ready to answer.
pub struct Service {
    pub name: String,
    pub chat: Chat,
    pub engine: Box<dyn Engine>,
    pub task: Task,
    pub media: Media,
    /// The system text and the stop strings of a request that has none.
    pub system: Option<String>,
    pub stops: Vec<String>,
    /// Whether a conversation without a salt gets one of its own.
    pub salts_conversations: bool,
    /// The defaults for any request, and the fallbacks below them for a request with tools.
    pub defaults: Defaults,
    pub agent_defaults: Defaults,
    /// Whether tool calls use constrained decoding even without `strict`. That is too costly for an engine in another
    /// process.
    pub checks_arguments: bool,
    /// Whether a reply that only repeats itself is ended.
    pub stops_loops: bool,
    pub(crate) responses: Arc<Store>,
    pub(crate) cache_misses: CacheMisses,
}

/// A conversation as a request to the engine.
pub struct Prepared {
    pub request: Request,
    /// Where the reply begins.
    pub reply_start: ReplyStart,
    pub(crate) relaxed: Relaxed,
}

pub(crate) fn guidance(guide: Option<dewar_chat::Guide>) -> (Option<Guidance>, Relaxed) {
    let relaxed = Relaxed::report(guide.as_ref().map_or(&[], |guide| &guide.relaxed));
    (guide.map(|guide| Guidance(Arc::new(move || Box::new(ChatGuide(guide.clone()))))), relaxed)
}

struct ChatGuide(dewar_chat::Guide);

impl Guide for ChatGuide {
    fn permits(&mut self, token: u32) -> bool {
        self.0.permits(token)
    }

    fn permitted(&mut self) -> Vec<u32> {
        self.0.permitted()
    }

    fn advance(&mut self, token: u32) {
        self.0.advance(token);
        if std::mem::take(&mut self.0.has_given_up) {
            warn::warn("a reply's grammar became too costly to follow, so the rest of it is not held to that");
        }
    }

    fn forced_tokens(&mut self) -> Vec<u32> {
        self.0.forced_tokens()
    }

    fn fork(&self) -> Box<dyn Guide> {
        Box::new(Self(self.0.clone()))
    }
}

/// A cache salt for one conversation: the hash of its messages up to the first user message, which every later turn
/// repeats.
fn conversation_salt(Conversation { messages, .. }: &Conversation) -> String {
    let len = messages.iter().position(|message| message.role == Role::User).map_or(messages.len(), |first| first + 1);
    let mut hasher = blake3::Hasher::new();
    messages[..len].iter().for_each(|message| _ = hasher.update(blake3::hash(message.content.as_bytes()).as_bytes()));
    hasher.finalize().to_string()
}

impl Service {
    pub fn new(name: String, chat: Chat, engine: Box<dyn Engine>) -> Self {
        Self {
            name,
            chat,
            engine,
            task: Task::Generate,
            media: Media::default(),
            system: None,
            stops: Vec::new(),
            salts_conversations: false,
            defaults: Defaults::default(),
            agent_defaults: Defaults::default(),
            checks_arguments: false,
            stops_loops: false,
            responses: Arc::default(),
            cache_misses: CacheMisses::default(),
        }
    }

    pub fn with(self, media: Media) -> Self {
        Self { media, ..self }
    }

    pub fn context(&self) -> usize {
        self.engine.limits().context
    }

    pub(crate) fn card(&self, info: &ModelInfo) -> ModelCard {
        let sees = self.media.image_config.is_some();
        ModelCard {
            alias: info.alias.clone(),
            engine: (info.device)().engine,
            system: self.system.clone(),
            details: info.details.clone(),
            ..ModelCard::new(self.name.clone(), &self.chat, &self.task, self.context(), sees)
        }
    }

    /// A 503 if its engine takes no work.
    pub(crate) fn ready(&self) -> Result<(), ApiError> {
        match self.engine.stats() {
            stats if stats.has_stopped => Err(ApiError::busy("the engine has stopped")),
            stats if stats.is_restarting => Err(ApiError::busy("the engine is starting again")),
            _ => Ok(()),
        }
    }

    /// Builds a prompt to count or show, not to run. It may exceed the context, since clients count tokens to find that
    /// out.
    pub(crate) fn measure<'a>(
        &'a self,
        conversation: &Conversation,
        fields: &Fields<'a>,
        key: &str,
    ) -> Result<Prompt<'a>, ApiError> {
        const CONTEXTS: usize = 4;
        let prompt = self.chat.prompt(conversation, fields.text("cache_salt")?, CONTEXTS * self.context());
        prompt.map_err(|cause| ApiError::unreadable(key, cause, self.context()))
    }

    /// `request` with a conversation as its prompt.
    pub fn with_conversation(
        &self,
        mut request: Request,
        conversation: &Conversation,
    ) -> Result<Prepared, dewar_chat::Error> {
        if self.salts_conversations && request.cache_salt.is_none() {
            request.cache_salt = Some(conversation_salt(conversation));
        }
        let prompt = self.chat.prompt(conversation, request.cache_salt.as_deref(), self.context())?;
        if self.engine.limits().needs_checkpoints {
            let state_checkpoints = prompt.state_checkpoints();
            (request.state_checkpoints, request.last_message) =
                (state_checkpoints.lasting, state_checkpoints.last_message);
        }
        dewar_chat::check_waiter()?;
        let (reply_start, (guidance, relaxed)) =
            (prompt.reply_start, guidance(self.chat.guide(conversation, prompt.reply_start)?));
        let request = Request { prompt: prompt.tokens, images: prompt.images, guidance, ..request };
        Ok(Prepared { request, reply_start, relaxed })
    }

    pub(crate) fn defaults_for(&self, request: &Fields) -> Defaults {
        let has_tools = request.get("tools").and_then(|tools| tools.get(0)).is_some();
        if has_tools { self.defaults.or(self.agent_defaults) } else { self.defaults }
    }

    /// `chosen`, and then the model's recommended settings, with a fresh seed.
    pub fn sampling(&self, chosen: Defaults) -> Sampling {
        let (defaults, or) =
            (self.chat.defaults, |chosen: Option<f64>, own| chosen.map_or(own, |chosen| chosen as f32));
        Sampling {
            temperature: or(chosen.temperature, defaults.temperature),
            top_k: chosen.top_k.unwrap_or(defaults.top_k),
            top_p: or(chosen.top_p, defaults.top_p),
            min_p: or(chosen.min_p, defaults.min_p),
            repetition_penalty: defaults.repetition_penalty,
            presence_penalty: defaults.presence_penalty,
            frequency_penalty: defaults.frequency_penalty,
            seed: fastrand::u64(..),
        }
    }
}
