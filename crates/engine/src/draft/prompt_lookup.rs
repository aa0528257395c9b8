//! Prompt lookup, also called n-gram speculative decoding. It drafts by copying from the prompt, the reply so far, or an
//! earlier reply with the same salt. For each reply, it learns the acceptance rate of each match length.

use std::collections::HashMap;
use std::sync::Arc;

use super::history::History;
use super::ngram_index::NgramIndex;
use super::{DraftToken, Drafter, Reply};
use crate::cache::shared_len;

const RUNS: usize = 3;
/// A match this long means that the model is copying. The position where such a match ends is remembered.
const COPYING: usize = 6;
/// How far past that position the copy is expected to resume, after a changed word or an added line.
const NEARBY: usize = 24;

/// Each class's shortest match length, and its prior acceptance rates: anywhere, and near the end of the last copy.
const CLASSES: [(usize, [f64; 2]); 9] = [
    (0, [0.0, 0.25]),
    (1, [0.1, 0.5]),
    (2, [0.2, 0.65]),
    (3, [0.35, 0.75]),
    (4, [0.45, 0.8]),
    (6, [0.6, 0.85]),
    (9, [0.72, 0.88]),
    (16, [0.85, 0.9]),
    (32, [0.93, 0.93]),
];
/// How far one outcome moves its class's chance.
const LEARNING_RATE: f64 = 0.07;

/// A position in one of a reply's sources, where the `len` tokens before it match the reply's end.
#[derive(Clone, Copy)]
struct NgramMatch {
    source: usize,
    position: usize,
    len: usize,
    nearby: bool,
}

#[derive(Default)]
pub struct PromptLookup {
    replies: HashMap<u64, Search>,
    history: History,
}

struct Search {
    /// The reply's own tokens are source 0, and other replies follow.
    own: NgramIndex,
    others: Vec<Arc<NgramIndex>>,
    chances: [[f64; 2]; CLASSES.len()],
    /// The last runs that were proposed, likeliest first.
    runs: Vec<(NgramMatch, Vec<u32>)>,
    /// The source and position that the last copy reached.
    cursor: Option<(usize, usize)>,
}

impl Drafter for PromptLookup {
    fn reset(&mut self) {
        *self = Self::default();
    }

    fn propose(&mut self, reply: Reply, depth: usize) -> Vec<Vec<DraftToken>> {
        let search = self.replies.entry(reply.id).or_insert_with(|| {
            let (others, chances) = (self.history.of(reply.salt), CLASSES.map(|(_, chances)| chances));
            Search { own: NgramIndex::default(), others, chances, runs: Vec::new(), cursor: None }
        });
        let new = &reply.tokens[search.own.tokens().len()..];
        search.learn(new);
        search.own.extend(new);
        search.propose(depth)
    }

    fn finish(&mut self, reply: Reply) {
        self.replies.remove(&reply.id);
        self.history.add(reply.salt, &reply.tokens[reply.prompt_len..]);
    }
}

impl Search {
    fn source(&self, source: usize) -> &NgramIndex {
        source.checked_sub(1).map_or(&self.own, |other| &self.others[other])
    }

    /// The indexes into `chances` for the draft token `depth` tokens after a match.
    fn class(ngram_match: NgramMatch, depth: usize) -> (usize, usize) {
        (
            CLASSES.partition_point(|&(shortest, _)| shortest <= ngram_match.len + depth) - 1,
            usize::from(ngram_match.nearby),
        )
    }

    fn chance(&self, ngram_match: NgramMatch, depth: usize) -> f64 {
        let (class, nearby) = Self::class(ngram_match, depth);
        self.chances[class][nearby]
    }

    /// Updates the acceptance rates from the tokens that were sampled, whether or not a step verified the drafts.
    fn learn(&mut self, new: &[u32]) {
        let mut furthest = 0;
        for (rank, (ngram_match, run)) in std::mem::take(&mut self.runs).into_iter().enumerate() {
            let right = shared_len(&run, new);
            // A run is judged only from where the likelier ones were wrong.
            for depth in furthest..(right + 1).min(run.len()).min(new.len()) {
                let (class, nearby) = Self::class(ngram_match, depth);
                let chance = &mut self.chances[class][nearby];
                *chance += LEARNING_RATE * (f64::from(u8::from(depth < right)) - *chance);
            }
            if (rank == 0 || right > furthest) && ngram_match.len + right >= COPYING {
                self.cursor = Some((ngram_match.source, ngram_match.position + right));
            }
            furthest = furthest.max(right);
        }
    }

