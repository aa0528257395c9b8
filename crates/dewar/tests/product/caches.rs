//! The caches, as a user meets them.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

/// A long system text, then the turns.
fn chat(turns: &[&str]) -> Value {
    let system = json!({"role": "system", "content": "The keeper wrote 12 numbers down. ".repeat(60)});
    let turn = |(text, role): (&&str, &&str)| json!({"role": role, "content": text});
    let messages: Value =
        [system].into_iter().chain(turns.iter().zip(["user", "assistant"].iter().cycle()).map(turn)).collect();
    json!({"messages": messages, "max_tokens": 12, "seed": 1, "logprobs": true, "ignore_eos": true})
}

/// The choices, the tokens that were reused, and those that were read.
fn answer(server: &Server, body: &Value) -> (Value, u64, u64) {
    let reply = server.post("/v1/chat/completions", body);
    let count = |name: &str| reply["timings"][name].as_u64().unwrap();
    assert_eq!(reply["usage"]["prompt_tokens_details"]["cached_tokens"], count("cache_n"));
    (reply["choices"].clone(), count("cache_n"), count("prompt_n"))
}

fn cache(home: &TempDir, args: &[&str]) -> Value {
    serde_json::from_slice(&dewar(home).arg("cache").args(args).arg("--json").output().unwrap().stdout).unwrap()
}

#[test]
fn only_what_differs_is_read_again_in_memory_and_after_a_restart() {
    for model in ["llama", "qwen3_5", "qwen3_5_moe", "qwen4_exp", "nemotron_h_moe", "flint"].map(fixture) {
        let home = tempfile::tempdir().unwrap();
        let bodies = [chat(&["Who?"]), chat(&["Who?", "Not what it wrote", "Why?"]), chat(&["Another matter"])];
        let cold = bodies.each_ref().map(|body| answer(&Server::start(&model, &["--cache-disk", "off"]), body));
        for restarts in [false, true] {
            let mut server = Server::start_in(&home, &model, &[]);
            for (index, (body, (choices, _, whole))) in bodies.iter().zip(&cold).enumerate() {
                let (found, reused, read) = answer(&server, &with(body, json!({"cache_salt": restarts.to_string()})));
                assert_eq!((&found, reused + read), (choices, *whole));
                assert!(
                    if index == 0 { reused == 0 } else { reused > 512 && read < 70 },
                    "{index}: {reused} and {read}"
                );
                if restarts {
                    server.terminate();
                    server = Server::start_in(&home, &model, &[]);
                }
            }
        }
    }
}

#[test]
fn anything_that_changes_the_bits_misses_and_dewar_cache_shows_and_clears_it_all() {
    let (home, folder, body) = (tempfile::tempdir().unwrap(), copy_of("llama"), chat(&["Who?"]));
    let reused = |flags: &[&str]| {
        let server = Server::start_in(&home, folder.path(), flags);
        let reused = answer(&server, &body).1;
        server.terminate();
        reused > 0
    };
    assert!(!reused(&["--cache-disk", "off"]));
    assert_eq!(Vec::from_iter(home.path().read_dir().unwrap().map(|entry| entry.unwrap().file_name())), ["servers"]);
    assert_eq!(
        [&[][..], &["--threads", "1"], &["--quant", "8bit"], &["--device", "reference"], &["--kv-cache", "8bit"]]
            .map(reused),
        [false, true, false, false, false]
    );
    edit_json(&folder.path().join("config.json"), |config| config["rope_theta"] = json!(400_000));
    assert!(!reused(&[]));
    let weights = folder.path().join("model.safetensors");
    let mut bytes = std::fs::read(&weights).unwrap();
    bytes[200_000] ^= 1;
    std::fs::write(weights, bytes).unwrap();
    assert!(!reused(&[]));

    let report = cache(&home, &[]);
    assert!(report["models"].as_array().unwrap().len() == 6 && report["bytes"].as_u64().unwrap() > 0);
    assert!(report["models"][0]["kept_until"].as_str().unwrap() > report["models"][0]["last_use"].as_str().unwrap());
    assert_eq!(cache(&home, &["clear"])["removed_bytes"], report["bytes"]);
    assert!(cache(&home, &[])["bytes"] == 0 && !reused(&[]));
}

