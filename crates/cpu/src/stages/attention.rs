//! Paged attention, with GQA, tree attention and sparse attention.
//!
//! A chain's keys and values go to their pages first, so every row reads all keys in cache precision. A draft tree's go
//! to copies of the last pages, one branch at a time, so a row finds its ancestors where a chain would have them.

use std::ops::Range;

use dewar_kernels::{KvDtype, MAX_QUERIES, MatrixView, MatrixViewMut, attention_scratch_len};
use dewar_program::{Attention, Branch, Indexer, PAGE_TOKENS, Segment};

use super::{Context, Scratch};
use crate::buffers::Var;
use crate::pool::Pool;

/// The part of attention that writes to the KV cache.
pub struct Store {
    pub keys: Var,
    pub values: Var,
    pub shape: Attention,
    pub kv_dtype: KvDtype,
    /// Where this layer starts in a page.
    pub start: usize,
}

pub struct Attend {
    pub queries: Var,
    pub store: Store,
    pub sinks: Option<Vec<f32>>,
    pub top_blocks: Option<(Var, Indexer)>,
    pub out: Var,
}

/// Queries of one branch's new rows that share a key head, counted row by row and then head by head.
struct Batch<'a> {
    first_row: usize,
    segment: &'a Segment<'a>,
    branch: &'a Branch,
    /// Counted from the root.
    queries: Range<usize>,
}

impl Store {
    pub fn head_len(&self) -> usize {
        self.kv_dtype.head_len(self.shape.head_dim)
    }

    fn in_page(&self, kv_head: usize) -> Range<usize> {
        let len = self.head_len();
        self.start + kv_head * len..self.start + (kv_head + 1) * len
    }

    fn columns(&self, head: usize) -> Range<usize> {
        head * self.shape.head_dim..(head + 1) * self.shape.head_dim
    }

    /// Writes the chains' keys and values to their pages.
    pub fn run(&self, context: &Context, pool: &mut Pool<Scratch>) {
        pool.run(self.shape.kv_heads, |kv_head, _| {
            for (first_row, segment) in context.step.placed() {
                for (row, position) in (first_row..).zip(segment.start..segment.end()) {
                    let page = context.state.page(segment.pages[position / PAGE_TOKENS]);
                    // SAFETY: this task alone has this head, in every page.
                    self.store_row(context, kv_head, row, position, unsafe { page.write(self.in_page(kv_head)) });
                }
            }
        });
    }

    fn store_row(&self, context: &Context, kv_head: usize, row: usize, position: usize, head: &mut [u16]) {
        // SAFETY: earlier stages finished both.
        let [key, value] = [self.keys, self.values].map(|var| unsafe { context.buffers.read_row::<f32>(var, row) });
        context.kernels.store_kv(
            &key[self.columns(kv_head)],
            &value[self.columns(kv_head)],
            position % PAGE_TOKENS,
            head,
        );
    }
}

impl Attend {
    /// The most bytes that a thread needs to gather a row's selected keys and values.
    pub fn picked_size(&self) -> usize {
        let keys = self.top_blocks.map_or(0, |(_, indexer)| (indexer.budget + 1) * indexer.block);
        keys.div_ceil(PAGE_TOKENS) * self.store.head_len() * size_of::<u16>()
    }

    pub fn run(&self, context: &Context, pool: &mut Pool<Scratch>) {
        let Attention { heads, kv_heads, .. } = self.store.shape;
        self.store.run(context, pool);

        // Large batches read keys once for many queries, but each thread must have one.
        let (size, group) =
            ((context.tokens.len() * heads).div_ceil(pool.threads()).clamp(1, MAX_QUERIES), heads / kv_heads);
        let mut batches = Vec::new();
        for ((first_row, segment), branches) in context.step.placed().zip(context.branches) {
            for branch in branches {
                // A row with sparse attention has its own set of keys, so it is batched alone.
                let (first_new, rows) = (branch.rows.len() - branch.new, branch.rows.len());
                let sparse = (first_new..rows).find(|row| {
                    self.top_blocks.is_some_and(|(_, indexer)| indexer.candidates(segment.start + row).is_some())
                });
                let sparse = sparse.unwrap_or(rows);
                for rows in std::iter::once(first_new..sparse).chain((sparse..rows).map(|row| row..row + 1)) {
                    let end = rows.end * group;
                    let batch = |first| Batch { first_row, segment, branch, queries: first..end.min(first + size) };
                    batches.extend((rows.start * group..end).step_by(size).map(batch));
                }
            }
        }
        pool.run(kv_heads * batches.len(), |task, scratch| {
            self.attend(context, task / batches.len(), &batches[task % batches.len()], scratch);
        });
    }

