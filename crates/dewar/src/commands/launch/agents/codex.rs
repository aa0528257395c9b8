//! Codex's set-up.

use std::ffi::OsString;

use anyhow::Result;
use serde_json::json;

use super::{Agent, KEY_VARIABLE};
use crate::commands::launch::setup::{Setup, Target, file};

pub const CODEX: Agent = Agent {
    program: "codex",
    install: "npm install -g @openai/codex",
    first_prompt: 5_700,
    least_context: 16_000,
    majors: 0..=0,
    runs_elsewhere: &["--cloud", "--oss", "--remote", "agents", "cloud", "queue", "remote-control"],
    set_up,
};

fn set_up(Target { url, key, model, context, inputs, .. }: &Target, own: Vec<OsString>) -> Result<Setup> {
    // Only a model that its catalog lists gets the patch tool, and an entry must bring its own instructions.
    let entry = json!({
        "slug": model, "display_name": model, "description": "Served by Dewar", "visibility": "list", "priority": 1,
        "supported_in_api": true, "supported_reasoning_levels": [], "support_verbosity": false,
        "shell_type": "unified_exec", "apply_patch_tool_type": "freeform", "experimental_supported_tools": [],
        "truncation_policy": {"mode": "tokens", "limit": (context / 10).min(10_000)},
        "context_window": context, "input_modalities": inputs,
        "base_instructions": include_str!("codex_instructions.txt"),
    });
    let catalog = file("codex-models.json", &json!({"models": [entry]}).to_string())?;
    // With any `-c`, it keeps away from its background server.
    let mut setup = Setup::new();
    setup.set(KEY_VARIABLE, key);
    for setting in [
        format!("model_catalog_json={}", json!(catalog)),
        format!(r#"model="{model}""#),
        r#"model_provider="dewar""#.into(),
        format!(
            r#"model_providers.dewar={{name="Dewar",base_url="{url}/v1",wire_api="responses",env_key="{KEY_VARIABLE}"}}"#
        ),
        format!("model_context_window={context}"),
        // It does not recover from an overflow, so it must compact while one more tool result still fits.
        format!("model_auto_compact_token_limit={}", context * 8 / 10),
        r#"web_search="disabled""#.into(),
    ] {
        setup.add(["-c".into(), setting]);
    }
    // It would offer the tool all the same, and a small model takes it for the way to read a file.
    setup.add(["-c", "features.view_image=false"].into_iter().filter(|_| !inputs.contains(&"image")));
    // Settings after a subcommand would replace all that are before it.
    let (mut own, mut others) = (own.into_iter(), Vec::new());
    while let Some(argument) = own.next() {
        match &*argument.to_string_lossy() {
            "-c" | "--config" => setup.add([argument].into_iter().chain(own.next())),
            joined if joined.starts_with("-c") || joined.starts_with("--config=") => setup.add([argument]),
            "--" => others.extend([argument].into_iter().chain(&mut own)),
            _ => others.push(argument),
        }
    }
    setup.add(others);
    Ok(setup)
}
