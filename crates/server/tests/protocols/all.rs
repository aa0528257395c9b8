//! What holds in every protocol.

use std::time::Duration;

use dewar_server::Config;
use serde_json::{Value, json};

use crate::support::*;

fn full_reply() -> String {
    format!("Hm.\n</think>\n\nLook.{}{}", tagged("read", "path", "12"), tagged("read", "line", "12"))
}

#[test]
fn a_reply_has_its_protocols_shape() {
    let server = Server::saying(&full_reply());
    let [chat, response, message] = ROUTES.map(|route| server.post(route, &question(route)));
    let [path, line] = [r#"{"path":"12"}"#, r#"{"line":12}"#];
    let calls = [path, line].map(|text| json!({"type": "function", "function": {"name": "read", "arguments": text}}));
    assert_eq!(
        anonymous(output(CHAT, &chat)),
        json!({"role": "assistant", "reasoning_content": "Hm.", "content": "Look.", "tool_calls": calls})
    );
    let items = list(&response["output"]);
    assert_eq!([&items[0]["content"][0]["text"], &items[1]["content"][0]["text"]], ["Hm.", "Look."]);
    assert_eq!([&items[2]["arguments"], &items[3]["arguments"]], [path, line]);
    let call = |input| json!({"type": "tool_use", "name": "read", "input": input});
    assert_eq!(
        anonymous(&message["content"]),
        json!([
            {"type": "thinking", "thinking": "Hm.", "signature": "dewar.1.SG0u"},
            {"type": "text", "text": "Look."}, call(json!({"path": "12"})), call(json!({"line": 12})),
        ])
    );
    let endings = [&chat["choices"][0]["finish_reason"], &response["status"], &message["stop_reason"]];
    assert_eq!(endings, ["tool_calls", "completed", "tool_use"]);

    let (prompt, usage) = (&chat["usage"]["prompt_tokens"], &message["usage"]);
    assert_eq!(*prompt, usage["input_tokens"].as_u64().unwrap() + usage["cache_read_input_tokens"].as_u64().unwrap());
    assert_eq!(*prompt, response["usage"]["input_tokens"]);
    assert_eq!(*prompt, server.post("/v1/messages/count_tokens", &question(MESSAGES))["input_tokens"]);
}

#[test]
fn a_replayed_reply_gives_the_tokens_that_were_generated() {
    let server = Server::saying(&full_reply());
    let first = server.prompt(CHAT, &question(CHAT));
    let result = "<|im_start|>tool\nok<|im_end|>\n";
    let expected = format!("{first}{}<|im_end|>\n{result}{result}<|im_start|>assistant\n<think>\n", full_reply());
    for route in ROUTES {
        let next = follow_up(route, &question(route), output(route, &server.post(route, &question(route))));
        assert_eq!(server.prompt(route, &next), expected, "{route}");
    }
}

#[test]
fn any_output_streams_as_it_is_answered_whole_and_is_accepted_back() {
    let (server, mut rng, call) = (Server::saying(""), fastrand::Rng::with_seed(8), tagged("read", "path", "灯 \"x\""));
    let words = [
        "</think>",
        "a ",
        "\n",
        "🦀",
        &call,
        &call[..45],
        "<tool_call>",
        "</parameter>",
        "<parameter=line>",
        "[",
        "\\",
    ];
    for _ in 0..120 {
        let reply: String = (0..rng.usize(..9)).map(|_| words[rng.usize(..words.len())]).collect();
        server.say(Some(&reply), Duration::ZERO);
        let tokens = rng.usize(1..300);
        for route in ROUTES {
            let body = with(&question(route), limit(route, tokens));
            let whole = server.post(route, &body);
            assert_eq!(
                anonymous(&assemble(route, &server.stream(route, &body))),
                anonymous(output(route, &whole)),
                "{reply}"
            );
            server.post(route, &follow_up(route, &body, output(route, &whole)));
        }
    }
}

#[test]
fn a_reply_that_is_cut_off_says_so() {
    let server = Server::saying(&format!("</think>{}", tagged("read", "path", &"long ".repeat(200))));
    let [chat, response, message] = ROUTES.map(|route| server.post(route, &with(&question(route), limit(route, 100))));
    let endings = [&chat["choices"][0]["finish_reason"], &response["output"][0]["status"], &message["stop_reason"]];
    assert_eq!(endings, ["length", "incomplete", "max_tokens"]);
    assert_eq!(response["incomplete_details"]["reason"], "max_output_tokens");
    assert!(message["content"][0]["input"]["path"]["unparsed"].as_str().unwrap().starts_with("long long"));
}

#[test]
fn a_silent_prefill_is_filled_with_real_events() {
    let server = Server::saying("");
    server.say(Some("Hm.</think>Yes."), Duration::from_secs(12));
    let ask = |route| server.stream(route, &with(&question(route), json!({"return_progress": true})));
    let [chat, response, message] =
        std::thread::scope(|scope| ROUTES.map(|route| scope.spawn(move || ask(route))).map(|one| one.join().unwrap()));
    assert_eq!(chat[0]["choices"], json!([{"delta": {}, "index": 0, "finish_reason": null}]));
    assert_eq!((&response[2]["type"], response[2].get("prompt_progress")), (&json!("response.in_progress"), None));
    assert!(response.iter().enumerate().all(|(index, event)| event["sequence_number"] == index));
    assert_eq!(message[2]["delta"], json!({"type": "thinking_delta", "thinking": ""}));
    assert_eq!(assemble(MESSAGES, &message)[0]["thinking"], "Hm.");
    for events in [chat, response, message] {
        let progress = events.iter().find_map(|event| event.get("prompt_progress")).unwrap();
        assert_eq!((&progress["processed"], &progress["cache"]), (&progress["total"], &json!(2)));
    }
}

#[test]
fn overflow_is_the_one_error_that_agents_know() {
    let server = Server::saying("");
    let long = json!([{"role": "user", "content": "1".repeat(CONTEXT)}]);
    let tokens = server.post("/v1/messages/count_tokens", &json!({"messages": long, "thinking": {"type": "adaptive"}}));
    let message = format!("prompt is too long: {} tokens > {CONTEXT} maximum", tokens["input_tokens"]);
    for route in ROUTES {
        let change = json!({"messages": long, "input": long, "tools": null, "stream": true});
        let mut body = server.answer(route, &with(&question(route), change), 400);
        body["error"].as_object_mut().unwrap().remove("param");
        let error = json!({"type": "invalid_request_error", "code": "context_length_exceeded", "message": message});
        assert_eq!(body, json!({"type": "error", "error": error}));
    }
}

#[test]
fn a_failure_has_its_protocols_shape() {
    let server = Server::saying("");
    server.say(None, Duration::ZERO);
    let kinds = ROUTES.map(|route| server.answer(route, &question(route), 500)["error"]["type"].take());
    assert_eq!(kinds, ["server_error", "server_error", "api_error"]);
    let [chat, response, message] = ROUTES.map(|route| server.stream(route, &question(route)).pop().unwrap());
    assert_eq!(
        [&chat["error"]["type"], &response["type"], &message["type"]],
        ["server_error", "response.failed", "error"]
    );
    assert!(server.send("GET", "/v1/messages/batches", &Value::Null).1.contains("not_found_error"));
}

#[test]
fn a_wrong_field_is_a_400_that_names_it() {
    let server = Server::saying("");
    let user = |content| json!([{"role": "user", "content": content}]);
    let function = |function| json!([{"type": "function", "function": function}]);
    for (route, change, field) in [
        (CHAT, json!({"tools": function(json!({"name": "a b"}))}), "tools[0].function.name"),
        (CHAT, json!({"tools": function(json!({"name": "a", "parameters": []}))}), "tools[0].function.parameters"),
        (CHAT, json!({"tool_choice": function(json!({"name": "other"}))[0]}), "tool_choice"),
        (CHAT, json!({"tool_choice": "required", "tools": []}), "tool_choice"),
        (
            CHAT,
            json!({"response_format": {"type": "json_schema", "json_schema": {}}}),
            "response_format.json_schema.schema",
        ),
        (CHAT, json!({"reasoning_effort": "some"}), "reasoning_effort"),
        (CHAT, json!({"logit_bias": {"9999": 1}}), "logit_bias"),
        (
            CHAT,
            json!({"messages": [{"role": "assistant", "tool_calls": function(json!({}))}]}),
            "messages[0].tool_calls[0].function.name",
        ),
        (RESPONSES, json!({"input": null}), "input"),
        (RESPONSES, json!({"input": [{"type": "letter"}]}), "input[0].type"),
        (RESPONSES, json!({"input": [{"role": "user", "content": 1}]}), "input[0].content"),
        (RESPONSES, json!({"previous_response_id": "resp_1"}), "previous_response_id"),
        (RESPONSES, json!({"text": {"format": {"type": "xml"}}}), "text.format.type"),
        (RESPONSES, json!({"background": true}), "background"),
        (MESSAGES, json!({"messages": user(json!([{"type": "video"}]))}), "messages[0].content[0].type"),
        (
            MESSAGES,
            json!({"messages": user(json!([{"type": "tool_result", "tool_use_id": 1}]))}),
            "messages[0].content[0].tool_use_id",
        ),
        (MESSAGES, json!({"system": 1}), "system"),
        (MESSAGES, json!({"thinking": {"type": "enabled", "budget_tokens": -1}}), "thinking.budget_tokens"),
        (MESSAGES, json!({"stop_sequences": [1]}), "stop_sequences"),
    ] {
        let body = server.answer(route, &with(&question(route), change), 400);
        assert!(body["error"]["message"].as_str().unwrap().starts_with(&format!("`{field}`")), "{body}");
        assert_eq!((body["type"] == "error", body["error"]["param"] == field), (route == MESSAGES, route != MESSAGES));
    }
}

#[test]
fn each_protocols_demands_reach_the_grammar() {
    let server = Server::saying("");
    let (call, schema) = (format!("</think>{}", tagged("read", "line", "1")), json!({"type": "array"}));
    let (two, format) = (call.clone() + &tagged("read", "line", "2"), json!({"type": "json_schema", "schema": schema}));
    for (route, demand, allowed, forbidden) in [
        (CHAT, json!({"tool_choice": "required"}), &*call, "</think>No."),
        (CHAT, json!({"parallel_tool_calls": false}), &call, &*two),
        (CHAT, json!({"response_format": {"type": "json_schema", "json_schema": format}}), "</think>[]", "</think>{}"),
        (CHAT, json!({"response_format": {"type": "json_object"}}), "</think>{}", "</think>[]"),
        (RESPONSES, json!({"tool_choice": {"type": "function", "name": "read"}}), &call, "</think>No."),
        (RESPONSES, json!({"tool_choice": {"type": "allowed_tools", "tools": []}}), "</think>No.", &call),
        (RESPONSES, json!({"tool_choice": "none"}), "</think>No.", &call),
        (RESPONSES, json!({"text": {"format": format}}), "</think>[]", "</think>{}"),
        (MESSAGES, json!({"tool_choice": {"type": "any", "disable_parallel_tool_use": true}}), &call, &two),
        (MESSAGES, json!({"output_config": {"format": format}}), "</think>[]", "</think>{}"),
        (MESSAGES, json!({"thinking": {"type": "enabled", "budget_tokens": 2}}), "12\n</think>\n\n3", "123"),
    ] {
        for (reply, status) in [(allowed, 200), (forbidden, 500)] {
            server.say(Some(reply), Duration::ZERO);
            server.answer(route, &with(&question(route), demand.clone()), status);
        }
    }
}

#[test]
fn a_full_queue_is_told_to_come_back_and_a_late_reply_is_ended() {
    let server = Server::with(
        Config { queue_size: 1, request_timeout: Some(Duration::from_millis(1500)), ..Config::default() },
        "",
    );
    server.say(Some("Late"), Duration::from_secs(60));
    assert_eq!(server.stream(MESSAGES, &question(MESSAGES)).pop().unwrap()["error"]["type"], "timeout_error");
    // This engine takes no notice that its client has left.
    let kinds = ROUTES.map(|route| server.answer(route, &question(route), 503)["error"]["type"].take());
    assert_eq!(kinds, ["server_error", "server_error", "overloaded_error"]);
    server.answer("/v1/systemone", &json!({}), 529);
    server.post("/v1/messages/count_tokens", &question(MESSAGES));
}
