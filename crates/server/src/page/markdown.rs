//! Markdown as steps from which the page builds elements: a string is text, `[tag, properties]` opens an element, and
//! `null` closes one. The text never becomes a tag or a property's name, so no reply can add markup.

use std::ops::Range;

use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};
use serde_json::{Value, json};

use super::highlight;

/// Browsers lay out deeper trees slowly, or not at all.
const DEEPEST: usize = 32;

enum Shown {
    Element(Value),
    /// Its marks are more likely to be meant as they stand.
    AsWritten,
    Contents,
}

fn shown(tag: &Tag, source: &str, range: &Range<usize>, is_in_head: bool) -> Shown {
    let plain = |name: &str| Shown::Element(json!([name, {}]));
    let (before, written, after) = (&source[..range.start], &source[range.clone()], &source[range.end..]);
    let is_word = |letter: char| letter.is_ascii_alphanumeric();
    match tag {
        // Such as 2*3*4 and __init__.
        Tag::Emphasis | Tag::Strong if before.ends_with(is_word) || after.starts_with(is_word) => Shown::AsWritten,
        Tag::Strong if written.starts_with("__") => Shown::AsWritten,
        Tag::Strikethrough if !written.starts_with("~~") => Shown::AsWritten,
        Tag::Emphasis => plain("em"),
        Tag::Strong => plain("strong"),
        Tag::Strikethrough => plain("del"),
        // A picture is only linked, since loading it would tell its host.
        Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. } => {
            let url: &str = dest_url;
            if url.starts_with("https://") || url.starts_with("http://") {
                Shown::Element(json!(["a", {"href": url, "title": url, "target": "_blank", "rel": "noreferrer"}]))
            } else {
                Shown::AsWritten
            }
        }
        Tag::Paragraph => plain("p"),
        Tag::HtmlBlock => Shown::Element(json!(["p", {"className": "source"}])),
        // The page's own title is the only h1.
        Tag::Heading { level, .. } => plain(&format!("h{}", (*level as usize + 1).min(6))),
        Tag::BlockQuote(_) => plain("blockquote"),
        Tag::List(Some(start)) => Shown::Element(json!(["ol", {"start": start}])),
        Tag::List(None) => plain("ul"),
        Tag::Item => plain("li"),
        Tag::Table(_) => plain("table"),
        Tag::TableHead | Tag::TableRow => plain("tr"),
        Tag::TableCell => plain(if is_in_head { "th" } else { "td" }),
        _ => Shown::Contents,
    }
}

fn code_block(language: &str, code: &str, highlights: bool) -> Vec<Value> {
    let code = code.strip_suffix('\n').unwrap_or(code);
    let runs = highlights.then(|| highlight::runs(language, code)).flatten().unwrap_or_else(|| vec![("", code.into())]);
    let spans = runs.into_iter().flat_map(|(class, text)| match class {
        "" => vec![json!(text)],
        _ => vec![json!(["span", {"className": class}]), json!(text), Value::Null],
    });
    [json!(["pre", {"title": language}])].into_iter().chain(spans).chain([Value::Null]).collect()
}

