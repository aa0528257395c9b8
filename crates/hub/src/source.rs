//! Resolves `--model` to a local path or a repository on the hub.

use std::path::{Path, PathBuf};

use crate::repo::{Repo, is_plain, is_plain_path, split};
use crate::{CATALOG, Entry, Error, Result, address};

#[derive(Debug, PartialEq, Eq)]
pub enum Source {
    Local(PathBuf),
    Hub(Repo),
}

impl Source {
    /// Whether a word could hardly be meant as anything but a model, as `src/main.rs` or `TCP/IP` could.
    pub fn is_plainly_named(word: &str) -> bool {
        let (path, lower) = (Path::new(word), word.to_ascii_lowercase());
        let is_repo = |repo: &Repo| {
            let name = repo.id.rsplit('/').next().unwrap_or_default();
            let is_file = name.rsplit_once('.').is_some_and(|(_, end)| end.chars().all(char::is_alphabetic));
            repo.variant.as_deref().is_some_and(|variant| variant.parse::<u32>().is_err()) && !is_file
                || name.contains('-')
                    && name.contains(|letter: char| letter.is_ascii_digit() || letter.is_ascii_uppercase())
                    && !is_file
        };
        let is_relative = |(family, _): (&str, &str)| Entry::aliased(family).is_some();
        let is_one_word = !word.contains(char::is_whitespace);
        lower.ends_with(".gguf") && (is_one_word || path.is_file())
            || path.join("config.json").is_file() && path.join("tokenizer.json").is_file()
            || is_one_word
                && (Entry::aliased(word).is_some()
                    || word.split_once(':').is_some_and(is_relative) && !word.ends_with(':'))
            || is_one_word && address::as_name(word).is_some()
            || matches!(Self::parse(path), Ok(Self::Hub(repo)) if is_repo(&repo))
    }

    /// A path that exists wins. What only looks like a path is never looked up on the hub.
    pub fn parse(name: &Path) -> Result<Self> {
        if name.exists() {
            return Ok(Self::Local(name.to_owned()));
        }
        let text = name.to_string_lossy();
        let on_the_hub = address::as_name(&text);
        if on_the_hub.is_none() && text.contains("://") {
            return Err(Error::Name(format!("{text} is not the address of a model on huggingface.co")));
        }
        let text = on_the_hub.as_deref().unwrap_or(&text);
        let (_, revision) = split(text, '@');
        if let Some(Entry { name: pinned, .. }) = Entry::aliased(text)
            && revision.is_none_or(is_plain_path)
        {
            let pinned = Repo::unchecked(pinned);
            return Ok(Self::Hub(Repo { revision: revision.map(Into::into).or(pinned.revision), ..pinned }));
        }
        let repo = Repo::unchecked(text);
        let ends_with = |ending| repo.id.to_ascii_lowercase().ends_with(ending);
        let is_file = ends_with(".gguf") || ends_with(".safetensors") && !repo.id.contains('/');
        if !repo.id.contains('/') && !is_file {
            // Its relatives if it has any, and otherwise one of each family.
            let aliases = || CATALOG.iter().map(|entry| entry.alias);
            let mut like: Vec<_> = aliases().filter(|alias| split(alias, ':').0 == repo.id).collect();
            if like.is_empty() {
                like.extend(aliases().filter(|alias| !alias.contains(':')));
            }
            return Err(Error::Name(format!(
                "unknown model `{text}`; give {}, an owner/repo on the hub, a folder or a .gguf file",
                like.join(", ")
            )));
        }
        let is_repo =
            |(owner, repo)| is_plain(owner) && is_plain(repo) && (on_the_hub.is_some() || !Path::new(owner).is_dir());
        if is_file
            || !repo.id.split_once('/').is_some_and(is_repo)
            || !repo.variant.as_deref().is_none_or(is_plain)
            || !revision.is_none_or(is_plain_path)
        {
            return Err(Error::file(name, "no such file or folder; check the path, or see `dewar list --catalog`"));
        }
        Ok(Self::Hub(repo))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn check(name: &str, expected: &str) {
        let found = match Source::parse(Path::new(name)) {
            Ok(Source::Hub(repo)) => format!("hub {repo}"),
            Ok(Source::Local(path)) => format!("local {}", path.display()),
            Err(error) => error.to_string(),
        };
        assert!(found.starts_with(expected), "{found}");
    }

    #[test]
    fn a_web_address_is_a_name() {
        for (address, name) in [
            ("https://huggingface.co/src/r/", "src/r"),
            ("hf.co/o/r-GGUF:Q4_K_M", "o/r-GGUF:Q4_K_M"),
            ("huggingface.co/o/r:latest", "o/r"),
            ("https://huggingface.co/o/r/tree/v2?library=mlx#use", "o/r@v2"),
            ("https://huggingface.co/o/r/tree/refs%2Fpr%2F1/Q8_0", "o/r:Q8_0@refs/pr/1"),
            ("https://huggingface.co/o/r/resolve/main/a/m-Q4_0.gguf?download=true", "o/r:m-Q4_0"),
            ("https://huggingface.co/o/r?show_file_info=m-Q4_0.gguf", "o/r:m-Q4_0"),
            ("https://huggingface.co/o/r/blob/main/config.json", "o/r"),
        ] {
            assert_eq!(Source::parse(Path::new(address)).unwrap(), Source::Hub(Repo::unchecked(name)));
            assert!(Source::is_plainly_named(address));
        }
        check("https://example.org/o/r", "https://example.org/o/r is not the address of a model");
        check("hf.co/o/../tree/main", "hf.co/o/../tree/main: no such file");
    }

    #[test]
    fn only_what_is_plainly_a_model_counts_as_one() {
        let models = ["smol", "smol:135M", "smol:7b", "4b@main", "Qwen/Qwen3-8B", "o/r:Q4_0", "./gone.gguf"];
        let others = [
            "TCP/IP",
            "and/or",
            "src",
            "lib/utf-8.rs",
            "lib/a.rs:12",
            "either/or-else",
            "smol:",
            "What is a.gguf",
            "hf.co/o/r is?",
        ];
        assert_eq!(models.map(Source::is_plainly_named), [true; 7]);
        assert_eq!(others.map(Source::is_plainly_named), [false; 9]);
    }

    #[test]
    fn names_resolve_to_what_they_say_or_to_nothing() {
        check("smol", "hub HuggingFaceTB/SmolLM2-1.7B-Instruct");
        check("smol:135M@v2", "hub HuggingFaceTB/SmolLM2-135M-Instruct@v2");
        check("owner/repo:Q4_K_M@refs/pr/1", "hub owner/repo:Q4_K_M@refs/pr/1");
        check("src", "local src");
        check("4B", "hub nace-ai/Qwen3.5-4B-MLX@9f7d327");
        check("4b@main", "hub nace-ai/Qwen3.5-4B-MLX@main");
        check("35b:16gb", "hub unsloth/Qwen3.6-35B-A3B-GGUF:UD-IQ2_XXS");
        check("smol:7b", "unknown model `smol:7b`; give smol, smol:360m, smol:135m, an owner");
        check("smol@../c", "unknown model");
        for path in ["a.gguf", "models/a.gguf", "/no/such", "./gone", "src/gone", "a/../b", "a/b@../c", "a/b:x/y"] {
            check(path, &format!("{path}: no such file or folder"));
        }
    }
}
