//! `dewar cache`

use std::io::{self, Write};
use std::time::SystemTime;

use anyhow::{Context, Result};
use dewar_engine::disk::{self, MAX_AGE, MIN_TOKENS, Namespace};
use dewar_runtime::Home;
use indicatif::HumanBytes;
use serde_json::json;

use crate::args::{CacheAction, CacheArgs};
use crate::exposure::KEPT_DAYS;

pub fn cache(args: &CacheArgs) -> Result<()> {
    let (folder, clearing) = (Home::from_environment().disk_cache()?, matches!(args.action, Some(CacheAction::Clear)));
    let namespaces = if clearing { disk::clear(&folder) } else { disk::list(&folder) };
    let namespaces = namespaces.with_context(|| folder.display().to_string())?;
    let (bytes, quota) = (namespaces.iter().map(|namespace| namespace.bytes).sum(), args.disk.cache_disk);
    let mut out = io::stdout().lock();
    if args.json {
        let report = json!({
            "folder": folder.to_string_lossy(),
            "bytes": if clearing { 0 } else { bytes },
            "removed_bytes": if clearing { bytes } else { 0 },
            "quota_bytes": quota,
            "max_age_seconds": MAX_AGE.as_secs(),
            "min_tokens": MIN_TOKENS,
            "models": namespaces.iter().filter(|_| !clearing).map(describe).collect::<Vec<_>>(),
        });
        return Ok(writeln!(out, "{report:#}")?);
    }
    if clearing {
        return Ok(writeln!(out, "Removed {} from {}", HumanBytes(bytes), folder.display())?);
    }
    let limit = quota.map_or("with --cache-disk off".into(), |quota| format!("of at most {}", HumanBytes(quota)));
    writeln!(out, "{} holds {} {limit}.", folder.display(), HumanBytes(bytes))?;
    writeln!(out, "Conversations of {MIN_TOKENS} tokens or more are kept for {KEPT_DAYS} days after their last use.")?;
    for namespace in &namespaces {
        let named = |name: &Option<String>| name.as_deref().unwrap_or("unknown").replace(char::is_control, " ");
        writeln!(out, "\n{} on {}", named(&namespace.model), named(&namespace.numerics_version))?;
        writeln!(
            out,
            "  {} in {} files, under {}",
            HumanBytes(namespace.bytes),
            namespace.files,
            namespace.path.display()
        )?;
        if let Some((used, gone)) = dates(namespace) {
            writeln!(out, "  last used {used}, and kept until {gone}")?;
        }
    }
    Ok(())
}

fn describe(namespace: &Namespace) -> serde_json::Value {
    let (last_use, kept_until) = dates(namespace).unzip();
    json!({
        "model": namespace.model,
        "arithmetic": namespace.numerics_version,
        "folder": namespace.path.to_string_lossy(),
        "files": namespace.files,
        "bytes": namespace.bytes,
        "last_use": last_use,
        "kept_until": kept_until,
    })
}

/// The last use and the expiry, in UTC.
fn dates(namespace: &Namespace) -> Option<(String, String)> {
    // A file's time can be anything, and the formatter takes only sensible ones.
    let used = namespace.last_use?.min(SystemTime::now()).max(SystemTime::UNIX_EPOCH);
    let format = |time| humantime::format_rfc3339_seconds(time).to_string();
    Some((format(used), format(used + MAX_AGE)))
}
