//! The one kind of step.

use crate::StateId;

/// The tokens in a KV page.
pub const PAGE_TOKENS: usize = 32;

/// Names a KV page, across all attention layers. The caller hands ids out, densely from zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PageId(pub usize);

/// Names a sequence's recurrent state, across all recurrent layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SlotId(pub usize);

/// Consecutive tokens of one sequence. Running it commits them to its pages and its slot.
#[derive(Clone, Copy, Debug)]
pub struct Segment<'a> {
    pub tokens: &'a [u32],
    /// The position of the first token. At zero, the slot starts afresh.
    pub start: usize,
    /// The sequence's pages in order, covering `0..end()`.
    pub pages: &'a [PageId],
    pub slot: SlotId,
    /// How many of the last tokens need logits.
    pub outputs: usize,
}

impl<'a> Segment<'a> {
    pub fn chain(tokens: &'a [u32], start: usize, pages: &'a [PageId], slot: SlotId, outputs: usize) -> Self {
        Self { tokens, start, pages, slot, outputs }
    }

    pub fn end(&self) -> usize {
        self.start + self.tokens.len()
    }

    /// The pages and the slot that this segment is the first to write. They are cleared, so that nothing of an
    /// earlier sequence is left in them to be exported.
    pub fn fresh_state(&self) -> impl Iterator<Item = StateId> {
        let pages = &self.pages[self.start.div_ceil(PAGE_TOKENS)..self.end().div_ceil(PAGE_TOKENS)];
        pages.iter().copied().map(StateId::Page).chain((self.start == 0).then_some(StateId::Slot(self.slot)))
    }
}

/// Segments of different sequences: no two share a slot, and none reads a page that another writes.
#[derive(Clone, Copy, Debug)]
pub struct Step<'a> {
    pub segments: &'a [Segment<'a>],
}

impl<'a> Step<'a> {
    /// Each segment, after the index of its first row.
    pub fn placed(self) -> impl Iterator<Item = (usize, &'a Segment<'a>)> {
        self.segments.iter().scan(0, |next, segment| {
            let first = *next;
            *next += segment.tokens.len();
            Some((first, segment))
        })
    }

    pub fn tokens(self) -> impl Iterator<Item = u32> {
        self.segments.iter().flat_map(|segment| segment.tokens.iter().copied())
    }

    pub fn positions(self) -> impl Iterator<Item = usize> {
        self.segments.iter().flat_map(|segment| segment.start..segment.end())
    }

    /// The rows that need logits.
    pub fn selected_rows(self) -> impl Iterator<Item = usize> {
        self.placed().flat_map(|(first, segment)| {
            let end = first + segment.tokens.len();
            end - segment.outputs..end
        })
    }
}

/// A row of logits for each selected row of a step, in order.
#[derive(Clone, Copy)]
pub struct Logits<'a> {
    pub values: &'a [f32],
    pub width: usize,
    /// The distance between rows.
    pub stride: usize,
}

impl<'a> Logits<'a> {
    pub fn rows(self) -> impl Iterator<Item = &'a [f32]> {
        self.values.chunks_exact(self.stride).map(move |row| &row[..self.width])
    }
}
