//! A schema as a list of parts that refer to each other by number, with only the keywords that llguidance enforces.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use crate::schema::{Walk, follow, listed_values};

const MAPS: [&str; 2] = ["properties", "patternProperties"];
/// Each holds a schema, or a list of them.
const HOLDERS: [&str; 7] =
    ["allOf", "anyOf", "oneOf", "prefixItems", "items", "additionalItems", "additionalProperties"];
pub const UNIONS: [&str; 2] = ["anyOf", "oneOf"];
const COUNTS: [&str; 6] = ["minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"];
const OTHERS: [&str; 11] = [
    "type",
    "required",
    "enum",
    "const",
    "pattern",
    "format",
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
];
/// They narrow a value, and llguidance has no grammar for them. Any further keyword is an annotation.
const UNENFORCED: [&str; 12] = [
    "not",
    "if",
    "uniqueItems",
    "contains",
    "propertyNames",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "unevaluatedItems",
    "unevaluatedProperties",
    "$dynamicRef",
    "$recursiveRef",
];
/// Counting costs llguidance a state for each character, so a longer limit is left out.
const LONGEST_COUNTED: u64 = 4096;
/// Its parser follows all branches at once, and would meet its limit in the middle of a reply.
const WIDEST_UNION: usize = 2000;
/// llguidance recurses along references. With `COMPILER_STACK`, it has room for this many subschemas in a row.
const MOST_IN_A_ROW: usize = 4000;
pub const COMPILER_STACK: usize = 256 << 20;
const PART: &str = "#/$defs/";

pub struct Part {
    /// Where the client's schema has it.
    pub pointer: String,
    pub schema: Value,
}

struct Flattener<'a, 'b> {
    root: &'a Value,
    /// The subschemas that have an `$id` or an `$anchor`.
    named: Option<HashMap<String, &'a Value>>,
    numbers: HashMap<&'a str, usize>,
    found: Vec<(String, &'a Value)>,
    relaxed: &'b mut Vec<String>,
}

/// `schema` first, which lies at `pointer` in `root`. The pointers of what is left out are added to `relaxed`.
pub fn parts(root: &Value, schema: &Value, pointer: &str, relaxed: &mut Vec<String>) -> Vec<Part> {
    let found = vec![(pointer.to_owned(), schema)];
    let (mut flattener, mut parts) = (Flattener { root, named: None, numbers: HashMap::new(), found, relaxed }, vec![]);
    while let Some((pointer, schema)) = flattener.found.get(parts.len()).cloned() {
        parts.push(Part { schema: flattener.copy(schema, &pointer), pointer });
    }
    parts
}

pub fn below(pointer: &str, key: &str) -> String {
    format!("{pointer}/{}", key.replace('~', "~0").replace('/', "~1"))
}

/// Whether a keyword rules out any value.
pub fn narrows(key: &str, value: &Value) -> bool {
    let is_known = [&MAPS[..], &HOLDERS, &COUNTS, &OTHERS, &UNENFORCED].iter().any(|keys| keys.contains(&key));
    match key {
        "uniqueItems" => *value == true,
        "propertyNames" if *value == json!({"type": "string"}) => false,
        "const" | "not" | "if" | "contains" => true,
        _ => is_known && *value != true && *value != json!({}),
    }
}

impl<'a> Flattener<'a, '_> {
    fn copy(&mut self, schema: &'a Value, pointer: &str) -> Value {
        let Value::Object(fields) = schema else {
            self.relaxed.extend((!schema.is_boolean() && !schema.is_null()).then(|| pointer.into()));
            return if schema.is_boolean() { schema.clone() } else { json!({}) };
        };
        let mut kept = Map::new();
        for (key, value) in fields {
            let here = below(pointer, key);
            match self.keyword(key, value, &here) {
                Some(value) => _ = kept.insert(key.clone(), value),
                None if key == "$ref" || narrows(key, value) => self.relaxed.push(here),
                None => {}
            }
        }
        // OpenAPI's way to allow a null.
        if schema["nullable"] == true && schema["type"].is_string() {
            kept["type"] = json!([schema["type"], "null"]);
        }
        kept.into()
    }

