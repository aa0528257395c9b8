//! Whether a running server has loaded its model as this command would have.

use dewar_hub::{Entry, Source};
use dewar_runtime::path_digest;
use serde_json::Value;

use crate::args::ModelArgs;

/// The first difference, in words that follow "the Dewar on port N". `status` is that of the model.
pub fn difference(args: &ModelArgs, status: &Value) -> Option<String> {
    let (typed, model, mut wanted) = (args.model.as_deref(), &status["model"], args.given.clone());
    if let Some(Ok(Source::Local(path))) = typed.map(Source::parse)
        && model["options"]["model"] != path_digest(&path)
    {
        return Some("has another model of that name".into());
    }
    let bits = typed.filter(|typed| !typed.exists()).and_then(|typed| Entry::aliased(&typed.to_string_lossy())?.bits);
    bits.into_iter().for_each(|bits| _ = wanted.entry("quant".into()).or_insert(format!("{bits}bit")));
    let is_met = |name: &str, value: &String| match name {
        "context" => model["context"].as_u64() == args.context.map(|tokens| tokens as u64),
        _ if model["options"][name] == **value => true,
        "threads" => status["device"]["threads"].as_u64() == args.threads.map(|count| count as u64),
        "device" => value == "auto" || status["device"]["name"] == **value,
        "engine" => status["engine"]["name"] == **value,
        _ => false,
    };
    let (name, _) = wanted.iter().find(|(name, value)| !is_met(name, value))?;
    Some(format!("was not started with this --{name}"))
}
