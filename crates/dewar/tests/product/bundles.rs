//! `dewar check`

use std::path::Path;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

fn check(home: &TempDir, action: &str, model: &Path, flags: &[&str]) -> (i32, String) {
    let output = dewar(home)
        .current_dir(home)
        .args(["check", action, "bündle.json", "-m"])
        .arg(model)
        .args(flags)
        .output()
        .unwrap();
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn a_bundle_repeats_across_threads_and_drafters_and_names_what_changed() {
    let (home, model) = (tempfile::tempdir().unwrap(), fixture("qwen3_5-mtp"));
    assert_eq!(check(&home, "record", &model, &["--threads=1", "--draft=off"]).0, 0);
    for flags in [["--threads=3", "--draft=lookup"], ["--threads=2", "--draft=mtp"]] {
        let (status, said) = check(&home, "compare", &model, &flags);
        assert!(status == 0 && said.contains("Identical in all 7") && !said.contains("Changed"), "{said}");
    }
    let edited = copy_of("qwen3_5-mtp");
    std::fs::write(edited.path().join("chat_template.jinja"), "{{ messages[-1].content }}").unwrap();
    for (model, flag, cause, sign) in [
        (&*model, "--quant=8bit", "the model: quantization", ": token "),
        (&model, "--device=reference", "the device: kind", ": token "),
        (&model, "--kv-cache=8bit", "the engine: bits of a cached value", ": token "),
        (edited.path(), "--draft=off", "the model: tokenizer and template", "the prompt's token 0"),
    ] {
        let (status, said) = check(&home, "compare", model, &[flag]);
        assert!(status == 1 && said.contains(cause) && said.contains(sign), "{said}");
    }
    assert!(!home.path().join("cache").exists());
}

#[test]
fn the_first_version_opens_and_one_bit_fails_it() {
    let (home, model) = (tempfile::tempdir().unwrap(), fixture("llama"));
    let file = home.path().join("bündle.json");
    let stored = std::fs::read_to_string(fixture("bundle-1.json")).unwrap();
    std::fs::write(&file, format!("\u{FEFF}{}", stored.replace('\n', "\r\n"))).unwrap();
    let compare = || {
        let (status, said) = check(&home, "compare", &model, &["--json"]);
        (status, serde_json::Deserializer::from_str(&said).into_iter::<Value>().next().unwrap().unwrap())
    };
    // The last bits are those of the machine that recorded it.
    let (_, report) = compare();
    assert!([Value::Null, json!("logprob")].contains(&report["cases"][0]["difference"]["kind"]), "{report}");
    assert!(report["changes"].as_array().unwrap().iter().all(|change| change["part"] != "model"), "{report}");

    assert_eq!(check(&home, "record", &model, &["--force"]).0, 0);
    edit_json(&file, |bundle| {
        let logprob = &mut bundle["cases"][0]["logprobs"][3];
        *logprob = json!((logprob.as_f64().unwrap() as f32).next_up());
    });
    let (status, report) = compare();
    let difference = &report["cases"][0]["difference"];
    assert_eq!((status, &difference["kind"], &difference["index"]), (1, &json!("logprob"), &json!(3)));

    for (key, value, cause) in [("version", json!(2), "upgrade it"), ("format", json!("other"), "is no bundle")] {
        edit_json(&file, |bundle| bundle[key] = value);
        let (status, said) = check(&home, "compare", &model, &[]);
        assert!(status == 1 && said.contains(cause), "{said}");
    }
}

/// An earlier release recorded it, with a tool, a past call and its result in the generic format.
#[test]
fn a_prompt_with_tools_has_the_tokens_that_it_had() {
    let home = tempfile::tempdir().unwrap();
    std::fs::copy(fixture("bundle-1-tools.json"), home.path().join("bündle.json")).unwrap();
    let said = check(&home, "compare", &fixture("llama"), &["--json"]).1;
    let report: Value = serde_json::Deserializer::from_str(&said).into_iter().next().unwrap().unwrap();
    let case = &report["cases"][0];
    assert!(
        case["name"] == "tool" && [Value::Null, json!("logprob")].contains(&case["difference"]["kind"]),
        "{report}"
    );
}

#[test]
fn a_users_prompts_are_taken_as_text_or_json_and_a_loop_fails_only_under_strict() {
    let (home, model) = (tempfile::tempdir().unwrap(), fixture("llama"));
    let record = |name: &str, text: &str, strictly: &[&str]| {
        std::fs::write(home.path().join(name), text).unwrap();
        let (status, said) = check(&home, "record", &model, &[&["--force", "--prompts", name], strictly].concat());
        let cases = read_json(&home.path().join("bündle.json"))["cases"].take();
        (status, said, cases.as_array().unwrap().iter().map(|case| case["tokens"].clone()).collect::<Vec<_>>())
    };
    let tokens = record("a.txt", "\u{FEFF}One\r\nmore\r\n--- \r\n\r\nTwo\r\n---\r\n", &[]).2;
    assert_eq!(tokens.len(), 2);
    assert_eq!(
        record("a.jsonl", "\"One\\nmore\"\n{\"messages\": [{\"role\": \"user\", \"content\": \"Two\"}]}", &[]).2,
        tokens
    );
    assert!(record("a.json", r#"[{"text": "One"}]"#, &[]).1.contains("prompt 1 has neither"));
    assert!(check(&home, "record", &model, &[]).1.contains("--force"));

    let looping = r#"[{"prompt": "One", "logit_bias": {"40": 100}}]"#;
    for (flags, expected) in [(&[][..], 0), (&["--strict"], 1)] {
        let (status, said, _) = record("a.json", looping, flags);
        for (status, said) in [(status, said), check(&home, "compare", &model, flags)] {
            assert!(status == expected && said.contains("it loops"), "{said}");
        }
    }
}

#[test]
fn values_that_are_not_finite_always_fail() {
    let (home, model) = (tempfile::tempdir().unwrap(), copy_of("llama"));
    let mut weights = std::fs::read(model.path().join("model.safetensors")).unwrap();
    weights.iter_mut().rev().take(64).for_each(|byte| *byte = 0xFF);
    std::fs::write(model.path().join("model.safetensors"), weights).unwrap();
    let (status, said) = check(&home, "record", model.path(), &[]);
    let written = Vec::from_iter(home.path().read_dir().unwrap().map(|entry| entry.unwrap().file_name()));
    assert!(status == 1 && said.contains("non-finite") && written == ["packed"], "{said}");
}
