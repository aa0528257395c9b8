//! Which of the catalog's entries fit a machine, and how fast they would run there, by their rough sizes.

use dewar_cpu::Quota;
use dewar_engine::MemoryPlan;
use dewar_hub::{CATALOG, Entry, Needs};
use dewar_program::{Footprint, PAGE_TOKENS};

use crate::backend::DeviceMemory;
use crate::config::{AGENT_CONTEXT, Device, ModelConfig};
use crate::host::Host;
use crate::speed::{self, TokenBytes, USABLE_SPEED};

/// An entry that no one memory holds is the default only at this many tokens a second, or if it is no slower than the
/// best that one does. Its prompts are read at the CPU's speed, so it must be well ahead of the merely usable.
const BRISK_SPEED: f64 = 15.0;

/// The memory that an entry may take on each device, and the context that it must hold.
#[derive(Clone, Copy, Default)]
pub struct MemoryBudget {
    on_cpu: Option<usize>,
    on_gpu: Option<usize>,
    is_cuda: bool,
    /// Whether the GPU's memory is apart from the machine's.
    is_card: bool,
    /// For a download and its packed weights together.
    on_disk: u64,
    quota: u64,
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
        let is_card = host.gpu().is_some_and(|gpu| DeviceMemory::of(&**gpu, host.memory).own.is_some());
        let room = |quota| Some(host.home.packed(quota).ok()?.room(true, 0));
        let [on_disk, quota] = [Some(Quota::Auto), config.packed_disk].map(|quota| quota.and_then(room).unwrap_or(0));
        let is_cuda = host.gpu().is_some_and(|gpu| gpu.info().is_cuda());
        Self { on_cpu, on_gpu, is_cuda, is_card, on_disk, quota, context: config.context }
    }

    /// For several models together: in the machine's memory, and in a card's own.
    pub(crate) fn shared(host: &Host, config: &ModelConfig) -> [usize; 2] {
        let on_card = host.gpu().and_then(|gpu| DeviceMemory::of(&**gpu, host.memory).own).unwrap_or(0);
        [host.memory / 4 * 3, on_card].map(|own| config.max_memory.unwrap_or(own))
    }

    /// The hub is not asked. `None` if the catalog has no figures for the entry.
    pub fn fits(self, entry: &Entry) -> Option<bool> {
        entry.needs.map(|_| self.fits_whole(entry) || self.spread(entry).is_some())
    }

    fn fits_whole(self, entry: &Entry) -> bool {
        self.on_cpu.zip(entry.needs).is_some_and(|(bytes, needs)| self.holds(bytes, needs)) || self.fits_gpu(entry)
    }

    /// What a token would read from where, with the entry spread over a card, the machine's memory and the disk.
    fn spread(self, entry: &Entry) -> Option<TokenBytes> {
        let (needs, on_cpu) = (entry.needs.filter(|&needs| suits_agents(needs))?, self.on_cpu?);
        let [resident, experts, active, active_experts] =
            [needs.resident, needs.experts, needs.active, needs.active_experts].map(|bytes| bytes as usize);
        let cache = needs.cache_per_token as usize * self.context.unwrap_or(AGENT_CONTEXT);
        let (shared, card) = (resident - experts + cache + scratch(resident), self.on_gpu.filter(|_| self.is_card));
        let on_cpu_of = |bytes: usize, before: usize| (bytes + before).saturating_sub(card.unwrap_or(0)).min(bytes);
        let (cpu_shared, cpu_experts) = (on_cpu_of(shared, 0), on_cpu_of(experts, shared));
        let cached = on_cpu.checked_sub(cpu_shared + scratch(resident))?.min(cpu_experts);
        let has_room = needs.resident <= self.quota && needs.download + needs.resident <= self.on_disk;
        // With fewer experts in memory than a token reads, nearly every one would come from the disk.
        if cached < cpu_experts && (!has_room || cached < active_experts) {
            return None;
        }
        let part = |bytes: usize, some: usize, all: usize| (bytes as f64 * some as f64 / all.max(1) as f64) as usize;
        let routed = part(active_experts, cpu_experts, experts);
        let cpu = part(active - active_experts, cpu_shared, shared) + routed;
        Some(TokenBytes { gpu: active.saturating_sub(cpu), cpu, disk: speed::missed(routed, cached, cpu_experts) })
    }

    /// In the one memory that holds it.
    fn token_bytes(self, entry: &Entry) -> TokenBytes {
        let (active, none) = (entry.needs.map_or(0, |needs| needs.active as usize), TokenBytes::default());
        if self.fits_gpu(entry) { TokenBytes { gpu: active, ..none } } else { TokenBytes { cpu: active, ..none } }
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
        let scratch = scratch(weights);
        let footprint =
            Footprint { weights, scratch, page: cache_per_token as usize * PAGE_TOKENS, ..Footprint::default() };
        context <= longest && MemoryPlan::new(footprint, (0, context), Some(context), Some(bytes), bytes).is_ok()
    }

    /// Those that one memory holds, best first. The GPU's lead, unless it is too small for any that suits an agent.
    fn whole(self) -> impl Iterator<Item = &'static Entry> {
        let on_gpu = CATALOG.iter().filter(move |entry| entry.needs.is_some_and(suits_agents) && self.fits_gpu(entry));
        on_gpu.chain(CATALOG.iter().filter(move |entry| self.fits_whole(entry)))
    }

    pub fn best(self) -> Option<&'static Entry> {
        self.whole().next()
    }

    /// The best that runs at a usable speed. If nothing seems to fit, the real plan of the smallest has the last word.
    pub fn default_entry(self, host: &Host) -> &'static Entry {
        let is_usable = |entry: &&Entry| {
            let bytes = self.token_bytes(entry);
            bytes.is_surely_usable() || bytes.speed(host).is_none_or(|speed| speed >= USABLE_SPEED)
        };
        let whole = self.whole().find(is_usable).unwrap_or(smallest());
        let is_fast = |bytes: TokenBytes| {
            let floor = self.token_bytes(whole).speed(host).unwrap_or(BRISK_SPEED).clamp(USABLE_SPEED, BRISK_SPEED);
            bytes.speed(host).is_some_and(|speed| speed >= floor)
        };
        let mut better = CATALOG.iter().take_while(|entry| entry.alias != whole.alias);
        better.find(|entry| self.spread(entry).is_some_and(is_fast)).unwrap_or(whole)
    }

    /// The entries that are known to run and that fit, with other weights than `failed`.
    pub(crate) fn last_resorts(self, failed: &Entry) -> Vec<&'static Entry> {
        let mut entries: Vec<_> = CATALOG.iter().filter(|entry| entry.was_run && self.fits_whole(entry)).collect();
        entries.dedup_by_key(|entry| entry.name);
        entries.retain(|entry| entry.name != failed.name);
        // The best of each of two families is enough to tell that the hub is of no use.
        entries.truncate(if failed.was_run { 0 } else { 2 });
        entries
    }
}

