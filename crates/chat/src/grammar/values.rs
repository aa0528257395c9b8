//! Grammars for the values that a schema allows. What llguidance cannot compile is relaxed, so no schema fails.

use serde_json::{Value, json};

use super::lark::{literal, text_without};
use crate::markup::tools::Tags;
use crate::schema::{Kinds, Walk, listed_values};

/// What is kept of a schema that does not compile: first its shape and bounds, and then its shape alone.
const SHAPE: [&str; 5] = ["type", "required", "enum", "const", "$ref"];
const BOUNDS: [&str; 8] =
    ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minLength", "maxLength", "minItems", "maxItems"];
/// Counting costs llguidance a state for each character, so a longer limit is left out.
const LONGEST_COUNTED: u64 = 4096;
/// llguidance recurses along references. With `COMPILER_STACK`, it has room for this many subschemas in a row.
const MOST_SUBSCHEMAS: usize = 4000;
pub const COMPILER_STACK: usize = 256 << 20;
const SCHEMA_MAPS: [&str; 3] = ["properties", "$defs", "definitions"];
const SCHEMA_LISTS: [&str; 4] = ["allOf", "anyOf", "oneOf", "prefixItems"];

pub struct Values<'a> {
    /// Whether a whole grammar compiles, and can take its first step.
    pub compiles: &'a dyn Fn(&str) -> bool,
}

impl Values<'_> {
    /// JSON as templates write it.
    pub fn options() -> Value {
        json!({
            "whitespace_flexible": false, "item_separator": ", ", "key_separator": ": ",
            "lenient": true, "coerce_one_of": true,
        })
    }

    /// A reply's whole text, which may be indented.
    pub fn document(&self, schema: &Value) -> String {
        let options = json!({"whitespace_pattern": r"[\x20\n\t]{1,40}", "lenient": true, "coerce_one_of": true});
        self.relaxed(schema, schema, options)
    }

    pub fn json(&self, root: &Value, schema: &Value) -> String {
        self.relaxed(root, schema, Self::options())
    }

    fn relaxed(&self, root: &Value, schema: &Value, options: Value) -> String {
        let rule = |mut schema: Value| {
            schema["x-guidance"] = options.clone();
            if objects(&schema) > MOST_SUBSCHEMAS {
                return None;
            }
            Some(format!("%json {schema}")).filter(|rule| (self.compiles)(&format!("start: {rule}")))
        };
        let types = || json!({"type": Walk::new(root).kinds(schema).names().collect::<Vec<_>>()});
        rule(standalone(root, schema))
            .or_else(|| rule(standalone(&shape(root, &BOUNDS), &shape(schema, &BOUNDS))))
            .or_else(|| rule(standalone(&shape(root, &[]), &shape(schema, &[]))))
            .or_else(|| rule(types()))
            .unwrap_or_else(|| format!("%json {}", json!({"x-guidance": options})))
    }

    /// A terminal for any value between tags, with the tag that ends it.
    pub fn any_tagged(tags: &Tags) -> String {
        let (text, end) = tagged_text(tags);
        format!("{text} {end}")
    }

    /// A value with the tag that ends it. It may `add` a terminal called `name`.
    pub fn tagged(
        &self,
        root: &Value,
        schema: &Value,
        tags: &Tags,
        name: &str,
        add: &mut impl FnMut(String),
    ) -> String {
        let (kinds, (text, end)) = (Walk::new(root).kinds(schema), tagged_text(tags));
        // Some models were taught Python's words.
        let words = [(Kinds::BOOLEAN, &["true", "false", "True", "False"][..]), (Kinds::NULL, &["null", "None"])];
        let words = words.iter().filter(|(kind, _)| kinds.has(*kind)).flat_map(|(_, words)| *words);
        if !kinds.has(Kinds::STRING) {
            let words = words.filter(|word| word.starts_with(char::is_uppercase) && listed_values(schema).is_none());
            let choices: Vec<_> =
                [self.json(root, schema)].into_iter().chain(words.map(|word| literal(word))).collect();
            return format!("({}) {end}", choices.join(" | "));
        }
        // The lexer cannot back out of a string, so all else that the value may be must be in the same terminal.
        let words: String = words.map(|word| format!(" | {}", literal(word))).collect();
        let terminal = |(root, schema): (&Value, &Value)| {
            let terminal = format!("{name}: (({text} & {}){words}) {end}", strings(&Walk::new(root), schema)?);
            (self.compiles)(&format!("start: {name}\n{terminal}")).then_some(terminal)
        };
        let is_mixed = [Kinds::NUMBER, Kinds::ARRAY, Kinds::OBJECT].into_iter().any(|kind| kinds.has(kind));
        let relaxed = || terminal((&shape(root, &BOUNDS), &shape(schema, &BOUNDS)));
        match if is_mixed { None } else { terminal((root, schema)).or_else(relaxed) } {
            Some(terminal) => {
                add(terminal);
                name.into()
            }
            None => "ANY_VALUE".into(),
        }
    }
}

/// Terminals for text that the parser takes for one value, and for what ends it.
fn tagged_text(tags: &Tags) -> (String, String) {
    (text_without(&[tags.value[1], tags.end]), literal(&tags.after_value()))
}

