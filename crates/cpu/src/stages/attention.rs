//! Attention. The step's keys and values go to their pages first, so every row reads all keys in cache precision.

use std::ops::Range;

use dewar_kernels::{Grid, GridMut, MAX_QUERIES, attention_scratch_len, kv_head_len};
use dewar_program::{Attention, PAGE_TOKENS, Segment};

use super::{Context, Scratch};
use crate::frame::Var;
use crate::pool::Pool;

pub struct Attend {
    pub queries: Var,
    pub keys: Var,
    pub values: Var,
    pub out: Var,
    pub shape: Attention,
    /// Where this layer starts in a page.
    pub start: usize,
}

/// Queries of one segment that share a key head, counted row by row and then head by head.
struct Batch<'a> {
    first_row: usize,
    segment: &'a Segment<'a>,
    queries: Range<usize>,
}

impl Attend {
    pub fn page_len(shape: &Attention) -> usize {
        shape.kv_heads * kv_head_len(shape.head_dim)
    }

    fn in_page(&self, kv_head: usize) -> Range<usize> {
        let len = kv_head_len(self.shape.head_dim);
        self.start + kv_head * len..self.start + (kv_head + 1) * len
    }

    fn columns(&self, head: usize) -> Range<usize> {
        head * self.shape.head_dim..(head + 1) * self.shape.head_dim
    }

    pub fn run(&self, context: &Context, pool: &mut Pool<Scratch>) {
        let Attention { heads, kv_heads, .. } = self.shape;
        pool.run(kv_heads, |kv_head, _| self.store(context, kv_head));

        // Large batches read keys once for many queries, but each thread must have one.
        let size = (context.tokens.len() * heads).div_ceil(pool.threads()).clamp(1, MAX_QUERIES);
        let mut batches = Vec::new();
        for (first_row, segment) in context.step.placed() {
            let count = segment.tokens.len() * (heads / kv_heads);
            let batch = |first| Batch { first_row, segment, queries: first..count.min(first + size) };
            batches.extend((0..count).step_by(size).map(batch));
        }
        pool.run(kv_heads * batches.len(), |task, scratch| {
            self.attend(context, task / batches.len(), &batches[task % batches.len()], scratch);
        });
    }

    fn store(&self, context: &Context, kv_head: usize) {
        // SAFETY: earlier stages finished both.
        let [keys, values] = [self.keys, self.values].map(|var| unsafe { context.frame.read::<f32>(var) });
        for (first_row, segment) in context.step.placed() {
            for (row, position) in (first_row..).zip(segment.start..segment.end()) {
                let page = context.state.page(segment.pages[position / PAGE_TOKENS]);
                // SAFETY: this task alone has this head, in every page.
                let head = unsafe { page.write(self.in_page(kv_head)) };
                let [key, value] = [keys, values].map(|grid| &grid.row(row)[self.columns(kv_head)]);
                context.kernels.store_kv(key, value, position % PAGE_TOKENS, head);
            }
        }
    }

    fn attend(&self, context: &Context, kv_head: usize, batch: &Batch, scratch: &mut Scratch) {
        let (dim, group, count) = (self.shape.head_dim, self.shape.heads / self.shape.kv_heads, batch.queries.len());
        let locate = |query: usize| (batch.first_row + query / group, self.columns(kv_head * group + query % group));
        let [gathered, results, scratch] = scratch.take([count * dim, count * dim, attention_scratch_len(dim)]);
        // SAFETY: an earlier stage finished the queries.
        let queries = unsafe { context.frame.read::<f32>(self.queries) };
        let mut visible = [0; MAX_QUERIES];
        for ((query, gathered), visible) in batch.queries.clone().zip(gathered.chunks_mut(dim)).zip(&mut visible) {
            let (row, columns) = locate(query);
            gathered.copy_from_slice(&queries.row(row)[columns]);
            *visible = batch.segment.start + query / group + 1;
        }
        // SAFETY: all stores to the pages finished before these tasks began.
        let pages = |page: usize| unsafe { context.state.page(batch.segment.pages[page]).read(self.in_page(kv_head)) };
        context.kernels.attend(
            Grid::new(gathered, dim),
            &visible[..count],
            &pages,
            scratch,
            GridMut::new(results, dim),
        );
        for (query, result) in batch.queries.clone().zip(results.chunks(dim)) {
            let (row, columns) = locate(query);
            // SAFETY: each query belongs to one task.
            unsafe { context.frame.write(self.out, row..row + 1, columns) }.row(0).copy_from_slice(result);
        }
    }
}
