//! The routes that embed and rerank. `tests/suites/test_encoders.py` compares their numbers with sentence-transformers'.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

const EMBEDDINGS: &str = "/v1/embeddings";

fn embedder(pooling: Value, last_module: &str) -> TempDir {
    let folder = copy_of("qwen3");
    let modules = json!([{"type": "x.Transformer"}, {"type": "x.Pooling", "path": "1_Pooling"}, {"type": last_module}]);
    fs::create_dir(folder.path().join("1_Pooling")).unwrap();
    fs::write(folder.path().join("1_Pooling/config.json"), pooling.to_string()).unwrap();
    fs::write(folder.path().join("modules.json"), modules.to_string()).unwrap();
    folder
}

#[test]
fn a_text_is_cut_only_on_request_and_a_model_does_only_its_own_job() {
    let folder = embedder(json!({"pooling_mode_lasttoken": true, "pooling_mode_cls_token": false}), "x.Normalize");
    let llama = fixture("llama").display().to_string();
    let server = Server::start(folder.path(), &["--model", &llama, "--context", "64"]);
    let vector = |body: Value| list::<f32>(&server.post(EMBEDDINGS, &body)["data"][0]["embedding"]);
    let (long, whole) = ("The keeper of the light. ".repeat(40), vector(json!({"input": "The keeper"})));
    let length = whole[..8].iter().map(|value| value * value).sum::<f32>().sqrt();
    let short = vector(json!({"input": ["The keeper"], "dimensions": 8}));
    assert!(short.len() == 8 && short.iter().zip(&whole).all(|(short, whole)| (short * length - whole).abs() < 1e-6));

    let ids: Vec<u32> = list(&server.post("/tokenize", &json!({"content": long}))["tokens"]);
    let cut = vector(json!({"input": long, "truncate": true}));
    assert_eq!(cut, vector(json!({"input": ids[..64]})));
    let name = server.get("/v1/models")["data"][0]["id"].take();
    let by_default = server.post("/api/embed", &json!({"model": name, "input": long}));
    assert!(list::<f32>(&by_default["embeddings"][0]) == cut && by_default["truncated"] == true);
    assert_eq!(server.post("/v1/completions", &json!({"prompt": "Hi", "max_tokens": 1}))["model"], "llama");
    for (route, body, expected) in [
        (EMBEDDINGS, json!({"input": ["a", long]}), &*format!("`input[1]`: has {} tokens", ids.len())),
        ("/api/embed", json!({"model": name, "input": long, "truncate": false}), "takes 64"),
        (EMBEDDINGS, json!({"input": "a", "dimensions": 9999}), "`dimensions`"),
        (EMBEDDINGS, json!({"input": [[9999]]}), "outside the vocabulary"),
        (EMBEDDINGS, json!({"input": "a", "model": "llama"}), "llama cannot embed"),
        ("/v1/completions", json!({"prompt": "a", "model": name}), "cannot generate text; it is a model to embed"),
        ("/rerank", json!({"query": "a", "documents": ["b"]}), "no model here can rerank"),
    ] {
        let found = server.refusal(route, &body);
        assert!(found.starts_with("400") && found.contains(expected), "{found}");
    }
    let home = tempfile::tempdir().unwrap();
    for command in [&["run", "Hi", "--model"][..], &["run", "Hi", "--model", &llama, "--draft"], &["bench", "--model"]]
    {
        assert!(failure(dewar(&home).args(command).arg(folder.path()), 1).contains("generates no text"));
    }
}

#[test]
fn a_step_that_dewar_lacks_is_refused_by_name() {
    for (pooling, module, named) in [
        (json!({"pooling_mode": "lasttoken"}), "x.Dense", "`Dense`"),
        (json!({"pooling_mode_max_tokens": true}), "x.Normalize", "`max_tokens`"),
        (json!({"pooling_mode": "mean"}), "x.Normalize", "must be its last token"),
    ] {
        let (folder, home) = (embedder(pooling, module), tempfile::tempdir().unwrap());
        let message = failure(dewar(&home).args(["serve", "--port", "0", "--model"]).arg(folder.path()), 1);
        assert!(message.contains(named), "{message}");
    }
}
