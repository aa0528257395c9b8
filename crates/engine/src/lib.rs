//! Tokens in, tokens out: the `Engine` trait, and the native engine behind it.
//!
//! `native` has the scheduler, with continuous batching, chunked prefill and preemption. `cache` has the paged KV cache
//! and the radix prefix cache, `disk` their disk tier, and `draft` speculative decoding. `encoding` is the engine of
//! models that only read.
//!
//! Internal to Dewar: this API may change in any release.

mod cache;
pub mod disk;
pub mod draft;
mod encoding;
mod guide;
mod key;
mod logprobs;
mod memory_plan;
mod native;
mod outputs;
mod request;
mod sampling;

use std::sync::mpsc;

pub use dewar_program::{Image, ImageConfig, Task};
pub use encoding::EncoderEngine;
pub use guide::{Guidance, Guide};
pub use logprobs::TokenLogprobs;
pub use memory_plan::{MemoryPlan, Shortfall};
pub use native::{
    ENCODER_CACHE_IMAGES, IdleRelease, MAX_NUM_SEQS, Native, Options, PREFILL_ROWS, REPLY_ROWS, STEP_OUTPUTS,
    STEP_ROWS, Vision,
};
pub use request::{
    DraftCounts, EngineStats, Event, Failure, FailureKind, Finish, ModelLimits, Priority, Request, ValidationError,
};
pub use sampling::Sampling;

pub trait Engine: Send + Sync {
    fn limits(&self) -> ModelLimits;

    /// This must return without waiting for a step.
    fn stats(&self) -> EngineStats;

    /// Queues a request. Unless the sink closes first, its last event is `Finished` or `Failed`.
    fn submit(&self, request: Request, sink: Box<dyn Sink>) -> Result<(), ValidationError>;

    /// Gives the KV cache another budget, which holds at least one whole context and at most what it started with.
    /// Returns once it is within that.
    fn limit_cache(&self, _bytes: usize) {}

    /// Ends all requests, and returns once what they leave is on disk.
    fn stop(&self);
}

/// Receives a request's events. It must not block. Closing it cancels the request.
pub trait Sink: Send {
    fn send(&mut self, event: Event);
    fn is_closed(&self) -> bool;
}

/// Submits a request for a caller that can block. Dropping the events cancels it.
pub fn events(engine: &dyn Engine, request: Request) -> Result<mpsc::IntoIter<Event>, ValidationError> {
    receiver(engine, request).map(IntoIterator::into_iter)
}

/// Like `events`, for a caller that needs a timeout.
pub fn receiver(engine: &dyn Engine, request: Request) -> Result<mpsc::Receiver<Event>, ValidationError> {
    struct Channel {
        sender: mpsc::Sender<Event>,
        closed: bool,
    }
    impl Sink for Channel {
        fn send(&mut self, event: Event) {
            self.closed = self.sender.send(event).is_err();
        }
        fn is_closed(&self) -> bool {
            self.closed
        }
    }
    let (sender, receiver) = mpsc::channel();
    engine.submit(request, Box::new(Channel { sender, closed: false }))?;
    Ok(receiver)
}
