//! A tensor or a setting that would change the answer is obeyed or refused, and what would not is let through.

use std::path::Path;

use dewar_formats::Checkpoint;
use dewar_models::Model;
use safetensors::Dtype;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;
use crate::tensors::*;

fn open(path: &Path) -> Result<Model, String> {
    dewar_models::load(&Checkpoint::open(path).unwrap(), None).map_err(|cause| cause.to_string())
}

#[track_caller]
fn check_refusal(path: &Path, named: &str) {
    let message = open(path).err().unwrap_or_else(|| panic!("{named} was taken"));
    assert!(message.contains(named), "{message}");
}

#[track_caller]
fn is_as_stored(name: &str, changed: &Path) -> bool {
    open(changed).unwrap().program.fingerprint() == load(name).program.fingerprint()
}

fn configured(name: &str, change: Value) -> TempDir {
    let folder = copy_of(name);
    configure(folder.path(), change);
    folder
}

fn configure(folder: &Path, change: Value) {
    edit_json(&folder.join("config.json"), |config| {
        let text = if config.get("text_config").is_some() { &mut config["text_config"] } else { config };
        *text = with(text, change);
    });
}

fn with_tensors(name: &str, edit: impl FnOnce(&mut Vec<Tensor>)) -> TempDir {
    let folder = copy_of(name);
    let mut tensors = take_tensors(folder.path());
    edit(&mut tensors);
    save(&folder.path().join("model.safetensors"), &tensors);
    folder
}

fn with_scalar(name: &str, tensor: &str) -> TempDir {
    with_tensors(name, |tensors| tensors.push((tensor.into(), Dtype::F32, vec![1], vec![0; 4])))
}

/// `kind` is GGUF's number for the value's type. A second key pads the header to whole blocks, as it was.
fn gguf_with(name: &str, key: &str, kind: u32, value: &[u8]) -> tempfile::NamedTempFile {
    let text = |text: &str| [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
    let entry = |key: &str, kind: u32, value: &[u8]| [&text(key), &kind.to_le_bytes()[..], value].concat();
    let (old, new) = (std::fs::read(fixture(name)).unwrap(), entry(key, kind, value));
    let padding = (0..32).map(|len| entry("general.note", 8, &text(&" ".repeat(len))));
    let padding = { padding }.find(|padding| (new.len() + padding.len()).is_multiple_of(32)).unwrap();
    let count = u64::from_le_bytes(old[16..24].try_into().unwrap()) + 2;
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, [&old[..16], &count.to_le_bytes(), &new, &padding, &old[24..]].concat()).unwrap();
    file
}

#[test]
fn a_setting_that_changes_the_arithmetic_is_refused_by_name() {
    let nested = json!({"full_attention": {"rope_theta": 1e6}});
    for (name, key, value) in [
        ("llama", "architectures", json!(["LlamaForSequenceClassification"])),
        ("qwen3", "architectures", json!(["Qwen3Model"])),
        ("llama", "hidden_activation", json!("gelu_pytorch_tanh")),
        ("llama", "final_logit_softcapping", json!(30.0)),
        ("llama", "embedding_multiplier", json!(12.0)),
        ("llama", "attention_multiplier", json!(1.0)),
        ("llama", "query_pre_attn_scalar", json!(256)),
        ("llama", "clip_qkv", json!(8.0)),
        ("llama", "rope_interleaved", json!(true)),
        ("llama", "sliding_window", json!(128)),
        ("llama", "no_rope_layers", json!([1, 0])),
        ("llama", "is_causal", json!(false)),
        ("llama", "layer_norm_eps", json!(0.1)),
        ("llama", "layer_types", json!(["full_attention", "sliding_attention"])),
        ("qwen3", "rope_parameters", nested),
        ("qwen3", "use_sliding_window", json!(true)),
        ("smollm3", "use_sliding_window", json!(true)),
        ("smollm3", "no_rope_layers", json!([1, 1])),
        ("granite", "position_embedding_type", json!("nope")),
        ("granitemoe", "swiglu_limit", json!(7.0)),
        ("qwen3_5", "attn_output_gate", json!(false)),
        ("qwen3_5", "rope_parameters", json!({"mrope_interleaved": false})),
        ("qwen3_5_moe", "mlp_only_layers", json!([0])),
        ("nemotron_h_moe", "mlp_hidden_act", json!("gelu")),
        ("flint", "softmax_type", json!("vanilla")),
        ("flint", "router_score_function", json!("softmax")),
    ] {
        let named = if value.get("mrope_interleaved").is_some() { "mrope_interleaved" } else { key };
        check_refusal(configured(name, json!({key: value})).path(), named);
    }
    for (name, key, kind, value) in [
        ("qwen3.gguf", "qwen3.pooling_type", 4, &1u32.to_le_bytes()[..]),
        ("qwen3.gguf", "qwen3.attention.causal", 7, &[0]),
        ("llama.gguf", "llama.expert_count", 4, &8u32.to_le_bytes()),
        ("llama.gguf", "llama.attention.sliding_window", 4, &64u32.to_le_bytes()),
        ("llama.gguf", "llama.logit_scale", 6, &8f32.to_le_bytes()),
        ("smollm3.gguf", "smollm3.attn_logit_softcapping", 6, &50f32.to_le_bytes()),
        ("granitemoe.gguf", "granitemoe.expert_gating_func", 4, &2u32.to_le_bytes()),
    ] {
        check_refusal(gguf_with(name, key, kind, value).path(), key);
    }
}

