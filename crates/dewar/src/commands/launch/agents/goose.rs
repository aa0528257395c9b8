//! goose's set-up.

use std::ffi::OsString;

use anyhow::Result;

use super::Agent;
use crate::commands::launch::setup::{Setup, Target};

pub const GOOSE: Agent = Agent {
    program: "goose",
    install: "brew install block-goose-cli",
    first_prompt: 5_000,
    least_context: 16_000,
    majors: 1..=1,
    runs_elsewhere: &[],
    set_up,
};

fn set_up(Target { url, key, model, context, reply, .. }: &Target, mut own: Vec<OsString>) -> Result<Setup> {
    // A recipe, or a session that is resumed, brings its own provider, and only a flag beats that.
    if own.first().is_some_and(|first| ["run", "session", "s"].iter().any(|name| first == name))
        && own.get(1).is_none_or(|second| second.to_string_lossy().starts_with('-'))
    {
        for (flag, value) in [("--model", &**model), ("--provider", "openai")] {
            if own.iter().all(|word| word.to_string_lossy().split('=').next() != Some(flag)) {
                own.splice(1..1, [flag.into(), value.into()]);
            }
        }
    }
    let mut setup = Setup { arguments: own, ..Setup::new() };
    for (provider, name) in [
        ("GOOSE_PROVIDER", "GOOSE_MODEL"),
        ("GOOSE_SUBAGENT_PROVIDER", "GOOSE_SUBAGENT_MODEL"),
        ("GOOSE_PLANNER_PROVIDER", "GOOSE_PLANNER_MODEL"),
    ] {
        setup.set(provider, "openai");
        setup.set(name, model);
    }
    // The shim has Ollama read each reply.
    setup.set("GOOSE_TOOLSHIM", false);
    // What is left is the room for a reply.
    setup.suggest("GOOSE_AUTO_COMPACT_THRESHOLD", 0.75);
    setup.set("GOOSE_CONTEXT_LIMIT", context);
    setup.suggest("GOOSE_MAX_TOKENS", reply);
    setup.set("OPENAI_HOST", url);
    setup.set("OPENAI_BASE_PATH", "v1/chat/completions");
    setup.set("OPENAI_BASE_URL", format!("{url}/v1"));
    setup.set("OPENAI_API_KEY", key);
    Ok(setup)
}
