//! What a server does for an agent unasked.

use std::time::Duration;

use dewar_server::Defaults;
use serde_json::{Value, json};

use crate::support::*;

const ROOM: usize = 40_000;

fn is_cut_short(route: &str, reply: &Value) -> bool {
    match route {
        CHAT => reply["choices"][0]["finish_reason"] == "length",
        RESPONSES => reply["incomplete_details"]["reason"] == "max_output_tokens",
        _ => reply["stop_reason"] == "max_tokens",
    }
}

fn calls(route: &str, reply: &Value) -> usize {
    output(route, reply).to_string().matches(r#""name":"read""#).count()
}

#[test]
fn a_turn_ends_with_its_calls() {
    let invented =
        format!("</think>\n\n{}\nIt holds a lighthouse.{}", tagged("read", "path", "a"), tagged("read", "path", "b"));
    let server = Server::saying(&invented);
    for route in ROUTES {
        let reply = server.post(route, &question(route));
        assert!(calls(route, &reply) == 1 && !reply.to_string().contains("lighthouse"), "{reply}");
        assert!(!is_cut_short(route, &reply));
    }
}

#[test]
fn defaults_for_agents_need_tools_and_yield_to_a_requests_own_fields() {
    let two = [tagged("read", "path", "a"), tagged("read", "path", "b")].concat();
    let server = Server::set_up("Yes", CONTEXT, |service| {
        service.agent_defaults = Defaults { thinking: Some(false), parallel_calls: Some(false), ..Defaults::default() };
    });
    let thinks = |route, more| server.prompt(route, &with(&question(route), more)).ends_with("<think>\n");
    assert!(!thinks(CHAT, json!({})) && !thinks(RESPONSES, json!({})) && thinks(CHAT, json!({"tools": []})));
    assert!(thinks(CHAT, json!({"reasoning_effort": "low"})) && thinks(CHAT, json!({"enable_thinking": true})));
    assert!(thinks(RESPONSES, json!({"reasoning": {"effort": "low"}})) && thinks(MESSAGES, json!({})));

    server.say(Some(two.trim_start()), Duration::ZERO);
    for route in [CHAT, RESPONSES] {
        // The scripted engine fails on a token that the grammar forbids.
        server.answer(route, &question(route), 500);
        assert_eq!(calls(route, &server.post(route, &with(&question(route), json!({"parallel_tool_calls": true})))), 2);
    }
}

#[test]
fn a_coached_answer_is_text_and_goes_back_as_it_was_written() {
    let written = format!("Hm.\n</think>\n\n{}", tagged("final_answer", "answer", "It is \"7\".\nBye"));
    let server = Server::set_up(&written, CONTEXT, |service| service.defaults.coaching = Some(true));
    for route in ROUTES {
        let (first, reply) = (server.prompt(route, &question(route)), server.post(route, &question(route)));
        let said = output(route, &reply);
        assert!(said.to_string().contains(r#""It is \"7\".\nBye""#) && !reply.to_string().contains("final_answer"));
        assert_eq!(anonymous(&assemble(route, &server.stream(route, &question(route)))), anonymous(said));

        let mut next = follow_up(route, &question(route), said);
        let history = next[if route == RESPONSES { "input" } else { "messages" }].as_array_mut().unwrap();
        history.retain(|message| message["content"] != json!([]));
        history.push(json!({"role": "user", "content": "More"}));
        let second = server.prompt(route, &next);
        assert!(second.starts_with(&format!("{first}{written}")), "{second}");
    }
}

#[test]
fn a_loop_is_a_length_stop_if_that_is_asked_for() {
    let looping = format!("</think>\n\nWell. {}", "I will now read the file. ".repeat(150));
    let [watched, unwatched] = [true, false].map(|is_on| Server::set_up(&looping, ROOM, |one| one.stops_loops = is_on));
    let rounds = |route, reply: &Value| output(route, reply).to_string().matches("the file.").count();
    for route in ROUTES {
        let reply = watched.post(route, &question(route));
        assert!(is_cut_short(route, &reply) && (4..75).contains(&rounds(route, &reply)), "{reply}");
        assert_eq!(rounds(route, &unwatched.post(route, &question(route))), 150);
    }
    let endless = with(&question(CHAT), json!({"ignore_eos": true, "stop_token_ids": [0]}));
    assert_eq!(rounds(CHAT, &watched.post(CHAT, &endless)), 150);
}

#[test]
fn a_file_that_repeats_is_no_loop() {
    let server = Server::set_up("", ROOM, |service| service.stops_loops = true);
    let is_whole = |reply: &str, asked: &str| {
        server.say(Some(&format!("</think>\n{reply}")), Duration::ZERO);
        let body = with(&question(CHAT), json!({"messages": [{"role": "user", "content": asked}]}));
        !is_cut_short(CHAT, &server.post(CHAT, &body))
    };
    let [short, long] = [100, 600].map(|rows| "    [0, 0, 0, 1],\n".repeat(rows));
    assert!(is_whole(&tagged("read", "path", &short), "Go") && is_whole(&format!("```python\n{short}```"), "Go"));
    assert!(!is_whole(&short, "Go") && !is_whole(&tagged("read", "path", &long), "Go"));
    // As a tool would show it.
    let numbered: String = long.lines().enumerate().map(|(number, line)| format!("{number}\t{line}\r\n")).collect();
    assert!(is_whole(&tagged("read", "path", &long), &numbered));
}

#[test]
fn a_miss_names_the_message_where_the_prompt_parted_and_shows_no_text() {
    let server = Server::saying("</think>\n\nYes");
    let turns = [("system", "rules "), ("user", "first "), ("assistant", "reply "), ("user", "second ")];
    let mut body = with(&question(CHAT), json!({}));
    body["messages"] = turns.iter().map(|(role, word)| json!({"role": role, "content": word.repeat(40)})).collect();
    let cache = |body: &Value| {
        server.post(CHAT, body);
        serde_json::from_str::<Value>(&server.send("GET", "/status", &Value::Null).1).unwrap()["cache"].take()
    };
    assert_eq!(cache(&body)["misses"], 0);
    for (misses, index) in (1..).zip([3, 2, 1, 0]) {
        body["messages"][index]["content"] = json!(format!("secret {}", turns[index].1.repeat(40)));
        let (cache, place) = (cache(&body), json!([index + 1, turns[index].0]));
        assert_eq!(json!([cache["last_miss"]["message"], cache["last_miss"]["role"]]), place, "{cache}");
        assert!(cache["misses"] == misses && !cache.to_string().contains("secret"), "{cache}");
    }
    body["tools"][0]["function"]["name"] = json!("write");
    assert!(cache(&body)["last_miss"]["explanation"].as_str().unwrap().contains("tools"));
    assert_eq!(cache(&with(&body, json!({"cache_salt": "another user"})))["misses"], 5);
}
