//! Which of the catalog's entries runs when no `--model` is given.

use anyhow::Result;
use dewar_engine::MemoryPlan;
use dewar_hub::{CATALOG, Entry, Needs};
use dewar_program::{Footprint, PAGE_TOKENS};
use indicatif::DecimalBytes;

use crate::cli::{Draft, ModelArgs};
use crate::files::Files;
use crate::load::Opened;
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
        let Needs { resident, cache_per_token, short_context, .. } = entry.needs?;
        let (weights, longest) = (resident as usize, short_context.map_or(usize::MAX, |tokens| tokens as usize));
        let context = self.context.unwrap_or(AGENT_CONTEXT.min(longest));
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

    /// Of the entries that are known to run.
    fn last_resort(self) -> &'static Entry {
        CATALOG.iter().find(|entry| entry.was_run && self.fits(entry) == Some(true)).unwrap_or(smallest())
    }
}

fn smallest() -> &'static Entry {
    &CATALOG[CATALOG.len() - 1]
}

pub fn open_best(args: &ModelArgs, open: impl Fn(Files) -> Result<Opened>) -> Result<Opened> {
    let room = Room::new(args);
    let best = room.default_entry();
    if let Some(flag) = args.flag_against_downloads() {
        let Some((Entry { alias, name, .. }, files)) = best_at_hand(args, None) else {
            return open(Files::of(&best.repo(), Some(flag))?);
        };
        eprintln!("No --model was given, so this is {alias} ({name}), the best stored model that fits. {OTHERS}");
        return open(files);
    }
    eprintln!("No --model was given, so this is {}, the best for this machine's memory. {OTHERS}", described(best));
    let fetch = |entry: &Entry| open(Files::of(&entry.repo(), None)?);
    let cause = match fetch(best) {
        Ok(opened) => return Ok(opened),
        Err(cause) => cause,
    };
    let (stored, small) = (best_at_hand(args, Some(best)), room.last_resort());
    if stored.is_none() && small.alias == best.alias {
        return Err(cause);
    }
    eprintln!("warning: {} cannot be used: {cause:#}", best.alias);
    let Some((Entry { alias, name, .. }, files)) = stored else {
        eprintln!("Going on with {}, since no other model that fits is stored.", described(small));
        return fetch(small);
    };
    eprintln!("Going on with {alias} ({name}), the best stored model that fits.");
    open(files)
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
        match Opened::plan(&alone, &files, None) {
            Ok(opened) if is_roomy(args, opened.context(), opened.model.context) => return Some((entry, files)),
            Ok(_) => cramped = cramped.or(Some((entry, files))),
            Err(cause) => eprintln!("warning: {} is stored, but cannot be used: {cause:#}", entry.alias),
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
        let aliases = [0, 1, 2, 5, 6, 12, 24, 48, 96].map(|gib| best(gib, None));
        assert_eq!(aliases, ["none", "smol:135m", "smol:360m", "smol:360m", "4b", "9b", "35b", "35b", "flash-next"]);
        assert_eq!([best(12, Some(131_072)), best(2, Some(16_384))], ["4b", "none"]);
    }
}
