//! Paged attention, with GQA, tree attention and sparse attention.
//!
//! A chain's keys and values go to their pages first, so every row reads all keys in cache precision. A draft tree's go
//! to copies of the last pages, one branch at a time, so a row finds its ancestors where a chain would have them.

use std::ops::Range;

use dewar_kernels::{
    AttentionJob, KV_PARTITIONS, MAX_QUERIES, MatrixView, MatrixViewMut, attention_scratch_len, partial_len,
    partitions_for, result_len,
};
use dewar_program::{Attention, Branch, Indexer, PAGE_TOKENS, Segment};

use super::{Context, Scratch, Store};
use crate::buffers::Var;
use crate::pool::Pool;

/// With more queries than this for each thread, dividing the queries is enough.
const FEW_QUERIES: usize = 8;

pub struct Attend {
    pub queries: Var,
    pub store: Store,
    pub sinks: Option<Vec<f32>>,
    pub top_blocks: Option<(Var, Indexer)>,
    pub out: Var,
}

/// Queries of one branch's new rows that share a key head, counted row by row and then head by head.
#[derive(Clone)]
struct Batch<'a> {
    kv_head: usize,
    first_row: usize,
    segment: &'a Segment<'a>,
    branch: &'a Branch,
    /// Counted from the root.
    queries: Range<usize>,
}

impl Attend {
    /// The most bytes that a thread needs to gather a row's selected keys and values.
    pub fn picked_size(&self) -> usize {
        let keys = self.top_blocks.map_or(0, |(_, indexer)| (indexer.budget + 1) * indexer.block);
        keys.div_ceil(PAGE_TOKENS) * self.store.head_len() * size_of::<u16>()
    }

    /// The most bytes that a step holds for each thread: partial results, and the kernel's scratch.
    pub fn partials_size(&self) -> usize {
        let Attention { head_dim, latent_start, .. } = self.store.shape;
        let scratch = attention_scratch_len(head_dim, latent_start.is_some());
        (self.few_queries() * KV_PARTITIONS * partial_len(head_dim) + scratch) * size_of::<f32>()
    }

    /// Each task that reads a latent cache must transpose it, so threads rather share out its keys than its queries.
    fn few_queries(&self) -> usize {
        if self.store.shape.latent_start.is_some() { 4 * FEW_QUERIES } else { FEW_QUERIES }
    }

    /// The most tasks that may share one query's keys, and the queries in a batch. Large batches read keys once for
    /// many queries, but each thread must have a task.
    fn division(&self, rows: usize, keys: usize, threads: usize) -> [usize; 2] {
        let (Attention { heads, mask, .. }, is_dense) = (self.store.shape, self.top_blocks.is_none());
        let shares_keys =
            threads > 1 && is_dense && mask.window.is_none() && rows * heads <= self.few_queries() * threads;
        let most_shares = if shares_keys { partitions_for(keys) } else { 1 };
        [most_shares, (rows * heads * most_shares).div_ceil(threads).clamp(1, MAX_QUERIES)]
    }

    /// How many tasks share each batch's keys. With two tasks for each thread, one that falls behind can be helped.
    fn shares(most_shares: usize, batches: usize, threads: usize) -> usize {
        most_shares.min((2 * threads).div_ceil(batches.max(1)))
    }

    pub fn loops(&self, keys: usize, threads: usize) -> Vec<(&'static str, usize)> {
        let (Attention { heads, kv_heads, .. }, [most_shares, size]) =
            (self.store.shape, self.division(1, keys, threads));
        let batches = kv_heads * (heads / kv_heads).div_ceil(size);
        let shares = Self::shares(most_shares, batches, threads);
        let merging = (shares > 1).then_some(("merging attention", heads));
        [("storing keys", kv_heads), ("attention", batches * shares)].into_iter().chain(merging).collect()
    }

    pub fn run(&self, context: &Context, pool: &mut Pool<Scratch>) {
        self.store.run(context, pool);
        let keys = context.step.segments.iter().map(|segment| segment.start + segment.tokens.len()).max().unwrap_or(0);
        let [most_shares, size] = self.division(context.tokens.len(), keys, pool.threads());
        let batches = self.batches(context, size);
        match Self::shares(most_shares, batches.len(), pool.threads()) {
            1 => pool.run(batches.len(), |task, scratch| self.attend(context, &batches[task], scratch)),
            shares => self.attend_in_shares(context, &batches, [shares, most_shares], pool),
        }
    }

