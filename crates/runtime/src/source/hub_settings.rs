//! What the environment says of the hub. Dewar reads the variables and files that `huggingface_hub` does.

use std::path::PathBuf;

use anyhow::Result;
use dewar_hub::{Backoff, Client};

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

fn is_on(name: &str) -> bool {
    variable(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()))
}

/// Service files and `.env` files leave a `~` as it is.
pub fn path(name: &str) -> Option<PathBuf> {
    let given = PathBuf::from(variable(name)?);
    Some(given.strip_prefix("~").ok().zip(dirs::home_dir()).map(|(rest, home)| home.join(rest)).unwrap_or(given))
}

/// The same on every system.
fn home() -> Option<PathBuf> {
    let caches = || path("XDG_CACHE_HOME").or_else(|| Some(dirs::home_dir()?.join(".cache")));
    path("HF_HOME").or_else(|| Some(caches()?.join("huggingface")))
}

pub fn cache() -> Option<PathBuf> {
    path("HF_HUB_CACHE").or(path("HUGGINGFACE_HUB_CACHE")).or_else(|| Some(home()?.join("hub")))
}

pub fn is_offline() -> bool {
    is_on("HF_HUB_OFFLINE")
}

fn token() -> Option<String> {
    let stored = || {
        let file = path("HF_TOKEN_PATH").or_else(|| Some(home()?.join("token")))?;
        let text = std::fs::read_to_string(&file).inspect_err(|cause| {
            if cause.kind() != std::io::ErrorKind::NotFound {
                tracing::warn!("the token in {} is left out: {cause}", file.display());
            }
        });
        Some(text.ok()?.trim_start_matches('\u{FEFF}').trim().to_owned()).filter(|token| !token.is_empty())
    };
    let is_wanted = !is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN");
    variable("HF_TOKEN").or(variable("HUGGING_FACE_HUB_TOKEN")).or_else(|| is_wanted.then(stored)?)
}

pub fn client() -> Result<Client> {
    let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
    Ok(Client::new(&endpoint, token(), &variable, Backoff::default())?)
}
