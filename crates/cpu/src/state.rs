//! The bytes behind page and slot ids, allocated as each id is first used.

use dewar_program::{PAGE_TOKENS, PageId, SlotId, Step, StepError};

use crate::memory::Memory;

const _: () = assert!(PAGE_TOKENS == dewar_kernels::KEYS_PER_PAGE);

pub struct State {
    pages: Store,
    slots: Store,
}

impl State {
    /// A page holds `page_len` f16 values, and a slot `slot_len` floats.
    pub fn new(page_len: usize, slot_len: usize) -> Self {
        Self { pages: Store::new(page_len * size_of::<u16>()), slots: Store::new(slot_len * size_of::<f32>()) }
    }

    pub fn prepare(&mut self, step: Step) -> Result<(), StepError> {
        for segment in step.segments {
            for page in &segment.pages[segment.start / PAGE_TOKENS..segment.end().div_ceil(PAGE_TOKENS)] {
                self.pages.ensure(page.0)?;
            }
            let slot = self.slots.ensure(segment.slot.0)?;
            if segment.start == 0 {
                slot.all::<u8>().fill(0);
            }
        }
        Ok(())
    }

    pub fn page(&self, page: PageId) -> &Memory {
        self.pages.get(page.0)
    }

    pub fn slot(&self, slot: SlotId) -> &Memory {
        self.slots.get(slot.0)
    }
}

struct Store {
    bytes: usize,
    items: Vec<Option<Memory>>,
}

impl Store {
    fn new(bytes: usize) -> Self {
        Self { bytes, items: Vec::new() }
    }

    fn ensure(&mut self, id: usize) -> Result<&mut Memory, StepError> {
        if self.items.len() <= id {
            self.items.resize_with(id + 1, || None);
        }
        match &mut self.items[id] {
            Some(memory) => Ok(memory),
            vacant => Ok(vacant.insert(Memory::new(self.bytes)?)),
        }
    }

    fn get(&self, id: usize) -> &Memory {
        self.items[id].as_ref().expect("an id is written before it is read")
    }
}
