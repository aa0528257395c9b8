//! The log, and the latency histograms.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::support::*;

const SECRET: &str = "lighthouse";

fn chat() -> Value {
    json!({"messages": [{"role": "user", "content": SECRET.repeat(9)}], "max_tokens": 5, "ignore_eos": true})
}

/// The lines about requests in a JSON log, once it has `count` of them.
fn requests_in(file: &Path, count: usize) -> Vec<Value> {
    let began = Instant::now();
    loop {
        let text = std::fs::read_to_string(file).unwrap();
        let whole = text.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        let lines = whole.map(|line| serde_json::from_str::<Value>(line).unwrap());
        let requests: Vec<_> = lines.filter(|line| line["target"] == "dewar::request").collect();
        if requests.len() >= count {
            return requests;
        }
        assert!(began.elapsed() < Duration::from_secs(60), "{text}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

fn connect(server: &Server, route: &str, body: &Value) -> TcpStream {
    let (mut stream, body) = (TcpStream::connect(&server.url["http://".len()..]).unwrap(), body.to_string());
    let head =
        format!("POST {route} HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\ncontent-length: {}", body.len());
    write!(stream, "{head}\r\n\r\n{body}").unwrap();
    stream
}

#[test]
fn each_request_has_one_line_with_its_id_and_counts() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("le journal.log");
    let server = Server::start(&fixture("llama"), &["--log-format", "json", "--log-file", file.to_str().unwrap()]);
    assert!(server.banner.lines().all(|line| serde_json::from_str::<Value>(line).is_ok()), "{}", server.banner);
    // A request for the state has no line.
    assert_eq!(server.send("/ready", None).0, 200);

    let mut first = String::new();
    connect(&server, "/v1/chat/completions", &chat()).read_to_string(&mut first).unwrap();
    let id = first.lines().find_map(|line| line.strip_prefix("x-request-id: ")).unwrap();
    let again = server.post("/v1/chat/completions", &chat());
    requests_in(&file, 2);
    assert_eq!(server.send("/v1/responses/resp_1", None).0, 404);
    requests_in(&file, 3);
    let mut leaving =
        connect(&server, "/v1/chat/completions", &with(&chat(), json!({"stream": true, "max_tokens": 900, "n": 16})));
    leaving.read_exact(&mut [0; 20]).unwrap();
    drop(leaving);

    let lines = requests_in(&file, 4);
    let fields = |line: &Value, keys: &[&str]| Value::from_iter(keys.iter().map(|&key| line[key].clone()));
    assert_eq!(
        fields(&lines[0], &["id", "method", "route", "status", "outcome"]),
        json!([id, "POST", "/v1/chat/completions", 200, "finished"])
    );
    let counts = fields(&lines[1], &["cached_tokens", "new_tokens", "generated_tokens"]);
    assert_eq!(counts, fields(&again["timings"], &["cache_n", "prompt_n", "predicted_n"]));
    let times = ["prefill_ms", "first_token_ms", "total_ms"].map(|key| lines[0][key].as_f64().unwrap());
    assert!(counts[0].as_u64() > Some(0) && times.is_sorted(), "{lines:?}");
    assert_eq!(fields(&lines[2], &["route", "status", "new_tokens"]), json!(["/v1/responses/{id}", 404, null]));
    assert_eq!((lines.len(), &lines[3]["outcome"]), (4, &json!("cancelled")));
}

#[cfg(unix)]
#[test]
fn the_fullest_log_holds_no_text_of_a_client_and_only_its_owner_can_read_it() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("log");
    let mut server =
        Server::start(&fixture("llama"), &["-vvv", "--api-key", SECRET, "--log-file", file.to_str().unwrap()]);
    assert_eq!(server.send(&format!("/{SECRET}?{SECRET}"), None).0, 401);
    server.key = Some(SECRET);
    server.post("/v1/chat/completions", &with(&chat(), json!({"model": SECRET, "user": SECRET})));
    assert_eq!(server.send(&format!("/v1/models/{SECRET}"), None).0, 200);
    assert_eq!(server.send("/v1/messages", Some(&json!({"messages": [{"role": SECRET}]}).to_string())).0, 400);
    assert_eq!(server.send("/ready", None).0, 200);
    let mut stderr = server.child.stderr.take().unwrap();
    server.terminate();
    let mut shown = String::new();
    stderr.read_to_string(&mut shown).unwrap();
    for log in [shown, std::fs::read_to_string(&file).unwrap()] {
        assert!(log.matches("dewar::request").count() == 5 && !log.contains(SECRET), "{log}");
    }
    assert_eq!(std::os::unix::fs::MetadataExt::mode(&file.metadata().unwrap()) & 0o777, 0o600);
}

#[cfg(unix)]
#[test]
fn a_standard_error_that_nobody_reads_stops_nothing() {
    let server = Server::start(&fixture("llama"), &[]);
    // Their lines are several times what a pipe holds.
    for _ in 0..1500 {
        assert_eq!(server.send("/v1/models", None).0, 200);
    }
    server.post("/v1/chat/completions", &chat());
    server.terminate();
}

#[test]
fn libraries_are_heard_when_asked_for_and_a_log_file_is_appended_to_or_refused() {
    let home = tempfile::tempdir().unwrap();
    // It listens, so that the port is ours, and hangs up on every caller.
    let hub = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let (url, file) = (format!("http://{}", hub.local_addr().unwrap()), home.path().join("log"));
    std::thread::spawn(move || hub.incoming().for_each(drop));
    for (flags, runs, has_library) in [(&[][..], 1, false), (&["-vv"], 2, true)] {
        let mut command = dewar(&home);
        command.env("HF_ENDPOINT", &url).env("HF_TOKEN", SECRET).args(flags).args(["pull", "smol:135m", "--log-file"]);
        let shown = String::from_utf8(command.arg(&file).output().unwrap().stderr).unwrap();
        let kept = std::fs::read_to_string(&file).unwrap();
        assert_eq!(kept.matches("cannot download").count(), runs, "{kept}");
        assert!([shown, kept].iter().all(|log| log.contains("DEBUG ureq") == has_library && !log.contains(SECRET)));
    }
    for value in ["", "true", "2"] {
        assert!(dewar(&home).env("DEWAR_VERBOSE", value).arg("list").output().unwrap().status.success(), "{value}");
    }
    let message = failure(dewar(&home).args(["list", "--log-file"]).arg(home.path().join("no/log")), 1);
    assert!(message.starts_with("error: --log-file") && message.contains("check the path"), "{message}");
}

#[test]
fn the_histograms_count_each_first_token_and_each_gap() {
    let server = Server::start(&fixture("llama"), &[]);
    server.post("/v1/chat/completions", &with(&chat(), json!({"n": 2})));
    let text = server.send("/metrics", None).1;
    let samples = text.lines().filter_map(|line| line.strip_prefix("dewar_")?.rsplit_once(' '));
    let samples: BTreeMap<_, f64> = samples.map(|(name, value)| (name, value.parse().unwrap())).collect();
    assert_eq!(
        [samples["time_to_first_token_seconds_count"], samples["inter_token_latency_seconds_count"]],
        [2.0, 8.0]
    );
    assert!((samples["inter_token_latency_seconds_sum"] - samples["decode_seconds_total"]).abs() < 1e-9);
    assert!(samples["time_to_first_token_seconds_sum"] >= samples["prefill_seconds_total"], "{text}");
    assert_eq!(samples[r#"requests_total{route="/v1/chat/completions",status="200"}"#], 1.0);
}
