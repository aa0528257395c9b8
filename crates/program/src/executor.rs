//! The backend interface. The caller allocates the ids of KV pages and recurrent-state slots, and the executor owns
//! their bytes.

use crate::{Logits, PAGE_TOKENS, Program, StateId, Step};

/// The memory, in bytes, that an executor needs for a program: its weights, its scratch (compute buffers), and the size
/// of one KV page, of one recurrent-state slot and of one window page.
#[derive(Clone, Copy, Debug, Default)]
pub struct Footprint {
    pub weights: usize,
    pub scratch: usize,
    pub page: usize,
    /// Zero for a model without recurrent state.
    pub slot: usize,
    /// Zero for a model without a sliding window.
    pub window_page: usize,
    /// The tokens of the longest such window.
    pub window: usize,
    /// The most rows in a step.
    pub rows: usize,
}

impl Footprint {
    /// Of the state alone, given the size of each of its kinds.
    pub fn of_state(program: &Program, [page, slot, window_page]: [usize; 3], rows: usize) -> Self {
        Self { weights: 0, scratch: 0, page, slot, window_page, window: program.window(), rows }
    }

    /// Of a pipeline's parts together.
    pub fn joined(parts: impl IntoIterator<Item = Self>) -> Self {
        parts.into_iter().fold(Self::default(), |sum, part| Self {
            weights: sum.weights + part.weights,
            scratch: sum.scratch + part.scratch,
            page: sum.page + part.page,
            slot: sum.slot + part.slot,
            window_page: sum.window_page + part.window_page,
            window: sum.window.max(part.window),
            rows: sum.rows.max(part.rows),
        })
    }

    /// For each kind of state.
    pub fn sizes(self) -> [usize; 3] {
        [self.page, self.slot, self.window_page]
    }

    /// The most window pages that a sequence of `len` tokens holds at a time: its window, and the rows of a step.
    pub fn window_pages(self, len: usize) -> usize {
        let held = self.window.div_ceil(PAGE_TOKENS) + self.rows.div_ceil(PAGE_TOKENS) + 1;
        if self.window_page > 0 { held.min(len.div_ceil(PAGE_TOKENS)) } else { 0 }
    }

    /// The bytes of one sequence of `len` tokens.
    pub fn sequence(self, len: usize) -> usize {
        len.div_ceil(PAGE_TOKENS) * self.page + self.window_pages(len) * self.window_page + self.slot
    }

    /// Whether a sequence can resume only where the caches were told to keep its state.
    pub fn needs_checkpoints(self) -> bool {
        self.slot > 0 || self.window_page > 0
    }
}

/// The bytes of a KV page or a recurrent-state slot at the time of the export.
pub type Snapshot = Box<dyn AsRef<[u8]> + Send + Sync>;

/// Writes the bytes of the id with the given index.
pub type Fill<'a> = dyn Fn(usize, &mut [u8]) + Sync + 'a;

#[derive(Clone, Debug, thiserror::Error)]
pub enum StepError {
    #[error("out of memory: {0} more bytes could not be allocated; lower --max-memory")]
    OutOfMemory(usize),
    #[error("the GPU failed: {0}")]
    Device(String),
    #[error("{0}; start Dewar again once it is whole")]
    File(String),
    #[error("{0}; these packed weights will be made again for the next request")]
    Packed(String),
    #[error("this model's experts must be read from the disk, but {0}")]
    CannotStream(String),
}

/// The likeliest tokens of one row of logits.
#[derive(Clone, Debug)]
pub struct Shortlist {
    /// Every token whose logit is above `floor`, in no order. There are none if any logit is not finite.
    pub tokens: Vec<(u32, f32)>,
    pub floor: f32,
    /// The row's values after its logits.
    pub extra: Vec<f32>,
}

/// An executor whose logits are slow to fetch, and which can find the likeliest itself.
pub trait Shortlister {
    /// As `run`, or `run_pass` if there is a `pass`. A row's logits are at most its first `vocab_size` values.
    fn run_shortlisted(
        &mut self,
        pass: Option<usize>,
        step: Step,
        vocab_size: usize,
    ) -> Result<Vec<Shortlist>, StepError>;
    /// All of one row of the step that has just run.
    fn whole_row(&mut self, row: usize) -> Result<&[f32], StepError>;
}

/// A backend, which runs a program's forward pass on one device. It is batch-invariant: a row's results depend only on
/// its own sequence's tokens, never on how they were chunked into steps, on other segments, or on the thread count.
pub trait Executor: Send {
    fn run(&mut self, step: Step) -> Result<Logits<'_>, StepError>;
    /// After `run` has verified draft trees, writes each tree's accepted path to the state, as if it had run as a
    /// chain. `last_accepted` has the last accepted node of each tree.
    fn commit(&mut self, step: Step, last_accepted: &[usize]) -> Result<(), StepError>;
    /// Runs one of the program's passes. A drafter's segments are trees that are never committed, so no state changes.
    fn run_pass(&mut self, pass: usize, step: Step) -> Result<Logits<'_>, StepError>;
    fn shortlister(&mut self) -> Option<&mut dyn Shortlister> {
        None
    }

    /// Between two ids of one kind.
    fn copy(&mut self, from: StateId, to: StateId) -> Result<(), StepError>;
    /// Frees the memory behind an id.
    fn discard(&mut self, id: StateId);
    fn export(&self, id: StateId) -> Snapshot;
    /// Lets `fill` write each id's bytes, perhaps several at once.
    fn import(&mut self, ids: &[StateId], fill: &Fill) -> Result<(), StepError>;

    /// Succeeds if all that steps have read of the weights was sound. Otherwise they must be released and loaded again.
    fn check_weights(&self) -> Result<(), StepError> {
        Ok(())
    }

    /// Frees the weights and keeps the state. No step may run until `load_weights` is given the same program.
    fn release_weights(&mut self);
    fn load_weights(&mut self, program: &Program) -> Result<(), StepError>;
}
