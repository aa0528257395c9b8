//! What is checked before a model's weights are downloaded.

use std::fs;
use std::io::Write;
use std::path::Path;

use serde_json::{Map, Value, json};
use tempfile::TempDir;

use crate::mock_hub::Hub;
use crate::support::*;

const RUN: [&str; 7] = ["run", "hi", "--max-tokens", "8", "--seed", "1", "--model"];

fn hub_with(folder: &Path) -> Hub {
    let hub = Hub::start();
    hub.serve("owner/repo", folder);
    hub
}

/// The llama fixture with so wide an MLP that each unit of `width` takes 768 bytes. Its weights are a hole in the file.
fn widened(width: u64) -> TempDir {
    widened_as(("BF16", 2), width)
}

fn widened_as((dtype, bytes): (&str, u64), width: u64) -> TempDir {
    let folder = copy_of("llama");
    edit_json(&folder.path().join("config.json"), |config| config["intermediate_size"] = json!(width));
    let path = folder.path().join("model.safetensors");
    let (old, mut header, mut end) = (fs::read(&path).unwrap(), Map::new(), 0);
    for (name, tensor) in safetensors::SafeTensors::deserialize(&old).unwrap().tensors() {
        let shape: Vec<_> = tensor.shape().iter().map(|&dim| if dim == 96 { width } else { dim as u64 }).collect();
        let offsets = [end, end + bytes * shape.iter().product::<u64>()];
        header.insert(name, json!({"dtype": dtype, "shape": shape, "data_offsets": offsets}));
        end = offsets[1];
    }
    let (header, mut file) = (Value::from(header).to_string(), fs::File::create(path).unwrap());
    file.write_all(&[&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat()).unwrap();
    file.set_len(8 + header.len() as u64 + end).unwrap();
    folder
}

#[test]
fn a_model_that_would_not_load_is_refused_before_its_weights_unless_forced() {
    fn set(folder: &Path, key: &str, value: Value) {
        edit_json(&folder.join("config.json"), |config| config[key] = value);
    }
    const SHARD: &str = "model.safetensors-00002-of-00002.safetensors";
    type Damage = fn(&Path);
    let cases: [(&str, Damage, &str); 7] = [
        ("llama", |at| set(at, "model_type", json!("gpt9")), "owner/repo/config.json: unknown architecture `gpt9`"),
        ("llama", |at| set(at, "quantization_config", json!({"quant_method": "awq"})), "`awq`"),
        ("llama", |at| set(at, "intermediate_size", json!(128)), "owner/repo/model.safetensors: "),
        ("llama", |at| fs::remove_file(at.join("tokenizer.json")).unwrap(), "owner/repo/tokenizer.json: "),
        ("llama", |at| fs::write(at.join("model.safetensors"), "version https://git-lfs").unwrap(), "LFS pointer"),
        ("llama", |at| fs::write(at.join("model.safetensors"), [0xFF; 100_000]).unwrap(), "repo/model.safetensors: "),
        ("qwen3_5", |at| fs::remove_file(at.join(SHARD)).unwrap(), SHARD),
    ];
    for (model, damage, cause) in cases {
        let folder = copy_of(model);
        damage(folder.path());
        let hub = hub_with(folder.path());
        for command in [&["pull"][..], &RUN, &["doctor", "--model"]] {
            let message = failure(hub.dewar(command).arg("owner/repo"), 1);
            assert!(message.contains(cause) && message.contains("--force") == (command == ["pull"]), "{message}");
        }
        assert!(hub.downloads().is_empty() && hub.home.path().join("models").read_dir().unwrap().count() == 0);
        hub.run(&["pull", "--force", "owner/repo"]);
        assert_eq!(hub.stored(), ["owner/repo"]);
    }
}

#[test]
fn a_model_that_would_not_fit_is_refused_with_one_that_does() {
    let folder = widened(1 << 21);
    let hub = hub_with(folder.path());
    // So that all 1.5 GiB would arrive, if Dewar did not hang up.
    hub.ignore_ranges();
    for command in [&["pull"][..], &RUN] {
        let message = failure(hub.dewar(command).args(["owner/repo", "--max-memory", "600MiB"]), 1);
        assert!(message.contains("--max-memory allows 600 MiB") && message.contains("such as smol:135m"), "{message}");
    }
    assert!(hub.downloads().is_empty() && hub.stored().is_empty());
}

#[test]
fn a_model_that_fits_only_when_quantized_is_pulled_with_a_warning() {
    let folder = widened(1 << 14);
    let hub = hub_with(folder.path());
    let refusal = failure(hub.dewar(&RUN).args(["owner/repo", "--max-memory", "1MiB"]), 1);
    let needed: u64 = refusal.split_whitespace().last().unwrap().trim_end_matches("MiB").parse().unwrap();
    let (_, said) = hub.run(&["pull", "owner/repo", "--max-memory", &format!("{}MiB", needed - 1)]);
    assert!(said.contains("will need --quant") && hub.stored() == ["owner/repo"], "{said}");
}

#[test]
fn doctor_plans_from_headers_what_it_plans_from_files() {
    let gguf = tempfile::tempdir().unwrap();
    fs::create_dir(gguf.path().join("UD-Q4_K_XL")).unwrap();
    fs::copy(fixture("qwen3_5-mtp.gguf"), gguf.path().join("UD-Q4_K_XL/m-UD-Q4_K_XL.gguf")).unwrap();
    let sidecar = copy_of("qwen3_5-mtp");
    split_off_head(sidecar.path());
    for (folder, name) in [(gguf.path(), "owner/repo:Q4_K_XL"), (sidecar.path(), "owner/repo")] {
        let hub = hub_with(folder);
        let fit = || {
            let fit = hub.report(&["doctor", "--threads", "1", "--model", name])["model"].take();
            ["download_bytes", "drafters", "weight_bytes", "cache_bytes", "context"].map(|key| fit[key].clone())
        };
        let before = fit();
        assert!(hub.downloads().is_empty() && hub.stored().is_empty() && before[0].as_u64().unwrap() > 100_000);
        assert_eq!(before[1], json!(["lookup", format!("the MTP head of {name}")]));
        hub.run(&["pull", name]);
        let (requests, after) = (hub.requests(), fit());
        assert_eq!((&after[0], &after[1..], hub.requests()), (&json!(0), &before[1..], requests));
    }
}

/// Leaves the model in `model.safetensors`, and its head in `mtp.safetensors`.
fn split_off_head(folder: &Path) {
    let shards = ["00001", "00002"].map(|part| folder.join(format!("model.safetensors-{part}-of-00002.safetensors")));
    let bytes = shards.each_ref().map(|shard| fs::read(shard).unwrap());
    let tensors = bytes.iter().flat_map(|bytes| safetensors::SafeTensors::deserialize(bytes).unwrap().tensors());
    let (head, model): (Vec<_>, Vec<_>) = tensors.partition(|(name, _)| name.starts_with("mtp."));
    for (name, tensors) in [("mtp.safetensors", head), ("model.safetensors", model)] {
        fs::write(folder.join(name), safetensors::serialize(tensors, None).unwrap()).unwrap();
    }
    shards.iter().for_each(|shard| fs::remove_file(shard).unwrap());
}

#[test]
fn drafters_are_pulled_without_complaint_and_checked_against_their_model() {
    let (whole, lone) = (copy_of("qwen3_5-mtp"), tempfile::tempdir().unwrap());
    split_off_head(whole.path());
    fs::rename(whole.path().join("mtp.safetensors"), lone.path().join("mtp.safetensors")).unwrap();
    let hub = hub_with(lone.path());
    let message = failure(hub.dewar(&RUN).arg(fixture("llama")).args(["--draft", "owner/repo"]), 1);
    assert!(message.contains("cannot draft for llama") && hub.downloads().is_empty(), "{message}");
    for hub in [hub, hub_with(&fixture("dflash2"))] {
        let (_, said) = hub.run(&["pull", "owner/repo"]);
        assert!(!said.contains("warning") && hub.stored() == ["owner/repo"], "{said}");
        hub.run(&[&RUN[..], &[whole.path().to_str().unwrap(), "--draft", "owner/repo", "--offline"]].concat());
    }
}

#[test]
fn every_shard_that_the_index_names_is_downloaded() {
    const SHARD: &str = "model.safetensors-00002-of-00002.safetensors";
    let folder = copy_of("qwen3_5");
    fs::rename(folder.path().join(SHARD), folder.path().join("rest.safetensors")).unwrap();
    let index = folder.path().join("model.safetensors.index.json");
    fs::write(&index, fs::read_to_string(&index).unwrap().replace(SHARD, "rest.safetensors")).unwrap();
    let hub = hub_with(folder.path());
    let answer = |model: &str| hub.run(&[&RUN[..], &[model]].concat()).0;
    assert_eq!(answer("owner/repo"), answer(fixture("qwen3_5").to_str().unwrap()));
}

#[test]
fn every_family_and_format_is_planned_from_its_headers_as_from_its_files() {
    let mut checked = 0;
    for entry in fixture("").read_dir().unwrap().flatten() {
        let (path, folder) = (entry.path(), tempfile::tempdir().unwrap());
        // A GGUF model was made from the folder of its name.
        if !path.with_extension("").join("expected.json").exists() {
            continue;
        }
        let is_gguf = fs::copy(&path, folder.path().join("m.gguf")).is_ok();
        let hub = hub_with(if is_gguf { folder.path() } else { &path });
        // The refusal tells the memory that the plan needs.
        let needs = |model: &Path| {
            let message = failure(hub.dewar(&RUN).arg(model).args(["--max-memory", "1MiB"]), 1);
            message.split_once(" needs ").expect(&message).1.to_owned()
        };
        assert_eq!(needs("owner/repo".as_ref()), needs(&path), "{}", path.display());
        hub.run(&["pull", "owner/repo"]);
        checked += 1;
    }
    assert!(checked > 20);
}

#[test]
fn a_split_gguf_in_a_subfolder_is_checked_downloaded_and_run() {
    let folder = tempfile::tempdir().unwrap();
    let path = |part| folder.path().join(format!("UD-Q4_K_XL/m-UD-Q4_K_XL-0000{part}-of-00002.gguf"));
    // These take 64 bytes, so the tensors stay aligned.
    let keys = |part: u8| {
        let key = |name: &str, kind: u32, value: &[u8]| {
            [&(name.len() as u64).to_le_bytes(), name.as_bytes(), &kind.to_le_bytes(), value].concat()
        };
        [key("split.no", 2, &[part, 0]), key("split.count", 2, &[2, 0]), key("fill", 0, &[0])].concat()
    };
    let whole = fs::read(fixture("llama.gguf")).unwrap();
    let count = u64::from_le_bytes(whole[16..24].try_into().unwrap()) + 3;
    fs::create_dir(folder.path().join("UD-Q4_K_XL")).unwrap();
    fs::write(path(1), [&whole[..16], &count.to_le_bytes(), &keys(0), &whole[24..]].concat()).unwrap();
    let hub = hub_with(folder.path());
    let second = |part| [&whole[..8], &0u64.to_le_bytes(), &3u64.to_le_bytes(), &keys(part), &[0; 8]].concat();
    fs::write(path(2), second(0)).unwrap();
    let message = failure(&mut hub.dewar(&["pull", "owner/repo:Q4_K_XL"]), 1);
    assert!(message.contains("owner/repo/UD-Q4_K_XL/m-UD-Q4_K_XL-00002") && hub.downloads().is_empty(), "{message}");

    fs::write(path(2), second(1)).unwrap();
    let answer = |model: &str| hub.run(&[&RUN[..], &[model]].concat()).0;
    assert_eq!(answer("owner/repo:Q4_K_XL"), answer(fixture("llama.gguf").to_str().unwrap()));
}

#[cfg(target_os = "linux")]
#[test]
fn in_a_terminal_a_large_download_that_was_not_named_is_asked_for() {
    let (folder, hub) = (widened_as(("F32", 4), 1_350_000), Hub::start());
    hub.serve("HuggingFaceTB/SmolLM3-3B", folder.path());
    let keys = hub.home.path().join("keys");
    fs::write(&keys, "n\n").unwrap();
    // `script` gives its command a terminal.
    let line = format!("'{}' run hi --max-memory 5GiB", env!("CARGO_BIN_EXE_dewar"));
    let mut command = std::process::Command::new("/usr/bin/script");
    command.env_clear().envs(hub.dewar(&[]).get_envs().filter_map(|(name, value)| Some((name, value?))));
    let output = command.args(["-qec", &line, "/dev/null"]).stdin(fs::File::open(keys).unwrap()).output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout);
    assert!(said.contains("Download HuggingFaceTB/SmolLM3-3B (1.93 GiB)? [y/N]"), "{said}");
    assert!(output.status.code() == Some(1) && said.contains("nothing was downloaded") && hub.downloads().is_empty());
}

