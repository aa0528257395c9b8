//! Finds where a text's latest tokens have been seen, in a text that grows.

use std::collections::HashMap;

/// The lengths of the runs that are indexed. The short ones find a place again, and the long ones pick among many.
const ORDERS: [usize; 4] = [8, 4, 2, 1];
/// How many places of each order are looked at, newest first.
const OCCURRENCES: usize = 8;
/// Matches are not measured further.
pub const LONGEST_MATCH: usize = 32;

#[derive(Default)]
pub struct NgramIndex {
    tokens: Vec<u32>,
    /// By a run's hash, the latest position that follows it.
    latest: HashMap<u32, u32>,
    /// For each position and order, the one before with the same hash. Zero ends the list, as nothing precedes it.
    earlier: Vec<[u32; ORDERS.len()]>,
}

/// The hash of the text's last `order` tokens. A collision only adds a place that does not match.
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

    /// Positions that follow the same tokens as end `text`. Some come twice.
    pub fn occurrences(&self, text: &[u32]) -> impl Iterator<Item = usize> {
        ORDERS.into_iter().enumerate().flat_map(move |(which, order)| {
            let first = hash(text, order).and_then(|hash| self.latest.get(&hash)).map(|&position| position as usize);
            std::iter::successors(first, move |&at| Some(self.earlier[at][which] as usize).filter(|&at| at > 0))
                .take(OCCURRENCES)
        })
    }

    /// How many tokens before `position` are those that end `text`.
    pub fn match_len(&self, position: usize, text: &[u32]) -> usize {
        let pairs = self.tokens[..position].iter().rev().zip(text.iter().rev());
        pairs.take(LONGEST_MATCH).take_while(|(a, b)| a == b).count()
    }
}
