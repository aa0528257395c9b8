//! Each agent's set-up. The user's own settings are loaded as always, and what follows `--` comes last.

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};

use super::setup::{Setup, Target, file};

/// For agents whose settings name the variable that holds a key.
const KEY_VARIABLE: &str = "DEWAR_AGENT_KEY";

pub struct Agent {
    pub program: &'static str,
    pub install: &'static str,
    /// The tokens of its first prompt, in an empty project.
    pub first_prompt: usize,
    /// Its first request, with some room to work.
    pub least_context: usize,
    pub set_up: fn(&Target, Vec<OsString>) -> Result<Setup>,
}

pub const CLAUDE: Agent = Agent {
    program: "claude",
    install: "npm install -g @anthropic-ai/claude-code",
    first_prompt: 12_000,
    least_context: 32_000,
    set_up: claude,
};
pub const CODEX: Agent = Agent {
    program: "codex",
    install: "npm install -g @openai/codex",
    first_prompt: 7_000,
    least_context: 16_000,
    set_up: codex,
};
pub const OPENCODE: Agent = Agent {
    program: "opencode",
    install: "npm install -g opencode-ai",
    first_prompt: 7_000,
    least_context: 16_000,
    set_up: opencode,
};
pub const PI: Agent = Agent {
    program: "pi",
    install: "npm install -g @mariozechner/pi-coding-agent",
    first_prompt: 1_400,
    least_context: 4_000,
    set_up: pi,
};
pub const HERMES: Agent = Agent {
    program: "hermes",
    install: "pipx install hermes-agent",
    first_prompt: 14_000,
    least_context: 64_000,
    set_up: hermes,
};
pub const AIDER: Agent = Agent {
    program: "aider",
    install: "pipx install aider-chat",
    first_prompt: 700,
    least_context: 4_000,
    set_up: aider,
};
pub const GOOSE: Agent = Agent {
    program: "goose",
    install: "brew install block-goose-cli",
    first_prompt: 5_000,
    least_context: 16_000,
    set_up: goose,
};

