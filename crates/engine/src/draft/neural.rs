//! Speculative decoding with draft weights: an MTP (multi-token prediction) head, a smaller draft model, or DFlash.
//! Each runs as extra passes of the model's program.

use std::collections::HashMap;

use dewar_program::{DraftStyle, Executor, PASS_OUTPUTS, Segment, ShortHead, Shortlist, Step, StepError};

use super::acceptance::{self, AcceptanceRates, Choices};
use super::{DraftRequest, DraftToken, Drafter, MAX_DEPTH, Reply};
use crate::logprobs::{are_finite, best, best_above, by_rank};
use crate::outputs::Outputs;

/// How many of a row's best logits are looked at.
const RANKED: usize = 16;
/// Each round of a chain recomputes its earlier draft tokens, so long chains do not pay.
const LONGEST_CHAIN: usize = 8;
/// A short head is used while it has all but a few of a text's last tokens. Other languages than its tokenizer's first
/// need the whole head.
const RECENT_TOKENS: usize = 64;
const MOST_MISSED: usize = 12;
/// The parents of a tree with one branch.
const LINE: [usize; MAX_DEPTH + 1] = {
    let (mut parents, mut row) = ([0; MAX_DEPTH + 1], 1);
    while row < parents.len() {
        parents[row] = row - 1;
        row += 1;
    }
    parents
};

/// What has been drafted for a reply of `len` tokens.
#[derive(Default)]
struct DraftState {
    len: usize,
    positions: Vec<Choices>,
    input_embeddings: Vec<f32>,
}

/// A row's top tokens, and the values that the pass outputs after its logits.
struct Prediction {
    ranked: Vec<(u32, f32)>,
    extra: Vec<f32>,
}

pub struct Neural {
    style: DraftStyle,
    short_head: Option<ShortHead>,
    rates: AcceptanceRates,
    states: HashMap<u64, DraftState>,
    /// `None` once the drafter has been found damaged.
    report_damage: Option<Box<dyn FnOnce() + Send>>,
}

impl Neural {
    /// If a pass gives a non-finite value, `report_damage` is called and the drafter stops for good.
    pub fn new(style: DraftStyle, report_damage: Box<dyn FnOnce() + Send>) -> Self {
        Self {
            style,
            short_head: None,
            rates: AcceptanceRates::default(),
            states: HashMap::new(),
            report_damage: Some(report_damage),
        }
    }

    pub fn with_short_head(self, short_head: Option<ShortHead>) -> Self {
        Self { short_head, ..self }
    }

    fn short_head_for(&self, asks: &[DraftRequest]) -> Option<&ShortHead> {
        self.short_head.as_ref().filter(|short| {
            asks.iter().all(|ask| {
                let recent = ask.reply.tokens.iter().rev().take(RECENT_TOKENS);
                recent.filter(|token| short.tokens.binary_search(token).is_err()).count() <= MOST_MISSED
            })
        })
    }

    /// Runs the draft pass over each reply's newest token and the tokens from `more`. Returns `None` if the drafter is
    /// damaged.
    fn predict(
        &self,
        asks: &[DraftRequest],
        executor: &mut dyn Executor,
        more: impl Fn(&DraftState) -> Vec<u32>,
        [vocab_size, outputs, ranked]: [usize; 3],
    ) -> Result<Option<Vec<Prediction>>, StepError> {
        let state = |ask: &DraftRequest| &self.states[&ask.reply.id];
        let start = |ask: &DraftRequest| ask.reply.tokens.len() - 1;
        let tokens: Vec<_> =
            asks.iter().map(|ask| [&ask.reply.tokens[start(ask)..], &more(state(ask))].concat()).collect();
        let segments = asks.iter().zip(&tokens).map(|(ask, tokens)| Segment {
            outputs,
            input_embeddings: &state(ask).input_embeddings,
            image_spans: ask.image_spans,
            window_pages: ask.window_pages,
            ..Segment::tree(tokens, &LINE[..tokens.len()], start(ask), ask.pages, ask.slot)
        });
        let step = Step { segments: &segments.collect::<Vec<_>>() };
        let short = self.short_head_for(asks);
        let (pass, vocab_size) = short.map_or((0, vocab_size), |short| (short.pass, short.tokens.len()));
        let mut rows = Outputs::of(executor, Some(pass), step, Some(vocab_size))?;
        let prediction = |row: usize| {
            if let Some(Shortlist { tokens, floor, extra }) = rows.shortlist(row)
                && let Some(ranked) = best_above(tokens.iter().copied(), *floor, ranked)
            {
                return Ok(are_finite(extra).then(|| Prediction { ranked, extra: extra.clone() }));
            }
            let row = rows.whole(row)?;
            let (logits, extra) = row.split_at(vocab_size);
            Ok(are_finite(row).then(|| Prediction { ranked: best(logits, ranked), extra: extra.to_vec() }))
        };
        let mut predictions: Option<Vec<_>> =
            (0..asks.len() * outputs).map(prediction).collect::<Result<_, StepError>>()?;
        if let Some(short) = short {
            let ranked = predictions.iter_mut().flatten().flat_map(|prediction| &mut prediction.ranked);
            ranked.for_each(|(token, _)| *token = short.tokens[*token as usize]);
        }
        Ok(predictions)
    }

