//! One server with several models.

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::mock_hub::Hub;
use crate::support::*;

const COMPLETIONS: &str = "/v1/completions";
const NAMES: [&str; 3] = ["llama", "qwen3", "qwen3_5"];
/// Each needs about 30 MiB, most of it for the process.
const ROOM_FOR_TWO: [&str; 5] = ["--max-memory", "80MiB", "--context", "1024", "--language-only"];

fn serve_all(home: &TempDir, flags: &[&str]) -> Server {
    let others = NAMES[1..].iter().flat_map(|name| ["--model".into(), fixture(name).display().to_string()]);
    let others: Vec<String> = others.collect();
    let flags = Vec::from_iter(others.iter().map(String::as_str).chain(flags.iter().copied()));
    Server::start_in(home, &fixture(NAMES[0]), &flags)
}

fn question(model: &str, seed: u64, len: usize) -> Value {
    let prompt = tokens(&mut fastrand::Rng::with_seed(seed), len);
    json!({"model": model, "prompt": prompt, "max_tokens": 12, "seed": seed, "logprobs": 2, "ignore_eos": true})
}

fn states(server: &Server) -> String {
    each(&server.get("/v1/models")["data"], "/status/value").join(" ")
}

#[test]
fn a_name_picks_a_model_and_any_other_gets_the_first() {
    let home = tempfile::tempdir().unwrap();
    let server = serve_all(&home, &[]);
    for (asked, found) in [("qwen3", "qwen3"), ("QWEN3_5:latest", "qwen3_5"), ("claude-opus", "llama")] {
        assert_eq!(server.post(COMPLETIONS, &question(asked, 1, 5))["model"], found);
    }
    let (status, metrics) = (server.get("/status?model=qwen3"), server.send("/metrics", None).1);
    assert_eq!((each(&status["models"], "/name"), &status["model"]["name"]), (NAMES.to_vec(), &json!("qwen3")));
    assert!(metrics.contains("dewar_model_requests_total{model=\"qwen3_5\"} 1"), "{metrics}");
    let words =
        dewar(&home).args(["status", "--port", server.url.rsplit(':').next().unwrap()]).output().unwrap().stdout;
    assert!(String::from_utf8(words).unwrap().contains("qwen3_5, for completion: loaded in"));
    assert!(server.refusal("/v1/embeddings", &json!({"input": "a"})).contains("no model here can embed"));
}

#[test]
fn with_room_for_two_of_three_each_reply_has_the_bits_of_its_model_alone() {
    let home = tempfile::tempdir().unwrap();
    let server = serve_all(&home, &ROOM_FOR_TWO);
    assert_eq!(states(&server), "loaded loaded unloaded");
    let alone = NAMES.map(|name| Server::start(&fixture(name), &[]));
    std::thread::scope(|scope| {
        for client in 0..4 {
            let (server, alone) = (&server, &alone);
            scope.spawn(move || {
                for turn in (client..200).step_by(4) {
                    let body = question(NAMES[turn % 3], turn as u64 % 20, 70);
                    let [shared, own] =
                        [server, &alone[turn % 3]].map(|it| it.post(COMPLETIONS, &body)["choices"].take());
                    assert_eq!(shared, own, "turn {turn}");
                    assert!(states(server).contains("unloaded"));
                }
            });
        }
    });
    let status = server.get("/status");
    assert!(status["models"].as_array().unwrap().iter().all(|model| model["loads"].as_u64() > Some(1)), "{status}");
    assert!(status["cache"]["limit_bytes"].as_u64() < Some(32 << 20), "{status}");
}

#[test]
fn the_least_recently_used_leaves_and_its_conversations_come_back() {
    let home = tempfile::tempdir().unwrap();
    let server = serve_all(&home, &ROOM_FOR_TWO);
    let stored = server.post("/v1/responses", &json!({"model": "qwen3", "input": "Hi", "max_output_tokens": 2}));
    let first = server.post(COMPLETIONS, &question("qwen3", 1, 700));
    for (name, expected) in [("llama", "loaded loaded unloaded"), ("qwen3_5", "loaded unloaded loaded")] {
        server.post(COMPLETIONS, &question(name, 1, 5));
        assert_eq!(states(&server), expected);
    }
    assert_eq!(server.get(&format!("/v1/responses/{}", stored["id"].as_str().unwrap())), stored);
    let again = server.post(COMPLETIONS, &question("qwen3", 1, 700));
    assert!(again["choices"] == first["choices"] && again["timings"]["cache_n"].as_u64() >= Some(672), "{again}");
}

#[test]
fn keep_alive_unloads_even_a_servers_only_model_and_a_request_brings_it_back() {
    let server = Server::start(&fixture("llama"), &[]);
    let before = server.post(COMPLETIONS, &question("", 1, 5))["choices"].take();
    for (keep_alive, reason) in [(json!(0), "unload"), (json!("50ms"), "load")] {
        assert_eq!(
            server.post("/api/chat", &json!({"model": "llama", "keep_alive": keep_alive}))["done_reason"],
            reason
        );
        while states(&server) != "unloaded" {
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
        assert_eq!((server.get("/api/ps"), server.send("/ready", None).0), (json!({"models": []}), 200));
    }
    assert_eq!(server.post(COMPLETIONS, &question("", 1, 5))["choices"], before);
}

#[test]
fn on_demand_a_stored_model_loads_and_nothing_is_downloaded_unasked() {
    let hub = Hub::start();
    hub.serve("owner/repo", &fixture("qwen3"));
    let server = Server::start_with(hub.dewar(&[]), &fixture("llama"), &["--on-demand"]);
    let answering = || server.post(COMPLETIONS, &question("owner/repo", 1, 5))["model"].take();
    assert_eq!((answering(), hub.requests()), (json!("llama"), 0));
    let (_, lines) = server.send("/api/pull", Some(r#"{"model": "hf.co/owner/repo:latest"}"#));
    assert!(lines.ends_with("{\"status\":\"success\"}\n"), "{lines}");
    assert_eq!(each(&server.get("/api/tags")["models"], "/name"), ["llama:latest", "owner/repo:latest"]);
    assert_eq!(server.post("/api/show", &json!({"name": "owner/repo"}))["details"]["family"], "qwen3");
    assert_eq!(states(&server), "loaded unloaded");
    assert_eq!((answering(), states(&server)), (json!("owner/repo"), "loaded loaded".into()));
    assert!(
        server.refusal("/api/pull", &json!({"model": "llama3", "stream": false})).contains("not from Ollama's library")
    );

    let private = Server::start_with(hub.dewar(&[]), &fixture("llama"), &["--private"]);
    assert!(
        private.refusal("/api/pull", &json!({"model": "owner/other", "stream": false})).contains("--private forbids")
    );

    let packed = || {
        let files = hub.home.path().join("packed").read_dir().unwrap().flatten();
        files.filter(|file| file.path().extension().is_some_and(|end| end == "weights")).count()
    };
    assert_eq!(packed(), 2);
    let request = agent().delete(format!("{}/api/delete", server.url)).force_send_body();
    assert_eq!(request.send(r#"{"model": "owner/repo"}"#).unwrap().status(), 200);
    assert_eq!((packed(), hub.stored().len()), (1, 0));
}
