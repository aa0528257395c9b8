//! From a conversation to tokens, and from tokens to text.
//!
//! Internal to Dewar: this API may change in any release.

mod abandon;
mod coaching;
mod conversation;
mod defaults;
mod grammar;
mod images;
mod infill;
mod markup;
mod option_labels;
mod output;
mod prompt;
#[cfg(test)]
mod published;
mod python;
mod schema;
mod stops;
mod surrogates;
mod template;
#[cfg(test)]
mod testing;
mod text_stream;
mod tokenizer;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use dewar_formats::{Checkpoint, Container, ModelMetadata};
use dewar_program::ImageMarkup;

pub use abandon::{Waiter, check_waiter};
pub use conversation::{Call, Conversation, Effort, Format, Message, Role, Tool, ToolChoice};
pub use defaults::SamplingDefaults;
pub use grammar::Guide;
pub use images::Images;
pub use infill::{Gap, Infill};
pub use markup::{ReplyStart, ToolFormat};
pub use option_labels::OptionLabel;
pub use output::{Part, Parts};
pub use prompt::{Prompt, StateCheckpoints};
pub use python::dumps;
pub use surrogates::replace_lone_surrogates;
pub use template::Date;
pub use text_stream::TextStream;
pub use tokenizer::{Framed, Tokenizer};

use output::Parser;
use prompt::{TemplateCapabilities, TokenCache};
use template::Template;
use tokenizer::gguf;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("this model has no chat template, so it can only continue text")]
    NoTemplate,
    #[error("the model's chat template refused the conversation: {0}")]
    Template(String),
    #[error("the text could not be tokenized: {0}")]
    Tokenizer(String),
    /// The count is an estimate.
    #[error("the prompt has about {tokens} tokens, which is far more than the context holds")]
    TooLong { tokens: usize },
    #[error("no grammar could be made; there may be too many tools")]
    Grammar,
    /// Of a regular expression or a grammar. Unlike a schema, it has no part that could be relaxed.
    #[error("it cannot be enforced: {0}")]
    Format(String),
    #[error("the client has left")]
    Abandoned,
}

/// A model's text side: its tokenizer, chat template, end tokens and sampling defaults.
pub struct Chat {
    pub tokenizer: Arc<Tokenizer>,
    pub end_tokens: Vec<u32>,
    pub defaults: SamplingDefaults,
    /// `None` for a model without the tokens to fill in the middle.
    pub infill: Option<Infill>,
    template: Option<Template>,
    caps: TemplateCapabilities,
    image_markup: &'static ImageMarkup,
    token_cache: TokenCache,
    compiler: grammar::Compiler,
}

/// What a user may decide in the model's place.
#[derive(Clone, Default)]
pub struct Overrides {
    /// A file with a chat template.
    pub template: Option<PathBuf>,
    pub tool_format: Option<&'static ToolFormat>,
    pub date: Date,
    /// Skips the model's template, for a caller that needs only the tokenizer.
    pub ignores_template: bool,
}

impl Overrides {
    /// The model's `own` is not even read if there is another, since it may be broken.
    fn template(
        &self,
        specials: [Option<&str>; 2],
        own: impl FnOnce() -> dewar_formats::Result<Option<Template>>,
    ) -> dewar_formats::Result<Option<Template>> {
        let own = || if self.ignores_template { Ok(None) } else { own() };
        let template = self.template.as_ref().map_or_else(own, |file| Template::from_file(file, specials).map(Some))?;
        Ok(template.map(|template| template.on(self.date)))
    }
}

impl Chat {
    fn new(
        tokenizer: Tokenizer,
        template: Option<Template>,
        tool_format: Option<&'static ToolFormat>,
        mut end_tokens: Vec<u32>,
        defaults: SamplingDefaults,
    ) -> Self {
        let caps = TemplateCapabilities::of(template.as_ref(), tool_format);
        let tokenizer = Arc::new(tokenizer.with_markup(caps.markup.tags()));
        // Files often name only the token that ends a document.
        let after_reply = tokenizer.encode(caps.after_reply.trim_start(), false).unwrap_or_default();
        let end_of_turn =
            after_reply.first().filter(|&&token| tokenizer.is_hidden(token) && !end_tokens.contains(&token));
        end_tokens.extend(end_of_turn);
        let of_calls = caps.markup.tools.end_tokens.iter().filter_map(|text| tokenizer.id(text));
        end_tokens.extend(Vec::from_iter(of_calls.filter(|token| !end_tokens.contains(token))));
        // The end of one message is not that of the reply.
        let of_message = caps.markup.reasoning.envelope.and_then(|_| tokenizer.id(caps.markup.reasoning.end));
        end_tokens.retain(|&token| Some(token) != of_message);
        Self {
            infill: Infill::find(&tokenizer, None),
            tokenizer,
            end_tokens,
            defaults,
            template,
            caps,
            image_markup: &ImageMarkup::QWEN,
            token_cache: TokenCache::default(),
            compiler: Default::default(),
        }
    }

    pub fn load(checkpoint: &Checkpoint) -> dewar_formats::Result<Self> {
        Self::load_with(checkpoint, &Overrides::default())
    }

    pub fn load_with(checkpoint: &Checkpoint, overrides: &Overrides) -> dewar_formats::Result<Self> {
        match checkpoint.container() {
            Container::Folder => Self::from_folder(checkpoint.path(), checkpoint.settings(), overrides),
            Container::Gguf => Self::from_gguf(checkpoint.settings(), overrides),
        }
    }

