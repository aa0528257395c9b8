//! Where two runs part, and what may have caused it.

use serde::Serialize;
use serde_json::{Value, json};

use super::bundle::{Bundle, Case, Facts};

#[derive(Serialize)]
pub struct Difference {
    /// `prompt`, `token`, `logprob` or `message`.
    pub kind: &'static str,
    pub index: usize,
    pub recorded: Value,
    pub now: Value,
    /// The end of the text that both have.
    pub after: String,
}

#[derive(Serialize)]
pub struct Change {
    /// `model`, `engine` or `device`.
    pub part: &'static str,
    pub fact: String,
    pub recorded: String,
    pub now: String,
}

fn first_unequal<T: PartialEq>(a: &[T], b: &[T]) -> Option<usize> {
    (0..a.len().max(b.len())).find(|&index| a.get(index) != b.get(index))
}

impl Difference {
    /// A token that differs says more than the log-probabilities before it.
    pub fn between(old: &Case, new: &Case) -> Option<Self> {
        let make = |kind, index: usize, show: &dyn Fn(&Case) -> Value| {
            let after =
                if kind == "prompt" { String::new() } else { old.pieces[index.saturating_sub(8)..index].concat() };
            Self { kind, index, recorded: show(old), now: show(new), after }
        };
        if let Some(index) = first_unequal(&old.prompt_tokens, &new.prompt_tokens) {
            return Some(make("prompt", index, &|case| json!(case.prompt_tokens.get(index))));
        }
        let token = first_unequal(&old.tokens, &new.tokens).map(|index| ("token", index));
        let Some((kind, index)) = token.or(first_unequal(&old.logprobs, &new.logprobs).map(|index| ("logprob", index)))
        else {
            return (old.message != new.message).then(|| make("message", 0, &|case| case.message.clone()));
        };
        let describe = |case: &Case| {
            let token = |id| json!({"id": id, "text": case.pieces[index], "logprob": case.logprobs[index]});
            case.tokens.get(index).map_or(Value::Null, token)
        };
        Some(make(kind, index, &describe))
    }
}

impl std::fmt::Display for Difference {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Self { kind, index, recorded, now, after } = self;
        let show = |token: &Value| match token {
            Value::Null => "the end".into(),
            _ => format!("{} (id {}, log-probability {})", token["text"], token["id"], token["logprob"]),
        };
        match *kind {
            "prompt" => write!(out, "the prompt's token {index} was {recorded}, and is {now}"),
            "message" => write!(out, "the same tokens were read as {recorded}, and are read as {now}"),
            _ if after.is_empty() => write!(out, "token {index} was {}, and is {}", show(recorded), show(now)),
            _ => write!(out, "token {index}, after {after:?}, was {}, and is {}", show(recorded), show(now)),
        }
    }
}

impl Change {
    pub fn between(old: &Bundle, new: &Bundle) -> Vec<Self> {
        // The context matters only where a reply has filled it.
        let context = |bundle: &Bundle| Facts::from_iter(bundle.origin.settings.clone().remove_entry("context"));
        let is_full = |bundle: &Bundle| {
            let mut lengths =
                bundle.cases.iter().map(|case| (case.prompt_tokens.len() + case.tokens.len()).to_string());
            lengths.any(|len| bundle.origin.settings.get("context") == Some(&len))
        };
        let contexts = if is_full(old) || is_full(new) { [old, new].map(context) } else { Default::default() };
        let (old, new) = (&old.origin, &new.origin);
        let of = |(part, old, new): (&'static str, &Facts, &Facts)| -> Vec<Self> {
            let changed =
                old.iter().filter_map(|(fact, old)| Some((fact, old, new.get(fact).filter(|new| *new != old)?)));
            changed
                .map(|(fact, old, new)| Self { part, fact: fact.clone(), recorded: old.clone(), now: new.clone() })
                .collect()
        };
        let parts = [
            ("model", &old.model, &new.model),
            ("engine", &old.engine, &new.engine),
            ("engine", &contexts[0], &contexts[1]),
            ("device", &old.device, &new.device),
        ];
        parts.into_iter().flat_map(of).collect()
    }
}
