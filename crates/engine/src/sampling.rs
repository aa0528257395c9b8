//! Picks a token: penalties and bias, then temperature, top-k, top-p and min-p, then one draw fixed by seed and
//! position.

use std::borrow::Cow;
use std::collections::{HashMap, VecDeque};

use dewar_program::Shortlist;

use crate::Guide;
use crate::logprobs::{best, best_above, by_rank, largest};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampling {
    /// Zero is greedy.
    pub temperature: f32,
    /// Zero keeps all.
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
    /// Divides the positive logits, and multiplies the negative ones, of tokens in the prompt or the reply.
    pub repetition_penalty: f32,
    /// Subtracted once for a token that is in the reply.
    pub presence_penalty: f32,
    /// Subtracted for each time that a token is in the reply.
    pub frequency_penalty: f32,
    pub seed: u64,
}

/// Greedy, with nothing filtered or penalized.
impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            repetition_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            seed: 0,
        }
    }
}

/// Tokens this many nats behind the best are dropped unweighed. A million of them hold under 1e-7 of the mass.
const NEGLIGIBLE: f32 = 30.0;
/// The logit of a token that may not come yet. It is finite, so that a grammar can still force it.
const POSTPONED: f32 = -1e9;
/// XORed into the seed for the draw that follows a token that the grammar rejected.
const SECOND_DRAW: u64 = 0x5EC0_D5EE_D5EC_0D5E;

/// A shortlist is too often shorter than a larger top-k.
const MOST_SHORTLISTED: usize = 64;

const IN_PROMPT: usize = 0;
const IN_REPLY: usize = 1;

pub(crate) struct Sampler {
    pub settings: Sampling,
    /// The tokens to penalize, with their counts in the prompt and in the reply.
    seen: HashMap<u32, [u32; 2]>,
    /// With a penalty window: its length, and the tokens in it, each marked `IN_PROMPT` or `IN_REPLY`.
    window: Option<(usize, VecDeque<(u32, usize)>)>,
    bias: Vec<(u32, f32)>,
    /// Tokens that may not come before a position.
    postponed: (Vec<u32>, usize),
    guide: Option<Box<dyn Guide>>,
}

impl Sampler {
    pub fn new(settings: Sampling, prompt: &[u32], window: Option<usize>) -> Self {
        let window = window.map(|len| (len, VecDeque::new()));
        let mut sampler =
            Self { settings, seen: HashMap::new(), window, bias: Vec::new(), postponed: (Vec::new(), 0), guide: None };
        prompt.iter().filter(|_| settings.repetition_penalty != 1.0).for_each(|&token| sampler.count(token, IN_PROMPT));
        sampler
    }

    fn count(&mut self, token: u32, place: usize) {
        self.seen.entry(token).or_default()[place] += 1;
        let Some((len, latest)) = &mut self.window else { return };
        latest.push_back((token, place));
        for (old, place) in latest.drain(..latest.len().saturating_sub(*len)) {
            self.seen.entry(old).or_default()[place] -= 1;
        }
    }

    pub fn steered(self, bias: Vec<(u32, f32)>, guide: Option<Box<dyn Guide>>) -> Self {
        Self { bias, guide, ..self }
    }

    pub fn postponing(self, tokens: Vec<u32>, until: usize) -> Self {
        Self { postponed: (tokens, until), ..self }
    }

    pub fn forced_tokens(&mut self) -> Vec<u32> {
        self.guide.as_mut().map_or(Vec::new(), |guide| guide.forced_tokens())
    }