    fn keyword(&mut self, key: &str, value: &'a Value, here: &str) -> Option<Value> {
        let is_open = |branch: &&Value| listed_values(branch).is_none();
        Some(match value {
            Value::String(path) if key == "$ref" => format!("{PART}{}", self.number(path)?).into(),
            Value::Object(each) if MAPS.contains(&key) => {
                each.iter().map(|(name, one)| (name.clone(), self.copy(one, &below(here, name)))).collect()
            }
            Value::Array(each) if UNIONS.contains(&key) && each.iter().filter(is_open).count() > WIDEST_UNION => {
                self.relaxed.push(here.into());
                json!([types(self.root, &json!({key: each}))])
            }
            Value::Array(each) if HOLDERS.contains(&key) => {
                each.iter().enumerate().map(|(index, one)| self.copy(one, &format!("{here}/{index}"))).collect()
            }
            _ if HOLDERS.contains(&key) => self.copy(value, here),
            _ if COUNTS.contains(&key) => {
                let count = value.as_f64().filter(|count| count.fract() == 0.0 && *count >= 0.0)? as u64;
                (count <= LONGEST_COUNTED || !key.ends_with("Length")).then_some(count)?.into()
            }
            _ => OTHERS.contains(&key).then(|| value.clone())?,
        })
    }

    /// The number of the part that a reference leads to.
    fn number(&mut self, path: &'a str) -> Option<usize> {
        if let Some(&known) = self.numbers.get(path) {
            return Some(known);
        }
        let (root, own) = (self.root, self.root["$id"].as_str().and_then(|id| path.strip_prefix(id)).unwrap_or(path));
        let target = follow(root, own).or_else(|| self.named.get_or_insert_with(|| named(root)).get(own).copied())?;
        self.numbers.insert(path, self.found.len());
        self.found.push((own.to_owned(), target));
        Some(self.found.len() - 1)
    }
}

fn named(root: &Value) -> HashMap<String, &Value> {
    let (mut named, mut left) = (HashMap::from([(String::new(), root)]), vec![root]);
    while let Some(value) = left.pop() {
        let anchor = value["$anchor"].as_str().map(|anchor| format!("#{anchor}"));
        named.extend(anchor.into_iter().chain(value["$id"].as_str().map(Into::into)).map(|name| (name, value)));
        left.extend(value.as_array().into_iter().flatten().chain(value.as_object().into_iter().flat_map(Map::values)));
    }
    named
}

/// Each direct subschema, with its pointer from `schema`.
pub fn children(schema: &mut Value) -> Vec<(String, &mut Value)> {
    let mut found = Vec::new();
    for (key, value) in schema.as_object_mut().into_iter().flatten() {
        let here = below("", key);
        match value {
            _ if HOLDERS.contains(&key.as_str()) && !value.is_array() => found.push((here, value)),
            Value::Array(each) if HOLDERS.contains(&key.as_str()) => {
                found.extend(each.iter_mut().enumerate().map(|(index, one)| (format!("{here}/{index}"), one)));
            }
            Value::Object(each) if MAPS.contains(&key.as_str()) => {
                found.extend(each.iter_mut().map(|(name, one)| (below(&here, name), one)));
            }
            _ => {}
        }
    }
    found.retain(|(_, child)| child.is_object());
    found
}

pub fn without_references(schema: &Value) -> Value {
    fn cut(schema: &mut Value) {
        schema.as_object_mut().map(|fields| fields.shift_remove("$ref"));
        children(schema).into_iter().for_each(|(_, child)| cut(child));
    }
    let mut schema = schema.clone();
    cut(&mut schema);
    schema
}

/// One schema of `entry` and the parts that it leads to, and whether llguidance has the stack for that.
pub fn assemble(mut entry: Value, part: impl Fn(usize) -> Value) -> (Value, bool) {
    /// Returns its depth.
    fn visit(schema: &mut Value, wanted: &mut Vec<usize>) -> usize {
        wanted.extend(schema["$ref"].as_str().and_then(|path| path.strip_prefix(PART)?.parse::<usize>().ok()));
        1 + children(schema).into_iter().map(|(_, child)| visit(child, wanted)).max().unwrap_or(0)
    }
    let (mut wanted, mut parts) = (Vec::new(), Map::new());
    // A path through the references enters each part once at most.
    let mut longest_path = visit(&mut entry, &mut wanted);
    while let Some(number) = wanted.pop() {
        parts.entry(number.to_string()).or_insert_with(|| {
            let mut schema = part(number);
            longest_path += visit(&mut schema, &mut wanted);
            schema
        });
    }
    (json!({"allOf": [entry], "$defs": parts}), longest_path <= MOST_IN_A_ROW)
}

/// A schema for any value of the types that `schema` allows.
pub fn types(root: &Value, schema: &Value) -> Value {
    let names: Vec<_> = Walk::new(root).kinds(schema).names().collect();
    if names.is_empty() { json!({}) } else { json!({"type": names}) }
}
