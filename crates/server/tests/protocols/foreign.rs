//! What clients that were written for other servers send.

use std::time::Duration;

use serde_json::{Value, json};

use crate::support::*;

const COMPLETIONS: &str = "/v1/completions";

/// A question without tools or thinking, on each route that generates.
fn plain_questions() -> Vec<(&'static str, Value)> {
    let plain = |route| (route, with(&question(route), json!({"tools": null, "enable_thinking": false})));
    ROUTES.map(plain).into_iter().chain([(COMPLETIONS, json!({"prompt": "Go", "max_tokens": 500}))]).collect()
}

fn text(route: &str, reply: &Value) -> String {
    let pointer = match route {
        CHAT => "/choices/0/message/content",
        RESPONSES => "/output/0/content/0/text",
        MESSAGES => "/content/0/text",
        _ => "/choices/0/text",
    };
    reply.pointer(pointer).and_then(Value::as_str).unwrap_or_default().into()
}

#[test]
fn each_name_for_a_format_reaches_the_grammar_on_each_route() {
    let (server, schema) = (Server::saying(""), json!({"type": "array"}));
    let gbnf = r#"root ::= "[" root* "]""#;
    for demand in [
        json!({"guided_json": schema}),
        json!({"guided_json": schema.to_string(), "grammar": "", "guided_choice": []}),
        json!({"json_schema": schema, "response_format": {"type": "json_object"}}),
        json!({"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}),
        json!({"structured_outputs": {"json": schema}}),
        json!({"guided_choice": ["[]", "[] {}"]}),
        json!({"structured_outputs": {"choice": ["[]"], "disable_any_whitespace": false}}),
        json!({"guided_regex": r"^\[\d*\]$"}),
        json!({"regex": r"a|\[\]"}),
        json!({"grammar": gbnf}),
        json!({"guided_grammar": gbnf}),
        json!({"ebnf": gbnf}),
    ] {
        for (route, question) in plain_questions() {
            for (reply, status) in [("[]", 200), ("{}", 500), ("[]a", 500)] {
                server.say(Some(reply), Duration::ZERO);
                server.answer(route, &with(&question, demand.clone()), status);
            }
        }
    }
}

#[test]
fn each_name_for_an_end_is_obeyed_on_each_route() {
    let server = Server::saying("12345<|im_start|>678");
    for (change, expected) in [
        (json!({}), "12345678"),
        (json!({"n_predict": 3}), "123"),
        (json!({"n_predict": -1, "max_tokens": 4.0}), "1234"),
        (json!({"max_tokens": null, "max_completion_tokens": 2}), "12"),
        (json!({"max_tokens": null, "max_output_tokens": 2e0}), "12"),
        (json!({"max_tokens": 1e30, "stop": "3"}), "12"),
        (json!({"stop_sequences": ["34"], "include_stop_str_in_output": true}), "1234"),
        (json!({"skip_special_tokens": false}), "12345<|im_start|>678"),
    ] {
        for (route, question) in plain_questions() {
            assert_eq!(
                text(route, &server.post(route, &with(&question, change.clone()))),
                expected,
                "{route} {change}"
            );
        }
    }
}

#[test]
fn a_field_that_cannot_be_obeyed_is_refused_unless_it_asks_for_nothing() {
    let server = Server::saying("Yes");
    let harmless = json!({
        "mirostat": 0, "mirostat_tau": 5.0, "typical_p": 1, "tfs_z": 1.0, "dry_multiplier": 0.0, "dry_base": 1.75,
        "xtc_probability": 0, "top_n_sigma": -1, "min_tokens": 0.0, "lora": [{"id": 0, "scale": 0}], "bad_words": [],
        "use_beam_search": false, "repeat_last_n": 64, "cache_prompt": true, "logit_bias": [[5.0, false], ["a", 1]],
        "temperature": 0.5, "top_k": 40.0, "top_p": 0.9, "seed": 7.0, "n": 1.0, "priority": 1.0, "stop_token_ids": [9.0],
        "samplers": ["penalties", "dry", "top_k", "temperature", "top_p", "min_p"],
    });
    let refused = json!({
        "mirostat": 2, "typical_p": 0.9, "dry_multiplier": 0.8, "xtc_probability": 0.5,
        "lora": [{"id": 0, "scale": 1}], "bad_words": ["a"], "allowed_token_ids": [1], "use_beam_search": true,
        "truncate_prompt_tokens": 5, "chat_template": "a", "stop_regex": "a", "max_tokens": 1.5,
        "samplers": ["top_k", "top_p", "min_p", "temperature"], "grammar": "root ::= other", "guided_regex": "(?=a)",
        "guided_json": "{", "ebnf": "start: WORD",
    });
    for (route, question) in plain_questions() {
        let question = with(&question, harmless.clone());
        assert_eq!(text(route, &server.post(route, &question)), "Yes");
        for (key, value) in refused.as_object().unwrap() {
            let body = server.answer(route, &with(&question, json!({key: value})), 400);
            assert!(body["error"]["message"].as_str().unwrap().starts_with(&format!("`{key}`")), "{body}");
        }
        server.answer(route, &with(&question, json!({"json_schema": {}, "regex": "a"})), 400);
    }
}

#[test]
fn each_switch_for_thinking_counts_on_each_route() {
    let server = Server::saying("123");
    for route in ROUTES {
        let question = with(&question(route), json!({"thinking": null}));
        let thinks = |change| server.prompt(route, &with(&question, change)).ends_with("<think>\n");
        for (on, off) in [
            (json!({"enable_thinking": true}), json!({"enable_thinking": false})),
            (json!({"thinking": {"type": "enabled"}}), json!({"thinking": {"type": "disabled"}})),
            (json!({"reasoning": {"enabled": true}}), json!({"reasoning": {"effort": "none"}})),
            (json!({"reasoning_effort": "low"}), json!({"reasoning_effort": "none"})),
        ] {
            assert!(thinks(on) && !thinks(off.clone()), "{route} {off}");
        }
        for (budget, status) in [(-1, 200), (2, 500)] {
            server.answer(
                route,
                &with(&question, json!({"enable_thinking": true, "thinking_token_budget": budget})),
                status,
            );
        }
    }
}

#[test]
fn half_an_emoji_becomes_the_replacement_character() {
    let server = Server::saying(&format!("</think>{}", tagged("read", "path", "HALF")));
    for route in ROUTES {
        let next = follow_up(route, &question(route), output(route, &server.post(route, &question(route))));
        // Arguments are JSON within JSON, but for Messages.
        let half = if route == MESSAGES { r"\udc00" } else { r"\\udc00" };
        let body = next.to_string().replace(r#""ok""#, r#""notes \ud83d""#).replace("HALF", half);
        assert_eq!(server.exchange("POST", route, &body).status(), 200);
        assert!(
            ["notes \u{FFFD}<|im_end|>", "<parameter=path>\n\u{FFFD}\n"]
                .iter()
                .all(|text| server.last_prompt().contains(text))
        );
    }
}

#[test]
fn whatever_a_client_replays_is_taken() {
    let server = Server::saying("Yes");
    let prompt = |assistant: &Value, result: &Value| {
        server.prompt(
            CHAT,
            &with(&question(CHAT), json!({"messages": [{"role": "user", "content": ["Go"]}, assistant, result]})),
        )
    };
    let function = json!({"name": "read", "arguments": "{}"});
    let assistant =
        json!({"role": "assistant", "content": "So.", "reasoning": "Hm.", "tool_calls": [{"function": function}]});
    let result = json!({"role": "tool", "content": ""});
    let expected = prompt(&assistant, &result);
    let (thought, said) = (json!({"type": "thinking", "thinking": "Hm."}), json!({"type": "text", "text": "So."}));
    for other in [
        json!({"tool_calls": null, "function_call": function}),
        json!({"tool_calls": [{"function": {"name": "read", "arguments": "null"}}]}),
        json!({"reasoning": null, "content": [thought, said, {"type": "tool_use", "name": "read", "input": {}}]}),
        json!({"reasoning": null, "content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}, said]}),
    ] {
        assert_eq!(prompt(&with(&assistant, other), &result), expected);
    }
    for other in [json!({"content": null}), json!({"content": []}), json!({"role": "function", "name": "read"})] {
        assert_eq!(prompt(&assistant, &with(&result, other)), expected);
    }
    assert!(prompt(&assistant, &with(&result, json!({"content": [{"a": 1}]}))).contains(r#"[{"a": 1}]"#));

    server.say(Some(&format!("</think>{}", tagged("read", "line", "1"))), Duration::ZERO);
    for route in ROUTES {
        let next = follow_up(route, &question(route), output(route, &server.post(route, &question(route)))).to_string();
        let [empty, null] =
            [r#""""#, "null"].map(|result| serde_json::from_str(&next.replace(r#""ok""#, result)).unwrap());
        assert_eq!(server.prompt(route, &null), server.prompt(route, &empty));
    }
    let begun = json!([{"role": "user", "content": "Go"}, {"role": "assistant", "content": "It is", "prefix": true}]);
    assert!(server.prompt(CHAT, &json!({"messages": begun})).ends_with("It is"));
}

#[test]
fn a_base_url_may_lack_its_version_or_have_it_twice() {
    let server = Server::saying("</think>Yes");
    for route in ROUTES {
        for address in [route[3..].into(), format!("/v1{route}"), format!("/{route}/")] {
            assert_eq!(server.post(&address, &question(route))["model"], "scripted");
        }
    }
    assert_eq!(server.answer("/messages", &json!({}), 400)["type"], "error");
    assert_eq!(server.send("GET", "/models", &Value::Null).0, 200);
    assert!(server.answer("/completions", &json!({}), 404).to_string().contains("/v1/completions"));
}

#[test]
fn a_header_names_what_a_schema_has_lost() {
    let server = Server::saying(r#"{"a": "b"}"#);
    let relaxed = |route, body: &Value| {
        let response = server.exchange("POST", route, &body.to_string());
        assert_eq!(response.status(), 200);
        response.headers().get("x-dewar-relaxed-schema").map(|names| names.to_str().unwrap().to_owned())
    };
    let schema = json!({"properties": {"a": {"enum": ["b"]}, "é,\r\n": {"$ref": "#/$defs/gone"}}});
    for (route, question) in plain_questions() {
        assert_eq!(relaxed(route, &with(&question, json!({"json_schema": {"type": "object"}}))), None);
        for stream in [false, true] {
            let body = with(&question, json!({"json_schema": schema, "stream": stream}));
            assert_eq!(relaxed(route, &body).unwrap(), "#/properties/%C3%A9%2C%0D%0A/$ref");
        }
    }
}
