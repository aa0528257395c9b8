//! From a conversation to the tokens of its prompt.

mod capabilities;
mod escape;
mod history;
#[cfg(test)]
mod tests;
mod token_cache;
mod tools;

use serde_json::{Map, Value, json};

pub(crate) use capabilities::TemplateCapabilities;
pub(crate) use token_cache::TokenCache;

use crate::images::Placed;
use crate::markup::ReplyStart;
use crate::template::Template;
use crate::tokenizer::{ESCAPE_MARK, pieces};
use crate::{Chat, Conversation, Error, Images, Message, Role, Tokenizer, coaching};

/// Stands for text in a trial rendering. Unicode keeps these code points for such uses.
const PLACEHOLDER: &str = "\u{FDD2}\u{FDD3}";

pub struct Prompt<'a> {
    pub tokens: Vec<u32>,
    pub images: Placed,
    pub reply_start: ReplyStart,
    escaped: String,
    /// The messages as the template gets them, with special tokens escaped.
    messages: Vec<Message>,
    renderer: Renderer<'a>,
}

/// The token positions where later prompts are likely to diverge from this one. Recurrent state is checkpointed there.
pub struct StateCheckpoints {
    /// After the tools, after the system text, and before reasoning that the next user message will strip.
    pub lasting: Vec<usize>,
    pub last_message: Option<usize>,
}

struct Renderer<'a> {
    chat: &'a Chat,
    salt: Option<&'a str>,
    most_tokens: usize,
    images: Images,
    /// The template's variables other than the messages, with special tokens escaped.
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
        let (is_coached, conversation) = (conversation.is_coached(), conversation.coached());
        let (caps, reasoning, thinking) = (&chat.caps, chat.caps.markup.reasoning, conversation.thinking);
        let mut variables = Map::from_iter([("preserve_thinking".to_owned(), json!(true))]);
        variables.extend(thinking.map(|thinking| (caps.switch.into(), json!(thinking))));
        let effort = conversation.effort.and_then(|effort| caps.effort(effort));
        variables.extend(effort.map(|effort| (caps.effort_variable.into(), json!(effort))));
        variables.extend(conversation.variables.iter().map(|(key, value)| chat.escape_field(key, value, false)));
        let shown = conversation.tools.iter().filter(|tool| !tool.deferred);
        let mut tools: Vec<_> = shown.map(|tool| chat.escape_special(&tool.definition(), false)).collect();
        for tool in tools.iter_mut().filter(|tool| caps.needs_descriptions && tool["function"]["description"].is_null())
        {
            tool["function"]["description"] = json!("");
        }
        let mut arranged = history::arrange(&conversation.messages, caps);
        tools::avoid_python_words(&mut arranged, &conversation.tools, caps);
        let mut messages: Vec<_> = arranged.iter().map(|message| chat.escape_message(message)).collect();
        let reminders = if is_coached { coaching::reminders(&arranged) } else { Vec::new() };
        for (index, reminder) in reminders.into_iter().rev() {
            let reminder = chat.escape_message(&Message::new(Role::User, reminder));
            match messages[index].role {
                Role::Tool => messages.insert(index + 1, reminder),
                _ => messages[index].append(&reminder.content),
            }
        }
        let mut messages = tools::add_tool_prompt(chat, messages, &tools, thinking != Some(false));
        variables.extend(caps.tools_variable.filter(|_| !tools.is_empty()).map(|name| (name.into(), tools.into())));
        if caps.alternates || is_coached {
            history::join_neighbours(&mut messages);
        }
        history::fit_roles(&mut messages, caps);
        let skips_reasoning = caps.reasons && !caps.has_switch && thinking == Some(false);
        // Past turns get empty reasoning too, as they had when they were cached. The mark becomes no token.
        let unreasoned = |message: &&mut Message| message.role == Role::Assistant && message.reasoning.is_empty();
        messages
            .iter_mut()
            .filter(|_| skips_reasoning)
            .filter(unreasoned)
            .for_each(|past| past.reasoning = ESCAPE_MARK.into());

        let renderer = Renderer { chat, salt, most_tokens, images: conversation.images.clone(), variables };
        let mut text = match conversation.continues {
            true => renderer.render_unfinished(&messages)?,
            false => renderer.render(&messages, true)?,
        };
        let mut reply_start = match text.trim_end() {
            _ if !caps.reasons || conversation.continues => ReplyStart::Answer,
            end if end.ends_with(reasoning.start) => ReplyStart::Reasoning,
            end if end.ends_with(reasoning.end) => ReplyStart::Answer,
            _ => ReplyStart::Either,
        };
        if skips_reasoning {
            renderer.skip_reasoning(&mut text, std::mem::replace(&mut reply_start, ReplyStart::Answer));
        }
        let (tokens, images) = renderer.encode(&text)?;
        Ok(Self { tokens, images, reply_start, escaped: text, messages, renderer })
    }

    pub fn text(&self) -> String {
        Tokenizer::unescape(&self.renderer.chat.spell(&self.renderer.images, &self.escaped).0)
    }

    /// With any reasoning that the template leaves open ended at once.
    pub(crate) fn without_reasoning(mut self) -> Result<Self, Error> {
        self.renderer.skip_reasoning(&mut self.escaped, self.reply_start);
        self.escaped += self.renderer.chat.caps.markup.reasoning.envelope.map_or("", |envelope| envelope.answer);
        Ok(Self { tokens: self.renderer.encode(&self.escaped)?.0, reply_start: ReplyStart::Answer, ..self })
    }

    /// A template that refuses a part of the conversation only costs a state checkpoint.
    pub fn state_checkpoints(&self) -> StateCheckpoints {
        let Self { messages, renderer, .. } = self;
        let shared_with = |other: &[Message]| {
            let other = renderer.encode(&renderer.render(other, false).ok()?).ok()?.0;
            Some(self.tokens.iter().zip(other).take_while(|(ours, theirs)| *ours == theirs).count())
        };
        let unknown = |role| Message::new(role, PLACEHOLDER);
        let system = messages.iter().take_while(|message| message.role == Role::System).cloned();
        let has_tools = renderer.chat.caps.tools_variable.is_some_and(|name| renderer.variables.contains_key(name));
        let has_system = system.clone().next().is_some();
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
        StateCheckpoints { lasting, last_message: shared_with(messages) }
    }
}

