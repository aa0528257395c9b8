//! Positions, and which of them a query sees.

use std::ops::Range;

use super::experts::top_k_indices;
use crate::image::mrope_position;
use crate::{Segment, Step};

/// In each head, turns column `i` with column `i + frequencies.len()`. Later columns pass through.
#[derive(Clone, PartialEq)]
pub struct Rope {
    pub head_dim: usize,
    /// Radians for each position.
    pub frequencies: Vec<f32>,
    /// A row is turned as if it came this many positions earlier.
    pub lag: usize,
    /// For each pair, which of time, down and across it turns by. Without one, time. They differ only within an image.
    pub axes: Vec<usize>,
}

impl Rope {
    /// The sine and cosine of each pair's angle. The angle is an f32 product, as it is in training.
    pub fn sin_cos(&self, segment: &Segment, row: usize) -> impl Iterator<Item = (f32, f32)> + use<'_> {
        let place = mrope_position(segment.image_spans, segment.position(row).saturating_sub(self.lag));
        let axes = self.axes.iter().chain(std::iter::repeat(&0));
        self.frequencies.iter().zip(axes).map(move |(frequency, &axis)| libm::sincosf(place[axis] as f32 * frequency))
    }

    /// `sin_cos` for every row of a step, concatenated.
    pub fn sin_cos_table(&self, step: Step) -> impl Iterator<Item = (f32, f32)> {
        step.rows().flat_map(|(segment, row)| self.sin_cos(segment, row))
    }
}

/// Softmax attention, scaled by `1 / sqrt(head_dim)`. Consecutive query heads share a key head.
#[derive(Clone, Copy, Debug)]
pub struct Attention {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub mask: Mask,
}

/// Which positions a query sees. The default is all up to its own.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Mask {
    /// No query sees this many positions at the start.
    pub skipped: usize,
    /// A query sees only keys that are nearer than this.
    pub window: Option<usize>,
    /// A query sees the rest of its segment too, which must then be one branch.
    pub non_causal: bool,
}

impl Mask {
    /// For a query at `position`, in a segment whose rows end before `end`.
    pub fn visible(self, position: usize, end: usize) -> Range<usize> {
        let window = self.window.unwrap_or(usize::MAX);
        let end = if self.non_causal { end.min(position.saturating_add(window)) } else { position + 1 };
        (position + 1).saturating_sub(window).max(self.skipped)..end
    }
}

/// Sparse attention's choice among blocks of tokens. A block's key is that of its last token, and its score is the sum
/// of the positive products of the query's heads with that. A query sees its best blocks and the unfinished one.
#[derive(Clone, Copy, Debug)]
pub struct Indexer {
    /// The width of a key.
    pub dim: usize,
    /// The tokens in a block. They divide a page.
    pub block: usize,
    /// How many blocks are chosen.
    pub budget: usize,
    /// The positions before the first block.
    pub skipped: usize,
}

impl Indexer {
    /// The finished blocks at a position, if there are too many to see them all.
    pub fn candidates(self, position: usize) -> Option<usize> {
        Some((position + 1).saturating_sub(self.skipped) / self.block).filter(|&blocks| blocks > self.budget)
    }

    pub fn positions(self, block: usize) -> Range<usize> {
        self.skipped + block * self.block..self.skipped + (block + 1) * self.block
    }

    /// Writes the best blocks' numbers, in order.
    pub fn select_blocks(self, scores: &[f32], out: &mut [f32]) {
        out.iter_mut()
            .zip(top_k_indices(scores.iter().copied(), self.budget))
            .for_each(|(out, block)| *out = block as f32);
    }

    /// The runs of positions that a query sees, unless it sees all.
    pub fn visible(self, position: usize, top_blocks: &[f32]) -> Option<impl Iterator<Item = Range<usize>>> {
        let unfinished = self.positions(self.candidates(position)?).start..position + 1;
        Some(top_blocks.iter().map(move |&block| self.positions(block as usize)).chain([unfinished]))
    }
}
