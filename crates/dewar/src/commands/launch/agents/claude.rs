//! Claude Code's set-up.

use std::ffi::OsString;

use anyhow::Result;
use serde_json::{Map, json};

use super::Agent;
use crate::commands::launch::setup::{Setup, Target};

pub const CLAUDE: Agent = Agent {
    program: "claude",
    install: "npm install -g @anthropic-ai/claude-code",
    first_prompt: 12_000,
    least_context: 32_000,
    majors: 2..=2,
    runs_elsewhere: &["--cloud", "--remote-control", "--teleport", "remote-control", "ultrareview"],
    set_up,
};

fn set_up(
    Target { url, key, model, context, reply, skips_thinking, .. }: &Target,
    own: Vec<OsString>,
) -> Result<Setup> {
    let mut setup = Setup::new();
    setup.set("ANTHROPIC_BASE_URL", url);
    for name in [
        "ANTHROPIC_MODEL",
        "ANTHROPIC_DEFAULT_FABLE_MODEL",
        "ANTHROPIC_DEFAULT_OPUS_MODEL",
        "ANTHROPIC_DEFAULT_SONNET_MODEL",
        "ANTHROPIC_DEFAULT_HAIKU_MODEL",
        "ANTHROPIC_SMALL_FAST_MODEL",
    ] {
        setup.set(name, model);
    }
    for name in [
        "CLAUDE_CODE_USE_ANTHROPIC_AWS",
        "CLAUDE_CODE_USE_ANTHROPIC_GOOGLE_CLOUD",
        "CLAUDE_CODE_USE_BEDROCK",
        "CLAUDE_CODE_USE_FOUNDRY",
        "CLAUDE_CODE_USE_GATEWAY",
        "CLAUDE_CODE_USE_MANTLE",
        "CLAUDE_CODE_USE_VERTEX",
    ] {
        setup.set(name, 0);
    }
    setup.set("CLAUDE_CODE_MAX_CONTEXT_TOKENS", told_context(*context));
    // Background sessions are children of a daemon, which has none of these settings.
    setup.set("CLAUDE_CODE_DISABLE_AGENT_VIEW", 1);
    // The `env` of a settings file beats the environment, and could send the code elsewhere. `--settings` beats both.
    let binding: Map<_, _> = setup.variables.iter().map(|(name, value)| (name.to_string(), json!(value))).collect();
    // Both need the vendor's servers.
    let settings = json!({"env": binding, "permissions": {"deny": ["WebSearch"], "disableAutoMode": "disable"}});
    setup.set("ANTHROPIC_AUTH_TOKEN", key);
    // For when a `--settings` of the user's replaces ours.
    setup.set("CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST", 1);
    setup.variables.extend([("ANTHROPIC_API_KEY", None), ("ANTHROPIC_UNIX_SOCKET", None)]);
    setup.suggest("CLAUDE_CODE_MAX_OUTPUT_TOKENS", reply);
    if *skips_thinking {
        setup.suggest("MAX_THINKING_TOKENS", 0);
    }
    setup.suggest("CLAUDE_CODE_ATTRIBUTION_HEADER", 0);
    setup.suggest("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", 1);
    setup.add(["--settings", &settings.to_string()]);
    setup.add(own);
    Ok(setup)
}

/// It compacts when a reply and `MARGIN` more tokens no longer fit, which in a short context is after every turn. Told
/// of a longer one, it leaves a tenth instead. A context that cannot hold its first prompt is named as it is.
fn told_context(context: usize) -> usize {
    const MARGIN: usize = 13_000;
    if context < CLAUDE.first_prompt { context } else { context + MARGIN.saturating_sub(context / 10) }
}
