//! The interface between models and executors: the graph of ops, the ragged batch, and the f32 reference executor.
//!
//! Internal to Dewar: this API may change in any release.

mod attach;
mod executor;
mod fingerprint;
mod image;
mod image_config;
mod lookahead;
mod op;
mod pipeline;
mod program;
pub mod reference;
mod split;
mod step;
mod task;
mod tower;

pub use attach::DraftStyle;
pub use executor::{Executor, Fill, Footprint, Shortlist, Shortlister, Snapshot, StepError};
pub use image::{Image, ImageSpan, ImageStyle};
pub use image_config::{Filter, ImageConfig, ImageMarkup, Sizing};
pub use op::{
    Activation, Attention, Conv, DeltaRule, DynamicConv, ExpertBiases, Experts, Function, Glu, Indexer, KeySharing,
    Linear, Lookup, MambaScan, Mask, Ngrams, Norm, Op, Reach, Rope, Routing, Scoring, Shape, Temperature, Value,
};
pub use pipeline::{Offload, Part, Pipeline, Pipelined};
pub use program::{PASS_OUTPUTS, Program, ShortHead};
pub use split::{ByteMatrix, SIGN_HASH, SecondDevice, SplitShape, StagedBlock, hadamard_rotate};
pub use step::{
    Branch, Logits, PAGE_TOKENS, PAGES, PageId, RecurrentSlot, SLOTS, STATE_KINDS, Segment, StateId, Step,
    WINDOW_PAGES, first_window_page,
};
pub use task::{Pooling, Task, TextEncoder};
pub use tower::{Encoder, Positions, Tower, TowerParts};
