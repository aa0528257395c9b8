//! The GPU memory of all state of one kind, such as KV pages. Each op's part of them has its own buffer.

use std::collections::HashMap;

use dewar_program::StepError;

use crate::health::Health;
use crate::stream::{Buffer, Span, Stream};

pub struct Pool {
    /// The bytes of each part of one entry.
    sizes: Vec<usize>,
    pub buffers: Vec<Buffer>,
    /// The places at the start, which no id gets.
    reserved: usize,
    places: HashMap<usize, usize>,
    free: Vec<usize>,
}

impl Pool {
    pub fn new(stream: &dyn Stream, sizes: Vec<usize>, reserved: usize) -> Result<Self, StepError> {
        let buffers = sizes.iter().map(|size| stream.allocate(size * reserved)).collect::<Result<_, _>>()?;
        Ok(Self { sizes, buffers, reserved, places: HashMap::new(), free: Vec::new() })
    }

    /// The most entries that buffers of `largest` bytes can hold.
    pub fn most_entries(sizes: &[usize], reserved: usize, largest: usize) -> usize {
        sizes.iter().map(|size| (largest / size).saturating_sub(reserved)).min().unwrap_or(usize::MAX)
    }

    pub fn most(&self, largest: usize) -> usize {
        Self::most_entries(&self.sizes, self.reserved, largest)
    }

    pub fn entry_size(&self) -> usize {
        self.sizes.iter().sum()
    }

    pub fn used(&self) -> usize {
        self.places.len()
    }

    pub fn capacity(&self) -> usize {
        self.places.len() + self.free.len()
    }

    pub fn place(&self, id: usize) -> Option<usize> {
        self.places.get(&id).copied()
    }

    /// Gives the id a place, if it has none. The pool must have a free one.
    pub fn admit(&mut self, id: usize) {
        self.places.entry(id).or_insert_with(|| self.free.pop().expect("room was made"));
    }

    pub fn discard(&mut self, id: usize) {
        self.free.extend(self.places.remove(&id));
    }

    /// An id's bytes in each part's buffer.
    pub fn parts(&self, id: usize) -> impl Iterator<Item = Span<'_>> {
        self.parts_at(self.place(id).expect("an id is written before it is read"), 1)
    }

    fn parts_at(&self, place: usize, count: usize) -> impl Iterator<Item = Span<'_>> {
        self.buffers.iter().zip(&self.sizes).map(move |(buffer, &size)| buffer.span(place * size, count * size))
    }

    /// Neighbours are cleared together, since a long chunk has many pages and each has many parts.
    pub fn clear(&self, stream: &dyn Stream, ids: impl Iterator<Item = usize>) {
        let mut places: Vec<_> = ids.filter_map(|id| self.place(id)).collect();
        places.sort_unstable();
        let runs = places.chunk_by(|a, b| a + 1 == *b);
        runs.flat_map(|run| self.parts_at(run[0], run.len())).for_each(|span| stream.clear(span));
    }

    /// Moves the entries to new buffers, one at a time, so that it takes little more memory than the larger of the
    /// two sets. Places change only if they must to fit. If memory runs out, no entry is lost.
    pub fn resize(&mut self, stream: &dyn Stream, health: &Health, capacity: usize) -> Result<(), StepError> {
        assert!(capacity >= self.used());
        let (end, kept) = (self.reserved + capacity, self.reserved + capacity.min(self.capacity()));
        let (mut holes, mut moves): (Vec<_>, _) =
            (self.free.iter().copied().filter(|&place| place < kept).collect(), Vec::new());
        for (&id, &place) in self.places.iter().filter(|&(_, &place)| place >= end) {
            moves.push((id, place, holes.pop().expect("the entries fit")));
        }
        let mut outcome = Ok(());
        for (buffer, &size) in self.buffers.iter_mut().zip(&self.sizes) {
            let new = match stream.allocate(end * size) {
                Ok(new) => new,
                // Buffers that have grown so far merely have room to spare.
                Err(cause) if moves.is_empty() => {
                    outcome = Err(cause);
                    break;
                }
                Err(cause) => return Err(health.fail(cause)),
            };
            stream.copy(buffer.span(0, kept * size), new.span(0, kept * size));
            moves
                .iter()
                .for_each(|&(_, from, to)| stream.copy(buffer.span(from * size, size), new.span(to * size, size)));
            stream.finish()?;
            stream.free(std::mem::replace(buffer, new));
        }
        self.places.extend(moves.into_iter().map(|(id, _, to)| (id, to)));
        self.free = (kept..if outcome.is_ok() { end } else { kept }).rev().chain(holes).collect();
        outcome
    }
}