#[test]
fn the_stored_token_a_socks_proxy_and_offline_mode_count_as_in_hugging_faces_library() {
    let hub = hub_with(&fixture("llama"));
    let stored = hub.home.path().join("hf");
    fs::create_dir(&stored).and_then(|()| fs::write(stored.join("token"), "\u{FEFF}hf_stored\r\n")).unwrap();
    let token = |variables: &[(&str, &str)]| {
        let output =
            hub.dewar(&["serve", "--check", "-m", "owner/repo"]).envs(variables.iter().copied()).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        hub.token()
    };
    assert_eq!(token(&[("HF_TOKEN", "hf_given")]).unwrap(), "hf_given");
    assert_eq!(token(&[("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")]), None);
    let socks = hub.url.replace("http", "socks5");
    assert_eq!(token(&[("ALL_PROXY", &socks), ("HF_ENDPOINT", "http://hub.invalid")]).unwrap(), "hf_stored");
    let before = hub.requests();
    assert!(failure(hub.dewar(&["pull", "owner/repo"]).env("HF_HUB_OFFLINE", "1"), 1).contains("HF_HUB_OFFLINE"));
    assert_eq!(hub.requests(), before);
}

#[test]
fn an_index_may_name_a_shard_in_a_subfolder() {
    let folder = copy_of("llama");
    let names = dewar_formats::Checkpoint::open(folder.path()).unwrap().names().map(String::from).collect::<Vec<_>>();
    let index = |shard: &str| {
        let map: serde_json::Map<_, _> = names.iter().map(|name| (name.clone(), shard.into())).collect();
        fs::write(
            folder.path().join("model.safetensors.index.json"),
            serde_json::json!({"weight_map": map}).to_string(),
        )
        .unwrap();
    };
    fs::create_dir(folder.path().join("Q4")).unwrap();
    fs::rename(folder.path().join("model.safetensors"), folder.path().join("Q4/model.safetensors")).unwrap();
    index("Q4/../../model.safetensors");
    assert!(dewar_formats::Checkpoint::open(folder.path()).err().unwrap().to_string().contains("weight_map"));
    index("Q4/model.safetensors");
    let hub = hub_with(folder.path());
    let answer = |model: &str| hub.run(&[&RUN[..], &[model]].concat()).0;
    assert_eq!(answer("owner/repo"), answer(fixture("llama").to_str().unwrap()));
}

#[test]
fn pulling_again_updates_a_model_and_keeps_the_old_one_until_the_new_one_is_whole() {
    let (hub, newer) = (hub_with(&fixture("llama")), copy_of("qwen3"));
    let (answer, pull) = (|| hub.run(&[&RUN[..], &["owner/repo"]].concat()).0, ["pull", "owner/repo"]);
    let (old_path, old) = (hub.run(&pull).0, answer());
    assert_eq!((hub.run(&pull).0, hub.downloads().len()), (old_path.clone(), 1));

    hub.serve("owner/repo", newer.path());
    fs::write(newer.path().join("COMMIT"), "decade").unwrap();
    // A folder in the place of the new weights fails their download.
    let obstacle = hub.home.path().join("models/owner/repo/decade/model.safetensors.part");
    fs::create_dir_all(&obstacle).unwrap();
    assert!(!hub.dewar(&pull).output().unwrap().status.success() && answer() == old);
    fs::remove_dir(obstacle).unwrap();
    assert!(hub.run(&pull).0.contains("decade") && answer() != old && !Path::new(old_path.trim()).exists());
    assert_eq!(hub.stored(), ["owner/repo"]);
}