    fn attend(&self, context: &Context, kv_head: usize, batch: &Batch, scratch: &mut Scratch) {
        let &Batch { first_row, segment, branch, .. } = batch;
        let (store, shape) = (&self.store, self.store.shape);
        let (dim, group, count) = (shape.head_dim, shape.heads / shape.kv_heads, batch.queries.len());
        let locate =
            |query: usize| (first_row + branch.rows[query / group], store.columns(kv_head * group + query % group));
        // SAFETY: all stores to the pages finished before these tasks began.
        let stored = |page: usize| unsafe { context.state.page(segment.pages[page]).read(store.in_page(kv_head)) };

        let (head_len, first_copy) = (store.head_len(), segment.start / PAGE_TOKENS);
        let visible_range =
            |query: usize| shape.mask.visible(segment.start + query / group, segment.start + branch.rows.len());
        let copied_rows =
            if segment.parents.is_some() { visible_range(batch.queries.end - 1).end - segment.start } else { 0 };
        let copies = if copied_rows > 0 { (segment.start + copied_rows).div_ceil(PAGE_TOKENS) - first_copy } else { 0 };
        let runs: Option<Vec<_>> = self.top_blocks.and_then(|(top_blocks, indexer)| {
            // SAFETY: the indexer's stage has finished.
            let top_blocks = unsafe { context.buffers.read_row(top_blocks, locate(batch.queries.start).0) };
            Some(indexer.visible(segment.start + batch.queries.start / group, top_blocks)?.collect())
        });
        let picked_keys: usize = runs.iter().flatten().map(Range::len).sum();
        let [gathered, results, scratch, copied, picked] = scratch.rows.take([
            count * dim,
            count * dim,
            attention_scratch_len(dim),
            copies * head_len / 2,
            picked_keys.div_ceil(PAGE_TOKENS) * head_len / 2,
        ]);
        // An unwritten scale is still multiplied by a weight of zero, so stale bytes that read as NaN are cleared.
        [&mut *copied, &mut *picked]
            .into_iter()
            .for_each(|pages| pages.rchunks_mut(head_len / 2).take(1).for_each(|last| last.fill(0.0)));
        let copied: &mut [u16] = bytemuck::cast_slice_mut(copied);
        if copies > 0 && !segment.start.is_multiple_of(PAGE_TOKENS) {
            copied[..head_len].copy_from_slice(stored(first_copy));
        }
        for (position, row) in (segment.start..).zip(&branch.rows[..copied_rows]) {
            let head = &mut copied[(position / PAGE_TOKENS - first_copy) * head_len..][..head_len];
            store.store_row(context, kv_head, first_row + row, position, head);
        }
        let copied = &*copied;
        let pages = |page: usize| match page.checked_sub(first_copy).filter(|_| copies > 0) {
            Some(copy) => &copied[copy * head_len..][..head_len],
            None => stored(page),
        };
        let picked = gather_kv(store, runs.iter().flatten(), &pages, bytemuck::cast_slice_mut(picked));
        let pages = |page: usize| if runs.is_some() { &picked[page * head_len..][..head_len] } else { pages(page) };

        // SAFETY: an earlier stage finished the queries.
        let queries = unsafe { context.buffers.read::<f32>(self.queries) };
        let (mut visible, mut sinks) = ([const { 0..0 }; MAX_QUERIES], [f32::NEG_INFINITY; MAX_QUERIES]);
        for (index, (query, gathered)) in batch.queries.clone().zip(gathered.chunks_mut(dim)).enumerate() {
            let (row, columns) = locate(query);
            gathered.copy_from_slice(&queries.row(row)[columns]);
            visible[index] = if runs.is_some() { 0..picked_keys } else { visible_range(query) };
            sinks[index] = self.sinks.as_ref().map_or(sinks[index], |sinks| sinks[kv_head * group + query % group]);
        }
        context.kernels.attend(
            MatrixView::new(gathered, dim),
            &visible[..count],
            &sinks[..count],
            &pages,
            scratch,
            MatrixViewMut::new(results, dim),
        );
        for (query, result) in batch.queries.clone().zip(results.chunks(dim)) {
            let (row, columns) = locate(query);
            // SAFETY: each query belongs to one task.
            unsafe { context.buffers.write(self.out, row..row + 1, columns) }.row(0).copy_from_slice(result);
        }
    }
}

/// Gathers the keys and values of the selected positions into contiguous scratch pages.
fn gather_kv<'a, 'b>(
    store: &Store,
    runs: impl Iterator<Item = &'b Range<usize>>,
    pages: &dyn Fn(usize) -> &'b [u16],
    out: &'a mut [u16],
) -> &'a [u16] {
    let (head_len, mut done) = (store.head_len(), 0);
    for mut run in runs.cloned() {
        while !run.is_empty() {
            let (from, at) = (run.start % PAGE_TOKENS, done % PAGE_TOKENS);
            let count = run.len().min(PAGE_TOKENS - from.max(at));
            let to = &mut out[done / PAGE_TOKENS * head_len..][..head_len];
            store.kv_dtype.copy(store.shape.head_dim, (pages(run.start / PAGE_TOKENS), from..from + count), to, at);
            (run.start, done) = (run.start + count, done + count);
        }
    }
    out
}
