//! The `mmproj` file, which holds the vision encoder of a GGUF model, with its settings as they are published.

use std::path::PathBuf;

use dewar_formats::{Checkpoint, HeaderOnlyFile, ModelMetadata, Result};
use serde_json::{Map, Value, json};

const SIZES: [(&str, &str); 9] = [
    ("hidden_size", "embedding_length"),
    ("intermediate_size", "feed_forward_length"),
    ("out_hidden_size", "projection_dim"),
    ("depth", "block_count"),
    ("num_hidden_layers", "block_count"),
    ("num_heads", "attention.head_count"),
    ("num_attention_heads", "attention.head_count"),
    ("patch_size", "patch_size"),
    ("image_size", "image_size"),
];
const COPIED: [(&str, &str); 9] = [
    ("image_mean", "image_mean"),
    ("image_std", "image_std"),
    ("min_pixels", "image_min_pixels"),
    ("max_pixels", "image_max_pixels"),
    ("spatial_merge_size", "spatial_merge_size"),
    ("scale_factor", "projector.scale_factor"),
    ("pooling_kernel_size", "projector.scale_factor"),
    ("layer_norm_eps", "attention.layer_norm_epsilon"),
    ("rms_norm_eps", "attention.layer_norm_epsilon"),
];
/// The one projector whose files do not name their activation.
const GEMMA4: &str = "gemma4v";

/// Opens the file that was found for a model. `is_named` says that it bears the model's name.
pub fn open(
    model: &Checkpoint,
    (path, is_named): (PathBuf, bool),
    header_only: &[HeaderOnlyFile],
) -> Result<Checkpoint> {
    let mmproj = Checkpoint::from_headers(&path, header_only)?;
    let [own, wanted] = [&mmproj, model].map(|file| file.settings().text("general.basename"));
    // One folder may hold many models, and the encoders of two can have the same sizes.
    match own?.zip(wanted?).filter(|(own, wanted)| !is_named && !own.eq_ignore_ascii_case(wanted)) {
        None => Ok(mmproj),
        Some((own, wanted)) => Err(mmproj.settings().error(format!(
            "it was made for {own}, and the model is {wanted}; to use it, put the model's name after `mmproj-`"
        ))),
    }
}

/// The keys of a `vision_config` and of an image processor's config, together. `projector` is the model's type of it.
pub fn translate(mmproj: &Checkpoint, projector: &str) -> Result<ModelMetadata> {
    let (stored, key) = (mmproj.settings(), |name: &str| format!("clip.vision.{name}"));
    let size = |name| stored.required(&key(name), ModelMetadata::dimension);
    let kind = stored.text(&key("projector_type"))?.or(stored.text("clip.projector_type")?);
    let faults = [
        (kind != Some(projector), "clip.projector_type"),
        (!stored.flag("clip.use_gelu")?.unwrap_or(projector == GEMMA4), "clip.use_gelu"),
    ];
    if let Some((_, key)) = faults.into_iter().find(|fault| fault.0) {
        return Err(stored.error(format!("this `{key}` is not that of the model's vision tower")));
    }
    let mut values: Map<String, Value> =
        COPIED.into_iter().map(|(published, name)| (published.into(), json!(stored.get(&key(name))))).collect();
    for (published, name) in SIZES {
        values.insert(published.into(), json!(size(name)?));
    }
    let side = size("image_size")? / size("patch_size")?;
    values.insert("num_position_embeddings".into(), json!(side * side));
    values.insert("temporal_patch_size".into(), json!(2));
    values.insert("size".into(), json!({"longest_edge": stored.dimension(&key("preproc_image_size"))?}));
    Ok(ModelMetadata::new(stored.file(), values))
}
