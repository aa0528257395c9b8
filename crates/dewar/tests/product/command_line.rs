//! `dewar run`, `dewar bench`, and the flags.

use std::io::Write;
use std::net::TcpListener;
use std::process::Stdio;

use serde_json::{Value, json};

use crate::support::*;

#[test]
fn run_prints_what_the_server_answers() {
    let body = json!({"messages": [{"role": "user", "content": "Who is\nthere?"}], "max_tokens": 25, "temperature": 0.9, "seed": 3});
    let reply = Server::start(&fixture("qwen3"), &[]).post("/v1/chat/completions", &body);
    let expected = format!("{}\n", reply["choices"][0]["message"]["content"].as_str().unwrap());

    let home = tempfile::tempdir().unwrap();
    let mut command = dewar(&home);
    command
        .args(["run", "--max-tokens", "25", "--temperature", "0.9", "--seed", "3"])
        .env("DEWAR_MODEL", fixture("qwen3"));
    let mut piped = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    piped.stdin.take().unwrap().write_all("\u{FEFF}Who is\r\nthere?\r\n".as_bytes()).unwrap();
    assert_eq!(String::from_utf8(piped.wait_with_output().unwrap().stdout).unwrap(), expected);
    assert_eq!(String::from_utf8(command.args(["Who", "is\nthere?"]).output().unwrap().stdout).unwrap(), expected);
}

