//! Shows a reply as it comes. A terminal gets reasoning and code in styles of their own, and a pipe the answer alone.

use std::io::{self, IsTerminal, Write};

use console::Style;

use crate::ui::terminal::harmless;

/// Colours fenced and inline code. The text itself stays as it is, so that it can be copied.
#[derive(Default)]
struct CodeStyler {
    /// The current line. Its start is held back until it is known whether it is a fence.
    line: String,
    shown: usize,
    /// That of the open block.
    fence: Option<String>,
    is_inline_code: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Look {
    Prose,
    Fence,
    Code,
}

impl CodeStyler {
    fn push(&mut self, text: &str) -> Vec<(Look, String)> {
        let mut spans = Vec::new();
        for letter in text.chars() {
            self.line.push(letter);
            let start = self.line.trim_start();
            let marks = start.chars().take_while(|&mark| "`~".contains(mark) && start.starts_with(mark)).count();
            if letter != '\n' && marks == start.len() {
                continue;
            }
            let is_fence = marks >= 3
                && self.fence.as_ref().is_none_or(|open| start.starts_with(open) && start[marks..].trim().is_empty());
            for letter in self.line[self.shown..].chars() {
                let was_inline = self.is_inline_code;
                self.is_inline_code ^= letter == '`' && self.fence.is_none();
                let is_code = self.fence.is_some() || was_inline || self.is_inline_code;
                let look = if is_fence {
                    Look::Fence
                } else if is_code {
                    Look::Code
                } else {
                    Look::Prose
                };
                match spans.last_mut() {
                    Some((last, text)) if *last == look => String::push(text, letter),
                    _ => spans.push((look, letter.into())),
                }
            }
            self.shown = self.line.len();
            if letter == '\n' {
                let fence =
                    if is_fence { self.fence.take().xor(Some(start[..marks].into())) } else { self.fence.take() };
                *self = Self { fence, ..Self::default() };
            }
        }
        spans
    }
}

#[derive(Default)]
pub struct Printer {
    styler: CodeStyler,
    is_reasoning: bool,
}

impl Printer {
    /// It goes to the standard error, and only to a terminal.
    pub fn reasoning(&mut self, text: &str) -> io::Result<()> {
        if text.is_empty() || !io::stderr().is_terminal() {
            return Ok(());
        }
        let heading = if std::mem::replace(&mut self.is_reasoning, true) { "" } else { "Thinking\n│ " };
        let text = heading.to_owned() + &harmless(text).replace('\n', "\n│ ");
        write!(io::stderr(), "{}", Style::new().for_stderr().dim().apply_to(text))
    }

    fn end_reasoning(&mut self) -> io::Result<()> {
        if std::mem::take(&mut self.is_reasoning) { write!(io::stderr(), "\n\n") } else { Ok(()) }
    }

    pub fn answer(&mut self, text: &str) -> io::Result<()> {
        if text.is_empty() {
            return Ok(());
        }
        let mut out = self.end_reasoning().map(|()| io::stdout().lock())?;
        if !out.is_terminal() {
            return write!(out, "{text}").and_then(|()| out.flush());
        }
        for (look, text) in self.styler.push(&harmless(text)) {
            let style = [Style::new(), Style::new().dim(), Style::new().cyan()][look as usize].clone();
            write!(out, "{}", style.apply_to(text))?;
        }
        out.flush()
    }

    pub fn end(&mut self) -> io::Result<()> {
        self.answer("\n")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn code_is_told_from_prose_in_any_chunks_and_no_character_is_lost() {
        use Look::*;
        let expected = [
            (Prose, "Use "),
            (Code, "`ls`"),
            (Prose, " or\n"),
            (Fence, "  ````md\n"),
            (Code, "```\n~~~~\n`a\n"),
            (Fence, "````\n"),
            (Code, "`b`"),
            (Prose, " ~ 2\n\n"),
        ];
        let text = String::from_iter(expected.map(|(_, text)| text));
        let letters = |spans: Vec<(Look, String)>| {
            spans.into_iter().flat_map(|(look, text)| Vec::from_iter(text.chars().map(|it| (look, it))))
        };
        for size in [1, 2, 5, 100] {
            let mut styler = CodeStyler::default();
            let found = text.as_bytes().chunks(size).flat_map(|chunk| styler.push(str::from_utf8(chunk).unwrap()));
            assert!(
                letters(found.collect()).eq(letters(expected.map(|(look, text)| (look, text.into())).into())),
                "{size}"
            );
        }
    }
}
