//! The files that lie beside a GGUF model and belong to it.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};

use dewar_formats::{Checkpoint, Container, HeaderOnlyFile};

use crate::towers::siglip;
use crate::{families, mtp};

const SEPARATORS: [char; 3] = ['-', '.', '_'];
/// Where some publishers put a model's heads.
const HEADS_FOLDER: &str = "MTP";

#[derive(Clone, Copy, PartialEq)]
pub enum Sidecar {
    /// The vision encoder.
    Mmproj,
    /// An MTP head, or Gemma 4's drafter.
    DraftHead,
}

/// A sidecar's file, and whether it bears the model's name.
pub type Found = (PathBuf, bool);

impl Sidecar {
    pub const ALL: [Self; 2] = [Self::Mmproj, Self::DraftHead];

    /// Whether this is a GGUF model that Dewar could use one with.
    pub fn suits(self, model: &Checkpoint) -> bool {
        let Ok((family, _)) = families::detect(model) else { return false };
        let has_token = |token| {
            model.settings().texts("tokenizer.ggml.tokens").is_ok_and(|all| all.is_some_and(|all| all.contains(&token)))
        };
        let is_usable = match (self, family.tower) {
            // SmolVLM's architecture is Llama's, like that of many other models with an mmproj.
            (Self::Mmproj, Some(kind)) if kind.projector == siglip::SMOLVLM.projector => {
                has_token(siglip::SMOLVLM_MARKUP.closing)
            }
            (Self::Mmproj, tower) => tower.is_some(),
            (Self::DraftHead, _) => family.head.is_some() && !mtp::has_head(model),
        };
        is_usable && model.container() == Container::Gguf
    }

    /// The model's own, on the disk or among the header-only files.
    pub fn find(self, model: &Path, header_only: &[HeaderOnlyFile]) -> Option<Found> {
        let list = |folder: PathBuf| {
            let entries = Path::new(".").join(&folder).read_dir().into_iter().flatten().flatten();
            Vec::from_iter(entries.map(|entry| folder.join(entry.file_name())))
        };
        let files =
            self.folders(model).into_iter().flat_map(list).chain(header_only.iter().map(|file| file.path.clone()));
        self.choose(model, &Vec::from_iter(files))
    }

    /// The best of `files` for a model.
    pub fn choose(self, model: &Path, files: &[PathBuf]) -> Option<Found> {
        let name = lower_name(model);
        self.folders(model).iter().find_map(|folder| {
            let inside = files.iter().filter(|&path| path.parent() == Some(folder) && path != model);
            let ((Reverse(shared), _), path) =
                inside.filter_map(|path| Some((self.rank(&lower_name(path), &name)?, path))).min()?;
            Some((path.clone(), shared > 0))
        })
    }

    /// Publishers put a large model in a folder that is named after its quantization, and its sidecars beside that.
    fn folders(self, model: &Path) -> Vec<PathBuf> {
        let variant = model.parent().map(lower_name).unwrap_or_default();
        let is_in_variant = !variant.is_empty() && lower_name(model).contains(&format!("-{variant}"));
        let own = model.ancestors().skip(1).take(1 + usize::from(is_in_variant));
        let of_heads = own.clone().filter(|_| self == Self::DraftHead).map(|folder| folder.join(HEADS_FOLDER));
        own.map(Path::to_owned).chain(of_heads).collect()
    }

    /// In order of preference. F16 is as small as BF16, and more precise. A head's speed matters more than its bits.
    fn precisions(self) -> &'static [&'static str] {
        match self {
            Self::Mmproj => &["f16", "fp16", "bf16", "f32", "fp32", "q8_0"],
            Self::DraftHead => &["q8_0", "q6_k", "q5_k_m", "q4_k_m", "q4_0", "f16", "bf16", "f32"],
        }
    }

    /// Lower is better: more of the model's name, and then the precision. `None` if `file` is no such sidecar, or bears
    /// another model's name. Both names are in lower case.
    fn rank(self, file: &str, model: &str) -> Option<(Reverse<usize>, usize)> {
        let stem = file.strip_suffix(".gguf").filter(|_| !file.starts_with('.'))?;
        let rest = match self {
            Self::Mmproj => stem.split_once("mmproj").map(|(before, after)| format!("{before}{after}"))?,
            Self::DraftHead => stem.strip_prefix("mtp-")?.into(),
        };
        let (rest, precisions) = (rest.trim_matches(SEPARATORS), self.precisions());
        let without =
            |ending| rest.strip_suffix(ending).filter(|start| start.is_empty() || start.ends_with(SEPARATORS));
        let found = precisions.iter().enumerate().find_map(|(place, &ending)| Some((place, without(ending)?)));
        let (place, owner) = found.unwrap_or((precisions.len(), rest));
        let owner = owner.trim_matches(SEPARATORS);
        let is_own = model.strip_prefix(owner).is_some_and(|rest| rest.starts_with(SEPARATORS));
        let shared = if ["", "model"].contains(&owner) { 0 } else { is_own.then_some(owner.len())? };
        Some((Reverse(shared), place))
    }
}

fn lower_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().to_ascii_lowercase()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_bears_the_models_name_comes_first_and_anothers_never() {
        let best_first = [
            "qwen3.5-9b.mmproj-f16.gguf",
            "mmproj-qwen3.5-9b-bf16.gguf",
            "qwen3.5-9b-mmproj.gguf",
            "mmproj-qwen3.5-f16.gguf",
            "mmproj-model-f16.gguf",
            "mmproj-bf16.gguf",
            "mmproj-q8_0.gguf",
            "mmproj.gguf",
        ];
        let ranked = |file| Sidecar::Mmproj.rank(file, "qwen3.5-9b-q4_k_m.gguf");
        assert!(best_first.map(|file| ranked(file).unwrap()).is_sorted_by(|better, worse| better < worse));
        for file in ["mmproj-qwen3.5-27b-f16.gguf", "mmproj-qwen3.5-9-f16.gguf", "._mmproj.gguf", "mmproj.gguf.part"] {
            assert_eq!(ranked(file), None, "{file}");
        }
    }

    #[test]
    fn a_head_lies_beside_its_model_or_in_a_folder_of_heads() {
        let chosen = |model: &str, files: &str| {
            let files = Vec::from_iter(files.split(' ').map(PathBuf::from));
            Sidecar::DraftHead.choose(Path::new(model), &files).map(|(path, _)| path.display().to_string())
        };
        let heads = "r/MTP/mtp-g-4B-F16.gguf r/MTP/mtp-g-4B-Q8_0.gguf r/mtp-g-2B-Q8_0.gguf r/g-4B-MTP-Q8_0.gguf";
        for model in ["r/g-4B-Q4_0.gguf", "r/Q4_0/g-4B-Q4_0.gguf"] {
            assert_eq!(chosen(model, heads).unwrap(), "r/MTP/mtp-g-4B-Q8_0.gguf");
        }
        assert_eq!(chosen("r/g-4B-Q4_0.gguf", &format!("{heads} r/mtp-g-4B.gguf")).unwrap(), "r/mtp-g-4B.gguf");
        assert_eq!(chosen("r/g-9B-Q4_0.gguf", heads), None);
    }
}
