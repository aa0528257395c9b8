//! The tokens of a text to embed, or of a pair to score, with the special ones that the model expects around them.

use super::Tokenizer;
use crate::Error;

pub struct Framed {
    pub tokens: Vec<u32>,
    /// Where the second text of a pair begins to have its own token type, if it has one.
    pub second_start: Option<usize>,
    pub was_cut: bool,
}

impl Tokenizer {
    /// One text or two. They are cut to `most` tokens in all if `may_cut`, and otherwise may come to more.
    pub fn encode_framed(&self, texts: &[&str], most: usize, may_cut: bool) -> Result<Framed, Error> {
        let sample = if texts.len() == 2 { self.inner.encode(("a", "a"), true) } else { self.inner.encode("a", true) };
        let sample = sample.map_err(|cause| Error::Tokenizer(cause.to_string()))?;
        let added = sample.get_special_tokens_mask().iter().sum::<u32>() as usize;
        let encode =
            |text: &&str| if may_cut { self.encode_start(text, most) } else { self.encode_within(text, false, most) };
        let mut parts = texts.iter().map(encode).collect::<Result<Vec<_>, _>>()?;
        let was_cut = may_cut && added + parts.iter().map(Vec::len).sum::<usize>() > most;
        if was_cut {
            cut_longest_first(&mut parts, most.saturating_sub(added));
        }
        let (mut tokens, mut second_start) = (Vec::new(), None);
        for ((&id, &kind), text) in sample.get_ids().iter().zip(sample.get_type_ids()).zip(sample.get_sequence_ids()) {
            second_start = second_start.or((kind == 1).then_some(tokens.len()));
            match text {
                Some(text) => tokens.append(&mut parts[text]),
                None => tokens.push(id),
            }
        }
        Ok(Framed { tokens, second_start, was_cut })
    }

    /// The first tokens of a text that may be of any length: at least `count`, if it has them.
    pub fn encode_start(&self, text: &str, count: usize) -> Result<Vec<u32>, Error> {
        // The last tokens of a start may differ from those of the whole.
        let (wanted, mut bytes) = (count.saturating_add(64), count.saturating_add(64).saturating_mul(8));
        loop {
            let tokens = self.encode(&text[..text.floor_char_boundary(bytes)], false)?;
            if tokens.len() > wanted || bytes >= text.len() {
                return Ok(tokens);
            }
            bytes = bytes.saturating_mul(4);
        }
    }
}

/// As transformers does by default: the shorter text of two keeps up to half of the room.
fn cut_longest_first(parts: &mut [Vec<u32>], mut room: usize) {
    let mut parts: Vec<_> = parts.iter_mut().collect();
    parts.sort_by_key(|part| part.len());
    for (left, part) in (1..=parts.len()).rev().zip(parts) {
        part.truncate(room / left);
        room -= part.len();
    }
}
