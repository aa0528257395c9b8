//! `dewar list` and `dewar rm`

use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, bail};
use dewar_hub::{CATALOG, Entry, OtherModel, Source, Stored};
use dewar_runtime::{Home, Observer, Quota, other_models, store};
use indicatif::HumanBytes;
use serde_json::json;

use super::catalog;
use crate::args::{ListArgs, RmArgs};
use crate::ui::progress::Terminal;
use crate::ui::terminal::harmless;

fn alias(model: &Stored) -> Option<&'static str> {
    Entry::named(&model.name).map(|entry| entry.alias)
}

fn drafter_remark(model: &Stored) -> Option<String> {
    let entry = CATALOG.iter().find(|entry| entry.drafter == Some(&model.name))?;
    Some(format!("the drafter of {}", entry.alias))
}

pub fn list(args: &ListArgs) -> Result<()> {
    let (models, mut out) = (store(&Home::from_environment())?.list(), io::stdout().lock());
    let catalog = args.catalog.then(|| catalog::rows(args)).transpose()?;
    let others = if args.catalog { Vec::new() } else { other_models() };
    if args.json {
        let describe = |model: &Stored| {
            json!({
                "name": model.name, "alias": alias(model), "commit": model.commit, "bytes": model.bytes,
                "path": model.path.as_deref().ok().map(Path::to_string_lossy), "problem": model.path.as_ref().err(),
            })
        };
        let other = |OtherModel { name, owner, bytes, path, .. }: &OtherModel| {
            let (problem, path) = (path.as_ref().err(), path.as_deref().ok().map(Path::to_string_lossy));
            json!({"name": name, "store": owner, "bytes": bytes, "path": path, "problem": problem})
        };
        let mut report = json!({"models": models.iter().map(describe).collect::<Vec<_>>()});
        if !others.is_empty() {
            report["other_stores"] = others.iter().map(other).collect();
        }
        if let Some(rows) = catalog {
            report["catalog"] = json!(rows);
        }
        return Ok(writeln!(out, "{report:#}")?);
    }
    if let Some(rows) = catalog {
        return Ok(catalog::print(&rows, &mut out)?);
    }
    if models.is_empty() && others.is_empty() {
        writeln!(out, "No model has been downloaded. `dewar pull smol` fetches one.")?;
        writeln!(out, "`dewar list --catalog` shows others.")?;
    }
    let width = models
        .iter()
        .map(|model| model.name.len())
        .chain(others.iter().map(|model| model.name.len()))
        .max()
        .unwrap_or(0);
    for model in &models {
        let (size, commit) = (HumanBytes(model.bytes).to_string(), model.commit.as_deref().unwrap_or(""));
        let remark = model.path.as_ref().err().cloned().or(alias(model).map(Into::into));
        let remark = remark.or_else(|| drafter_remark(model)).unwrap_or_default();
        let line = format!("{:width$}  {size:>10}  {commit:10.10}  {remark}", model.name);
        writeln!(out, "{}", line.trim_end())?;
    }
    for OtherModel { name, owner, bytes, path, .. } in others {
        let (size, problem) =
            (HumanBytes(bytes).to_string(), path.err().map_or(String::new(), |cause| format!("; {cause}")));
        writeln!(out, "{}", harmless(&format!("{name:width$}  {size:>10}  {:10}  in {owner}'s store{problem}", "")))?;
    }
    Ok(())
}

/// One that cannot be removed does not hold up the others.
pub fn remove(RmArgs { models, unfinished }: &RmArgs) -> Result<ExitCode> {
    let (last, earlier) = models.split_last().expect("one is required");
    let failures = earlier.iter().filter_map(|model| remove_one(model, *unfinished).err());
    let has_failed = failures.inspect(|cause| tracing::error!("{cause:#}")).count() > 0;
    remove_one(last, *unfinished).map(|()| if has_failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn remove_one(model: &Path, unfinished: bool) -> Result<()> {
    let Source::Hub(repo) =
        Source::parse(model).map_err(|_| anyhow!("no model is called {}; see `dewar list`", model.display()))?
    else {
        bail!(
            "{} is a path, and Dewar removes only what it has downloaded; `dewar list` has the names",
            model.display()
        );
    };
    let (store, mut bars) = (store(&Home::from_environment())?, Terminal.download_progress(&repo));
    let freed =
        if unfinished { Some(store.remove_unfinished(&repo, &mut *bars)?) } else { store.remove(&repo, &mut *bars)? };
    let freed = freed.with_context(|| format!("{repo} has not been downloaded whole; see `dewar list`"))?;
    let packed = Home::from_environment().packed(Quota::Auto)?;
    let unpacked = packed.prune().with_context(|| packed.folder.display().to_string())?;
    Ok(writeln!(io::stdout(), "Freed {}", HumanBytes(freed + unpacked))?)
}
