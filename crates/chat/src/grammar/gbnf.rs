//! Translates llama.cpp's GBNF into llguidance's Lark.
//!
//! GBNF has no lexer, and llguidance's never backs up. So a grammar without recursion becomes one terminal, and in any
//! other each character is a terminal. Both match just what the original does.

use std::collections::HashMap;
use std::fmt::Write;
use std::iter::Peekable;
use std::str::Chars;

use super::lark::literal;

const MOST_RULES: usize = 1000;
const MOST_BYTES: usize = 1 << 20;

#[derive(PartialEq)]
enum Token {
    Name(String),
    Defines,
    /// What matches some text, in Lark.
    Atom(String),
    /// A bracket, a bar or a count, which Lark spells alike.
    Sign(String),
}

/// Lark's rules, of which the first is called `given`.
pub fn to_lark(grammar: &str) -> Result<String, String> {
    if grammar.len() > MOST_BYTES {
        return Err(format!("it is over {} MiB", MOST_BYTES >> 20));
    }
    if !grammar.contains("::=") {
        return Err("it must be in GBNF, with rules such as `root ::= \"yes\" | \"no\"`".into());
    }
    let tokens = tokens(&mut grammar.trim_start_matches('\u{FEFF}').chars().peekable())?;
    let starts: Vec<_> = (1..tokens.len()).filter(|&at| tokens[at] == Token::Defines).map(|at| at - 1).collect();
    if starts.first() != Some(&0) || starts.len() > MOST_RULES {
        return Err(format!("it must be 1 to {MOST_RULES} rules"));
    }
    let ends = starts[1..].iter().copied().chain([tokens.len()]);
    let (mut numbers, mut bodies) = (HashMap::new(), Vec::new());
    for (&start, end) in starts.iter().zip(ends) {
        let [Token::Name(name), _, body @ ..] = &tokens[start..end] else { return Err("`::=` follows no name".into()) };
        numbers.insert(name.as_str(), bodies.len());
        bodies.push(body);
    }
    let number = |name: &str| numbers.get(name).copied().ok_or_else(|| format!("it has no rule `{name:.64}`"));
    let uses = |body: &&[Token]| {
        body.iter().filter_map(|token| if let Token::Name(name) = token { Some(number(name)) } else { None }).collect()
    };
    let uses: Vec<Vec<usize>> = bodies.iter().map(uses).collect::<Result<_, _>>()?;
    let root = number("root")?;
    let regular = regular(&uses);
    let stem = if regular[root] { "GIVEN_" } else { "given_" };
    let mut lark = format!("given: {stem}{root}");
    for (index, body) in bodies.iter().enumerate().filter(|&(index, _)| regular[index] || !regular[root]) {
        _ = write!(lark, "\n{stem}{index}:");
        // Lark has no empty alternative.
        let mut is_empty = true;
        for token in *body {
            _ = match token {
                Token::Name(name) => write!(lark, " {stem}{}", number(name)?),
                Token::Sign(sign) if is_empty && (sign == "|" || sign == ")") => write!(lark, " \"\" {sign}"),
                Token::Atom(text) | Token::Sign(text) => write!(lark, " {text}"),
                Token::Defines => return Err("`::=` follows no name".into()),
            };
            is_empty = matches!(token, Token::Sign(sign) if sign == "|" || sign == "(");
        }
        lark += if is_empty { " \"\"" } else { "" };
    }
    Ok(lark)
}

/// Which rules lead to no recursion.
fn regular(uses: &[Vec<usize>]) -> Vec<bool> {
    let mut regular = vec![false; uses.len()];
    let next =
        |regular: &[bool]| (0..uses.len()).find(|&at| !regular[at] && uses[at].iter().all(|&used| regular[used]));
    while let Some(rule) = next(&regular) {
        regular[rule] = true;
    }
    regular
}

fn tokens(text: &mut Peekable<Chars>) -> Result<Vec<Token>, String> {
    let mut tokens = Vec::new();
    while let Some(first) = text.next() {
        let mut run = |goes_on: fn(&char) -> bool| String::from_iter(std::iter::from_fn(|| text.next_if(goes_on)));
        tokens.push(match first {
            '#' => {
                run(|letter| !"\r\n".contains(*letter));
                continue;
            }
            _ if first.is_whitespace() => continue,
            _ if is_in_name(&first) => Token::Name(format!("{first}{}", run(is_in_name))),
            ':' if run(|letter| ":=".contains(*letter)) == ":=" => Token::Defines,
            '(' | ')' | '|' | '*' | '+' | '?' => Token::Sign(first.into()),
            '{' => {
                let counts = run(|letter| letter.is_ascii_digit() || ", ".contains(*letter)).replace(' ', "");
                text.next_if_eq(&'}').ok_or("a count in braces is not closed")?;
                Token::Sign(format!("{{{counts}}}"))
            }
            '.' => Token::Atom("/(?s:.)/".into()),
            '"' => Token::Atom(string(text)?),
            '[' => Token::Atom(class(text)?),
            '<' | '!' => return Err("tokens cannot be named in it".into()),
            _ => return Err(format!("{first:?} has no meaning in GBNF")),
        });
    }
    Ok(tokens)
}

fn is_in_name(letter: &char) -> bool {
    letter.is_ascii_alphanumeric() || "-_".contains(*letter)
}

fn string(text: &mut Peekable<Chars>) -> Result<String, String> {
    let mut letters = Vec::new();
    while text.next_if_eq(&'"').is_none() {
        letters.push(literal(&character(text)?.to_string()));
    }
    Ok(if letters.is_empty() { literal("") } else { format!("({})", letters.join(" ")) })
}

fn class(text: &mut Peekable<Chars>) -> Result<String, String> {
    let mut class = String::from_iter(text.next_if_eq(&'^'));
    while text.next_if_eq(&']').is_none() {
        _ = write!(class, "\\x{{{:X}}}", u32::from(character(text)?));
        let mut ahead = text.clone();
        if ahead.next() == Some('-') && ahead.next() != Some(']') {
            text.next();
            _ = write!(class, "-\\x{{{:X}}}", u32::from(character(text)?));
        }
    }
    Ok(format!("/[{class}]/"))
}

fn character(text: &mut Peekable<Chars>) -> Result<char, String> {
    const UNCLOSED: &str = "a string or a class is not closed";
    let digits = match text.next().ok_or(UNCLOSED)? {
        '\\' => match text.next().ok_or(UNCLOSED)? {
            'n' => return Ok('\n'),
            'r' => return Ok('\r'),
            't' => return Ok('\t'),
            'x' => 2,
            'u' => 4,
            'U' => 8,
            sign if sign.is_ascii_punctuation() => return Ok(sign),
            other => return Err(format!("`\\{other}` is no escape")),
        },
        plain => return Ok(plain),
    };
    let code = u32::from_str_radix(&String::from_iter(text.take(digits)), 16).ok();
    code.and_then(char::from_u32).ok_or_else(|| "an escape names no character".into())
}
