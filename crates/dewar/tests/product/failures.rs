//! A server whose files, disk or standard error fail it.
#![cfg(unix)]

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::support::*;

const COMPLETIONS: &str = "/v1/completions";

/// Long enough for the disk cache.
fn question(seed: u64) -> Value {
    json!({"prompt": tokens(&mut fastrand::Rng::with_seed(seed), 600), "max_tokens": 4, "temperature": 0, "logprobs": 0})
}

fn wait_for_release(server: &Server) {
    let (began, status) = (Instant::now(), || serde_json::from_str::<Value>(&server.send("/status", None).1).unwrap());
    while status()["memory"]["weight_bytes"] != 0 {
        assert!(began.elapsed() < Duration::from_secs(30));
        std::thread::sleep(Duration::from_millis(20));
    }
}

#[test]
fn a_table_that_changes_under_a_server_gives_an_error_and_nothing_wrong_is_cached() {
    let expected = Server::start(&fixture("qwen4_exp"), &[]).post(COMPLETIONS, &question(2))["choices"].take();
    let index = read_json(&fixture("qwen4_exp/model.safetensors.index.json"))["weight_map"].take();
    let shard = index
        .as_object()
        .unwrap()
        .iter()
        .find(|(name, _)| name.contains("ngram_embedding"))
        .unwrap()
        .1
        .as_str()
        .unwrap();
    for is_cut in [false, true] {
        let (home, model) = (tempfile::tempdir().unwrap(), copy_of("qwen4_exp"));
        let (path, server) = (model.path().join(shard), Server::start_in(&home, model.path(), &[]));
        let (whole, file) = (fs::read(&path).unwrap(), File::options().write(true).open(&path).unwrap());
        let written = file.metadata().unwrap().modified().unwrap();
        // None of these changes what it holds.
        fs::hard_link(&path, home.path().join("link")).unwrap();
        fs::set_permissions(&path, PermissionsExt::from_mode(0o600)).unwrap();
        server.post(COMPLETIONS, &question(1));
        match is_cut {
            true => file.set_len(100).unwrap(),
            false => file.write_all_at(&vec![0; whole.len()], 0).unwrap(),
        }
        file.set_modified(written).unwrap();
        let (status, text) = server.send(COMPLETIONS, Some(&question(2).to_string()));
        assert!(status == 500 && text.contains(".safetensors: the file has changed"), "{text}");
        assert_eq!(server.send("/ready", None).0, 503);
        server.terminate();
        file.write_all_at(&whole, 0).and_then(|()| file.set_modified(written)).unwrap();
        assert_eq!(Server::start_in(&home, model.path(), &[]).post(COMPLETIONS, &question(2))["choices"], expected);
    }
}

#[test]
fn weights_that_are_cut_while_they_are_read_fail_their_check() {
    let model = copy_of("llama");
    let program = dewar_models::load(&dewar_formats::Checkpoint::open(model.path()).unwrap(), None).unwrap().program;
    assert!(program.sources()[0].check().is_ok());
    File::create(model.path().join("model.safetensors")).unwrap();
    dewar_cpu::Cpu::new(&program, dewar_cpu::Kernels::best(), 2).unwrap();
    assert!(program.sources()[0].check().unwrap_err().to_string().contains("has changed"));
}

#[test]
fn a_server_whose_released_weights_cannot_come_back_is_not_ready() {
    let model = copy_of("llama");
    let (path, server) =
        (model.path().join("model.safetensors"), Server::start(model.path(), &["--idle-release", "50ms"]));
    let (whole, expected) = (fs::read(&path).unwrap(), server.post(COMPLETIONS, &question(1))["choices"].take());
    wait_for_release(&server);
    assert_eq!(server.send("/ready", None).0, 200);
    fs::remove_file(&path).unwrap();
    let (status, text) = server.send("/ready", None);
    assert!(status == 503 && text.contains("cannot be loaded again"), "{text}");
    assert!(server.send("/status", None).1.contains(r#""state":"failed""#));
    fs::write(&path, [&whole[..whole.len() - 2], &[1, 1]].concat()).unwrap();
    assert_eq!([server.send("/ready", None).0, server.send(COMPLETIONS, Some(&question(1).to_string())).0], [503, 500]);
    fs::write(&path, whole).unwrap();
    assert_eq!(server.send("/ready", None).0, 200);
    assert_eq!(server.post(COMPLETIONS, &question(1))["choices"], expected);
}

#[test]
fn a_warning_to_a_closed_standard_error_stops_nothing() {
    let home = tempfile::tempdir().unwrap();
    let (mut server, folder) = (Server::start_in(&home, &fixture("llama"), &[]), home.path().join("cache"));
    drop(server.child.stderr.take());
    fs::write(&folder, "in the way").unwrap();
    server.post(COMPLETIONS, &question(1));
    std::thread::sleep(Duration::from_millis(300));
    fs::remove_file(&folder).unwrap();
    server.post(COMPLETIONS, &question(2));
    server.terminate();
    let reply = Server::start_in(&home, &fixture("llama"), &[]).post(COMPLETIONS, &question(2));
    assert!(reply["timings"]["cache_n"].as_u64().unwrap() > 512, "{reply}");
}
