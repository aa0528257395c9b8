//! The memory plan: one budget for weights, scratch buffers and the KV cache.

use dewar_program::{Footprint, PAGE_TOKENS};

use crate::disk::PAGES_IN_FLIGHT;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryPlan {
    /// The most that the process will hold.
    pub limit: usize,
    /// The part of `limit` for KV pages and recurrent-state slots, both running and cached.
    pub cache: usize,
    pub context: usize,
}

/// `context` tokens need more memory than there is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shortfall {
    pub needed: usize,
    pub limit: usize,
    pub context: usize,
    /// The longest context that does fit.
    pub fits: usize,
}

impl MemoryPlan {
    /// The smallest cache that always fits one sequence. It has a spare one of each kind of state, because a
    /// sequence starts by copying cached ones.
    pub fn cache_for(footprint: Footprint, context: usize) -> usize {
        footprint.sequence(context) + footprint.sizes().iter().sum::<usize>()
    }

    /// The most tokens, in whole pages, whose `cache_for` is within `cache`.
    pub fn longest(footprint: Footprint, cache: usize) -> usize {
        // Window pages are added only until the window is full.
        let (spare, held) = (cache.saturating_sub(Self::cache_for(footprint, 0)), footprint.window_pages(usize::MAX));
        let pages = match spare.checked_sub(held * (footprint.page + footprint.window_page)) {
            Some(rest) => {
                held.saturating_add(rest.checked_div(footprint.page).unwrap_or(if spare > 0 { usize::MAX } else { 0 }))
            }
            None => spare / (footprint.page + footprint.window_page),
        };
        pages.saturating_mul(PAGE_TOKENS)
    }

    /// What a process holds beside a model's weights, its scratch and its cache.
    pub fn overhead(Footprint { page, slot, window_page, .. }: Footprint, vocab_size: usize) -> usize {
        // The process's own code and data, and the tokenizer's tables.
        let process = (24 << 20) + 400 * vocab_size;
        // Snapshots that are being written to disk may outlive their eviction from the cache.
        process + PAGES_IN_FLIGHT * page.max(window_page) + slot
    }

    /// A context that the user has `chosen` must fit whole, while the model's default context is cut to fit. Without a
    /// `limit`, the cache gets half of the memory left after the fixed costs, or more if a chosen context needs it.
    pub fn new(
        footprint: Footprint,
        (vocab_size, model_context): (usize, usize),
        chosen: Option<usize>,
        limit: Option<usize>,
        machine: usize,
    ) -> Result<Self, Shortfall> {
        const SHORTEST_CONTEXT: usize = 8 * PAGE_TOKENS;
        let fixed = footprint.weights + footprint.scratch + Self::overhead(footprint, vocab_size);
        let least = chosen.unwrap_or(SHORTEST_CONTEXT.min(model_context));
        let needed = fixed + Self::cache_for(footprint, least);
        let limit = limit.unwrap_or((fixed + machine.saturating_sub(fixed) / 2).max(needed).min(machine));
        let fits = Self::longest(footprint, limit.saturating_sub(fixed));
        if needed > limit {
            return Err(Shortfall { needed, limit, context: least, fits });
        }
        Ok(Self { limit, cache: limit - fixed, context: chosen.unwrap_or(model_context.min(fits)) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    /// The fixed part is 900 + 58 + 24 + 8 + 10 = 1000 MiB, and a sequence needs 21 more than its pages.
    fn plan(chosen: Option<usize>, limit: Option<usize>, machine: usize) -> Result<[usize; 3], [usize; 2]> {
        let footprint =
            Footprint { weights: 900 * MIB, scratch: 58 * MIB, page: MIB, slot: 10 * MIB, ..Footprint::default() };
        MemoryPlan::new(footprint, (0, 32_000), chosen, limit.map(|limit| limit * MIB), machine * MIB)
            .map(|plan| [plan.limit / MIB, plan.cache / MIB, plan.context])
            .map_err(|shortfall| [shortfall.needed / MIB, shortfall.fits])
    }

    /// Gemma 3 27B has 10 full layers and 52 with a window of 1,024, each with 8 KiB for a token in f16.
    #[test]
    fn sliding_layers_cost_only_their_window() {
        let [page, window_page] = [10, 52].map(|layers| layers * PAGE_TOKENS * 8192);
        let gemma = Footprint { page, window_page, window: 1024, rows: 304, ..Footprint::default() };
        assert_eq!(MemoryPlan::cache_for(gemma, 32_768) / MIB, 3134);
        for context in [0, 32, 1024, 1376, 1408, 32_768] {
            let cache = MemoryPlan::cache_for(gemma, context);
            assert_eq!([cache, cache + page - 1].map(|cache| MemoryPlan::longest(gemma, cache)), [context; 2]);
        }
    }

    #[test]
    fn the_context_is_cut_to_fit_unless_it_was_chosen() {
        assert_eq!(plan(None, None, 9000), Ok([5000, 4000, 32_000]));
        assert_eq!(plan(None, None, 1242), Ok([1121, 121, 3200]));
        assert_eq!(plan(Some(6400), None, 1242), Ok([1221, 221, 6400]));
        assert_eq!(plan(Some(6400), Some(1121), 9000), Err([1221, 3200]));
        assert_eq!(plan(None, None, 800), Err([1029, 0]));
        // The flag overrides what the machine seems to have.
        assert_eq!(plan(None, Some(1121), 800), Ok([1121, 121, 3200]));
    }
}
