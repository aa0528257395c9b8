//! Streaming JSON repair. It copies one value as the model writes it, and fixes the mistakes that have only one
//! reading: a raw line break or an unknown escape in a string, a lone surrogate, a trailing comma, and Python's quotes
//! and literals.

use serde_json::Value;

/// Well within what JSON readers take.
const DEEPEST: usize = 64;
const LONGEST_WORD: usize = 400;

#[derive(Clone, Copy, Default, PartialEq)]
enum Expect {
    #[default]
    Value,
    /// An item of an array or a key of an object, or its end.
    Member,
    Colon,
    Comma,
}

#[derive(Clone, Default)]
enum Lexeme {
    #[default]
    None,
    Word(String),
    Text {
        quote: char,
        escape: String,
    },
}

pub struct Broken;

#[derive(Clone, Default)]
pub struct JsonRepair {
    /// The closing bracket of each open array and object.
    open: Vec<char>,
    /// What comes after the lexeme.
    expect: Expect,
    lexeme: Lexeme,
    /// A comma is written only once something follows it.
    owes_comma: bool,
    /// The outermost object's latest key.
    pub key: Option<String>,
}

/// Writes a character inside a JSON string.
pub fn escape(letter: char, out: &mut String) {
    match letter {
        '"' | '\\' | ..' ' => {
            let quoted = Value::from(letter.to_string()).to_string();
            *out += &quoted[1..quoted.len() - 1];
        }
        _ => out.push(letter),
    }
}

impl JsonRepair {
    /// Repairs a whole text.
    pub fn repair(text: &str) -> Option<String> {
        let (mut repair, mut out) = (Self::default(), String::new());
        text.chars().chain([' ']).try_for_each(|letter| repair.push(letter, &mut out)).ok()?;
        repair.is_done().then_some(out)
    }

    pub fn is_done(&self) -> bool {
        self.open.is_empty() && self.expect == Expect::Comma && matches!(self.lexeme, Lexeme::None)
    }

    /// What it writes never ends inside an escape. After an error, only `close` may follow.
    pub fn push(&mut self, letter: char, out: &mut String) -> Result<(), Broken> {
        match &mut self.lexeme {
            Lexeme::Text { .. } => return self.push_text(letter, out),
            Lexeme::Word(word) if is_in_word(letter) && word.len() < LONGEST_WORD => {
                word.push(letter);
                return Ok(());
            }
            Lexeme::Word(word) => {
                *out += scalar(word).ok_or(Broken)?;
                self.lexeme = Lexeme::None;
            }
            Lexeme::None => {}
        }
        let wants_key = self.expect == Expect::Member && self.open.last() == Some(&'}');
        match (self.expect, letter) {
            (_, ' ' | '\n' | '\r' | '\t') => {}
            (Expect::Colon, ':') => {
                out.push(':');
                self.expect = Expect::Value;
            }
            (Expect::Comma, ',') if !self.open.is_empty() => (self.expect, self.owes_comma) = (Expect::Member, true),
            (Expect::Comma | Expect::Member, _) if self.open.last() == Some(&letter) => {
                out.extend(self.open.pop());
                (self.expect, self.owes_comma) = (Expect::Comma, false);
            }
            (Expect::Value | Expect::Member, '"' | '\'') => {
                self.begin(out, "\"", if wants_key { Expect::Colon } else { Expect::Comma });
                self.lexeme = Lexeme::Text { quote: letter, escape: String::new() };
                if wants_key && self.open.len() == 1 {
                    self.key = Some(String::new());
                }
            }
            (Expect::Value | Expect::Member, '{' | '[') if !wants_key && self.open.len() < DEEPEST => {
                self.begin(out, if letter == '{' { "{" } else { "[" }, Expect::Member);
                self.open.push(if letter == '{' { '}' } else { ']' });
            }
            (Expect::Value | Expect::Member, _) if !wants_key && is_in_word(letter) => {
                self.begin(out, "", Expect::Comma);
                self.lexeme = Lexeme::Word(letter.into());
            }
            _ => return Err(Broken),
        }
        Ok(())
    }

    fn begin(&mut self, out: &mut String, start: &str, then: Expect) {
        out.extend(std::mem::take(&mut self.owes_comma).then_some(','));
        *out += start;
        self.expect = then;
    }

    fn push_text(&mut self, letter: char, out: &mut String) -> Result<(), Broken> {
        let Lexeme::Text { quote, escape: held } = &mut self.lexeme else { return Err(Broken) };
        let text = match (held.as_str(), letter) {
            ("", _) if letter == *quote => {
                out.push('"');
                self.lexeme = Lexeme::None;
                return Ok(());
            }
            ("", _) if letter != '\\' => letter.to_string(),
            ("\\", _) if letter == *quote => letter.to_string(),
            ("\\", _) if !"\"\\/bfnrtu".contains(letter) => format!("\\{letter}"),
            _ => {
                held.push(letter);
                match serde_json::from_str(&format!("\"{held}\"")) {
                    Ok(text) => text,
                    Err(_) if is_unfinished(held) => return Ok(()),
                    // Four digits that are no character are half of one.
                    Err(_)
                        if held.get(2..6).is_some_and(|unit| unit.bytes().all(|digit| digit.is_ascii_hexdigit())) =>
                    {
                        let after = std::mem::take(held).split_off(6);
                        let mut letters = [char::REPLACEMENT_CHARACTER].into_iter().chain(after.chars());
                        return letters.try_for_each(|letter| self.push(letter, out));
                    }
                    Err(_) => return Err(Broken),
                }
            }
        };
        held.clear();
        text.chars().for_each(|letter| escape(letter, out));
        if self.expect == Expect::Colon && self.open.len() == 1 {
            self.key.get_or_insert_default().push_str(&text);
        }
        Ok(())
    }

    /// Ends whatever is open inside the outermost `kept` brackets, so that what was written stays valid.
    pub fn close(&mut self, kept: usize, out: &mut String) {
        match std::mem::take(&mut self.lexeme) {
            Lexeme::Text { .. } => out.push('"'),
            Lexeme::Word(_) => *out += "null",
            Lexeme::None => {}
        }
        match self.expect {
            Expect::Colon => *out += ":null",
            Expect::Value => *out += "null",
            Expect::Member | Expect::Comma => {}
        }
        out.extend(self.open.drain(kept.min(self.open.len())..).rev());
    }
}

/// The longest escape is a surrogate pair.
fn is_unfinished(escape: &str) -> bool {
    let fits = |(at, byte): (usize, u8)| match at % 6 {
        0 => byte == b'\\',
        1 => byte == b'u',
        _ => byte.is_ascii_hexdigit(),
    };
    escape.len() < 12 && escape.bytes().enumerate().all(fits)
}

fn is_in_word(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || "+-.".contains(letter)
}

/// A number keeps its spelling.
fn scalar(word: &str) -> Option<&str> {
    match word {
        "True" => Some("true"),
        "False" => Some("false"),
        "None" => Some("null"),
        _ => serde_json::from_str::<Value>(word).is_ok().then_some(word),
    }
}