fn suits_agents(needs: Needs) -> bool {
    needs.short_context.or(needs.least_context).is_none()
}

/// Scratch and recurrent state grow more slowly than the weights.
fn scratch(weights: usize) -> usize {
    (weights / 8).min(1 << 30)
}

fn smallest() -> &'static Entry {
    &CATALOG[CATALOG.len() - 1]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gpus::{Choice, Speedup};
    use crate::testing::host;

    #[test]
    fn more_memory_gets_a_better_entry_and_a_longer_context_a_smaller_one() {
        let best = |gib: usize, context| {
            MemoryBudget { on_cpu: Some(gib << 30), context, ..MemoryBudget::default() }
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

    #[test]
    fn a_model_beyond_one_memory_is_the_default_if_it_is_brisk_or_no_slower() {
        // In GiB and in GB/s. The card is six times as fast as the CPU.
        let default = |[ram, card, disk]: [usize; 3], rates: [f64; 2]| {
            let host = Host { bandwidths: rates.map(|rate| Some(rate * 1e9).into()), ..host(Device::Auto) };
            host.gpu
                .get_or_init(|| Choice { speedup: Some(Speedup { prefill: 20.0, decode: 6.0 }), ..Choice::default() });
            let (on_cpu, on_gpu, on_disk) =
                (Some((ram << 30) / 4 * 3), (card > 0).then_some(card << 30), (disk as u64) << 30);
            let budget =
                MemoryBudget { on_cpu, on_gpu, is_card: card > 0, on_disk, quota: on_disk, ..MemoryBudget::default() };
            budget.default_entry(&host).alias
        };
        for (machine, rates, expected) in [
            ([32, 7, 0], [60.0, 3.0], "35b"),
            ([16, 7, 100], [60.0, 5.0], "35b"),
            ([16, 7, 100], [60.0, 0.5], "9b"),
            ([16, 7, 100], [12.0, 0.5], "4b"),
            ([16, 7, 30], [60.0, 5.0], "9b"),
            ([128, 15, 0], [60.0, 3.0], "flash-next"),
            ([64, 15, 500], [60.0, 3.0], "35b"),
            ([16, 0, 100], [60.0, 7.0], "35b"),
            ([16, 0, 100], [60.0, 0.5], "9b"),
            ([16, 0, 0], [10.0, 3.0], "4b"),
        ] {
            assert_eq!(default(machine, rates), expected, "{machine:?} at {rates:?}");
        }
    }
}
