//! Hands out page and slot ids within one budget of bytes.

use dewar_program::{Executor, Footprint, PageId, RecurrentSlot, StateId};

#[derive(Default)]
struct FailureKind {
    size: usize,
    issued: usize,
    /// Free ids that still have their memory, which is cheaper to reuse than to allocate.
    spare: Vec<usize>,
    /// Free ids without memory.
    vacant: Vec<usize>,
}

const PAGES: usize = 0;
const SLOTS: usize = 1;

pub struct Ids {
    kinds: [FailureKind; 2],
    pub budget: usize,
    /// The part of the budget that no id has memory from.
    unallocated: usize,
}

impl Ids {
    pub fn new(footprint: Footprint, budget: usize) -> Self {
        Self {
            kinds: [footprint.page, footprint.slot].map(|size| FailureKind { size, ..FailureKind::default() }),
            budget,
            unallocated: budget,
        }
    }

    /// The bytes that can be handed out without evicting.
    pub fn free(&self) -> usize {
        self.unallocated + self.kinds.iter().map(|kind| kind.spare.len() * kind.size).sum::<usize>()
    }

    pub fn page(&mut self, executor: &mut dyn Executor) -> Option<PageId> {
        self.take(PAGES, executor).map(PageId)
    }

    pub fn slot(&mut self, executor: &mut dyn Executor) -> Option<RecurrentSlot> {
        self.take(SLOTS, executor).map(RecurrentSlot)
    }

    pub fn give_back(&mut self, pages: impl IntoIterator<Item = PageId>, slot: Option<RecurrentSlot>) {
        self.kinds[PAGES].spare.extend(pages.into_iter().map(|page| page.0));
        self.kinds[SLOTS].spare.extend(slot.map(|slot| slot.0));
    }

    /// Returns the spare ids' memory to the system.
    pub fn shrink(&mut self, executor: &mut dyn Executor) {
        while self.discard_spare(PAGES, executor) || self.discard_spare(SLOTS, executor) {}
    }

    /// Takes every id back, with its memory.
    pub fn reset(&mut self, executor: &mut dyn Executor) {
        for kind in &mut self.kinds {
            (kind.spare, kind.vacant) = ((0..kind.issued).collect(), Vec::new());
        }
        self.shrink(executor);
        self.unallocated = self.budget;
    }

    fn take(&mut self, which: usize, executor: &mut dyn Executor) -> Option<usize> {
        if let Some(index) = self.kinds[which].spare.pop() {
            return Some(index);
        }
        while self.unallocated < self.kinds[which].size {
            self.discard_spare(1 - which, executor).then_some(())?;
        }
        let kind = &mut self.kinds[which];
        self.unallocated -= kind.size;
        Some(kind.vacant.pop().unwrap_or_else(|| {
            kind.issued += 1;
            kind.issued - 1
        }))
    }

    fn discard_spare(&mut self, which: usize, executor: &mut dyn Executor) -> bool {
        let kind = &mut self.kinds[which];
        let Some(index) = kind.spare.pop() else { return false };
        executor.discard(if which == PAGES {
            StateId::Page(PageId(index))
        } else {
            StateId::Slot(RecurrentSlot(index))
        });
        kind.vacant.push(index);
        self.unallocated += kind.size;
        true
    }
}
