//! The sparse-attention indexer, which selects each query's top-k blocks. A page holds, in f32, the key of each block
//! that ends in it.

use std::ops::Range;

use dewar_program::{Indexer, PAGE_TOKENS, Segment, StateId};

use super::{Context, Scratch};
use crate::buffers::Var;
use crate::pool::Pool;

pub struct SelectBlocks {
    pub queries: Var,
    pub keys: Var,
    pub out: Var,
    pub indexer: Indexer,
    /// Where this layer starts in a page, in 16-bit words.
    pub start: usize,
}

impl SelectBlocks {
    /// In 16-bit words, and whole cache lines.
    pub fn page_len(indexer: &Indexer) -> usize {
        (2 * PAGE_TOKENS / indexer.block * indexer.dim).next_multiple_of(32)
    }

    /// The page in which a block ends, and the floats there of its key and of the `count - 1` after it.
    fn place(&self, block: usize, count: usize) -> (usize, Range<usize>) {
        let last = self.indexer.positions(block).end - 1;
        let start = self.start / 2 + last % PAGE_TOKENS / self.indexer.block * self.indexer.dim;
        (last / PAGE_TOKENS, start..start + count * self.indexer.dim)
    }

    /// The blocks that end before a position.
    fn blocks_before(&self, position: usize) -> usize {
        position.saturating_sub(self.indexer.skipped) / self.indexer.block
    }

    /// Writes the chains' keys to their pages.
    pub fn store(&self, context: &Context) {
        for (first_row, segment) in context.step.placed() {
            for block in self.blocks_before(segment.start)..self.blocks_before(segment.end()) {
                let (page, place) = self.place(block, 1);
                let row = first_row + self.indexer.positions(block).end - 1 - segment.start;
                // SAFETY: no task is running.
                unsafe {
                    context
                        .state
                        .get(StateId::Page(segment.pages[page]))
                        .write::<f32>(place)
                        .copy_from_slice(context.buffers.read_row(self.keys, row))
                };
            }
        }
    }

    pub fn run(&self, context: &Context, pool: &mut Pool<Scratch>) {
        self.store(context);
        let rows = context
            .step
            .placed()
            .flat_map(|(first, segment)| (0..segment.tokens.len()).map(move |row| (first, segment, row)));
        let rows: Vec<_> = rows.collect();
        pool.run(rows.len(), |task, scratch| self.select_blocks(context, rows[task], scratch));
    }

    fn select_blocks(
        &self,
        context: &Context,
        (first_row, segment, row): (usize, &Segment, usize),
        scratch: &mut Scratch,
    ) {
        let Context { kernels, buffers, .. } = *context;
        // SAFETY: this task alone has the row, and an earlier stage finished the queries.
        let (query, out) =
            unsafe { (buffers.read_row(self.queries, first_row + row), buffers.write_row(self.out, first_row + row)) };
        let Some(blocks) = self.indexer.candidates(segment.position(row)) else { return out.fill(0.0) };
        let ([scores], stored) = (scratch.rows.take([blocks]), blocks.min(self.blocks_before(segment.end())));
        let mut block = 0;
        while block < stored {
            let page = self.place(block, 1).0;
            let end = stored.min(self.blocks_before((page + 1) * PAGE_TOKENS));
            // SAFETY: all stores to the pages finished before these tasks began.
            let keys =
                unsafe { context.state.get(StateId::Page(segment.pages[page])).read(self.place(block, end - block).1) };
            kernels.score_keys(query, keys, &mut scores[block..end]);
            block = end;
        }
        // A tree's own keys are in no page.
        for block in stored..blocks {
            let ancestor = segment.path(row)[self.indexer.positions(block).end - 1 - segment.start];
            // SAFETY: an earlier stage finished the keys.
            kernels.score_keys(
                query,
                unsafe { buffers.read_row(self.keys, first_row + ancestor) },
                &mut scores[block..=block],
            );
        }
        self.indexer.select_blocks(scores, out);
    }
}
