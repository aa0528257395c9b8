//! Constrained decoding for Splash: computes the token masks that its engine asks for.

use dewar_engine::Guide;

use crate::wire::MaskQuery;

/// Never empty: where the guide knows of no token, any will do.
fn row(guide: &mut dyn Guide, words: usize, vocab_size: usize) -> Vec<u32> {
    let (mut row, limit) = (vec![0; words], vocab_size.min(32 * words));
    let mut tokens: Vec<_> =
        guide.permitted().into_iter().map(|token| token as usize).filter(|&token| token < limit).collect();
    if tokens.is_empty() {
        tokens.extend(0..limit);
    }
    tokens.into_iter().for_each(|token| row[token / 32] |= 1 << (token % 32));
    row
}

/// One mask for the reply so far, and one after each draft token. A draft token that the grammar forbids repeats its
/// parent's mask.
pub fn answer(guide: &mut dyn Guide, MaskQuery { words, draft_tokens, .. }: &MaskQuery, vocab_size: usize) -> Vec<u32> {
    let mut nodes = vec![(row(guide, *words, vocab_size), Some(guide.fork()))];
    for &(token, parent) in draft_tokens {
        let (before, guide) = &nodes[parent.map_or(0, |parent| parent + 1)];
        let is_allowed = before.get(token as usize / 32).is_some_and(|word| word >> (token % 32) & 1 == 1);
        let mut guide = guide.as_ref().filter(|_| is_allowed).map(|guide| guide.fork());
        let after = guide.as_mut().map(|guide| {
            guide.advance(token);
            row(&mut **guide, *words, vocab_size)
        });
        nodes.push((after.unwrap_or_else(|| before.clone()), guide));
    }
    nodes.into_iter().flat_map(|(row, _)| row).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Allows the next two numbers, and knows nothing after five.
    #[derive(Clone)]
    struct Counting(u32);

    impl Guide for Counting {
        fn permits(&mut self, token: u32) -> bool {
            self.permitted().contains(&token)
        }

        fn permitted(&mut self) -> Vec<u32> {
            if self.0 < 5 { vec![self.0 + 1, self.0 + 2] } else { vec![] }
        }

        fn advance(&mut self, token: u32) {
            self.0 = token;
        }

        fn fork(&self) -> Box<dyn Guide> {
            Box::new(self.clone())
        }
    }

    #[test]
    fn each_row_follows_its_own_path_and_a_wrong_draft_token_repeats_the_last_good_row() {
        let draft_tokens = vec![(1, None), (3, Some(0)), (7, Some(0)), (2, Some(2)), (5, Some(1)), (4000, None)];
        let (mut guide, query) = (Counting(0), MaskQuery { query: 1, words: 1, draft_tokens });
        assert_eq!(answer(&mut guide, &query, 10), [0b110, 0b1100, 0b11_0000, 0b1100, 0b1100, 0b11_1111_1111, 0b110]);
        assert_eq!(guide.0, 0);
    }
}
