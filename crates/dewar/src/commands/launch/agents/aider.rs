//! aider's set-up.

use std::ffi::OsString;

use anyhow::Result;
use serde_json::json;

use super::{Agent, KEY_VARIABLE};
use crate::commands::launch::setup::{Setup, Target, file};

pub const AIDER: Agent = Agent {
    program: "aider",
    install: "pipx install aider-chat",
    first_prompt: 700,
    least_context: 4_000,
    majors: 0..=0,
    runs_elsewhere: &[],
    set_up,
};

fn set_up(Target { url, key, model, context, reply, .. }: &Target, own: Vec<OsString>) -> Result<Setup> {
    let (model, url) = (format!("openai/{model}"), format!("{url}/v1"));
    let about =
        json!({"max_input_tokens": context, "max_output_tokens": reply, "litellm_provider": "openai", "mode": "chat"});
    let mut setup = Setup::new();
    setup.set(KEY_VARIABLE, key);
    setup.set("OPENAI_API_KEY", key);
    setup.suggest("LITELLM_LOCAL_MODEL_COST_MAP", "True");
    setup.add(["--model-metadata-file", &file("aider-model.json", &json!({&model: about}).to_string())?]);
    // Its `.env` files beat the environment, and this one is read after the usual ones.
    let variables = format!("OPENAI_BASE_URL={url}\nOPENAI_API_KEY=${{{KEY_VARIABLE}}}\n");
    setup.add(["--openai-api-base", &url, "--env-file", &file("aider.env", &variables)?]);
    // This entry is added to every call, and beats all else. Ours replaces one of the user's.
    let settings = json!([{"name": "aider/extra_params", "extra_params": {"api_base": url}}]);
    setup.add(["--model-settings-file", &file("aider-settings.yml", &settings.to_string())?]);
    setup.add(["--model", &model, "--weak-model", &model, "--editor-model", &model]);
    setup.add(own);
    Ok(setup)
}
