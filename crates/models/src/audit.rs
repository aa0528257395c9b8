//! Refuses a checkpoint that holds a tensor or a setting which its family did not take into account, since the model
//! would run and be wrong.

use dewar_formats::{Checkpoint, Error, ModelMetadata, Result};
use serde_json::Value;

use crate::{Config, Family, mtp};

/// The activation that a family assumes unless it names another.
pub const SWIGLU: [(&str, &str); 2] = [("hidden_act", "silu|swish"), ("hidden_activation", "silu|swish")];
const CAUSAL: [(&str, &str); 3] =
    [("is_causal", "true"), ("causal", "true"), ("position_embedding_type", "rope|rotary")];

#[rustfmt::skip]
const IGNORED_SETTINGS: &[&str] = &[
    // Bookkeeping
    "_*", "*_version", "auto_map", "is_llama_config", "model_type", "name_or_path", "transformers.js_config",
    "unsloth*", "id2label", "label2id", "model_name", "tokenizer_class",
    // Training
    "*dropout*", "*_loss*", "gradient_checkpointing", "init_*", "initializer_*", "pretraining_tp", "*_jitter_noise",
    // How other programs run it
    "*dtype", "*_implementation", "*flash_att*", "num_logits_to_keep", "output_attentions", "output_hidden_states",
    "output_router_logits", "return_dict", "use_cache", "max_sequence_length", "*original_max_position_embeddings",
    // Read with the tokenizer, or with the weights
    "*_token_id", "*_token_index", "generation_config", "quantization", "quantization_config", "compression_config", "mlx_export",
    // The tensors decide
    "attention_bias", "bias", "mlp_bias", "use_bias",
    // Without effect, unless a setting that is checked says otherwise
    "max_window_layers", "topk_group", "*mrope_section",
    // Drafting
    "mtp_*", "num_nextn_predict_layers",
];

/// Scales for quantized activations and caches, and frequencies that the settings give too.
#[rustfmt::skip]
const IGNORED_TENSORS: &[&str] = &[
    "*.input_scale", "*.input_global_scale", "*.input_zero_point", "*.output_scale", "*.q_scale", "*.k_scale",
    "*.v_scale", "*.kv_scale", "*.prob_scale", "*.k_zero_point", "*.v_zero_point", "*.inv_freq",
    "*.activation_scale",
];

/// The tensors of encoders for pictures and sound, in families where Dewar runs only the text model.
pub const ENCODER_TENSORS: &[&str] = &["*vision*", "*audio*", "*multi_modal_projector.*", "*perception*"];

/// A `config.json` may hold anything. One of these words in a key says that it is about the arithmetic.
const ARITHMETIC_WORDS: &str = "act activation alibi attention attn bias bidirectional cap capping causal clamp clip \
    embedding embeddings eps epsilon expert experts factor gate gating layernorm logit logits mask moe multiplier mup \
    nope norm pooling position qk residual rope rotary router routing scalar scale scaling score scoring sink sinks \
    sliding softcap softcapping softmax swiglu theta types window";

/// Runs before the model is built, so that the error names the setting and not a tensor that is missing because of it.
pub fn check_assumptions(family: &Family, config: &Config) -> Result<()> {
    let makes_text =
        |class: &&str| ["CausalLM", "ConditionalGeneration", "LMHead"].iter().any(|end| class.contains(end));
    if let Some(classes @ [first, ..]) = config.outer.texts("architectures")?.as_deref()
        && !classes.iter().any(makes_text)
        && !family.is_encoder
        && config.purpose.pooling.is_none()
    {
        return Err(config.outer.error(format!("`architectures` says `{first}`, which does not generate text")));
    }
    let usual = SWIGLU.iter().chain(&CAUSAL).filter(|(key, _)| family.assumes.iter().all(|(own, _)| own != key));
    check_values(config, &Vec::from_iter(usual.chain(family.assumes).copied()))
}

/// `assumed` is as `Family::assumes`.
pub fn check_values(config: &Config, assumed: &[(&str, &str)]) -> Result<()> {
    for (key, accepted) in assumed {
        let Some(value) = config.settings.get(key) else { continue };
        let text = value.as_str().map_or_else(|| value.to_string(), Into::into);
        if accepted.split('|').all(|accepted| accepted != text) {
            return Err(unsupported(&config.settings, &config.stored_name(key), value));
        }
    }
    Ok(())
}

