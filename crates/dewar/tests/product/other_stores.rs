//! Models that Ollama, LM Studio and Hugging Face's libraries have downloaded.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::json;

use crate::mock_hub::Hub;
use crate::support::*;

fn write(path: &Path, bytes: &[u8]) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, bytes).unwrap();
}

fn add_to_ollama(home: &Path, name: &str, layers: &[(&str, &[u8])]) {
    let layer = |&(kind, bytes): &(&str, &[u8])| {
        let hash = blake3::hash(bytes);
        write(&home.join(format!("ollama/blobs/sha256-{hash}")), bytes);
        json!({"mediaType": format!("application/vnd.ollama.image.{kind}"), "digest": format!("sha256:{hash}"), "size": bytes.len()})
    };
    let manifest = json!({"schemaVersion": 2, "layers": Vec::from_iter(layers.iter().map(layer))});
    write(&home.join("ollama/manifests/registry.ollama.ai/library").join(name), manifest.to_string().as_bytes());
}

fn files(folder: &Path) -> Vec<(PathBuf, std::time::SystemTime)> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let with_inner =
        |path: PathBuf| [vec![(path.clone(), path.metadata().unwrap().modified().unwrap())], files(&path)].concat();
    entries.flat_map(|entry| with_inner(entry.path())).collect()
}

#[test]
fn they_are_listed_and_run_in_place() {
    let (hub, gguf) = (Hub::start(), fs::read(fixture("llama.gguf")).unwrap());
    let home = hub.home.path();
    let own = [("model", &gguf[..]), ("system", b"Be terse."), ("params", br#"{"temperature": 0, "mirostat": 2}"#)];
    add_to_ollama(home, "tiny/latest", &own);
    add_to_ollama(home, "gemma4/31b", &own[..1]);
    add_to_ollama(home, "tuned/1b", &[own[0], ("adapter", b"")]);
    add_to_ollama(home, "far/cloud", &[]);
    // The same length, so that the header stays whole.
    let mut variant = fs::read(fixture("llama.gguf")).unwrap();
    let at = variant.windows(19).position(|name| name == b"blk.0.attn_q.weight").unwrap();
    variant[at..at + 8].copy_from_slice(b"v.blk.0.");
    add_to_ollama(home, "variant/latest", &[("model", &variant)]);
    for name in ["m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "mmproj-F16.gguf"] {
        write(&home.join(".lmstudio/models/maker/m-GGUF").join(name), &gguf);
    }
    write(&home.join("hf/hub/models--org--qwen/refs/main"), b"abc");
    for entry in fixture("qwen3").read_dir().unwrap().flatten() {
        write(
            &home.join("hf/hub/models--org--qwen/snapshots/abc").join(entry.file_name()),
            &fs::read(entry.path()).unwrap(),
        );
    }
    let theirs = || ["ollama", ".lmstudio", "hf"].map(|store| files(&home.join(store)));
    let before = theirs();

    let (listed, _) = hub.run(&["list"]);
    for (name, remark) in
        [("tuned:1b", "`adapter`"), ("far:cloud", "cloud models"), ("variant:latest", "Ollama's own layout")]
    {
        assert!(listed.lines().any(|line| line.starts_with(name) && line.contains(remark)), "{listed}");
    }
    let server = Server::start_with(hub.dewar(&[]), Path::new("tiny"), &["--on-demand"]);
    assert!(server.banner.contains("without these of Ollama's: `mirostat`"), "{}", server.banner);
    let names = ["tiny:latest", "ollama:gemma4:31b", "maker/m-GGUF:Q4_K_M", "maker/m-GGUF:UD-Q4_K_M", "org/qwen"];
    assert_eq!(each(&server.get("/v1/models")["data"], "/id"), names);
    for name in names {
        assert_eq!(
            server.post("/v1/completions", &json!({"model": name, "prompt": "Hi", "max_tokens": 1}))["model"],
            name
        );
    }
    let question = json!({"model": "tiny", "messages": [{"role": "user", "content": "Hi"}]});
    assert!(server.post("/apply-template", &question)["prompt"].as_str().unwrap().contains("system\nBe terse."));
    assert_eq!(server.get("/props")["default_generation_settings"]["params"]["temperature"], 0.0);
    assert!(server.refusal("/api/chat", &with(&question, json!({"model": "tuned:1b"}))).contains("`adapter`"));
    hub.run(&["run", "--model", "org/qwen", "--max-tokens", "1", "Hi"]);
    assert!(theirs() == before && hub.requests() == 0 && hub.stored().is_empty());
}
