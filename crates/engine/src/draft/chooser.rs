//! Adaptive speculative decoding. It decides how many rounds each drafter runs, and which draft tokens a step verifies,
//! so as to get the most expected tokens per second.

use std::time::{Duration, Instant};

use dewar_program::Executor;

use super::cost::Cost;
use super::tree::Candidates;
use super::{DRAFT_ROWS, DraftRequest, DraftTree, Drafter, Reply};

/// Acceptance rates and costs are estimates, so speculation must promise this speedup over plain decoding.
const LEAST_GAIN: f64 = 1.03;
/// A drafter that stopped paying off is retried with this share of the time.
const RETRY_SHARE: f64 = 0.01;
/// The smoothing factor of the moving average of a drafter's price.
const PRICE_RATE: f64 = 0.2;
const MAX_FIRST_PRICE: f64 = 2.0;

struct Source {
    drafter: Box<dyn Drafter>,
    /// The cost of one drafting round for one reply, relative to a step of one row.
    price: Option<f64>,
    /// The steps since its last drafting round.
    idle_steps: usize,
}

/// The default has no drafters.
#[derive(Default)]
pub struct Drafting {
    sources: Vec<Source>,
    always: bool,
    cost: Cost,
    /// The seconds that a step of one row takes at present.
    pace: Option<f64>,
}

/// A step's rows and replies without speculation, and the most draft tokens that may be added.
#[derive(Clone, Copy)]
struct StepBudget {
    rows: usize,
    replies: usize,
    max_draft_tokens: usize,
}

/// Draft tokens as (reply, node, probability), likeliest first. Verifying the first `count` gives `rate` expected
/// tokens per unit of cost.
struct Selection {
    ranked: Vec<(usize, usize, f64)>,
    count: usize,
    rate: f64,
}

impl Drafting {
    /// Cheap drafters must come first, since a costly one runs only where it improves enough on them.
    pub fn new(drafters: Vec<Box<dyn Drafter>>) -> Self {
        let sources = drafters.into_iter().map(|drafter| Source { drafter, price: None, idle_steps: 0 }).collect();
        Self { sources, ..Self::default() }
    }

    /// Runs every drafter and verifies at least one draft token in every step, even where that does not pay.
    pub fn always(self) -> Self {
        Self { always: true, ..self }
    }

    pub(crate) fn is_off(&self) -> bool {
        self.sources.is_empty()
    }

    /// The draft tree to verify for each sequence of the batch. Together they add at most `max_draft_tokens` to the
    /// step's other `rows`.
    pub(crate) fn choose(
        &mut self,
        batch: &[Option<DraftRequest>],
        rows: usize,
        max_draft_tokens: usize,
        executor: &mut dyn Executor,
        clock: &dyn Fn() -> Instant,
    ) -> Vec<Option<DraftTree>> {
        let budget = StepBudget {
            rows,
            replies: batch.iter().flatten().count(),
            max_draft_tokens: max_draft_tokens.min(DRAFT_ROWS),
        };
        let (positions, asks): (Vec<_>, Vec<_>) = batch
            .iter()
            .enumerate()
            .filter_map(|(position, ask)| Some((position, ask.filter(|ask| ask.depth > 0)?)))
            .unzip();
        let mut candidates: Vec<_> =
            asks.iter().map(|ask| Candidates::new(ask.reply.tokens[ask.reply.tokens.len() - 1])).collect();
        let mut spent = 0.0;
        for index in 0..self.sources.len() {
            self.sources[index].idle_steps += 1;
            loop {
                for (ask, candidates) in asks.iter().zip(&mut candidates) {
                    let runs = self.sources[index].drafter.propose(ask.reply, ask.depth);
                    runs.iter().for_each(|run| candidates.add(index, &run[..run.len().min(ask.depth)]));
                }
                let worthwhile = self.worth_a_round(index, &asks, &candidates, budget, spent);
                let (scale, began) = (self.cost.of(worthwhile.len().max(1)), clock());
                let source = &mut self.sources[index];
                // Drafting is optional, so its errors are ignored. If memory is short, the step itself will fail.
                if worthwhile.is_empty() || source.drafter.draft_round(&worthwhile, executor).is_err() {
                    break;
                }
                if let Some(pace) = self.pace {
                    let price = (clock() - began).as_secs_f64() / pace / scale;
                    // The rise is capped, since the OS may have interrupted this round.
                    let blend = |old: f64| (old + PRICE_RATE * (price - old).min(old)).min(2.0 * price);
                    source.price = Some(source.price.map_or(price.min(MAX_FIRST_PRICE), blend));
                }
                (spent, source.idle_steps) = (spent + scale * source.price.unwrap_or(0.0), 0);
            }
        }

        let Selection { ranked, mut count, .. } = self.select(&candidates, budget, spent);
        if self.cost.probes(count) {
            count = usize::from(self.always);
        }
        let mut trees: Vec<_> = batch.iter().map(|_| None).collect();
        for (reply, (position, candidates)) in positions.into_iter().zip(&candidates).enumerate() {
            let nodes: Vec<_> = ranked[..count].iter().filter(|draft| draft.0 == reply).map(|draft| draft.1).collect();
            trees[position] = (!nodes.is_empty()).then(|| candidates.tree(&nodes));
        }
        trees
    }

