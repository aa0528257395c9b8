//! The native engine: a thread that feeds requests to an executor, one after another.

mod sequence;

use std::sync::mpsc;

use dewar_program::{Executor, PAGE_TOKENS, PageId, Segment, SlotId, Step};

use crate::{Capacity, Engine, Refusal, Request, Sink};
use sequence::Sequence;

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub capacity: Capacity,
    /// The most rows in one step.
    pub step_rows: usize,
}

impl Options {
    pub fn new(capacity: Capacity) -> Self {
        Self { capacity, step_rows: 256 }
    }
}

pub struct Native {
    capacity: Capacity,
    queue: mpsc::Sender<Sequence>,
}

impl Native {
    pub fn start(mut executor: Box<dyn Executor>, options: Options) -> std::io::Result<Self> {
        let (queue, waiting) = mpsc::channel::<Sequence>();
        let pages: Vec<_> = (0..options.capacity.context.div_ceil(PAGE_TOKENS)).map(PageId).collect();
        std::thread::Builder::new().name("dewar-engine".into()).spawn(move || {
            for mut sequence in waiting {
                while !sequence.is_over() {
                    let chunk = sequence.next_chunk(options.step_rows);
                    let tokens = &sequence.tokens()[chunk.start..chunk.end];
                    let segment =
                        Segment { tokens, start: chunk.start, pages: &pages, slot: SlotId(0), outputs: chunk.outputs };
                    match executor.run(Step { segments: &[segment] }) {
                        Ok(logits) => sequence.advance(chunk, logits.rows()),
                        Err(error) => sequence.fail(error.into()),
                    }
                }
            }
        })?;
        Ok(Self { capacity: options.capacity, queue })
    }
}

impl Engine for Native {
    fn capacity(&self) -> Capacity {
        self.capacity
    }

    fn submit(&self, request: Request, sink: Box<dyn Sink>) -> Result<(), Refusal> {
        self.capacity.check(&request)?;
        // If the thread is gone, the sequence is dropped and reports that itself.
        let _ = self.queue.send(Sequence::new(request, sink, self.capacity.context));
        Ok(())
    }
}
