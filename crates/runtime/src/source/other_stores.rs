//! Where other programs keep their models, by their own variables and settings.

use std::path::PathBuf;

use dewar_formats::{Checkpoint, ModelMetadata, read_text};
use dewar_hub::{OtherModel, OtherStores};

use super::hub_settings::{cache, path};

/// Where Ollama's service on Linux has them.
const SERVICE_MODELS: &str = "/usr/share/ollama/.ollama/models";

fn lm_studio() -> Option<PathBuf> {
    let user = dirs::home_dir()?;
    let pointer = read_text(&user.join(".lmstudio-home-pointer")).ok().map(|text| PathBuf::from(text.trim()));
    let home = pointer
        .into_iter()
        .chain([".lmstudio", ".cache/lm-studio"].map(|name| user.join(name)))
        .find(|home| home.is_dir())?;
    let settings = ModelMetadata::read_optional(&home.join("settings.json")).ok();
    let moved = settings.as_ref().and_then(|settings| settings.text("downloadsFolder").ok()?).map(PathBuf::from);
    Some(moved.unwrap_or(home.join("models")))
}

pub fn other_stores() -> OtherStores {
    let usual = || {
        dirs::home_dir().map(|user| user.join(".ollama/models")).into_iter().chain([SERVICE_MODELS.into()]).collect()
    };
    OtherStores {
        ollama: path("OLLAMA_MODELS").map_or_else(usual, |given| vec![given]),
        lm_studio: lm_studio(),
        hugging_face: cache(),
    }
}

/// Those of other programs, with the reason for any that Dewar refuses. Hugging Face's cache also has models for speech
/// and much else, which are left out.
pub fn other_models() -> Vec<OtherModel> {
    let check = |mut model: OtherModel| {
        let Ok(path) = &model.path else { return Some(model) };
        let checkpoint = Checkpoint::open(path);
        if model.owner == "Hugging Face" && !checkpoint.as_ref().is_ok_and(dewar_models::is_known_family) {
            return None;
        }
        if let Err(cause) = checkpoint.and_then(|checkpoint| dewar_models::load(&checkpoint, None)) {
            model.path = Err(cause.to_string());
        }
        Some(model)
    };
    other_stores().list().into_iter().filter_map(check).collect()
}
