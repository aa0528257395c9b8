//! Ollama's store: a manifest for each name, whose layers are blobs that are named by their hashes.

use std::fs;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::{Map, Value};

use super::OtherModel;
use crate::repo::is_plain;
use crate::repo_folder::entries;

/// What a model has there beside its weights.
#[derive(Clone, Default)]
pub struct Modelfile {
    pub projector: Option<PathBuf>,
    pub system: Option<String>,
    pub parameters: Map<String, Value>,
    pub has_go_template: bool,
}

#[derive(Deserialize)]
struct Manifest {
    layers: Option<Vec<Layer>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Layer {
    media_type: String,
    digest: String,
    size: u64,
}

pub fn list(root: &Path) -> Vec<OtherModel> {
    // Host, namespace and model.
    let mut folders = vec![(String::new(), root.join("manifests"))];
    for _ in 0..3 {
        let inner = |(start, path): (String, PathBuf)| {
            entries(&path, true).into_iter().map(move |(name, path)| (format!("{start}/{name}"), path))
        };
        folders = folders.into_iter().flat_map(inner).collect();
    }
    let mut all = Vec::new();
    for (name, folder) in folders {
        let own = name.strip_prefix("/registry.ollama.ai/");
        let name = own.map_or(&name[1..], |own| own.strip_prefix("library/").unwrap_or(own));
        for (tag, manifest) in entries(&folder, false) {
            let read = read(root, &manifest);
            let (bytes, modelfile) =
                read.as_ref().map_or((0, None), |(_, bytes, modelfile)| (*bytes, Some(modelfile.clone())));
            let (name, path) = (format!("{name}:{tag}"), read.map(|(path, ..)| path));
            all.push(OtherModel { name, owner: "Ollama", bytes, path, modelfile });
        }
    }
    all
}

fn read(root: &Path, manifest: &Path) -> Result<(PathBuf, u64, Modelfile), String> {
    let damaged = |cause: &dyn std::fmt::Display| format!("its files in Ollama's store are damaged: {cause}");
    let text = |path: &Path| fs::read_to_string(path).map_err(|cause| damaged(&cause));
    let Manifest { layers } = serde_json::from_str(&text(manifest)?).map_err(|cause| damaged(&cause))?;
    let (mut weights, mut bytes, mut modelfile) = (None, 0u64, Modelfile::default());
    for Layer { media_type, digest, size } in layers.unwrap_or_default() {
        let name = Some(digest.replace(':', "-")).filter(|name| is_plain(name));
        let blob = root.join("blobs").join(name.ok_or_else(|| damaged(&"a digest is no hash"))?);
        bytes = bytes.saturating_add(size);
        match media_type.rsplit('.').next().unwrap_or_default() {
            "model" if weights.is_none() => weights = Some(blob),
            "projector" => modelfile.projector = Some(blob),
            "system" => modelfile.system = Some(text(&blob)?),
            "params" => modelfile.parameters = serde_json::from_str(&text(&blob)?).map_err(|cause| damaged(&cause))?,
            "template" => modelfile.has_go_template = true,
            // Neither changes an answer.
            "license" | "draft" => {}
            "tensor" | "json" => return Err("Ollama keeps it in a form of its own, and not as GGUF".into()),
            other => {
                return Err(format!("Dewar cannot apply its `{other}` layer, without which its answers would differ"));
            }
        }
    }
    Ok((weights.ok_or("it has no weights on this machine, as with Ollama's cloud models")?, bytes, modelfile))
}
