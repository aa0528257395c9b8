//! Text to tokens, and a token to its bytes.

mod frame;
pub(crate) mod gguf;
mod gguf_encoders;
pub(crate) mod pieces;

use std::path::Path;

use aho_corasick::{AhoCorasick, MatchKind};
use dewar_formats::read_text;
use tokenizers::normalizers::{Replace, Sequence};

pub use frame::Framed;

use crate::Error;

/// Escapes a special token by splitting its text. Special tokens are matched before the normalizer runs, and the
/// normalizer then removes this mark. It is made of Unicode noncharacters, reserved for internal use.
pub(crate) const ESCAPE_MARK: &str = "\u{FDD0}\u{FDEF}\u{FDD1}";

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    /// Special tokens, and tags such as `<tool_call>` that are added without being called special.
    controls: AhoCorasick,
    /// The added tokens that are found before anything else, and whether each makes a clean cut before itself.
    added: AhoCorasick,
    cuts: Vec<bool>,
    /// The control tokens that the output parser reads.
    markup: Vec<u32>,
    id_limit: u32,
    /// Whether tokens spell bytes in GPT-2's alphabet, and not in SentencePiece's way.
    byte_level: bool,
}

impl Tokenizer {
    pub(crate) fn from_file(path: &Path) -> dewar_formats::Result<Self> {
        let invalid = |cause| dewar_formats::Error::new(path, format!("not a valid tokenizer: {cause}"));
        read_text(path)?.parse().and_then(Self::new).map_err(invalid)
    }

    pub(crate) fn new(mut inner: tokenizers::Tokenizer) -> tokenizers::Result<Self> {
        inner.with_padding(None).with_truncation(None)?;
        // A token that is matched after the normalizer could not be escaped.
        let late = inner.get_added_tokens_decoder().into_values().filter(|token| token.normalized);
        let late: Vec<_> = late.filter(|token| token.special || is_tag(&token.content)).collect();
        inner.add_tokens(late.into_iter().map(|token| token.normalized(false)))?;
        let unescape = Replace::new(ESCAPE_MARK, "")?.into();
        let normalizers = [unescape].into_iter().chain(inner.get_normalizer().cloned()).collect();
        inner.with_normalizer(Some(Sequence::new(normalizers)))?;
        let added = inner.get_added_tokens_decoder();
        let controls = added.values().filter(|token| token.special || is_tag(&token.content));
        let controls = AhoCorasick::new(controls.map(|token| &token.content))?;
        let first = || added.values().filter(|token| !token.normalized);
        let cuts = first().map(|token| token.special && !token.lstrip && !token.single_word).collect();
        let added =
            AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(first().map(|token| &token.content))?;
        let byte_level = serde_json::to_string(&inner.get_decoder())?.contains("\"ByteLevel\"");
        let sizes = [inner.get_vocab_size(false) as u32].into_iter();
        let id_limit = sizes.chain(inner.get_added_tokens_decoder().keys().map(|id| id + 1)).max().unwrap_or(0);
        Ok(Self { inner, controls, added, cuts, markup: Vec::new(), id_limit, byte_level })
    }

