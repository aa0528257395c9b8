//! One sequence on an executor, from which steps can be run again and again at a given depth.

use std::time::{Duration, Instant};

use anyhow::Result;
use dewar_program::{Executor, PAGE_TOKENS, PageId, RecurrentSlot, Segment, StateId, Step};

/// Steps run in this slot, from a copy of the other.
pub const SLOT: RecurrentSlot = RecurrentSlot(1);
const KEPT: RecurrentSlot = RecurrentSlot(0);
/// The most tokens that are run beyond the depth.
pub const MOST_TOKENS: usize = 4096;

pub type Rows = Vec<Vec<f32>>;

pub struct Sequence<'a> {
    pub executor: &'a mut dyn Executor,
    pub pages: Vec<PageId>,
    pub depth: usize,
}

/// The first of the same random tokens, which every vocabulary here has.
pub fn tokens(count: usize) -> Vec<u32> {
    let mut rng = fastrand::Rng::with_seed(0);
    (0..count).map(|_| rng.u32(..512)).collect()
}

impl<'a> Sequence<'a> {
    /// One page is computed, and the rest of the context is copies of it. They cost as much to read as real ones.
    pub fn new(executor: &'a mut dyn Executor, depth: usize) -> Result<Self> {
        let pages: Vec<_> = (0..(depth + MOST_TOKENS).div_ceil(PAGE_TOKENS)).map(PageId).collect();
        executor.run(Step { segments: &[Segment::chain(&tokens(PAGE_TOKENS), 0, &pages, KEPT, 0)] })?;
        for &page in pages.iter().take(depth.div_ceil(PAGE_TOKENS)).skip(1) {
            [StateId::Page, StateId::WindowPage]
                .into_iter()
                .try_for_each(|id| executor.copy(id(pages[0]), id(page)))?;
        }
        let mut sequence = Self { executor, pages, depth };
        sequence.rewind().map(|()| sequence)
    }

    pub fn rewind(&mut self) -> Result<()> {
        Ok(self.executor.copy(StateId::Slot(KEPT), StateId::Slot(SLOT))?)
    }

    /// Runs a chain that starts `done` tokens beyond the depth, and returns the logits of its last `outputs`.
    pub fn chain(&mut self, done: usize, tokens: &[u32], outputs: usize) -> Result<Rows> {
        let segment = Segment::chain(tokens, self.depth + done, &self.pages, SLOT, outputs);
        Ok(self.executor.run(Step { segments: &[segment] })?.rows().map(<[f32]>::to_vec).collect())
    }

    /// Rewinds, and runs the usual tokens in these chunks. Returns all their logits.
    pub fn chunks(&mut self, chunks: &[usize]) -> Result<Rows> {
        self.rewind()?;
        let (tokens, mut rows) = (tokens(chunks.iter().sum()), Rows::new());
        for &len in chunks {
            rows.extend(self.chain(rows.len(), &tokens[rows.len()..][..len], len)?);
        }
        Ok(rows)
    }

    /// The seconds for `count` tokens in chunks, with the last `outputs` of each fetched as a reply's would be.
    pub fn time(&mut self, count: usize, [chunk, outputs]: [usize; 2]) -> Result<f64> {
        let (tokens, began) = (tokens(count), Instant::now());
        for (index, tokens) in tokens.chunks(chunk).enumerate() {
            let segments = [Segment::chain(tokens, self.depth + index * chunk, &self.pages, SLOT, outputs)];
            match self.executor.shortlister() {
                Some(shortlister) => {
                    drop(shortlister.run_shortlisted(None, Step { segments: &segments }, usize::MAX)?)
                }
                None => _ = self.executor.run(Step { segments: &segments })?,
            }
        }
        Ok(began.elapsed().as_secs_f64())
    }

    /// The best time of one step, which is run for a fifth of a second after a first run that compiles its kernels.
    pub fn best_time(&mut self, step @ [rows, _]: [usize; 2]) -> Result<f64> {
        let (mut best, began) = (self.time(rows, step)?, Instant::now());
        while began.elapsed() < Duration::from_millis(200) {
            best = best.min(self.time(rows, step)?);
        }
        Ok(best)
    }
}
