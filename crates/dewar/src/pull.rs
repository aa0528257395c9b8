//! `dewar pull`

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use dewar_hub::{Entry, Repo, Source};
use dewar_models::drafters::{self, Kind};

use crate::cli::{Draft, ModelArgs, PullArgs, Quantize};
use crate::download::{self, Bars};
use crate::files::Files;
use crate::hub_settings;
use crate::prepare::check;
use crate::terminal::say;

pub fn pull(args: &PullArgs) -> Result<()> {
    let path = match Source::parse(&args.name.model)? {
        Source::Local(path) => path,
        Source::Hub(repo) => {
            let fetch = |repo: &Repo| if args.force { unchecked(repo) } else { checked(args, repo) };
            let path = fetch(&repo)?;
            let drafter = Entry::named(&repo.to_string()).and_then(Entry::drafter_repo).filter(|_| !args.no_drafter);
            if let Some(Err(cause)) = drafter.as_ref().map(fetch) {
                say!("warning: the drafter of {repo} is left out: {cause:#}");
            }
            path
        }
    };
    Ok(writeln!(std::io::stdout(), "{}", path.display())?)
}

fn unchecked(repo: &Repo) -> Result<PathBuf> {
    let store = download::store()?;
    let fetch = || anyhow::Ok(store.prepare_download(repo, &hub_settings::client()?)?.download(&mut Bars::new(repo))?);
    store.find(repo)?.map_or_else(fetch, Ok).with_context(|| format!("cannot download {repo}"))
}

fn checked(args: &PullArgs, repo: &Repo) -> Result<PathBuf> {
    let files = Files::of(repo, None)?;
    // A drafter can be judged only beside its model.
    let is_drafter = || files.open_drafter().is_ok_and(|found| drafters::kind(&found) != Kind::Model);
    if files.is_remote() && !is_drafter() {
        let plan = |quant| {
            let options =
                ModelArgs { quant: Some(quant), draft: Draft::Off, memory: args.memory, ..ModelArgs::default() };
            check(&options, &files, None)
        };
        if let Err(cause) = plan(Quantize::None) {
            let smaller = [(Quantize::Bits8, "8bit"), (Quantize::Bits4, "4bit")];
            let fitting = smaller.into_iter().find(|&(quant, _)| plan(quant).is_ok());
            let (_, word) = fitting.ok_or_else(|| anyhow!("{cause:#}; --force downloads it all the same"))?;
            let by_alias = Entry::aliased(&args.name.model.to_string_lossy()).and_then(|entry| entry.bits);
            if by_alias.is_none_or(|bits| bits == 8 && word == "4bit") {
                say!("warning: {repo} is too large for the memory as it is stored, and will need --quant {word}");
            }
        }
    }
    Ok(files.download()?.path)
}
