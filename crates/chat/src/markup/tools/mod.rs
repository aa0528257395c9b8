//! The ways in which models call tools.

mod generic;
mod granite;
mod hermes;
mod key_value;
mod llama3;
mod nemotron;
mod parameters;

pub use generic::GENERIC;
pub use granite::GRANITE;
pub use hermes::HERMES;
pub use key_value::KEY_VALUE;
pub use llama3::LLAMA3;
pub use nemotron::NEMOTRON;
pub use parameters::PARAMETERS;
use serde_json::{Value, json};

use crate::Call;
use crate::python::dumps;

pub struct ToolFormat {
    /// For `--tool-format` and `/status`.
    pub name: &'static str,
    /// Whether a template's source speaks of it.
    pub is_in: fn(&str) -> bool,
    /// Each starts a call, or a list of them. The first is the one that is written.
    pub openers: &'static [&'static str],
    pub closer: Option<&'static str>,
    /// What stands inside the opener and the closer, and between two calls that each have their own.
    pub padding: &'static str,
    pub grouping: Grouping,
    pub syntax: Syntax,
    /// What the template is given for the id of a past call.
    pub call_id: fn(&str) -> String,
    /// The text of a user's turn with these results, for a template that does not mark them itself.
    pub results: fn(&[&str]) -> String,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Grouping {
    /// Each call has its own opener.
    Each,
    /// One opener, and then a JSON list.
    List,
    /// A turn has one call, which needs no opener if the answer starts with it.
    Bare,
}

/// What a call is made of.
#[derive(Clone, Copy)]
pub enum Syntax {
    /// `{"name": "NAME", "arguments": {...}}`, with the second key given here.
    Json(&'static str),
    Tags(&'static Tags),
}

/// A name and each argument between tags. Strings have no quotes there. A tag that the syntax lacks is empty.
pub struct Tags {
    pub name: [&'static str; 2],
    pub key: [&'static str; 2],
    pub value: [&'static str; 2],
    /// What follows the last argument.
    pub end: &'static str,
    /// What follows the name, the key and the value, and the tag after a value.
    pub line_break: &'static str,
}

impl Tags {
    pub fn before_arguments(&self, name: &str) -> String {
        [self.name[0], name, self.name[1], self.line_break].concat()
    }

    pub fn before_value(&self, key: &str) -> String {
        [self.key[0], key, self.key[1], self.value[0], self.line_break].concat()
    }

    pub fn after_value(&self) -> String {
        [self.line_break, self.value[1], self.line_break].concat()
    }
}

impl ToolFormat {
    /// In the order in which a template is tried for them.
    pub const ALL: [&Self; 7] = [&KEY_VALUE, &PARAMETERS, &NEMOTRON, &GRANITE, &HERMES, &LLAMA3, &GENERIC];

    pub fn named(name: &str) -> Option<&'static Self> {
        Self::ALL.into_iter().find(|format| format.name == name)
    }

    pub fn is_generic(&self) -> bool {
        self.name == GENERIC.name
    }

    /// The tag before a call's name, if it has one. Models forget the opener, so this starts a call too.
    pub fn name_tag(&self) -> Option<&'static str> {
        if let Syntax::Tags(tags) = self.syntax { Some(tags.name[0]).filter(|tag| !tag.is_empty()) } else { None }
    }

    /// All that may start a call.
    pub fn starts(&self) -> Vec<&'static str> {
        self.openers.iter().copied().chain(self.name_tag()).collect()
    }

    pub fn tags(&self) -> impl Iterator<Item = &'static str> {
        let inner = match self.syntax {
            Syntax::Json(_) => Vec::new(),
            Syntax::Tags(Tags { name, key, value, end, .. }) => [&name[..], key, value, &[end]].concat(),
        };
        self.openers.iter().copied().chain(self.closer).chain(inner)
    }

    /// A turn's text and its calls, as the model would have written them.
    pub fn write(&self, text: &str, calls: &[Call]) -> String {
        let (opener, closer, padding) = (self.openers[0], self.closer.unwrap_or_default(), self.padding);
        let bodies = calls.iter().map(|call| self.body(call));
        let written: Vec<_> = match self.grouping {
            _ if calls.is_empty() => Vec::new(),
            Grouping::Each => bodies.map(|body| [opener, padding, &body, padding, closer].concat()).collect(),
            Grouping::List => vec![format!("{opener}[{}]{closer}", bodies.collect::<Vec<_>>().join(", "))],
            Grouping::Bare if text.is_empty() => bodies.collect(),
            Grouping::Bare => bodies.map(|body| opener.to_owned() + &body).collect(),
        };
        let line_break = if text.is_empty() || calls.is_empty() { "" } else { "\n" };
        [text, line_break, &written.join(padding)].concat()
    }

    fn body(&self, Call { name, arguments, .. }: &Call) -> String {
        let tags = match self.syntax {
            Syntax::Json(key) => return dumps(&json!({"name": name, key: arguments})),
            Syntax::Tags(tags) => tags,
        };
        let argument = |(key, value): (&String, &Value)| {
            tags.before_value(key) + &value.as_str().map_or_else(|| dumps(value), Into::into) + &tags.after_value()
        };
        tags.before_arguments(name) + &arguments.iter().map(argument).collect::<String>() + tags.end
    }
}