    /// The folder need hold no weights.
    pub fn from_folder(folder: &Path, config: &ModelMetadata, overrides: &Overrides) -> dewar_formats::Result<Self> {
        let tokenizer = Tokenizer::from_file(&folder.join("tokenizer.json"))?;
        let tokenizer_config = ModelMetadata::read_optional(&folder.join("tokenizer_config.json"))?;
        let generation = ModelMetadata::read_optional(&folder.join("generation_config.json"))?;
        // A special token is given as its text, or as an object that holds it.
        let special = |key| tokenizer_config.get(key).and_then(|token| token.get("content").unwrap_or(token).as_str());

        let mut end_tokens: Vec<u32> = special("eos_token").and_then(|text| tokenizer.id(text)).into_iter().collect();
        for settings in [&generation, config].into_iter().chain(&config.section("text_config")?) {
            let listed = settings.optional("eos_token_id", "a token id or a list of them", |value| {
                let ids = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
                ids.iter().map(|id| id.as_u64()?.try_into().ok()).collect::<Option<Vec<u32>>>()
            })?;
            end_tokens.extend(listed.unwrap_or_default());
        }
        let specials = [special("bos_token"), special("eos_token")];
        let template = overrides.template(specials, || Template::from_folder(folder, &tokenizer_config, specials))?;
        let defaults = SamplingDefaults::from_generation_config(&generation)?;
        Ok(Self::new(tokenizer, template, overrides.tool_format, end_tokens, defaults))
    }

    fn from_gguf(metadata: &ModelMetadata, overrides: &Overrides) -> dewar_formats::Result<Self> {
        // GGUF has no room for a list of end tokens, so the usual ones are recognised by name.
        const END_MARKERS: [&str; 5] = ["<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"];
        let tokenizer = gguf::build(metadata)?;
        let id = |name| gguf::special_id(metadata, name);
        let (bos, eos) = (id("bos")?, id("eos")?);
        let named = END_MARKERS.iter().filter_map(|text| tokenizer.id(text));
        // In GLM's and Flint's vocabularies, a turn ends where the next one starts.
        let next_turns =
            tokenizer.id("<|observation|>").into_iter().flat_map(|id| [tokenizer.id("<|user|>"), Some(id)]);
        let named = named.chain(next_turns.flatten());
        let end_tokens = [eos, id("eot")?, id("eom")?].into_iter().flatten().chain(named).collect();
        let specials = [bos, eos].map(|id| id.map(|id| String::from_utf8_lossy(&tokenizer.bytes(id)).into_owned()));
        let specials = specials.each_ref().map(Option::as_deref);
        let compile = |source| Template::new(metadata.file(), source, specials);
        let template =
            overrides.template(specials, || metadata.text("tokenizer.chat_template")?.map(compile).transpose())?;
        let chat =
            Self::new(tokenizer, template, overrides.tool_format, end_tokens, SamplingDefaults::from_gguf(metadata)?);
        Ok(Self { infill: Infill::find(&chat.tokenizer, Some(metadata)), ..chat })
    }

    /// The prompt for the assistant's next turn. Conversations with different salts share no work. One that has far
    /// more than `most` tokens is refused.
    pub fn prompt<'a>(
        &'a self,
        conversation: &Conversation,
        salt: Option<&'a str>,
        most: usize,
    ) -> Result<Prompt<'a>, Error> {
        Prompt::new(self, conversation, salt, most)
    }

    /// The guide for constrained decoding, if the conversation constrains its reply.
    pub fn guide(&self, conversation: &Conversation, reply_start: ReplyStart) -> Result<Option<Guide>, Error> {
        Guide::new(self, &conversation.coached(), reply_start)
    }

    /// The same for a text that continues a prompt, and so has no reasoning to come before its format.
    pub fn guide_to(&self, format: Format) -> Result<Option<Guide>, Error> {
        Guide::new(self, &Conversation { format, ..Conversation::default() }, ReplyStart::Answer)
    }

    /// The detokenizer and output parser for the reply.
    pub fn reader(&self, conversation: &Conversation, reply_start: ReplyStart, stops: Vec<String>) -> TextStream {
        let (is_coached, conversation) = (conversation.is_coached(), conversation.coached());
        let most_calls = if conversation.one_call_at_most { 1 } else { usize::MAX };
        let parser = Parser::new(reply_start, self.caps.markup, conversation.callable().cloned().collect(), most_calls)
            .for_document(conversation.format != Format::Text)
            .ending_with_calls(true);
        let stream = if conversation.continues { TextStream::continuation(stops) } else { TextStream::reply(stops) };
        stream.parsed(parser, is_coached.then(Default::default))
    }

    pub fn has_template(&self) -> bool {
        self.template.is_some()
    }

    pub fn template_source(&self) -> &str {
        self.template.as_ref().map_or("", Template::source)
    }

    /// A hash of the vocabulary, the end tokens and the template. Bundles keep it, so its recipe must stay as it is.
    pub fn digest(&self) -> blake3::Hash {
        let mut hasher = blake3::Hasher::new();
        for id in 0..self.tokenizer.id_limit() {
            hasher.update(&self.tokenizer.bytes(id)).update(&[0xFF, self.end_tokens.contains(&id).into()]);
        }
        hasher.update(self.template_source().as_bytes()).finalize()
    }

    pub fn tool_format(&self) -> &'static ToolFormat {
        self.caps.markup.tools
    }

    /// `None` for a model that does not reason.
    pub fn reasoning_format(&self) -> Option<&'static str> {
        self.caps.reasons.then_some(self.caps.markup.reasoning.name)
    }
}
