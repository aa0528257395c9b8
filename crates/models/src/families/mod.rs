//! The model families (architectures) and their registry.

mod bert;
mod deepseek;
mod flint;
mod gemma3;
pub mod gemma4;
mod gpt_oss;
mod granite;
mod heads;
mod laguna;
mod lfm2;
mod llama;
mod minimax_m2;
mod mistral;
mod muse_glimmer;
mod nemotron_h;
mod phi3;
mod qwen2;
pub mod qwen3;
mod qwen3_5;
mod qwen3_5_moe;
mod qwen3_moe;
mod qwen3_next;
mod qwen4_exp;
mod smollm3;
mod smolvlm;

use dewar_formats::{Checkpoint, Container, ModelMetadata, Result};

use crate::{Config, Family};

const FAMILIES: &[Family] = &[
    llama::FAMILY,
    smollm3::FAMILY,
    smolvlm::FAMILY,
    granite::VERSION_3,
    granite::VERSION_4,
    qwen2::FAMILY,
    qwen3::FAMILY,
    qwen3_moe::FAMILY,
    qwen3_next::FAMILY,
    qwen3_5::FAMILY,
    qwen3_5_moe::FAMILY,
    qwen4_exp::FAMILY,
    gemma3::FAMILY,
    gemma4::FAMILY,
    gpt_oss::FAMILY,
    mistral::FAMILY,
    phi3::FAMILY,
    deepseek::V2,
    deepseek::V3,
    deepseek::GLM,
    muse_glimmer::FAMILY,
    laguna::FAMILY,
    minimax_m2::FAMILY,
    lfm2::DENSE,
    lfm2::WITH_EXPERTS,
    nemotron_h::FAMILY,
    flint::FAMILY,
    bert::BERT,
    bert::NOMIC,
];

/// Families that are close to one of those by name alone, with the names that files have for them.
const NOT_YET: [(&str, &[&str]); 2] = [
    ("DeepSeek V4", &["deepseek_v4", "deepseek_v41", "deepseek4"]),
    ("GLM 5", &["glm_moe_dsa", "glm5_next", "glm-dsa", "glm5-next"]),
];

/// Ollama's library has its own names for two families and for one bias, and puts vision towers into the model's file.
fn is_ollamas_layout(checkpoint: &Checkpoint, architecture: &str) -> bool {
    let is_its_own = |name: &str| name.starts_with("v.blk.") && architecture != "clip" || name.ends_with(".ssm_dt");
    ["gptoss", "glm4moelite"].contains(&architecture) || checkpoint.names().any(is_its_own)
}

/// Finds a checkpoint's family by its `model_type` or GGUF architecture, and reads its config.
pub fn detect(checkpoint: &Checkpoint) -> Result<(&'static Family, Config)> {
    let (settings, is_gguf) = (checkpoint.settings(), checkpoint.container() == Container::Gguf);
    let name = settings.required(if is_gguf { "general.architecture" } else { "model_type" }, ModelMetadata::text)?;
    if is_gguf && is_ollamas_layout(checkpoint, name) {
        return Err(settings.error(format!(
            "this is Ollama's own layout of `{name}`, whose keys and tensors differ from GGUF's usual ones; \
             use the model's GGUF from Hugging Face, as in `dewar list --catalog`"
        )));
    }
    let names = |family: &'static Family| if is_gguf { family.gguf_architectures } else { family.model_types };
    let Some(family) = FAMILIES.iter().find(|family| names(family).contains(&name)) else {
        if let Some((family, _)) = NOT_YET.iter().find(|(_, names)| names.contains(&name)) {
            return Err(settings.error(format!("the architecture `{name}` is {family}, which Dewar does not run")));
        }
        let known: Vec<_> = FAMILIES.iter().flat_map(names).copied().filter(|name| !name.ends_with("_text")).collect();
        return Err(settings.error(format!("unknown architecture `{name}`; Dewar runs {}", known.join(", "))));
    };
    let config = match is_gguf {
        true => Config { interleaved_rope: family.gguf_interleaved_rope, ..Config::from_gguf(checkpoint, name)? },
        false => Config::from_folder(settings, family.aliases, family.defaults)?,
    };
    Ok((family, config))
}
