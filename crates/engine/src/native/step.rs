//! Makes one step of the running sequences: chooses its rows, runs it, and hands out the results.

use dewar_program::{Executor, PAGE_TOKENS, Segment, Step, StepError};

use super::batch::{Batcher, Want};
use super::scheduler::Clock;
use super::sequence::{Chunk, Sequence};
use crate::Priority;
use crate::cache::{Cache, Hold};
use crate::draft::{Ask, Drafting, MAX_DEPTH, Tree};

pub struct Lane<'a> {
    pub sequence: &'a mut Sequence,
    pub hold: &'a mut Hold,
    pub arrival: u64,
    pub urgency: Priority,
}

/// A lane's rows. With a tree, the chunk is its root.
struct Rows {
    chunk: Chunk,
    tokens: Vec<u32>,
    tree: Option<Tree>,
}

pub struct Stepper {
    pub batcher: Batcher,
    pub drafting: Drafting,
}

impl Stepper {
    pub fn step(&mut self, cache: &mut Cache, lanes: Vec<Lane>, clock: &Clock) {
        let wants: Vec<_> =
            lanes.iter().map(|lane| Want { priority: lane.urgency, ..lane.sequence.want(lane.arrival) }).collect();
        let chosen = lanes.into_iter().zip(self.batcher.allot(&wants)).filter(|&(_, rows)| rows > 0);
        let (chunks, mut lanes): (Vec<_>, Vec<_>) =
            chosen.map(|(lane, rows)| (lane.sequence.chunk(rows), lane)).unzip();
        if lanes.is_empty() {
            return;
        }
        let certain: usize = chunks.iter().map(|chunk| chunk.end - chunk.start).sum();
        let trees = self.draft(cache, &mut lanes, certain, clock);
        let rows = |((lane, chunk), tree): ((&Lane, Chunk), Option<Tree>)| {
            let tokens = tree.as_ref().map_or(&lane.sequence.tokens()[chunk.start..chunk.end], |tree| &tree.tokens);
            Rows { chunk, tokens: tokens.to_vec(), tree }
        };
        let rows: Vec<_> = lanes.iter().zip(chunks).zip(trees).map(rows).collect();

        let began = clock();
        if let Err(error) = run(&mut *cache.executor, &mut lanes, &rows, clock) {
            return lanes.iter_mut().for_each(|lane| lane.sequence.fail(error.clone().into()));
        }
        let (total, elapsed) = (rows.iter().map(|rows| rows.tokens.len()).sum(), clock() - began);
        self.batcher.observe(total, elapsed);
        if certain == lanes.len() {
            self.drafting.observe(total, elapsed);
        }

        for Lane { sequence, hold, .. } in lanes.into_iter().filter(|lane| !lane.sequence.has_failed()) {
            let checkpoint = sequence.take_checkpoint();
            let computed = &sequence.names()[..sequence.computed()];
            cache.publish(hold, computed);
            if let Some(shared) = checkpoint {
                cache.checkpoint(hold, computed, shared);
            }
            cache.offer(hold, sequence.tokens().len());
        }
    }

    /// The guesses that are worth checking in each lane, beside the step's `certain` rows.
    fn draft(&mut self, cache: &mut Cache, lanes: &mut [Lane], certain: usize, clock: &Clock) -> Vec<Option<Tree>> {
        if self.drafting.is_off() {
            return lanes.iter().map(|_| None).collect();
        }
        // Guesses slow the whole step, so only the most urgent replies make them.
        let best =
            lanes.iter().filter(|lane| lane.sequence.reply(lane.arrival).is_some()).map(|lane| lane.urgency).min();
        let asks = lanes.iter_mut().map(|Lane { sequence, hold, arrival, urgency }| {
            let reply = sequence.reply(*arrival).filter(|_| best == Some(*urgency))?;
            let (len, wanted) = (reply.tokens.len(), sequence.room_for_guesses().min(MAX_DEPTH));
            // Without memory for another page, the guesses end with this one.
            cache.grow(hold, len + wanted);
            let depth = wanted.min(hold.pages.len() * PAGE_TOKENS - len);
            Some(Ask { reply, depth, pages: &hold.pages, slot: hold.slot, image_spans: sequence.image_spans() })
        });
        let asks: Vec<_> = asks.collect();
        self.drafting.choose(&asks, certain, self.batcher.timely_rows(), &mut *cache.executor, clock)
    }
}

fn run(executor: &mut dyn Executor, lanes: &mut [Lane], rows: &[Rows], clock: &Clock) -> Result<(), StepError> {
    // Copies, since the sequences change while the step is still needed.
    let image_spans: Vec<_> = lanes.iter().map(|lane| lane.sequence.image_spans().to_vec()).collect();
    let (mut segments, mut sequences) = (Vec::new(), Vec::new());
    for ((Lane { sequence, hold, .. }, Rows { chunk, tokens, tree }), image_spans) in
        lanes.iter_mut().zip(rows).zip(&image_spans)
    {
        let segment = match tree {
            Some(tree) => Segment::tree(tokens, &tree.parents, chunk.start, &hold.pages, hold.slot),
            None => Segment::chain(tokens, chunk.start, &hold.pages, hold.slot, chunk.outputs),
        };
        segments.push(Segment { image_spans, ..segment });
        sequences.push(sequence);
    }
    let (step, mut tips) = (Step { segments: &segments }, Vec::new());
    let mut logits = executor.run(step)?.rows();
    let now = clock();
    for ((sequence, segment), rows) in sequences.into_iter().zip(&segments).zip(rows) {
        let logits: Vec<_> = logits.by_ref().take(segment.outputs).collect();
        match &rows.tree {
            Some(tree) => tips.push(sequence.verify(tree, &logits, now)),
            None => sequence.advance(rows.chunk, &logits, now),
        }
    }
    drop(logits);
    if tips.is_empty() { Ok(()) } else { executor.commit(step, &tips) }
}