    /// Picks the token for `position` from finite logits, and counts it as part of the reply.
    pub fn pick(&mut self, logits: &[f32], position: usize) -> u32 {
        let mut logits = self.adjust(logits);
        for &token in self.postponed.0.iter().filter(|_| position < self.postponed.1) {
            logits.to_mut().get_mut(token as usize).into_iter().for_each(|logit| *logit = POSTPONED);
        }
        let mut token = self.settings.choose(&logits, position);
        if let Some(guide) = &mut self.guide {
            // Constrained decoding by rejection: most tokens pass the grammar, and a whole mask is slow to compute. So
            // only a rejected token is drawn again, from masked logits and with an independent seed. Without top-k,
            // top-p or min-p, this gives the same distribution as masking first.
            if !guide.permits(token) {
                let mut masked = vec![f32::NEG_INFINITY; logits.len()];
                let permitted = guide.permitted().into_iter().map(|token| token as usize);
                permitted.filter(|&token| token < logits.len()).for_each(|token| masked[token] = logits[token]);
                if largest(&masked).is_finite() {
                    token =
                        Sampling { seed: self.settings.seed ^ SECOND_DRAW, ..self.settings }.choose(&masked, position);
                }
            }
            guide.advance(token);
        }
        self.count(token, IN_REPLY);
        token
    }

    /// The best tokens that decide a draw, if no others can. A token that is not among them must never rise.
    pub fn deciding_tokens(&self) -> Option<usize> {
        let Sampling { temperature, top_k, repetition_penalty, presence_penalty, frequency_penalty, .. } =
            self.settings;
        let only_lowers = self.bias.is_empty()
            && self.postponed.0.is_empty()
            && repetition_penalty >= 1.0
            && presence_penalty >= 0.0
            && frequency_penalty >= 0.0;
        let count = if temperature == 0.0 { 1 } else { top_k };
        (only_lowers && (1..=MOST_SHORTLISTED).contains(&count)).then_some(count)
    }

    /// Picks just as `pick` would from the whole row. `None`, with nothing changed, if the shortlist cannot tell.
    pub fn pick_among(&mut self, Shortlist { tokens, floor, .. }: &Shortlist, position: usize) -> Option<u32> {
        let adjusted = tokens.iter().map(|&(token, logit)| {
            (token, self.seen.get(&token).map_or(logit, |&counts| self.settings.penalized(logit, counts)))
        });
        let token = self.settings.foresee(&best_above(adjusted, *floor, self.deciding_tokens()?)?, position);
        if let Some(guide) = &mut self.guide {
            guide.permits(token).then(|| guide.advance(token))?;
        }
        self.count(token, IN_REPLY);
        Some(token)
    }

    fn adjust<'a>(&self, logits: &'a [f32]) -> Cow<'a, [f32]> {
        let mut logits = Cow::Borrowed(logits);
        if self.settings.has_penalties() {
            for (&token, &counts) in &self.seen {
                let logit = &mut logits.to_mut()[token as usize];
                *logit = self.settings.penalized(*logit, counts);
            }
        }
        self.bias.iter().for_each(|&(token, bias)| logits.to_mut()[token as usize] += bias);
        logits
    }
}

impl Sampling {
    pub fn has_penalties(&self) -> bool {
        (self.repetition_penalty, self.presence_penalty, self.frequency_penalty) != (1.0, 0.0, 0.0)
    }

    fn penalized(&self, logit: f32, counts: [u32; 2]) -> f32 {
        let (Self { repetition_penalty, presence_penalty, frequency_penalty, .. }, count) = (*self, counts[IN_REPLY]);
        if counts == [0; 2] || !self.has_penalties() {
            return logit;
        }
        let scaled = if logit > 0.0 { logit / repetition_penalty } else { logit * repetition_penalty };
        (scaled - presence_penalty * count.min(1) as f32 - frequency_penalty * count as f32).clamp(f32::MIN, f32::MAX)
    }

    fn choose(&self, logits: &[f32], position: usize) -> u32 {
        let top = largest(logits);
        if self.temperature == 0.0 {
            return logits.iter().position(|&logit| logit == top).expect("the logits are finite") as u32;
        }
        match self.top_k {
            0 => self.draw((0..).zip(logits.iter().copied()), top, position),
            _ => self.draw(best(logits, self.top_k).into_iter(), top, position),
        }
    }

