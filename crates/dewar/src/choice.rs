//! Which of the catalog's entries runs when no `--model` is given.

use anyhow::Result;
use dewar_engine::MemoryPlan;
use dewar_hub::{CATALOG, Entry, Needs};
use dewar_program::{Footprint, PAGE_TOKENS};
use indicatif::DecimalBytes;

use crate::cli::{Draft, ModelArgs};
use crate::files::Files;
use crate::load::Opened;
use crate::prepare::Declined;
use crate::terminal::say;
use crate::{download, machine};

/// The tokens that a coding agent needs to be of use.
pub const AGENT_CONTEXT: usize = 32_768;
const OTHERS: &str = "--model picks another from `dewar list --catalog`.";

/// The memory that an entry may take, and the context that it must hold.
#[derive(Clone, Copy)]
pub struct Room {
    bytes: usize,
    context: Option<usize>,
}

impl Room {
    pub fn new(args: &ModelArgs) -> Self {
        // The system and the agent need memory too.
        let machine = machine::memory();
        Self { bytes: args.memory.limit().map_or(machine / 4 * 3, |limit| limit.min(machine)), context: args.context }
    }

    /// By the catalog's rough figures, so that the hub need not be asked. `None` if it has none.
    pub fn fits(self, entry: &Entry) -> Option<bool> {
        let Needs { resident, cache_per_token, short_context, least_context, .. } = entry.needs?;
        let (weights, longest) = (resident as usize, short_context.map_or(usize::MAX, |tokens| tokens as usize));
        let context =
            self.context.unwrap_or(least_context.map_or(AGENT_CONTEXT, |tokens| tokens as usize).min(longest));
        // Scratch and recurrent state grow more slowly than the weights.
        let scratch = (weights / 8).min(1 << 30);
        let footprint = Footprint { weights, scratch, page: cache_per_token as usize * PAGE_TOKENS, slot: 0 };
        let plan = MemoryPlan::new(footprint, (0, context), Some(context), Some(self.bytes), self.bytes);
        Some(context <= longest && plan.is_ok())
    }

    pub fn best(self) -> Option<&'static Entry> {
        CATALOG.iter().find(|entry| self.fits(entry) == Some(true))
    }

    /// If nothing seems to fit, the real plan of the smallest has the last word.
    pub fn default_entry(self) -> &'static Entry {
        self.best().unwrap_or(smallest())
    }

    /// The entries that are known to run and that fit, with other weights than `failed`.
    fn last_resorts(self, failed: &Entry) -> Vec<&'static Entry> {
        let mut entries: Vec<_> =
            CATALOG.iter().filter(|entry| entry.was_run && self.fits(entry) == Some(true)).collect();
        entries.dedup_by_key(|entry| entry.name);
        entries.retain(|entry| entry.name != failed.name);
        // The best of each of two families is enough to tell that the hub is of no use.
        entries.truncate(if failed.was_run { 0 } else { 2 });
        entries
    }
}

fn smallest() -> &'static Entry {
    &CATALOG[CATALOG.len() - 1]
}

pub fn open_best(args: &ModelArgs, open: impl Fn(&Entry, Files) -> Result<Opened>) -> Result<Opened> {
    let room = Room::new(args);
    let best = room.default_entry();
    if let Some(flag) = args.flag_against_downloads() {
        let Some((entry @ Entry { alias, name, .. }, files)) = best_at_hand(args, None) else {
            return open(best, Files::of(&best.repo(), Some(flag))?);
        };
        say!("No --model was given, so this is {alias} ({name}), the best stored model that fits. {OTHERS}");
        return open(entry, files);
    }
    say!("No --model was given, so this is {}, the best for this machine's memory. {OTHERS}", described(best));
    let fetch = |entry: &Entry| open(entry, Files::of(&entry.repo(), None)?);
    let (mut tried, mut resorts) = (best, room.last_resorts(best).into_iter());
    loop {
        let cause = match fetch(tried) {
            Err(cause) if !cause.is::<Declined>() => cause,
            outcome => return outcome,
        };
        let warning = format!("warning: {} cannot be used: {cause:#}", tried.alias);
        if let Some((entry @ Entry { alias, name, .. }, files)) = best_at_hand(args, Some(tried)) {
            say!("{warning}\nGoing on with {alias} ({name}), the best stored model that fits.");
            return open(entry, files);
        }
        tried = resorts.next().ok_or(cause)?;
        say!("{warning}\nGoing on with {}, since no other model that fits is stored.", described(tried));
    }
}

fn described(entry @ Entry { alias, name, needs, .. }: &Entry) -> String {
    let is_stored = download::store().is_ok_and(|store| matches!(store.find(&entry.repo()), Ok(Some(_))));
    match needs.filter(|_| !is_stored) {
        Some(needs) => format!("{alias} ({name}, a download of about {})", DecimalBytes(needs.download)),
        None => format!("{alias} ({name})"),
    }
}

/// These have their headers here, so the real plan decides. One with a short context is better than none.
fn best_at_hand(args: &ModelArgs, except: Option<&Entry>) -> Option<(&'static Entry, Files)> {
    let (alone, mut cramped) = (ModelArgs { draft: Draft::Off, ..args.clone() }, None);
    for entry in CATALOG.iter().filter(|entry| except.is_none_or(|except| except.alias != entry.alias)) {
        let Ok(Some(files)) = Files::at_hand(&entry.repo()) else { continue };
        match Opened::plan(&alone.as_in(Some(entry)), &files, None) {
            Ok(opened) if is_roomy(args, opened.context(), opened.model.context) => return Some((entry, files)),
            Ok(_) => cramped = cramped.or(Some((entry, files))),
            Err(cause) => say!("warning: {} is stored, but cannot be used: {cause:#}", entry.alias),
        }
    }
    cramped
}

/// Whether a planned context is as long as anyone has asked for.
pub fn is_roomy(args: &ModelArgs, planned: usize, models_own: usize) -> bool {
    planned >= args.context.unwrap_or(AGENT_CONTEXT.min(models_own))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn more_memory_gets_a_better_entry_and_a_longer_context_a_smaller_one() {
        let best = |gib: usize, context| Room { bytes: gib << 30, context }.best().map_or("none", |entry| entry.alias);
        let aliases = [0, 1, 2, 3, 5, 6, 12, 24, 48, 96].map(|gib| best(gib, None));
        assert_eq!(
            aliases,
            ["none", "smol:135m", "smol:360m", "smol3:4bit", "smol3", "4b", "9b", "35b", "35b", "flash-next"]
        );
        assert_eq!([best(12, Some(131_072)), best(2, Some(16_384))], ["4b", "none"]);
    }
}
