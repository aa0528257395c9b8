//! Files that cannot be run give one message with the file and the cause, and files as people save them work.

use std::fs;
use std::path::Path;

use dewar_chat::Chat;
use dewar_cpu::{Cpu, Kernels};
use dewar_formats::Checkpoint;
use dewar_program::{Executor, PageId, RecurrentSlot, Segment, Step};
use serde_json::json;

use crate::support::*;

#[track_caller]
fn check(model: &Path, expected: &[&str]) {
    let message = failure(dewar(&tempfile::tempdir().unwrap()).args(["run", "hi", "--model"]).arg(model), 1);
    assert!(expected.iter().all(|part| message.contains(part)), "{message}");
}

fn cut(path: &Path) {
    let bytes = fs::read(path).unwrap();
    fs::write(path, &bytes[..bytes.len() / 2]).unwrap();
}

#[test]
fn missing_cut_and_foreign_files() {
    let folder = tempfile::tempdir().unwrap();
    let (file, whole) = (folder.path().join("model.gguf"), fs::read(fixture("llama.gguf")).unwrap());
    check(&file, &["model.gguf", "no such file"]);
    let huge_count = [&whole[..8], &[0xFF; 8], &whole[16..]].concat();
    let replaced = |from: &[u8], to: &[u8]| {
        let at = whole.windows(from.len()).position(|window| window == from).unwrap();
        [&whole[..at], to, &whole[at + to.len()..]].concat()
    };
    for (contents, cause) in [
        (&b""[..], "empty"),
        (b"\x89PNG and so on", "not a GGUF"),
        (b"version https://git-lfs.github.com/spec/v1\n", "LFS pointer"),
        (b"<!DOCTYPE html><html>", "web page"),
        (&whole[..whole.len() - 100], "cut short"),
        (&huge_count, "tensor count"),
        (&replaced(b"llama", b"vicun"), "unknown architecture `vicun`"),
        (&replaced(b"qwen35", b"exotic"), "unknown pre-tokenizer `exotic`"),
        (&replaced(b"blk.1.ffn_up", b"blk.1.ffn_xx"), "`blk.1.ffn_up.weight` is missing"),
    ] {
        fs::write(&file, contents).unwrap();
        check(&file, &["model.gguf", cause]);
    }
    check(folder.path(), &["no config.json", "model.gguf"]);
}

#[test]
fn damaged_folders() {
    const SHARD: &str = "model.safetensors-00002-of-00002.safetensors";
    let remove: fn(&Path) = |path| fs::remove_file(path).unwrap();
    for (name, damage, cause) in [
        (SHARD, remove, "No such file"),
        (SHARD, cut, "cut short"),
        ("tokenizer.json", remove, "No such file"),
        ("tokenizer.json", cut, "not a valid tokenizer"),
        ("config.json", cut, "not a valid JSON"),
        ("chat_template.jinja", cut, "template is not valid"),
    ] {
        let folder = copy_of("qwen3_5");
        damage(&folder.path().join(name));
        check(folder.path(), &[name, cause]);
    }
    for (change, expected) in [
        (json!({"model_type": "gpt2"}), ["config.json", "unknown architecture `gpt2`"]),
        (json!({"hidden_size": 0}), ["config.json", "`hidden_size`"]),
        (json!({"num_key_value_heads": 3}), ["config.json", "`num_key_value_heads`"]),
        (json!({"rope_scaling": {"rope_type": "yarn"}}), ["config.json", "`yarn`"]),
        (json!({"quantization_config": {"quant_method": "awq"}}), ["config.json", "`awq`"]),
        (
            json!({"intermediate_size": 97}),
            ["model.safetensors", "[96, 64], but the model's settings call for [97, 64]"],
        ),
        (json!({"num_hidden_layers": 1_000_000}), ["layers.2.", "is missing"]),
    ] {
        let folder = copy_of("llama");
        edit_json(&folder.path().join("config.json"), |config| *config = with(config, change));
        check(folder.path(), &expected);
    }
}

