//! What only Messages has.

use serde_json::{Value, json};

use crate::support::*;

fn text(text: &str) -> Value {
    json!({"type": "text", "text": text, "cache_control": {"type": "ephemeral"}})
}

#[test]
fn equivalent_encodings_give_one_prompt() {
    let server = Server::saying("");
    let plain = json!({"system": "Be brief.", "messages": [{"role": "user", "content": "Go"}]});
    let dressed = json!({
        "system": [text("x-anthropic-billing-header: cc_version=1.2; cch=3;"), text("Be brief.")],
        "messages": [{"role": "user", "content": [text("Go")]}],
        "metadata": {"user_id": "u"}, "safeguards": {}, "tools": null, "max_tokens": 1_000_000,
    });
    let expected = "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nGo<|im_end|>\n<|im_start|>assistant\n";
    assert_eq!(server.prompt(MESSAGES, &plain), format!("{expected}<think>\n\n</think>\n\n"));
    assert_eq!(server.prompt(MESSAGES, &dressed), server.prompt(MESSAGES, &plain));
}

#[test]
fn a_deferred_tool_is_described_where_it_is_loaded() {
    let server = Server::saying(&format!("</think>{}", tagged("late", "id", "7")));
    let mut body = question(MESSAGES);
    let first = server.prompt(MESSAGES, &body);
    let late =
        json!({"name": "late", "defer_loading": true, "input_schema": {"properties": {"id": {"type": "string"}}}});
    body["tools"].as_array_mut().unwrap().insert(0, late);
    assert_eq!(server.prompt(MESSAGES, &body), first);

    let found = json!({
        "type": "tool_result", "tool_use_id": "1", "content": [{"type": "tool_reference", "tool_name": "late"}],
    });
    let added = json!({"type": "tool_addition", "tool": {"type": "tool_reference", "name": "late"}});
    for (role, block) in [("user", found), ("system", added)] {
        let mut body = body.clone();
        let turns = [json!({"role": "assistant", "content": "So"}), json!({"role": role, "content": [block, block]})];
        body["messages"].as_array_mut().unwrap().extend(turns);
        assert_eq!(
            server.prompt(MESSAGES, &body).strip_prefix(&first).unwrap().matches(r#""id": {"type": "string"}"#).count(),
            1
        );
        assert_eq!(server.post(MESSAGES, &body)["content"][0]["input"], json!({"id": "7"}));
    }
}

#[test]
fn omitted_thinking_comes_back_through_its_signature() {
    let server = Server::saying("In private 灯.</think>Yes.");
    let body = with(&question(MESSAGES), json!({"thinking": {"type": "adaptive", "display": "omitted"}}));
    let blocks = assemble(MESSAGES, &server.stream(MESSAGES, &body));
    assert_eq!((&blocks[0]["thinking"], &blocks), (&json!(""), &server.post(MESSAGES, &body)["content"]));
    assert!(
        server.prompt(MESSAGES, &follow_up(MESSAGES, &body, &blocks)).contains("<think>\nIn private 灯.\n</think>")
    );
}

#[test]
fn a_last_assistant_message_is_continued_up_to_a_stop_sequence() {
    let server = Server::saying(" Paris. END more");
    let messages = json!([{"role": "user", "content": "Where?"}, {"role": "assistant", "content": "It is"}]);
    let body = json!({"messages": messages, "stop_sequences": ["never", "END"]});
    assert!(server.prompt(MESSAGES, &body).ends_with("</think>\n\nIt is"));
    let reply = server.post(MESSAGES, &body);
    assert_eq!(
        [&reply["content"][0]["text"], &reply["stop_reason"], &reply["stop_sequence"]],
        [" Paris. ", "stop_sequence", "END"]
    );
}

#[test]
fn no_content_is_dropped_without_a_word() {
    let server = Server::saying("");
    let image = json!({"type": "image", "source": {"type": "base64", "data": "AA=="}});
    let content = json!([
        {"type": "tool_result", "tool_use_id": "1", "is_error": true, "content": [text("failed"), image]},
        {"type": "document", "title": "Notes", "source": {"type": "text", "data": "a page"}},
        text("and then"),
    ]);
    let prompt = server.prompt(MESSAGES, &json!({"messages": [{"role": "user", "content": content}]}));
    assert!(
        prompt.contains("tool\nError: failed\n[An image was here") && prompt.contains("user\nNotes\na page\nand then")
    );
}

#[test]
fn a_model_cannot_invent_search_results() {
    let search = json!({"tools": [{"type": "web_search_20250305", "name": "web_search"}], "thinking": null});
    let (inventive, offered) = (Server::saying("1. A page"), with(&question(MESSAGES), search));
    let search = with(&offered, json!({"system": "You perform a web search."}));
    inventive.post(MESSAGES, &offered);
    inventive.answer(MESSAGES, &search, 500);
    let honest = "Web search is not available: this model runs on the user's own machine, and has no results.";
    Server::saying(honest).post(MESSAGES, &search);
}
