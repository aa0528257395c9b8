//! Recovers the tokens that llama.cpp does not stream because they end inside a UTF-8 character. Their text comes with
//! a later token.

use std::collections::HashMap;

pub struct Fragments {
    /// Each token's bytes.
    vocabulary: Vec<Vec<u8>>,
    /// Those that are not whole characters.
    ids: HashMap<Vec<u8>, u32>,
}

impl Fragments {
    pub fn new(vocabulary: Vec<Vec<u8>>) -> Self {
        let broken = vocabulary.iter().zip(0..).filter(|(bytes, _)| std::str::from_utf8(bytes).is_err());
        Self { ids: broken.map(|(bytes, id)| (bytes.clone(), id)).collect(), vocabulary }
    }

    pub fn has(&self, token: u32) -> bool {
        self.vocabulary.get(token as usize).is_some_and(|bytes| self.ids.contains_key(bytes))
    }

    /// The `count` tokens that spell `text` together with the `last`. Where several runs do, longer tokens come first.
    pub fn before(&self, last: u32, count: usize, text: &str) -> Option<Vec<u32>> {
        self.spell(text.as_bytes().strip_suffix(&self.vocabulary.get(last as usize)?[..])?, count)
    }

    fn spell(&self, bytes: &[u8], count: usize) -> Option<Vec<u32>> {
        // The search grows fast with the count, and real runs are a character or two.
        if count == 0 || count > 16 {
            return bytes.is_empty().then(Vec::new);
        }
        (1..=bytes.len().min(32))
            .rev()
            .find_map(|len| Some([vec![*self.ids.get(&bytes[..len])?], self.spell(&bytes[len..], count - 1)?].concat()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_count_decides_how_a_character_was_cut() {
        let pieces: [&[u8]; 6] = [b"\xF0", b"\x9F", b"\xA6", b"\x80", b"\xF0\x9F", b" \xF0\x9F"];
        let fragments = Fragments::new(pieces.map(Vec::from).into());
        assert_eq!(
            [3, 2, 1].map(|count| fragments.before(3, count, "🦀")),
            [Some(vec![0, 1, 2]), Some(vec![4, 2]), None]
        );
        assert_eq!((fragments.before(3, 2, " 🦀"), fragments.before(2, 2, "🦀")), (Some(vec![5, 2]), None));
    }
}
