//! The block allocator of the paged KV cache. It hands out the ids of every kind of state from one budget of bytes.

use dewar_program::{Executor, Footprint, PAGES, PageId, RecurrentSlot, SLOTS, STATE_KINDS, StateId, WINDOW_PAGES};

#[derive(Default)]
struct FreeList {
    size: usize,
    issued: usize,
    /// Free ids that still have their memory, which is cheaper to reuse than to allocate.
    spare: Vec<usize>,
    /// Free ids without memory.
    vacant: Vec<usize>,
}

pub struct Allocator {
    lists: [FreeList; 3],
    pub budget: usize,
    /// The bytes of the budget that no id occupies.
    unallocated: usize,
}

impl Allocator {
    pub fn new(footprint: Footprint, budget: usize) -> Self {
        Self {
            lists: footprint.sizes().map(|size| FreeList { size, ..FreeList::default() }),
            budget,
            unallocated: budget,
        }
    }

    /// The bytes that can be handed out without evicting.
    pub fn free(&self) -> usize {
        self.unallocated + self.lists.iter().map(|list| list.spare.len() * list.size).sum::<usize>()
    }

    pub fn page(&mut self, executor: &mut dyn Executor) -> Option<PageId> {
        self.take(PAGES, executor).map(PageId)
    }

    pub fn slot(&mut self, executor: &mut dyn Executor) -> Option<RecurrentSlot> {
        self.take(SLOTS, executor).map(RecurrentSlot)
    }

    pub fn window_page(&mut self, executor: &mut dyn Executor) -> Option<PageId> {
        self.take(WINDOW_PAGES, executor).map(PageId)
    }

    pub fn give_back(&mut self, ids: impl IntoIterator<Item = StateId>) {
        ids.into_iter().map(StateId::locate).for_each(|(kind, index)| self.lists[kind].spare.push(index));
    }

    /// Returns the spare ids' memory to the system.
    pub fn shrink(&mut self, executor: &mut dyn Executor) {
        while self.discard_spare(executor) {}
    }

    /// Fails if the ids that are in use take more.
    pub fn set_budget(&mut self, budget: usize, executor: &mut dyn Executor) -> bool {
        while self.budget - self.unallocated > budget {
            if !self.discard_spare(executor) {
                return false;
            }
        }
        (self.budget, self.unallocated) = (budget, budget - (self.budget - self.unallocated));
        true
    }

    /// Takes every id back, with its memory.
    pub fn reset(&mut self, executor: &mut dyn Executor) {
        for list in &mut self.lists {
            (list.spare, list.vacant) = ((0..list.issued).collect(), Vec::new());
        }
        self.shrink(executor);
        self.unallocated = self.budget;
    }

    fn take(&mut self, kind: usize, executor: &mut dyn Executor) -> Option<usize> {
        if let Some(index) = self.lists[kind].spare.pop() {
            return Some(index);
        }
        while self.unallocated < self.lists[kind].size {
            self.discard_spare(executor).then_some(())?;
        }
        let list = &mut self.lists[kind];
        self.unallocated -= list.size;
        Some(list.vacant.pop().unwrap_or_else(|| {
            list.issued += 1;
            list.issued - 1
        }))
    }

    /// Frees the memory of one spare id, if there is any.
    fn discard_spare(&mut self, executor: &mut dyn Executor) -> bool {
        let spare = STATE_KINDS.into_iter().find_map(|kind| Some((kind, self.lists[kind].spare.pop()?)));
        let Some((kind, index)) = spare else { return false };
        executor.discard(StateId::new(kind, index));
        let list = &mut self.lists[kind];
        list.vacant.push(index);
        self.unallocated += list.size;
        true
    }
}
