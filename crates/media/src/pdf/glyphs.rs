//! The letters that a page draws, and where.

use std::collections::HashSet;
use std::f64::consts::FRAC_PI_2;

use hayro::hayro_interpret::font::{Glyph, GlyphRun};
use hayro::hayro_interpret::hayro_cmap::BfString;
use hayro::hayro_interpret::{
    BlendMode, ClipPath, Context, Device, DrawMode, DrawProps, Image, ImageDrawProps, InterpreterCache,
    InterpreterSettings, SoftMask, TransformExt, interpret_page,
};
use hayro::hayro_syntax::object::{self, Dict};
use hayro::hayro_syntax::page::Page;
use hayro::kurbo::{Affine, BezPath, Point, Rect};

use super::layout::is_leftward;

/// A glyph's own space has this many units to the font's size.
const EM: f64 = 1000.0;

/// Text on one baseline, as seen with the page turned so that it reads across.
pub struct Span {
    pub text: String,
    pub quarter_turns: i32,
    pub left: f64,
    pub right: f64,
    /// Counted downwards.
    pub baseline: f64,
    pub size: f64,
}

/// In the order of drawing.
pub fn of<'a>(page: &'a Page<'a>, cache: &InterpreterCache<'a>) -> Vec<Span> {
    let (width, height) = page.render_dimensions();
    let (bounds, transform) =
        (Rect::new(0.0, 0.0, width.into(), height.into()), page.initial_transform(true).to_kurbo());
    let mut context = Context::new(transform, bounds, cache, page.xref(), InterpreterSettings::default());
    let mut collector = Collector { bounds, glyphs: Vec::new(), drawn: HashSet::new(), marked: Vec::new() };
    interpret_page(page, &mut context, &mut collector);
    collector.glyphs
}

struct Collector {
    bounds: Rect,
    glyphs: Vec<Span>,
    /// Outlines and false bold draw a letter twice.
    drawn: HashSet<(String, [i64; 2])>,
    /// The open runs of marked content, each with the text that stands for all its glyphs, if it names any.
    marked: Vec<Option<String>>,
}

impl Device<'_> for Collector {
    fn draw_glyph_run(&mut self, run: &GlyphRun<'_, '_>, props: DrawProps<'_>, _: &DrawMode) {
        for glyph in run.glyphs() {
            let advance = match &**glyph {
                Glyph::Outline(glyph) => glyph.advance_width(),
                Glyph::Type3(glyph) => glyph.advance_width(),
            };
            let place = |x, y| props.transform * glyph.transform() * Point::new(x, y);
            let (origin, end) = (place(0.0, 0.0), place(advance.map_or(EM / 2.0, f64::from), 0.0));
            let size = place(0.0, EM).distance(origin);
            if !size.is_normal() || !end.is_finite() || !self.bounds.inflate(size, size).contains(origin) {
                continue;
            }
            let quarter_turns = (((place(EM, 0.0) - origin).atan2() / FRAC_PI_2).round() as i32).rem_euclid(4);
            let [start, end] = [origin, end].map(|point| Affine::rotate(-f64::from(quarter_turns) * FRAC_PI_2) * point);
            let text = match (self.marked.iter_mut().flatten().next(), glyph.as_unicode()) {
                (Some(actual), _) => std::mem::take(actual),
                (None, Some(BfString::Char(letter))) => letter.into(),
                (None, Some(BfString::String(text))) => text,
                // TeX's bitmap fonts name no letters, but keep ASCII's codes.
                (None, None) => match (&**glyph, char::from_u32(glyph.char_code())) {
                    (Glyph::Type3(_), Some(letter)) if letter.is_ascii_graphic() => letter.into(),
                    _ => char::REPLACEMENT_CHARACTER.into(),
                },
            };
            // All else is in the order of drawing until its line is turned round.
            let text = if text.starts_with(is_leftward) { text.chars().rev().collect() } else { text };
            let [x, y] = [start.x, start.y].map(|at| (24.0 * at / size) as i64);
            if !(0..9).any(|near| self.drawn.contains(&(text.clone(), [x - 1 + near % 3, y - 1 + near / 3]))) {
                self.drawn.insert((text.clone(), [x, y]));
                self.glyphs.push(Span { text, quarter_turns, left: start.x, right: end.x, baseline: start.y, size });
            }
        }
    }

    fn begin_marked_content(&mut self, _: &[u8], properties: Option<&Dict<'_>>) {
        let actual = properties.and_then(|properties| properties.get::<object::String>(&b"ActualText"[..]));
        self.marked.push(actual.map(|text| match text.as_bytes() {
            [0xFE, 0xFF, units @ ..] => String::from_utf16_lossy(
                &units.as_chunks().0.iter().copied().map(u16::from_be_bytes).collect::<Vec<_>>(),
            ),
            [0xEF, 0xBB, 0xBF, bytes @ ..] => String::from_utf8_lossy(bytes).into(),
            bytes => bytes.iter().copied().map(char::from).collect(),
        }));
    }

    fn end_marked_content(&mut self) {
        self.marked.pop();
    }

    fn draw_path(&mut self, _: &BezPath, _: DrawProps<'_>, _: &DrawMode) {}
    fn push_clip_path(&mut self, _: &ClipPath) {}
    fn push_transparency_group(&mut self, _: f32, _: Option<SoftMask<'_>>, _: BlendMode) {}
    fn draw_image(&mut self, _: Image<'_, '_>, _: ImageDrawProps<'_>) {}
    fn pop_clip(&mut self) {}
    fn pop_transparency_group(&mut self) {}
}
