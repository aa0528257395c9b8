//! Images in a conversation. A message's text holds a marker for each, which becomes placeholder tokens after the
//! template has run.

use std::collections::BTreeMap;
use std::sync::Arc;

use dewar_program::Image;

use crate::{Error, Tokenizer};

/// These enclose an image's digest in a marker. They are Unicode noncharacters, reserved for internal use.
const OPEN: char = '\u{FDD4}';
const CLOSE: char = '\u{FDD5}';
/// The special tokens with which every vision template writes an image.
const MARKUP: [&str; 3] = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"];

/// Each image, after the position of its first token.
pub type Placed = Vec<(usize, Arc<Image>)>;

#[derive(Clone, Debug, Default)]
pub struct Images(BTreeMap<String, Arc<Image>>);

impl Images {
    /// Returns the text that stands for it.
    pub fn add(&mut self, image: Arc<Image>) -> String {
        let name = blake3::Hash::from(image.digest).to_string();
        let mark = format!("{OPEN}{name}{CLOSE}");
        self.0.insert(name, image);
        mark
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<Image>> {
        self.0.values()
    }

    /// A line for each part, but an image has no break beside it.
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

    /// The text with the model's markup for each mark, and those images in order.
    pub(crate) fn spell(&self, text: &str) -> (String, Vec<&Arc<Image>>) {
        let (mut pieces, mut shown) = (text.split(OPEN), Vec::new());
        let mut spelled = pieces.next().unwrap_or_default().to_owned();
        for piece in pieces {
            match piece.split_once(CLOSE).and_then(|(name, rest)| Some((self.0.get(name)?, rest))) {
                Some((image, rest)) => {
                    shown.push(image);
                    spelled.extend(MARKUP.into_iter().chain([rest]));
                }
                None => spelled.extend([OPEN].into_iter().chain(piece.chars())),
            }
        }
        (spelled, shown)
    }
}

impl Tokenizer {
    pub fn has_image_markup(&self) -> bool {
        MARKUP.iter().all(|token| self.id(token).is_some() && self.escape_special(token) != *token)
    }

    /// Gives each of the `shown` images as many placeholders as it has tokens.
    pub(crate) fn expand_placeholders(
        &self,
        tokens: &mut Vec<u32>,
        shown: &[&Arc<Image>],
        most: usize,
    ) -> Result<Placed, Error> {
        if shown.is_empty() {
            return Ok(Vec::new());
        }
        let total = tokens.len() + shown.iter().map(|image| image.tokens() - 1).sum::<usize>();
        if total > most.saturating_mul(2) {
            return Err(Error::TooLong { tokens: total });
        }
        let (markup, mut shown, mut placed) = (MARKUP.map(|token| self.id(token)), shown.iter(), Vec::new());
        for token in std::mem::take(tokens) {
            let is_placeholder = [tokens.last().copied(), Some(token)] == markup[..2];
            let image = is_placeholder.then(|| shown.next()).flatten();
            placed.extend(image.map(|&image| (tokens.len(), image.clone())));
            tokens.extend(std::iter::repeat_n(token, image.map_or(1, |image| image.tokens())));
        }
        Ok(placed)
    }
}
