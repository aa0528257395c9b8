//! Which of the catalog's entries fit a machine, by their rough sizes.

use dewar_engine::MemoryPlan;
use dewar_hub::{CATALOG, Entry, Needs};
use dewar_program::{Footprint, PAGE_TOKENS};

use crate::config::{AGENT_CONTEXT, ModelConfig};
use crate::machine;

/// The memory that an entry may take, and the context that it must hold.
#[derive(Clone, Copy)]
pub struct MemoryBudget {
    bytes: usize,
    context: Option<usize>,
}

impl MemoryBudget {
    pub fn new(config: &ModelConfig) -> Self {
        // The system and the agent need memory too.
        let machine = machine::memory();
        Self { bytes: config.max_memory.map_or(machine / 4 * 3, |limit| limit.min(machine)), context: config.context }
    }

    /// The hub is not asked. `None` if the catalog has no figures for the entry.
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
    pub(crate) fn last_resorts(self, failed: &Entry) -> Vec<&'static Entry> {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn more_memory_gets_a_better_entry_and_a_longer_context_a_smaller_one() {
        let best =
            |gib: usize, context| MemoryBudget { bytes: gib << 30, context }.best().map_or("none", |entry| entry.alias);
        let aliases = [0, 1, 2, 3, 5, 6, 12, 24, 48, 96].map(|gib| best(gib, None));
        assert_eq!(
            aliases,
            ["none", "smol:135m", "smol:360m", "smol3:4bit", "smol3", "4b", "9b", "35b", "35b", "flash-next"]
        );
        assert_eq!([best(12, Some(131_072)), best(2, Some(16_384))], ["4b", "none"]);
    }
}
