//! The options that shape prompts and replies.

use serde_json::{Value, json};

use crate::support::*;

const CHAT: &str = "/v1/chat/completions";

fn question() -> Value {
    json!({"messages": [{"role": "user", "content": "Hi"}]})
}

fn status(server: &Server) -> Value {
    serde_json::from_str(&server.send("/status", None).1).unwrap()
}

#[test]
fn a_sampling_flag_acts_as_its_field_would_and_yields_to_it() {
    let (plain, body) =
        (Server::start(&fixture("llama"), &[]), with(&question(), json!({"seed": 1, "max_tokens": 24})));
    let reply = |server: &Server, more| server.post(CHAT, &with(&body, more))["choices"].take();
    for (flag, chosen, other) in [
        ("temperature", json!(0), json!(9)),
        ("top-p", json!(0.01), json!(1)),
        ("top-k", json!(1), json!(0)),
        ("min-p", json!(0.99), json!(0)),
    ] {
        let server = Server::start(&fixture("llama"), &[&format!("--{flag}={chosen}")]);
        let [chosen, other] = [chosen, other].map(|value| json!({flag.replace('-', "_"): value}));
        assert_eq!(reply(&server, json!({})), reply(&plain, chosen), "{flag}");
        assert_ne!(reply(&server, json!({})), reply(&plain, json!({})), "{flag}");
        assert_eq!(reply(&server, other.clone()), reply(&plain, other), "{flag}");
    }
}

#[test]
fn the_formats_and_defaults_are_named_and_can_be_overridden() {
    let template = fixture("templates/granite.jinja");
    let tools = json!({"tools": [{"type": "function", "function": {"name": "read"}}]});
    for (flags, format, opener) in [
        (&[][..], "generic", "<tool_call>"),
        (&["--tool-format", "nemotron"], "nemotron", "<TOOLCALL>"),
        (&["--chat-template", template.to_str().unwrap()], "granite", "<|tool_call|>"),
    ] {
        let server = Server::start(&fixture("llama"), &[flags, &["--parallel-calls", "off"]].concat());
        assert!(server.banner.contains(&format!("tool calls {format}")), "{}", server.banner);
        assert!(server.banner.contains("with tools, --parallel-calls off\n"), "{}", server.banner);
        assert_eq!(status(&server)["model"]["tool_format"], format);
        let prompt = server.post("/apply-template", &with(&question(), tools.clone()))["prompt"].take();
        assert!(prompt.as_str().unwrap().contains(opener), "{prompt}");
    }
}

#[test]
fn a_template_is_told_a_fixed_date_unless_another_is_asked_for() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("dated.jinja");
    std::fs::write(&file, "\u{FEFF}{{ strftime_now('%d %B %Y') }}:{{ messages[-1].content }}\r\n").unwrap();
    let prompt = |flags: &[&str]| {
        let server = Server::start(&fixture("llama"), &[&["--chat-template", file.to_str().unwrap()], flags].concat());
        server.post("/apply-template", &question())["prompt"].as_str().unwrap().to_owned()
    };
    assert_eq!(prompt(&["--date", "2031-02-03"]), "03 February 2031:Hi");
    assert_eq!(prompt(&[]), "01 January 2026:Hi");
    assert_ne!(prompt(&["--date", "today"]), prompt(&[]));
}

#[test]
fn a_template_that_cannot_be_used_is_named() {
    let (home, broken) = (tempfile::tempdir().unwrap(), "broken.jinja");
    std::fs::write(home.path().join(broken), "{% if %}").unwrap();
    for name in [broken, "missing.jinja"] {
        let mut command = dewar(&home);
        command.args(["run", "hi", "--model"]).arg(fixture("llama")).arg("--chat-template").arg(home.path().join(name));
        assert!(failure(&mut command, 1).contains(name));
    }
}
