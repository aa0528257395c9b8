//! Writes what a conversation demands of its reply as a grammar, in llguidance's dialect of Lark.

use std::fmt::Write;

use serde_json::{Value, json};

use super::flat::{below, narrows};
use super::values::{Place, Values};
use crate::markup::tools::{Grouping, Syntax};
use crate::markup::{Markup, ReplyStart};
use crate::schema::Walk;
use crate::{Conversation, Format, Tool, ToolChoice};

/// A rule's parameter has a bit for each argument.
const MOST_ARGUMENTS: usize = 64;
/// A little white space. More would let a model stall.
const GAP: &str = r"/[ \n]{0,4}/";

pub fn literal(text: &str) -> String {
    // Lark takes no raw DEL, which JSON leaves as it is.
    Value::from(text).to_string().replace('\x7F', "\\u007F")
}

/// The text as a part of a regular expression.
fn regex(text: &str) -> String {
    let escape = |letter: char| r"\/.^$*+?()[]{}|-&~".contains(letter).then_some('\\').into_iter().chain([letter]);
    text.chars().flat_map(escape).collect()
}

/// A terminal for any text without these tags. A negation would be shorter, but beside a limit on length it takes
/// llguidance too long to see where one can no longer match.
pub fn text_without(tags: &[&str]) -> String {
    let without = |tag: &&str| {
        // After each `<`, the text ends, or parts from the tag, before the tag is whole.
        let other = tag[1..].chars().rev().fold(None, |deeper: Option<String>, letter| {
            let letter = regex(&letter.to_string());
            let further = deeper.map_or(String::new(), |deeper| format!("|{letter}{deeper}"));
            Some(format!("([^<{letter}][^<]*{further})?"))
        });
        format!("/[^<]*(<{})*/", other.unwrap_or_default())
    };
    format!("({})", tags.iter().filter(|tag| !tag.is_empty()).map(without).collect::<Vec<_>>().join(" & "))
}

pub struct Writer<'a> {
    pub conversation: &'a Conversation,
    pub markup: Markup,
    /// `None` leaves all arguments and JSON free.
    pub values: Option<&'a Values<'a>>,
    /// For a format that is no JSON: its rules, of which one is called `given`.
    pub given: Option<&'a str>,
}

