//! Loads a model's vision encoder, from its own folder or from its mmproj.

use std::path::Path;

use dewar_formats::{Checkpoint, Container, HeaderOnlyFile, ModelMetadata, Quant, Result};
use dewar_program::Tower;

use crate::gguf::mmproj;
use crate::towers::TowerSource;
use crate::{Sidecar, Weights, audit, families};

/// Returns `None` if the model has no vision encoder. An mmproj may be among the `header_only` files. Images are limited
/// to `most_pixels`. The layers' weights are not read yet. `mmproj` is the file that the model's store names, if any.
pub fn load(
    model: &Checkpoint,
    mmproj: Option<&Path>,
    header_only: &[HeaderOnlyFile],
    quant: Option<Quant>,
    most_pixels: Option<usize>,
) -> Result<Option<Tower>> {
    let (family, config) = families::detect(model)?;
    let (Some(kind), config) = (family.tower, &config) else { return Ok(None) };
    if model.container() == Container::Gguf {
        let found = mmproj.map(|path| (path.into(), true)).or_else(|| Sidecar::Mmproj.find(model.path(), header_only));
        let Some(found) = found.filter(|_| Sidecar::Mmproj.suits(model)) else { return Ok(None) };
        let file = mmproj::open(model, found, header_only)?;
        let (root, settings) = (Weights::new(&file, quant).precise(), mmproj::translate(&file, kind.projector)?);
        let (tower, processor) = (root.at("visual"), settings.clone());
        let tower = (kind.build)(&TowerSource { model, config, root, tower, settings, processor, most_pixels })?;
        // It may hold an encoder for sound too.
        let is_for_images = |name: &str| !name.starts_with("a.") && !name.starts_with("mm.a.");
        return audit::refuse_unread(&file, is_for_images).map(|()| Some(tower));
    }
    let root = Weights::new(model, quant).precise();
    let scope = kind.scopes.iter().find(|scope| root.has_scope(scope));
    let Some((scope, settings)) = scope.zip(model.settings().section("vision_config")?) else { return Ok(None) };
    let read = |name| ModelMetadata::read_optional(&model.path().join(name));
    let nested = read("processor_config.json")?.section("image_processor")?;
    let (processor, tower) = (nested.map_or_else(|| read("preprocessor_config.json"), Ok)?, root.at(scope));
    let tower = (kind.build)(&TowerSource { model, config, root, tower, settings, processor, most_pixels })?;
    audit::refuse_unread(model, |name| name.starts_with(&format!("{scope}."))).map(|()| Some(tower))
}