    /// The token that sampling would pick, without penalties, if `ranked` were the whole vocabulary. It is sorted best
    /// first.
    pub(crate) fn foresee(&self, ranked: &[(u32, f32)], position: usize) -> u32 {
        if self.temperature == 0.0 {
            return ranked[0].0;
        }
        let mut ordered = ranked.to_vec();
        match self.top_k {
            0 => ordered.sort_unstable_by_key(|&(token, _)| token),
            top_k => ordered.truncate(top_k),
        }
        self.draw(ordered.into_iter(), ranked[0].1, position)
    }

    fn draw(&self, logits: impl Iterator<Item = (u32, f32)>, top: f32, position: usize) -> u32 {
        let candidates = self.candidates(logits, top);
        let target = uniform(self.seed, position) * total(&candidates);
        candidates[passing(&candidates, |sum| sum > target)].0
    }

    /// The tokens that pass the filters, with weights relative to the best one's.
    fn candidates(&self, logits: impl Iterator<Item = (u32, f32)>, top: f32) -> Vec<(u32, f32)> {
        let Sampling { temperature, top_p, min_p, .. } = *self;
        let weigh = |(token, logit): (u32, f32)| {
            (top - logit <= NEGLIGIBLE * temperature).then(|| (token, ((logit - top) / temperature).exp()))
        };
        let mut candidates: Vec<_> = logits.filter_map(weigh).collect();
        if top_p < 1.0 {
            let total = total(&candidates);
            // Tokens below this hold less than `1 - top_p` together, so they need no sorting.
            let floor = ((1.0 - f64::from(top_p)) * total / candidates.len() as f64).min(1.0);
            candidates.retain(|&(_, weight)| f64::from(weight) >= floor);
            candidates.sort_unstable_by(by_rank);
            candidates.truncate(passing(&candidates, |sum| sum >= f64::from(top_p) * total) + 1);
        }
        candidates.retain(|&(_, weight)| weight >= min_p);
        candidates
    }
}

fn total(candidates: &[(u32, f32)]) -> f64 {
    candidates.iter().map(|&(_, weight)| f64::from(weight)).sum()
}

/// The first candidate at which the running weight is `enough`, or else the last.
fn passing(candidates: &[(u32, f32)], enough: impl Fn(f64) -> bool) -> usize {
    let mut sum = 0.0;
    let found = candidates.iter().position(|&(_, weight)| {
        sum += f64::from(weight);
        enough(sum)
    });
    found.unwrap_or(candidates.len() - 1)
}

