//! One memory plan for all models. Each has room for its weights and one whole context, and they share what is left.

use std::sync::PoisonError;
use std::time::Duration;

use super::{Entry, Models};
use crate::ModelMemory;

/// How soon a load notices that its client has left.
const LOOK_EVERY: Duration = Duration::from_millis(200);

/// The loaded models in the machine's memory, or in a card's.
fn held(entries: &[Entry], is_on_card: bool) -> Vec<(usize, ModelMemory)> {
    let all = entries.iter().enumerate().filter_map(|(index, entry)| Some((index, entry.loaded.as_ref()?.info.memory)));
    all.filter_map(|(index, memory)| Some((index, memory.part(is_on_card)?))).collect()
}

/// Of the sizes in order of preference, the first ones that free `missing` bytes, less any that is not needed for it.
fn victims(sizes: &[(usize, usize)], missing: usize) -> Vec<usize> {
    let mut freed = 0;
    let mut chosen =
        Vec::from_iter(sizes.iter().take_while(|(_, size)| (freed < missing).then(|| freed += size).is_some()));
    chosen.reverse();
    chosen.retain(|(_, size)| (freed - size >= missing).then(|| freed -= size).is_none());
    chosen.into_iter().map(|&(index, _)| index).collect()
}

impl Models {
    /// Evicts the least recently used, and idle ones first. A busy one finishes its replies. `None` if the waiter left.
    pub(super) fn make_room(&self, needed: ModelMemory, is_wanted: &dyn Fn() -> bool) -> Option<()> {
        let mut parts = [false, true].into_iter().filter_map(|is_on_card| needed.part(is_on_card));
        parts.try_for_each(|part| self.make_room_in_one_memory(part, is_wanted))
    }

    fn make_room_in_one_memory(&self, needed: ModelMemory, is_wanted: &dyn Fn() -> bool) -> Option<()> {
        let (budget, mut entries) = (self.library.get()?.budget(needed.is_on_card), self.lock());
        loop {
            let mut sizes =
                Vec::from_iter(held(&entries, needed.is_on_card).into_iter().map(|(index, it)| (index, it.least())));
            sizes.sort_by_key(|&(index, _)| {
                (entries[index].leases > 0, !entries[index].is_leaving, entries[index].last_used)
            });
            let missing = (sizes.iter().map(|(_, size)| size).sum::<usize>() + needed.least()).saturating_sub(budget);
            let leaving = if is_wanted() { victims(&sizes, missing) } else { Vec::new() };
            entries.iter_mut().enumerate().for_each(|(index, entry)| entry.is_leaving = leaving.contains(&index));
            match leaving.iter().find(|&&index| entries[index].leases == 0) {
                None if leaving.is_empty() => return is_wanted().then_some(()),
                None => {
                    entries = self.changed.wait_timeout(entries, LOOK_EVERY).unwrap_or_else(PoisonError::into_inner).0
                }
                Some(&idle) => {
                    drop(entries);
                    self.unload(idle, "to make room");
                    entries = self.lock();
                }
            }
        }
    }

    /// The model must be idle, and marked as leaving. Its conversations reach the disk cache first.
    fn unload(&self, index: usize, why: &str) {
        let (loaded, name) = {
            let entry = &mut self.lock()[index];
            (entry.is_leaving, entry.keep_alive) = (false, None);
            (entry.loaded.take(), entry.card.name.clone())
        };
        loaded.into_iter().for_each(|loaded| loaded.service.engine.stop());
        self.library.get().inspect(|library| library.has_unloaded());
        tracing::info!("Unloaded {name} {why}");
    }

    /// Divides the spare memory evenly among the caches that can use it, with room left for a `newcomer`.
    pub(super) fn share_caches(&self, newcomer: Option<ModelMemory>) {
        let (Some(library), entries) = (self.library.get(), self.entries()) else { return };
        for is_on_card in [false, true] {
            let mut all = held(&entries, is_on_card);
            all.extend(newcomer.and_then(|memory| memory.part(is_on_card)).map(|memory| (usize::MAX, memory)));
            let mut spare =
                library.budget(is_on_card).saturating_sub(all.iter().map(|(_, memory)| memory.least()).sum());
            all.sort_by_key(|(_, memory)| memory.most_cache - memory.least_cache);
            for (left, (index, memory)) in (1..=all.len()).rev().zip(all) {
                let more = (spare / left).min(memory.most_cache - memory.least_cache);
                let loaded = entries.get(index).and_then(|entry| entry.loaded.as_ref());
                let loaded = loaded.filter(|_| memory.most_cache > 0);
                loaded.inspect(|loaded| loaded.service.engine.limit_cache(memory.least_cache + more));
                spare -= more;
            }
        }
    }

    pub(super) fn unload_as_they_expire(&self) -> ! {
        loop {
            let entries = self.lock();
            let idle = entries.iter().filter(|entry| entry.leases == 0);
            let wait = idle.filter_map(Entry::time_left).min().unwrap_or(Duration::MAX);
            if !wait.is_zero() {
                drop(self.changed.wait_timeout(entries, wait));
                continue;
            }
            drop(entries);
            let (_turn, mut entries) = (self.turn.blocking_lock(), self.lock());
            if let Some(index) = entries.iter().position(Entry::has_expired) {
                entries[index].is_leaving = true;
                drop(entries);
                self.unload(index, "as its `keep_alive` has run out");
                self.share_caches(None);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_model_is_evicted_in_vain() {
        let sizes = [(0, 10), (1, 500), (2, 20), (3, 900)];
        let found = [0, 5, 100, 505, 600, 5000].map(|missing| victims(&sizes, missing));
        assert_eq!(found, [vec![], vec![0], vec![1], vec![1, 0], vec![3], vec![3, 2, 1, 0]]);
    }
}
