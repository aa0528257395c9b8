//! Speculative decoding. Drafters guess how a reply goes on, and a step checks the guesses that are worth their rows.
//! A guess is accepted only if it is the very token that sampling picks, so no drafter can change an answer.

mod acceptance;
mod chooser;
mod cost;
mod neural;
mod ngram_index;
mod prompt_lookup;
mod tree;

use dewar_program::{Executor, ImageSpan, PageId, RecurrentSlot, StepError};

pub use chooser::Drafting;
pub use neural::Neural;
pub use prompt_lookup::Lookup;
pub(crate) use tree::DraftTree;

use crate::Sampling;

/// The most guesses in a step, and the most in a row.
pub(crate) const DRAFT_ROWS: usize = 32;
pub(crate) const MAX_DEPTH: usize = 23;

/// A reply in progress. Between two calls with one `id`, tokens are only appended.
#[derive(Clone, Copy)]
pub struct Reply<'a> {
    pub id: u64,
    /// Replies with different salts must see nothing of each other's text.
    pub salt: [u8; 32],
    /// The prompt, then the reply so far.
    pub tokens: &'a [u32],
    pub prompt_len: usize,
    pub sampling: Sampling,
}

/// A reply that has use for runs of `depth` guesses, with the state of all its tokens but the last.
#[derive(Clone, Copy)]
pub struct Ask<'a> {
    pub reply: Reply<'a>,
    pub depth: usize,
    pub pages: &'a [PageId],
    pub slot: RecurrentSlot,
    pub image_spans: &'a [ImageSpan],
}

#[derive(Clone, Copy, Debug)]
pub struct DraftToken {
    pub token: u32,
    /// That it is right, if the guesses before it are, and no likelier run has the right token in its place.
    pub chance: f64,
}

pub trait Drafter: Send {
    /// Runs of at most `depth` tokens that may come next, likeliest first.
    fn guess(&mut self, reply: Reply, depth: usize) -> Vec<Vec<DraftToken>>;
    /// The reply has ended, or has been suspended.
    fn finish(&mut self, reply: Reply);
    /// Forgets every reply.
    fn reset(&mut self) {}

    /// The run that `guess` would probably give after one more `think`, with any token for those not yet known.
    /// `None` if thinking would add nothing.
    fn forecast(&self, _reply: Reply, _depth: usize) -> Option<Vec<DraftToken>> {
        None
    }

    /// Does a round of costly work, for replies that have a forecast.
    fn think(&mut self, _asks: &[Ask], _executor: &mut dyn Executor) -> Result<(), StepError> {
        Ok(())
    }
}
