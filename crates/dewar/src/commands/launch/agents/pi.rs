//! pi's set-up.

use std::ffi::OsString;

use anyhow::Result;
use serde_json::json;

use super::{Agent, KEY_VARIABLE};
use crate::commands::launch::setup::{Setup, Target, file};

pub const PI: Agent = Agent {
    program: "pi",
    install: "npm install -g @earendil-works/pi-coding-agent",
    first_prompt: 1_500,
    least_context: 4_000,
    majors: 0..=1,
    runs_elsewhere: &[],
    set_up,
};

fn set_up(
    Target { url, key, model, context, reply, inputs, skips_thinking, .. }: &Target,
    own: Vec<OsString>,
) -> Result<Setup> {
    let provider = json!({
        "name": "Dewar", "baseUrl": format!("{url}/v1"), "api": "openai-completions",
        "models": [{
            "id": model, "name": model, "reasoning": true, "thinkingLevelMap": {"off": "none"}, "input": inputs,
            "contextWindow": context, "maxTokens": reply,
            "cost": {"input": 0, "output": 0, "cacheRead": 0, "cacheWrite": 0},
        }],
    });
    let mut setup = Setup::new();
    setup.set("DEWAR_PI_PROVIDER", json!({"provider": provider, "keyVariable": KEY_VARIABLE, "budget": reply}));
    setup.set(KEY_VARIABLE, key);
    setup.suggest("PI_TELEMETRY", 0);
    // Its subcommands must come first, and use no model.
    let subcommands = ["auth", "config", "install", "list", "mcp", "remove", "uninstall", "update"];
    if own.first().is_none_or(|first| subcommands.iter().all(|name| first != name)) {
        setup.add([
            "--extension",
            &file("dewar.js", include_str!("pi_extension.js"))?,
            "--provider",
            "dewar",
            "--model",
            model,
        ]);
        // The models that a key cycles through.
        setup.add(["--models", "dewar/*"]);
        setup.add(["--thinking", "off"].into_iter().filter(|_| *skips_thinking));
    }
    setup.add(own);
    Ok(setup)
}
