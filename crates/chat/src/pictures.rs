//! Pictures in a conversation. A message's text holds a mark for each, so it can be moved about like any other.

use std::collections::BTreeMap;
use std::sync::Arc;

use dewar_program::Picture;

use crate::{Error, Tokenizer};

/// Around a picture's digest. Unicode keeps these code points for such uses.
const OPEN: char = '\u{FDD4}';
const CLOSE: char = '\u{FDD5}';
/// As every template with pictures writes one.
const MARKUP: [&str; 3] = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"];

/// Each picture, after the position of its first token.
pub type Placed = Vec<(usize, Arc<Picture>)>;

#[derive(Clone, Debug, Default)]
pub struct Pictures(BTreeMap<String, Arc<Picture>>);

impl Pictures {
    /// Returns the text that stands for it.
    pub fn add(&mut self, picture: Arc<Picture>) -> String {
        let name = blake3::Hash::from(picture.digest).to_string();
        let mark = format!("{OPEN}{name}{CLOSE}");
        self.0.insert(name, picture);
        mark
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<Picture>> {
        self.0.values()
    }

    /// A line for each part, but a picture has no break beside it.
    pub fn join(parts: &[String]) -> String {
        let mut text = String::new();
        for (index, part) in parts.iter().enumerate() {
            let is_apart = index > 0 && !text.ends_with(CLOSE) && !part.starts_with(OPEN);
            text.extend([if is_apart { "\n" } else { "" }, part]);
        }
        text
    }

    pub(crate) fn unmarked(text: &str) -> String {
        text.split(OPEN).map(|piece| piece.split_once(CLOSE).map_or(piece, |(_, rest)| rest)).collect()
    }

    /// The text with the model's markup for each mark, and those pictures in order.
    pub(crate) fn spell(&self, text: &str) -> (String, Vec<&Arc<Picture>>) {
        let (mut pieces, mut shown) = (text.split(OPEN), Vec::new());
        let mut spelled = pieces.next().unwrap_or_default().to_owned();
        for piece in pieces {
            match piece.split_once(CLOSE).and_then(|(name, rest)| Some((self.0.get(name)?, rest))) {
                Some((picture, rest)) => {
                    shown.push(picture);
                    spelled.extend(MARKUP.into_iter().chain([rest]));
                }
                None => spelled.extend([OPEN].into_iter().chain(piece.chars())),
            }
        }
        (spelled, shown)
    }
}

impl Tokenizer {
    pub fn has_picture_markup(&self) -> bool {
        MARKUP.iter().all(|token| self.id(token).is_some() && self.shield(token) != *token)
    }

    /// Gives each of the `shown` pictures as many placeholders as it has tokens.
    pub(crate) fn make_room(
        &self,
        tokens: &mut Vec<u32>,
        shown: &[&Arc<Picture>],
        most: usize,
    ) -> Result<Placed, Error> {
        if shown.is_empty() {
            return Ok(Vec::new());
        }
        let total = tokens.len() + shown.iter().map(|picture| picture.tokens() - 1).sum::<usize>();
        if total > most.saturating_mul(2) {
            return Err(Error::TooLong { tokens: total });
        }
        let (markup, mut shown, mut placed) = (MARKUP.map(|token| self.id(token)), shown.iter(), Vec::new());
        for token in std::mem::take(tokens) {
            let is_placeholder = [tokens.last().copied(), Some(token)] == markup[..2];
            let picture = is_placeholder.then(|| shown.next()).flatten();
            placed.extend(picture.map(|&picture| (tokens.len(), picture.clone())));
            tokens.extend(std::iter::repeat_n(token, picture.map_or(1, |picture| picture.tokens())));
        }
        Ok(placed)
    }
}
