//! From placed letters to text in reading order. Lengths are in multiples of the font's size.

use unicode_normalization::UnicodeNormalization;

use super::glyphs::Span;

const SPACE: f64 = 0.14;
/// A wider gap parts cells or columns.
const GUTTER: f64 = 0.8;
/// Narrower columns are a table's, which is read row by row.
const COLUMN: f64 = 9.0;
/// Between baselines: more than the first parts paragraphs, and more than the second ends a set of columns.
const PARAGRAPH: f64 = 1.7;
const SECTION: f64 = 4.0;
/// Accents that some producers draw on their own, each with its combining form.
const ACCENTS: [(&str, char); 9] = [
    ("`", '\u{300}'),
    ("´", '\u{301}'),
    ("ˆ", '\u{302}'),
    ("˜", '\u{303}'),
    ("˘", '\u{306}'),
    ("¨", '\u{308}'),
    ("˚", '\u{30A}'),
    ("ˇ", '\u{30C}'),
    ("¸", '\u{327}'),
];

/// From left to right.
type Row<'a> = Vec<&'a Span>;

pub fn text(glyphs: Vec<Span>) -> String {
    let spans = joined(glyphs);
    let mut directions =
        [0, 1, 2, 3].map(|turns| spans.iter().filter(|span| span.quarter_turns == turns).collect::<Vec<_>>());
    directions.sort_by_key(|spans| std::cmp::Reverse(spans.len()));
    let mut out = String::new();
    directions.into_iter().for_each(|spans| write_rows(&rows(spans), &mut out));
    let plain = |letter: char| -> Vec<char> {
        match letter {
            '\u{FB00}'..='\u{FB06}' => letter.nfkc().collect(),
            '\u{A0}' => vec![' '],
            _ => Vec::from_iter((letter == '\n' || !letter.is_control()).then_some(letter)),
        }
    };
    out.trim().chars().flat_map(plain).nfc().collect()
}

/// Runs of letters that were drawn one after another.
fn joined(glyphs: Vec<Span>) -> Vec<Span> {
    let (mut spans, mut after_space) = (Vec::<Span>::new(), false);
    for glyph in glyphs {
        if !glyph.text.is_empty() && glyph.text.trim().is_empty() {
            after_space = true;
            continue;
        }
        let goes_on = |last: &&mut Span| {
            let (size, gap) = (last.size.max(glyph.size), glyph.left - last.right);
            last.quarter_turns == glyph.quarter_turns
                && (last.baseline - glyph.baseline).abs() < 0.5 * size
                && (-size..GUTTER * size).contains(&gap)
        };
        match spans.last_mut().filter(goes_on) {
            Some(last) => extend(last, &glyph, after_space),
            None => spans.push(glyph),
        }
        after_space = false;
    }
    spans.retain(|span| !span.text.is_empty());
    spans
}

fn extend(span: &mut Span, glyph: &Span, after_space: bool) {
    let gap = (glyph.left - span.right) / span.size.max(glyph.size);
    let accent_in = |text: &str| ACCENTS.into_iter().find(|accent| gap < -0.2 && text.ends_with(accent.0));
    match (accent_in(&span.text), accent_in(&glyph.text)) {
        (Some((accent, combining)), _) => {
            span.text.truncate(span.text.len() - accent.len());
            span.text.extend(glyph.text.chars().chain([combining]));
        }
        (None, Some((_, combining))) => span.text.push(combining),
        (None, None) => span.text.extend([if after_space || gap > SPACE { " " } else { "" }, &glyph.text]),
    }
    if glyph.size > span.size {
        (span.size, span.baseline) = (glyph.size, glyph.baseline);
    }
    span.right = span.right.max(glyph.right);
}

fn rows(mut spans: Vec<&Span>) -> Vec<Row<'_>> {
    spans.sort_by(|a, b| a.baseline.total_cmp(&b.baseline));
    let mut rows: Vec<Row> = Vec::new();
    for span in spans {
        match rows.last_mut().filter(|row| span.baseline - row[0].baseline < 0.5 * span.size.max(row[0].size)) {
            Some(row) => row.push(span),
            None => rows.push(vec![span]),
        }
    }
    rows.iter_mut().for_each(|row| row.sort_by(|a, b| a.left.total_cmp(&b.left)));
    rows
}

