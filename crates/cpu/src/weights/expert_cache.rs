//! Streams experts from the disk. Threads of its own read them while the step computes with those that are there.

use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;

use dewar_program::StepError;

use super::expert_table::{ExpertTable, Place};
use super::file::Extent;

/// Enough reads of a few MB at once to keep an SSD busy.
pub const READERS: usize = 4;
/// A guess is not read while this many reads are under way.
const BUSY_READS: usize = 2;
/// A prompt's chunk says as much about the experts to come as this many tokens of a reply.
const MOST_TOKENS_A_STEP: f32 = 16.0;

/// Totals since the model was loaded. A use is of one expert in one step.
#[derive(Default)]
pub struct ExpertCounts {
    pub uses: AtomicU64,
    /// The uses that found their expert in memory, or on its way there.
    pub hits: AtomicU64,
    pub bytes_read: AtomicU64,
}

struct State {
    table: ExpertTable,
    /// The guesses that the next `serve` will pass on.
    ahead: Vec<usize>,
    fault: Option<String>,
    is_closed: bool,
}

struct Shared {
    state: Mutex<State>,
    /// For the readers, and for the step.
    wanted: Condvar,
    arrived: Condvar,
    file: File,
    slabs: Vec<Extent>,
    counts: Arc<ExpertCounts>,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn read_until_closed(&self) {
        let mut state = self.lock();
        while !state.is_closed {
            let next = if state.fault.is_none() { state.table.begin_read(BUSY_READS) } else { None };
            let Some((index, Place { chunk, start })) = next else {
                state = self.wanted.wait(state).unwrap_or_else(PoisonError::into_inner);
                continue;
            };
            drop(state);
            // One reader wakes the next, so that the step pays for waking only one.
            self.wanted.notify_one();
            let slab = &self.slabs[index];
            // SAFETY: the table gives a place to one read, and lends it only after that has ended.
            let outcome = slab.read(&self.file, unsafe { chunk.write(start..start + slab.range.len()) });
            self.counts.bytes_read.fetch_add(slab.range.len() as u64, Ordering::Relaxed);
            drop(chunk);
            state = self.lock();
            state.table.end_read(index, outcome.is_ok());
            state.fault = state.fault.take().or(outcome.err().map(|cause| cause.to_string()));
            self.arrived.notify_one();
        }
    }
}

pub struct ExpertCache {
    shared: Arc<Shared>,
    readers: Vec<JoinHandle<()>>,
}

impl ExpertCache {
    pub fn new(file: File, slabs: Vec<Extent>, top_k: usize, counts: Arc<ExpertCounts>) -> io::Result<Self> {
        let table = ExpertTable::new(&Vec::from_iter(slabs.iter().map(|slab| slab.range.len())), top_k);
        let state = Mutex::new(State { table, ahead: Vec::new(), fault: None, is_closed: false });
        let shared = Arc::new(Shared { state, wanted: Condvar::new(), arrived: Condvar::new(), file, slabs, counts });
        let mut cache = Self { shared, readers: Vec::new() };
        for index in 0..READERS {
            let (thread, shared) =
                (std::thread::Builder::new().name(format!("dewar-read-{index}")), cache.shared.clone());
            cache.readers.push(thread.spawn(move || shared.read_until_closed())?);
        }
        Ok(cache)
    }

    /// Takes `spare` bytes beyond the least that it needs.
    pub fn resize(&mut self, spare: usize) -> Result<(), StepError> {
        let mut state = self.shared.lock();
        if state.table.must_shrink(spare) {
            state.table.want(&[], &[]);
            let waited = self.shared.arrived.wait_while(state, |state| state.table.reading > 0);
            state = waited.unwrap_or_else(PoisonError::into_inner);
        }
        state.table.resize(spare)
    }

    /// Earlier uses count for less after a step of so many rows.
    pub fn age(&self, rows: usize) {
        self.shared.lock().table.age(MOST_TOKENS_A_STEP.min(rows as f32));
    }

    /// These slabs are read, in this order, once those of the next `serve` have been.
    pub fn expect(&self, slabs: Vec<usize>) {
        self.shared.lock().ahead = slabs;
    }

    /// `needed` are slabs, each with the number of the step's `rows` that chose it. `compute` gets each slab once, in
    /// waves as they arrive, unless there is a `fault`. Only one thread may call this at a time.
    pub fn serve(&self, needed: &[(usize, usize)], rows: usize, mut compute: impl FnMut(&[(usize, &[u8])])) {
        let Shared { wanted, arrived, slabs, counts, .. } = &*self.shared;
        let weight = MOST_TOKENS_A_STEP.min(rows as f32) / rows as f32;
        let scored = Vec::from_iter(needed.iter().map(|&(slab, uses)| (slab, weight * uses as f32)));
        let mut state = self.shared.lock();
        let ahead = std::mem::take(&mut state.ahead);
        counts.hits.fetch_add(state.table.want(&scored, &ahead) as u64, Ordering::Relaxed);
        counts.uses.fetch_add(needed.len() as u64, Ordering::Relaxed);
        wanted.notify_one();
        while !state.table.is_served() && state.fault.is_none() {
            let lent = state.table.lend();
            if lent.is_empty() {
                state = arrived.wait(state).unwrap_or_else(PoisonError::into_inner);
                continue;
            }
            drop(state);
            let wave = lent.iter().map(|(slab, Place { chunk, start })| {
                // SAFETY: nothing is read into a place that is lent.
                (*slab, unsafe { chunk.read(*start..start + slabs[*slab].range.len()) })
            });
            compute(&Vec::from_iter(wave));
            state = self.shared.lock();
            state.table.take_back();
            wanted.notify_one();
        }
    }

    /// Why a read has failed, if one has. Nothing is served after that.
    pub fn fault(&self) -> Option<String> {
        self.shared.lock().fault.clone()
    }
}

impl Drop for ExpertCache {
    fn drop(&mut self) {
        self.shared.lock().is_closed = true;
        self.shared.wanted.notify_all();
        self.readers.drain(..).for_each(|reader| _ = reader.join());
    }
}
