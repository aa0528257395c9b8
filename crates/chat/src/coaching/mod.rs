//! Keeps a small model at work. Left alone, it describes its calls in prose, forgets the request once it has a result,
//! and makes one call for ever.
//!
//! So each of its replies must be a call, and it answers by calling one more function, which the client never sees.
//! Each of its turns comes after a reminder. What a turn gains depends only on those before it, so prompts still only
//! append.

mod final_answer;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::collections::HashMap;

pub(crate) use final_answer::FinalAnswer;

use crate::{Call, Conversation, Format, Images, Message, Role, ToolChoice};

const BEFORE_WORK: &str = "(Files are in the current directory. Never guess what a file contains: read it first.)";
const AFTER_RESULTS: &str = "If all of it is done, call final_answer. If not, take the next step.";
/// How much of a request's end is repeated, in bytes.
const LONGEST_REQUEST: usize = 400;
/// How much of a call's first argument is.
const LONGEST_SUBJECT: usize = 80;
/// A call that has given the same result this often is followed by the answer. Barring its tool instead drives a model
/// to edits that nobody asked for.
const MOST_ROUNDS: usize = 3;

impl Conversation {
    /// A request that decides the form of its reply is left as it is. So is a client with such a function of its own.
    pub fn is_coached(&self) -> bool {
        let is_free = self.tool_choice == ToolChoice::Auto && self.format == Format::Text && !self.continues;
        let is_taken = self.tools.iter().any(|tool| tool.name == FinalAnswer::NAME);
        self.coaching && is_free && !is_taken && self.callable().next().is_some()
    }

    /// As the model is to see it.
    pub(crate) fn coached(&self) -> Cow<'_, Self> {
        if !self.is_coached() {
            return Cow::Borrowed(self);
        }
        let mut coached = Self { coaching: false, tool_choice: ToolChoice::Required, ..self.clone() };
        coached.tools.push(FinalAnswer::tool());
        coached.allowed_tools.iter_mut().for_each(|names| names.push(FinalAnswer::NAME.into()));
        if is_stuck(&self.messages) {
            coached.tool_choice = ToolChoice::Named(FinalAnswer::NAME.into());
        }
        for answer in coached.messages.iter_mut().filter(|turn| turn.role == Role::Assistant && turn.calls.is_empty()) {
            answer.calls.push(FinalAnswer::call(std::mem::take(&mut answer.content)));
        }
        Cow::Owned(coached)
    }
}

/// One for each place where the assistant speaks, or is about to, with the index of the message before it.
pub(crate) fn reminders(messages: &[Message]) -> Vec<(usize, String)> {
    let (mut reminders, mut request, mut is_new) = (Vec::new(), String::new(), false);
    for (index, message) in messages.iter().enumerate().filter(|(_, message)| message.role != Role::Assistant) {
        if let Some(asked) = request_in(message) {
            (request, is_new) = (asked, true);
        }
        if message.role != Role::System && messages.get(index + 1).is_none_or(|next| next.role == Role::Assistant) {
            let goes_on = !std::mem::take(&mut is_new) && !request.is_empty();
            let reminder = match goes_on {
                true => format!("{}The request was: {request}\n{AFTER_RESULTS}", last_step(&messages[..index])),
                false => BEFORE_WORK.into(),
            };
            reminders.push((index, reminder));
        }
    }
    reminders
}

/// A small model does not tie a result to its call, and would ask for it again.
fn last_step(messages: &[Message]) -> String {
    let turn = messages.iter().rfind(|message| message.role == Role::Assistant);
    let call = turn.and_then(|turn| turn.calls.last()).filter(|call| call.name != FinalAnswer::NAME);
    call.map_or(String::new(), |Call { name, arguments, .. }| {
        let subject = arguments.values().find_map(|value| value.as_str()).unwrap_or_default();
        let subject = &subject[..subject.floor_char_boundary(LONGEST_SUBJECT)];
        format!("That is the whole result of `{name} {subject}`. There is no need to call it again.\n")
    })
}

/// The end of what a user has typed. Agents put notes of their own into the user's messages, between tags.
fn request_in(message: &Message) -> Option<String> {
    let text = Images::unmarked(&message.content);
    let (mut typed, mut closer) = (Vec::new(), None::<String>);
    for line in text.lines().filter(|_| message.role == Role::User) {
        let name = line.strip_prefix('<').and_then(|rest| rest.split(['>', ' ']).next());
        closer = closer.or(name.map(|name| format!("</{name}>")).filter(|closer| text.contains(closer)));
        match &closer {
            Some(tag) if line.contains(tag) => closer = None,
            Some(_) => {}
            None => typed.push(line),
        }
    }
    let typed = typed.join("\n");
    let typed = typed.trim();
    let end = &typed[typed.ceil_char_boundary(typed.len().saturating_sub(LONGEST_REQUEST))..];
    let cut = if end.len() < typed.len() { "…" } else { "" };
    (!end.is_empty()).then(|| [cut, end].concat())
}

/// Whether the last turn's calls and results have come too often since the request.
fn is_stuck(messages: &[Message]) -> bool {
    let since = messages.iter().rposition(|message| request_in(message).is_some()).unwrap_or(0);
    let turns = messages[since..].chunk_by(|_, next| next.role == Role::Tool).filter(|turn| turn.len() > 1);
    let mut rounds = HashMap::new();
    let count = |_, turn: &[Message]| {
        let calls: Vec<_> = turn[0].calls.iter().map(|call| (call.name.clone(), call.arguments.clone())).collect();
        let results: Vec<_> = turn[1..].iter().map(|result| result.content.clone()).collect();
        *rounds.entry((calls, results)).and_modify(|rounds| *rounds += 1).or_insert(1)
    };
    turns.fold(0, count) >= MOST_ROUNDS
}