pub fn steps(source: &str, highlights: bool) -> Vec<Value> {
    let options = Options::ENABLE_TABLES | Options::ENABLE_STRIKETHROUGH | Options::ENABLE_TASKLISTS;
    let mut events = Parser::new_ext(source, options).into_offset_iter();
    // For each open tag, whether it opened an element.
    let mut open: Vec<bool> = Vec::new();
    let (mut steps, mut is_in_head, mut text_end) = (Vec::new(), false, 0);
    while let Some((event, range)) = events.next() {
        match event {
            Event::Start(Tag::CodeBlock(kind)) => {
                let info = if let CodeBlockKind::Fenced(info) = &kind { &**info } else { "" };
                let lines =
                    events.by_ref().map_while(|(it, _)| if let Event::Text(text) = it { Some(text) } else { None });
                let code: String = lines.map(|line| line.into_string()).collect();
                steps.extend(code_block(info.split([' ', ',']).next().unwrap_or_default(), &code, highlights));
            }
            Event::Start(tag) => {
                is_in_head |= tag == Tag::TableHead;
                match shown(&tag, source, &range, is_in_head) {
                    Shown::Element(step) if open.len() < DEEPEST => {
                        steps.push(step);
                        open.push(true);
                    }
                    Shown::Element(_) | Shown::Contents => open.push(false),
                    Shown::AsWritten => {
                        steps.push(json!(source[range.clone()]));
                        text_end = range.end;
                        events.find(|(event, ended)| *event == Event::End(tag.to_end()) && *ended == range);
                    }
                }
            }
            Event::End(tag) => {
                is_in_head &= tag != TagEnd::TableHead;
                steps.extend(open.pop().filter(|&opened| opened).map(|_| Value::Null));
            }
            Event::Text(text) => {
                // A model's backslashes are those of paths and formulas, except before a bar in a table.
                let is_escaped =
                    range.start > text_end && source[..range.start].ends_with('\\') && !text.starts_with('|');
                steps.push(json!(format!("{}{text}", if is_escaped { "\\" } else { "" })));
                text_end = range.end;
            }
            Event::Code(code) => steps.extend([json!(["code", {}]), json!(*code), Value::Null]),
            Event::SoftBreak | Event::HardBreak => {
                steps.extend(source[range].starts_with('\\').then(|| json!("\\")));
                steps.extend([json!(["br", {}]), Value::Null]);
            }
            Event::Rule => steps.extend([json!(["hr", {}]), Value::Null]),
            Event::TaskListMarker(is_done) => steps.push(json!(if is_done { "☑ " } else { "☐ " })),
            _ => steps.push(json!(source[range])),
        }
    }
    steps
}

#[cfg(test)]
mod tests {
    use super::*;

    fn text_of(steps: &[Value]) -> String {
        steps.iter().filter_map(Value::as_str).collect()
    }

    #[test]
    fn what_only_looks_like_markdown_stays_as_written() {
        let paths = [r"C:\Users\me\.config", r"\\host\share\_old", r"\(x\) and \[y\]"];
        let others = ["2*3*4", "2**3**4", "__init__", "~a~", "<b>x</b>", "[a](javascript:b())", "![a](data:b)"];
        for written in paths.into_iter().chain(others) {
            let steps = steps(written, true);
            assert_eq!((text_of(&steps).as_str(), steps.iter().filter(|it| it.is_array()).count()), (written, 1));
        }
    }

    #[test]
    fn highlighting_keeps_the_code() {
        let code = "def f():\n    return 'é' # why";
        let steps = steps(&format!("```python\n{code}\n```"), true);
        assert_eq!(text_of(&steps), code);
        for (class, text) in [("keyword", "def"), ("string", "'é'"), ("comment", "# why")] {
            assert!(steps.windows(2).any(|pair| pair[0][1]["className"] == class && pair[1] == text), "{steps:?}");
        }
    }

    #[test]
    fn any_text_closes_what_it_opens_and_stays_shallow() {
        let pieces =
            ["*", "**", "_", "~", "`", "```\n", "> ", "- ", "\n", "|", "-", "[", "](a)", "\\", "é", "a", " ", "<b>"];
        let mut random = fastrand::Rng::with_seed(1);
        let mut texts =
            Vec::from_iter((0..3000).map(|_| String::from_iter((0..24).map(|_| pieces[random.usize(..18)]))));
        texts.push("> ".repeat(500));
        for text in texts {
            let depth = steps(&text, false).iter().fold(0, |depth: i32, step| {
                assert!((0..=DEEPEST as i32 + 1).contains(&depth), "{text:?}");
                depth + i32::from(step.is_array()) - i32::from(step.is_null())
            });
            assert_eq!(depth, 0, "{text:?}");
        }
    }
}
