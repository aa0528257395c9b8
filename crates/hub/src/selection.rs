//! Which of a repository's files make the model that was named.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;

use crate::client::RemoteFile;
use crate::repo::is_plain;
use crate::{Error, Repo, Result};

pub const INDEX: &str = "model.safetensors.index.json";
const COMPANION_FILES: [&str; 14] = [
    "1_Pooling/config.json",
    "config_sentence_transformers.json",
    "modules.json",
    "sentence_bert_config.json",
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
    INDEX,
];

pub enum Selection {
    /// The index may name further weights.
    Folder { companions: Vec<RemoteFile>, weights: Vec<RemoteFile> },
    /// One file, or all of its parts in order.
    Gguf(Vec<RemoteFile>),
}

pub fn select(repo: &Repo, files: &[RemoteFile]) -> Result<Selection> {
    let at_top = |wanted: &dyn Fn(&str) -> bool| -> Vec<RemoteFile> {
        files.iter().filter(|file| !file.path.contains('/') && wanted(&file.path)).cloned().collect()
    };
    let is_model = |path: &str| path.starts_with("model") && path.ends_with(".safetensors");
    let has = |wanted: &dyn Fn(&str) -> bool| !at_top(wanted).is_empty();
    let is_indexed = has(&|path| path == INDEX) && files.iter().any(|file| file.path.ends_with(".safetensors"));
    let weights = at_top(&|path| is_model(path) || path == "mtp.safetensors");
    // A head beside GGUF files does not make a folder.
    if repo.variant.is_none() && (has(&is_model) || (is_indexed || !weights.is_empty()) && !has(&is_gguf)) {
        let companions = files.iter().filter(|file| COMPANION_FILES.contains(&&*file.path)).cloned().collect();
        return Ok(Selection::Folder { companions, weights });
    }
    select_gguf(repo, files).map(Selection::Gguf)
}

/// For each GGUF model among `files`, the shortest variant that picks it.
pub fn variants(id: &str, files: &[RemoteFile]) -> Vec<String> {
    let models = files.iter().map(|file| file.path.as_str()).filter(|path| is_gguf(path) && !is_accessory(path));
    let variant = |model: Stem| {
        let name = file_name(model.0);
        let picks_it = |variant: &&str| {
            let repo = Repo { id: id.into(), variant: Some((*variant).into()), revision: None };
            is_plain(variant) && select_gguf(&repo, files).is_ok_and(|parts| stem(&parts[0].path) == model)
        };
        name.rmatch_indices(['-', '.']).map(|(at, _)| &name[at + 1..]).chain([name]).find(picks_it).map(Into::into)
    };
    BTreeSet::from_iter(models.map(stem)).into_iter().filter_map(variant).collect()
}

/// The shards that `index` names beyond the `weights`. What is wrong with an index is for the loader to say.
pub fn further_shards(index: &[u8], weights: &[RemoteFile], files: &[RemoteFile]) -> Vec<RemoteFile> {
    #[derive(Default, Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let has = |path: &str| weights.iter().any(|file| file.path == path);
    // The loader then ignores the index, which converters leave behind.
    if has("model.safetensors") {
        return Vec::new();
    }
    let index: Index = serde_json::from_slice(index.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(index)).unwrap_or_default();
    let named: BTreeSet<String> = index.weight_map.into_values().collect();
    let is_new = |path: &str| named.contains(path) && !has(path) && !COMPANION_FILES.contains(&path);
    files.iter().filter(|file| is_new(&file.path)).cloned().collect()
}

/// Among the files that are stored together, the model's own first one.
pub fn first_model<'a>(paths: impl Iterator<Item = &'a String>) -> Option<&'a String> {
    paths.filter(|path| is_gguf(path)).min_by_key(|path| is_accessory(path))
}

fn is_gguf(path: &str) -> bool {
    path.ends_with(".gguf") && !is_mmproj(path)
}

fn is_mmproj(path: &str) -> bool {
    path.contains("mmproj")
}

/// Drafters and importance matrices, which publishers put beside their models.
fn is_accessory(path: &str) -> bool {
    let name = file_name(stem(path).0).to_ascii_lowercase();
    ["mtp-", "eagle3-", "dflash-", "dspark-", "imatrix"].iter().any(|start| name.starts_with(start))
        || name.ends_with("imatrix")
}

