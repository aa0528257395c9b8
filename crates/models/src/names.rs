//! Tables that map Hugging Face module names to those that a file uses.

use dewar_formats::Checkpoint;

/// Each usual name of a module, and what a file calls it instead. A name may be listed more than once.
pub type Names = &'static [(&'static str, &'static str)];

/// `prefix`, and what `names` make of `local`. Of several spellings, the one that the file has wins.
pub fn rename(checkpoint: &Checkpoint, prefix: &str, local: &str, names: Names) -> Option<String> {
    let mut spellings = names.iter().filter_map(|(from, to)| {
        let rest = local.strip_prefix(from).filter(|rest| rest.is_empty() || rest.starts_with('.'))?;
        Some(format!("{prefix}{to}{rest}"))
    });
    spellings.clone().find(|name| checkpoint.has_module(name)).or_else(|| spellings.next())
}
