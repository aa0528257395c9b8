//! The one form that every protocol's request is turned into.

use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::{Images, replace_lone_surrogates};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    System,
    User,
    Assistant,
    Tool,
}

impl std::fmt::Display for Role {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.serialize(out)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Message {
    pub role: Role,
    pub content: String,
    pub reasoning: String,
    pub calls: Vec<Call>,
    /// The call that a tool's result belongs to.
    pub call_id: Option<String>,
}

impl Message {
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self { role, content: content.into(), reasoning: String::new(), calls: Vec::new(), call_id: None }
    }

    /// Adds a paragraph.
    pub fn append(&mut self, text: &str) {
        if !self.content.is_empty() && !text.is_empty() {
            self.content += "\n\n";
        }
        self.content += text;
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Call {
    pub id: String,
    pub name: String,
    pub arguments: Map<String, Value>,
}

impl Call {
    /// The key for arguments that are broken, or were cut off.
    pub const UNPARSED: &str = "unparsed";

    pub fn parse_arguments(text: &str) -> Map<String, Value> {
        let mut json = Vec::from(text);
        replace_lone_surrogates(&mut json);
        match serde_json::from_slice(&json) {
            Ok(arguments) => arguments,
            Err(_) if ["", "null"].contains(&text.trim()) => Map::new(),
            Err(_) => Map::from_iter([(Self::UNPARSED.to_owned(), text.into())]),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Tool {
    pub name: String,
    pub description: Option<String>,
    /// A JSON schema.
    pub parameters: Value,
    pub strict: bool,
    /// It can be called, but is described only where a message does so.
    pub deferred: bool,
}

impl Tool {
    pub const LONGEST_NAME: usize = 256;

    pub fn new(name: impl Into<String>, description: Option<&str>, parameters: Option<Value>) -> Self {
        let parameters = parameters.unwrap_or_else(|| json!({"type": "object", "properties": {}}));
        Self { name: name.into(), description: description.map(Into::into), parameters, strict: false, deferred: false }
    }

    /// Whether every call syntax can hold this character in a name.
    pub fn can_be_in_name(letter: char) -> bool {
        !letter.is_whitespace() && !letter.is_control() && !"<>{}\"\\".contains(letter)
    }

    /// As templates expect it.
    pub fn definition(&self) -> Value {
        let mut function = json!({"name": self.name});
        if let Some(description) = &self.description {
            function["description"] = json!(description);
        }
        function["parameters"] = self.parameters.clone();
        json!({"type": "function", "function": function})
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum ToolChoice {
    #[default]
    Auto,
    None,
    Required,
    Named(String),
}

/// The form of a reply's text.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Format {
    #[default]
    Text,
    Json(Value),
    OneOf(Vec<String>),
    /// A regular expression for the whole text.
    Pattern(String),
    Gbnf(String),
}

/// How hard a model should think.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Effort {
    Minimal,
    Low,
    Medium,
    High,
    ExtraHigh,
    Max,
}

impl Effort {
    pub const NAMES: [(&str, Self); 6] = [
        ("minimal", Self::Minimal),
        ("low", Self::Low),
        ("medium", Self::Medium),
        ("high", Self::High),
        ("xhigh", Self::ExtraHigh),
        ("max", Self::Max),
    ];
}

#[derive(Clone, Debug, Default)]
pub struct Conversation {
    pub messages: Vec<Message>,
    pub images: Images,
    pub tools: Vec<Tool>,
    pub tool_choice: ToolChoice,
    /// If given, no other tool may be called.
    pub allowed_tools: Option<Vec<String>>,
    pub one_call_at_most: bool,
    /// Every call is held to a tool and its schema, as if all were strict.
    pub checks_arguments: bool,
    /// Whether the model is helped to keep at work, if it has tools.
    pub coaching: bool,
    pub format: Format,
    /// `None` leaves it to the template.
    pub thinking: Option<bool>,
    pub effort: Option<Effort>,
    /// The most tokens of reasoning.
    pub thinking_budget: Option<usize>,
    /// The reply goes on from the text of the last message.
    pub continues: bool,
    /// Further variables for the template. They win over the fields above.
    pub variables: Map<String, Value>,
}

impl Conversation {
    /// The tools that the reply may call.
    pub fn callable(&self) -> impl Iterator<Item = &Tool> {
        self.tools.iter().filter(|tool| match &self.tool_choice {
            ToolChoice::None => false,
            ToolChoice::Named(name) => *name == tool.name,
            ToolChoice::Auto | ToolChoice::Required => {
                self.allowed_tools.as_ref().is_none_or(|names| names.contains(&tool.name))
            }
        })
    }

    /// About the bytes of all that a template is given.
    pub(crate) fn size(&self) -> usize {
        // A message or a call has markup around it, even when it is empty.
        const MARKUP: usize = 32;
        fn of_fields(fields: &Map<String, Value>) -> usize {
            fields.iter().map(|(key, value)| key.len() + of_value(value)).sum()
        }
        fn of_value(value: &Value) -> usize {
            2 + match value {
                Value::String(text) => text.len(),
                Value::Array(items) => items.iter().map(of_value).sum(),
                Value::Object(fields) => of_fields(fields),
                _ => 1,
            }
        }
        let of_call = |call: &Call| MARKUP + call.id.len() + call.name.len() + of_fields(&call.arguments);
        let messages = self.messages.iter().map(|Message { content, reasoning, calls, .. }| {
            MARKUP + content.len() + reasoning.len() + calls.iter().map(of_call).sum::<usize>()
        });
        let shown = self.tools.iter().filter(|tool| !tool.deferred);
        let tools =
            shown.map(|tool| MARKUP + tool.description.as_deref().map_or(0, str::len) + of_value(&tool.parameters));
        messages.chain(tools).sum::<usize>() + of_fields(&self.variables)
    }

    pub fn must_call(&self) -> bool {
        matches!(self.tool_choice, ToolChoice::Required | ToolChoice::Named(_))
    }
}
