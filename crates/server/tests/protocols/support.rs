use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use dewar_server::{Config, Service};
use serde_json::{Value, json};

use crate::scripted::{self, Line};

pub const CHAT: &str = "/v1/chat/completions";
pub const RESPONSES: &str = "/v1/responses";
pub const MESSAGES: &str = "/v1/messages";
pub const ROUTES: [&str; 3] = [CHAT, RESPONSES, MESSAGES];
pub const CONTEXT: usize = 4000;

#[derive(Default)]
struct Stage {
    reply: Option<String>,
    silence: Duration,
    prompt: String,
}

/// Its template writes calls as parameter tags, and opens the reasoning.
pub struct Server {
    url: String,
    stage: Arc<Mutex<Stage>>,
}

impl Server {
    pub fn saying(reply: &str) -> Self {
        Self::with(Config::default(), reply)
    }

    pub fn with(config: Config, reply: &str) -> Self {
        Self::start(config, reply, CONTEXT, |_| {})
    }

    pub fn set_up(reply: &str, context: usize, change: impl FnOnce(&mut Service)) -> Self {
        Self::start(Config::default(), reply, context, change)
    }

    fn start(config: Config, reply: &str, context: usize, change: impl FnOnce(&mut Service)) -> Self {
        let (fixtures, folder) =
            (Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures"), tempfile::tempdir().unwrap());
        for name in ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"] {
            std::fs::copy(fixtures.join("llama").join(name), folder.path().join(name)).unwrap();
        }
        std::fs::copy(fixtures.join("templates/parameters.jinja"), folder.path().join("chat_template.jinja")).unwrap();
        let stage = Arc::new(Mutex::new(Stage { reply: Some(reply.into()), ..Stage::default() }));
        let shared = stage.clone();
        let script = move |prompt, _: &[u32]| {
            let mut stage = shared.lock().unwrap();
            stage.prompt = prompt;
            Line { text: stage.reply.clone(), silence: stage.silence, pace: Duration::ZERO }
        };
        let mut service = scripted::service(folder.path(), context, Arc::new(script));
        change(&mut service);
        Self { url: format!("http://{}", scripted::serve(scripted::app(config, service))), stage }
    }

    pub fn say(&self, reply: Option<&str>, silence: Duration) {
        *self.stage.lock().unwrap() = Stage { reply: reply.map(Into::into), silence, ..Stage::default() };
    }

    pub fn exchange(&self, method: &str, route: &str, body: &str) -> ureq::http::Response<String> {
        let agent: ureq::Agent = ureq::Agent::config_builder().http_status_as_error(false).proxy(None).build().into();
        let query = if route.contains('?') { "" } else { "?beta=true" };
        let request = ureq::http::Request::builder().method(method).uri(format!("{}{route}{query}", self.url));
        let response = match body {
            "null" => agent.run(request.body(()).unwrap()),
            _ => agent.run(request.body(body).unwrap()),
        };
        response.unwrap().map(|mut body| body.read_to_string().unwrap())
    }

    pub fn send(&self, method: &str, route: &str, body: &Value) -> (u16, String) {
        let response = self.exchange(method, route, &body.to_string());
        (response.status().as_u16(), response.into_body())
    }

    pub fn last_prompt(&self) -> String {
        self.stage.lock().unwrap().prompt.clone()
    }

    #[track_caller]
    pub fn answer(&self, route: &str, body: &Value, status: u16) -> Value {
        let (found, text) = self.send("POST", route, body);
        assert_eq!(found, status, "{route} {body}: {text}");
        serde_json::from_str(&text).unwrap()
    }

    #[track_caller]
    pub fn post(&self, route: &str, body: &Value) -> Value {
        self.answer(route, body, 200)
    }

    /// The prompt that the request gives.
    #[track_caller]
    pub fn prompt(&self, route: &str, body: &Value) -> String {
        self.post(route, body);
        self.last_prompt()
    }

    #[track_caller]
    pub fn stream(&self, route: &str, body: &Value) -> Vec<Value> {
        let (status, text) = self.send("POST", route, &with(body, json!({"stream": true})));
        assert_eq!(status, 200, "{text}");
        let text = if route == CHAT { text.strip_suffix("data: [DONE]\n\n").unwrap() } else { &text };
        let event = |lines: &str| {
            let (name, data) = lines.split_once("data: ").unwrap();
            let data: Value = serde_json::from_str(data).unwrap();
            assert_eq!(name, data["type"].as_str().map_or(String::new(), |kind| format!("event: {kind}\n")));
            data
        };
        text.split_terminator("\n\n").map(event).collect()
    }
}

pub fn with(base: &Value, more: Value) -> Value {
    let mut merged = base.clone();
    merged.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    merged
}

pub fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub fn tagged(name: &str, key: &str, value: &str) -> String {
    format!("\n<tool_call>\n<function={name}>\n<parameter={key}>\n{value}\n</parameter>\n</function>\n</tool_call>")
}

