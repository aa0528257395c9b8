//! The name of a repository on the hub, and which characters are safe in it.

/// `owner/repo[:variant][@revision]`
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Repo {
    pub id: String,
    /// Picks one of the repository's GGUF models.
    pub variant: Option<String>,
    pub revision: Option<String>,
}

/// Safe as one part of a URL and of a path.
pub(crate) fn is_plain(part: &str) -> bool {
    part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
        && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

/// Plain parts, joined by slashes.
pub(crate) fn is_plain_path(path: &str) -> bool {
    path.split('/').all(is_plain)
}

pub(crate) fn split(text: &str, mark: char) -> (&str, Option<&str>) {
    text.split_once(mark).map_or((text, None), |(before, after)| (before, Some(after)))
}

impl Repo {
    pub(crate) fn unchecked(name: &str) -> Self {
        let (named, revision) = split(name, '@');
        let (id, variant) = split(named, ':');
        Self { id: id.into(), variant: variant.map(Into::into), revision: revision.map(Into::into) }
    }

    /// The revision as one part of a URL or a path. Stored manifests are named by it, so it must not change.
    pub(crate) fn escaped_revision(&self) -> String {
        self.revision.as_deref().unwrap_or("main").replace('/', "%2F")
    }
}

impl std::fmt::Display for Repo {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        let marked = |mark, part: &Option<String>| part.as_ref().map_or(String::new(), |part| format!("{mark}{part}"));
        write!(out, "{}{}{}", self.id, marked(':', &self.variant), marked('@', &self.revision))
    }
}
