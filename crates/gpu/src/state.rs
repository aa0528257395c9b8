//! The paged KV cache and the recurrent-state slots on the GPU. Both pools grow on demand, within one budget.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, OnceLock};

use dewar_program::{Fill, PAGE_TOKENS, PageId, RecurrentSlot, Snapshot, StateId, Step, StepError};
use rayon::prelude::*;
use wgpu::{Buffer, CommandEncoder};

use crate::fence::{Fence, Readback};
use crate::plan::{PAGES, Part, SLOTS, StateSizes};
use crate::pool::Pool;
use crate::{Device, Limits};

pub struct State {
    device: Arc<Device>,
    sizes: StateSizes,
    pools: [Pool; 2],
    budget: usize,
    /// The entries that each pool keeps room for while it is idle.
    kept: [usize; 2],
    /// What the host keeps of each slot.
    histories: HashMap<usize, Vec<f32>>,
    pub fence: Arc<Fence>,
    /// A buffer cannot be copied to itself, so parts go through this one.
    relay: Buffer,
    /// Counts the times that the pools' buffers were replaced.
    pub generation: u64,
}

fn locate(id: StateId) -> (usize, usize) {
    match id {
        StateId::Page(PageId(index)) => (PAGES, index),
        StateId::Slot(RecurrentSlot(index)) => (SLOTS, index),
    }
}

/// The number of pages reserved for the keys and values of draft trees.
pub fn reserved(kind: usize, limits: Limits) -> usize {
    if kind == PAGES { limits.rows.div_ceil(PAGE_TOKENS) } else { 0 }
}

/// A snapshot that is read back on first use. If the device fails it is empty, which no cache accepts as an entry.
struct Export {
    device: Arc<Device>,
    staging: Option<(Buffer, Readback)>,
    history: Vec<f32>,
    bytes: OnceLock<Vec<u8>>,
}

impl AsRef<[u8]> for Export {
    fn as_ref(&self) -> &[u8] {
        let join = |bytes: &[u8]| [bytes, bytemuck::cast_slice(&self.history)].concat();
        let read = |(staging, readback): &(Buffer, Readback)| readback.wait(&self.device, staging, join).ok();
        self.bytes.get_or_init(|| self.staging.as_ref().and_then(read).unwrap_or_default())
    }
}

impl State {
    pub fn new(device: Arc<Device>, sizes: StateSizes, limits: Limits, budget: usize) -> Result<Self, StepError> {
        let [pages, slots] =
            [PAGES, SLOTS].map(|kind| Pool::new(&device, sizes.parts[kind].clone(), reserved(kind, limits)));
        let relay = device.storage(sizes.parts.iter().flatten().copied().max().unwrap_or(0))?;
        Ok(Self {
            fence: Arc::new(Fence::new(&device)?),
            pools: [pages?, slots?],
            device,
            sizes,
            budget,
            kept: [0; 2],
            histories: HashMap::new(),
            relay,
            generation: 0,
        })
    }

    pub fn buffer(&self, Part { kind, index }: Part) -> &Buffer {
        &self.pools[kind].buffers[index]
    }

    pub fn place(&self, id: StateId) -> usize {
        let (kind, index) = locate(id);
        // Without any parts, the engine gives every sequence the same id and never writes it.
        let unused = self.sizes.size(kind) == 0;
        self.pools[kind].place(index).or(unused.then_some(0)).expect("an id is written before it is read")
    }

    pub fn history(&mut self, slot: RecurrentSlot) -> &mut Vec<f32> {
        self.histories.entry(slot.0).or_insert_with(|| vec![0.0; self.sizes.history])
    }

    /// Gives each pool room for these entries or those in use, unless that is more than the budget.
    pub fn reserve(&mut self, entries: [usize; 2]) -> Result<(), StepError> {
        self.kept = [PAGES, SLOTS].map(|kind| entries[kind].min(self.pools[kind].most(&self.device)));
        let sizes = [PAGES, SLOTS].map(|kind| self.kept[kind].max(self.pools[kind].used()));
        if self.pools.iter().zip(sizes).map(|(pool, size)| size * pool.entry_size()).sum::<usize>() > self.budget {
            return Ok(());
        }
        self.generation += 1;
        self.pools.iter_mut().zip(sizes).try_for_each(|(pool, size)| pool.resize(&self.device, size))
    }

    fn admit(&mut self, ids: impl Iterator<Item = StateId>) -> Result<(), StepError> {
        let new: HashSet<_> =
            ids.map(locate).filter(|&(kind, index)| self.pools[kind].place(index).is_none()).collect();
        let needed = [PAGES, SLOTS].map(|kind| self.pools[kind].used() + new.iter().filter(|id| id.0 == kind).count());
        for kind in [PAGES, SLOTS] {
            if needed[kind] > self.pools[kind].capacity() {
                self.grow(kind, needed)?;
            }
        }
        new.into_iter().for_each(|(kind, index)| self.pools[kind].admit(index));
        Ok(())
    }