    pub(crate) fn with_markup<'a>(self, tags: impl Iterator<Item = &'a str>) -> Self {
        // A tag may be several tokens.
        let within = |tag: &'a str| self.controls.find_iter(tag).map(|found| &tag[found.range()]).collect::<Vec<_>>();
        Self { markup: tags.flat_map(within).filter_map(|token| self.id(token)).collect(), ..self }
    }

    /// `add_special` adds what the model expects around a text, such as a start token, unless the text has that itself.
    pub fn encode(&self, text: &str, add_special: bool) -> Result<Vec<u32>, Error> {
        self.encode_within(text, add_special, usize::MAX)
    }

    /// A text that has far more than `most` tokens is refused.
    pub fn encode_within(&self, text: &str, add_special: bool, most: usize) -> Result<Vec<u32>, Error> {
        let add_piece =
            |piece: &str, tokens: &mut Vec<u32>| self.encode_piece(piece, false).map(|new| tokens.extend(new));
        let tokens = pieces::encode(self, text, most, add_piece)?;
        if !add_special {
            return Ok(tokens);
        }
        let (bare, framed) = (self.encode_piece("a", false)?, self.encode_piece("a", true)?);
        let start = (0..framed.len()).find(|&at| framed[at..].starts_with(&bare)).unwrap_or(0);
        let (before, after) = (&framed[..start], framed.get(start + bare.len()..).unwrap_or_default());
        let before = if tokens.starts_with(before) { &[] } else { before };
        Ok([before, &tokens, if tokens.ends_with(after) { &[] } else { after }].concat())
    }

    /// With the text of special tokens.
    pub fn decode(&self, ids: &[u32]) -> Result<String, Error> {
        if self.byte_level {
            return Ok(String::from_utf8_lossy(&ids.iter().flat_map(|&id| self.bytes(id)).collect::<Vec<_>>()).into());
        }
        self.inner.decode(ids, false).map_err(|cause| Error::Tokenizer(cause.to_string()))
    }

    pub(crate) fn encode_piece(&self, text: &str, add_special: bool) -> Result<Vec<u32>, Error> {
        let encoding =
            self.inner.encode_fast(text, add_special).map_err(|cause| Error::Tokenizer(cause.to_string()))?;
        Ok(encoding.get_ids().to_vec())
    }

    /// Parts of the text whose tokens together are those of the whole.
    pub(crate) fn independent_pieces<'a>(&self, text: &'a str) -> Vec<&'a str> {
        let cuts = self.added.find_iter(text).filter(|found| self.cuts[found.pattern()]).map(|found| found.start());
        let bounds: Vec<_> = [0].into_iter().chain(cuts).chain([text.len()]).collect();
        bounds.windows(2).map(|pair| &text[pair[0]..pair[1]]).collect()
    }

    /// Escapes special tokens, so that `encode` reads them as plain text, like llama.cpp's `parse_special = false`.
    pub fn escape_special(&self, text: &str) -> String {
        let mut starts: Vec<usize> = self.controls.find_overlapping_iter(text).map(|found| found.start()).collect();
        starts.sort_unstable();
        starts.dedup();
        let (mut escaped, mut copied) = (String::new(), 0);
        for start in starts {
            let cut = text.ceil_char_boundary(start + 1);
            escaped.extend([&text[copied..cut], ESCAPE_MARK]);
            copied = cut;
        }
        escaped + &text[copied..]
    }

    /// The same for a name, which a template may put between angle brackets.
    pub(crate) fn escape_name(&self, name: &str) -> String {
        let edge = if self.controls.is_match(&format!("<{name}></{name}>")) { ESCAPE_MARK } else { "" };
        format!("{edge}{}{edge}", self.escape_special(name))
    }

    pub(crate) fn unescape(text: &str) -> String {
        text.replace(ESCAPE_MARK, "")
    }

    pub fn id(&self, token: &str) -> Option<u32> {
        self.inner.token_to_id(token)
    }

    pub fn is_control(&self, id: u32) -> bool {
        self.inner.get_added_vocabulary().get_added_tokens_decoder().get(&id).is_some_and(|token| token.special)
    }

    /// Whether it is a control token that means nothing to the output parser.
    pub(crate) fn is_hidden(&self, id: u32) -> bool {
        self.is_control(id) && !self.markup.contains(&id)
    }

    /// One more than the largest id.
    pub fn id_limit(&self) -> u32 {
        self.id_limit
    }

    /// Whether the first token of a text starts with a space that is not part of it.
    pub(crate) fn marks_first_word(&self) -> bool {
        !self.byte_level
    }

    /// A token's bytes, which need not be whole characters. Ids that only pad the model's vocabulary have none.
    pub fn bytes(&self, id: u32) -> Vec<u8> {
        if let Some(added) = self.inner.get_added_vocabulary().get_added_tokens_decoder().get(&id) {
            return added.content.clone().into_bytes();
        }
        let token = self.inner.id_to_token(id).unwrap_or_default();
        if self.byte_level {
            return token.chars().map(byte_of).collect::<Option<_>>().unwrap_or_else(|| token.into_bytes());
        }
        let hex = token.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
        match hex.and_then(|hex| u8::from_str_radix(hex, 16).ok()) {
            Some(byte) => vec![byte],
            None => token.replace('▁', " ").into_bytes(),
        }
    }
}

fn is_tag(text: &str) -> bool {
    text.len() > 2 && text.starts_with('<') && text.ends_with('>')
}

/// In GPT-2's alphabet, visible Latin-1 characters stand for themselves, and the other bytes follow from U+0100.
fn byte_of(letter: char) -> Option<u8> {
    match letter as u32 {
        code @ (0x21..=0x7E | 0xA1..=0xAC | 0xAE..=0xFF) => Some(code as u8),
        code => (0..=0x20).chain(0x7F..=0xA0).chain([0xAD]).nth(code.checked_sub(0x100)? as usize),
    }
}
