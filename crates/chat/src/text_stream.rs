//! The incremental detokenizer: turns tokens into a reply's parts as they arrive. It never splits a character. Stop
//! strings are matched only in the answer's text.

use crate::Tokenizer;
use crate::coaching::FinalAnswer;
use crate::output::{Parser, Part, Parts};
use crate::stops::Stops;

#[derive(Clone, Default)]
pub struct TextStream {
    /// The start of a character.
    partial: Vec<u8>,
    at_start: bool,
    /// Without one, all is text.
    parser: Option<Parser>,
    final_answer: Option<FinalAnswer>,
    stops: Stops,
    shows_controls: bool,
    /// The tokens still to come before a stop string counts.
    least_tokens: usize,
}

impl TextStream {
    /// For text that continues a prompt.
    pub fn continuation(stops: Vec<String>) -> Self {
        Self { stops: Stops::new(stops), ..Self::default() }
    }

    /// For a text of its own.
    pub fn reply(stops: Vec<String>) -> Self {
        Self { at_start: true, ..Self::continuation(stops) }
    }

    pub(crate) fn parsed(self, parser: Parser, final_answer: Option<FinalAnswer>) -> Self {
        Self { parser: Some(parser), final_answer, ..self }
    }

    /// With the stop string that ends it, or with the text of control tokens.
    pub fn showing(mut self, stop: bool, controls: bool) -> Self {
        (self.stops.is_shown, self.shows_controls) = (stop, controls);
        self
    }

    /// With stop strings ignored in its first tokens.
    pub fn at_least(self, least_tokens: usize) -> Self {
        Self { least_tokens, ..self }
    }

    /// Adds what is now safe to show. Control tokens have no text, but for the tags that a parser reads.
    pub fn push(&mut self, tokenizer: &Tokenizer, token: u32, parts: &mut Parts) {
        (self.stops.is_paused, self.least_tokens) = (self.least_tokens > 0, self.least_tokens.saturating_sub(1));
        let is_control = if self.parser.is_some() { tokenizer.is_hidden(token) } else { tokenizer.is_control(token) };
        if is_control && !self.shows_controls {
            return;
        }
        let bytes = tokenizer.bytes(token);
        let marked = std::mem::take(&mut self.at_start) && tokenizer.marks_first_word() && bytes.starts_with(b" ");
        self.push_bytes(&bytes[usize::from(marked)..], parts);
    }

    pub fn push_bytes(&mut self, bytes: &[u8], parts: &mut Parts) {
        self.partial.extend_from_slice(bytes);
        let tail = self.partial.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let unfinished = std::str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let whole = self.partial.len() - if unfinished { tail.len() } else { 0 };
        let (text, mut new) =
            (String::from_utf8_lossy(self.partial.drain(..whole).as_slice()).into_owned(), Parts::default());
        match &mut self.parser {
            Some(parser) => parser.push(&text, &mut new),
            None => new.push(Part::Text(text)),
        }
        self.pass_on(new, parts);
    }

    fn pass_on(&mut self, new: Parts, parts: &mut Parts) {
        for part in new.0 {
            let part = if let Some(answer) = &mut self.final_answer { answer.translate(part) } else { Some(part) };
            let Some(part) = part else { continue };
            match part {
                _ if self.stops.met.is_some() => {}
                Part::Text(text) => parts.push(Part::Text(self.stops.push(&text))),
                other => {
                    parts.push(Part::Text(self.stops.release()));
                    parts.push(other);
                }
            }
        }
    }

    pub fn is_reasoning(&self) -> bool {
        self.parser.as_ref().is_some_and(Parser::is_reasoning)
    }

    /// Whether the model has gone on after its calls, or has given its final answer, which ends the turn.
    pub fn has_ended(&self) -> bool {
        let has_answered = self.final_answer.as_ref().is_some_and(FinalAnswer::has_ended);
        self.parser.as_ref().is_some_and(|parser| parser.has_ended() || has_answered && parser.ends_with_calls())
    }

    /// For a reply that must run to its length: what follows a call is text.
    pub fn unending(self) -> Self {
        Self { parser: self.parser.map(|parser| parser.ending_with_calls(false)), ..self }
    }

    /// The stop string that has ended the text.
    pub fn stop(&self) -> Option<&str> {
        self.stops.met.as_deref()
    }

    /// Adds what was held back, less any unfinished character. `cut_off` says that the model did not choose to end.
    pub fn finish(&mut self, cut_off: bool, parts: &mut Parts) {
        let mut new = Parts::default();
        self.parser.take().into_iter().for_each(|mut parser| parser.finish(cut_off, &mut new));
        self.pass_on(new, parts);
        parts.push(Part::Text(self.stops.release()));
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
            let (mut rest, mut parts) = (bytes, Parts::default());
            while !rest.is_empty() {
                stream.push_bytes(rest.split_off(..rng.usize(..=rest.len().min(6))).unwrap(), &mut parts);
            }
            stream.finish(false, &mut parts);
            assert_eq!((parts.text(), stream.stop().is_some()), (expected.into(), stopped));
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
