//! Speculative decoding. Drafters guess how a reply goes on, and a step checks the guesses that are worth their rows.
//! A guess is accepted only if it is the very token that sampling picks, so no drafter can change an answer.

mod cost;
mod index;
mod lookup;
mod tree;

use std::time::Duration;

pub use lookup::Lookup;
pub(crate) use tree::Tree;

use cost::Cost;
use tree::Candidates;

/// The most guesses in a step, and the most in a row.
pub(crate) const DRAFT_ROWS: usize = 32;
pub(crate) const MAX_DEPTH: usize = 23;
/// Chances and costs are estimates, so guessing must promise this much more than not guessing.
const LEAST_GAIN: f64 = 1.03;

/// A reply in progress. Between two calls with one `id`, tokens are only appended.
#[derive(Clone, Copy)]
pub struct Reply<'a> {
    pub id: u64,
    /// Replies with different salts must learn nothing from each other.
    pub salt: [u8; 32],
    /// The prompt, then the reply so far.
    pub tokens: &'a [u32],
    pub prompt_len: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Guess {
    pub token: u32,
    /// That it is right, if the guesses before it are, and no likelier run has the right token in its place.
    pub chance: f64,
}

pub trait Drafter: Send {
    /// Runs of at most `depth` tokens that may come next, likeliest first.
    fn guess(&mut self, reply: Reply, depth: usize) -> Vec<Vec<Guess>>;
    /// The reply has ended, or has been suspended.
    fn finish(&mut self, reply: Reply);
}

/// The default has no drafters.
#[derive(Default)]
pub struct Drafting {
    drafters: Vec<Box<dyn Drafter>>,
    always: bool,
    cost: Cost,
}

impl Drafting {
    pub fn new(drafters: Vec<Box<dyn Drafter>>) -> Self {
        Self { drafters, ..Self::default() }
    }

    /// Checks at least the likeliest guess in every step, even where that does not pay.
    pub fn always(self) -> Self {
        Self { always: true, ..self }
    }

    pub(crate) fn is_off(&self) -> bool {
        self.drafters.is_empty()
    }

    /// For each reply and its depth, the tree to check. Together they have at most `most` guesses, and give the
    /// most expected tokens for the time that they and the step's `certain` rows will take.
    pub(crate) fn choose(
        &mut self,
        replies: &[Option<(Reply, usize)>],
        certain: usize,
        most: usize,
    ) -> Vec<Option<Tree>> {
        let mut gather = |&(reply, depth): &(Reply, usize)| {
            let mut candidates = Candidates::new(reply.tokens[reply.tokens.len() - 1]);
            let runs = self.drafters.iter_mut().flat_map(|drafter| drafter.guess(reply, depth));
            runs.for_each(|run| candidates.add(&run[..run.len().min(depth)]));
            candidates
        };
        let candidates: Vec<_> =
            replies.iter().map(|reply| reply.as_ref().filter(|(_, depth)| *depth > 0).map(&mut gather)).collect();

        // A guess is never likelier than its parent and comes after it, so a stable sort keeps trees whole.
        let lanes = candidates.iter().enumerate().filter_map(|(lane, candidates)| Some((lane, candidates.as_ref()?)));
        let mut ranked: Vec<_> = lanes
            .flat_map(|(lane, candidates)| candidates.guesses().map(move |(node, chance)| (lane, node, chance)))
            .collect();
        ranked.sort_by(|a, b| b.2.total_cmp(&a.2));
        let mut expected = replies.iter().flatten().count() as f64;
        let (mut count, mut best) = (0, if self.always { 0.0 } else { LEAST_GAIN * expected / self.cost.of(certain) });
        for (taken, &(_, _, chance)) in (1..=DRAFT_ROWS.min(most)).zip(&ranked) {
            expected += chance;
            let rate = expected / self.cost.of(certain + taken);
            if rate > best {
                (count, best) = (taken, rate);
            }
        }
        if self.cost.probes(count) {
            count = usize::from(self.always);
        }
        let tree = |(lane, candidates): (usize, &Option<Candidates>)| {
            let nodes: Vec<_> = ranked[..count].iter().filter(|guess| guess.0 == lane).map(|guess| guess.1).collect();
            candidates.as_ref().filter(|_| !nodes.is_empty()).map(|candidates| candidates.tree(&nodes))
        };
        candidates.iter().enumerate().map(tree).collect()
    }

    /// Learns from a step in which every row had logits.
    pub(crate) fn observe(&mut self, rows: usize, elapsed: Duration) {
        self.cost.observe(rows, elapsed);
    }

    pub(crate) fn finish(&mut self, reply: Reply) {
        self.drafters.iter_mut().for_each(|drafter| drafter.finish(reply));
    }
}
