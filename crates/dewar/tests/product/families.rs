//! Each family and container against transformers or mlx-lm.

use dewar_chat::Chat;
use dewar_cpu::Kernels;
use dewar_engine::{Native, Request};
use dewar_formats::{Checkpoint, Quant};
use dewar_models::drafters;
use dewar_program::{Op, PAGE_TOKENS};

use crate::support::*;
use crate::tensors::*;

pub const MODELS: [&str; 53] = [
    "llama",
    "llama.gguf",
    "llama-exl3",
    "smollm3",
    "smollm3.gguf",
    "granite",
    "granite.gguf",
    "granitemoe",
    "granitemoe.gguf",
    "granitemoe-mlx-4bit",
    "qwen3",
    "qwen3.gguf",
    "qwen3_5",
    "qwen3_5.gguf",
    "qwen3_5-mlx-4bit",
    "qwen3_5-mlx-fp",
    "qwen3_5-ct-nvfp4",
    "qwen3_5_moe",
    "qwen3_5_moe.gguf",
    "qwen3_5_moe-mlx-mixed",
    "qwen3_5_moe-fp8",
    "qwen4_exp",
    "qwen4_exp.gguf",
    "qwen4_exp-mlx-4bit",
    "nemotron_h",
    "nemotron_h.gguf",
    "nemotron_h_moe",
    "nemotron_h_moe.gguf",
    "nemotron_h_moe-mlx-4bit",
    "nemotron_h_moe-modelopt",
    "flint",
    "flint.gguf",
    "flint-mlx-4bit",
    "qwen2",
    "qwen3_moe",
    "qwen3_next",
    "qwen4",
    "gemma3",
    "gemma4",
    "gemma4_moe",
    "gpt_oss",
    "gpt_oss-mxfp4",
    "mistral",
    "ministral3",
    "phi3",
    "glm4_moe_lite",
    "deepseek_v2",
    "muse_glimmer",
    "laguna",
    "minimax_m2",
    "lfm2",
    "lfm2_moe",
    "granitemoehybrid",
];

/// The prompt's log-probability errors in rising order, and the greedy continuation.
pub fn errors(name: &str, engine: &Native) -> (Vec<f32>, Answer) {
    let expected = expected(name);
    let prompt = list(&expected["prompt_ids"]);
    let answer =
        ask(engine, Request { prompt, max_tokens: 32, logprobs: Some(1), score_prompt: true, ..Request::default() });
    let wanted: Vec<f32> = list(&expected["next_logprobs"]);
    assert_eq!(answer.prompt_scores.len(), wanted.len());
    let mut errors: Vec<f32> =
        answer.prompt_scores.iter().zip(wanted).map(|(score, want)| (score.logprob - want).abs()).collect();
    errors.sort_by(f32::total_cmp);
    (errors, answer)
}

#[test]
fn the_reference_executor_agrees_with_the_outside_references() {
    for name in MODELS {
        let model = load(name);
        let (errors, answer) = errors(name, &reference_engine(&model));
        assert!(errors[errors.len() - 1] < 1e-3, "{name}: {:?}", errors.last());
        assert_eq!(answer.tokens, list::<u32>(&expected(name)["greedy_ids"]), "{name}");
        for (score, want) in answer.scores.iter().zip(list::<f32>(&expected(name)["greedy_logprobs"])) {
            assert!((score.logprob - want).abs() < 2e-3, "{name}");
        }
    }
}

#[test]
fn every_cpu_tier_is_close_to_the_outside_references() {
    for name in MODELS {
        let model = load(name);
        for kernels in Kernels::available() {
            let (errors, _) = errors(name, &cpu_engine(&model, kernels, 2, 64));
            // With bf16 arithmetic, transformers' own median on these files is 0.02 to 0.06.
            let of_floats = if kernels.tier().has_bf16() { 0.02 } else { 0.01 };
            let (median, bound) = (errors[errors.len() / 2], if name.contains('-') { 0.35 } else { of_floats });
            assert!(median < bound, "{name} on {:?}: {median}", kernels.tier());
        }
    }
}

#[test]
fn quantizing_on_load_shrinks_the_weights_and_keeps_the_model() {
    let checkpoint = Checkpoint::open(&fixture("llama")).unwrap();
    let stored = load("llama").program.decode_bytes(0, 2) as f32;
    for (quant, share, bound) in [(Quant::Bits8, 0.54, 0.1), (Quant::Bits4, 0.37, 1.0)] {
        let model = dewar_models::load(&checkpoint, Some(quant)).unwrap();
        assert!(model.program.decode_bytes(0, 2) as f32 <= share * stored);
        let (errors, _) = errors("llama", &cpu_engine(&model, Kernels::best(), 2, 64));
        assert!(errors[errors.len() / 2] < bound, "{quant:?}: {}", errors[errors.len() / 2]);
    }
}

