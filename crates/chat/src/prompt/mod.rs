//! From a conversation to the tokens of its prompt.

mod history;
mod memo;
mod plain_tools;
mod style;
#[cfg(test)]
mod tests;

use serde_json::{Map, Value, json};

pub(crate) use memo::Memo;
pub(crate) use style::Style;

use crate::markup::{Opening, THINK, THINK_END};
use crate::pictures::Placed;
use crate::{Chat, Conversation, Error, Message, Pictures, Role, Tokenizer, pieces};

/// Stands for text in a trial rendering. Unicode keeps these code points for such uses.
const PLACEHOLDER: &str = "\u{FDD2}\u{FDD3}";

pub struct Prompt<'a> {
    pub tokens: Vec<u32>,
    pub pictures: Placed,
    pub opening: Opening,
    shielded: String,
    messages: Vec<Message>,
    renderer: Renderer<'a>,
}

/// Where later prompts are likely to part from this one, as counts of its tokens.
pub struct Landmarks {
    /// After the tools, after the system text, and before reasoning that the next user message will strip.
    pub lasting: Vec<usize>,
    pub last_message: Option<usize>,
}

struct Renderer<'a> {
    chat: &'a Chat,
    salt: Option<&'a str>,
    most_tokens: usize,
    pictures: Pictures,
    /// All but the messages.
    variables: Map<String, Value>,
}

impl<'a> Prompt<'a> {
    pub(crate) fn new(
        chat: &'a Chat,
        conversation: &Conversation,
        salt: Option<&'a str>,
        most_tokens: usize,
    ) -> Result<Self, Error> {
        pieces::check_size(conversation.size(), most_tokens)?;
        let style = &chat.style;
        let mut messages = history::arrange(&conversation.messages, style);
        let mut variables = Map::from_iter([("preserve_thinking".to_owned(), json!(true))]);
        variables.extend(conversation.thinking.map(|thinking| ("enable_thinking".into(), json!(thinking))));
        let effort = conversation.effort.and_then(|effort| style.effort(effort));
        variables.extend(effort.map(|effort| ("reasoning_effort".into(), json!(effort))));
        variables.extend(conversation.variables.clone());
        let tools: Vec<_> =
            conversation.tools.iter().filter(|tool| !tool.deferred).map(|tool| tool.definition()).collect();
        match style.syntax {
            None => messages = plain_tools::spell_out(messages, &tools),
            Some(_) if tools.is_empty() => {}
            Some(_) => _ = variables.insert("tools".into(), tools.into()),
        }
        if style.alternates {
            history::join_neighbours(&mut messages);
        }

        let renderer = Renderer { chat, salt, most_tokens, pictures: conversation.pictures.clone(), variables };
        let text = match conversation.continues {
            true => renderer.render_unfinished(&messages)?,
            false => renderer.render(&messages, true)?,
        };
        let opening = match text.trim_end() {
            _ if !style.reasons || conversation.continues => Opening::Answer,
            end if end.ends_with(THINK) => Opening::Reasoning,
            end if end.ends_with(THINK_END) => Opening::Answer,
            _ => Opening::Either,
        };
        let (tokens, pictures) = renderer.encode(&text)?;
        Ok(Self { tokens, pictures, opening, shielded: text, messages, renderer })
    }

    pub fn text(&self) -> String {
        Tokenizer::unshield(&self.renderer.pictures.spell(&self.shielded).0)
    }

    /// With markup that ends in the answer.
    pub(crate) fn followed_by(mut self, markup: &str) -> Result<Self, Error> {
        self.shielded += markup;
        Ok(Self { tokens: self.renderer.encode(&self.shielded)?.0, opening: Opening::Answer, ..self })
    }