    fn batches<'a>(&self, context: &Context<'a>, size: usize) -> Vec<Batch<'a>> {
        let Attention { heads, kv_heads, .. } = self.store.shape;
        let group = heads / kv_heads;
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
                    let batch =
                        |first| Batch { kv_head: 0, first_row, segment, branch, queries: first..end.min(first + size) };
                    batches.extend((rows.start * group..end).step_by(size).map(batch));
                }
            }
        }
        (0..kv_heads).flat_map(|kv_head| batches.iter().map(move |batch| Batch { kv_head, ..batch.clone() })).collect()
    }

    /// A query's row and head.
    fn locate(&self, batch: &Batch, query: usize) -> (usize, usize) {
        let group = self.store.shape.heads / self.store.shape.kv_heads;
        (batch.first_row + batch.branch.rows[query / group], batch.kv_head * group + query % group)
    }

    fn sink(&self, batch: &Batch, query: usize) -> f32 {
        self.sinks.as_ref().map_or(f32::NEG_INFINITY, |sinks| sinks[self.locate(batch, query).1])
    }

    /// # Safety
    ///
    /// Nothing else uses this query's output meanwhile.
    unsafe fn finish(&self, context: &Context, batch: &Batch, query: usize, result: &mut [f32]) {
        let (row, head) = self.locate(batch, query);
        // SAFETY: passed on to the caller.
        let mut out = unsafe { context.buffers.write(self.out, row..row + 1, self.store.columns(head)) };
        context.kernels.finish_attention(self.store.shape.latent_start, result, out.row(0));
    }

    fn attend(&self, context: &Context, batch: &Batch, scratch: &mut Scratch) {
        let (len, mut sinks) = (result_len(self.store.shape.head_dim), [0.0; MAX_QUERIES]);
        sinks.iter_mut().zip(batch.queries.clone()).for_each(|(sink, query)| *sink = self.sink(batch, query));
        self.with_job(context, batch, scratch, |job, scratch, results| {
            context.kernels.attend(job, &sinks[..batch.queries.len()], scratch, MatrixViewMut::new(results, len));
            for (query, result) in batch.queries.clone().zip(results.chunks_mut(len)) {
                // SAFETY: each query belongs to one task.
                unsafe { self.finish(context, batch, query, result) };
            }
        });
    }

    /// Flash decoding: tasks share out each batch's partitions of the keys, and a second loop merges their results.
    fn attend_in_shares(
        &self,
        context: &Context,
        batches: &[Batch],
        [shares, partitions]: [usize; 2],
        pool: &mut Pool<Scratch>,
    ) {
        let len = partial_len(self.store.shape.head_dim);
        let share = |share: usize| partitions * share / shares..partitions * (share + 1) / shares;
        let partials = pool.map(batches.len() * shares, |task, scratch| {
            let (batch, partitions) = (&batches[task / shares], share(task % shares));
            let mut results = vec![0.0; batch.queries.len() * partitions.len() * len];
            self.with_job(context, batch, scratch, |job, scratch, _| {
                context.kernels.attend_partitions(job, partitions, scratch, &mut results);
            });
            results
        });
        let queries: Vec<_> = batches
            .iter()
            .enumerate()
            .flat_map(|(at, batch)| batch.queries.clone().map(move |query| (at, query)))
            .collect();
        pool.run(queries.len(), |task, scratch| {
            let ((at, query), batch) = (queries[task], &batches[queries[task].0]);
            let own = partials[at * shares..][..shares].iter().flat_map(|results| {
                let len_of_query = results.len() / batch.queries.len();
                results[(query - batch.queries.start) * len_of_query..][..len_of_query].chunks(len)
            });
            let [result] = scratch.rows.take([result_len(self.store.shape.head_dim)]);
            context.kernels.merge_partitions(self.sink(batch, query), own, result);
            // SAFETY: each query belongs to one task.
            unsafe { self.finish(context, batch, query, result) };
        });
    }

    /// Gathers a batch's queries and pages. `attend` also gets the kernel's scratch, and room for the results.
    fn with_job(
        &self,
        context: &Context,
        batch: &Batch,
        scratch: &mut Scratch,
        attend: impl FnOnce(AttentionJob, &mut [f32], &mut [f32]),
    ) {
        let &Batch { kv_head, first_row, segment, branch, .. } = batch;
        let (store, shape) = (&self.store, self.store.shape);
        let (dim, group, count) = (shape.head_dim, shape.heads / shape.kv_heads, batch.queries.len());
        // SAFETY: all stores to the pages finished before these tasks began.
        let stored = |page: usize| unsafe {
            context.state.get(segment.page_at(store.kind, page * PAGE_TOKENS)).read(store.in_page(kv_head))
        };

        let (head_len, first_copy) = (store.head_len(), segment.start / PAGE_TOKENS);
        let visible_range = |query: usize| {
            let position = segment.start + query / group;
            shape.mask.visible(position, segment.start..segment.start + branch.rows.len(), segment.image_end(position))
        };
        let copied_rows =
            if segment.parents.is_some() { visible_range(batch.queries.end - 1).end - segment.start } else { 0 };
        let copies = if copied_rows > 0 { (segment.start + copied_rows).div_ceil(PAGE_TOKENS) - first_copy } else { 0 };
        let runs: Option<Vec<_>> = self.top_blocks.and_then(|(top_blocks, indexer)| {
            // SAFETY: the indexer's stage has finished.
            let top_blocks = unsafe { context.buffers.read_row(top_blocks, self.locate(batch, batch.queries.start).0) };
            Some(indexer.visible(segment.start + batch.queries.start / group, top_blocks)?.collect())
        });
        let picked_keys: usize = runs.iter().flatten().map(Range::len).sum();
        let [gathered, results, scratch, copied, picked] = scratch.rows.take([
            count * dim,
            count * result_len(dim),
            attention_scratch_len(dim, shape.latent_start.is_some()),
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
        let mut visible = [const { 0..0 }; MAX_QUERIES];
        for (index, (query, gathered)) in batch.queries.clone().zip(gathered.chunks_mut(dim)).enumerate() {
            let (row, head) = self.locate(batch, query);
            gathered.copy_from_slice(&queries.row(row)[store.columns(head)]);
            visible[index] = if runs.is_some() { 0..picked_keys } else { visible_range(query) };
        }
        let queries = MatrixView::new(gathered, dim);
        let latent_start = shape.latent_start;
        attend(
            AttentionJob { queries, dim, latent_start, visible: &visible[..count], pages: &pages },
            scratch,
            results,
        );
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
