//! Fields of vLLM, llama.cpp, SGLang and OpenAI that would change the answer, and that Dewar has no means to obey.
//! Clients send many of them always, so a value that asks for nothing passes.

use dewar_engine::Sampling;
use serde_json::{Value, json};

use crate::error::Result;
use crate::fields::Fields;

type Harmless = fn(&Value) -> bool;

fn is_nothing(value: &Value) -> bool {
    [json!(false), json!(""), json!([]), json!({})].contains(value)
}

fn is_off(value: &Value) -> bool {
    value.as_f64().is_some_and(|number| number <= 0.0)
}

fn is_one(value: &Value) -> bool {
    *value == 1.0
}

fn all_scales_are_zero(adapters: &Value) -> bool {
    adapters.as_array().is_some_and(|adapters| adapters.iter().all(|adapter| adapter["scale"] == 0.0))
}

const OF_THE_PROMPT: &[(&str, Harmless)] = &[
    ("chat_template", is_nothing),
    ("documents", is_nothing),
    ("images_config", is_nothing),
    ("input_ids", is_nothing),
    ("max_dynamic_patch", is_nothing),
    ("media_io_kwargs", is_nothing),
    ("min_dynamic_patch", is_nothing),
    ("mm_processor_kwargs", is_nothing),
    ("previous_input_messages", is_nothing),
    ("previous_response", is_nothing),
    ("prompt_embeds", is_nothing),
    ("session_params", is_nothing),
    ("task", is_nothing),
    ("truncate_prompt_tokens", is_nothing),
];

/// A sampler's further settings, such as `dry_base`, do nothing while it is off.
const OF_THE_REPLY: &[(&str, Harmless)] = &[
    ("adaptive_target", |target| target.as_f64().is_some_and(|target| target < 0.0)),
    ("allowed_token_ids", is_nothing),
    ("audio", is_nothing),
    ("bad_words", is_nothing),
    ("custom_logit_processor", is_nothing),
    ("custom_params", is_nothing),
    ("dry_multiplier", is_off),
    ("dynatemp_range", is_off),
    ("grammar_lazy", is_nothing),
    ("guidance_scale", is_one),
    ("guided_whitespace_pattern", is_nothing),
    ("logits_processors", is_nothing),
    ("lora", all_scales_are_zero),
    ("lora_path", is_nothing),
    ("min_keep", |least| is_off(least) || is_one(least)),
    ("mirostat", is_off),
    ("modalities", |kinds| *kinds == json!(["text"]) || is_nothing(kinds)),
    ("n_indent", is_off),
    ("reasoning_budget_message", is_nothing),
    ("repetition_detection", |rule| is_nothing(rule) || is_off(&rule["max_pattern_size"])),
    ("stop_regex", is_nothing),
    ("structural_tag", is_nothing),
    ("t_max_predict_ms", is_off),
    ("tfs_z", is_one),
    ("top_a", is_off),
    ("top_n_sigma", is_off),
    ("typical_p", is_one),
    ("use_beam_search", is_nothing),
    ("vllm_xargs", is_nothing),
    ("watermark", |watermark| is_nothing(watermark) || watermark["enabled"] == false),
    ("watermarking", is_nothing),
    ("xtc_probability", is_off),
];

fn refuse(fields: &Fields, table: &[(&str, Harmless)]) -> Result<()> {
    table.iter().try_for_each(|(key, is_harmless)| fields.unsupported_unless(key, is_harmless))
}

pub fn check_prompt(fields: &Fields) -> Result<()> {
    refuse(fields, OF_THE_PROMPT)
}

pub fn check_reply(fields: &Fields, sampling: &Sampling) -> Result<()> {
    refuse(fields, OF_THE_REPLY)?;
    match fields.get("samplers") {
        Some(order) if !changes_nothing(order, sampling) => Err(fields.invalid(
            "samplers",
            "the order is fixed: penalties, temperature, top_k, top_p, min_p. Leave the field out to take that",
        )),
        _ => Ok(()),
    }
}

/// Whether llama.cpp's `samplers`, as names or their letters, has all that are at work, and in our order.
fn changes_nothing(order: &Value, sampling: &Sampling) -> bool {
    let Sampling { temperature, top_k, top_p, min_p, .. } = *sampling;
    let draws = temperature > 0.0;
    // Top-k keeps the same tokens before and after temperature, so the two share a rank.
    let stages = [
        ("penalties", 'e', 0, sampling.has_penalties()),
        ("temperature", 't', 1, temperature != 1.0),
        ("top_k", 'k', 1, draws && top_k > 0),
        ("top_p", 'p', 2, draws && top_p < 1.0),
        ("min_p", 'm', 3, draws && min_p > 0.0),
    ];
    let place = |(name, letter, rank, _): (&str, char, u8, bool)| {
        let at =
            order.as_array().map_or_else(|| order.as_str()?.find(letter), |all| all.iter().position(|one| one == name));
        Some((at?, rank))
    };
    let places: Option<Vec<_>> = stages.into_iter().filter(|stage| stage.3).map(place).collect();
    places.is_some_and(|mut places| {
        places.sort_unstable();
        places.is_sorted_by_key(|&(_, rank)| rank)
    })
}
