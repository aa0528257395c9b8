//! Takes out of a schema just what llguidance cannot compile, which is found by trial.

use std::cell::Cell;

use serde_json::{Map, Value, json};

use super::flat::{self, Part, UNIONS, assemble, below, children, types, without_references};

/// The trials for all of a request's faulty schemas. One of `TRIAL_BYTES` counts twice.
pub const TRIALS: usize = 4000;
const TRIAL_BYTES: usize = 4 << 10;
/// So many subschemas are tried together before any is tried alone.
const TOGETHER: usize = 32;
/// A union with more branches may compile and still be too much to follow, so its own first step is tried.
const NARROW_UNION: usize = 32;
/// After so many parts have been cut off one by one, all later ones go together.
const MOST_CUTS: usize = 8;
/// Where keywords conflict, these are kept first.
const FOREMOST: [&str; 7] = ["type", "enum", "const", "properties", "patternProperties", "prefixItems", "required"];
/// Pairs of keywords in which the second must go if the first does, or it would reject more than before.
const LEANING: [(&str, &str); 4] = [
    ("properties", "additionalProperties"),
    ("patternProperties", "additionalProperties"),
    ("prefixItems", "items"),
    ("items", "additionalItems"),
];

pub struct Relaxer<'a> {
    /// Whether a schema compiles, and can take its first step.
    pub compiles: &'a dyn Fn(&Value) -> bool,
    pub trials_left: &'a Cell<usize>,
    /// The pointers of what was taken out.
    pub relaxed: Vec<String>,
}

impl Relaxer<'_> {
    /// `schema`, which lies at `pointer` in `root`, as one that stands alone and compiles.
    pub fn enforceable(&mut self, root: &Value, schema: &Value, pointer: &str) -> Value {
        let mut parts = flat::parts(root, schema, pointer, &mut self.relaxed);
        let (whole, has_room) = join(&parts[0].schema, &parts);
        let is_sound = has_room && (self.compiles)(&whole);
        if !is_sound {
            self.relax_each(parts.iter_mut().map(|Part { pointer, schema }| (pointer.clone(), schema)).collect());
        }
        let before = self.relaxed.len();
        for number in 0..parts.len() {
            let mut schema = parts[number].schema.clone();
            self.narrow_unions(&mut schema, &parts[number].pointer, &parts);
            parts[number].schema = schema;
        }
        if is_sound && self.relaxed.len() == before { whole } else { self.cut_references(&parts) }
    }

    fn passes(&self, (schema, has_room): (Value, bool)) -> bool {
        let left = self.trials_left.get();
        self.trials_left.set(left.saturating_sub(1 + schema.to_string().len() / TRIAL_BYTES));
        has_room && left > 0 && (self.compiles)(&schema)
    }

    /// Tries a schema without its references, so that a fault is not blamed on every schema that refers to it.
    fn passes_alone(&self, schema: &Value) -> bool {
        self.trials_left.get() > 0 && self.passes((without_references(schema), true))
    }

    fn relax_each(&mut self, mut schemas: Vec<(String, &mut Value)>) {
        for some in schemas.chunks_mut(TOGETHER) {
            let items: Vec<_> = some.iter().map(|(_, schema)| &**schema).collect();
            let all = json!({"type": "array", "minItems": items.len(), "prefixItems": items});
            if some.len() == 1 || !self.passes_alone(&all) {
                some.iter_mut().for_each(|(pointer, schema)| self.relax(schema, pointer));
            }
        }
    }

    /// Relaxes a schema until it compiles, from the leaves up.
    fn relax(&mut self, schema: &mut Value, pointer: &str) {
        if self.passes_alone(schema) {
            return;
        }
        if self.trials_left.get() == 0 || !schema.is_object() {
            *schema = types(schema, schema);
            return self.relaxed.push(pointer.into());
        }
        self.relax_each(
            children(schema).into_iter().map(|(path, child)| (format!("{pointer}{path}"), child)).collect(),
        );
        if !self.passes_alone(schema) {
            self.drop_keywords(schema, pointer);
        }
    }

    /// Keeps each keyword that compiles beside those before it.
    fn drop_keywords(&mut self, schema: &mut Value, pointer: &str) {
        let mut keys: Vec<_> = schema.as_object().into_iter().flat_map(Map::keys).map(String::as_str).collect();
        keys.sort_by_key(|key| FOREMOST.iter().position(|first| first == key).unwrap_or(FOREMOST.len()));
        let (mut kept, mut dropped) = (types(schema, schema), Vec::new());
        for key in keys {
            let mut more = kept.clone();
            more[key] = schema[key].clone();
            let has_support = LEANING.iter().all(|(support, leaning)| *leaning != key || !dropped.contains(support));
            if has_support && self.passes_alone(&more) {
                kept = more;
            } else {
                dropped.push(key);
                self.relaxed.push(below(pointer, key));
            }
        }
        *schema = kept;
    }

    fn narrow_unions(&mut self, schema: &mut Value, pointer: &str, parts: &[Part]) {
        for (path, child) in children(schema) {
            self.narrow_unions(child, &format!("{pointer}{path}"), parts);
        }
        for key in UNIONS {
            let is_wide = schema[key].as_array().is_some_and(|branches| branches.len() > NARROW_UNION);
            if is_wide && !self.passes(join(&json!({key: schema[key]}), parts)) {
                let (whole, _) = join(&json!({key: schema[key]}), parts);
                schema[key] = json!([types(&whole, &whole)]);
                self.relaxed.push(below(pointer, key));
            }
        }
    }

    /// Each part compiles alone by now. Those that are too far down a chain, or that conflict, are cut off.
    fn cut_references(&mut self, parts: &[Part]) -> Value {
        let with = |cuts: &[usize], kept: usize| {
            let is_kept = |number| number < kept && !cuts.contains(&number);
            assemble(parts[0].schema.clone(), |at| if is_kept(at) { parts[at].schema.clone() } else { json!({}) })
        };
        let (mut cuts, mut kept, numbers) = (Vec::new(), parts.len(), Vec::from_iter(1..parts.len()));
        while kept > 1 && !self.passes(with(&cuts, kept)) {
            let culprit = 1 + numbers.partition_point(|&number| self.passes(with(&cuts, number + 1)));
            if cuts.len() == MOST_CUTS || cuts.contains(&culprit) || culprit == parts.len() {
                kept = culprit.min(parts.len() - 1);
                self.relaxed.extend(parts[kept..].iter().map(|part| part.pointer.clone()));
                break;
            }
            cuts.push(culprit);
            self.relaxed.push(parts[culprit].pointer.clone());
        }
        let (whole, has_room) = with(&cuts, kept);
        if has_room && (self.compiles)(&whole) {
            return whole;
        }
        self.relaxed.push(parts[0].pointer.clone());
        types(&whole, &whole)
    }
}

fn join(entry: &Value, parts: &[Part]) -> (Value, bool) {
    assemble(entry.clone(), |number| parts[number].schema.clone())
}
