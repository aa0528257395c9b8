//! Finds a reply that only repeats itself, which would otherwise run until the context is full.

use std::sync::Arc;

use dewar_chat::{Part, Tokenizer};

const LONGEST_PERIOD: usize = 1024;
/// A loop is at least this many rounds, and this many tokens. Files repeat far more than prose does.
const ROUNDS: usize = 4;
const PROSE_TOKENS: usize = 384;
const FILE_TOKENS: usize = 4096;
const FENCE: &str = "```";

#[derive(Clone)]
pub struct Repetition {
    /// What the reply may be copying: the prompt, less what the model wrote itself.
    source: Arc<str>,
    tokens: Vec<u32>,
    /// For each period, the latest tokens in a row that equal those one period earlier.
    matches: Vec<usize>,
    /// How many tokens there were when the call's arguments or the block of code began.
    file_start: Option<usize>,
    /// Raw text and structured output count as one file.
    is_all_file: bool,
    /// The first characters of the line.
    line: String,
    /// The source repeats enough to explain the reply up to this many tokens.
    excused_until: usize,
}

pub struct Loop {
    pub period: usize,
    pub rounds: usize,
}

impl Repetition {
    pub fn new(source: String, is_all_file: bool) -> Self {
        Self {
            source: source.into(),
            tokens: Vec::new(),
            matches: Vec::new(),
            file_start: is_all_file.then_some(0),
            is_all_file,
            line: String::new(),
            excused_until: 0,
        }
    }

    /// `parts` are those that the token gave.
    pub fn push(&mut self, tokenizer: &Tokenizer, token: u32, parts: &[Part]) -> Option<Loop> {
        let found = self.count(token);
        parts.iter().for_each(|part| self.follow(part));
        let (period, span) = found.filter(|_| self.tokens.len() > self.excused_until)?;
        let unit: Vec<u8> =
            self.tokens[self.tokens.len() - period..].iter().flat_map(|&id| tokenizer.bytes(id)).collect();
        let allowed = period * rounds_in(&self.source, &String::from_utf8_lossy(&unit));
        self.excused_until = self.tokens.len() - span + allowed;
        (span > allowed).then_some(Loop { period, rounds: span / period })
    }

    /// The shortest period that the reply's end has had for long enough, and for how many tokens.
    fn count(&mut self, token: u32) -> Option<(usize, usize)> {
        self.matches.resize(self.tokens.len().min(LONGEST_PERIOD), 0);
        for (matches, &earlier) in self.matches.iter_mut().zip(self.tokens.iter().rev()) {
            *matches = if earlier == token { *matches + 1 } else { 0 };
        }
        self.tokens.push(token);
        let in_file = self.file_start.map_or(0, |start| self.tokens.len() - start);
        let is_loop = |&(period, span): &(usize, usize)| {
            // The first round may have begun on the tokens that opened the file.
            span >= (ROUNDS * period).max(if span <= in_file + period { FILE_TOKENS } else { PROSE_TOKENS })
        };
        (1..).zip(&self.matches).map(|(period, matches)| (period, period + matches)).find(is_loop)
    }

    fn follow(&mut self, part: &Part) {
        match part {
            _ if self.is_all_file => {}
            Part::Call(_) => self.file_start = Some(self.tokens.len()),
            Part::Arguments(_) => {}
            Part::Text(text) | Part::Reasoning(text) => {
                for letter in text.chars() {
                    match letter {
                        '\n' => self.line.clear(),
                        _ if self.line.len() >= FENCE.len() || self.line.is_empty() && letter == ' ' => {}
                        _ => {
                            self.line.push(letter);
                            if self.line == FENCE {
                                self.file_start = self.file_start.xor(Some(self.tokens.len()));
                            }
                        }
                    }
                }
            }
        }
    }
}

/// How many rounds of `unit` a copy of the source could have, with as many again for a longer version of it. Only the
/// longest line is looked for, without white space and escapes, since tools number lines and JSON quotes them.
fn rounds_in(source: &str, unit: &str) -> usize {
    let unescaped = |text: &str| text.replace("\\n", "\n").replace("\\r", "").replace("\\t", "");
    let bare = |text: &str| text.replace(|letter: char| letter.is_whitespace() || letter == '\\', "");
    // A round may start in the middle of a line.
    let rounds = unescaped(&unit.repeat(3));
    let whole_lines =
        rounds.split_once('\n').and_then(|(_, rest)| rest.rsplit_once('\n')).map_or(unit, |(lines, _)| lines);
    let Some(line) = whole_lines.lines().map(bare).filter(|line| !line.is_empty()).max_by_key(String::len) else {
        return 0;
    };
    let count = |text: &str| bare(&unescaped(text)).matches(&line).count();
    let in_each_round = (count(&unit.repeat(3)) - count(&unit.repeat(2))).max(1);
    2 * count(source) / in_each_round
}
