//! Splits code into runs that the page colours.

use std::sync::LazyLock;

use syntect::easy::ScopeRegionIterator;
use syntect::parsing::{ParseState, Scope, ScopeStack, SyntaxSet};
use syntect::util::LinesWithEndings;

/// The grammars backtrack, so longer code and lines stay plain.
const LONGEST_CODE: usize = 64 << 10;
const LONGEST_LINE: usize = 1000;
/// TextMate's scopes, and the classes that they get. The first that applies wins.
const CLASSES: [(&str, &str); 8] = [
    ("comment", "comment"),
    ("string", "string"),
    ("constant", "constant"),
    ("keyword.operator", ""),
    ("keyword", "keyword"),
    ("storage", "keyword"),
    ("entity.name", "name"),
    ("support", "name"),
];

static SYNTAXES: LazyLock<SyntaxSet> = LazyLock::new(SyntaxSet::load_defaults_newlines);

/// Each run with its class, which is empty for plain text. `None` if the code is not highlighted.
pub fn runs(language: &str, code: &str) -> Option<Vec<(&'static str, String)>> {
    if code.len() > LONGEST_CODE || code.lines().any(|line| line.len() > LONGEST_LINE) {
        return None;
    }
    let nearest = match language {
        "typescript" | "ts" | "tsx" | "jsx" => "js",
        "shell" | "console" => "sh",
        "csharp" => "cs",
        other => other,
    };
    let (mut state, mut stack) = (ParseState::new(SYNTAXES.find_syntax_by_token(nearest)?), ScopeStack::new());
    let classes: Vec<_> = CLASSES.iter().filter_map(|&(scope, class)| Some((Scope::new(scope).ok()?, class))).collect();
    let mut runs: Vec<(&str, String)> = Vec::new();
    for line in LinesWithEndings::from(code) {
        for (text, change) in ScopeRegionIterator::new(&state.parse_line(line, &SYNTAXES).ok()?, line) {
            stack.apply(change).ok()?;
            let found = classes.iter().find(|(scope, _)| stack.scopes.iter().any(|&open| scope.is_prefix_of(open)));
            let class = found.map_or("", |found| found.1);
            match runs.last_mut() {
                Some(last) if last.0 == class || text.is_empty() => last.1.push_str(text),
                _ => runs.push((class, text.into())),
            }
        }
    }
    Some(runs)
}
