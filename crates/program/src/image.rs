//! Images, their placeholder spans in a sequence, and their M-RoPE positions.

use std::ops::Range;
use std::sync::Arc;

/// A resized RGB image, whose height and width are whole numbers of tokens.
pub struct Image {
    /// Its rows and columns of tokens.
    pub grid: [usize; 2],
    /// Row by row.
    pub rgb: Vec<u8>,
    pub digest: [u8; 32],
}

impl Image {
    pub fn new(grid: [usize; 2], rgb: Vec<u8>) -> Self {
        let mut hasher = blake3::Hasher::new();
        hasher.update(&(grid[0] as u64).to_le_bytes()).update(&(grid[1] as u64).to_le_bytes()).update(&rgb);
        Self { grid, rgb, digest: hasher.finalize().into() }
    }

    pub fn tokens(&self) -> usize {
        self.grid[0] * self.grid[1]
    }
}

impl std::fmt::Debug for Image {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "an image of {:?} tokens", self.grid)
    }
}

/// The image processor's config: the sizes of image that a model takes.
#[derive(Clone, Copy, Debug)]
pub struct ImageConfig {
    /// The pixels along a token's side.
    pub side: usize,
    pub least_pixels: usize,
    pub most_pixels: usize,
}

impl ImageConfig {
    pub fn most_tokens(self) -> usize {
        (self.most_pixels / self.side.pow(2)).max(1)
    }

    /// The token grid for an image of this height and width, as Qwen's `smart_resize` computes it.
    pub fn grid(self, size: [usize; 2]) -> [usize; 2] {
        let (side, sides) = (self.side as f64, size.map(|pixels| pixels as f64));
        let (nearest, area) = (sides.map(|pixels| (pixels / side).round_ties_even()), sides[0] * sides[1]);
        let grid = match (nearest[0] * nearest[1] * side * side) as usize {
            pixels if pixels > self.most_pixels => {
                sides.map(|pixels| (pixels / (area / self.most_pixels as f64).sqrt() / side).floor())
            }
            pixels if pixels < self.least_pixels => {
                sides.map(|pixels| (pixels * (self.least_pixels as f64 / area).sqrt() / side).ceil())
            }
            _ => nearest,
        };
        // Rounding up may pass the limit that memory was planned for.
        let rows = (grid[0] as usize).clamp(1, self.most_tokens());
        [rows, (grid[1] as usize).clamp(1, self.most_tokens() / rows)]
    }
}

/// The range of placeholder tokens that an image takes in a sequence.
#[derive(Clone, Debug)]
pub struct ImageSpan {
    pub start: usize,
    pub grid: [usize; 2],
    /// The image embeddings, which `Op::Embed` yields for these tokens. Only steps that include the tokens need them.
    pub rows: Option<Arc<[f32]>>,
}

impl ImageSpan {
    pub fn positions(&self) -> Range<usize> {
        self.start..self.start + self.grid[0] * self.grid[1]
    }
}

/// A token's M-RoPE position: time, height and width. An image advances time by the length of its longer side.
pub fn mrope_position(image_spans: &[ImageSpan], position: usize) -> [usize; 3] {
    let mut saved = 0;
    for ImageSpan { start, grid: [rows, columns], .. } in
        image_spans.iter().take_while(|image_span| image_span.start <= position)
    {
        let (time, within) = (start - saved, position - start);
        if within < rows * columns {
            return [time, time + within / columns, time + within % columns];
        }
        saved += rows * columns - rows.max(columns);
    }
    [position - saved; 3]
}