/// A number in `0..1` from SplitMix64's output function. No state carries over between positions.
fn uniform(seed: u64, position: usize) -> f64 {
    fn mix(x: u64) -> u64 {
        let x = (x ^ x >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let x = (x ^ x >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
        x ^ x >> 31
    }
    let bits = mix(mix(seed).wrapping_add((position as u64 + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15)));
    (bits >> 11) as f64 / (1u64 << 53) as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    const PROBABILITIES: [f32; 5] = [0.1, 0.4, 0.05, 0.3, 0.15];

    fn plain() -> Sampling {
        Sampling { temperature: 1.0, seed: 7, ..Sampling::default() }
    }

    /// `weights` are in proportion to the expected frequencies.
    #[track_caller]
    fn check_frequencies(settings: Sampling, weights: [f32; 5]) {
        check_sampler(Sampler::new(settings, &[], None), weights);
    }

    #[track_caller]
    fn check_sampler(mut sampler: Sampler, weights: [f32; 5]) {
        const DRAWS: usize = 40_000;
        let mut counts = [0; 5];
        for position in 0..DRAWS {
            counts[sampler.pick(&PROBABILITIES.map(|p| p.ln() + 3.0), position) as usize] += 1;
        }
        for (count, weight) in counts.into_iter().zip(weights) {
            let expected = weight / weights.iter().sum::<f32>();
            assert!(
                (count as f32 / DRAWS as f32 - expected).abs() < 0.01 && (count == 0) == (weight == 0.0),
                "{counts:?}"
            );
        }
    }

    #[test]
    fn draws_follow_the_filtered_distribution() {
        check_frequencies(plain(), PROBABILITIES);
        check_frequencies(Sampling { temperature: 0.5, ..plain() }, PROBABILITIES.map(|p| p * p));
        check_frequencies(Sampling { top_k: 2, ..plain() }, [0.0, 0.4, 0.0, 0.3, 0.0]);
        check_frequencies(Sampling { top_k: usize::MAX, ..plain() }, PROBABILITIES);
        check_frequencies(Sampling { top_p: 0.8, ..plain() }, [0.0, 0.4, 0.0, 0.3, 0.15]);
        check_frequencies(Sampling { min_p: 0.2, ..plain() }, [0.1, 0.4, 0.0, 0.3, 0.15]);
        // Top-p sees what top-k left: 0.7 of 0.85 is past 0.8.
        check_frequencies(Sampling { top_k: 3, top_p: 0.8, ..plain() }, [0.0, 0.4, 0.0, 0.3, 0.0]);
    }

    #[test]
    fn a_guide_and_a_bias_reweigh_the_tokens() {
        struct Even;
        impl Guide for Even {
            fn permits(&mut self, token: u32) -> bool {
                token.is_multiple_of(2)
            }
            fn permitted(&mut self) -> Vec<u32> {
                vec![0, 2, 4, 6]
            }
            fn advance(&mut self, _: u32) {}
            fn fork(&self) -> Box<dyn Guide> {
                Box::new(Even)
            }
        }
        let even = |settings| Sampler::new(settings, &[], None).steered(Vec::new(), Some(Box::new(Even)));
        check_sampler(even(plain()), [0.1, 0.0, 0.05, 0.0, 0.15]);
        check_sampler(even(Sampling { top_k: 1, ..plain() }), [0.0, 0.0, 0.0, 0.0, 1.0]);
        let bias = vec![(1, -100.0), (2, 4f32.ln())];
        check_sampler(Sampler::new(plain(), &[], None).steered(bias, None), [0.1, 0.0, 0.2, 0.3, 0.15]);
    }

    #[test]
    fn extreme_settings_leave_the_best_token() {
        for settings in [
            Sampling { temperature: 0.0, ..plain() },
            Sampling { temperature: 1e-42, ..plain() },
            Sampling { top_p: 0.0, ..plain() },
            Sampling { min_p: 1.0, ..plain() },
            Sampling { top_k: 1, ..plain() },
        ] {
            check_frequencies(settings, [0.0, 1.0, 0.0, 0.0, 0.0]);
        }
    }

    #[track_caller]
    fn check_greedy(settings: Sampling, prompt: &[u32], logits: [f32; 3], expected: &[u32]) {
        let mut sampler = Sampler::new(settings, prompt, None);
        assert_eq!((0..expected.len()).map(|at| sampler.pick(&logits, at)).collect::<Vec<_>>(), expected);
    }

    #[test]
    fn penalties_count_the_right_tokens() {
        let greedy = Sampling::default();
        check_greedy(Sampling { presence_penalty: 1.5, ..greedy }, &[0], [4.0, 3.0, 1.0], &[0, 1, 0, 0]);
        check_greedy(Sampling { frequency_penalty: 0.8, ..greedy }, &[0], [4.0, 3.0, 1.0], &[0, 0, 1, 0, 1, 0]);
        check_greedy(Sampling { repetition_penalty: 2.0, ..greedy }, &[0], [4.0, 3.0, 1.0], &[1, 0, 0]);
        check_greedy(Sampling { repetition_penalty: 2.0, ..greedy }, &[0], [-2.0, -3.0, -5.0], &[1, 0, 0]);
    }

    #[test]
    fn a_token_that_has_left_the_window_is_not_penalized() {
        let picks = |settings, window| {
            let mut sampler = Sampler::new(settings, &[0, 2], Some(window));
            [0, 1, 2, 3].map(|at| sampler.pick(&[4.0, 3.0, 2.5], at))
        };
        let greedy = Sampling::default();
        assert_eq!(picks(Sampling { repetition_penalty: 2.0, ..greedy }, 1), [0, 1, 0, 1]);
        assert_eq!(picks(Sampling { repetition_penalty: 2.0, ..greedy }, 2), [1, 0, 2, 1]);
        assert_eq!(picks(Sampling { presence_penalty: 2.0, ..greedy }, 2), [0, 1, 2, 0]);
    }

    #[test]
    fn a_draw_depends_on_seed_and_position_alone() {
        let draws = |seed, from: usize| -> Vec<u32> {
            let mut sampler = Sampler::new(Sampling { seed, ..plain() }, &[], None);
            (from..40).map(|position| sampler.pick(&[0.0; 1000], position)).collect()
        };
        assert_eq!(draws(1, 0)[25..], draws(1, 25));
        assert_ne!(draws(1, 0), draws(2, 0));
    }

    #[test]
    fn the_best_logits_foresee_the_draw() {
        let logits = PROBABILITIES.map(f32::ln);
        for settings in [plain(), Sampling { top_k: 3, ..plain() }, Sampling { top_p: 0.8, ..plain() }] {
            assert!((0..200).all(|at| settings.foresee(&best(&logits, 5), at) == settings.choose(&logits, at)));
        }
    }

    #[test]
    fn a_shortlist_gives_the_token_that_the_whole_row_would_or_none() {
        let (mut rng, mut told) = (fastrand::Rng::with_seed(2), [0; 2]);
        for seed in 0..400 {
            let settings = Sampling {
                temperature: [0.0, 0.8][rng.usize(..2)],
                top_k: [0, 1, 5, 20][rng.usize(..4)],
                top_p: [1.0, 0.9][rng.usize(..2)],
                repetition_penalty: [1.0, 1.0, 1.3, 0.5][rng.usize(..4)],
                presence_penalty: [0.0, 0.0, 1.5, -4.0][rng.usize(..4)],
                frequency_penalty: [0.0, 0.5][rng.usize(..2)],
                seed,
                ..plain()
            };
            let [mut whole, mut short] = [0, 1].map(|_| Sampler::new(settings, &[3, 4, 5], Some(8)));
            for position in 0..20 {
                // Coarse values, so that there are ties, and zeros of both signs.
                let signed = |_| f32::from(rng.u8(..12)) / 2.0 * [-1.0, -1.0, 1.0][rng.usize(..3)];
                let logits: Vec<f32> = (0..60).map(signed).collect();
                let floor = f32::from(rng.i8(-3..5));
                let mut tokens: Vec<_> = (0..).zip(logits.iter().copied()).filter(|pair| pair.1 > floor).collect();
                rng.shuffle(&mut tokens);
                let picked = short.pick_among(&Shortlist { tokens, floor, extra: Vec::new() }, position);
                told[usize::from(picked.is_some())] += 1;
                assert_eq!(picked.unwrap_or_else(|| short.pick(&logits, position)), whole.pick(&logits, position));
            }
        }
        assert!(told.iter().all(|&count| count > 2000), "{told:?}");
    }

    #[test]
    fn best_agrees_with_a_full_sort() {
        let mut rng = fastrand::Rng::with_seed(1);
        for count in [0, 1, 2, 7, 150, 300] {
            let values: Vec<f32> = (0..200).map(|_| rng.i8(-20..20).into()).collect();
            let mut sorted: Vec<_> = (0..).zip(values.iter().copied()).collect();
            sorted.sort_by(|a, b| b.1.total_cmp(&a.1));
            sorted.truncate(count);
            assert_eq!(best(&values, count), sorted);
        }
    }
}
