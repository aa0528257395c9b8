//! Learns a neural drafter's acceptance rates, by draft depth and by the drafter's own confidence.

use super::DraftToken;
use crate::Sampling;

/// Deeper draft tokens share the statistics of the last of these depths.
const DEPTHS: usize = 4;
/// The drafter's own probability falls into one of these equal ranges.
const BINS: usize = 8;
/// How many runners-up are proposed at each position.
const OTHERS: usize = 2;
/// How far an outcome moves a chance, once many have been seen.
const LEARNING_RATE: f64 = 0.04;
/// The drafter's own probability is a prior that weighs as much as this many outcomes.
const FIRST_WEIGHT: f64 = 3.0;
/// How fast the rate of an untried depth drifts to that of the depth before, so that it is tried again.
const DRIFT: f64 = 0.01;
const PRIOR: f64 = 0.7;

/// A candidate draft token for one position.
#[derive(Clone, Copy)]
pub struct Choice {
    pub token: u32,
    chance: f64,
    class: usize,
}

/// The candidates for one position, likeliest first.
pub type Choices = Vec<Choice>;

pub struct AcceptanceRates {
    /// Acceptance rates, each with its weight, by kind, depth and bin. The kind says whether the reply is greedy, and
    /// whether the request's random draw picks this token from the drafter's logits.
    chances: [Option<(f64, f64)>; 4 * DEPTHS * BINS],
    /// By depth, how often the likeliest choice is right if those before it were.
    usual: [f64; DEPTHS],
}

impl Default for AcceptanceRates {
    fn default() -> Self {
        Self { chances: [None; 4 * DEPTHS * BINS], usual: [PRIOR; DEPTHS] }
    }
}

impl AcceptanceRates {
    pub fn usual(&self, depth: usize) -> f64 {
        self.usual[depth.min(DEPTHS - 1)]
    }

    /// Turns the drafter's top logits for a position into candidates. The sampler's random draw depends only on seed
    /// and position, so it is known beforehand, and it tends to pick the same token from similar distributions.
    pub fn weigh(&self, ranked: &[(u32, f32)], sampling: &Sampling, position: usize, depth: usize) -> Choices {
        let (drawn, is_greedy) = (sampling.foresee(ranked, position), sampling.temperature == 0.0);
        let weight = |logit: f32| f64::from(logit - ranked[0].1).exp();
        let total: f64 = ranked.iter().map(|&(_, logit)| weight(logit)).sum();
        let offered = ranked.iter().enumerate().filter(|&(rank, &(token, _))| rank <= OTHERS || token == drawn);
        let choice = |(_, &(token, logit)): (usize, &(u32, f32))| {
            let probability = weight(logit) / total;
            let (kind, untested) = match (is_greedy, token == drawn) {
                (true, true) => (0, probability),
                (true, false) => (1, probability),
                (false, false) => (2, probability / 2.0),
                (false, true) => (3, (1.0 + probability) / 2.0),
            };
            let bin = ((probability * BINS as f64) as usize).min(BINS - 1);
            let class = (kind * DEPTHS + depth.min(DEPTHS - 1)) * BINS + bin;
            Choice { token, class, chance: self.chances[class].map_or(untested, |(chance, _)| chance) }
        };
        let mut choices: Choices = offered.map(choice).collect();
        // Only the drawn token may move to the front. The others often share a class, so they keep the drafter's order.
        let first = choices
            .iter()
            .position(|choice| choice.token == drawn)
            .filter(|&at| choices[at].chance > choices[0].chance);
        choices[..=first.unwrap_or(0)].rotate_right(1);
        choices
    }

    /// Updates the rates from the tokens that were sampled, whether or not a step verified the drafts.
    pub fn learn(&mut self, positions: &[Choices], came: &[u32]) {
        let outcome = |right: bool| f64::from(u8::from(right));
        for (depth, (choices, &token)) in positions.iter().zip(came).enumerate() {
            for choice in choices {
                let (chance, weight) = self.chances[choice.class].get_or_insert((choice.chance, FIRST_WEIGHT));
                *weight = (*weight + 1.0).min(1.0 / LEARNING_RATE);
                *chance += (outcome(choice.token == token) - *chance) / *weight;
            }
            let usual = &mut self.usual[depth.min(DEPTHS - 1)];
            *usual += LEARNING_RATE * (outcome(choices[0].token == token) - *usual);
            if choices[0].token != token {
                break;
            }
        }
        for depth in positions.len().max(1)..DEPTHS {
            self.usual[depth] += DRIFT * (self.usual[depth - 1] - self.usual[depth]);
        }
    }
}

pub fn likeliest(positions: &[Choices]) -> Vec<DraftToken> {
    positions.iter().map(|choices| DraftToken { token: choices[0].token, chance: choices[0].chance }).collect()
}

/// The likeliest run, and then one branch off it for each runner-up.
pub fn runs(positions: &[Choices]) -> Vec<Vec<DraftToken>> {
    let mut runs = vec![likeliest(positions)];
    for (depth, choices) in positions.iter().enumerate() {
        let mut left = 1.0 - choices[0].chance;
        for &Choice { token, chance, .. } in &choices[1..] {
            runs.push(
                [&runs[0][..depth], &[DraftToken { token, chance: chance / left.max(chance).max(1e-9) }]].concat(),
            );
            left -= chance;
        }
    }
    runs
}