#[test]
fn quantized_weights_get_the_kv_cache_that_their_family_bears() {
    for (model, expected) in [("llama", [true, false]), ("granitemoe", [false, true])] {
        let choices = |kind| {
            let server = Server::start(&fixture(model), &["--quant", "8bit", "--kv-cache", kind]);
            answer(&server, &chat(&["Who?"])).0
        };
        let by_default = choices("auto");
        assert_eq!(["8bit", "f16"].map(|kind| choices(kind) == by_default), expected, "{model}");
    }
}

#[test]
fn servers_that_are_killed_while_they_write_leave_no_wrong_answer() {
    let (home, model) = (tempfile::tempdir().unwrap(), fixture("qwen3_5"));
    let survivor = Server::start_in(&home, &model, &[]);
    let expected = answer(&Server::start(&model, &[]), &chat(&["Who?"])).0;
    for delay in 0..12 {
        let (victim, body) =
            (Server::start_in(&home, &model, &[]), with(&chat(&["Who?"]), json!({"cache_salt": delay.to_string()})));
        let _connection = send_raw(&victim, &body);
        std::thread::sleep(Duration::from_millis(2 * delay));
        drop(victim);
        assert_eq!(answer(&survivor, &body).0, expected);
    }
}

fn send_raw(server: &Server, body: &Value) -> TcpStream {
    let (mut stream, body) = (TcpStream::connect(server.url.trim_start_matches("http://")).unwrap(), body.to_string());
    write!(
        stream,
        "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    )
    .unwrap();
    stream
}

#[test]
fn clients_that_leave_give_up_their_places() {
    let folder = copy_of("llama");
    edit_json(&folder.path().join("config.json"), |config| config["max_position_embeddings"] = json!(1 << 20));
    let server = Server::start(folder.path(), &["--cache-disk", "off"]);
    for stream in [true, false] {
        // More than there are lanes, and each would take hours.
        let endless = with(&chat(&["Who?"]), json!({"max_tokens": null, "stream": stream}));
        let mut connections = vec![send_raw(&server, &endless)];
        // Read before the others are sent: they may overtake it, and leave it queued with nothing to say.
        if stream {
            connections[0].read_exact(&mut [0; 2000]).unwrap();
        }
        connections.extend((1..24).map(|_| send_raw(&server, &endless)));
        // It runs only once it has taken a lane from one of them.
        answer(&server, &with(&chat(&["Me first"]), json!({"priority": "foreground"})));
        drop(connections);
        assert!(answer(&server, &with(&chat(&["Me last"]), json!({"priority": 1}))).1 > 512);
    }
}

#[test]
fn released_weights_come_back_only_if_they_are_the_same() {
    let (folder, body) = (copy_of("qwen3_5"), chat(&["Who?"]));
    let server = Server::start(folder.path(), &["--idle-release", "0s", "--cache-disk", "off"]);
    let (first, config) = (answer(&server, &body), folder.path().join("config.json"));
    let set_epsilon =
        |epsilon: f64| edit_json(&config, |config| config["text_config"]["rms_norm_eps"] = json!(epsilon));
    set_epsilon(1e-3);
    // A request that arrives before the release is still served.
    let refusal = (0..100)
        .map(|_| server.send("/v1/chat/completions", Some(&body.to_string())))
        .find(|(status, _)| *status != 200);
    assert!(refusal.is_some_and(|(status, text)| status == 500 && text.contains("has changed")));
    set_epsilon(1e-6);
    let again = answer(&server, &body);
    assert!(again.0 == first.0 && again.1 > 512);
}