/// How far below one row another is.
fn drop_between(above: &Row, below: &Row) -> f64 {
    (below[0].baseline - above[0].baseline) / above[0].size.min(below[0].size)
}

fn write_rows(mut rows: &[Row], out: &mut String) {
    while let Some(row) = rows.first() {
        if let Some((count, gutter)) = columns(rows) {
            let (left, right) = rows[..count].iter().flatten().partition(|span| span.left < gutter);
            [left, right].into_iter().for_each(|side| write_rows(&self::rows(side), out));
            rows = &rows[count..];
            continue;
        }
        let mut line = row[0].text.clone();
        for pair in row.windows(2) {
            let gap = (pair[1].left - pair[0].right) / pair[1].size;
            line.extend([
                if gap >= GUTTER {
                    "  "
                } else if gap.abs() > SPACE {
                    " "
                } else {
                    ""
                },
                &pair[1].text,
            ]);
        }
        out.extend(in_spoken_order(&line).into_iter().chain(['\n']));
        rows = &rows[1..];
        if rows.first().is_none_or(|next| drop_between(row, next) > PARAGRAPH) {
            out.push('\n');
        }
    }
}

/// The most rows from the first on that a gutter runs through with prose on both sides, and where it is.
fn columns(rows: &[Row]) -> Option<(usize, f64)> {
    let (mut gaps, mut found) = (vec![(f64::MIN, f64::MAX)], None);
    for (index, row) in rows.iter().enumerate() {
        if index > 0 && drop_between(&rows[index - 1], row) > SECTION {
            break;
        }
        for span in row {
            let parts =
                gaps.iter().flat_map(|&(start, end)| [(start, end.min(span.left)), (start.max(span.right), end)]);
            gaps = parts.filter(|(start, end)| end - start >= GUTTER * span.size.min(rows[0][0].size)).collect();
        }
        let is_gutter = |&&(start, end): &&(f64, f64)| {
            let (left, right): (Vec<_>, Vec<_>) = rows[..=index]
                .iter()
                .map(|row| (row.iter().rfind(|span| span.right <= start), row.iter().find(|span| span.left >= end)))
                .unzip();
            start > f64::MIN && end < f64::MAX && is_prose(&left) && is_prose(&right)
        };
        found = gaps.iter().find(is_gutter).map(|(start, end)| (index + 1, (start + end) / 2.0)).or(found);
    }
    found
}

fn is_prose(lines: &[Option<&&Span>]) -> bool {
    // Chinese and Japanese have no spaces.
    let has_words = |letter| letter == ' ' || letter >= '\u{3000}';
    let is_long = |span: &&&&Span| span.right - span.left >= COLUMN * span.size && span.text.contains(has_words);
    let long = lines.iter().flatten().filter(is_long).count();
    long >= 3 && 2 * long >= lines.iter().flatten().count()
}

pub fn is_leftward(letter: char) -> bool {
    matches!(letter, '\u{590}'..='\u{65F}' | '\u{66A}'..='\u{6EF}' | '\u{FB1D}'..='\u{FEFC}')
}

/// Hebrew and Arabic are drawn from the left like all else. A line goes the way of most of its letters.
fn in_spoken_order(line: &str) -> Vec<char> {
    let mut letters: Vec<_> = line.chars().collect();
    let count = |test: fn(char) -> bool| letters.iter().filter(|&&letter| test(letter)).count();
    let goes_left = 2 * count(is_leftward) > count(char::is_alphabetic);
    if goes_left {
        letters.reverse();
    }
    let goes = |letter: &char, left: bool| letter.is_alphanumeric() && is_leftward(*letter) == left;
    for run in letters.split_mut(|letter| goes(letter, goes_left)) {
        let is_against = |letter| goes(letter, !goes_left);
        if let Some((first, last)) = run.iter().position(is_against).zip(run.iter().rposition(is_against)) {
            run[first..=last].reverse();
        }
    }
    letters
}
