//! Which experts are in memory, and which is to be read next and in whose place. It does no I/O.
//!
//! Slabs of one size form a *class*, whose memory comes in *chunks* with room for one token's experts of one layer.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use dewar_program::StepError;

use crate::memory::Memory;

/// What is left of an expert's score after one more token.
const DECAY: f32 = 0.99;
/// One to compute with, and one to read into.
const LEAST_CHUNKS: usize = 2;

/// Room for one slab.
#[derive(Clone)]
pub struct Place {
    pub chunk: Arc<Memory>,
    pub start: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Want {
    No,
    /// The next layer is expected to choose it.
    Ahead,
    Now,
}

struct Expert {
    class: usize,
    place: Option<Place>,
    is_reading: bool,
    want: Want,
    /// Its uses, of which the older count less.
    score: f32,
}

struct Class {
    slab_size: usize,
    slabs: usize,
    chunk_slabs: usize,
    chunks: Vec<Arc<Memory>>,
    free: Vec<Place>,
}

impl Class {
    fn all_of(sizes: &[usize], top_k: usize) -> Vec<Self> {
        let mut counts = BTreeMap::new();
        sizes.iter().for_each(|&size| *counts.entry(size).or_default() += 1);
        let class =
            |(slab_size, slabs)| Self { slab_size, slabs, chunk_slabs: top_k, chunks: Vec::new(), free: Vec::new() };
        counts.into_iter().map(class).collect()
    }

    fn chunk_size(&self) -> usize {
        self.chunk_slabs * self.slab_size
    }

    fn most_chunks(&self) -> usize {
        self.slabs.div_ceil(self.chunk_slabs)
    }

    fn least_chunks(&self) -> usize {
        self.most_chunks().min(LEAST_CHUNKS)
    }
}

/// The bytes without which slabs of these sizes cannot be streamed.
pub fn least_bytes(sizes: &[usize], top_k: usize) -> usize {
    Class::all_of(sizes, top_k).iter().map(|class| class.least_chunks() * class.chunk_size()).sum()
}

pub struct ExpertTable {
    experts: Vec<Expert>,
    classes: Vec<Class>,
    /// Wanted now, and not yet handed out.
    needed: Vec<usize>,
    /// Handed out, and being computed with.
    lent: Vec<usize>,
    ahead: VecDeque<usize>,
    pub reading: usize,
}

impl ExpertTable {
    pub fn new(sizes: &[usize], top_k: usize) -> Self {
        let classes = Class::all_of(sizes, top_k);
        let expert = |&size: &usize| {
            let class = classes.partition_point(|class| class.slab_size < size);
            Expert { class, place: None, is_reading: false, want: Want::No, score: 0.0 }
        };
        let experts = sizes.iter().map(expert).collect();
        Self { experts, classes, needed: Vec::new(), lent: Vec::new(), ahead: VecDeque::new(), reading: 0 }
    }

    /// The chunks that each class gets of `spare` bytes beyond the least: the same share of its slabs.
    fn shares(&self, spare: usize) -> Vec<usize> {
        let more = |class: &Class| class.most_chunks() - class.least_chunks();
        let wanted: usize = self.classes.iter().map(|class| more(class) * class.chunk_size()).sum();
        let share = |class| (more(class) as u128 * spare.min(wanted) as u128 / wanted.max(1) as u128) as usize;
        self.classes.iter().map(|class| class.least_chunks() + share(class)).collect()
    }

    pub fn must_shrink(&self, spare: usize) -> bool {
        self.classes.iter().zip(self.shares(spare)).any(|(class, chunks)| class.chunks.len() > chunks)
    }

    /// If it `must_shrink`, nothing may be being read.
    pub fn resize(&mut self, spare: usize) -> Result<(), StepError> {
        for (chunks, class) in self.shares(spare).into_iter().zip(&mut self.classes) {
            for chunk in class.chunks.drain(chunks.min(class.chunks.len())..) {
                let is_there = |place: &Place| Arc::ptr_eq(&place.chunk, &chunk);
                class.free.retain(|place| !is_there(place));
                self.experts.iter_mut().for_each(|expert| _ = expert.place.take_if(|place| is_there(place)));
            }
            while class.chunks.len() < chunks {
                let chunk = Arc::new(Memory::new(class.chunk_size())?);
                let places =
                    (0..class.chunk_slabs).map(|slab| Place { chunk: chunk.clone(), start: slab * class.slab_size });
                // The oldest chunks are filled first, since the newest are the first to go.
                class.free.splice(..0, places);
                class.chunks.push(chunk);
            }
        }
        Ok(())
    }

    pub fn age(&mut self, tokens: f32) {
        let factor = DECAY.powf(tokens);
        self.experts.iter_mut().for_each(|expert| expert.score *= factor);
    }

    /// Replaces all earlier wants. Each needed expert comes with what it adds to its score. Returns how many of them
    /// are in memory, or on their way.
    pub fn want(&mut self, needed: &[(usize, f32)], ahead: &[usize]) -> usize {
        let earlier = self.needed.drain(..).chain(self.lent.drain(..)).chain(self.ahead.drain(..));
        earlier.for_each(|expert| self.experts[expert].want = Want::No);
        ahead.iter().for_each(|&expert| self.experts[expert].want = Want::Ahead);
        self.ahead.extend(ahead);
        for &(index, uses) in needed {
            let expert = &mut self.experts[index];
            (expert.want, expert.score) = (Want::Now, expert.score + uses);
            self.needed.push(index);
        }
        self.needed.iter().filter(|&&expert| self.experts[expert].place.is_some()).count()
    }