/// A terminal for the strings that a schema allows, or `None` for all.
fn strings<'a>(walk: &Walk<'a>, schema: &'a Value) -> Option<String> {
    let mut terms = Vec::new();
    if let Some(values) = listed_values(schema) {
        terms.push(values.iter().filter_map(Value::as_str).map(literal).collect::<Vec<_>>().join(" | "));
    }
    if let Some(pattern) = schema["pattern"].as_str() {
        terms.push(alternatives(pattern).map(searching).collect::<Vec<_>>().join(" | "));
    }
    let [least, most] =
        ["minLength", "maxLength"].map(|key| schema[key].as_u64().filter(|&bound| bound <= LONGEST_COUNTED));
    if least.or(most).is_some() {
        terms.push(format!(
            "/(?s:.{{{},{}}})/",
            least.unwrap_or(0),
            most.map_or(String::new(), |most| most.to_string())
        ));
    }
    if let Some(branches) = walk.branches(schema) {
        let stringy = branches.iter().filter(|branch| walk.kinds(branch).has(Kinds::STRING));
        let each: Option<Vec<_>> = stringy.map(|branch| strings(walk, branch)).collect();
        terms.extend(each.map(|each| each.join(" | ")));
    }
    terms.extend(walk.parts(schema).into_iter().filter_map(|part| strings(walk, part)));
    (!terms.is_empty()).then(|| format!("(({}))", terms.join(") & (")))
}

/// A pattern's outermost alternatives, each of which has anchors of its own.
fn alternatives(pattern: &str) -> impl Iterator<Item = &str> {
    let (mut depth, mut is_in_class, mut is_escaped) = (0, false, false);
    pattern.split(move |letter| {
        match letter {
            _ if std::mem::take(&mut is_escaped) => {}
            '\\' => is_escaped = true,
            '[' | ']' => is_in_class = letter == '[',
            _ if is_in_class => {}
            '(' => depth += 1,
            ')' => depth -= 1,
            _ => return letter == '|' && depth == 0,
        }
        false
    })
}

/// A terminal for the texts in which a pattern is found.
fn searching(pattern: &str) -> String {
    let (before, pattern) = pattern.strip_prefix('^').map_or(("(?s:.*)", pattern), |rest| ("", rest));
    let anchored = pattern.strip_suffix('$').filter(|rest| !rest.ends_with('\\'));
    let (pattern, after) = anchored.map_or((pattern, "(?s:.*)"), |rest| (rest, ""));
    format!("/{before}({}){after}/", llguidance::regex_to_lark(pattern, "dw"))
}

fn objects(value: &Value) -> usize {
    match value {
        Value::Object(fields) => 1 + fields.values().map(objects).sum::<usize>(),
        Value::Array(items) => items.iter().map(objects).sum(),
        _ => 0,
    }
}

/// A part of `root` as a schema of its own, in which references still lead where they did.
fn standalone(root: &Value, schema: &Value) -> Value {
    fn redirect(value: &mut Value) -> bool {
        match value {
            Value::Object(fields) => {
                fields.retain(|key, most| key != "maxLength" || most.as_u64() <= Some(LONGEST_COUNTED));
                fields.iter_mut().fold(false, |found, (key, value)| match value {
                    Value::String(path) if key == "$ref" && (path == "#" || path.starts_with("#/")) => {
                        path.insert_str(1, "/$defs/root");
                        true
                    }
                    _ => redirect(value) | found,
                })
            }
            Value::Array(items) => items.iter_mut().fold(false, |found, item| redirect(item) | found),
            _ => false,
        }
    }
    let moved = |schema: &Value| {
        let mut schema = if schema.is_null() { json!({}) } else { schema.clone() };
        schema.as_object_mut().into_iter().for_each(|fields| fields.retain(|key, _| key != "$id" && key != "$schema"));
        (redirect(&mut schema), schema)
    };
    match moved(schema) {
        (true, schema) => json!({"allOf": [schema], "$defs": {"root": moved(root).1}}),
        (false, schema) => json!({"allOf": [schema]}),
    }
}

/// Without what narrows a value, but for the keywords in `also`.
fn shape(schema: &Value, also: &[&str]) -> Value {
    let shape = |schema| shape(schema, also);
    let Value::Object(fields) = schema else { return schema.clone() };
    let kept = fields.iter().filter_map(|(key, value)| {
        let (holds_map, holds_list) = (SCHEMA_MAPS.contains(&key.as_str()), SCHEMA_LISTS.contains(&key.as_str()));
        let value = match value {
            Value::Object(each) if holds_map => each.iter().map(|(key, one)| (key.clone(), shape(one))).collect(),
            Value::Array(each) if holds_list => each.iter().map(shape).collect(),
            _ if key == "additionalProperties" && fields.contains_key("patternProperties") => return None,
            _ if key == "items" || key == "additionalProperties" => shape(value),
            _ => SHAPE.iter().chain(also).any(|kept| kept == key).then(|| value.clone())?,
        };
        Some((key.clone(), value))
    });
    kept.collect()
}