/// The same question in each protocol, with thinking and one tool.
pub fn question(route: &str) -> Value {
    let schema = json!({"type": "object", "properties": {"path": {"type": "string"}, "line": {"type": "integer"}}});
    let (messages, function) =
        (json!([{"role": "user", "content": "Go"}]), json!({"name": "read", "parameters": schema}));
    match route {
        CHAT => json!({"messages": messages, "tools": [{"type": "function", "function": function}]}),
        RESPONSES => json!({"input": messages, "tools": [with(&function, json!({"type": "function"}))]}),
        _ => {
            json!({"messages": messages, "tools": [{"name": "read", "input_schema": schema}],
                "thinking": {"type": "adaptive"}})
        }
    }
}

pub fn limit(route: &str, tokens: usize) -> Value {
    json!({if route == RESPONSES { "max_output_tokens" } else { "max_tokens" }: tokens})
}

/// A reply's message, items or blocks.
pub fn output<'a>(route: &str, reply: &'a Value) -> &'a Value {
    match route {
        CHAT => &reply["choices"][0]["message"],
        RESPONSES => &reply["output"],
        _ => &reply["content"],
    }
}

/// The question again, with a reply and a result for each of its calls.
pub fn follow_up(route: &str, question: &Value, output: &Value) -> Value {
    let (mut next, results) =
        (question.clone(), list(if route == CHAT { &output["tool_calls"] } else { output }).iter());
    let history = next[if route == RESPONSES { "input" } else { "messages" }].as_array_mut().unwrap();
    match route {
        CHAT => {
            history.push(output.clone());
            history.extend(results.map(|call| json!({"role": "tool", "tool_call_id": call["id"], "content": "ok"})));
        }
        RESPONSES => {
            history.extend(list(output).to_vec());
            let calls = results.filter(|item| item["call_id"].is_string());
            history.extend(
                calls.map(|call| json!({"type": "function_call_output", "call_id": call["call_id"], "output": "ok"})),
            );
        }
        _ => {
            history.push(json!({"role": "assistant", "content": output}));
            let calls = results.filter(|block| block["type"] == "tool_use");
            let results = calls.map(|call| json!({"type": "tool_result", "tool_use_id": call["id"], "content": "ok"}));
            history.push(json!({"role": "user", "content": results.collect::<Value>()}));
        }
    }
    next
}

fn append(field: &mut Value, more: &Value) {
    if let Some(more) = more.as_str() {
        *field = json!(field.as_str().unwrap_or_default().to_owned() + more);
    }
}

/// What a client builds from the deltas, in the form of `output`.
pub fn assemble(route: &str, events: &[Value]) -> Value {
    let (mut message, mut items) = (json!({}), Vec::<Value>::new());
    for event in events {
        let (kind, delta) = (event["type"].as_str().unwrap_or_default(), &event["delta"]);
        let index = event["index"].as_u64().or(event["output_index"].as_u64()).unwrap_or(0) as usize;
        match kind.trim_start_matches("response.") {
            "" => {
                for (key, value) in event["choices"][0]["delta"].as_object().unwrap() {
                    for call in list(value) {
                        match items.get_mut(call["index"].as_u64().unwrap() as usize) {
                            Some(known) => append(&mut known["function"]["arguments"], &call["function"]["arguments"]),
                            None => items
                                .push(json!({"id": call["id"], "type": call["type"], "function": call["function"]})),
                        }
                    }
                    append(&mut message[key], value);
                }
            }
            "content_block_start" => items.push(event["content_block"].clone()),
            "content_block_delta" => {
                let (key, text) = delta.as_object().unwrap().iter().find(|(key, _)| *key != "type").unwrap();
                append(&mut items[index][key], text);
            }
            "content_block_stop" => {
                if let Some(text) = items[index].as_object_mut().unwrap().shift_remove("partial_json") {
                    items[index]["input"] = serde_json::from_str(text.as_str().unwrap()).unwrap();
                }
            }
            "output_item.added" => items.push(event["item"].clone()),
            "content_part.added" => items[index]["content"] = json!([event["part"]]),
            "reasoning_summary_part.added" => items[index]["summary"] = json!([event["part"]]),
            "output_text.delta" | "reasoning_text.delta" => append(&mut items[index]["content"][0]["text"], delta),
            "reasoning_summary_text.delta" => append(&mut items[index]["summary"][0]["text"], delta),
            "function_call_arguments.delta" => append(&mut items[index]["arguments"], delta),
            "custom_tool_call_input.delta" => append(&mut items[index]["input"], delta),
            "output_item.done" => {
                let late = event["item"]
                    .as_object()
                    .unwrap()
                    .iter()
                    .filter(|(key, _)| ["status", "encrypted_content"].contains(&key.as_str()));
                late.for_each(|(key, value)| items[index][key] = value.clone());
            }
            _ => {}
        }
    }
    if route != CHAT {
        return items.into();
    }
    if !items.is_empty() {
        message["tool_calls"] = items.into();
        message["content"] = json!(message["content"].as_str().filter(|text| !text.is_empty()));
    }
    message
}

/// Without the ids, which are new each time.
pub fn anonymous(value: &Value) -> Value {
    match value {
        Value::Array(items) => items.iter().map(anonymous).collect(),
        Value::Object(fields) => {
            let kept = fields.iter().filter(|(key, _)| *key != "id" && *key != "call_id");
            kept.map(|(key, value)| (key.clone(), anonymous(value))).collect()
        }
        _ => value.clone(),
    }
}