/// Returns the keys that were not understood, and do not seem to matter.
pub fn check_settings(family: &Family, config: &Config) -> Result<Vec<String>> {
    let is_ignored = |key: &str| IGNORED_SETTINGS.iter().chain(family.ignored_settings).any(|name| matches(name, key));
    let mut unknown = Vec::new();
    for (name, value) in config.unread(is_ignored) {
        let is_arithmetic = |word: &str| ARITHMETIC_WORDS.split(' ').any(|known| known == word);
        match config.gguf.is_some() || name.to_lowercase().split(['_', '.']).any(is_arithmetic) {
            _ if asks_for_nothing(&name, value, &config.settings) => {}
            true => return Err(unsupported(&config.settings, &name, value)),
            false => unknown.push(name),
        }
    }
    Ok(unknown)
}

/// Whether an unread setting has a neutral value, so that ignoring it changes nothing.
fn asks_for_nothing(name: &str, value: &Value, settings: &ModelMetadata) -> bool {
    let has = |parts: &[&str]| parts.iter().any(|part| name.contains(part));
    let number_at = |key| settings.get(key).and_then(Value::as_f64);
    match value {
        Value::Null => true,
        Value::Bool(is_on) => !is_on,
        Value::String(text) => text.is_empty() || text == "none",
        Value::Array(items) => items.iter().all(|item| item == "full_attention" || *item == false),
        Value::Object(fields) => fields.is_empty(),
        Value::Number(_) if has(&["sliding_window"]) => {
            let is_off = value == 0 || settings.get("use_sliding_window").is_some_and(|is_on| is_on == false);
            is_off || value.as_f64() >= number_at("max_position_embeddings")
        }
        Value::Number(_) if has(&["_eps"]) => value.as_f64() == number_at("rms_norm_eps"),
        // A factor of 1 is neutral, except for attention, whose default scale is not 1.
        Value::Number(_) if has(&["scal", "multiplier", "factor"]) && value.as_f64() == Some(1.0) => {
            has(&["rope"]) || !has(&["att", "query"])
        }
        Value::Number(_) => value.as_f64() == Some(0.0),
    }
}

fn unsupported(settings: &ModelMetadata, name: &str, value: &Value) -> Error {
    let value = value.to_string();
    settings.error(format!("`{name}` is {value:.60}, which Dewar does not support in this family of models"))
}

pub fn check_tensors(checkpoint: &Checkpoint, family: &Family, config: &Config) -> Result<()> {
    let heads = config.gguf.as_ref().map_or_else(mtp::scopes, |gguf| gguf.head_scopes.clone());
    let is_ignored = |name: &str| {
        heads.iter().any(|scope| name.starts_with(scope))
            || family.ignored_tensors.iter().any(|pattern| matches(pattern, name))
    };
    refuse_unread(checkpoint, |name| !is_ignored(name))
}

/// Fails if a tensor for which `matters` is true was never read.
pub fn refuse_unread(checkpoint: &Checkpoint, matters: impl Fn(&str) -> bool) -> Result<()> {
    let mut unread = checkpoint.unread();
    unread.retain(|name| matters(name) && !IGNORED_TENSORS.iter().any(|pattern| matches(pattern, name)));
    let [first, rest @ ..] = &unread[..] else { return Ok(()) };
    let others = if rest.is_empty() { String::new() } else { format!(", nor for {} more", rest.len()) };
    let cause = format!("Dewar has no use for the tensor `{first}`{others}, so its answers could be wrong");
    Err(Error::new(checkpoint.path(), cause))
}

/// Refuses a drafter whose dimension differs from its target model's.
pub fn same_size(drafter: &Checkpoint, what: &str, found: usize, wanted: usize) -> Result<()> {
    match found == wanted {
        true => Ok(()),
        false => Err(drafter.settings().error(format!("the drafter's {what} is {found}, and the model's is {wanted}"))),
    }
}

fn matches(pattern: &str, name: &str) -> bool {
    match pattern.split_once('*') {
        None => pattern == name,
        Some((start, rest)) => name.strip_prefix(start).is_some_and(|name| {
            name.char_indices().map(|(at, _)| at).chain([name.len()]).any(|at| matches(rest, &name[at..]))
        }),
    }
}