    /// Takes back the experts that were lent.
    pub fn take_back(&mut self) {
        self.lent.drain(..).for_each(|expert| self.experts[expert].want = Want::No);
    }

    pub fn is_served(&self) -> bool {
        self.needed.is_empty()
    }

    /// The needed experts that are in memory. Their places stay theirs until they are taken back.
    pub fn lend(&mut self) -> Vec<(usize, Place)> {
        let experts = &self.experts;
        let ready =
            self.needed.extract_if(.., |&mut index| experts[index].place.is_some() && !experts[index].is_reading);
        self.lent.extend(ready);
        self.lent.iter().filter_map(|&index| Some((index, experts[index].place.clone()?))).collect()
    }

    /// The most urgent expert that a place can be found for. Guesses are read only while fewer than `most_reading`
    /// reads are under way, since they would hold up one that is needed.
    pub fn begin_read(&mut self, most_reading: usize) -> Option<(usize, Place)> {
        let is_absent = |index: &&usize| self.experts[**index].place.is_none();
        let guess = || self.ahead.iter().find(is_absent).filter(|_| self.reading < most_reading);
        let index = *self.needed.iter().find(is_absent).or_else(guess)?;
        let Expert { class, want, .. } = self.experts[index];
        let place = self.classes[class].free.pop().or_else(|| {
            let can_go = |other: &&mut Expert| {
                other.class == class && other.place.is_some() && !other.is_reading && other.want < want
            };
            let least_used = |a: &&mut Expert, b: &&mut Expert| a.want.cmp(&b.want).then(a.score.total_cmp(&b.score));
            self.experts.iter_mut().filter(can_go).min_by(least_used)?.place.take()
        })?;
        (self.experts[index].place, self.experts[index].is_reading) = (Some(place.clone()), true);
        self.reading += 1;
        Some((index, place))
    }

    pub fn end_read(&mut self, index: usize, has_succeeded: bool) {
        let expert = &mut self.experts[index];
        (expert.is_reading, self.reading) = (false, self.reading - 1);
        self.classes[expert.class].free.extend(expert.place.take_if(|_| !has_succeeded));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Serves one layer with reads that finish at once, and returns the experts that were read.
    fn serve(table: &mut ExpertTable, needed: &[usize], ahead: &[usize]) -> Vec<usize> {
        let (mut read, mut served) = (Vec::new(), Vec::new());
        table.want(&Vec::from_iter(needed.iter().map(|&expert| (expert, 1.0))), ahead);
        while !table.is_served() {
            while let Some((expert, _)) = table.begin_read(1) {
                table.end_read(expert, true);
                read.push(expert);
            }
            let lent = table.lend();
            assert!(!lent.is_empty(), "it is stuck");
            served.extend(lent.into_iter().map(|(expert, _)| expert));
            table.take_back();
        }
        served.sort_unstable();
        assert_eq!(served, needed);
        read
    }

    #[test]
    fn the_least_used_expert_makes_way_and_a_guess_is_read_last() {
        let mut table = ExpertTable::new(&[64; 10], 2);
        table.resize(0).unwrap();
        assert_eq!(serve(&mut table, &[0, 1], &[3, 2]), [0, 1, 3, 2]);
        assert_eq!(serve(&mut table, &[0, 1, 2], &[]), [0; 0]);
        assert_eq!(serve(&mut table, &[4], &[]), [4]);
        assert_eq!(serve(&mut table, &[0, 1, 2, 4], &[]), [0; 0]);
        // Old uses fade, so what was read last is then worth more.
        table.age(1000.0);
        assert_eq!([5, 5, 6, 7, 5, 6].map(|expert| serve(&mut table, &[expert], &[]).len()), [1, 0, 1, 1, 0, 0]);
    }

    #[test]
    fn any_layer_is_served_with_one_read_for_each_expert_in_any_memory() {
        let mut rng = fastrand::Rng::with_seed(1);
        let sizes = Vec::from_iter((0..60).map(|_| [64, 128, 512][rng.usize(..3)]));
        let mut table = ExpertTable::new(&sizes, 2);
        for _ in 0..500 {
            let spare = rng.usize(..6000);
            table.resize(spare).unwrap();
            let held: usize = table.classes.iter().map(|class| class.chunks.len() * class.chunk_size()).sum();
            assert!(held <= least_bytes(&sizes, 2) + spare);
            let (first, chance) = (20 * rng.usize(..2), rng.f32());
            let [needed, ahead] =
                [first, first + 20].map(|first| Vec::from_iter((first..first + 20).filter(|_| rng.f32() < chance)));
            let mut read = serve(&mut table, &needed, &ahead);
            read.retain(|expert| needed.contains(expert));
            assert!(read.is_sorted_by(|a, b| a < b), "{read:?}");
            let place = |expert: &Expert| expert.place.as_ref().map(|it| (Arc::as_ptr(&it.chunk), it.start));
            let places = Vec::from_iter(table.experts.iter().filter_map(place));
            assert_eq!(std::collections::HashSet::<_>::from_iter(&places).len(), places.len());
        }
    }
}
