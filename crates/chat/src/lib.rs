//! From a conversation to tokens, and from tokens to text.
//!
//! Internal to Dewar: this API may change in any release.

mod conversation;
mod defaults;
mod gguf_tokenizer;
mod template;
mod text_stream;
mod tojson;
mod tokenizer;

use dewar_formats::{Checkpoint, Container, Settings};
use serde_json::{Value, json};

pub use conversation::{Conversation, Message, Role};
pub use defaults::SamplingDefaults;
pub use text_stream::TextStream;
pub use tokenizer::Tokenizer;

use template::Template;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("this model has no chat template, so it can only continue text")]
    NoTemplate,
    #[error("the model's chat template refused the conversation: {0}")]
    Template(String),
    #[error("the text could not be tokenized: {0}")]
    Tokenizer(String),
}

/// Counts of a prompt's tokens.
pub struct Landmarks {
    /// Those that any conversation with the same system text starts with.
    pub preamble: Option<usize>,
    /// Those up to the end of the last message.
    pub last_message: Option<usize>,
}

/// All that a model says about text.
pub struct Chat {
    pub tokenizer: Tokenizer,
    template: Option<Template>,
    pub end_tokens: Vec<u32>,
    pub defaults: SamplingDefaults,
}

impl Chat {
    pub fn load(checkpoint: &Checkpoint) -> dewar_formats::Result<Self> {
        match checkpoint.container() {
            Container::Folder => Self::from_folder(checkpoint),
            Container::Gguf => Self::from_gguf(checkpoint.settings()),
        }
    }

    fn from_folder(checkpoint: &Checkpoint) -> dewar_formats::Result<Self> {
        let (folder, config) = (checkpoint.path(), checkpoint.settings());
        let tokenizer = Tokenizer::from_file(&folder.join("tokenizer.json"))?;
        let tokenizer_config = Settings::read_optional(&folder.join("tokenizer_config.json"))?;
        let generation = Settings::read_optional(&folder.join("generation_config.json"))?;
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
        let template = Template::from_folder(folder, &tokenizer_config, [special("bos_token"), special("eos_token")])?;
        Ok(Self { tokenizer, template, end_tokens, defaults: SamplingDefaults::from_generation_config(&generation)? })
    }

    fn from_gguf(metadata: &Settings) -> dewar_formats::Result<Self> {
        // GGUF has no room for a list of end tokens, so the usual ones are recognised by name.
        const END_MARKERS: [&str; 5] = ["<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"];
        let tokenizer = gguf_tokenizer::build(metadata)?;
        let id = |name| gguf_tokenizer::special_id(metadata, name);
        let (bos, eos) = (id("bos")?, id("eos")?);
        let named = END_MARKERS.iter().filter_map(|text| tokenizer.id(text));
        let end_tokens = [eos, id("eot")?, id("eom")?].into_iter().flatten().chain(named).collect();
        let specials = [bos, eos].map(|id| id.map(|id| String::from_utf8_lossy(&tokenizer.bytes(id)).into_owned()));
        let compile = |source| Template::new(metadata.file(), source, specials.each_ref().map(Option::as_deref));
        let template = metadata.text("tokenizer.chat_template")?.map(compile).transpose()?;
        Ok(Self { tokenizer, template, end_tokens, defaults: SamplingDefaults::from_gguf(metadata)? })
    }

    /// The prompt for the assistant's next turn. Only the template can write control tokens: in a message, the text
    /// of one stays text.
    pub fn prompt(&self, conversation: &Conversation) -> Result<Vec<u32>, Error> {
        self.tokenizer.encode(&self.render(conversation, &conversation.messages, true)?, false)
    }

    /// Where later prompts are likely to part from this conversation's. A template that refuses a part of the
    /// conversation only costs a landmark.
    pub fn landmarks(&self, conversation: &Conversation, prompt: &[u32]) -> Landmarks {
        let messages = &conversation.messages;
        let preamble = || {
            let mut other: Vec<_> =
                messages.iter().take_while(|message| message.role == Role::System).cloned().collect();
            other.first()?;
            other.push(Message { role: Role::User, content: "\u{1}".into() });
            let other = self.tokenizer.encode(&self.render(conversation, &other, false).ok()?, false).ok()?;
            Some(prompt.iter().zip(other).take_while(|(ours, theirs)| *ours == theirs).count())
        };
        let last_message = || {
            let (open, closed) =
                (self.render(conversation, messages, true).ok()?, self.render(conversation, messages, false).ok()?);
            let shared = open.bytes().zip(closed.bytes()).take_while(|(a, b)| a == b).count();
            let opening = self.tokenizer.encode(&open[open.floor_char_boundary(shared)..], false).ok()?;
            prompt.len().checked_sub(opening.len())
        };
        Landmarks { preamble: preamble(), last_message: last_message() }
    }

    /// The conversation, with these messages.
    fn render(
        &self,
        conversation: &Conversation,
        messages: &[Message],
        add_generation_prompt: bool,
    ) -> Result<String, Error> {
        let template = self.template.as_ref().ok_or(Error::NoTemplate)?;
        let mut variables = conversation.variables.clone();
        variables.insert("messages".into(), json!(messages));
        variables.insert("add_generation_prompt".into(), json!(add_generation_prompt));
        template.render(&self.shield(variables.into()))
    }

    fn shield(&self, value: Value) -> Value {
        match value {
            Value::String(text) => self.tokenizer.shield(&text).into(),
            Value::Array(items) => items.into_iter().map(|item| self.shield(item)).collect(),
            Value::Object(fields) => {
                fields.into_iter().map(|(key, item)| (self.tokenizer.shield(&key), self.shield(item))).collect()
            }
            other => other,
        }
    }
}