impl Writer<'_> {
    pub fn grammar(&self, reply_start: ReplyStart) -> String {
        let conversation = self.conversation;
        let (mut rules, mut answers) = (String::new(), Vec::new());
        let mut add = |rule: String| _ = writeln!(rules, "{rule}");
        let (Markup { tools: format, reasoning }, is_free) = (self.markup, self.is_free());
        let reply_start = match (reply_start, &conversation.format) {
            // The start of reasoning could not be told from a grammar's own characters.
            (ReplyStart::Either, Format::Gbnf(_)) => ReplyStart::Answer,
            _ => reply_start,
        };
        let (opens, optional) = match reply_start {
            ReplyStart::Either => (format!("{GAP} {}", literal(reasoning.start)), "?"),
            _ => (String::new(), ""),
        };
        if reply_start == ReplyStart::Answer {
            add("start: answer".into());
        } else {
            // A turn may end in its reasoning, where the parser may yet find a call.
            // The parser drops white space after reasoning, and nowhere else.
            let thought = if self.given.is_some() { format!("(thought {GAP})") } else { "thought".into() };
            add(format!("start: {thought}{optional} answer {}", if is_free { "| ONLY_THOUGHT" } else { "" }));
            add(format!("ONLY_THOUGHT: {opens} {}", text_without(&[reasoning.end])));
            add(format!("thought[lazy]: ONLY_THOUGHT {}", literal(reasoning.end)));
        }
        let mut text = text_without(&format.starts());
        if reply_start == ReplyStart::Either {
            text += &format!(r" & ~/\s*{}(?s:.*)/", regex(reasoning.start));
        }
        if format.grouping == Grouping::Bare && !conversation.tools.is_empty() {
            let names: Vec<_> = conversation.tools.iter().map(|tool| regex(&tool.name)).collect();
            text += &format!(r#" & ~/\s*\{{\s*"name"\s*:\s*"\s*({})\s*"(?s:.*)/"#, names.join("|"));
        }
        add(format!("TEXT: {text}"));

        if !conversation.must_call() {
            answers.push(match (&conversation.format, &self.values) {
                (Format::Text, _) => "TEXT".into(),
                (Format::Json(schema), Some(values)) => format!("{GAP} {}", values.document(schema)),
                (Format::Json(_), None) => format!("{GAP} %json {{}}"),
                (Format::OneOf(_) | Format::Pattern(_) | Format::Gbnf(_), _) => "given".into(),
            });
            self.given.iter().for_each(|rules| add(rules.to_string()));
        }
        if conversation.callable().next().is_some() {
            answers.push(self.calls(&mut add));
        }
        add(format!("answer: {}", answers.join(" | ")));
        rules
    }

    /// Whether the reply may have any text.
    fn is_free(&self) -> bool {
        self.conversation.format == Format::Text && !self.conversation.must_call()
    }

    /// An answer that has calls.
    fn calls(&self, add: &mut impl FnMut(String)) -> String {
        let (conversation, format) = (self.conversation, self.markup.tools);
        let openers = format.openers.iter().map(|opener| literal(opener)).collect::<Vec<_>>().join(" | ");
        add(format!("OPEN: {GAP} ({openers})\nTEXT_THEN_OPEN: TEXT ({openers})"));
        if let Syntax::Tags(tags) = format.syntax {
            let closer = format.closer.unwrap_or_default();
            add(format!("ANY_VALUE: {}", Values::any_tagged(tags)));
            add(format!("REST_OF_CALL: {} {}", text_without(&[closer]), literal(closer)));
        }
        let (mut calls, mut bare_calls, mut after_name_tag) = (Vec::new(), Vec::new(), Vec::new());
        for (number, tool) in conversation.callable().enumerate() {
            let (head, rest) = self.call(number, tool, add);
            add(format!("after_name{number}: {rest}"));
            calls.push(format!("{} after_name{number}", literal(&head)));
            let name = format.name_tag().and_then(|tag| head.trim_start().strip_prefix(tag));
            after_name_tag.extend(name.map(|name| format!("{} after_name{number}", literal(name))));
            if let (Grouping::Bare, Syntax::Json(key)) = (format.grouping, format.syntax) {
                // One terminal, as the lexer cannot back out of text. Until the name, the model may space it freely.
                let (name, blank) = (regex(&tool.name), r"\s{0,8}");
                let head = format!(r#"{blank}\{{{blank}"name" ?: ?"{name}",{blank}"{key}" ?: ?"#);
                bare_calls.push(format!(" | /{head}/ after_name{number}"));
            }
        }
        add(format!("call: {}", calls.join(" | ")));

        let is_single = conversation.one_call_at_most || matches!(conversation.tool_choice, ToolChoice::Named(_));
        let first = if self.is_free() { "TEXT_THEN_OPEN" } else { "OPEN" };
        let more = |separator: &str| if is_single { String::new() } else { format!("({separator} call)*") };
        let calls = match format.grouping {
            Grouping::Each if self.is_free() && !after_name_tag.is_empty() => {
                let tag = literal(format.name_tag().unwrap_or_default());
                add(format!("NAME_TAG: {GAP} {tag}\nTEXT_THEN_NAME_TAG: TEXT {tag}"));
                add(format!("after_name_tag: {}", after_name_tag.join(" | ")));
                let later = if is_single { "" } else { "(OPEN call | NAME_TAG after_name_tag)*" };
                format!("({first} call | TEXT_THEN_NAME_TAG after_name_tag) {later}")
            }
            Grouping::Each => format!("{first} call {}", more("OPEN")),
            Grouping::List => {
                let end = literal(&format!("]{}", format.closer.unwrap_or_default()));
                format!(r#"{first} "[" call {} {end}"#, more(r#"", ""#))
            }
            Grouping::Bare => format!("({first} call{})", bare_calls.concat()),
        };
        if is_single {
            // Only what a template would write, since the next prompt must match the reply for the cache to hold it.
            return format!(r"{calls} /\n?/");
        }
        // Text after the calls ends the turn. If it were ruled out, a second draw could turn it into another call.
        add(format!(r"AFTER_CALLS: {} & ~/\s*[,\]}}](?s:.*)/", text_without(&format.starts())));
        format!("{calls} AFTER_CALLS")
    }

    /// One call as the templates write it: the fixed text up to its arguments, and a rule for the rest.
    fn call(&self, number: usize, tool: &Tool, add: &mut impl FnMut(String)) -> (String, String) {
        let (format, arguments) = (self.markup.tools, self.arguments(number, tool, add));
        let (padding, closer) = (format.padding, format.closer.filter(|_| format.grouping == Grouping::Each));
        let (head, end) = match format.syntax {
            Syntax::Json(key) => (format!("{{\"name\": \"{}\", \"{key}\": ", tool.name), "}"),
            Syntax::Tags(tags) => (tags.before_arguments(&tool.name), tags.end),
        };
        let after = literal(&[end, padding, closer.unwrap_or_default()].concat());
        let rest = match (arguments, format.syntax) {
            (Some(arguments), _) => format!("{arguments} {after}"),
            (None, Syntax::Json(_)) => {
                format!("%json {} {after}", json!({"type": "object", "x-guidance": Values::options()}))
            }
            // Only the parser can tell which tags belong to a value.
            (None, Syntax::Tags(tags)) => format!("{} REST_OF_CALL | {after}", literal(tags.key[0])),
        };
        (padding.to_owned() + &head, rest)
    }

    /// Each argument at most once, in any order, and none of the required ones left out. `None` leaves them free.
    fn arguments(&self, number: usize, tool: &Tool, add: &mut impl FnMut(String)) -> Option<String> {
        let (root, syntax) = (&tool.parameters, self.markup.tools.syntax);
        let is_demanded = tool.strict || self.conversation.must_call();
        let values = self.values.filter(|_| is_demanded || self.conversation.checks_arguments)?;
        let is_json = matches!(syntax, Syntax::Json(_));
        // Unless a request demands it, a schema that lists no properties is not taken to forbid them.
        let listed = plain_properties(root).filter(|listed| is_demanded || !listed.properties.is_empty());
        let whole = Place::whole(&tool.name, root);
        let Some(Listed { pointer, schema, required, properties }) = listed else {
            if !is_json && keywords(root).any(|(key, value)| key != "type" && narrows(key, value) || key == "$ref") {
                values.note_relaxed(&tool.name, "#");
            }
            let mut object = root.clone();
            object["type"] = json!("object");
            return is_json.then(|| values.json(Place { schema: &object, ..whole }));
        };
        let is_enforced = |key| ["type", "properties", "required", "additionalProperties"].contains(&key);
        for (key, _) in
            keywords(schema).filter(|&(key, value)| (narrows(key, value) || key == "$ref") && !is_enforced(key))
        {
            values.note_relaxed(&tool.name, &below(pointer, key));
        }
        let (close, comma) = if is_json { (r#""}""#, r#"", ""#) } else { (r#""""#, "") };
        let rest = format!("rest{number}");
        let mut firsts = if required == 0 { vec![close.to_owned()] } else { Vec::new() };
        let mut nexts = vec![if required == 0 { close.into() } else { format!("{close} %if is_ones([0:{required}])") }];
        // A property whose schema is `false` may not be given.
        let may_come = |&(bit, (_, schema)): &(usize, (&str, &Value))| bit < required || *schema != false;
        for (bit, (key, schema)) in properties.into_iter().enumerate().filter(may_come) {
            let rule = format!("argument{number}_{bit}");
            let place = Place { schema, pointer: &below(&below(pointer, "properties"), key), ..whole };
            let (label, value) = match syntax {
                Syntax::Json(_) => (format!("{}: ", Value::from(key)), values.json(place)),
                Syntax::Tags(tags) => (tags.before_value(key), values.tagged(place, tags, &rule.to_uppercase(), add)),
            };
            add(format!("{rule}: {} ({value})", literal(&label)));
            firsts.push(format!("{rule} {rest}::{:#x}", 1u64 << bit));
            nexts.push(format!("{comma} {rule} {rest}::set_bit({bit}) %if bit_clear({bit})"));
        }
        if nexts.len() > 1 {
            add(format!("{rest}::_ : {}", nexts.join("\n | ")));
        }
        add(format!("arguments{number}: {}", firsts.join(" | ")));
        Some(format!("{} arguments{number}", if is_json { r#""{""# } else { "" }))
    }
}

fn keywords(schema: &Value) -> impl Iterator<Item = (&str, &Value)> {
    schema.as_object().into_iter().flatten().map(|(key, value)| (key.as_str(), value))
}

/// A schema that simply lists its properties.
struct Listed<'a> {
    pointer: &'a str,
    schema: &'a Value,
    /// So many of the properties are required, and they come first.
    required: usize,
    properties: Vec<(&'a str, &'a Value)>,
}

fn plain_properties(root: &Value) -> Option<Listed<'_>> {
    let walk = Walk::new(root);
    let (pointer, schema) = match walk.parts(root)[..] {
        [] => ("#", root),
        [only] if root.get("properties").is_none() && walk.parts(only).is_empty() => {
            (root["$ref"].as_str().unwrap_or("#/allOf/0"), only)
        }
        _ => return None,
    };
    let listed = schema["properties"].as_object();
    let takes_others = ["additionalProperties", "patternProperties"]
        .iter()
        .filter_map(|key| schema.get(key))
        .any(|others| others != false);
    if walk.branches(schema).is_some() || listed.is_none_or(|listed| listed.is_empty()) && takes_others {
        return None;
    }
    let required: Vec<_> = schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
    let mut properties: Vec<(&str, &Value)> = Vec::new();
    for key in required.iter().copied().chain(listed?.keys().map(String::as_str)) {
        if properties.iter().all(|&(known, _)| known != key) {
            properties.push((key, &schema["properties"][key]));
        }
        if properties.len() > MOST_ARGUMENTS {
            return None;
        }
    }
    let required = properties.iter().filter(|(key, _)| required.contains(key)).count();
    Some(Listed { pointer, schema, required, properties })
}
