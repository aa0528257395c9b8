//! Who can use a server, and what it says about that.

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::{Value, json};

use crate::support::*;

/// The status, and all of the answer in lower case.
fn exchange(server: &Server, line: &str, headers: &[&str]) -> (u16, String) {
    let address = server.url.trim_start_matches("http://").replace("0.0.0.0", "127.0.0.1");
    let host = if headers.iter().any(|header| header.starts_with("Host")) {
        String::new()
    } else {
        format!("Host: {address}\r\n")
    };
    let (mut stream, mut answer) = (TcpStream::connect(&address).unwrap(), String::new());
    let headers: String = headers.iter().map(|header| format!("{header}\r\n")).collect();
    write!(stream, "{line} HTTP/1.1\r\n{host}{headers}Connection: close\r\n\r\n").unwrap();
    stream.read_to_string(&mut answer).unwrap();
    (answer[9..12].parse().unwrap(), answer.to_lowercase())
}

#[test]
fn only_the_probes_and_the_page_go_without_the_key() {
    let server = Server::start(&fixture("llama"), &["--api-key", "sesame\r"]);
    let status = |line, headers: &[&str]| exchange(&server, line, headers).0;
    assert_eq!(["GET /health", "GET /ready", "GET /", "GET /page/chat.js"].map(|line| status(line, &[])), [200; 4]);
    for line in
        ["GET /status", "GET /metrics", "GET /v1/models", "POST /tokenize", "GET /page/../status", "OPTIONS /nowhere"]
    {
        let wrong = [&[][..], &["x-api-key: sesam"], &["Authorization: Basic sesame"], &["Authorization: Bearer "]];
        assert_eq!(wrong.map(|headers| status(line, headers)), [401; 4], "{line}");
    }
    assert_eq!(
        ["x-api-key: sesame", "Authorization: bearer sesame"].map(|key| status("GET /status", &[key])),
        [200; 2]
    );
    let refusal = exchange(&server, "POST /v1/messages", &[]).1;
    assert!(
        refusal.contains("www-authenticate: bearer")
            && refusal.contains(r#"{"type":"error","error":{"type":"authentication_error""#)
    );
    assert!(
        exchange(&server, "GET /", &["accept: text/html"]).1.contains("content-security-policy: default-src 'none'")
    );
    assert!(exchange(&server, "GET /", &[]).1.ends_with("llama is running"));
}

#[test]
fn a_foreign_host_or_origin_is_refused_unless_it_was_allowed() {
    let flags = ["--allowed-host", "Desk.local:1,::2", "--allowed-origin", "https://App.example:443/"];
    let server = Server::start(&fixture("llama"), &flags);
    let get = |headers: &[&str]| exchange(&server, "GET /health", headers);
    for host in ["localhost", "LOCALHOST.:80", "[::1]:5", "desk.local:8000", "[::2]"] {
        assert_eq!(get(&[&format!("Host: {host}")]).0, 200, "{host}");
    }
    for host in
        ["other.example", "localhost.other.example", "other.example@localhost", "10.0.0.1", "", "localhost\r\nHost: a"]
    {
        let (status, text) = get(&[&format!("Host: {host}")]);
        assert!(status == 403 && text.contains("--allowed-host"), "{host}");
    }
    for origin in
        ["https://other.example", "null", "http://localhost:1", "http://app.example", "https://app.example.org"]
    {
        let (status, text) = get(&["Host: localhost:2", &format!("Origin: {origin}")]);
        assert!(status == 403 && text.contains("--allowed-origin") && !text.contains("access-control"), "{origin}");
    }
    assert_eq!(get(&["Host: localhost:2", "Origin: http://localhost:2"]).0, 200);
    let asking = ["Origin: https://app.example", "Access-Control-Request-Headers: x-api-key"];
    let (status, text) = exchange(&server, "OPTIONS /v1/messages", &asking);
    assert!(
        status == 204
            && text.contains("allow-origin: https://app.example")
            && text.contains("allow-headers: x-api-key")
    );
}

#[test]
fn options_that_would_expose_the_server_are_refused() {
    let home = tempfile::tempdir().unwrap();
    for (flags, status, words) in [
        (&["--host", "0.0.0.0"][..], 1, "--no-auth"),
        (&["--host", "0.0.0.0", "--api-key", "k", "--private"], 1, "--private"),
        (&["--host", "desk.local", "--no-auth", "--private"], 1, "--private"),
        (&["--no-auth", "--api-key", "k"], 1, "exclude"),
        (&["--private", "--model", "smol:135m"], 1, "`dewar pull smol:135m`"),
        (&["--api-key", ""], 2, "--api-key"),
        (&["--api-key", "my secret"], 2, "--api-key"),
        (&["--allowed-origin", "example.org"], 2, "scheme"),
    ] {
        let message = failure(dewar(&home).args(["serve", "--port", "0"]).args(flags), status);
        assert!(message.contains(words) && !message.contains("secret"), "{message}");
    }
    let drafter = ["run", "hi", "--private", "--draft", "smol", "--model"];
    assert!(failure(dewar(&home).args(drafter).arg(fixture("llama")), 1).contains("`dewar pull smol`"));
    let help = dewar(&home).env("DEWAR_API_KEY", "secret").args(["serve", "--help"]).output().unwrap();
    assert!(!String::from_utf8(help.stdout).unwrap().contains("secret"));
}

#[test]
fn status_begins_as_the_banner_does_and_changes_nothing() {
    let home = tempfile::tempdir().unwrap();
    let mut server = Server::start_in(&home, &fixture("llama"), &["--api-key", "sesame", "--private"]);
    let port = server.url.rsplit(':').next().unwrap().to_owned();
    let status = |flags: &[&str]| {
        let output = dewar(&home).env("DEWAR_API_KEY", "sesame").args(["status", "--port", &port]).args(flags).output();
        String::from_utf8(output.unwrap().stdout).unwrap()
    };
    assert!(failure(dewar(&home).args(["status", "--port", &port]), 1).contains("DEWAR_API_KEY"));
    let (words, first_lines) = (status(&[]), server.banner.split("Serving").next().unwrap().to_owned());
    assert!(words.starts_with(&first_lines) && words.contains("Model     llama"), "{words}");
    assert!(
        ["have the key", "On this machine", "14 days", home.path().to_str().unwrap()]
            .iter()
            .all(|part| first_lines.contains(part))
    );

    server.key = Some("sesame");
    let body = json!({"prompt": "A private matter, and a long one. ".repeat(9), "max_tokens": 7, "ignore_eos": true});
    let usage = [(); 2].map(|()| server.post("/v1/completions", &body)["usage"].take());
    server.send("/v1/completions", Some("\"A private matter\""));
    let read = || serde_json::from_str::<Value>(&status(&["--json"])).unwrap()["totals"].take();
    let totals = read();
    assert_eq!([&totals["replies"], &totals["generated_tokens"], &totals["decoded_tokens"]], [2, 14, 12]);
    assert_eq!(totals["cached_tokens"], usage[1]["prompt_tokens_details"]["cached_tokens"]);
    server.send("/metrics", None);
    assert_eq!(read(), totals);

    let (mut log, mut stderr) = (server.banner.clone(), server.child.stderr.take().unwrap());
    drop(server);
    stderr.read_to_string(&mut log).unwrap();
    assert!(!log.contains("sesame") && !log.contains("matter"));
    assert!(failure(dewar(&home).args(["status", "--port", &port]), 1).contains("no Dewar"));
}

#[cfg(unix)]
#[test]
fn sigterm_lets_running_requests_finish_and_refuses_new_ones() {
    let server = Server::start(&fixture("llama"), &["--draft", "off", "--device", "reference"]);
    let body = json!({"prompt": "Hi", "max_tokens": 500, "ignore_eos": true, "n": 8});
    std::thread::scope(|scope| {
        let running = scope.spawn(|| server.post("/v1/completions", &body));
        while !server.send("/status", None).1.contains(r#""requests":1"#) {}
        // SAFETY: `kill` touches no memory, and the id is our child's.
        unsafe { libc::kill(server.child.id() as libc::pid_t, libc::SIGTERM) };
        while server.send("/ready", None).0 == 200 {}
        let (status, text) = server.send("/v1/completions", Some(&body.to_string()));
        assert!(status == 503 && text.contains("stopping"));
        assert_eq!(running.join().unwrap()["usage"]["completion_tokens"], 4000);
    });
    let mut server = server;
    assert!(server.child.wait().unwrap().success());
}
