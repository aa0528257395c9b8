//! The publishers' chat templates and vocabularies, which are read in place from llama.cpp's source package.
//! `LLAMA_CPP_SOURCE` names its folder.

use std::path::{Path, PathBuf};
use std::process::Command;

use dewar_formats::{Checkpoint, read_text};
use serde_json::{Value, json};

use crate::grammar::tests::{accepts, strict};
use crate::testing::*;
use crate::*;

/// Each template of a family that Dewar runs, with its formats for calls and for reasoning, and the token after calls.
#[rustfmt::skip]
const TEMPLATES: &[(&str, &str, Option<&str>, &str)] = &[
    ("GLM-4.7-Flash", "key-value", Some("think"), "<|observation|>"),
    ("HuggingFaceTB-SmolLM3-3B", "generic", Some("think"), "<|im_end|>"),
    ("LFM2-8B-A1B", "pythonic", None, "<|im_end|>"),
    ("LFM2.5-8B-A1B", "pythonic", Some("think"), "<|im_end|>"),
    ("LFM2.5-Instruct", "pythonic", Some("think"), "<|im_end|>"),
    ("MiniMax-M2", "minimax", Some("think"), "[e~["),
    ("Mistral-Small-3.2-24B-Instruct-2506", "mistral", None, "</s>"),
    ("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "parameters", Some("think"), "<|im_end|>"),
    ("NVIDIA-Nemotron-Nano-v2", "nemotron", Some("think"), "<SPECIAL_12>"),
    ("Qwen-QwQ-32B", "hermes", Some("think"), "<|im_end|>"),
    ("Qwen-Qwen2.5-7B-Instruct", "hermes", None, "<|im_end|>"),
    ("Qwen-Qwen3-0.6B", "hermes", Some("think"), "<|im_end|>"),
    ("Qwen3-Coder", "parameters", None, "<|im_end|>"),
    ("Qwen3.5-4B", "parameters", Some("think"), "<|im_end|>"),
    ("deepseek-ai-DeepSeek-R1-Distill-Llama-8B", "deepseek-r1", Some("think"), "<｜end▁of▁sentence｜>"),
    ("deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", "deepseek-r1", Some("think"), "<｜end▁of▁sentence｜>"),
    ("deepseek-ai-DeepSeek-V3.1", "deepseek", Some("think"), "<｜end▁of▁sentence｜>"),
    ("google-gemma-2-2b-it", "generic", None, "<end_of_turn>"),
    ("google-gemma-4-31B-it", "gemma", Some("gemma"), "<|tool_response>"),
    ("google-gemma-4-31B-it-interleaved", "gemma", Some("gemma"), "<turn|>"),
    ("ibm-granite-granite-3.3-2B-Instruct", "granite", Some("granite"), "<|end_of_text|>"),
    ("ibm-granite-granite-4.0", "hermes", None, "<|end_of_text|>"),
    ("ibm-granite-granite-4.1", "hermes", None, "<|end_of_text|>"),
    ("meta-llama-Llama-3.1-8B-Instruct", "llama3", None, "<|eot_id|>"),
    ("meta-llama-Llama-3.2-3B-Instruct", "llama3", None, "<|eot_id|>"),
    ("meta-llama-Llama-3.3-70B-Instruct", "llama3", None, "<|eot_id|>"),
    ("microsoft-Phi-3.5-mini-instruct", "generic", None, "<|end|>"),
    ("mistralai-Ministral-3-14B-Reasoning-2512", "mistral", Some("mistral"), "</s>"),
    ("mistralai-Mistral-Nemo-Instruct-2407", "mistral-list", None, "</s>"),
    ("muse-glimmer", "muse", Some("muse"), "<|eot|>"),
    ("openai-gpt-oss-120b", "harmony", Some("harmony"), "<|call|>"),
    ("poolside-Laguna-S-2.1", "key-value", Some("think"), "</assistant>"),
    ("poolside-Laguna-XS-2.1", "key-value-lines", Some("think"), "</assistant>"),
    ("poolside-Laguna-XS.2", "key-value-lines", Some("think"), "</assistant>"),
    ("unsloth-mistral-Devstral-Small-2507", "mistral", None, "</s>"),
];

fn models() -> PathBuf {
    Path::new(&std::env::var_os("LLAMA_CPP_SOURCE").expect("LLAMA_CPP_SOURCE is set by .ci/common")).join("models")
}

/// With its markup as control tokens, as the real vocabularies have most of it.
fn published(name: &str, last: &str) -> Chat {
    #[rustfmt::skip]
    const CONTROLS: [&str; 17] = [
        "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|eom|>", "<|\"|>", "<|channel>",
        "<channel|>", "<|tool_call>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[THINK]", "<｜tool▁call▁begin｜>",
        "<｜tool▁sep｜>", "<|tool_call_start|>",
    ];
    let file = models().join(format!("templates/{name}.jinja"));
    let mut chat = chat_of(&file, None, &[&CONTROLS[..], &[last]].concat(), [Some("<s>"), Some("</s>")]);
    chat.end_tokens.insert(0, chat.tokenizer.id(last).unwrap());
    chat
}

fn text(chat: &Chat, conversation: &Conversation) -> Result<String, Error> {
    Ok(chat.prompt(conversation, None, usize::MAX)?.text())
}

/// Two things in Jinja2 that the template engine has no hook for. Neither touches a family that Dewar lists.
fn with_known_departures(name: &str, expected: &str) -> String {
    let replacements: &[_] = match name {
        // `~` writes a very small number without an exponent.
        _ if name.starts_with("GigaChat3") => &[("minimum: 1e-07", "minimum: 0.0000001")],
        "meetkai-functionary-medium-v3.2.jinja" => &[("Minimum=1e-07", "Minimum=0.0000001")],
        // Text that is added to a `safe` string is not escaped for HTML.
        "meetkai-functionary-medium-v3.1.jinja" => {
            &[("&#34;", "\""), ("&#39;", "'"), ("&lt;", "<"), ("&gt;", ">"), ("&amp;", "&")]
        }
        _ => &[],
    };
    replacements.iter().fold(expected.into(), |text: String, (from, to)| text.replace(from, to))
}

fn nfc(text: &str) -> String {
    tokenizers::NormalizedString::from(text).nfc().get().into()
}

fn result(id: &str, content: &str) -> Message {
    Message { call_id: Some(id.into()), ..Message::new(Role::Tool, content) }
}

#[test]
#[ignore = "needs llama.cpp's source and transformers"]
fn every_template_renders_as_in_transformers_or_is_refused_as_there() {
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tools/render_templates.py");
    let output = Command::new("python").arg(script).arg(models().join("templates")).output().unwrap();
    let all: Value = serde_json::from_slice(&output.stdout)
        .unwrap_or_else(|_| panic!("{}", String::from_utf8_lossy(&output.stderr)));
    let (cases, mut faults) = (all["cases"].as_array().unwrap(), Vec::new());
    let templates = all["rendered"].as_object().unwrap();
    assert!(templates.len() >= 70);
    for (name, rendered) in templates {
        let template = Template::from_file(&models().join("templates").join(name), [Some("<s>"), Some("</s>")]);
        let template = template.map(|template| template.on("2026-01-01".parse().unwrap())).map_err(|it| it.to_string());
        let fault = |(index, (case, expected)): (usize, (&Value, &Value))| {
            let found =
                template.as_ref().map_err(String::clone).and_then(|it| it.render(case).map_err(|it| it.to_string()));
            match (found, expected.as_str().map(|text| with_known_departures(name, text))) {
                (Err(_), None) => None,
                // Python itself fails there, as on a loop over `None`, though the template has no objection.
                (Ok(_), None) if expected["kind"] == "TypeError" => None,
                // In Jinja2, `spec.items` is the dictionary's method, and so this template never reads an array's items.
                (Err(cause), Some(_)) if name.contains("command-r-plus") && cause.contains("additionalProperties") => {
                    None
                }
                (Ok(found), Some(expected)) => (found != expected).then(|| {
                    let same = found.chars().zip(expected.chars()).take_while(|(a, b)| a == b).count();
                    let around = |text: &str| String::from_iter(text.chars().skip(same.saturating_sub(30)).take(80));
                    format!("{name}, case {index}: {:?} for {:?}", around(&found), around(&expected))
                }),
                (Ok(_), None) => Some(format!("{name}, case {index}: not refused, though {}", expected["refused"])),
                (Err(cause), Some(_)) => Some(format!("{name}, case {index}: {cause}")),
            }
        };
        faults.extend(cases.iter().zip(rendered.as_array().unwrap()).enumerate().find_map(fault));
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

/// What the template writes for a reply is what its model would write, so the parser and the grammar must take it.
#[test]
#[ignore = "needs llama.cpp's source"]
fn calls_and_reasoning_make_the_round_trip_under_any_chunking() {
    let (mut rng, mut faults) = (fastrand::Rng::with_seed(1), Vec::new());
    for &(name, tools, reasoning, last) in TEMPLATES {
        let chat = published(name, last);
        if (chat.tool_format().name, chat.reasoning_format()) != (tools, reasoning) {
            faults.push(format!("{name}: {} and {:?}", chat.tool_format().name, chat.reasoning_format()));
            continue;
        }
        let asked =
            Conversation { thinking: Some(true), checks_arguments: true, ..asking(vec![every_kind(), strict()]) };
        let loose = json!({"count": 2, "list": [true, "x]", {"k": 1.5}], "text": "a <b> \"灯\"\n  }"});
        let calls = [("f", loose), ("open", json!({"count": 3, "mode": "rw", "point": {"x": 1}}))];
        let calls = calls.map(|(name, arguments)| Call { id: format!("id_{name}"), ..call(name, arguments) });
        let calls = &calls[..if chat.caps.markup.has_one_call_a_turn() { 1 } else { 2 }];
        let mut longer = asked.clone();
        longer.messages.push(Message {
            reasoning: "Hm, so.".into(),
            calls: calls.into(),
            ..Message::new(Role::Assistant, "")
        });
        longer.messages.extend(calls.iter().map(|call| result(&call.id, "done")));

        // Some templates leave out of the history what their prompt opens, so the reply starts at the turn's text.
        let prompt = chat.prompt(&asked, None, usize::MAX).unwrap();
        let (before, whole) = (prompt.text(), text(&chat, &longer).unwrap());
        let (start, tail) = (chat.caps.markup.reasoning.start, before.rsplit("Go").next().unwrap());
        let turn = whole.rsplit("Go").next().unwrap();
        let reply = match turn.strip_prefix(tail) {
            Some(reply) => reply.to_owned(),
            None => {
                chat.caps.markup.reasoning.end.to_owned()
                    + &turn[tail.find(start).unwrap_or_else(|| panic!("{name}: {turn}"))..]
            }
        };
        let reply = reply.split(last).next().unwrap();
        let tokens = chat.tokenizer.encode(reply, false).unwrap();
        let visible = tokens.iter().filter(|&&token| !chat.tokenizer.is_hidden(token));
        let bytes = Vec::from_iter(visible.flat_map(|&token| chat.tokenizer.bytes(token)));
        let thought = if reply.contains("Hm, so.") { "Hm, so." } else { "" };
        let expected = calls.iter().map(|it| Call { id: String::new(), ..it.clone() }).collect();
        let expected = Message { reasoning: thought.into(), calls: expected, ..Message::new(Role::Assistant, "") };
        for size in [bytes.len(), 1, rng.usize(2..9), rng.usize(9..40)] {
            let (mut reader, mut parts) = (chat.reader(&asked, prompt.reply_start, Vec::new()), Parts::default());
            bytes.chunks(size).for_each(|chunk| reader.push_bytes(chunk, &mut parts));
            reader.finish(false, &mut parts);
            if as_message(&parts) != expected {
                faults.push(format!("{name}: {reply:?} gave {parts:?}"));
                break;
            }
        }
        let demanded = Conversation { tool_choice: ToolChoice::Required, ..asked.clone() };
        let wrong = reply.replace("count", "amount");
        if [&asked, &demanded].iter().any(|it| !accepts(&chat, it, reply) || accepts(&chat, it, &wrong)) {
            faults.push(format!("{name}: the grammar errs on {reply:?}"));
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

/// With a system text, turns that do not alternate, foreign ids, and a user who speaks after a result.
#[test]
#[ignore = "needs llama.cpp's source"]
fn every_template_takes_an_agents_conversation_and_loses_none_of_it() {
    let calling = |text: &str, ids: &[&str]| Message {
        reasoning: "Hm.".into(),
        calls: ids
            .iter()
            .map(|id| Call { id: id.to_string(), ..call("f", json!({"text": format!("<{id}>")})) })
            .collect(),
        ..Message::new(Role::Assistant, text)
    };
    let messages = vec![
        Message::new(Role::System, "<system>"),
        Message::new(Role::User, "<first>"),
        Message::new(Role::User, "<second>"),
        calling("Looking.", &["toolu_a", "toolu_b"]),
        result("toolu_a", "<one>"),
        result("toolu_b", "<two>"),
        Message::new(Role::User, "<wait>"),
        Message::new(Role::Assistant, ""),
        Message::new(Role::User, "<again>"),
        calling("", &["toolu_c"]),
        result("toolu_c", "<three>"),
    ];
    let mut faults = Vec::new();
    for &(name, _, _, last) in TEMPLATES {
        let chat = published(name, last);
        for thinking in [None, Some(false)] {
            let found =
                text(&chat, &Conversation { messages: messages.clone(), thinking, ..asking(vec![every_kind()]) });
            let words =
                ["system", "first", "second", "toolu_a", "toolu_b", "one", "two", "wait", "again", "toolu_c", "three"];
            let lost =
                found.map(|text| Vec::from_iter(words.iter().filter(|word| !text.contains(&format!("<{word}>")))));
            if !lost.as_ref().is_ok_and(Vec::is_empty) {
                faults.push(format!("{name}: {lost:?}"));
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
#[ignore = "needs llama.cpp's source"]
fn every_vocabulary_passes_its_test_vectors_or_is_refused() {
    let mut refused = Vec::new();
    for file in models().read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        let name = file.file_name().unwrap().to_str().unwrap();
        let Some(name) = name.strip_prefix("ggml-vocab-").and_then(|name| name.strip_suffix(".gguf.inp")) else {
            continue;
        };
        let Ok(tokenizer) = gguf::build(Checkpoint::open(&file.with_extension("")).unwrap().settings()) else {
            refused.push(name.to_owned());
            continue;
        };
        let (texts, expected) = (read_text(&file).unwrap(), read_text(&file.with_extension("out")).unwrap());
        assert!(expected.lines().count() > 40);
        for (text, ids) in texts.split("\n__ggml_vocab_test__\n").zip(expected.lines()) {
            let ids: Vec<u32> = ids.split_whitespace().map(|id| id.parse().unwrap()).collect();
            let found = tokenizer.encode(text, false).unwrap();
            // That file's vectors leave out the NFC that Qwen's own tokenizer applies, so there the text is held to it.
            let spelt = |ids: &[u32]| String::from_utf8(ids.iter().flat_map(|&id| tokenizer.bytes(id)).collect());
            let is_composed = name == "qwen35"
                && spelt(&ids).is_ok_and(|it| it == text)
                && spelt(&found).is_ok_and(|it| it == nfc(text) && it != text);
            assert!(found == ids || is_composed, "{name}: {text:?} gave {found:?}, not {ids:?}");
        }
    }
    refused.sort();
    // Dewar runs none of these families.
    assert_eq!(refused, ["command-r", "falcon", "mpt"]);
}
