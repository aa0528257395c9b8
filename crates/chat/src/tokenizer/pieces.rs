//! Tokenizes a long text piece by piece. That takes little memory, and can stop once there are too many tokens.

use super::Tokenizer;
use crate::{Error, check_waiter};

const PIECE_BYTES: usize = 16 << 10;
/// Tokenizing takes about 200 bytes for each byte of a piece.
const LONGEST_PIECE: usize = 1 << 20;
/// The text on each side that a cut is tried with.
const MARGIN: usize = 256;
const TRIES_IN_A_PIECE: usize = 8;
/// No real text has more bytes than this for each token.
const MOST_BYTES_A_TOKEN: usize = 32;
/// Used to estimate the tokens of a text that is not tokenized.
const USUAL_BYTES_A_TOKEN: usize = 4;

/// Refuses what cannot fit in `most` tokens, by its size alone.
pub fn check_size(bytes: usize, most: usize) -> Result<(), Error> {
    match bytes > most.saturating_mul(MOST_BYTES_A_TOKEN).max(LONGEST_PIECE) {
        true => Err(Error::TooLong { tokens: bytes / USUAL_BYTES_A_TOKEN }),
        false => Ok(()),
    }
}

/// Calls `encode` on each piece. Once the tokens are well over `most`, it fails with an estimate of their number.
pub fn encode(
    tokenizer: &Tokenizer,
    text: &str,
    most: usize,
    mut encode: impl FnMut(&str, &mut Vec<u32>) -> Result<(), Error>,
) -> Result<Vec<u32>, Error> {
    check_size(text.len(), most)?;
    let (mut tokens, mut done) = (Vec::new(), 0);
    for mut section in tokenizer.independent_pieces(text) {
        while !section.is_empty() {
            if tokens.len() > most.saturating_add(most / 8) && text.len() - done > PIECE_BYTES {
                return Err(Error::TooLong { tokens: tokens.len().saturating_mul(text.len()) / done });
            }
            check_waiter()?;
            let (end, next) = cut(tokenizer, section)?;
            encode(&section[..end], &mut tokens)?;
            (section, done) = (&section[next..], done + next);
        }
    }
    Ok(tokens)
}

/// Where the first piece ends and the next begins: at the end of a word or line, where that changes no token. A
/// text without such a place is cut all the same.
fn cut(tokenizer: &Tokenizer, text: &str) -> Result<(usize, usize), Error> {
    let around = |from: usize, to: usize| {
        tokenizer.encode_piece(&text[text.floor_char_boundary(from)..text.floor_char_boundary(to)], false)
    };
    for start in (PIECE_BYTES..text.len().min(LONGEST_PIECE)).step_by(PIECE_BYTES) {
        let start = text.floor_char_boundary(start);
        let letters = text[start..text.floor_char_boundary(start + PIECE_BYTES)].char_indices();
        let ends = letters.clone().zip(letters.skip(1)).filter(|((_, last), (_, next))| {
            last.is_alphanumeric() && !next.is_alphanumeric() || *last == '\n' && !next.is_whitespace()
        });
        for (_, (offset, letter)) in ends.take(TRIES_IN_A_PIECE) {
            let at = start + offset;
            let (whole, before) = (around(at - MARGIN, at + MARGIN)?, around(at - MARGIN, at)?);
            // SentencePiece puts a space before a text by itself.
            for next in at..=at + usize::from(letter == ' ') {
                if whole.strip_prefix(&before[..]) == Some(&around(next, at + MARGIN)?) {
                    return Ok((at, next));
                }
            }
        }
    }
    let end = text.floor_char_boundary(LONGEST_PIECE);
    Ok((end, end))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{GENERIC, chat};

    #[test]
    fn pieces_give_the_tokens_of_the_whole() {
        let (tokenizer, mut rng) = (chat(&GENERIC).tokenizer, fastrand::Rng::with_seed(1));
        let words = ["the", "keeper", " ", "  ", "\n", "'s", "12", "灯台", "。", "<|im_", "end|>", "e\u{301}", "-"];
        let text: String = (0..120_000).map(|_| words[rng.usize(..words.len())]).collect();
        for text in [text.replace("<|im_end|>", ""), text, "a".repeat(3 * PIECE_BYTES)] {
            assert_eq!(tokenizer.encode(&text, false).unwrap(), tokenizer.encode_piece(&text, false).unwrap());
        }
    }

    #[test]
    fn a_text_that_nobody_waits_for_is_not_read_to_its_end() {
        let (tokenizer, waiter, mut pieces) = (chat(&GENERIC).tokenizer, crate::Waiter::default(), 0);
        let (text, held) = ("1 ".repeat(40_000), std::cell::Cell::new(None));
        let work = waiter.watch(|| {
            encode(&tokenizer, &text, usize::MAX, |_, _| {
                pieces += 1;
                held.set(held.take().filter(|_| pieces < 2));
                Ok(())
            })
        });
        held.set(Some(waiter));
        assert!(matches!(work(), Err(Error::Abandoned)) && pieces == 2);
        assert!(tokenizer.encode(&text, false).is_ok());
    }

    #[test]
    fn a_text_far_too_long_is_not_read_to_its_end() {
        let (tokenizer, mut read) = (chat(&GENERIC).tokenizer, 0);
        let found = encode(&tokenizer, &"1 ".repeat(400_000), 1000, |piece, tokens| {
            read += piece.len();
            tokens.extend(tokenizer.encode_piece(piece, false)?);
            Ok(())
        });
        assert!(matches!(found, Err(Error::TooLong { tokens: 800_000 })) && read < 2 * PIECE_BYTES);
    }
}
