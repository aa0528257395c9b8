//! A repository's web address, as a browser or Ollama's short form has it.

const HOSTS: [&str; 3] = ["huggingface.co/", "www.huggingface.co/", "hf.co/"];

/// The same as `owner/repo[:variant][@revision]`. `None` if it is no address on the hub.
pub fn as_name(address: &str) -> Option<String> {
    let bare = ["https://", "http://"].iter().find_map(|scheme| address.strip_prefix(scheme)).unwrap_or(address);
    let path = HOSTS.iter().find_map(|host| bare.strip_prefix(host)).or(address.strip_prefix("hf://"))?;
    let path = path.split('#').next()?;
    let (path, query) = path.split_once('?').unwrap_or((path, ""));
    let shown = query.split('&').find_map(|pair| pair.strip_prefix("show_file_info="));
    let steps: Vec<_> = path.split('/').filter(|step| !step.is_empty()).collect();
    let (owner, repo, revision, within) = match steps[..] {
        [owner, repo] => (owner, repo.trim_end_matches(":latest"), "main", None),
        [owner, repo, "tree" | "blob" | "resolve", revision, ref within @ ..] => {
            (owner, repo, revision, within.last().copied())
        }
        _ => return None,
    };
    // A GGUF file or its folder picks a variant. Any other file belongs to the repository's one model.
    let picks = |name: &&str| name.ends_with(".gguf") || steps.get(2) == Some(&"tree");
    let variant = shown.and_then(|file| file.rsplit("%2F").next()).or(within).filter(picks);
    let variant = variant.map_or(String::new(), |name| format!(":{}", name.trim_end_matches(".gguf")));
    let revision = if revision == "main" { String::new() } else { format!("@{}", revision.replace("%2F", "/")) };
    Some(format!("{owner}/{repo}{variant}{revision}"))
}
