//! One step of continuous batching: builds a batch of prefill chunks, decode tokens and draft trees, runs it, and gives
//! each sequence its logits.

use dewar_program::{Executor, Segment, Step, StepError};

use super::batch::{Batcher, TokenDemand};
use super::scheduler::Clock;
use super::sequence::{Chunk, Sequence};
use crate::Priority;
use crate::cache::{BlockTable, KvCache};
use crate::draft::{DraftRequest, DraftTree, Drafting, MAX_DEPTH, Reply};
use crate::outputs::Outputs;

pub struct RunningSequence<'a> {
    pub sequence: &'a mut Sequence,
    pub table: &'a mut BlockTable,
    pub arrival: u64,
    pub urgency: Priority,
}

/// One sequence's rows in the step. With a draft tree, the chunk is its root.
struct Rows {
    chunk: Chunk,
    tokens: Vec<u32>,
    tree: Option<DraftTree>,
}

pub struct Stepper {
    pub batcher: Batcher,
    pub drafting: Drafting,
}

impl Stepper {
    pub fn step<'a>(&mut self, cache: &mut KvCache, batch: Vec<RunningSequence<'a>>, clock: &Clock) {
        let demands: Vec<_> = batch
            .iter()
            .map(|running| TokenDemand { priority: running.urgency, ..running.sequence.demand(running.arrival) })
            .collect();
        let chosen = batch.into_iter().zip(self.batcher.allot(&demands)).filter(|&(_, rows)| rows > 0);
        // Window pages are sure only for a sequence's least step.
        let chunk = |(running, rows): (RunningSequence<'a>, usize)| {
            let start = running.sequence.computed();
            (running.sequence.chunk(cache.reach(running.table, start + rows) - start), running)
        };
        let (chunks, mut batch): (Vec<_>, Vec<_>) = chosen.map(chunk).unzip();
        if batch.is_empty() {
            return;
        }
        let certain: usize = chunks.iter().map(|chunk| chunk.end - chunk.start).sum();
        let trees = self.draft(cache, &mut batch, certain, clock);
        let rows = |((running, chunk), tree): ((&RunningSequence, Chunk), Option<DraftTree>)| {
            let tokens = tree.as_ref().map_or(&running.sequence.tokens()[chunk.start..chunk.end], |tree| &tree.tokens);
            Rows { chunk, tokens: tokens.to_vec(), tree }
        };
        let rows: Vec<_> = batch.iter().zip(chunks).zip(trees).map(rows).collect();

        let began = clock();
        if let Err(error) = run(&mut *cache.executor, &mut batch, &rows, clock) {
            return batch.iter_mut().for_each(|running| running.sequence.fail(error.clone().into()));
        }
        let (total, elapsed) = (rows.iter().map(|rows| rows.tokens.len()).sum(), clock() - began);
        self.batcher.observe(total, elapsed);
        if certain == batch.len() {
            self.drafting.observe(total, elapsed);
        }

        for RunningSequence { sequence, table, .. } in
            batch.into_iter().filter(|running| !running.sequence.has_failed())
        {
            let checkpoint = sequence.take_checkpoint();
            let computed = &sequence.key_tokens()[..sequence.computed()];
            cache.publish(table, computed);
            cache.slide(table, &sequence.resume_points);
            if let Some(shared) = checkpoint {
                cache.checkpoint(table, computed, shared);
            }
            cache.queue_for_disk(table, sequence.tokens().len());
        }
    }

    /// The draft tree to verify for each sequence, beside the step's `certain` rows.
    fn draft(
        &mut self,
        cache: &mut KvCache,
        batch: &mut [RunningSequence],
        certain: usize,
        clock: &Clock,
    ) -> Vec<Option<DraftTree>> {
        if self.drafting.is_off() {
            return batch.iter().map(|_| None).collect();
        }
        // Draft tokens slow the whole step, so only the replies of the highest priority speculate.
        let best = batch
            .iter()
            .filter(|running| running.sequence.reply(running.arrival).is_some())
            .map(|running| running.urgency)
            .min();
        let forced = |running: &mut RunningSequence| {
            let drafts = best == Some(running.urgency) && running.sequence.room_for_draft_tokens() > 0;
            if drafts { running.sequence.forced_tokens() } else { Vec::new() }
        };
        let forced: Vec<_> = batch.iter_mut().map(forced).collect();
        let asks = batch.iter_mut().zip(&forced).map(
            |(RunningSequence { sequence, table, arrival, urgency }, forced_tokens)| {
                let reply = Reply { forced_tokens, ..sequence.reply(*arrival).filter(|_| best == Some(*urgency))? };
                let (len, wanted) = (reply.tokens.len(), sequence.room_for_draft_tokens().min(MAX_DEPTH));
                // If no further page can be allocated, the draft ends with the current one.
                let depth = cache.reach(table, len + wanted).saturating_sub(len);
                Some(DraftRequest {
                    reply,
                    depth,
                    pages: &table.pages,
                    window_pages: table.window_pages(),
                    slot: table.slot,
                    image_spans: sequence.image_spans(),
                })
            },
        );
        let asks: Vec<_> = asks.collect();
        self.drafting.choose(&asks, certain, self.batcher.timely_rows(), &mut *cache.executor, clock)
    }
}

fn run(
    executor: &mut dyn Executor,
    batch: &mut [RunningSequence],
    rows: &[Rows],
    clock: &Clock,
) -> Result<(), StepError> {
    // These are copied because the sequences are mutated while the step still borrows the spans.
    let image_spans: Vec<_> = batch.iter().map(|running| running.sequence.image_spans().to_vec()).collect();
    let (mut segments, mut sequences) = (Vec::new(), Vec::new());
    for ((RunningSequence { sequence, table, .. }, Rows { chunk, tokens, tree }), image_spans) in
        batch.iter_mut().zip(rows).zip(&image_spans)
    {
        let segment = match tree {
            Some(tree) => Segment::tree(tokens, &tree.parents, chunk.start, &table.pages, table.slot),
            None => Segment::chain(tokens, chunk.start, &table.pages, table.slot, chunk.outputs),
        };
        segments.push(Segment { image_spans, window_pages: table.window_pages(), ..segment });
        sequences.push(sequence);
    }
    let (step, mut last_accepted) = (Step { segments: &segments }, Vec::new());
    let are_enough = sequences
        .iter()
        .zip(&segments)
        .all(|(sequence, segment)| segment.outputs == 0 || sequence.can_use_shortlists());
    let mut outputs = Outputs::of(executor, None, step, are_enough.then_some(usize::MAX))?;
    let (now, mut first) = (clock(), 0);
    for ((sequence, segment), rows) in sequences.into_iter().zip(&segments).zip(rows) {
        match &rows.tree {
            Some(tree) => last_accepted.push(sequence.verify(tree, &mut outputs, first, now)),
            None => sequence.advance(rows.chunk, &mut outputs, first, now),
        }
        first += segment.outputs;
    }
    if last_accepted.is_empty() { Ok(()) } else { executor.commit(step, &last_accepted) }
}