impl Chat {
    /// The index of the message that holds the prompt's token at `position`. `None` if that comes before them all.
    pub fn message_at(
        &self,
        conversation: &Conversation,
        salt: Option<&str>,
        prompt: &[u32],
        position: usize,
    ) -> Option<usize> {
        let shared_with = |change: &dyn Fn(&mut Conversation)| {
            let mut other = conversation.clone();
            change(&mut other);
            let tokens = self.prompt(&other, salt, usize::MAX).map_or(Vec::new(), |other| other.tokens);
            prompt.iter().zip(tokens).take_while(|(ours, theirs)| *ours == theirs).count()
        };
        // A message starts where a change to its first word shows.
        let start = |index: usize| {
            shared_with(&|other| {
                let Message { content, reasoning, .. } = &mut other.messages[index];
                content.insert_str(0, PLACEHOLDER);
                reasoning.insert_str(0, if reasoning.is_empty() { "" } else { PLACEHOLDER });
            })
        };
        let indexes = Vec::from_iter(0..conversation.messages.len());
        let index = indexes.partition_point(|&index| start(index) <= position).checked_sub(1)?;
        // The next message's role comes before its first word.
        let is_past = index + 1 < indexes.len()
            && conversation.messages[index].role == Role::User
            && shared_with(&|other| (other.messages, other.continues) = (other.messages[..=index].into(), false))
                <= position;
        Some(index + usize::from(is_past))
    }
}

impl Renderer<'_> {
    fn skip_reasoning(&self, text: &mut String, reply_start: ReplyStart) {
        let reasoning = self.chat.caps.markup.reasoning;
        let (empty, end) = ([reasoning.start, &reasoning.ending()].concat(), reasoning.end);
        match reply_start {
            ReplyStart::Answer => {}
            ReplyStart::Either => *text += &empty,
            // As the template would write it under `/no_think`.
            ReplyStart::Reasoning if self.chat.template.as_ref().is_some_and(|own| own.source().contains(&empty)) => {
                *text = [text.trim_end(), end].concat();
            }
            ReplyStart::Reasoning => *text += &reasoning.early_ending(),
        }
    }

    fn encode(&self, text: &str) -> Result<(Vec<u32>, Placed), Error> {
        let (Chat { tokenizer, token_cache, .. }, (text, shown)) = (self.chat, self.chat.spell(&self.images, text));
        let mut tokens = token_cache.encode(tokenizer, &text, self.salt, self.most_tokens)?;
        self.chat.expand_placeholders(&mut tokens, &shown, self.most_tokens).map(|placed| (tokens, placed))
    }

    fn render(&self, messages: &[Message], add_generation_prompt: bool) -> Result<String, Error> {
        let template = self.chat.template.as_ref().ok_or(Error::NoTemplate)?;
        let mut variables = self.variables.clone();
        variables.insert("messages".into(), messages.iter().map(|message| self.as_json(message)).collect());
        variables.insert("add_generation_prompt".into(), json!(add_generation_prompt));
        let variables = Value::from(variables);
        self.render_with_parts(template, messages, &variables).map_or_else(|| template.render(&variables), Ok)
    }

    /// Some templates set a user's image and its texts apart in their own way, if those come as parts. `None` if there
    /// are none, or the template does not write each image once.
    fn render_with_parts(&self, template: &Template, messages: &[Message], variables: &Value) -> Option<String> {
        let token = self.chat.image_markup.in_template.filter(|_| self.images.iter().next().is_some())?;
        let (mut variables, mut marks) = (variables.clone(), Vec::new());
        for (index, message) in messages.iter().enumerate().filter(|(_, message)| message.role == Role::User) {
            let (parts, own) = self.images.as_parts(&message.content);
            if !own.is_empty() {
                variables["messages"][index]["content"] = parts.into();
                marks.extend(own);
            }
        }
        let text = template.render(&variables).ok().filter(|text| text.matches(token).count() == marks.len())?;
        let marks = marks.iter().map(String::as_str).chain([""]);
        Some(text.split(token).zip(marks).flat_map(|(before, mark)| [before, mark]).collect())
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
        self.chat.caps.reasons && self.render(&turns, false).is_ok_and(|text| !text.contains(PLACEHOLDER))
    }

    fn as_json(&self, message: &Message) -> Value {
        let (mut fields, call_id) =
            (json!({"role": message.role, "content": message.content}), self.chat.caps.markup.tools.call_id);
        if message.role == Role::Assistant && self.chat.caps.reasons {
            self.chat.caps.reasoning_field.fill(&mut fields, &message.reasoning);
        }
        if !message.calls.is_empty() {
            let calls = message.calls.iter().map(|call| {
                let function = json!({"name": call.name, "arguments": call.arguments});
                json!({"id": call_id(&call.id), "type": "function", "function": function})
            });
            fields["tool_calls"] = calls.collect();
        }
        if let Some(id) = &message.call_id {
            fields["tool_call_id"] = json!(call_id(id));
        }
        fields
    }
}