#[test]
fn settings_that_the_later_families_cannot_run() {
    for (name, change, cause) in [
        ("qwen3_5_moe", json!({"num_experts_per_tok": 900}), "`num_experts_per_tok` (900) is more"),
        ("qwen3_5_moe", json!({"num_experts": 2_000_000}), "mlp.gate.weight` has the shape"),
        ("qwen3_5_moe-fp8", json!({"moe_intermediate_size": 0}), "`moe_intermediate_size`"),
        ("qwen4_exp", json!({"indexer_compress_ratio": 5}), "blocks of 5 tokens"),
        ("qwen4_exp", json!({"ngram_size": 1}), "`ngram_size` (1)"),
        ("qwen4_exp", json!({"hc_count": 2_000_000}), "has the shape"),
        ("nemotron_h", json!({"hybrid_override_pattern": "M?"}), "`?` is no known kind"),
        ("nemotron_h", json!({"time_step_limit": [2, 1]}), "`time_step_limit`"),
        ("nemotron_h_moe", json!({"n_group": 2}), "`n_group`"),
        ("flint", json!({"layer_types": []}), "layer 0 no known type"),
        ("llama-exl3", json!({"intermediate_size": 1000}), "trellis` has the shape"),
    ] {
        let folder = copy_of(name);
        let path = folder.path().join("config.json");
        fs::write(&path, fs::read_to_string(&path).unwrap().replace("Infinity", "null")).unwrap();
        edit_json(&path, |config| {
            let text = if config.get("text_config").is_some() { &mut config["text_config"] } else { config };
            *text = with(text, change);
        });
        check(folder.path(), &["modèle copié", cause]);
    }
}

#[test]
fn files_saved_on_windows_give_the_same_answer() {
    let (home, folder) = (tempfile::tempdir().unwrap(), copy_of("qwen3_5"));
    let answer = || {
        dewar(&home)
            .args(["run", "hi", "--temperature=0", "--max-tokens=20", "-m"])
            .arg(folder.path())
            .output()
            .unwrap()
    };
    let clean = answer();
    for path in folder.path().read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        if path.extension().unwrap() != "safetensors" {
            fs::write(&path, format!("\u{FEFF}{}\r\n", fs::read_to_string(&path).unwrap().replace('\n', "\r\n")))
                .unwrap();
        }
    }
    assert!(clean.status.success() && clean.stdout.len() > 10);
    assert_eq!(answer().stdout, clean.stdout);
}

/// Any outcome but a panic will do.
#[test]
fn a_mutated_gguf_header_never_panics() {
    let rounds: u64 = 1000;
    let folder = tempfile::tempdir().unwrap();
    let originals = ["llama", "qwen3_5", "qwen3_5_moe", "qwen4_exp", "nemotron_h_moe", "flint"]
        .map(|name| fs::read(fixture(&format!("{name}.gguf"))).unwrap());
    let attempt = |path: &Path| -> anyhow::Result<()> {
        let checkpoint = Checkpoint::open(path)?;
        let model = dewar_models::load(&checkpoint, None)?;
        Chat::load(&checkpoint)?.tokenizer.encode("The keeper 灯台", true)?;
        let segment = Segment::chain(&[0, 0], 0, &[PageId(0)], RecurrentSlot(0), 1);
        Cpu::new(&model.program, Kernels::best(), 1)?.run(Step { segments: &[segment] })?;
        Ok(())
    };
    let refused = (0..rounds).filter(|&seed| {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut bytes = originals[rng.usize(..originals.len())].clone();
        // The settings come first, and the tensor list after the vocabulary.
        let tensor_list = bytes.windows(20).position(|window| window == b"tokenizer.ggml.bos_t").unwrap();
        let at = [rng.usize(..2000), rng.usize(..tensor_list), tensor_list + rng.usize(..2500)][rng.usize(..3)];
        bytes[at] = [0, 1, 0xFF, rng.u8(..), bytes[at].wrapping_add(1)][rng.usize(..5)];
        let path = folder.path().join("mutant.gguf");
        fs::write(&path, bytes).unwrap();
        attempt(&path).is_err()
    });
    let refused = refused.count() as u64;
    assert!(refused > rounds / 4 && refused < rounds, "{refused} were refused");
}
