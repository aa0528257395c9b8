//! One output item while it is being written, and its events.

use serde_json::{Map, Value, json};

use super::tools::Declared;
use crate::json::with;
use crate::opaque::{id, wrap_reasoning};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Summary,
    Reasoning,
    Message,
    Function,
    Custom,
}

impl Kind {
    /// The stem of its text's events, and the field that holds that text.
    fn text(self) -> (&'static str, &'static str) {
        match self {
            Self::Summary => ("reasoning_summary_text", "text"),
            Self::Reasoning => ("reasoning_text", "text"),
            Self::Message => ("output_text", "text"),
            Self::Function => ("function_call_arguments", "arguments"),
            Self::Custom => ("custom_tool_call_input", "input"),
        }
    }

    /// If the text lies in a part: the stem of that part's events, the item's list of parts, and the part.
    fn part(self, text: &str) -> Option<(&'static str, &'static str, Value)> {
        match self {
            Self::Summary => Some(("reasoning_summary_part", "summary", json!({"type": "summary_text", "text": text}))),
            Self::Reasoning => Some(("content_part", "content", json!({"type": "reasoning_text", "text": text}))),
            Self::Message => {
                let part = json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []});
                Some(("content_part", "content", part))
            }
            Self::Function | Self::Custom => None,
        }
    }
}

pub struct Item {
    pub kind: Kind,
    index: usize,
    fields: Value,
    text: String,
    logprobs: Vec<Value>,
    /// A custom call's arguments, and how many of their bytes have been turned into its text.
    arguments: String,
    unquoted: Option<usize>,
}

impl Item {
    pub fn of_text(kind: Kind, index: usize, out: &mut Vec<Value>) -> Self {
        let fields = match kind {
            Kind::Message => json!({"id": id("msg_"), "type": "message", "role": "assistant", "content": []}),
            _ => json!({"id": id("rs_"), "type": "reasoning", "summary": [], "content": []}),
        };
        Self::start(kind, index, fields, out)
    }

    /// A model may call a tool that was not declared, and its client will tell it so.
    pub fn of_call(name: &str, declared: Option<&Declared>, index: usize, out: &mut Vec<Value>) -> Self {
        let (kind, mut fields) = match declared.is_some_and(|declared| declared.is_custom) {
            true => (Kind::Custom, json!({"id": id("ctc_"), "type": "custom_tool_call", "input": ""})),
            false => (Kind::Function, json!({"id": id("fc_"), "type": "function_call", "arguments": ""})),
        };
        fields["call_id"] = json!(id("call_"));
        fields["name"] = json!(declared.map_or(name, |declared| &declared.name));
        if let Some(namespace) = declared.and_then(|declared| declared.namespace.as_ref()) {
            fields["namespace"] = json!(namespace);
        }
        Self::start(kind, index, fields, out)
    }

    fn start(kind: Kind, index: usize, mut fields: Value, out: &mut Vec<Value>) -> Self {
        fields["status"] = json!("in_progress");
        out.push(json!({"type": "response.output_item.added", "output_index": index, "item": fields}));
        let item = Self {
            kind,
            index,
            fields,
            text: String::new(),
            logprobs: Vec::new(),
            arguments: String::new(),
            unquoted: None,
        };
        out.extend(kind.part("").map(|(stem, _, part)| item.event(stem, "added", json!({"part": part}))));
        item
    }

    fn event(&self, stem: &str, stage: &str, fields: Value) -> Value {
        let mut event = json!({
            "type": format!("response.{stem}.{stage}"), "item_id": self.fields["id"], "output_index": self.index,
        });
        if let Some((_, list, _)) = self.kind.part("") {
            event[format!("{list}_index")] = json!(0);
        }
        if stem == "function_call_arguments" && stage == "done" {
            event["name"] = self.fields["name"].clone();
        }
        with(event, fields)
    }

    /// Only a message has log-probabilities.
    fn scored(&self, fields: Value, logprobs: &[Value]) -> Value {
        if self.kind == Kind::Message { with(fields, json!({"logprobs": logprobs})) } else { fields }
    }

    pub fn write(&mut self, text: &str, logprobs: Vec<Value>, out: &mut Vec<Value>) {
        let text = if self.kind == Kind::Custom { &self.unquote(text) } else { text };
        if !text.is_empty() {
            self.text += text;
            out.push(self.event(self.kind.text().0, "delta", self.scored(json!({"delta": text}), &logprobs)));
            self.logprobs.extend(logprobs);
        }
    }

    /// What these arguments add to the string that is their first value, whatever the model has named it.
    fn unquote(&mut self, more: &str) -> String {
        self.arguments += more;
        let value_start = || {
            let colon = self.arguments.find("\":")?;
            self.arguments[colon + 2..].starts_with('"').then_some(colon + 3)
        };
        let Some(start) = self.unquoted.or_else(value_start) else { return String::new() };
        let (rest, mut is_escaped) = (&self.arguments[start..], false);
        let is_end = |letter| {
            let is_end = letter == '"' && !is_escaped;
            is_escaped = letter == '\\' && !is_escaped;
            is_end
        };
        let quoted = &rest[..rest.find(is_end).unwrap_or(rest.len())];
        self.unquoted = Some(start + quoted.len());
        serde_json::from_str(&format!("\"{quoted}\"")).unwrap_or_default()
    }

    pub fn close(mut self, cut_off: bool, out: &mut Vec<Value>) -> Value {
        // Anything but one string goes to the client as it is, so that no tool runs on a part of it.
        if let Ok(arguments) = serde_json::from_str::<Map<String, Value>>(&self.arguments)
            && !(arguments.len() == 1 && arguments.values().all(|value| *value == self.text))
        {
            self.text = std::mem::take(&mut self.arguments);
        }
        let (stem, key) = self.kind.text();
        out.push(self.event(stem, "done", self.scored(json!({key: self.text}), &self.logprobs)));
        match self.kind.part(&self.text) {
            Some((stem, list, part)) => {
                let part = self.scored(part, &self.logprobs);
                out.push(self.event(stem, "done", json!({"part": part})));
                self.fields[list] = json!([part]);
            }
            None => self.fields[key] = json!(self.text),
        }
        if matches!(self.kind, Kind::Summary | Kind::Reasoning) {
            self.fields["encrypted_content"] = json!(wrap_reasoning(&self.text));
        }
        self.fields["status"] = json!(if cut_off { "incomplete" } else { "completed" });
        out.push(json!({"type": "response.output_item.done", "output_index": self.index, "item": self.fields}));
        self.fields
    }
}
