//! The memory of the paged KV cache and the recurrent-state slots. It is allocated on first write, and snapshots are
//! copy-on-write.

use std::sync::{Arc, Mutex};

use dewar_program::{Fill, PAGE_TOKENS, RecurrentSlot, Snapshot, StateId, Step, StepError};

use crate::memory::Memory;
use crate::pool::Pool;

const _: () = assert!(PAGE_TOKENS == dewar_kernels::KEYS_PER_PAGE);

/// For each kind of state, its length: in 16-bit words for pages, and in floats for a slot.
pub type StateLens = [usize; 3];

/// Each array has an entry for each kind of state.
pub struct State {
    sizes: [usize; 3],
    memories: [Vec<Option<Arc<Memory>>>; 3],
}

struct Shared(Arc<Memory>, usize);

impl AsRef<[u8]> for Shared {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: `State` writes only memory that `take` has found to be unshared.
        unsafe { self.0.read(0..self.1) }
    }
}

impl State {
    pub fn new([page, slot, window_page]: StateLens) -> Self {
        let sizes = [page * size_of::<u16>(), slot * size_of::<f32>(), window_page * size_of::<u16>()];
        Self { sizes, memories: Default::default() }
    }

    pub fn sizes(&self) -> [usize; 3] {
        self.sizes
    }

    /// The bytes that it holds, with any of `more` that are new.
    pub fn bytes_with(&self, more: &[StateId]) -> usize {
        let held =
            self.memories.iter().zip(self.sizes).map(|(memories, size)| memories.iter().flatten().count() * size);
        let is_new = |&(kind, index): &(usize, usize)| self.memories[kind].get(index).is_none_or(Option::is_none);
        held.chain(more.iter().map(|id| id.locate()).filter(is_new).map(|(kind, _)| self.sizes[kind])).sum()
    }

    /// Makes all that the step will write exist, and be shared with no snapshot.
    pub fn prepare(&mut self, step: Step) -> Result<(), StepError> {
        for segment in step.segments {
            for id in segment.pages_from(segment.start / PAGE_TOKENS).chain([StateId::Slot(segment.slot)]) {
                // New memory is zero already, and is better first touched by the step's threads.
                let stale = self.entry(id).is_some() && segment.fresh_state().any(|fresh| fresh == id);
                let mut memory = self.take(id)?;
                if stale {
                    memory.all::<u8>().fill(0);
                }
                *self.entry(id) = Some(Arc::new(memory));
            }
        }
        Ok(())
    }

    pub fn slot(&self, slot: RecurrentSlot) -> &Memory {
        self.get(StateId::Slot(slot))
    }

    pub fn discard(&mut self, id: StateId) {
        *self.entry(id) = None;
    }

    pub fn export(&self, id: StateId) -> Snapshot {
        Box::new(Shared(self.get(id).clone(), self.sizes[id.locate().0]))
    }

    pub fn import<S: Default>(&mut self, ids: &[StateId], fill: &Fill, pool: &mut Pool<S>) -> Result<(), StepError> {
        let taken = ids.iter().map(|&id| self.take(id).map(Mutex::new)).collect::<Result<Vec<_>, _>>()?;
        pool.run(ids.len(), |index, _| {
            let mut memory = taken[index].lock().expect("each has one task");
            fill(index, &mut memory.all()[..self.sizes[ids[index].locate().0]]);
        });
        for (&id, memory) in ids.iter().zip(taken) {
            *self.entry(id) = memory.into_inner().ok().map(Arc::new);
        }
        Ok(())
    }

    pub fn get(&self, id: StateId) -> &Arc<Memory> {
        let (kind, index) = id.locate();
        self.memories[kind][index].as_ref().expect("an id is written before it is read")
    }

    fn entry(&mut self, id: StateId) -> &mut Option<Arc<Memory>> {
        let (kind, index) = id.locate();
        let memories = &mut self.memories[kind];
        memories.resize(memories.len().max(index + 1), None);
        &mut memories[index]
    }

    /// The id's memory, or a copy of it if a snapshot still has that.
    fn take(&mut self, id: StateId) -> Result<Memory, StepError> {
        let size = self.sizes[id.locate().0];
        match self.entry(id).take().map(Arc::try_unwrap) {
            None => Memory::new(size),
            Some(Ok(memory)) => Ok(memory),
            Some(Err(shared)) => {
                let mut copy = Memory::new(size)?;
                copy.all()[..size].copy_from_slice(Shared(shared, size).as_ref());
                Ok(copy)
            }
        }
    }
}
