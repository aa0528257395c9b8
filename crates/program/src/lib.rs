//! What models and executors agree on: the ops, the step, and the plain f32 executor that defines both.
//!
//! Internal to Dewar: this API may change in any release.

mod executor;
mod fingerprint;
mod op;
mod program;
pub mod reference;
mod step;

pub use executor::{Executor, Fill, Footprint, Snapshot, StateId, StepError};
pub use op::{Activation, Attention, Conv, DeltaRule, KeySharing, Linear, Norm, Op, Rope, Value};
pub use program::{Program, Shape};
pub use step::{Branch, Logits, PAGE_TOKENS, PageId, Segment, SlotId, Step};