    /// Growing copies the pool, so it takes more than it needs: up to half of what the budget has spare.
    fn grow(&mut self, kind: usize, needed: [usize; 2]) -> Result<(), StepError> {
        let (sizes, other) = (self.pools.each_ref().map(Pool::entry_size), 1 - kind);
        let spare = self.budget.saturating_sub(needed[0] * sizes[0] + needed[1] * sizes[1]) / 2;
        let with_spare = |kind: usize| needed[kind].saturating_add(spare / sizes[kind].max(1));
        let capacity = with_spare(kind).min(2 * needed[kind]).min(self.pools[kind].most(&self.device));
        if capacity < needed[kind] {
            return Err(StepError::OutOfMemory(sizes[kind]));
        }
        self.generation += 1;
        if capacity * sizes[kind] + self.pools[other].capacity() * sizes[other] > self.budget {
            let smaller = with_spare(other).min(self.pools[other].capacity());
            self.pools[other].resize(&self.device, smaller)?;
        }
        self.pools[kind].resize(&self.device, capacity)
    }

    /// Makes all that the step will write exist, and clears what it is the first to write.
    pub fn prepare(&mut self, step: Step) -> Result<CommandEncoder, StepError> {
        let fresh = || step.segments.iter().flat_map(|segment| segment.fresh_state());
        self.admit(fresh())?;
        let mut encoder = self.device.encoder();
        for (kind, index) in fresh().map(locate) {
            self.pools[kind]
                .parts(index)
                .for_each(|(buffer, offset, size)| encoder.clear_buffer(buffer, offset, Some(size)));
            if kind == SLOTS {
                self.histories.remove(&index);
            }
        }
        Ok(encoder)
    }

    pub fn copy(&mut self, from: StateId, to: StateId) -> Result<(), StepError> {
        self.admit([to].into_iter())?;
        let ((kind, from), (_, to), mut encoder) = (locate(from), locate(to), self.device.encoder());
        for ((buffer, source, size), (_, target, _)) in self.pools[kind].parts(from).zip(self.pools[kind].parts(to)) {
            encoder.copy_buffer_to_buffer(buffer, source, &self.relay, 0, size);
            encoder.copy_buffer_to_buffer(&self.relay, 0, buffer, target, size);
        }
        if kind == SLOTS {
            let history = self.history(RecurrentSlot(from)).clone();
            self.histories.insert(to, history);
        }
        self.device.submit(encoder)
    }

    pub fn discard(&mut self, id: StateId) {
        let (kind, index) = locate(id);
        if kind == SLOTS {
            self.histories.remove(&index);
        }
        let pool = &mut self.pools[kind];
        pool.discard(index);
        if pool.used() < pool.capacity() / 4 && pool.capacity() > self.kept[kind] {
            self.generation += 1;
            // If it fails, either nothing has changed or the next step reports the device.
            let _ = pool.resize(&self.device, self.kept[kind].max(2 * pool.used()));
        }
    }

    pub fn export(&self, id: StateId) -> Snapshot {
        let ((kind, index), device) = (locate(id), self.device.clone());
        let size = self.pools[kind].entry_size();
        let staging = device.staging(size + Fence::SIZE).and_then(|staging| {
            let (mut encoder, mut at) = (device.encoder(), 0);
            for (buffer, offset, size) in self.pools[kind].parts(index) {
                encoder.copy_buffer_to_buffer(buffer, offset, &staging, at, size);
                at += size;
            }
            let readback = self.fence.begin_readback(&mut encoder, &staging, size);
            device.submit(encoder).map(|()| (staging, readback))
        });
        let kept = || self.histories.get(&index).cloned().unwrap_or_else(|| vec![0.0; self.sizes.history]);
        let history = if kind == SLOTS { kept() } else { Vec::new() };
        Box::new(Export { device, staging: staging.ok(), history, bytes: OnceLock::new() })
    }

    pub fn import(&mut self, ids: &[StateId], fill: &Fill) -> Result<(), StepError> {
        const AT_ONCE: usize = 4;
        self.admit(ids.iter().copied())?;
        for (first, ids) in (0..).step_by(AT_ONCE).zip(ids.chunks(AT_ONCE)) {
            let mut entries: Vec<_> = ids.iter().map(|&id| vec![0; self.sizes.size(locate(id).0)]).collect();
            entries.par_iter_mut().enumerate().for_each(|(index, bytes)| fill(first + index, bytes));
            for ((kind, index), bytes) in ids.iter().copied().map(locate).zip(&entries) {
                let mut rest = &bytes[..];
                for (buffer, offset, size) in self.pools[kind].parts(index) {
                    let part = rest.split_off(..size as usize).expect("an entry is its parts");
                    self.device.queue.write_buffer(buffer, offset, part);
                }
                if kind == SLOTS {
                    self.histories
                        .insert(index, rest.as_chunks().0.iter().map(|&word| f32::from_ne_bytes(word)).collect());
                }
            }
            self.device.finish()?;
        }
        Ok(())
    }
}
