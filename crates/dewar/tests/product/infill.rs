//! Fill in the middle, and `min_tokens`.

use serde_json::{Value, json};

use crate::support::*;

const COMPLETIONS: &str = "/v1/completions";

/// The llama fixture, with FIM tokens in the place of those for images.
fn coder() -> tempfile::TempDir {
    let folder = copy_of("llama");
    edit_json(&folder.path().join("tokenizer.json"), |tokenizer| {
        for (index, name) in (3..).zip(["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"]) {
            tokenizer["added_tokens"][index]["content"] = json!(name);
        }
    });
    folder
}

#[test]
fn each_route_gives_what_the_prompt_written_out_does() {
    let folder = coder();
    let server = Server::start(folder.path(), &["--context", "256", "--temperature", "0"]);
    let complete = |body: Value| {
        server.post(COMPLETIONS, &with(&json!({"max_tokens": 8, "return_token_ids": true}), body))["choices"][0].take()
    };
    let written = complete(json!({"prompt": "<|fim_prefix|>the a<|fim_suffix|>b<|fim_middle|>"}));
    assert_eq!(complete(json!({"prompt": "the a", "suffix": "b"})), written);
    let name = server.get("/props")["model_alias"].take();
    let body = json!({"model": name, "prompt": "the a", "suffix": "b", "stream": false, "options": {"num_predict": 8}});
    assert_eq!(server.post("/api/generate", &body)["response"], written["text"]);
    let quoted = complete(json!({"prompt": "<|fim_middle|>", "suffix": "<|fim_middle|>"}));
    assert_eq!(list::<u32>(&quoted["prompt_token_ids"]).iter().filter(|&&token| token == 504).count(), 1);

    // As llama.vim asks.
    let body = json!({
        "input_prefix": "the ", "prompt": "a", "input_suffix": "b", "input_extra": [{"filename": "x.py", "text": "y"}],
        "n_predict": 8, "n_indent": 0, "top_k": 40, "top_p": 0.9, "samplers": ["top_k", "top_p", "infill"],
        "cache_prompt": true, "t_max_prompt_ms": 500, "t_max_predict_ms": 60_000,
        "response_fields": ["content", "timings/prompt_n", "truncated"],
    });
    let written = complete(
        json!({"prompt": "<|file_sep|>x.py\ny<|file_sep|>file\n<|fim_prefix|>the a<|fim_suffix|>b<|fim_middle|>"}),
    );
    assert_eq!(
        server.post("/infill", &body),
        json!({"content": written["text"], "timings/prompt_n": 1, "truncated": false})
    );
    let (_, events) = server.send("/infill", Some(&with(&body, json!({"stream": true})).to_string()));
    let chunks = events.split_terminator("\n\n").map(|event| serde_json::from_str(&event["data: ".len()..]).unwrap());
    assert_eq!(each(&chunks.collect::<Vec<Value>>().into(), "/content").concat(), written["text"]);

    // Seven eighths of the context, of which the first token is cached.
    let long = with(&body, json!({"input_prefix": "one two ".repeat(300), "n_predict": 0}));
    assert_eq!(server.post("/infill", &long), json!({"content": "", "timings/prompt_n": 223, "truncated": true}));
    assert_eq!(server.post("/infill", &with(&long, json!({"n_predict": 4, "n_cmpl": 2})))[1]["timings/prompt_n"], 1);
    let plain = Server::start(&fixture("llama"), &[]);
    assert!(
        plain.refusal("/infill", &with(&body, json!({"model": "llama"}))).contains("llama cannot fill in the middle")
    );
}

#[test]
fn min_tokens_puts_off_end_tokens_and_stop_strings() {
    let server = Server::start(&fixture("llama"), &[]);
    let ask = |more: Value| {
        let body = json!({"prompt": "The keeper", "max_tokens": 20, "temperature": 0, "return_token_ids": true});
        list::<u32>(&server.post(COMPLETIONS, &with(&body, more))["choices"][0]["token_ids"])
    };
    let eager = json!({"logit_bias": {"501": 100}});
    assert_eq!(ask(eager.clone()), [501]);
    assert_eq!(ask(with(&eager, json!({"min_tokens": 5}))), [&ask(json!({}))[..5], &[501]].concat());
    let letter = server.post("/tokenize", &json!({"content": "q"}))["tokens"][0].take();
    assert_eq!(ask(json!({"logit_bias": {letter.to_string(): 100}, "stop": "q", "min_tokens": 5})).len(), 6);
    assert!(
        server.refusal(COMPLETIONS, &json!({"prompt": "a", "max_tokens": 2, "min_tokens": 3})).contains("min_tokens")
    );
}
