//! Turns tokens into text as they arrive. It never splits a character, and never shows part of a stop string.

use crate::Tokenizer;

#[derive(Default)]
pub struct TextStream {
    stops: Vec<String>,
    /// The start of a character.
    partial: Vec<u8>,
    /// Text that may be the start of a stop string.
    held: String,
    stopped: bool,
    at_start: bool,
}

impl TextStream {
    /// For text that continues a prompt.
    pub fn continuation(mut stops: Vec<String>) -> Self {
        stops.retain(|stop| !stop.is_empty());
        Self { stops, ..Self::default() }
    }

    /// For a text of its own.
    pub fn reply(stops: Vec<String>) -> Self {
        Self { at_start: true, ..Self::continuation(stops) }
    }

    /// The text that is now safe to show. Control tokens have none.
    pub fn push(&mut self, tokenizer: &Tokenizer, token: u32) -> String {
        if tokenizer.is_control(token) {
            return String::new();
        }
        let bytes = tokenizer.bytes(token);
        let marked = std::mem::take(&mut self.at_start) && tokenizer.marks_first_word() && bytes.starts_with(b" ");
        self.push_bytes(&bytes[usize::from(marked)..])
    }

    fn push_bytes(&mut self, bytes: &[u8]) -> String {
        self.partial.extend_from_slice(bytes);
        let tail = self.partial.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let unfinished = std::str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let whole = self.partial.len() - if unfinished { tail.len() } else { 0 };
        self.held.push_str(&String::from_utf8_lossy(self.partial.drain(..whole).as_slice()));

        // The stop string that ends first wins, so the result does not depend on where tokens end.
        let found = self.stops.iter().filter_map(|stop| self.held.find(stop).map(|at| (at + stop.len(), at))).min();
        if let Some((_, at)) = found {
            self.held.truncate(at);
            self.partial.clear();
            self.stopped = true;
            return std::mem::take(&mut self.held);
        }
        let may_stop = |&at: &usize| self.stops.iter().any(|stop| stop.starts_with(&self.held[at..]));
        let safe = self.held.char_indices().map(|(at, _)| at).find(may_stop).unwrap_or(self.held.len());
        self.held.drain(..safe).collect()
    }

    /// Whether a stop string was met, which ends the text.
    pub fn is_stopped(&self) -> bool {
        self.stopped
    }

    /// What was held back when the tokens ended. A character that was cut off is dropped.
    pub fn finish(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn check(bytes: &[u8], stops: &[&str], expected: &str, stopped: bool) {
        let mut rng = fastrand::Rng::with_seed(3);
        for _ in 0..200 {
            let mut stream = TextStream::continuation(stops.iter().map(|&stop| stop.into()).collect());
            let (mut rest, mut text) = (bytes, String::new());
            while !rest.is_empty() && !stream.is_stopped() {
                text += &stream.push_bytes(rest.split_off(..rng.usize(..=rest.len().min(6))).unwrap());
            }
            assert_eq!((text + &stream.finish(), stream.is_stopped()), (expected.into(), stopped));
        }
    }

    #[test]
    fn characters_stay_whole_however_bytes_arrive() {
        check("灯台 🦀 é".as_bytes(), &[], "灯台 🦀 é", false);
        check(b"a\xF0\x9Fb\xFF\x80c", &[], &String::from_utf8_lossy(b"a\xF0\x9Fb\xFF\x80c"), false);
        check(b"cut \xF0\x9F", &[], "cut ", false);
    }

    #[test]
    fn stop_strings_end_the_text_and_are_never_shown() {
        check("one 台二 three".as_bytes(), &["台二"], "one ", true);
        check(b"aaab", &["aab"], "a", true);
        check(b"xabcd", &["abcd", "bc"], "xa", true);
        check(b"almost EN", &["END", ""], "almost EN", false);
    }
}