#[test]
fn settings_without_effect_change_nothing() {
    let published = json!({
        "_name_or_path": "x", "_attn_implementation_autoset": true, "unsloth_version": "1", "is_llama_config": true,
        "attention_dropout": 0.1, "pretraining_tp": 2, "rope_interleaved": false, "use_sliding_window": false,
        "sliding_window": 64, "max_window_layers": 2, "router_aux_loss_coef": 0.01, "final_logit_softcapping": null,
        "transformers.js_config": {"kv_cache_dtype": {"q4f16": "float16"}}, "logit_scale": 1.0, "pruned_heads": {},
    });
    for name in ["llama", "qwen3", "smollm3", "granitemoe", "qwen3_5_moe", "nemotron_h_moe"] {
        let folder = configured(name, published.clone());
        assert!(
            is_as_stored(name, folder.path()) && open(folder.path()).unwrap().unknown_settings.is_empty(),
            "{name}"
        );
    }
    let rotary = json!({"rope_theta": 10000, "partial_rotary_factor": 1.0, "norm_eps": 1e-5, "mamba_state_dim": 32});
    assert!(is_as_stored("nemotron_h_moe", configured("nemotron_h_moe", rotary).path()));
    for (key, value) in [("llama.vocab_size", 512u32), ("llama.pooling_type", 0), ("llama.expert_used_count", 0)] {
        assert!(is_as_stored("llama.gguf", gguf_with("llama.gguf", key, 4, &value.to_le_bytes()).path()), "{key}");
    }
}

#[test]
fn any_other_setting_gets_a_warning() {
    let folder = configured("llama", json!({"trained_by": "us"}));
    let banner = Server::start(folder.path(), &[]).banner.clone();
    assert!(banner.lines().any(|line| line.starts_with("warning") && line.contains("`trained_by`")), "{banner}");
}

#[test]
fn a_setting_that_is_left_out_has_its_familys_default() {
    for (name, absent, same_as) in [
        (
            "smollm3",
            json!({"rope_theta": null, "tie_word_embeddings": null, "no_rope_layers": null}),
            json!({"rope_theta": 2e6}),
        ),
        ("granite", json!({"attention_multiplier": null}), json!({"attention_multiplier": 1.0})),
        ("qwen3_5", json!({"rope_parameters": {"rope_theta": 1e7, "mrope_section": [3, 3, 2]}}), json!({})),
    ] {
        let [absent, given] = [absent, same_as].map(|change| configured(name, change));
        let [absent, given] = [&absent, &given].map(|folder| open(folder.path()).unwrap().program.fingerprint());
        assert_eq!(absent, given, "{name}");
    }
    assert!(!is_as_stored("flint", configured("flint", json!({"no_rope_layer_indices": [0]})).path()));
}

