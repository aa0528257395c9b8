//! The block allocator of the paged KV cache. It hands out ids of pages and recurrent-state slots from one budget of
//! bytes.

use dewar_program::{Executor, Footprint, PageId, RecurrentSlot, StateId};

#[derive(Default)]
struct FreeList {
    size: usize,
    issued: usize,
    /// Free ids that still have their memory, which is cheaper to reuse than to allocate.
    spare: Vec<usize>,
    /// Free ids without memory.
    vacant: Vec<usize>,
}

const PAGES: usize = 0;
const SLOTS: usize = 1;

pub struct Allocator {
    lists: [FreeList; 2],
    pub budget: usize,
    /// The bytes of the budget that no id occupies.
    unallocated: usize,
}

impl Allocator {
    pub fn new(footprint: Footprint, budget: usize) -> Self {
        Self {
            lists: [footprint.page, footprint.slot].map(|size| FreeList { size, ..FreeList::default() }),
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

    pub fn give_back(&mut self, pages: impl IntoIterator<Item = PageId>, slot: Option<RecurrentSlot>) {
        self.lists[PAGES].spare.extend(pages.into_iter().map(|page| page.0));
        self.lists[SLOTS].spare.extend(slot.map(|slot| slot.0));
    }

    /// Returns the spare ids' memory to the system.
    pub fn shrink(&mut self, executor: &mut dyn Executor) {
        while self.discard_spare(PAGES, executor) || self.discard_spare(SLOTS, executor) {}
    }

    /// Takes every id back, with its memory.
    pub fn reset(&mut self, executor: &mut dyn Executor) {
        for list in &mut self.lists {
            (list.spare, list.vacant) = ((0..list.issued).collect(), Vec::new());
        }
        self.shrink(executor);
        self.unallocated = self.budget;
    }

    fn take(&mut self, which: usize, executor: &mut dyn Executor) -> Option<usize> {
        if let Some(index) = self.lists[which].spare.pop() {
            return Some(index);
        }
        while self.unallocated < self.lists[which].size {
            self.discard_spare(1 - which, executor).then_some(())?;
        }
        let list = &mut self.lists[which];
        self.unallocated -= list.size;
        Some(list.vacant.pop().unwrap_or_else(|| {
            list.issued += 1;
            list.issued - 1
        }))
    }

    fn discard_spare(&mut self, which: usize, executor: &mut dyn Executor) -> bool {
        let list = &mut self.lists[which];
        let Some(index) = list.spare.pop() else { return false };
        executor.discard(if which == PAGES {
            StateId::Page(PageId(index))
        } else {
            StateId::Slot(RecurrentSlot(index))
        });
        list.vacant.push(index);
        self.unallocated += list.size;
        true
    }
}
