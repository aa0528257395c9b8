//! OpenCode's set-up.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value, json};

use super::{Agent, KEY_VARIABLE};
use crate::commands::launch::setup::{Setup, Target, file};
use crate::commands::launch::version;
use crate::ui::stderr::say;

pub const OPENCODE: Agent = Agent {
    program: "opencode",
    install: "npm install -g @opencode/cli",
    first_prompt: 7_000,
    least_context: 16_000,
    majors: 1..=2,
    runs_elsewhere: &["--attach", "--server", "acp", "attach", "pair"],
    set_up,
};

fn set_up(
    Target { url, key, model, context, reply, inputs, is_shown, installed, .. }: &Target,
    own: Vec<OsString>,
) -> Result<Setup> {
    const VARIABLE: &str = "OPENCODE_CONFIG_CONTENT";
    let chosen = format!("dewar/{model}");
    let agents = ["build", "plan", "general", "explore", "title", "summary", "compaction"];
    let limit = json!({"context": context, "output": reply});
    let ours = json!({
        "model": chosen, "small_model": chosen, "enabled_providers": ["dewar"],
        "compaction": {"reserved": reply, "preserve_recent_tokens": (context / 8).min(15_000)},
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
        say!("Your own {VARIABLE} is left out here, since it may hold keys. A launch merges the two.");
    }
    let theirs: Option<Map<_, _>> = theirs
        .map(|text| serde_json::from_str(&text))
        .transpose()
        .with_context(|| format!("{VARIABLE} is no JSON object"))?;
    let mut config = theirs.unwrap_or_default().into();
    merge(&mut config, ours);
    let mut setup = Setup::new();
    setup.set(VARIABLE, config);
    setup.set(KEY_VARIABLE, key);
    // From version 2, a client attaches to a background service, which has none of these settings.
    if installed.as_ref().is_none_or(|(_, major)| major.is_none_or(|major| major > 1)) && can_stand_alone(&own) {
        if let Some((program, Some(_))) = installed {
            leave_no_other_provider(program, &mut setup)?;
        }
        setup.add(["--standalone"].into_iter().filter(|flag| own.iter().all(|word| word != flag)));
    }
    setup.add(own);
    Ok(setup)
}

/// The others refuse the flag.
fn can_stand_alone(own: &[OsString]) -> bool {
    let others = ["acp", "debug", "mcp", "pair", "plugin", "serve", "service", "uninstall", "update", "upgrade"];
    let names_server = |word: &OsString| word.to_string_lossy().split('=').next() == Some("--server");
    own.first().is_none_or(|first| others.iter().all(|name| first != name)) && !own.iter().any(names_server)
}

/// In version 2 the first file that lists providers wins, and a model of ours that is not allowed is replaced in
/// silence.
fn leave_no_other_provider(program: &Path, setup: &mut Setup) -> Result<()> {
    let has_only_ours = |setup: &Setup| {
        let listed =
            version::printed(setup.command(program).args(["models", "--standalone"]), false).unwrap_or_default();
        listed.lines().next().is_some() && listed.lines().all(|line| line.starts_with("dewar/"))
    };
    if !has_only_ours(setup) {
        put_our_list_first(setup)?;
        ensure!(
            has_only_ours(setup),
            "`opencode models` does not list Dewar's model alone, so prompts could go to another provider; \
             take `enabled_providers`, `disabled_providers` and any policy on providers out of your opencode.json"
        );
    }
    Ok(())
}

/// A folder of ours stands in for the user's. It has links to all of theirs, and their settings are loaded after it.
fn put_our_list_first(setup: &mut Setup) -> Result<()> {
    const NAMES: [&str; 2] = ["opencode.jsonc", "opencode.json"];
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let base = variable("XDG_CONFIG_HOME").or_else(|| Some(dirs::home_dir()?.join(".config")));
    let theirs =
        std::path::absolute(variable("OPENCODE_CONFIG_DIR").unwrap_or(base.unwrap_or_default().join("opencode")))?;
    let settings: Vec<_> = NAMES.iter().map(|name| theirs.join(name)).filter(|path| path.exists()).collect();
    // The variable names one file, and none of theirs may be lost.
    if settings.len() + usize::from(variable("OPENCODE_CONFIG").is_some()) > 1 {
        return Ok(());
    }
    let ours =
        PathBuf::from(file(NAMES[0], &format!("// For {theirs:?}\n{}", json!({"enabled_providers": ["dewar"]})))?);
    #[cfg(unix)]
    for entry in theirs.read_dir().into_iter().flatten().flatten().filter(|entry| !settings.contains(&entry.path())) {
        // An earlier launch may have made it.
        let _ = std::os::unix::fs::symlink(entry.path(), ours.with_file_name(entry.file_name()));
    }
    setup.set("OPENCODE_CONFIG_DIR", ours.with_file_name("").display());
    settings.iter().for_each(|path| setup.set("OPENCODE_CONFIG", path.display()));
    Ok(())
}

fn merge(base: &mut Value, more: Value) {
    match (base, more) {
        (Value::Object(base), Value::Object(more)) => {
            more.into_iter().for_each(|(key, value)| merge(base.entry(key).or_insert(Value::Null), value));
        }
        (base, more) => *base = more,
    }
}
