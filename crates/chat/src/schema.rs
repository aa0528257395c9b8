//! What a JSON schema says of a value's type, through references and unions.

use std::cell::Cell;

use serde_json::Value;

/// The most subschemas that one question visits. References may loop, or branch without end.
const VISITS: usize = 256;

/// Python's literals, which some models were trained to write in tool calls.
pub const PYTHON_WORDS: [(Kinds, &str); 3] =
    [(Kinds::BOOLEAN, "True"), (Kinds::BOOLEAN, "False"), (Kinds::NULL, "None")];

/// A set of JSON types.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kinds(u8);

impl Kinds {
    pub const STRING: Self = Self(1);
    pub const NUMBER: Self = Self(2);
    pub const BOOLEAN: Self = Self(4);
    pub const NULL: Self = Self(8);
    pub const ARRAY: Self = Self(16);
    pub const OBJECT: Self = Self(32);
    pub const ALL: Self = Self(63);
    const NAMES: [(&str, Self); 7] = [
        ("string", Self::STRING),
        ("number", Self::NUMBER),
        ("integer", Self::NUMBER),
        ("boolean", Self::BOOLEAN),
        ("null", Self::NULL),
        ("array", Self::ARRAY),
        ("object", Self::OBJECT),
    ];

    pub fn of(value: &Value) -> Self {
        match value {
            Value::String(_) => Self::STRING,
            Value::Number(_) => Self::NUMBER,
            Value::Bool(_) => Self::BOOLEAN,
            Value::Null => Self::NULL,
            Value::Array(_) => Self::ARRAY,
            Value::Object(_) => Self::OBJECT,
        }
    }

    pub fn has(self, kind: Self) -> bool {
        self.0 & kind.0 != 0
    }

    /// Whether it has strings, and not merely because it has everything.
    pub fn names_strings(self) -> bool {
        self.has(Self::STRING) && self != Self::ALL
    }

    pub fn names(self) -> impl Iterator<Item = &'static str> {
        Self::NAMES.into_iter().filter(move |&(_, kind)| self.has(kind)).map(|(name, _)| name)
    }

    fn union(kinds: impl Iterator<Item = Self>) -> Self {
        Self(kinds.fold(0, |all, kinds| all | kinds.0))
    }
}

/// One traversal of a tool's schema, with a bounded number of visits.
pub struct Walk<'a> {
    root: &'a Value,
    visits: Cell<usize>,
    /// The one string that is asked about, if not all are.
    text: Option<&'a str>,
}

impl<'a> Walk<'a> {
    pub fn new(root: &'a Value) -> Self {
        Self { root, visits: Cell::new(0), text: None }
    }

    /// One whose kinds have strings only if `text` is sure to be among them.
    pub fn for_text(root: &'a Value, text: &'a str) -> Self {
        Self { text: Some(text), ..Self::new(root) }
    }

    fn may_refuse_text(&self, schema: &Value) -> bool {
        self.text.is_some_and(|text| {
            let length = |key, default| schema[key].as_f64().unwrap_or(default);
            !(length("minLength", 0.0)..=length("maxLength", f64::MAX)).contains(&(text.len() as f64))
                || listed_values(schema).is_some_and(|values| values.iter().all(|value| value != text))
                || schema["pattern"].is_string()
                || schema["format"].is_string()
        })
    }

    fn visit(&self) -> bool {
        self.visits.replace(self.visits.get() + 1) < VISITS
    }

    /// The schemas that a value must also match.
    pub fn parts(&self, schema: &'a Value) -> Vec<&'a Value> {
        let target = schema["$ref"].as_str().and_then(|path| follow(self.root, path));
        target.into_iter().chain(schema["allOf"].as_array().into_iter().flatten()).filter(|_| self.visit()).collect()
    }

    /// The schemas of which a value must match one.
    pub fn branches(&self, schema: &'a Value) -> Option<&'a [Value]> {
        schema["anyOf"].as_array().or(schema["oneOf"].as_array()).filter(|_| self.visit()).map(Vec::as_slice)
    }

    pub fn kinds(&self, schema: &'a Value) -> Kinds {
        let named =
            |name: &Value| Kinds::NAMES.iter().find(|entry| name == entry.0).map_or(Kinds::ALL, |entry| entry.1);
        let typed = match &schema["type"] {
            Value::Array(names) => Kinds::union(names.iter().map(named)),
            name if schema["nullable"] == true => Kinds::union([named(name), Kinds::NULL].into_iter()),
            name => named(name),
        };
        let listed = listed_values(schema).map(|values| Kinds::union(values.iter().map(Kinds::of)));
        let branched = self.branches(schema).map(|branches| Kinds::union(branches.iter().map(|one| self.kinds(one))));
        let parts = self.parts(schema).into_iter().map(|part| self.kinds(part));
        let typed = Kinds(typed.0 & !if self.may_refuse_text(schema) { Kinds::STRING.0 } else { 0 });
        Kinds(listed.into_iter().chain(branched).chain(parts).fold(typed.0, |all, kinds| all & kinds.0))
    }

    /// What the object that `schema` describes may hold under `key`.
    pub fn property_kinds(&self, schema: &'a Value, key: &str) -> Option<Kinds> {
        if let Some(property) = schema["properties"].get(key) {
            return Some(self.kinds(property));
        }
        let inner = self.parts(schema).into_iter().chain(self.branches(schema).into_iter().flatten());
        let found: Vec<_> = inner.filter_map(|inner| self.property_kinds(inner, key)).collect();
        match &schema["additionalProperties"] {
            _ if !found.is_empty() => Some(Kinds::union(found.into_iter())),
            others => others.is_object().then(|| self.kinds(others)),
        }
    }
}

/// Where a reference within the schema leads. It is a URI's fragment, and so percent-encoded.
pub fn follow<'a>(root: &'a Value, reference: &str) -> Option<&'a Value> {
    let pointer = reference.strip_prefix('#')?;
    root.pointer(&percent_encoding::percent_decode_str(pointer).decode_utf8_lossy()).or_else(|| root.pointer(pointer))
}

/// Those of `const` or `enum`.
pub fn listed_values(schema: &Value) -> Option<&[Value]> {
    schema.get("const").map(std::slice::from_ref).or(schema["enum"].as_array().map(Vec::as_slice))
}