#[test]
fn folders_and_gguf_files_tokenize_as_transformers_does() {
    for name in MODELS {
        let (tokenizer, expected) =
            (Chat::load(&Checkpoint::open(&fixture(name)).unwrap()).unwrap().tokenizer, expected(name));
        let (text, ids) = (expected["prompt"].as_str().unwrap(), list::<u32>(&expected["prompt_ids"]));
        assert_eq!(tokenizer.encode(text, true).unwrap(), ids, "{name}");
        // Every byte that UTF-8 uses for one- and two-byte characters, less those that NFC would change.
        let all: String = ('\0'..'\u{2FF}').chain("灯台🦀".chars()).collect();
        for text in [text, &all] {
            let bytes: Vec<u8> =
                tokenizer.encode(text, false).unwrap().into_iter().flat_map(|id| tokenizer.bytes(id)).collect();
            assert_eq!(bytes, text.as_bytes());
        }
    }
}

/// Half of this Gemma's layers read the others' keys, and GLM keeps 48 numbers for a token, not each of its heads' own.
#[test]
fn shared_and_latent_keys_are_cached_once() {
    let [gemma, glm] = ["gemma4", "glm4_moe_lite"].map(|name| cpu_footprint(&load(name)));
    let page_of = |numbers: usize| PAGE_TOKENS * numbers * size_of::<u16>();
    assert_eq!([gemma.window_page, gemma.page], [32, 64].map(|dim| page_of(2 * dim)));
    assert_eq!([glm.window_page, glm.page], [0, 2 * page_of(48)]);
}

/// In this layout gains have their one, two projections are merged, and the hash constants are left to the config.
#[test]
fn flash_next_runs_in_the_layout_of_mlx_lm() {
    let folder = copy_of("qwen4_exp");
    std::fs::remove_file(folder.path().join("model.safetensors.index.json")).unwrap();
    let (injections, mut tensors): (Vec<_>, Vec<_>) =
        take_tensors(folder.path()).into_iter().partition(|tensor| tensor.0.contains("block_inject"));
    tensors.retain(|tensor| tensor.1 != safetensors::Dtype::I64 && !tensor.0.starts_with("mtp."));
    for tensor in &mut tensors {
        if let Some(rows) =
            injections.iter().find(|rows| rows.0.replace("block_inject_weight", "input_mix_weight_down") == tensor.0)
        {
            tensor.2[0] += rows.2[0];
            tensor.3.extend(&rows.3);
        }
        if tensor.0.contains("norm") && !tensor.0.contains("linear_attn.norm") {
            add_to(tensor, 1.0);
        }
        tensor.0 = tensor.0.replace("language_model.", "").replace("shard_", "");
    }
    save(&folder.path().join("model.safetensors"), &tensors);
    let model = dewar_models::load(&Checkpoint::open(folder.path()).unwrap(), None).unwrap();
    assert!(errors("qwen4_exp", &reference_engine(&model)).0.pop().unwrap() < 2e-3);
    assert!(
        model.program.ops().iter().any(|op| matches!(op, Op::Ngrams(ngrams)
        if model.program.matrices().iter().all(|held| ngrams.shards.iter().all(|(_, shard)| shard.id() != held.id()))))
    );
}

/// Disk caches are keyed by these, so they must not move. Flash-Next's includes its file's date, and is left out.
#[test]
fn each_family_keeps_its_fingerprint() {
    for (name, expected) in [
        ("llama.gguf", "51148caad981"),
        ("llama-exl3", "6583fe933c6d"),
        ("qwen3", "3b5e099e94ed"),
        ("qwen3.gguf", "3b5e099e94ed"),
        ("qwen3_5.gguf", "bd345fefb64f"),
        ("qwen3_5-mlx-fp", "f508c45cb862"),
        ("qwen3_5-ct-nvfp4", "0816297b8300"),
        ("qwen3_5_moe", "81102b4c5d52"),
        ("qwen3_5_moe.gguf", "6f84bdfb6c72"),
        ("qwen3_5_moe-mlx-mixed", "3051cf86a054"),
        ("qwen3_5_moe-fp8", "9a3f7653d29d"),
        ("nemotron_h", "2aaade6c7225"),
        ("nemotron_h.gguf", "c216f3345f6c"),
        ("nemotron_h_moe", "fafa2877c6c9"),
        ("nemotron_h_moe.gguf", "a287e602754f"),
        ("nemotron_h_moe-mlx-4bit", "feba16ab158e"),
        ("nemotron_h_moe-modelopt", "c41f31ca913f"),
        ("flint", "736278be92a3"),
        ("flint.gguf", "31e94d838de0"),
        ("flint-mlx-4bit", "719b493533d7"),
        ("qwen3_5-mtp", "6ec4ba9f4b6e"),
        ("qwen3_5-mtp.gguf", "59b17f7d71b5"),
        ("qwen3_5-mtp-mlx", "18b63a27f38e"),
    ] {
        let (checkpoint, mut model) = (Checkpoint::open(&fixture(name)).unwrap(), load(name));
        if drafters::has_head(&checkpoint) {
            drafters::attach_head(&mut model, &checkpoint, &checkpoint, None).unwrap();
        }
        assert_eq!(&blake3::hash(&model.program.fingerprint()).to_hex()[..12], expected, "{name}");
    }
}
