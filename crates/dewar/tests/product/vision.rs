//! Images, against transformers and in the caches.

use std::sync::Arc;

use dewar_engine::{Request, Vision};
use dewar_formats::Checkpoint;
use dewar_program::{Encoder, Executor, Image, Program, Tower};
use fastrand::Rng;
use serde_json::{Value, json};

use crate::support::*;

const CHAT: &str = "/v1/chat/completions";

pub fn tower(name: &str) -> Option<Tower> {
    dewar_models::vision::load(&Checkpoint::open(&fixture(name)).unwrap(), None, &[], None, None).unwrap()
}

pub fn vision(tower: &Tower, start: impl FnOnce(&Program) -> Box<dyn Executor>) -> Vision {
    let mut encoder = Some(Encoder::new(tower, start(&tower.program)));
    Vision {
        load: Box::new(move || encoder.take().ok_or("it has been loaded".into())),
        largest_rows: tower.output_size(),
        style: tower.style,
    }
}

/// Appends one of a few images, so that they recur, and differ where their sizes do not.
pub fn add_image(rng: &mut Rng, request: &mut Request, tower: &Tower) {
    let (grid, mut pixels) = ([[1, 2], [7, 6]][rng.usize(..2)], Rng::with_seed(rng.u64(..2)));
    let rgb = (0..3 * grid[0] * grid[1] * tower.image_config.side.pow(2)).map(|_| pixels.u8(..)).collect();
    request.images.push((request.prompt.len() + 1, Arc::new(Image::new(grid, rgb))));
    request.prompt.extend([502].into_iter().chain(vec![504; grid[0] * grid[1]]).chain([503]));
}

fn case(name: &str) -> Value {
    read_json(&fixture(name).join("images.json"))
}

fn question(content: &Value) -> Value {
    json!({
        "messages": [{"role": "user", "content": content}], "max_tokens": 12, "temperature": 0, "logprobs": true,
        "ignore_eos": true, "return_token_ids": true,
    })
}

/// The largest error over the tokens that agree, and how many those are.
pub fn error(name: &str, server: &Server) -> (f64, usize) {
    let want = case(name);
    let reply = server.post(CHAT, &question(&want["content"]));
    assert_eq!(reply["usage"]["prompt_tokens"], want["prompt_tokens"]);
    let choice = &reply["choices"][0];
    let agreed = (0..12).take_while(|&at| choice["token_ids"][at] == want["greedy_ids"][at]);
    let error = |at: usize| {
        choice["logprobs"]["content"][at]["logprob"].as_f64().unwrap() - want["greedy_logprobs"][at].as_f64().unwrap()
    };
    (agreed.clone().map(|at| error(at).abs()).fold(0.0, f64::max), agreed.count())
}

#[test]
fn from_image_bytes_to_log_probabilities_both_executors_agree_with_transformers() {
    for name in ["qwen3_5", "qwen3_5_moe", "qwen4_exp", "gemma3"] {
        for (device, bound) in [("reference", 2e-3), ("cpu", 0.05)] {
            let (error, agreed) = error(name, &Server::start(&fixture(name), &["--device", device]));
            assert!(error < bound && agreed == 12, "{name} on {device}: {error} over {agreed} tokens");
        }
    }
}

#[test]
fn a_image_is_encoded_once_for_each_salt_and_not_at_all_when_the_disk_has_its_prompt() {
    let (home, mut content) = (tempfile::tempdir().unwrap(), case("qwen3_5")["content"].take());
    content[4]["text"] = json!("Tell me more. ".repeat(100));
    let ask = |server: &Server, content: &Value, salt: Option<&str>| {
        let reply = server.post(CHAT, &with(&question(content), json!({"cache_salt": salt})));
        let status: Value = serde_json::from_str(&server.send("/status", None).1).unwrap();
        (status["cache"]["encoded_images"].as_u64().unwrap(), reply["choices"].clone())
    };
    let server = Server::start_in(&home, &fixture("qwen3_5"), &[]);
    let (encoded, first) = ask(&server, &content, None);
    let swapped = json!([content[3], content[1], content[3]]);
    assert_eq!([encoded, ask(&server, &swapped, None).0, ask(&server, &swapped, Some("mine")).0], [2, 2, 4]);
    #[cfg(unix)]
    {
        server.terminate();
        assert_eq!(ask(&Server::start_in(&home, &fixture("qwen3_5"), &[]), &content, None), (0, first));
    }
}

#[test]
fn a_tower_that_is_unwanted_broken_or_too_large_leaves_a_model_that_answers() {
    let broken = copy_of("qwen3_5");
    edit_json(&broken.path().join("config.json"), |config| config["vision_config"]["depth"] = json!(2));
    let greedy = copy_of("qwen3_5");
    edit_json(&greedy.path().join("preprocessor_config.json"), |config| {
        config["size"]["longest_edge"] = json!(1 << 20)
    });
    let cases = [
        (&*fixture("qwen3_5"), &["--language-only"][..], ""),
        (broken.path(), &[], "vision tower is left out"),
        (greedy.path(), &["--max-memory", "60MiB"], "no memory for it"),
    ];
    for (model, flags, warning) in cases {
        let server = Server::start(model, flags);
        let prompt = server.post("/apply-template", &question(&case("qwen3_5")["content"]));
        assert!(server.banner.contains(warning), "{}", server.banner);
        assert_eq!(prompt["prompt"].as_str().unwrap().matches("cannot see images").count(), 2);
    }
}
