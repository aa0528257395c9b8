//! Structured output: reads the format that a request demands, under any of the field names that servers use for it.

use dewar_chat::Format;
use serde_json::{Value, json};

use crate::Service;
use crate::error::Result;
use crate::fields::Fields;
use crate::limits::{FREE_BODY_BYTES, SCHEMA_DEPTH};

type Reader = fn(&Fields, &str) -> Result<Option<Format>>;

const AT_THE_TOP: &[(&str, Reader)] = &[
    ("response_format", typed),
    ("json_schema", json),
    ("guided_json", json),
    ("guided_choice", choice),
    ("regex", pattern),
    ("guided_regex", pattern),
    ("grammar", gbnf),
    ("guided_grammar", gbnf),
    ("ebnf", gbnf),
];
const IN_STRUCTURED_OUTPUTS: &[(&str, Reader)] =
    &[("json", json), ("json_object", any_object), ("choice", choice), ("regex", pattern), ("grammar", gbnf)];

/// `own` is what a field of the protocol's own has demanded.
pub fn read(service: &Service, fields: &Fields, own: Format) -> Result<Format> {
    let mut format = add(service, fields, AT_THE_TOP, own)?;
    if let Some(nested) = fields.object("structured_outputs")? {
        for key in ["structural_tag", "whitespace_pattern", "disable_any_whitespace", "disable_additional_properties"] {
            nested.unsupported(key, &[json!(false), json!("")])?;
        }
        format = add(service, &nested, IN_STRUCTURED_OUTPUTS, format)?;
    }
    Ok(format)
}

fn add(service: &Service, fields: &Fields, readers: &[(&str, Reader)], mut format: Format) -> Result<Format> {
    let is_any_object =
        |format: &Format| matches!(format, Format::Json(schema) if *schema == json!({"type": "object"}));
    for (key, reader) in readers.iter().filter(|(key, _)| fields.get(key).is_some_and(|value| value != "")) {
        format = match (format, reader(fields, key)?.unwrap_or_default()) {
            (known, new) if new == Format::Text || new == known => known,
            (Format::Text, new @ (Format::Text | Format::Json(_))) => new,
            (Format::Text, new) => {
                service.chat.guide_to(new.clone()).map_err(|cause| fields.invalid(key, cause))?;
                new
            }
            // Clients ask for JSON in one field, and give its schema in another.
            (known, new @ Format::Json(_)) if is_any_object(&known) => new,
            (known @ Format::Json(_), new) if is_any_object(&new) => known,
            _ => return Err(fields.invalid(key, "another field demands another format")),
        };
    }
    Ok(format)
}

/// An object with a `type`, as the vendors have it.
pub fn typed(fields: &Fields, key: &str) -> Result<Option<Format>> {
    let Some(format) = fields.object(key)?.filter(|format| format.keys().next().is_some()) else { return Ok(None) };
    Ok(Some(match format.required("type", Fields::text)? {
        "text" => Format::Text,
        "json_object" => Format::Json(schema(&format, "schema")?.unwrap_or_else(|| json!({"type": "object"}))),
        "json_schema" => Format::Json(format.object("json_schema")?.unwrap_or(format).required("schema", schema)?),
        _ => return Err(format.invalid("type", "must be text, json_object or json_schema")),
    }))
}

pub fn schema(fields: &Fields, key: &str) -> Result<Option<Value>> {
    let expected = format!("a JSON schema object, nested at most {SCHEMA_DEPTH} deep");
    fields.optional(key, &expected, |value| is_schema(value).then(|| value.clone()))
}

fn is_schema(value: &Value) -> bool {
    value.is_object() && depth(value) <= SCHEMA_DEPTH
}

fn depth(value: &Value) -> usize {
    match value {
        Value::Object(fields) => 1 + fields.values().map(depth).max().unwrap_or(0),
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}

/// A schema, or its text.
fn json(fields: &Fields, key: &str) -> Result<Option<Format>> {
    let Some(Value::String(text)) = fields.get(key) else { return Ok(schema(fields, key)?.map(Format::Json)) };
    let parsed = (text.len() <= FREE_BODY_BYTES).then(|| serde_json::from_str(text).ok()).flatten().filter(is_schema);
    let problem = || format!("must be a JSON schema object, or up to {} KiB of its text", FREE_BODY_BYTES >> 10);
    Ok(Some(Format::Json(parsed.ok_or_else(|| fields.invalid(key, problem()))?)))
}

fn any_object(fields: &Fields, key: &str) -> Result<Option<Format>> {
    Ok(fields.flag(key)?.then(|| Format::Json(json!({"type": "object"}))))
}

fn choice(fields: &Fields, key: &str) -> Result<Option<Format>> {
    let texts = |value: &Value| value.as_array()?.iter().map(|text| text.as_str().map(Into::into)).collect();
    let texts: Option<Vec<String>> = fields.optional(key, "a list of strings", texts)?;
    Ok(texts.filter(|texts| !texts.is_empty()).map(Format::OneOf))
}

fn pattern(fields: &Fields, key: &str) -> Result<Option<Format>> {
    Ok(fields.text(key)?.map(|pattern| Format::Pattern(pattern.into())))
}

fn gbnf(fields: &Fields, key: &str) -> Result<Option<Format>> {
    Ok(fields.text(key)?.map(|grammar| Format::Gbnf(grammar.into())))
}
