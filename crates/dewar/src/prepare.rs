//! The order of things: a model is planned from its headers, and only then are its weights downloaded.

use anyhow::{Result, anyhow};
use dewar_hub::Entry;
use indicatif::DecimalBytes;

use crate::cli::{Draft, ModelArgs};
use crate::files::Files;
use crate::load::{Opened, TooLarge};
use crate::terminal::say;
use crate::{choice, terminal};

/// In a terminal, a larger download needs a yes unless the user named it.
const UNASKED_BYTES: u64 = 2_000_000_000;

#[derive(Debug, thiserror::Error)]
#[error("nothing was downloaded; --model picks a model from `dewar list --catalog`, a folder or a .gguf file")]
pub struct Declined;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Weights {
    Download,
    /// The plan is all that is wanted.
    Leave,
}

impl Opened {
    pub fn new(args: &ModelArgs) -> Result<Self> {
        prepare(args, Weights::Download)
    }

    /// The same plan as `new` would make. It cannot be started.
    pub fn preview(args: &ModelArgs) -> Result<Self> {
        prepare(args, Weights::Leave)
    }
}

fn prepare(args: &ModelArgs, weights: Weights) -> Result<Opened> {
    let opened = match &args.model {
        Some(model) => {
            let entry = Entry::aliased(&model.to_string_lossy()).filter(|_| !model.exists());
            with_files(&args.as_in(entry), &Files::locate(model, args.flag_against_downloads())?, weights)?
        }
        None => choice::open_best(args, |entry, files| with_files(&args.as_in(Some(entry)), &files, weights))?,
    };
    opened.notes.iter().for_each(|note| say!("{note}"));
    Ok(opened)
}

fn with_files(args: &ModelArgs, model: &Files, weights: Weights) -> Result<Opened> {
    let (flag, mut notes) = (args.flag_against_downloads(), Vec::new());
    let mut or_without = |drafter: Result<Files>| match drafter {
        Err(cause) if args.draft == Draft::Auto => {
            notes.push(format!("warning: the drafter of {} is left out: {cause:#}", model.name));
            Ok(None)
        }
        drafter => drafter.map(Some).map_err(|cause| cause.context("--draft")),
    };
    let drafter = match &args.draft {
        Draft::Model(given) => Some(Files::locate(given, flag)),
        Draft::Auto => Entry::named(&model.name).and_then(Entry::drafter_repo).map(|repo| Files::of(&repo, flag)),
        _ => None,
    };
    let drafter = drafter.map_or(Ok(None), &mut or_without)?;
    let mut opened = check(args, model, drafter.as_ref())?;
    if weights == Weights::Download && opened.missing_bytes.is_some() {
        let mut wanted = drafter.filter(|_| opened.drafters.named_file().is_some());
        let unnamed = wanted.iter().filter(|_| args.draft == Draft::Auto);
        if args.model.is_none() && !may_download([model].into_iter().chain(unnamed.clone()))? {
            return Err(Declined.into());
        } else if args.model.is_some() && !may_download(unnamed)? {
            wanted = None;
        }
        let model = model.download()?;
        // The second plan will not meet a drafter that the first one left out.
        let about_drafter = std::mem::take(&mut opened.notes);
        let drafter = wanted.map_or(Ok(None), |drafter| or_without(drafter.download()))?;
        opened = Opened::plan(args, &model, drafter.as_ref())?;
        notes.extend(about_drafter.into_iter().filter(|note| !opened.notes.contains(note)));
    }
    opened.notes.splice(..0, notes);
    Ok(opened)
}

fn may_download<'a>(unnamed: impl Iterator<Item = &'a Files>) -> Result<bool> {
    let missing: Vec<_> = unnamed.filter(|files| files.missing_bytes() > 0).collect();
    let (names, bytes): (Vec<_>, u64) =
        (missing.iter().map(|files| &*files.name).collect(), missing.iter().map(|files| files.missing_bytes()).sum());
    let question = format!("Download {} ({})?", names.join(" and "), DecimalBytes(bytes));
    Ok(bytes <= UNASKED_BYTES || terminal::confirm(&question)?.unwrap_or(true))
}

/// Plans a model that may still be on the hub. Its tokenizer and template are then tried too.
pub fn check(args: &ModelArgs, model: &Files, drafter: Option<&Files>) -> Result<Opened> {
    if !model.is_remote() && !drafter.is_some_and(Files::is_remote) {
        return Opened::plan(args, model, drafter);
    }
    let reword = |message| drafter.into_iter().chain([model]).fold(message, |message, files| files.reword(message));
    let checked = Opened::plan(args, model, drafter).and_then(|opened| opened.check_chat().map(|()| opened));
    let reworded =
        |cause: anyhow::Error| if cause.is::<TooLarge>() { cause } else { anyhow!(reword(format!("{cause:#}"))) };
    let mut opened = checked.map_err(reworded)?;
    opened.notes = opened.notes.into_iter().map(reword).collect();
    Ok(opened)
}
