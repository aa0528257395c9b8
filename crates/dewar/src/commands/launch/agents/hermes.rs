//! Hermes's set-up.

use std::ffi::OsString;
use std::path::Path;

use anyhow::Result;
use serde_json::{Map, json};

use super::{Agent, KEY_VARIABLE};
use crate::commands::launch::setup::{Setup, Target, file};

pub const HERMES: Agent = Agent {
    program: "hermes",
    install: "pipx install hermes-agent",
    first_prompt: 14_000,
    least_context: 64_000,
    majors: 0..=0,
    runs_elsewhere: &[],
    set_up,
};

/// Each has a provider of its own. Left to itself, it falls back on any service that the user has a key for.
const SIDE_TASKS: [&str; 18] = [
    "approval",
    "background_review",
    "compression",
    "curator",
    "goal_judge",
    "kanban_decomposer",
    "mcp",
    "memory_query_rewrite",
    "moa_aggregator",
    "moa_reference",
    "monitor",
    "profile_describer",
    "skills_hub",
    "title_generation",
    "triage_specifier",
    "tts_audio_tags",
    "vision",
    "web_extract",
];

fn set_up(Target { url, key, model, context, reply, .. }: &Target, own: Vec<OsString>) -> Result<Setup> {
    const OVERLAY: &str = "HERMES_MANAGED_DIR";
    let (mut setup, url) = (Setup::new(), format!("{url}/v1"));
    // Only the overlay beats the user's settings, but one that an administrator has made must stand.
    if std::env::var_os(OVERLAY).is_some() || Path::new("/etc/hermes").is_dir() {
        tracing::warn!("Hermes has managed settings, so its own settings may send requests elsewhere");
        setup.set("CUSTOM_BASE_URL", url);
        setup.add(["--provider", "custom", "--model", model]);
    } else {
        // The overlay is merged key by key, so each of the user's must be blanked.
        let side_task = json!({
            "provider": "dewar", "model": model, "base_url": "", "api_key": "", "key_env": "", "api_key_env": "",
            "api_mode": "", "fallback_chain": [],
        });
        let config = json!({
            "auxiliary": Map::from_iter(SIDE_TASKS.map(|task| (task.into(), side_task.clone()))),
            "providers": {"dewar": {"base_url": url, "api_mode": "chat_completions", "key_env": KEY_VARIABLE}},
            "model": {"provider": "dewar", "default": model, "base_url": url, "context_length": context,
                "max_tokens": reply},
            "delegation": {"provider": "", "model": "", "base_url": "", "api_key": "", "api_mode": ""},
            "fallback_providers": [], "fallback_model": [],
        });
        setup.set(KEY_VARIABLE, key);
        setup.set(OVERLAY, file("config.yaml", &config.to_string())?.trim_end_matches("config.yaml"));
        setup.add(["--provider", "dewar", "--model", model]);
    }
    setup.add(own);
    Ok(setup)
}
