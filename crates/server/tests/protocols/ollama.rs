//! What only Ollama's API has.

use std::time::Duration;

use serde_json::{Value, json};

use crate::support::*;

const OLLAMA: &str = "/api/chat";

fn lines(server: &Server, route: &str, body: &Value) -> Vec<Value> {
    let (_, text) = server.send("POST", route, &with(body, json!({"model": "scripted"})));
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn thinking_is_apart_and_each_call_comes_whole() {
    let server = Server::saying(&format!("Hm</think>So{}{}", tagged("read", "path", "a"), tagged("read", "line", "7")));
    let streamed = lines(&server, OLLAMA, &question(CHAT));
    let [whole] = &lines(&server, OLLAMA, &with(&question(CHAT), json!({"stream": false})))[..] else { panic!() };
    for lines in [&streamed[..], std::slice::from_ref(whole)] {
        let text = |key| String::from_iter(lines.iter().filter_map(|line| line["message"][key].as_str()));
        let calls =
            lines.iter().flat_map(|line| list(&line["message"]["tool_calls"])).map(|call| call["function"].clone());
        let call = |index, arguments| json!({"index": index, "name": "read", "arguments": arguments});
        assert_eq!([text("thinking"), text("content")], ["Hm", "So"]);
        assert_eq!(Vec::from_iter(calls), [call(0, json!({"path": "a"})), call(1, json!({"line": 7}))]);
        assert!(
            lines
                .iter()
                .rev()
                .enumerate()
                .all(|(back, line)| line["done"] == (back == 0) && line["message"]["content"].is_string())
        );
        assert_eq!(lines[lines.len() - 1]["done_reason"], "stop");
    }
}

#[test]
fn a_history_without_ids_gives_the_prompt_of_chat_completions() {
    let server = Server::saying("</think>Done");
    let call = |name| json!({"id": name, "type": "function", "function": {"name": name, "arguments": {"path": "a"}}});
    let history = |calls: Value, keys: [&str; 2]| {
        let result = |name: &str| json!({"role": "tool", keys[0]: name, "content": name.to_uppercase()});
        let turn = json!({"role": "assistant", "content": "", keys[1]: "Hm", "tool_calls": calls});
        with(
            &question(CHAT),
            json!({"messages": [{"role": "user", "content": "Go"}, turn, result("list"), result("read")]}),
        )
    };
    let expected = server.prompt(CHAT, &history(json!([call("read"), call("list")]), ["tool_call_id", "reasoning"]));
    let bare = ["read", "list"].map(|name| json!({"function": call(name)["function"]}));
    lines(&server, OLLAMA, &history(json!(bare), ["tool_name", "thinking"]));
    assert_eq!(server.last_prompt(), expected);
}

#[test]
fn generate_goes_on_from_its_context() {
    let server = Server::saying("Yes");
    let body = json!({"prompt": "Go", "think": false, "stream": false});
    let (first, prompt) = (lines(&server, "/api/generate", &body).remove(0), server.last_prompt());
    lines(&server, "/api/generate", &with(&body, json!({"context": first["context"]})));
    assert_eq!((&first["response"], server.last_prompt()), (&json!("Yes"), format!("{prompt}Yes<|im_end|>{prompt}")));
    lines(&server, "/api/generate", &with(&body, json!({"raw": true})));
    assert_eq!(server.last_prompt(), "Go");
}

#[test]
fn errors_are_strings_and_nothing_is_cut_or_ignored() {
    let server = Server::saying("");
    let long = json!([{"role": "user", "content": "word ".repeat(CONTEXT)}]);
    for (more, status, expected) in [
        (json!({"model": "other"}), 404, "model 'other' not found"),
        (json!({"messages": long, "options": {"num_ctx": 99_999}}), 400, "prompt is too long"),
        (json!({"options": {"mirostat": 2}}), 400, "`options.mirostat`"),
        (json!({"template": "{{ .Prompt }}"}), 400, "`template`"),
        (json!({"keep_alive": "soon"}), 400, "`keep_alive`"),
    ] {
        let error = server.answer(OLLAMA, &with(&with(&question(CHAT), json!({"model": "scripted"})), more), status);
        assert!(error["error"].as_str().unwrap().contains(expected), "{error}");
    }
    server.say(None, Duration::ZERO);
    assert!(lines(&server, OLLAMA, &question(CHAT)).pop().unwrap()["error"].is_string());
}
