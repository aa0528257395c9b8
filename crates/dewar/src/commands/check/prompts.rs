//! The requests that a bundle is recorded from.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value, json};

/// Each is a Chat or a Completions request, with a name.
pub type Prompts = Vec<(String, Map<String, Value>)>;

pub fn built_in() -> Prompts {
    let mut requests: Vec<Value> = serde_json::from_str(include_str!("prompts.json")).expect("it is valid");
    // Long enough for several steps, and for attention to merge its spans.
    requests.push(json!({"name": "long", "messages": [{"role": "user", "content": dewar_bench::EDIT_PROMPTS}]}));
    let without_thinking = json!({"enable_thinking": false});
    requests.iter_mut().skip(1).for_each(|request| request["chat_template_kwargs"] = without_thinking.clone());
    completed(requests).expect("they are valid")
}

pub fn read(path: &Path) -> Result<Prompts> {
    let text = super::read_text(path)?;
    let is_json =
        path.extension().is_some_and(|end| ["json", "jsonl"].iter().any(|known| end.eq_ignore_ascii_case(known)));
    let requests = if is_json {
        let values = serde_json::Deserializer::from_str(&text).into_iter().collect::<Result<Vec<Value>, _>>();
        let values = values.with_context(|| format!("{} is not valid JSON", path.display()))?;
        values.into_iter().flat_map(|value| value.as_array().cloned().unwrap_or_else(|| vec![value])).collect()
    } else {
        let lines: Vec<_> = text.lines().collect();
        let texts = lines.split(|line| line.trim() == "---").map(|lines| lines.join("\n").trim().to_owned());
        texts.filter(|text| !text.is_empty()).map(Value::String).collect()
    };
    completed(requests).with_context(|| path.display().to_string())
}

/// With all that decides the answer written out, so that no later default can change it.
fn completed(requests: Vec<Value>) -> Result<Prompts> {
    ensure!(!requests.is_empty(), "there is no prompt in it");
    let complete = |(number, request): (usize, Value)| {
        let request =
            if request.is_string() { json!({"messages": [{"role": "user", "content": request}]}) } else { request };
        let has_prompt = |fields: &&Map<_, _>| fields.contains_key("messages") || fields.contains_key("prompt");
        let request = request.as_object().filter(has_prompt);
        let mut request =
            request.with_context(|| format!("prompt {number} has neither `messages` nor `prompt`"))?.clone();
        request.retain(|key, value| !(value.is_null() || key == "seed" && *value == -1 || key.starts_with("stream")));
        let is_plain =
            request.get("n").is_none_or(|n| *n == 1) && request.get("echo").is_none_or(|echo| *echo == false);
        let is_batch = request.get("prompt").is_some_and(|prompt| !prompt[1].is_null() && !prompt[1].is_number());
        ensure!(is_plain && !is_batch, "prompt {number} must have one choice, and no `echo`");
        for (key, value) in [("temperature", 0), ("seed", 1), ("max_tokens", 64)] {
            request.entry(key).or_insert(value.into());
        }
        let name = request.remove("name").and_then(|name| name.as_str().map(String::from));
        Ok((name.unwrap_or_else(|| number.to_string()), request))
    };
    (1..).zip(requests).map(complete).collect()
}

/// For a model without a chat template.
pub fn as_plain_texts(prompts: &mut Prompts) {
    for (_, request) in prompts {
        let Some(Value::Array(messages)) = request.remove("messages") else { continue };
        let texts: Vec<_> = messages.iter().filter_map(|message| message["content"].as_str()).collect();
        request.insert("prompt".into(), texts.join("\n\n").into());
        request.retain(|key, _| key != "tools" && key != "response_format");
    }
}
