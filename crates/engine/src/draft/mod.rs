//! Tree speculative decoding. Drafters propose draft tokens, and a step verifies those that are worth their rows. A
//! draft token is accepted only if it equals the token that sampling picks, so no drafter can change an answer.

mod acceptance;
mod chooser;
mod cost;
mod forced_text;
mod history;
mod neural;
mod ngram_index;
mod prompt_lookup;
mod tree;

use dewar_program::{Executor, ImageSpan, PageId, RecurrentSlot, StepError};

pub use chooser::Drafting;
pub use forced_text::ForcedText;
pub use neural::Neural;
pub use prompt_lookup::PromptLookup;
pub(crate) use tree::DraftTree;

use crate::Sampling;

/// The most draft tokens in a step, and the greatest depth of a draft tree.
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
    /// The likely tokens of the text that its grammar forces next.
    pub forced_tokens: &'a [u32],
}

/// A request for runs of up to `depth` draft tokens. The pages and the recurrent-state slot cover all of the reply's
/// tokens but the last.
#[derive(Clone, Copy)]
pub struct DraftRequest<'a> {
    pub reply: Reply<'a>,
    pub depth: usize,
    pub pages: &'a [PageId],
    pub window_pages: &'a [PageId],
    pub slot: RecurrentSlot,
    pub image_spans: &'a [ImageSpan],
}

#[derive(Clone, Copy, Debug)]
pub struct DraftToken {
    pub token: u32,
    /// The probability of acceptance, given that the tokens before it are accepted and no likelier run is right at this
    /// position.
    pub chance: f64,
}

pub trait Drafter: Send {
    /// Proposes runs of at most `depth` draft tokens, likeliest first. It is cheap, and runs no model.
    fn propose(&mut self, reply: Reply, depth: usize) -> Vec<Vec<DraftToken>>;
    /// The reply has ended, or has been preempted.
    fn finish(&mut self, reply: Reply);
    /// Forgets every reply.
    fn reset(&mut self) {}

    /// An estimate of the best run after one more round of `draft_round`, with placeholders for unknown tokens. It is `None`
    /// if another round would add nothing.
    fn forecast(&self, _reply: Reply, _depth: usize) -> Option<Vec<DraftToken>> {
        None
    }

    /// Runs one round of the draft model, for replies that have a forecast.
    fn draft_round(&mut self, _asks: &[DraftRequest], _executor: &mut dyn Executor) -> Result<(), StepError> {
        Ok(())
    }
}