    fn matches(&self) -> Vec<NgramMatch> {
        let text = self.own.tokens();
        let ngram_match = |(source, position): (usize, usize)| {
            let nearby = self
                .cursor
                .is_some_and(|cursor| cursor.0 == source && (cursor.1..cursor.1 + NEARBY).contains(&position));
            NgramMatch { source, position, len: self.source(source).match_len(position, text), nearby }
        };
        let found = (0..=self.others.len())
            .flat_map(|source| self.source(source).occurrences(text).map(move |position| (source, position)));
        let near = self.cursor.into_iter().flat_map(|(source, at)| {
            (at..self.source(source).tokens().len().min(at + NEARBY)).map(move |position| (source, position))
        });
        // With no match at all, assume that one token was substituted and the copy goes on after it.
        let is_useful = |ngram_match: &NgramMatch| {
            ngram_match.len > 0 || self.cursor == Some((ngram_match.source, ngram_match.position.wrapping_sub(1)))
        };
        let mut matches: Vec<_> = near.chain(found).map(ngram_match).filter(is_useful).collect();
        matches.sort_by(|&a, &b| self.chance(b, 0).total_cmp(&self.chance(a, 0)).then(b.len.cmp(&a.len)));
        matches
    }

    fn propose(&mut self, depth: usize) -> Vec<Vec<DraftToken>> {
        for ngram_match in self.matches() {
            let rest = self.source(ngram_match.source).tokens()[ngram_match.position..].iter().copied();
            // A copy that runs into the end of its own text is a repetition.
            let run: Vec<u32> =
                if ngram_match.source == 0 { rest.cycle().take(depth).collect() } else { rest.take(depth).collect() };
            if !self.runs.iter().any(|(_, known)| known.starts_with(&run)) {
                self.runs.push((ngram_match, run));
            }
            if self.runs.len() == RUNS {
                break;
            }
        }
        let draft_tokens = |(ngram_match, run): &(NgramMatch, Vec<u32>)| {
            run.iter()
                .enumerate()
                .map(|(depth, &token)| DraftToken { token, chance: self.chance(*ngram_match, depth) })
                .collect()
        };
        self.runs.iter().map(draft_tokens).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reply(salt: u8, tokens: &[u32], prompt_len: usize) -> Reply<'_> {
        Reply { id: 0, salt: [salt; 32], tokens, prompt_len, sampling: Default::default(), forced_tokens: &[] }
    }

    /// Writes `text` a token at a time, and returns the positions at which the likeliest draft token was wrong.
    fn misses(lookup: &mut PromptLookup, salt: u8, prompt: &[u32], text: &[u32]) -> Vec<usize> {
        let all = [prompt, text].concat();
        let missed = (1..text.len()).filter(|&at| {
            let runs = lookup.propose(reply(salt, &all[..prompt.len() + at], prompt.len()), 4);
            runs.first().is_none_or(|run| run[0].token != text[at])
        });
        let missed = missed.collect();
        lookup.finish(reply(salt, &all, prompt.len()));
        missed
    }

    /// Lines of four tokens that all start and end alike, so one matching token does not say which line it is.
    fn file() -> Vec<u32> {
        (0..30).flat_map(|line| [1, 100 + line, 200 + line, 2]).collect()
    }

    #[test]
    fn a_copy_finds_its_place_again_after_a_renamed_word_or_an_added_line() {
        let (mut renamed, mut longer) = (file(), file());
        renamed[42] = 999;
        longer.splice(40..40, [900, 901, 902, 2]);
        assert_eq!(misses(&mut PromptLookup::default(), 0, &file(), &renamed), [1, 42]);
        assert_eq!(misses(&mut PromptLookup::default(), 0, &file(), &longer), [1, 40, 41, 42, 43]);
    }

    #[test]
    fn recent_replies_serve_their_own_salt_alone() {
        let (mut lookup, text) = (PromptLookup::default(), (10..50).collect::<Vec<u32>>());
        assert_eq!([1, 2, 1].map(|salt| misses(&mut lookup, salt, &[0], &text).len()), [39, 39, 0]);
        assert!(lookup.replies.is_empty());
    }

    #[test]
    fn a_reply_is_still_found_after_hundreds_of_others() {
        let (mut lookup, text) = (PromptLookup::default(), |first: u32| Vec::from_iter(100 * first..100 * first + 40));
        (1..300).for_each(|first| assert_eq!(misses(&mut lookup, 0, &[0], &text(first)).len(), 39));
        assert!(misses(&mut lookup, 0, &[0], &text(1)).is_empty());
    }

    #[test]
    fn chances_follow_the_reply() {
        let (mut lookup, mut rng) = (PromptLookup::default(), fastrand::Rng::with_seed(1));
        let mut chance_after = |tokens: &[u32]| {
            let chance = (2..=tokens.len())
                .filter_map(|len| Some(lookup.propose(reply(0, &tokens[..len], 1), 4).first()?[0].chance))
                .last();
            lookup.finish(reply(1, tokens, 1));
            chance.unwrap()
        };
        assert!(chance_after(&[1, 2, 3].repeat(40)) > 0.99);
        // Long matches abound among two tokens, and foretell nothing.
        assert!((0.25..0.75).contains(&chance_after(&(0..3000).map(|_| rng.u32(..2)).collect::<Vec<_>>())));
    }
}