#[test]
fn a_tensor_that_nothing_reads_is_refused_by_name() {
    for (name, tensor) in [
        ("llama", "model.layers.0.self_attn.q_norm.weight"),
        ("llama", "model.layers.2.input_layernorm.weight"),
        ("llama", "model.layers.1.mlp.up_proj.weight_scale"),
        ("llama", "model.visual.merger.bias"),
        ("qwen3", "score.weight"),
        ("granitemoe", "model.layers.0.shared_mlp.input_linear.weight"),
        ("qwen3_5_moe", "model.language_model.layers.0.mlp.experts.down_proj_bias"),
        ("flint", "model.layers.1.mlp.experts.3.up_proj.bias"),
    ] {
        check_refusal(with_scalar(name, tensor).path(), tensor);
    }
    for tensor in ["model.layers.0.self_attn.rotary_emb.inv_freq", "model.layers.0.self_attn.k_proj.k_scale"] {
        assert!(is_as_stored("llama", with_scalar("llama", tensor).path()), "{tensor}");
    }
    let folder = with_scalar("qwen3_5", "model.visual.deepstack.weight");
    let tower = dewar_models::vision::load(&Checkpoint::open(folder.path()).unwrap(), None, &[], None, None);
    assert!(is_as_stored("qwen3_5", folder.path()) && tower.err().unwrap().to_string().contains("deepstack.weight"));
}

/// As in transformers.
#[test]
fn a_head_beside_a_tied_embedding_is_used_only_if_it_differs() {
    let with_head = |offset| {
        with_tensors("qwen3", |tensors| {
            let mut head = tensors.iter().find(|tensor| tensor.0.contains("embed_tokens")).unwrap().clone();
            head.0 = "lm_head.weight".into();
            add_to(&mut head, offset);
            tensors.push(head);
        })
    };
    let (copy, other) = (with_head(0.0), with_head(0.5));
    let matrices = |path: &Path| open(path).unwrap().program.matrices().len();
    assert!(is_as_stored("qwen3", copy.path()) && matrices(copy.path()) + 1 == matrices(other.path()));
}

/// The keys that publishers' files have beside those that transformers reads.
#[test]
fn the_further_keys_of_published_configs_change_nothing() {
    for (name, published) in [
        ("qwen2", json!({"max_window_layers": 21, "use_mrope": false})),
        ("qwen3_moe", json!({"shared_expert_intermediate_size": 0, "use_qk_norm": true, "qkv_bias": false})),
        ("gemma3", json!({"cache_implementation": "hybrid", "attn_logit_softcapping": null})),
        ("gemma4", json!({"use_bidirectional_attention": null, "enable_moe_block": false, "num_experts": null})),
        ("gpt_oss", json!({"experts_per_token": 2, "initial_context_length": 64})),
        ("phi3", json!({"full_attn_mod": 1, "interpolate_factor": 1, "lm_head_bias": false, "resid_pdrop": 0.1})),
        (
            "glm4_moe_lite",
            json!({"topk_method": "noaux_tc", "partial_rotary_factor": 1.0, "num_nextn_predict_layers": 1}),
        ),
        (
            "deepseek_v2",
            json!({"aux_loss_alpha": 0.001, "moe_layer_freq": 1, "seq_aux": true, "topk_method": "greedy"}),
        ),
        ("minimax_m2", json!({"attn_type_list": [1, 1], "layernorm_mlp_beta": 1.0, "qk_norm_type": "per_layer"})),
        (
            "lfm2",
            json!({"block_use_swiglu": true, "block_out_init_scale": 1.0, "conv_dim_out": 64, "use_pos_enc": true}),
        ),
        ("granitemoehybrid", json!({"normalization_function": "rmsnorm", "init_method": "mup"})),
    ] {
        // In one copy, since a table that stays in its file is known by the file's date.
        let folder = copy_of(name);
        let before = open(folder.path()).unwrap().program.fingerprint();
        configure(folder.path(), published);
        let after = open(folder.path()).unwrap();
        assert!(after.program.fingerprint() == before && after.unknown_settings.is_empty(), "{name}");
    }
}

#[test]
fn families_that_are_not_run_are_refused_by_name() {
    for (model_type, family) in [("deepseek_v4", "DeepSeek V4"), ("glm_moe_dsa", "GLM 5")] {
        check_refusal(configured("glm4_moe_lite", json!({"model_type": model_type})).path(), family);
    }
    check_refusal(configured("ministral3", json!({"model_type": "mistral4"})).path(), "mistral4");
    check_refusal(configured("glm4_moe_lite", json!({"n_group": 2})).path(), "n_group");
}
