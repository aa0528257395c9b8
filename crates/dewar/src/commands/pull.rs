//! `dewar pull`

use std::io::Write;

use anyhow::Result;
use dewar_hub::{Entry, Repo, Source};
use dewar_runtime::{Draft, Home, Host, HostConfig, ModelConfig, ModelSource, PlanError, Planner, Quant, plan};

use crate::args::{PullArgs, QUANTS};
use crate::ui::progress::planner;
use crate::ui::wording;

pub fn pull(args: &PullArgs) -> Result<()> {
    let path = match Source::parse(&args.name.model)? {
        Source::Local(path) => path,
        Source::Hub(repo) => {
            let host = Host::new(HostConfig::default(), Home::from_environment())?;
            let fetch = |repo: &Repo| fetch(args, planner(&host), repo);
            let model = fetch(&repo).map_err(wording::error)?;
            let drafter = Entry::named(&repo.to_string()).and_then(Entry::drafter_repo).filter(|_| !args.no_drafter);
            if let Some(Err(cause)) = drafter.as_ref().map(fetch) {
                tracing::warn!("the drafter of {repo} is left out: {}", wording::describe(&cause));
            }
            model.path
        }
    };
    Ok(writeln!(std::io::stdout(), "{}", path.display())?)
}

fn fetch(args: &PullArgs, planner: Planner, repo: &Repo) -> Result<ModelSource, PlanError> {
    let Planner { host: Host { home, .. }, observer } = planner;
    let is_outdated = ModelSource::is_outdated(repo, home).unwrap_or_else(|cause| {
        tracing::warn!("{repo} stays as it is stored, since the hub did not say whether it has changed: {cause}");
        false
    });
    if is_outdated {
        tracing::info!("{repo} has changed on the hub. The stored version stays until the new one is whole.");
    }
    if args.force {
        return ModelSource::download_unchecked(repo, is_outdated, home, observer);
    }
    let source =
        if is_outdated { ModelSource::on_hub(repo, home, observer) } else { planner.resolve_repo(repo, None) }?;
    // A drafter can be judged only beside its model.
    if source.is_remote() && !source.is_drafter() {
        check_fit(args, planner.host, &source)?;
    }
    source.download(planner.observer)
}

/// A model that would run only if it were quantized on loading passes, with a warning.
fn check_fit(args: &PullArgs, host: &Host, source: &ModelSource) -> Result<()> {
    let config = ModelConfig {
        draft: Draft::Off,
        max_memory: args.memory.limit(),
        packed_disk: args.disk.packed_quota(),
        ..ModelConfig::default()
    };
    let plan = |quant| plan(host, &ModelConfig { quant: Some(quant), ..config.clone() }, source, None);
    let Err(cause) = plan(None) else { return Ok(()) };
    let Some(quant) = [Quant::Bits8, Quant::Bits4].into_iter().find(|&quant| plan(Some(quant)).is_ok()) else {
        anyhow::bail!("{}; --force downloads it all the same", wording::describe(&cause));
    };
    let by_alias = Entry::aliased(&args.name.model.to_string_lossy()).and_then(|entry| entry.bits);
    if by_alias.is_none_or(|bits| bits == 8 && quant == Quant::Bits4) {
        let (name, word) = (&source.name, QUANTS.of(Some(quant)));
        tracing::warn!("{name} is too large for the memory as it is stored, and will need --quant {word}");
    }
    Ok(())
}
