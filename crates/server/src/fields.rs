//! Reads a request's JSON, so that every complaint names its field. A null counts as a missing field.

use std::ops::RangeInclusive;

use serde_json::{Map, Value};

use crate::error::{ApiError, Result};

pub struct Fields<'a> {
    /// What comes before a key in its full name, such as `messages[2].`.
    path: String,
    values: &'a Map<String, Value>,
}

impl<'a> Fields<'a> {
    pub fn root(values: &'a Map<String, Value>) -> Self {
        Self { path: String::new(), values }
    }

    pub fn invalid(&self, key: &str, problem: impl std::fmt::Display) -> ApiError {
        ApiError::invalid(&format!("{}{key}", self.path), problem)
    }

    pub fn keys(&self) -> impl Iterator<Item = &'a str> {
        self.values.keys().map(String::as_str)
    }

    pub fn to_value(&self) -> Value {
        self.values.clone().into()
    }

    pub fn get(&self, key: &str) -> Option<&'a Value> {
        self.values.get(key).filter(|value| !value.is_null())
    }

    pub fn optional<T>(
        &self,
        key: &str,
        expected: &str,
        convert: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let convert = |value| convert(value).ok_or_else(|| self.invalid(key, format!("must be {expected}")));
        self.get(key).map(convert).transpose()
    }

    pub fn required<T>(&self, key: &str, getter: fn(&Self, &str) -> Result<Option<T>>) -> Result<T> {
        getter(self, key)?.ok_or_else(|| self.invalid(key, "is required"))
    }

    pub fn flag(&self, key: &str) -> Result<bool> {
        self.flag_or(key, false)
    }

    pub fn flag_or(&self, key: &str, default: bool) -> Result<bool> {
        Ok(self.optional(key, "true or false", Value::as_bool)?.unwrap_or(default))
    }

    pub fn text(&self, key: &str) -> Result<Option<&'a str>> {
        self.optional(key, "a string", Value::as_str)
    }

    pub fn number(&self, key: &str, range: RangeInclusive<f64>) -> Result<Option<f32>> {
        self.optional(key, &format!("a number from {} to {}", range.start(), range.end()), |value| {
            value.as_f64().filter(|number| range.contains(number)).map(|number| number as f32)
        })
    }

    pub fn count(&self, key: &str, most: usize) -> Result<Option<usize>> {
        self.optional(key, &format!("a whole number from 0 to {most}"), |value| {
            whole(value).filter(|&count| count <= most)
        })
    }

    pub fn nested(&self, name: &str, value: &'a Value) -> Result<Self> {
        let values = value.as_object().ok_or_else(|| self.invalid(name, "must be an object"))?;
        Ok(Self { path: format!("{}{name}.", self.path), values })
    }

    pub fn object(&self, key: &str) -> Result<Option<Self>> {
        self.get(key).map(|value| self.nested(key, value)).transpose()
    }

    pub fn objects(&self, key: &str) -> Result<Option<Vec<Self>>> {
        let item = |(index, value)| self.nested(&format!("{key}[{index}]"), value);
        self.optional(key, "a list", Value::as_array)?
            .map(|list| list.iter().enumerate().map(item).collect())
            .transpose()
    }

    /// Refuses a field that would change the answer if it were honoured, unless its value asks for nothing.
    pub fn unsupported(&self, key: &str, harmless: &[Value]) -> Result<()> {
        let is_equal = |a: &Value, b: &Value| a == b || a.is_number() && a.as_f64() == b.as_f64();
        self.unsupported_unless(key, |value| harmless.iter().any(|harmless| is_equal(value, harmless)))
    }

    pub fn unsupported_unless(&self, key: &str, is_harmless: impl Fn(&Value) -> bool) -> Result<()> {
        match self.get(key) {
            Some(value) if !is_harmless(value) => Err(self.invalid(key, "this value is not supported")),
            _ => Ok(()),
        }
    }
}

/// A whole number, also if it is written as `6.0` or `1e3`.
pub fn whole<T: TryFrom<i128>>(value: &Value) -> Option<T> {
    let number = value.as_number()?;
    let written_as_float = || number.as_f64().filter(|float| float.fract() == 0.0).map(|float| float as i128);
    number.as_i128().or_else(written_as_float)?.try_into().ok()
}