    /// The replies for a drafter's next round, if that is expected to pay.
    fn worth_a_round<'a>(
        &self,
        index: usize,
        asks: &[DraftRequest<'a>],
        candidates: &[Candidates],
        budget: StepBudget,
        spent: f64,
    ) -> Vec<DraftRequest<'a>> {
        let (Source { drafter, price, idle_steps }, price_or_free) =
            (&self.sources[index], self.sources[index].price.unwrap_or(0.0));
        let forecasts: Vec<_> = asks.iter().map(|ask| drafter.forecast(ask.reply, ask.depth)).collect();
        let open: Vec<_> = asks.iter().zip(&forecasts).filter(|(_, run)| run.is_some()).map(|(ask, _)| *ask).collect();
        let is_due =
            *idle_steps > 0 && (self.always || price.is_none_or(|price| *idle_steps as f64 * RETRY_SHARE >= price));
        if open.is_empty() || is_due {
            return open;
        }
        let mut hoped = candidates.to_vec();
        hoped.iter_mut().zip(forecasts).for_each(|(hoped, run)| hoped.add(index, &run.unwrap_or_default()));
        let pays = self.select(&hoped, budget, spent + price_or_free * self.cost.of(open.len())).rate
            > self.select(candidates, budget, spent).rate;
        if pays { open } else { Vec::new() }
    }

    /// Picks the number of draft tokens with the best rate. `spent` is what drafting has cost in this step.
    fn select(&self, candidates: &[Candidates], budget: StepBudget, spent: f64) -> Selection {
        let mut ranked = Vec::new();
        for (reply, candidates) in candidates.iter().enumerate() {
            ranked.extend(candidates.draft_tokens().map(|(node, chance)| (reply, node, chance)));
        }
        // A node is never likelier than its parent and comes after it, so after a stable sort every prefix is a valid
        // tree.
        ranked.sort_by(|a, b| b.2.total_cmp(&a.2));
        let mut expected = budget.replies as f64;
        let plain = LEAST_GAIN * expected / (self.cost.of(budget.rows) + spent);
        let (mut count, mut best) = (0, if self.always { 0.0 } else { plain });
        for (taken, &(_, _, chance)) in (1..=budget.max_draft_tokens).zip(&ranked) {
            expected += chance;
            let rate = expected / (self.cost.of(budget.rows + taken) + spent);
            if rate > best {
                (count, best) = (taken, rate);
            }
        }
        Selection { ranked, count, rate: best }
    }

    /// Learns from a step in which every row had logits.
    pub(crate) fn observe(&mut self, rows: usize, elapsed: Duration) {
        self.cost.observe(rows, elapsed);
        self.pace = Some(elapsed.as_secs_f64().max(1e-9) / self.cost.of(rows));
    }

    pub(crate) fn reset(&mut self) {
        self.sources.iter_mut().for_each(|source| source.drafter.reset());
    }

    pub(crate) fn finish(&mut self, reply: Reply) {
        self.sources.iter_mut().for_each(|source| source.drafter.finish(reply));
    }
}
