//! Images in a conversation. A message's text holds a marker for each, which becomes placeholder tokens after the
//! template has run.

use std::collections::BTreeMap;
use std::sync::Arc;

use dewar_program::{Image, ImageMarkup};
use serde_json::{Value, json};

use crate::{Chat, Error};

/// These enclose an image's digest in a marker. They are Unicode noncharacters, reserved for internal use.
const OPEN: char = '\u{FDD4}';
const CLOSE: char = '\u{FDD5}';

/// Each image, after the position of its first token.
pub type Placed = Vec<(usize, Arc<Image>)>;

#[derive(Clone, Debug, Default)]
pub struct Images(BTreeMap<String, Arc<Image>>);

impl Images {
    /// Returns the text that stands for it.
    pub fn add(&mut self, image: Arc<Image>) -> String {
        let name = name(&image);
        self.0.insert(name.clone(), image);
        mark(&name)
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

    /// The texts between the marks, each with the image that follows it.
    fn pieces<'a>(&self, text: &'a str) -> Vec<(&'a str, Option<&Arc<Image>>)> {
        let (mut pieces, mut start) = (Vec::new(), 0);
        for (at, _) in text.match_indices(OPEN) {
            let name = text[at + OPEN.len_utf8()..].split([OPEN, CLOSE]).next().unwrap_or_default();
            if let Some(image) = self.0.get(name).filter(|_| text[at..].starts_with(&mark(name))) {
                pieces.push((&text[start..at], Some(image)));
                start = at + mark(name).len();
            }
        }
        pieces.push((&text[start..], None));
        pieces
    }

    /// A message's content as the parts that a template would be given, and their images' marks.
    pub(crate) fn as_parts(&self, text: &str) -> (Vec<Value>, Vec<String>) {
        let (mut parts, mut marks) = (Vec::new(), Vec::new());
        for (text, image) in self.pieces(text) {
            parts.extend((!text.is_empty()).then(|| json!({"type": "text", "text": text})));
            parts.extend(image.map(|_| json!({"type": "image"})));
            marks.extend(image.map(|image| mark(&name(image))));
        }
        (parts, marks)
    }
}

fn name(image: &Image) -> String {
    blake3::Hash::from(image.digest).to_string()
}

fn mark(name: &str) -> String {
    format!("{OPEN}{name}{CLOSE}")
}

impl Chat {
    /// Makes prompts mark their images in this way, if the tokenizer has the tokens for it.
    pub fn accept_images(&mut self, markup: &'static ImageMarkup) -> bool {
        let is_special =
            |token: &&str| self.tokenizer.id(token).is_some() && self.tokenizer.escape_special(token) != *token;
        let is_known = markup.opening.iter().chain([&markup.closing]).all(is_special);
        self.image_markup = markup;
        is_known
    }

    /// Some of Gemma 3's GGUF files lack theirs. Its embedding is never used, so any special token will do.
    fn placeholder(&self) -> &'static str {
        let ImageMarkup { placeholder, closing, .. } = self.image_markup;
        if self.tokenizer.id(placeholder).is_some() { placeholder } else { closing }
    }

    /// The text with the model's markup for each mark, and those images and their tiles in order. Each has one
    /// placeholder.
    pub(crate) fn spell<'a>(&self, images: &'a Images, text: &str) -> (String, Vec<&'a Arc<Image>>) {
        let (markup, mut spelled, mut shown) = (self.image_markup, String::new(), Vec::new());
        for (text, image) in images.pieces(text) {
            spelled += text;
            let Some(image) = image else { continue };
            spelled += markup.around;
            for (row, tiles) in (1..).zip(&image.tiles) {
                for column in 1..=tiles.len() {
                    spelled += &format!("{}<row_{row}_col_{column}>{}", markup.opening[0], self.placeholder());
                }
                spelled += if row < image.tiles.len() { "\n" } else { "\n\n" };
            }
            spelled.extend(markup.opening.iter().copied().chain([self.placeholder(), markup.closing, markup.around]));
            shown.extend(image.parts());
        }
        (spelled, shown)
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
        let (opening, placeholder) =
            (self.tokenizer.id(self.image_markup.opening[0]), self.tokenizer.id(self.placeholder()));
        let (mut shown, mut placed, mut is_open) = (shown.iter(), Vec::new(), false);
        for token in std::mem::take(tokens) {
            let image = (is_open && Some(token) == placeholder).then(|| shown.next()).flatten();
            is_open = Some(token) == opening || is_open && image.is_none();
            placed.extend(image.map(|&image| (tokens.len(), image.clone())));
            tokens.extend(std::iter::repeat_n(token, image.map_or(1, |image| image.tokens())));
        }
        Ok(placed)
    }
}