#[test]
fn bad_usage_exits_with_2_and_other_failures_with_1() {
    let (home, taken) = (tempfile::tempdir().unwrap(), TcpListener::bind("127.0.0.1:0").unwrap());
    let port = taken.local_addr().unwrap().port().to_string();
    for (args, status, expected) in [
        (&["run", "--threads", "0"][..], 2, "--threads"),
        (&["run", "--temperature", "-1"], 2, "--temperature"),
        (&["serve", "--quant", "3bit"], 2, "--quant"),
        (&["serve", "--port", &port], 1, &format!("--port {port}")),
        (&["serve", "--host", "0.0.0.0"], 1, "--host 0.0.0.0"),
        (&["serve", "--port", "0", "--context", "5000"], 1, "--context 5000"),
        (&["serve", "--port", "0", "--model", "smoll"], 1, "unknown model `smoll`"),
        (&["serve", "--cache-disk", "lots"], 2, "--cache-disk"),
        (&["serve", "--idle-release", "soon"], 2, "--idle-release"),
        (&["serve", "--port", "0", "--max-memory", "10MiB"], 1, "--max-memory allows 10 MiB"),
        (&["run"], 1, "the prompt is empty"),
        (&["run", "--context", "8", "too long"], 1, "maximum context length is 8"),
        (&["bench", "--peer", "nowhere"], 1, "--peer nowhere"),
    ] {
        let message = failure(dewar(&home).env("DEWAR_MODEL", fixture("llama")).args(args), status);
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn without_a_network_the_message_names_the_model_and_the_hub() {
    let home = tempfile::tempdir().unwrap();
    // It listens, so that the port is ours, and hangs up on every caller.
    let hub = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", hub.local_addr().unwrap());
    std::thread::spawn(move || hub.incoming().for_each(drop));
    let message = failure(dewar(&home).env("HF_ENDPOINT", &url).args(["run", "--model", "smol:135m", "hi"]), 1);
    assert!(message.contains("SmolLM2-135M-Instruct") && message.contains(&format!("cannot reach {url}")), "{message}");
}

#[test]
fn bench_counts_the_work_that_a_model_needs() {
    let mut command = dewar(&tempfile::tempdir().unwrap());
    command
        .args(["bench", "--json", "--rounds=1", "--prompt-tokens=10", "--decode-tokens=4", "-m"])
        .arg(fixture("llama"));
    let report: Value = serde_json::from_slice(&command.output().unwrap().stdout).unwrap();
    // Two layers of width 64, with 4 query and 2 key heads of 32, an MLP of 96, and 512 tokens.
    let (mixer, mlp, head) = (64 * (128 + 64 + 64 + 128), 3 * 64 * 96, 64 * 512);
    assert_eq!(report["prefill_macs"], 10 * (2 * mixer + mlp) + mlp + head + 2 * 2 * 128 * 55);
    assert_eq!(report["decode_bytes"], 2 * (2 * (mixer + mlp) + head) + 2 * 2 * 2 * 64 * 13);
    for pointer in ["/prefill/share_of_limit", "/decode/share_of_limit", "/peak_memory_bytes"] {
        assert!(report.pointer(pointer).unwrap().as_f64().unwrap() > 0.0);
    }
}

#[test]
fn cpu_tier_forces_an_instruction_set_or_names_those_there_are() {
    let home = tempfile::tempdir().unwrap();
    let bench =
        ["bench", "--json", "--rounds=1", "--prompt-tokens=4", "--decode-tokens=1", "--cpu-tier=portable", "-m"];
    let report: Value =
        serde_json::from_slice(&dewar(&home).args(bench).arg(fixture("llama")).output().unwrap().stdout).unwrap();
    assert!(report["device"].as_str().unwrap().contains("portable"), "{report}");
    let foreign = if cfg!(target_arch = "x86_64") { "neon" } else { "avx2" };
    let message = failure(dewar(&home).args(["doctor", "--cpu-tier", foreign]), 1);
    assert!(message.contains("--cpu-tier") && message.contains("only these: portable"), "{message}");
}

#[test]
fn the_conversations_suite_reuses_a_system_text_and_leaves_nothing_behind() {
    let home = tempfile::tempdir().unwrap();
    let mut command = dewar(&home);
    command
        .args(["bench", "--suite=conversations", "--json", "--rounds=1", "--prompt-tokens=900", "-m"])
        .arg(fixture("qwen3_5"));
    let report: Value = serde_json::from_slice(&command.output().unwrap().stdout).unwrap();
    assert!((0.95..1.0).contains(&report["dewar"]["system_reused"].as_f64().unwrap()), "{report}");
    assert_eq!(home.path().read_dir().unwrap().count(), 0);
}

#[test]
fn the_latency_suite_times_each_row_count_and_a_start() {
    let mut command = dewar(&tempfile::tempdir().unwrap());
    command
        .args(["bench", "--suite=latency", "--json", "--rounds=1", "--prompt-tokens=300", "-m"])
        .arg(fixture("qwen3_5_moe-mlx-mixed"));
    let report: Value = serde_json::from_slice(&command.output().unwrap().stdout).unwrap();
    let steps = report["steps"].as_array().unwrap();
    assert_eq!(steps.iter().map(|step| step["rows"].as_u64().unwrap()).collect::<Vec<_>>(), [1, 2, 4, 8, 16]);
    assert!(steps[0]["over_one_row"] == 1.0 && report["start_seconds"].as_f64().unwrap() > 0.0);
}

#[test]
fn the_agent_suite_replays_runs_at_their_lengths_and_counts_what_is_read_twice() {
    let (home, runs) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let mut command = dewar(&home);
    command.args(["bench", "--suite=agent", "--json", "--rounds=1", "--runs"]).arg(runs.path());
    command.arg("-m").arg(fixture("llama"));
    assert!(failure(&mut command, 1).contains("holds no answered request"));

    let messages = [("user", "Count the boats."), ("assistant", "Four."), ("user", "And the lamps?")];
    let messages = messages.map(|(role, content)| json!({"role": role, "content": content}));
    let record = |route: &str| {
        let turns = [(1, json!(5)), (3, json!(7)), (3, Value::Null)].map(|(count, tokens)| {
            json!({"route": route, "request": {"messages": messages[..count], "stream": true}, "reply_tokens": tokens})
        });
        let run = json!({"version": 1, "task": "boats", "turns": turns});
        std::fs::write(runs.path().join("boats.json"), format!("\u{FEFF}{run}\r\n")).unwrap();
    };
    record("/v1/messages");
    assert!(failure(&mut command, 1).contains("boats.json: only runs on /v1/chat/completions"));
    record("/v1/chat/completions");
    let totals = |command: &mut std::process::Command| {
        let report: Value = serde_json::from_slice(&command.output().unwrap().stdout).unwrap();
        ["reply_tokens", "read_twice"].map(|key| report["rows"][0][key].as_u64().unwrap())
    };
    assert_eq!(totals(&mut command), [12, 0]);

    // This template starts each prompt with the count of its messages.
    let template = home.path().join("restless.jinja");
    std::fs::write(&template, "{{ messages | length }}{% for one in messages %}{{ one.content }}{% endfor %}").unwrap();
    assert!(totals(command.arg("--chat-template").arg(template))[1] > 3);
}

#[test]
fn other_servers_flags_mean_what_ours_do() {
    let flags = ["-t", "3", "--draft", "ngram", "--temp", "0.25"];
    for context in ["-c", "--ctx-size", "--max-model-len"] {
        let server = Server::start(&fixture("llama"), &[&flags[..], &[context, "77"]].concat());
        let status: Value = serde_json::from_str(&server.send("/status", None).1).unwrap();
        let paths = ["/model/context", "/device/threads", "/model/drafters", "/defaults/all/temperature"];
        assert_eq!(json!(paths.map(|path| status.pointer(path))), json!([77, 3, ["lookup"], 0.25]));
    }
}