    /// A template that refuses a part of the conversation only costs a landmark.
    pub fn landmarks(&self) -> Landmarks {
        let Self { messages, renderer, .. } = self;
        let shared_with = |other: &[Message]| {
            let other = renderer.encode(&renderer.render(other, false).ok()?).ok()?.0;
            Some(self.tokens.iter().zip(other).take_while(|(ours, theirs)| *ours == theirs).count())
        };
        let unknown = |role| Message::new(role, PLACEHOLDER);
        let system = messages.iter().take_while(|message| message.role == Role::System).cloned();
        let (has_tools, has_system) = (renderer.variables.contains_key("tools"), system.clone().next().is_some());
        let mut others = Vec::new();
        if has_tools && has_system {
            others.push(vec![unknown(Role::System), unknown(Role::User)]);
        }
        if has_tools || has_system {
            others.push(system.chain([unknown(Role::User)]).collect());
        }
        if let Some(query) = messages.iter().rposition(|message| message.role == Role::User)
            && renderer.strips_reasoning()
        {
            others.push(messages[..=query].to_vec());
        }
        let lasting = others.iter().filter_map(|other| shared_with(other)).collect();
        Landmarks { lasting, last_message: shared_with(messages) }
    }
}

impl Renderer<'_> {
    fn encode(&self, text: &str) -> Result<(Vec<u32>, Placed), Error> {
        let (Chat { tokenizer, memo, .. }, (text, shown)) = (self.chat, self.pictures.spell(text));
        let mut tokens = memo.encode(tokenizer, &text, self.salt, self.most_tokens)?;
        tokenizer.make_room(&mut tokens, &shown, self.most_tokens).map(|placed| (tokens, placed))
    }

    fn render(&self, messages: &[Message], add_generation_prompt: bool) -> Result<String, Error> {
        let template = self.chat.template.as_ref().ok_or(Error::NoTemplate)?;
        let mut variables = self.variables.clone();
        variables.insert("messages".into(), messages.iter().map(|message| self.as_json(message)).collect());
        variables.insert("add_generation_prompt".into(), json!(add_generation_prompt));
        template.render(&self.shield(variables.into(), false))
    }

    /// Up to the end of the last message's text.
    fn render_unfinished(&self, messages: &[Message]) -> Result<String, Error> {
        let mut messages = messages.to_vec();
        messages.last_mut().into_iter().for_each(|last| last.content += PLACEHOLDER);
        let mut text = self.render(&messages, false)?;
        text.truncate(text.rfind(PLACEHOLDER).ok_or_else(|| Error::Template("it omits the last message".into()))?);
        Ok(text)
    }

    fn strips_reasoning(&self) -> bool {
        let thoughtful = Message { reasoning: PLACEHOLDER.into(), ..Message::new(Role::Assistant, "b") };
        let turns = [Message::new(Role::User, "a"), thoughtful, Message::new(Role::User, "c")];
        self.chat.style.reasons && self.render(&turns, false).is_ok_and(|text| !text.contains(PLACEHOLDER))
    }

    fn as_json(&self, message: &Message) -> Value {
        let mut fields = json!({"role": message.role, "content": message.content});
        // Even when empty, or templates look for reasoning in the content.
        if message.role == Role::Assistant && self.chat.style.reasons {
            fields["reasoning_content"] = json!(message.reasoning);
        }
        if !message.calls.is_empty() {
            let calls = message.calls.iter().map(|call| {
                json!({"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}})
            });
            fields["tool_calls"] = calls.collect();
        }
        if let Some(id) = &message.call_id {
            fields["tool_call_id"] = json!(id);
        }
        fields
    }

    /// Only the template can write control tokens: in a message, the text of one stays text.
    fn shield(&self, value: Value, keys_are_names: bool) -> Value {
        let tokenizer = &self.chat.tokenizer;
        let field = |(key, item): (String, Value)| {
            let item = match item {
                Value::String(name) if key == "name" => tokenizer.shield_name(&name).into(),
                _ => self.shield(item, keys_are_names || key == "arguments" || key == "parameters"),
            };
            (if keys_are_names { tokenizer.shield_name(&key) } else { tokenizer.shield(&key) }, item)
        };
        match value {
            Value::String(text) => tokenizer.shield(&text).into(),
            Value::Array(items) => items.into_iter().map(|item| self.shield(item, keys_are_names)).collect(),
            Value::Object(fields) => fields.into_iter().map(field).collect(),
            other => other,
        }
    }
}