fn claude(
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
    setup.set("CLAUDE_CODE_MAX_CONTEXT_TOKENS", context);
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

fn codex(Target { url, key, model, context, inputs, .. }: &Target, own: Vec<OsString>) -> Result<Setup> {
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

fn opencode(
    Target { url, key, model, context, reply, inputs, is_shown, .. }: &Target,
    own: Vec<OsString>,
) -> Result<Setup> {
    const VARIABLE: &str = "OPENCODE_CONFIG_CONTENT";
    let chosen = format!("dewar/{model}");
    let agents = ["build", "plan", "general", "explore", "title", "summary", "compaction"];
    let limit = json!({"context": context, "output": reply});
    let ours = json!({
        "model": chosen, "small_model": chosen, "enabled_providers": ["dewar"],
        "agent": agents.map(|agent| (agent.to_owned(), json!({"model": chosen}))).into_iter().collect::<Map<_, _>>(),
        "provider": {"dewar": {
            "name": "Dewar", "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": format!("{url}/v1"), "apiKey": format!("{{env:{KEY_VARIABLE}}}")},
            "models": {model: {"reasoning": true, "tool_call": true, "limit": limit,
                "modalities": {"input": inputs, "output": ["text"]}}},
        }},
    });
    let mut theirs = std::env::var(VARIABLE).ok().filter(|text| !text.trim().is_empty());
    if theirs.take_if(|_| *is_shown).is_some() {
        eprintln!("Your own {VARIABLE} is left out here, since it may hold keys. A launch merges the two.");
    }
    let theirs: Option<Map<_, _>> = theirs
        .map(|text| serde_json::from_str(&text))
        .transpose()
        .with_context(|| format!("{VARIABLE} is no JSON object"))?;
    let mut config = theirs.unwrap_or_default().into();
    merge(&mut config, ours);
    let mut setup = Setup { arguments: own, ..Setup::new() };
    setup.set(VARIABLE, config);
    setup.set(KEY_VARIABLE, key);
    Ok(setup)
}

fn merge(base: &mut Value, more: Value) {
    match (base, more) {
        (Value::Object(base), Value::Object(more)) => {
            more.into_iter().for_each(|(key, value)| merge(base.entry(key).or_insert(Value::Null), value));
        }
        (base, more) => *base = more,
    }
}

fn pi(
    Target { url, key, model, context, reply, inputs, skips_thinking, .. }: &Target,
    own: Vec<OsString>,
) -> Result<Setup> {
    let provider = json!({
        "name": "Dewar", "baseUrl": format!("{url}/v1"), "api": "openai-completions", "apiKey": KEY_VARIABLE,
        "models": [{
            "id": model, "name": model, "reasoning": true, "thinkingLevelMap": {"off": "none"}, "input": inputs,
            "contextWindow": context, "maxTokens": reply,
            "cost": {"input": 0, "output": 0, "cacheRead": 0, "cacheWrite": 0},
        }],
    });
    let text = "export default (pi) => pi.registerProvider(\"dewar\", JSON.parse(process.env.DEWAR_PI_PROVIDER));\n";
    let mut setup = Setup::new();
    setup.set("DEWAR_PI_PROVIDER", provider);
    setup.set(KEY_VARIABLE, key);
    setup.suggest("PI_TELEMETRY", 0);
    // Its subcommands must come first, and use no model.
    let subcommands = ["config", "install", "list", "remove", "uninstall", "update"];
    if own.first().is_none_or(|first| subcommands.iter().all(|name| first != name)) {
        setup.add(["--extension", &file("dewar.js", text)?, "--provider", "dewar", "--model", model]);
        setup.add(["--thinking", "off"].into_iter().filter(|_| *skips_thinking));
    }
    setup.add(own);
    Ok(setup)
}

fn hermes(Target { url, key, model, context, reply, .. }: &Target, own: Vec<OsString>) -> Result<Setup> {
    const OVERLAY: &str = "HERMES_MANAGED_DIR";
    let (mut setup, url) = (Setup::new(), format!("{url}/v1"));
    // Only the overlay beats the user's settings, but one that an administrator has made must stand.
    if std::env::var_os(OVERLAY).is_some() || Path::new("/etc/hermes").is_dir() {
        eprintln!("warning: Hermes has managed settings, so its own settings may send requests elsewhere");
        setup.set("CUSTOM_BASE_URL", url);
        setup.add(["--provider", "custom", "--model", model]);
    } else {
        let config = json!({
            "providers": {"dewar": {"base_url": url, "api_mode": "chat_completions", "key_env": KEY_VARIABLE}},
            "model": {"provider": "dewar", "default": model, "base_url": url, "context_length": context,
                "max_tokens": reply},
            "delegation": {"provider": "", "model": "", "base_url": ""}, "fallback_providers": [], "fallback_model": [],
        });
        setup.set(KEY_VARIABLE, key);
        setup.set(OVERLAY, file("config.yaml", &config.to_string())?.trim_end_matches("config.yaml"));
        setup.add(["--provider", "dewar", "--model", model]);
    }
    setup.add(own);
    Ok(setup)
}

fn aider(Target { url, key, model, context, reply, .. }: &Target, own: Vec<OsString>) -> Result<Setup> {
    let (model, url) = (format!("openai/{model}"), format!("{url}/v1"));
    let about =
        json!({"max_input_tokens": context, "max_output_tokens": reply, "litellm_provider": "openai", "mode": "chat"});
    let mut setup = Setup::new();
    setup.set("OPENAI_API_KEY", key);
    setup.suggest("LITELLM_LOCAL_MODEL_COST_MAP", "True");
    setup.add(["--model-metadata-file", &file("aider-model.json", &json!({&model: about}).to_string())?]);
    // Its `.env` files beat the environment, and this one is read after the usual ones.
    setup.add(["--openai-api-base", &url, "--env-file", &file("aider.env", &format!("OPENAI_BASE_URL={url}\n"))?]);
    setup.add(["--model", &model, "--weak-model", &model, "--editor-model", &model]);
    setup.add(own);
    Ok(setup)
}

fn goose(Target { url, key, model, context, reply, .. }: &Target, own: Vec<OsString>) -> Result<Setup> {
    let mut setup = Setup { arguments: own, ..Setup::new() };
    setup.set("GOOSE_PROVIDER", "openai");
    setup.set("GOOSE_MODEL", model);
    setup.set("GOOSE_CONTEXT_LIMIT", context);
    setup.suggest("GOOSE_MAX_TOKENS", reply);
    setup.set("OPENAI_HOST", url);
    setup.set("OPENAI_BASE_PATH", "v1/chat/completions");
    setup.set("OPENAI_BASE_URL", format!("{url}/v1"));
    setup.set("OPENAI_API_KEY", key);
    Ok(setup)
}
