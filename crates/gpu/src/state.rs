//! The paged KV cache and the recurrent-state slots on the GPU. Each kind has a pool, and they grow on demand, within one budget.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, LazyLock};

use dewar_program::{Fill, PAGE_TOKENS, RecurrentSlot, SLOTS, STATE_KINDS, Snapshot, StateId, Step, StepError};
use rayon::prelude::*;

use crate::plan::{Part, StateSizes};
use crate::pool::Pool;
use crate::stream::{Buffer, Stream};
use crate::{Device, Limits};

pub struct State {
    device: Arc<Device>,
    stream: Arc<dyn Stream>,
    sizes: StateSizes,
    pools: [Pool; 3],
    budget: usize,
    /// The entries that each pool keeps room for while it is idle.
    kept: [usize; 3],
    /// What the host keeps of each slot.
    histories: HashMap<usize, Vec<f32>>,
    /// A buffer cannot be copied to itself, so parts go through this one.
    relay: Buffer,
    /// Counts the times that the pools' buffers were replaced.
    pub generation: u64,
}

/// The number of pages reserved for the keys and values of draft trees.
pub fn reserved(kind: usize, limits: Limits) -> usize {
    if kind == SLOTS { 0 } else { limits.rows.div_ceil(PAGE_TOKENS) }
}

/// A snapshot that is read back on first use. If the device fails it is empty, which no cache accepts as an entry.
struct Export(LazyLock<Vec<u8>, Box<dyn FnOnce() -> Vec<u8> + Send>>);

impl AsRef<[u8]> for Export {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl State {
    pub fn new(
        device: Arc<Device>,
        stream: Arc<dyn Stream>,
        sizes: StateSizes,
        limits: Limits,
        budget: usize,
    ) -> Result<Self, StepError> {
        let [pages, slots, window_pages] =
            STATE_KINDS.map(|kind| Pool::new(&*stream, sizes.parts[kind].clone(), reserved(kind, limits)));
        let relay = stream.allocate(sizes.parts.iter().flatten().copied().max().unwrap_or(0))?;
        Ok(Self {
            pools: [pages?, slots?, window_pages?],
            device,
            stream,
            sizes,
            budget,
            kept: [0; 3],
            histories: HashMap::new(),
            relay,
            generation: 0,
        })
    }

    pub fn buffer(&self, Part { kind, index }: Part) -> &Buffer {
        &self.pools[kind].buffers[index]
    }

    pub fn size(&self, kind: usize) -> usize {
        self.sizes.size(kind)
    }

    pub fn place(&self, id: StateId) -> usize {
        let (kind, index) = id.locate();
        // Without any parts, the engine gives every sequence the same id and never writes it.
        let unused = self.sizes.size(kind) == 0;
        self.pools[kind].place(index).or(unused.then_some(0)).expect("an id is written before it is read")
    }

    pub fn history(&mut self, slot: RecurrentSlot) -> &mut Vec<f32> {
        self.histories.entry(slot.0).or_insert_with(|| vec![0.0; self.sizes.history])
    }

    /// Gives each pool room for these entries or those in use, unless that is more than the budget.
    pub fn reserve(&mut self, entries: [usize; 3]) -> Result<(), StepError> {
        self.kept = STATE_KINDS.map(|kind| entries[kind].min(self.pools[kind].most(self.device.traits.largest_buffer)));
        let sizes = STATE_KINDS.map(|kind| self.kept[kind].max(self.pools[kind].used()));
        if self.pools.iter().zip(sizes).map(|(pool, size)| size * pool.entry_size()).sum::<usize>() > self.budget {
            return Ok(());
        }
        STATE_KINDS.into_iter().try_for_each(|kind| self.resize(kind, sizes[kind]))
    }

    fn resize(&mut self, kind: usize, capacity: usize) -> Result<(), StepError> {
        self.generation += 1;
        self.pools[kind].resize(&*self.stream, &self.device.health, capacity)
    }

    fn admit(&mut self, ids: impl Iterator<Item = StateId>) -> Result<(), StepError> {
        let new: HashSet<_> =
            ids.map(StateId::locate).filter(|&(kind, index)| self.pools[kind].place(index).is_none()).collect();
        let needed = STATE_KINDS.map(|kind| self.pools[kind].used() + new.iter().filter(|id| id.0 == kind).count());
        for kind in STATE_KINDS {
            if needed[kind] > self.pools[kind].capacity() {
                self.grow(kind, needed)?;
            }
        }
        new.into_iter().for_each(|(kind, index)| self.pools[kind].admit(index));
        Ok(())
    }

