//! Which of the catalog's entries fit a machine, by their rough sizes.

use dewar_engine::MemoryPlan;
use dewar_hub::{CATALOG, Entry, Needs};
use dewar_program::{Footprint, PAGE_TOKENS};

use crate::backend::DeviceMemory;
use crate::config::{AGENT_CONTEXT, Device, ModelConfig};
use crate::host::Host;

/// The memory that an entry may take on each device, and the context that it must hold.
#[derive(Clone, Copy)]
pub struct MemoryBudget {
    on_cpu: Option<usize>,
    on_gpu: Option<usize>,
    is_cuda: bool,
    context: Option<usize>,
}

impl MemoryBudget {
    pub fn new(host: &Host, config: &ModelConfig) -> Self {
        // The system and the agent need memory too.
        let on_cpu = config.max_memory.map_or(host.memory / 4 * 3, |limit| limit.min(host.memory));
        let on_gpu = host.gpu().map(|gpu| {
            let DeviceMemory { own, shared, .. } = DeviceMemory::of(&**gpu, host.memory);
            config.max_memory.map_or(own.unwrap_or(shared), |limit| limit.min(own.unwrap_or(host.memory)))
        });
        let on_cpu = (host.config.device != Device::Gpu || on_gpu.is_none()).then_some(on_cpu);
        Self { on_cpu, on_gpu, is_cuda: host.gpu().is_some_and(|gpu| gpu.info().is_cuda()), context: config.context }
    }

    /// For several models together: in the machine's memory, and in a card's own.
    pub(crate) fn shared(host: &Host, config: &ModelConfig) -> [usize; 2] {
        let on_card = host.gpu().and_then(|gpu| DeviceMemory::of(&**gpu, host.memory).own).unwrap_or(0);
        [host.memory / 4 * 3, on_card].map(|own| config.max_memory.unwrap_or(own))
    }

    /// The hub is not asked. `None` if the catalog has no figures for the entry.
    pub fn fits(self, entry: &Entry) -> Option<bool> {
        let needs = entry.needs?;
        Some(self.on_cpu.is_some_and(|bytes| self.holds(bytes, needs)) || self.fits_gpu(entry))
    }

    pub(crate) fn fits_gpu(self, entry: &Entry) -> bool {
        // The catalog counts 8 bits for the cache of a model that it quantizes, and otherwise 16. A GPU's pools take a
        // quarter more, to move in.
        let [ours, catalogs] = [self.is_cuda, entry.bits.is_some()].map(|has_8_bits| if has_8_bits { 8 } else { 16 });
        let widened = |needs: Needs| needs.cache_per_token * ours / catalogs * 5 / 4;
        let needs = entry.needs.map(|needs| Needs { cache_per_token: widened(needs), ..needs });
        self.on_gpu.zip(needs).is_some_and(|(bytes, needs)| self.holds(bytes, needs))
    }

    fn holds(self, bytes: usize, Needs { resident, cache_per_token, short_context, least_context, .. }: Needs) -> bool {
        let (weights, longest) = (resident as usize, short_context.map_or(usize::MAX, |tokens| tokens as usize));
        let context =
            self.context.unwrap_or(least_context.map_or(AGENT_CONTEXT, |tokens| tokens as usize).min(longest));
        // Scratch and recurrent state grow more slowly than the weights.
        let scratch = (weights / 8).min(1 << 30);
        let footprint =
            Footprint { weights, scratch, page: cache_per_token as usize * PAGE_TOKENS, ..Footprint::default() };
        context <= longest && MemoryPlan::new(footprint, (0, context), Some(context), Some(bytes), bytes).is_ok()
    }

    /// The GPU decides, unless it is too small for any model that an agent can work with.
    pub fn best(self) -> Option<&'static Entry> {
        let suits_agents =
            |entry: &Entry| entry.needs.is_some_and(|needs| needs.short_context.or(needs.least_context).is_none());
        let on_gpu = CATALOG.iter().find(|entry| suits_agents(entry) && self.fits_gpu(entry));
        on_gpu.or_else(|| CATALOG.iter().find(|entry| self.fits(entry) == Some(true)))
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
        let best = |gib: usize, context| {
            MemoryBudget { on_cpu: Some(gib << 30), on_gpu: None, is_cuda: false, context }
                .best()
                .map_or("none", |entry| entry.alias)
        };
        let aliases = [0, 1, 2, 3, 5, 6, 12, 24, 48, 96].map(|gib| best(gib, None));
        assert_eq!(
            aliases,
            ["none", "smol:135m", "smol:360m", "smol3:4bit", "smol3", "4b", "9b", "35b", "35b", "flash-next"]
        );
        assert_eq!([best(12, Some(131_072)), best(2, Some(16_384))], ["4b", "none"]);
    }
}
