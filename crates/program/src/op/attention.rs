//! Attention's parameters: RoPE and M-RoPE, GQA, causal and sliding-window masks, and the sparse-attention indexer.

use std::ops::Range;

use super::experts::top_k_indices;
use crate::image::mrope_position;
use crate::{Segment, Step};

/// Rotary position embedding, NeoX style: in each head, column `i` is rotated with column `i + frequencies.len()`.
/// Later columns pass through (partial RoPE).
#[derive(Clone, PartialEq)]
pub struct Rope {
    pub head_dim: usize,
    /// The inverse frequency of each pair, in radians per position.
    pub frequencies: Vec<f32>,
    /// This is subtracted from each row's position.
    pub lag: usize,
    /// Every row has the position of its segment's first.
    pub is_pinned: bool,
    /// Each pair's M-RoPE axis: 0 for time (the default), 1 for height, 2 for width. They differ only within an image.
    pub axes: Vec<usize>,
    /// What the sines and cosines are multiplied by, as in YaRN and LongRoPE.
    pub amplitude: f32,
    pub temperature: Option<Temperature>,
}

/// Llama 4's attention temperature: a further amplitude of `1 + beta * ln(1 + floor(position / period))`.
#[derive(Clone, Copy, PartialEq)]
pub struct Temperature {
    pub beta: f32,
    pub period: usize,
}

impl Rope {
    pub fn new(head_dim: usize, frequencies: Vec<f32>) -> Self {
        Self { head_dim, frequencies, lag: 0, is_pinned: false, axes: Vec::new(), amplitude: 1.0, temperature: None }
    }

    /// The sine and cosine of each pair's angle. The angle is an f32 product, as it is in training.
    pub fn sin_cos(&self, segment: &Segment, row: usize) -> impl Iterator<Item = (f32, f32)> + use<'_> {
        let position = if self.is_pinned { segment.start } else { segment.position(row) };
        let place = mrope_position(segment.image_spans, position.saturating_sub(self.lag));
        let axes = self.axes.iter().chain(std::iter::repeat(&0));
        let growth = |Temperature { beta, period }| 1.0 + beta * libm::log1pf((place[0] / period) as f32);
        let amplitude = self.amplitude * self.temperature.map_or(1.0, growth);
        self.frequencies.iter().zip(axes).map(move |(frequency, &axis)| {
            let (sin, cos) = libm::sincosf(place[axis] as f32 * frequency);
            (sin * amplitude, cos * amplitude)
        })
    }

    /// `sin_cos` for every row of a step, concatenated.
    pub fn sin_cos_table(&self, step: Step) -> impl Iterator<Item = (f32, f32)> {
        step.rows().flat_map(|(segment, row)| self.sin_cos(segment, row))
    }
}

/// Grouped-query attention (GQA), scaled by `1 / sqrt(head_dim)`. Consecutive query heads share a KV head.
#[derive(Clone, Copy, Debug)]
pub struct Attention {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub mask: Mask,
    /// For latent attention (MLA): the column at which a key's latent starts, after its rotary part. The latent is the
    /// value too, so only keys are cached. A result has zeros before that column.
    pub latent_start: Option<usize>,
}

impl Attention {
    /// Causal.
    pub fn new(heads: usize, kv_heads: usize, head_dim: usize) -> Self {
        Self { heads, kv_heads, head_dim, mask: Mask::default(), latent_start: None }
    }

    pub fn masked(self, mask: Mask) -> Self {
        Self { mask, ..self }
    }

    /// The numbers that are cached for a token.
    pub fn cached_width(self) -> usize {
        self.kv_heads * self.head_dim * if self.latent_start.is_some() { 1 } else { 2 }
    }
}

/// The attention mask. The default is causal.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Mask {
    /// The number of positions at the start that no query attends to.
    pub skipped: usize,
    /// The sliding window: a query attends only to keys at a smaller distance than this.
    pub window: Option<usize>,
    pub reach: Reach,
}

/// The last key that a query attends to. Fingerprints and GPU kernels know these by their numbers.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Reach {
    /// Its own.
    #[default]
    Causal = 0,
    /// That of its segment's last row. The segment must have only one branch.
    Segment = 1,
    /// Its own, or for a token of an image, the image's last. No segment may end inside an image.
    Image = 2,
    /// The last before its segment. The window ends there too.
    BeforeSegment = 3,
}

impl Mask {
    /// For a query at `position`, on a branch whose rows lie at `rows`. `image_end` is as `Segment::image_end`.
    pub fn visible(self, position: usize, rows: Range<usize>, image_end: usize) -> Range<usize> {
        let window = self.window.unwrap_or(usize::MAX);
        let (window_end, end) = match self.reach {
            Reach::Causal => (position + 1, position + 1),
            Reach::Segment => (position + 1, rows.end.min(position.saturating_add(window))),
            Reach::Image => (position + 1, rows.end.min(image_end)),
            Reach::BeforeSegment => (rows.start, rows.start),
        };
        window_end.saturating_sub(window).max(self.skipped)..end
    }
}

/// The sparse-attention indexer, which selects the top-k blocks of tokens for each query. A block's key is that of its
/// last token, and its score is the sum over heads of `relu(query . key)`. The query then attends to the selected
/// blocks and to the incomplete last block.
#[derive(Clone, Copy, Debug)]
pub struct Indexer {
    /// The width of a key.
    pub dim: usize,
    /// The tokens in a block. They divide a page.
    pub block: usize,
    /// The number of blocks to select (top-k).
    pub budget: usize,
    /// The positions before the first block.
    pub skipped: usize,
}

impl Indexer {
    /// The number of complete blocks at a position. `None` if they all fit the budget, so that attention is dense.
    pub fn candidates(self, position: usize) -> Option<usize> {
        Some((position + 1).saturating_sub(self.skipped) / self.block).filter(|&blocks| blocks > self.budget)
    }

    pub fn positions(self, block: usize) -> Range<usize> {
        self.skipped + block * self.block..self.skipped + (block + 1) * self.block
    }

    /// Writes the indices of the top-k blocks, in ascending order.
    pub fn select_blocks(self, scores: &[f32], out: &mut [f32]) {
        out.iter_mut()
            .zip(top_k_indices(scores.iter().copied(), self.budget))
            .for_each(|(out, block)| *out = block as f32);
    }

    /// The ranges of positions that a query attends to. `None` where attention is dense.
    pub fn visible(self, position: usize, top_blocks: &[f32]) -> Option<impl Iterator<Item = Range<usize>>> {
        let unfinished = self.positions(self.candidates(position)?).start..position + 1;
        Some(top_blocks.iter().map(move |&block| self.positions(block as usize)).chain([unfinished]))
    }
}
