//! The n-gram index for prompt lookup. It finds earlier occurrences of a growing text's last tokens.

use std::collections::HashMap;

/// The n-gram lengths. Short ones find a match after an edit, and long ones tell many matches apart.
const ORDERS: [usize; 4] = [8, 4, 2, 1];
/// How many occurrences of each n-gram are tried, newest first.
const OCCURRENCES: usize = 8;
/// Matches are not measured further.
pub const LONGEST_MATCH: usize = 32;

#[derive(Clone, Default)]
pub struct NgramIndex {
    tokens: Vec<u32>,
    /// Maps an n-gram's hash to the position after its latest occurrence.
    latest: HashMap<u32, u32>,
    /// For each position and order, the one before with the same hash. Zero ends the list, as nothing precedes it.
    earlier: Vec<[u32; ORDERS.len()]>,
}

/// The hash of the text's last `order` tokens. A collision only adds a candidate that does not match.
fn hash(text: &[u32], order: usize) -> Option<u32> {
    let run = &text[text.len().checked_sub(order)?..];
    Some(
        (run.iter().fold(order as u64, |hash, &token| {
            (hash.rotate_left(23) ^ u64::from(token)).wrapping_mul(0x9E37_79B9_7F4A_7C15)
        }) >> 32) as u32,
    )
}

impl NgramIndex {
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    pub fn extend(&mut self, tokens: &[u32]) {
        for &token in tokens {
            let position = self.tokens.len() as u32;
            let link =
                |order| hash(&self.tokens, order).and_then(|hash| self.latest.insert(hash, position)).unwrap_or(0);
            self.earlier.push(ORDERS.map(link));
            self.tokens.push(token);
        }
    }

    /// The positions after earlier occurrences of the n-grams that end `text`. There may be duplicates.
    pub fn occurrences(&self, text: &[u32]) -> impl Iterator<Item = usize> {
        ORDERS.into_iter().enumerate().flat_map(move |(which, order)| {
            let first = hash(text, order).and_then(|hash| self.latest.get(&hash)).map(|&position| position as usize);
            std::iter::successors(first, move |&at| Some(self.earlier[at][which] as usize).filter(|&at| at > 0))
                .take(OCCURRENCES)
        })
    }

    /// The length of the common suffix of `text` and the tokens before `position`.
    pub fn match_len(&self, position: usize, text: &[u32]) -> usize {
        let pairs = self.tokens[..position].iter().rev().zip(text.iter().rev());
        pairs.take(LONGEST_MATCH).take_while(|(a, b)| a == b).count()
    }
}