    /// Growing copies the pool, so it takes more than it needs: up to its share of what the budget has spare.
    fn grow(&mut self, kind: usize, needed: [usize; 3]) -> Result<(), StepError> {
        let sizes = self.pools.each_ref().map(Pool::entry_size);
        let bytes = |entries: [usize; 3]| STATE_KINDS.iter().map(|&kind| entries[kind] * sizes[kind]).sum::<usize>();
        let spare = self.budget.saturating_sub(bytes(needed)) / sizes.iter().filter(|&&size| size > 0).count().max(2);
        let with_spare = |kind: usize| needed[kind].saturating_add(spare / sizes[kind].max(1));
        let capacity =
            with_spare(kind).min(2 * needed[kind]).min(self.pools[kind].most(self.device.traits.largest_buffer));
        if capacity < needed[kind] {
            return Err(StepError::OutOfMemory(sizes[kind]));
        }
        let mut capacities = self.pools.each_ref().map(Pool::capacity);
        capacities[kind] = capacity;
        if bytes(capacities) > self.budget {
            let mut roomy = STATE_KINDS.into_iter().filter(|&other| with_spare(other) < capacities[other]);
            roomy.try_for_each(|other| self.resize(other, with_spare(other)))?;
        }
        self.resize(kind, capacity)
    }

    /// Makes all that the step will write exist, and clears what it is the first to write.
    pub fn prepare(&mut self, step: Step) -> Result<(), StepError> {
        let fresh = || step.segments.iter().flat_map(|segment| segment.fresh_state());
        self.admit(fresh())?;
        let of_kind = |kind| fresh().map(StateId::locate).filter(move |id| id.0 == kind).map(|id| id.1);
        STATE_KINDS.into_iter().for_each(|kind| self.pools[kind].clear(&*self.stream, of_kind(kind)));
        of_kind(SLOTS).for_each(|slot| _ = self.histories.remove(&slot));
        Ok(())
    }

    pub fn copy(&mut self, from: StateId, to: StateId) -> Result<(), StepError> {
        self.admit([to].into_iter())?;
        let ((kind, from), (_, to)) = (from.locate(), to.locate());
        for (source, target) in self.pools[kind].parts(from).zip(self.pools[kind].parts(to)) {
            self.stream.copy(source, self.relay.span(0, source.size));
            self.stream.copy(self.relay.span(0, source.size), target);
        }
        if kind == SLOTS {
            let history = self.history(RecurrentSlot(from)).clone();
            self.histories.insert(to, history);
        }
        self.stream.submit()
    }

    pub fn discard(&mut self, id: StateId) {
        let (kind, index) = id.locate();
        if kind == SLOTS {
            self.histories.remove(&index);
        }
        let pool = &mut self.pools[kind];
        pool.discard(index);
        if pool.used() < pool.capacity() / 4 && pool.capacity() > self.kept[kind] {
            let smaller = self.kept[kind].max(2 * pool.used());
            // If it fails, either nothing has changed or the next step reports the device.
            let _ = self.resize(kind, smaller);
        }
    }

    pub fn export(&self, id: StateId) -> Snapshot {
        let (kind, index) = id.locate();
        let pending = self.stream.read_later(&Vec::from_iter(self.pools[kind].parts(index)));
        let kept = || self.histories.get(&index).cloned().unwrap_or_else(|| vec![0.0; self.sizes.history]);
        let history = if kind == SLOTS { kept() } else { Vec::new() };
        let join = move |bytes: Vec<u8>| [&bytes[..], bytemuck::cast_slice(&history)].concat();
        Box::new(Export(LazyLock::new(Box::new(|| pending.and_then(|wait| wait()).map(join).unwrap_or_default()))))
    }

    pub fn import(&mut self, ids: &[StateId], fill: &Fill) -> Result<(), StepError> {
        const AT_ONCE: usize = 4;
        self.admit(ids.iter().copied())?;
        for (first, ids) in (0..).step_by(AT_ONCE).zip(ids.chunks(AT_ONCE)) {
            let mut entries: Vec<_> = ids.iter().map(|&id| vec![0; self.sizes.size(id.locate().0)]).collect();
            entries.par_iter_mut().enumerate().for_each(|(index, bytes)| fill(first + index, bytes));
            for ((kind, index), bytes) in ids.iter().copied().map(StateId::locate).zip(&entries) {
                let mut rest = &bytes[..];
                for span in self.pools[kind].parts(index) {
                    self.stream.write(span, rest.split_off(..span.size).expect("an entry is its parts"));
                }
                if kind == SLOTS {
                    self.histories
                        .insert(index, rest.as_chunks().0.iter().map(|&word| f32::from_ne_bytes(word)).collect());
                }
            }
            self.stream.finish()?;
        }
        Ok(())
    }
}