    /// Adds one position to a reply's draft, and returns its likeliest token.
    fn extend(&mut self, reply: Reply, ranked: &[(u32, f32)]) -> u32 {
        let positions = &mut self.states.get_mut(&reply.id).expect("`propose` comes first").positions;
        positions.push(self.rates.weigh(
            ranked,
            &reply.sampling,
            reply.tokens.len() + positions.len(),
            positions.len(),
        ));
        positions[positions.len() - 1][0].token
    }

    /// Drafts one more token for each reply. Returns false if the drafter is damaged.
    fn draft_chain(
        &mut self,
        asks: &[DraftRequest],
        executor: &mut dyn Executor,
        vocab_size: usize,
    ) -> Result<bool, StepError> {
        let drafted = |state: &DraftState| state.positions.iter().map(|choices| choices[0].token).collect();
        let Some(predictions) = self.predict(asks, executor, drafted, [vocab_size, 1, RANKED])? else {
            return Ok(false);
        };
        for (ask, Prediction { ranked, extra }) in asks.iter().zip(predictions) {
            self.extend(ask.reply, &ranked);
            self.states.entry(ask.reply.id).or_default().input_embeddings.extend(extra);
        }
        Ok(true)
    }

    /// Takes a block's rows from left to right, each rescored by the token that was taken before it.
    fn select(
        &mut self,
        ask: &DraftRequest,
        executor: &mut dyn Executor,
        rows: &[Prediction],
    ) -> Result<bool, StepError> {
        let mut before = ask.reply.tokens[ask.reply.tokens.len() - 1];
        for Prediction { ranked, extra } in rows {
            let mut ranked = ranked.clone();
            if !extra.is_empty() {
                let tokens: Vec<_> = [before].into_iter().chain(ranked.iter().map(|&(token, _)| token)).collect();
                let parents = vec![0; tokens.len()];
                let segment = Segment::tree(&tokens, &parents, ask.reply.tokens.len() - 1, ask.pages, ask.slot);
                let segment = Segment { window_pages: ask.window_pages, ..segment };
                let codes: Vec<_> = executor.run_pass(1, Step { segments: &[segment] })?.rows().collect();
                for ((_, score), code) in ranked.iter_mut().zip(&codes[1..]) {
                    *score +=
                        extra.iter().zip(codes[0]).zip(&code[extra.len()..]).map(|((h, p), c)| h * p * c).sum::<f32>();
                }
                if ranked.iter().any(|(_, score)| !score.is_finite()) {
                    return Ok(false);
                }
                ranked.sort_by(by_rank);
            }
            before = self.extend(ask.reply, &ranked);
        }
        Ok(true)
    }

    /// The greatest draft depth, and how many tokens one round adds.
    fn reach(&self) -> (usize, usize) {
        match self.style {
            DraftStyle::Chain { .. } => (LONGEST_CHAIN, 1),
            DraftStyle::Block { size, .. } => (MAX_DEPTH.min(size - 1), MAX_DEPTH.min(size - 1)),
        }
    }
}

impl Drafter for Neural {
    fn propose(&mut self, reply: Reply, _: usize) -> Vec<Vec<DraftToken>> {
        let state = self.states.entry(reply.id).or_default();
        if state.len != reply.tokens.len() {
            self.rates.learn(&state.positions, &reply.tokens[state.len..]);
            *state = DraftState { len: reply.tokens.len(), ..DraftState::default() };
        }
        acceptance::runs(&state.positions)
    }

    fn finish(&mut self, reply: Reply) {
        self.states.remove(&reply.id);
    }

    fn reset(&mut self) {
        self.states.clear();
    }

    fn forecast(&self, reply: Reply, depth: usize) -> Option<Vec<DraftToken>> {
        let (mut run, (longest, round)) = (acceptance::likeliest(&self.states[&reply.id].positions), self.reach());
        let unknown = run.len()..(run.len() + round).min(longest).min(depth);
        if unknown.is_empty() || self.report_damage.is_none() {
            return None;
        }
        run.extend(unknown.map(|depth| DraftToken { token: u32::MAX, chance: self.rates.usual(depth) }));
        Some(run)
    }

    fn draft_round(&mut self, asks: &[DraftRequest], executor: &mut dyn Executor) -> Result<(), StepError> {
        let (outputs, mut is_sound) = (self.reach().1, true);
        for asks in asks.chunks(PASS_OUTPUTS / outputs) {
            match self.style {
                DraftStyle::Chain { vocab_size } => is_sound &= self.draft_chain(asks, executor, vocab_size)?,
                DraftStyle::Block { vocab_size, mask_token, candidates, .. } => {
                    let sizes = [vocab_size, outputs, candidates.unwrap_or(RANKED)];
                    let rows = self.predict(asks, executor, |_| vec![mask_token; outputs], sizes)?;
                    is_sound &= rows.is_some();
                    for (ask, rows) in asks.iter().zip(rows.unwrap_or_default().chunks(outputs)) {
                        is_sound &= self.select(ask, executor, rows)?;
                    }
                }
            }
        }
        if let Some(report) = self.report_damage.take_if(|_| !is_sound) {
            report();
        }
        Ok(())
    }
}