/// A GGUF model: its path without any part's number or the extension, and its count of parts if it is split.
type Stem<'a> = (&'a str, Option<usize>);

fn stem(path: &str) -> Stem<'_> {
    let whole = path.strip_suffix(".gguf").unwrap_or(path);
    let number = |text: &str| text.parse().ok().filter(|&number: &usize| text.len() == 5 && number > 0);
    let split = || {
        let (start, count) = whole.rsplit_once("-of-")?;
        let (name, part) = start.rsplit_once('-')?;
        number(part).and(number(count)).map(|count| (name, Some(count)))
    };
    split().unwrap_or((whole, None))
}

fn select_gguf(repo: &Repo, files: &[RemoteFile]) -> Result<Vec<RemoteFile>> {
    let all = || files.iter().map(|file| file.path.as_str()).filter(|path| is_gguf(path));
    // An accessory counts only if it is named in full, or if the repository has nothing else.
    let is_spelled_out = |path: &str| {
        repo.variant
            .as_ref()
            .is_some_and(|name| file_name(stem(path).0).eq_ignore_ascii_case(name.trim_end_matches(".gguf")))
    };
    let has_model = all().any(|path| !is_accessory(path));
    let paths = || all().filter(|path| !has_model || !is_accessory(path) || is_spelled_out(path));
    let is_named = |path: &&str| repo.variant.as_ref().is_none_or(|variant| has_variant(path, variant));
    let mut chosen: BTreeSet<Stem> = paths().filter(is_named).map(stem).collect();
    let mut prefer = |is_better: &dyn Fn(&Stem) -> bool| {
        if chosen.iter().any(is_better) {
            chosen.retain(is_better);
        }
    };
    // A name that picks one file at the top goes on doing so, whatever the folders hold.
    prefer(&|(name, _)| !name.contains('/'));
    if let Some(variant) = &repo.variant {
        prefer(&|(_, parts)| parts.is_none());
        // `Q4_K_M` beside `UD-Q4_K_M`, which has a name of its own.
        prefer(&|(name, _)| !ends_in(name, &format!("UD-{variant}")));
    }
    let (1, Some(&(name, parts))) = (chosen.len(), chosen.first()) else {
        let names: BTreeSet<String> = paths().map(|path| format!("{}.gguf", file_name(stem(path).0))).collect();
        let names = Vec::from_iter(names).join(", ");
        return Err(Error::Name(match (&repo.variant, names.is_empty()) {
            (None, true) => format!("{repo} has no safetensors or GGUF weights; look for a conversion of it"),
            (Some(_), true) => format!("{repo}: a variant picks a GGUF file, and the repository has none; try --quant"),
            (_, false) => format!("{repo} does not name one file; give {}:VARIANT for one of {names}", repo.id),
        }));
    };
    let listed: BTreeMap<&str, &RemoteFile> = files.iter().map(|file| (file.path.as_str(), file)).collect();
    let part = |index| {
        let path = parts.map_or(format!("{name}.gguf"), |count| format!("{name}-{index:05}-of-{count:05}.gguf"));
        let file = listed.get(path.as_str()).map(|&file| file.clone());
        file.ok_or_else(|| Error::Name(format!("{}/{path}: the repository lacks this part of the model", repo.id)))
    };
    (1..=parts.unwrap_or(1)).map(part).collect()
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// A variant names a file, with or without its part's number, or the file's folder.
fn has_variant(path: &str, variant: &str) -> bool {
    let variant = variant.to_ascii_lowercase();
    let folder = path.rsplit_once('/').unwrap_or_default().0;
    let names = [path.trim_end_matches(".gguf"), stem(path).0, folder];
    names.iter().any(|name| ends_in(name, variant.trim_end_matches(".gguf")))
}

/// As the whole name, or the last part of it: `F16` is not `BF16`.
fn ends_in(name: &str, variant: &str) -> bool {
    let name = name.to_ascii_lowercase();
    let before = name.strip_suffix(&variant.to_ascii_lowercase());
    before.is_some_and(|before| before.is_empty() || before.ends_with(['-', '.', '_', '/']))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn listing(paths: &str) -> Vec<RemoteFile> {
        paths.split_whitespace().map(|path| RemoteFile { path: path.into(), ..RemoteFile::default() }).collect()
    }

    fn joined(files: &[RemoteFile]) -> String {
        files.iter().map(|file| file.path.as_str()).collect::<Vec<_>>().join(" ")
    }

    #[track_caller]
    fn check(paths: &str, variant: &str, expected: &str) {
        let found = match select(&Repo::unchecked(&format!("o/r{variant}")), &listing(paths)) {
            Ok(Selection::Folder { companions, weights }) => joined(&[companions, weights].concat()),
            Ok(Selection::Gguf(parts)) => joined(&parts),
            Err(error) => error.to_string(),
        };
        assert_eq!(found, expected);
    }

    #[test]
    fn a_variant_picks_all_parts_of_one_model() {
        let split = "UD-Q4_K_XL/m-UD-Q4_K_XL-00001-of-00002.gguf UD-Q4_K_XL/m-UD-Q4_K_XL-00002-of-00002.gguf";
        let all = &format!(
            "{split} m-UD-IQ2_XXS.gguf m-Q3_K_M.gguf m-UD-Q3_K_M.gguf old/m-Q3_K_M.gguf Q8_0/m.gguf mmproj-F16.gguf \
             BF16/m-BF16-00001-of-00002.gguf"
        );
        for variant in [":Q4_K_XL", ":ud-q4_k_xl", ":m-UD-Q4_K_XL.gguf", ":m-UD-Q4_K_XL-00002-of-00002"] {
            check(all, variant, split);
        }
        check(split, "", split);
        check(all, ":UD-IQ2_XXS", "m-UD-IQ2_XXS.gguf");
        check(all, ":Q3_K_M", "m-Q3_K_M.gguf");
        check(all, ":UD-Q3_K_M", "m-UD-Q3_K_M.gguf");
        check(all, ":Q8_0", "Q8_0/m.gguf");
        check(all, ":BF16", "o/r/BF16/m-BF16-00002-of-00002.gguf: the repository lacks this part of the model");
        check(split, ":F16", "o/r:F16 does not name one file; give o/r:VARIANT for one of m-UD-Q4_K_XL.gguf");
    }

    #[test]
    fn drafters_and_importance_matrices_are_not_taken_for_the_model() {
        let all = "m-Q8_0.gguf mtp-m-Q8_0.gguf MTP/mtp-m-F16.gguf eagle3-m-Q8_0.gguf DFlash-m-BF16.gguf imatrix_x.gguf m.imatrix.gguf";
        check(all, "", "m-Q8_0.gguf");
        check(all, ":Q8_0", "m-Q8_0.gguf");
        check(all, ":BF16", "o/r:BF16 does not name one file; give o/r:VARIANT for one of m-Q8_0.gguf");
        check(all, ":mtp-m-F16", "MTP/mtp-m-F16.gguf");
        check("dflash-m-BF16.gguf", "", "dflash-m-BF16.gguf");
        check("m-imatrix-Q4_0.gguf m-MTP-Q8_0.gguf", ":Q4_0", "m-imatrix-Q4_0.gguf");
    }

    #[test]
    fn a_folder_is_what_lies_at_the_top() {
        let folder = "config.json hf_quant_config.json model.safetensors";
        check(&format!("{folder} m.gguf onnx/config.json model/old.safetensors"), "", folder);
        check("mtp.safetensors m.gguf other/m.gguf", "", "m.gguf");
        check("mtp.safetensors", "", "mtp.safetensors");
    }

    #[test]
    fn an_index_adds_its_shards_unless_it_is_stale() {
        let index = "\u{FEFF}{\"weight_map\": {\"a\": \"model-1.safetensors\", \"b\": \"ngram.safetensors\"}}";
        let files = listing("model-1.safetensors ngram.safetensors unused.safetensors");
        let further = |weights| joined(&further_shards(index.as_bytes(), &listing(weights), &files));
        assert_eq!([further("model-1.safetensors"), further("model.safetensors")], ["ngram.safetensors", ""]);
    }
}
