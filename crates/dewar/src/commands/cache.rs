//! `dewar cache`

use std::io::{self, Write};
use std::time::SystemTime;

use anyhow::{Context, Result};
use dewar_cpu::{Quota, Store, StoredWeights};
use dewar_engine::disk::{self, MAX_AGE, MIN_TOKENS, Namespace};
use dewar_runtime::Home;
use indicatif::HumanBytes;
use serde_json::json;

use super::run::Saved;
use crate::args::{CacheAction, CacheArgs, Kept};
use crate::exposure::KEPT_DAYS;

pub fn cache(args: &CacheArgs) -> Result<()> {
    let (home, quota) = (Home::from_environment(), args.disk.cache_disk);
    let (folder, store) = (home.disk_cache()?, home.packed(args.disk.packed_quota().unwrap_or(Quota::Bytes(0)))?);
    let [clears_prompts, clears_weights] = [Kept::Prompts, Kept::Weights]
        .map(|kind| matches!(args.action, Some(CacheAction::Clear { only }) if only.is_none_or(|only| only == kind)));
    let namespaces = if clears_prompts { disk::clear(&folder) } else { disk::list(&folder) };
    let namespaces = namespaces.with_context(|| folder.display().to_string())?;
    let weights = if clears_weights { clear_weights(&home, &store) } else { list_weights(&store) };
    let weights = weights.with_context(|| store.folder.display().to_string())?;
    let chat = Saved::open(&home)?;
    let chat_bytes = chat.bytes();
    if clears_prompts {
        chat.clear().with_context(|| chat.folder.display().to_string())?;
    }
    let bytes = namespaces.iter().map(|namespace| namespace.bytes).sum();
    let (weight_bytes, mut out) = (weights.iter().map(|stored| stored.bytes).sum(), io::stdout().lock());
    if args.json {
        let describe_weights = |StoredWeights { path, model, bytes, last_use }: &StoredWeights| json!({"model": model, "file": path.to_string_lossy(), "bytes": bytes, "last_use": last_use.map(date)});
        let report = json!({
            "folder": folder.to_string_lossy(),
            "bytes": if clears_prompts { 0 } else { bytes },
            "removed_bytes": if clears_prompts { bytes } else { 0 },
            "quota_bytes": quota,
            "max_age_seconds": MAX_AGE.as_secs(),
            "min_tokens": MIN_TOKENS,
            "models": namespaces.iter().filter(|_| !clears_prompts).map(describe).collect::<Vec<_>>(),
            "chat": {"folder": chat.folder.to_string_lossy(), "bytes": chat.bytes()},
            "packed": {
                "folder": store.folder.to_string_lossy(),
                "bytes": if clears_weights { 0 } else { weight_bytes },
                "removed_bytes": if clears_weights { weight_bytes } else { 0 },
                "quota_bytes": args.disk.packed_quota().map(|_| store.room(false, 0)),
                "models": weights.iter().filter(|_| !clears_weights).map(describe_weights).collect::<Vec<_>>(),
            },
        });
        return Ok(writeln!(out, "{report:#}")?);
    }
    if args.action.is_some() {
        let cleared = [
            (clears_prompts, bytes, &folder),
            (clears_prompts && chat_bytes > 0, chat_bytes, &chat.folder),
            (clears_weights, weight_bytes, &store.folder),
        ];
        for (_, bytes, folder) in cleared.into_iter().filter(|&(is_cleared, ..)| is_cleared) {
            writeln!(out, "Removed {} from {}", HumanBytes(bytes), folder.display())?;
        }
        return Ok(());
    }
    let limit = quota.map_or("with --cache-disk off".into(), |quota| format!("of at most {}", HumanBytes(quota)));
    writeln!(out, "{} holds {} {limit}.", folder.display(), HumanBytes(bytes))?;
    writeln!(out, "Conversations of {MIN_TOKENS} tokens or more are kept for {KEPT_DAYS} days after their last use.")?;
    for namespace in &namespaces {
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
    if chat_bytes > 0 {
        writeln!(
            out,
            "\n{} holds the last chat of `dewar run` as text, {}.",
            chat.folder.display(),
            HumanBytes(chat_bytes)
        )?;
    }
    let limit = |_| format!("of at most {}", HumanBytes(store.room(false, 0)));
    let limit = args.disk.packed_quota().map_or("with --packed-disk off".into(), limit);
    writeln!(out, "\n{} holds {} of packed weights, {limit}.", store.folder.display(), HumanBytes(weight_bytes))?;
    for StoredWeights { model, bytes, last_use, .. } in &weights {
        let used = last_use.map_or("unfinished".into(), |time| format!("last used {}", date(time)));
        writeln!(out, "  {}: {}, {used}", named(model), HumanBytes(*bytes))?;
    }
    Ok(())
}

fn list_weights(store: &Store) -> Result<Vec<StoredWeights>> {
    // A folder that is read-only can still be listed.
    let _ = store.prune();
    Ok(store.list()?)
}

fn clear_weights(home: &Home, store: &Store) -> Result<Vec<StoredWeights>> {
    let fingerprints = home.fingerprints()?;
    if fingerprints.exists() {
        std::fs::remove_dir_all(fingerprints)?;
    }
    Ok(store.clear()?)
}

fn named(name: &Option<String>) -> String {
    name.as_deref().unwrap_or("unknown").replace(char::is_control, " ")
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

/// A file's time can be anything, and the formatter takes only sensible ones.
fn sensible(time: SystemTime) -> SystemTime {
    time.min(SystemTime::now()).max(SystemTime::UNIX_EPOCH)
}

fn date(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(sensible(time)).to_string()
}

/// The last use and the expiry, in UTC.
fn dates(namespace: &Namespace) -> Option<(String, String)> {
    let used = sensible(namespace.last_use?);
    Some((date(used), humantime::format_rfc3339_seconds(used + MAX_AGE).to_string()))
}
