//! What only Responses has.

use serde_json::{Value, json};

use crate::support::*;

#[test]
fn a_call_is_answered_in_the_kind_of_its_tool() {
    let patch = "*** Begin Patch\n+\"a\":\"\\n灯\"\n*** End Patch";
    let reply =
        format!("Hm.\n</think>\n\n{}{}", tagged("apply_patch", "input", patch), tagged("team__wait", "ms", "1000"));
    let server = Server::saying(&reply);
    let wait = json!({"type": "function", "name": "wait", "parameters": {"properties": {"ms": {"type": "number"}}}});
    let tools = json!([
        {"type": "web_search"},
        {"type": "custom", "name": "apply_patch", "format": {"type": "grammar", "syntax": "lark",
            "definition": "start: hunk+"}},
        {"type": "namespace", "name": "team", "description": "For helpers.", "tools": [wait]},
    ]);
    let body = with(&question(RESPONSES), json!({"tools": tools, "reasoning": {"summary": "auto"}}));
    let (first, items) = (server.prompt(RESPONSES, &body), server.post(RESPONSES, &body)["output"].take());
    assert!(first.contains("start: hunk+") && first.contains("For helpers.") && !first.contains("web_search"));
    let expected = json!([
        {"type": "custom_tool_call", "name": "apply_patch", "input": patch, "status": "completed"},
        {"type": "function_call", "name": "wait", "namespace": "team", "arguments": "{\"ms\":1000}",
            "status": "completed"},
    ]);
    assert_eq!(list(&anonymous(&items))[1..], *list(&expected));
    assert_eq!(anonymous(&assemble(RESPONSES, &server.stream(RESPONSES, &body))), anonymous(&items));

    // Clients keep different parts of the reasoning.
    for kept in ["summary", "encrypted_content"] {
        let mut items = items.clone();
        items[0] = json!({"type": "reasoning", kept: items[0][kept]});
        assert!(server.prompt(RESPONSES, &follow_up(RESPONSES, &body, &items)).starts_with(&(first.clone() + &reply)));
    }
}

#[test]
fn a_stored_response_can_be_continued_read_and_deleted() {
    let server = Server::saying("Hm.</think>One.");
    let first = server.post(RESPONSES, &json!({"instructions": "Count.", "input": "Go"}));
    let second = server.post(RESPONSES, &json!({"previous_response_id": first["id"], "input": "More"}));
    let third = json!({"previous_response_id": second["id"], "input": "Again", "store": false});
    let user = |text| vec![json!({"role": "user", "content": text})];
    let references = list(&second["output"]).iter().map(|item| json!({"type": "item_reference", "id": item["id"]}));
    let whole =
        [user("Go"), list(&first["output"]).to_vec(), user("More"), references.collect(), user("Again")].concat();
    assert_eq!(server.prompt(RESPONSES, &third), server.prompt(RESPONSES, &json!({"input": whole})));

    let send = |method, response: &Value| {
        server.send(method, &format!("{RESPONSES}/{}", response["id"].as_str().unwrap()), &Value::Null)
    };
    assert_eq!(send("GET", &second), (200, second.to_string()));
    assert_eq!(send("GET", &server.post(RESPONSES, &third)).0, 404);
    assert_eq!([send("DELETE", &second).0, send("DELETE", &second).0], [200, 404]);
    assert_eq!(server.answer(RESPONSES, &third, 400)["error"]["code"], "previous_response_not_found");
}

#[test]
fn a_message_has_the_log_probabilities_of_its_own_tokens() {
    let said = "t 灯台 <b>  and so";
    let server = Server::saying(&format!("Hm, t.\n</think>\n\n{said}{}", tagged("read", "path", "a")));
    let body = with(&question(RESPONSES), json!({"include": ["message.output_text.logprobs"], "top_logprobs": 2}));
    let (part, events) =
        (server.post(RESPONSES, &body)["output"][1]["content"][0].take(), server.stream(RESPONSES, &body));
    let bytes =
        list(&part["logprobs"]).iter().flat_map(|entry| list(&entry["bytes"])).map(|byte| byte.as_u64().unwrap() as u8);
    assert_eq!(String::from_utf8(bytes.collect()).unwrap(), said);
    assert_eq!(list(&part["logprobs"][0]["top_logprobs"]).len(), 2);
    for kind in ["response.output_text.delta", "response.output_text.done"] {
        let streamed = events.iter().filter(|event| event["type"] == kind).flat_map(|event| list(&event["logprobs"]));
        assert_eq!(streamed.cloned().collect::<Value>(), part["logprobs"]);
    }
    assert_eq!(server.post(RESPONSES, &question(RESPONSES))["output"][1]["content"][0]["logprobs"], json!([]));
}

#[test]
fn an_input_can_be_counted_and_listed_in_pages() {
    let server = Server::saying("Hm.</think>One.");
    let body = json!({"previous_response_id": server.post(RESPONSES, &question(RESPONSES))["id"], "input": "More"});
    let response = server.post(RESPONSES, &body);
    let counted = json!({"object": "response.input_tokens", "input_tokens": response["usage"]["input_tokens"]});
    assert_eq!(server.post("/v1/responses/input_tokens", &body), counted);
    let page = |query: &str| {
        let route = format!("{RESPONSES}/{}/input_items?{query}", response["id"].as_str().unwrap());
        serde_json::from_str::<Value>(&server.send("GET", &route, &Value::Null).1).unwrap()
    };
    let (all, first) = (page("order=asc"), page("limit=3"));
    let texts: Vec<_> = list(&all["data"]).iter().map(|item| &item["content"][0]["text"]).collect();
    assert_eq!(texts, ["Go", "Hm.", "One.", "More"]);
    let rest = page(&format!("limit=3&after={}", first["last_id"].as_str().unwrap()));
    assert_eq!([&first["has_more"], &rest["has_more"]], [true, false]);
    assert_eq!((&first["data"][0], list(&rest["data"])), (&all["data"][3], &list(&all["data"])[..1]));
    assert_eq!([&page("limit=0")["error"]["param"], &page("after=a")["error"]["param"]], ["limit", "after"]);
}
