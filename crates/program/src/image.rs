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
    /// Row by row, the tiles of a larger copy. Each is encoded by itself, and has a span of its own before this one's.
    pub tiles: Vec<Vec<Arc<Image>>>,
}

impl Image {
    pub fn new(grid: [usize; 2], rgb: Vec<u8>) -> Self {
        let mut hasher = blake3::Hasher::new();
        hasher.update(&(grid[0] as u64).to_le_bytes()).update(&(grid[1] as u64).to_le_bytes()).update(&rgb);
        Self { grid, rgb, digest: hasher.finalize().into(), tiles: Vec::new() }
    }

    /// A tile's digest includes its place, since the token before it names that.
    pub fn with_tiles(self, tiles: Vec<Vec<Image>>) -> Self {
        let placed = |row: usize, column: usize, tile: Image| {
            let place = [row, column].map(|index| (index as u64).to_le_bytes());
            Arc::new(Image { digest: blake3::keyed_hash(&tile.digest, place.as_flattened()).into(), ..tile })
        };
        let row = |(row, tiles)| (0..).zip::<Vec<_>>(tiles).map(|(column, tile)| placed(row, column, tile)).collect();
        let tiles: Vec<Vec<_>> = tiles.into_iter().enumerate().map(row).collect();
        let digest =
            tiles.iter().flatten().fold(self.digest, |all, tile| blake3::keyed_hash(&all, &tile.digest).into());
        Self { tiles, digest, ..self }
    }

    /// Its tiles, and then itself.
    pub fn parts(self: &Arc<Self>) -> impl Iterator<Item = &Arc<Self>> {
        self.tiles.iter().flatten().chain([self])
    }

    /// Without those of its tiles.
    pub fn tokens(&self) -> usize {
        self.grid[0] * self.grid[1]
    }
}

impl std::fmt::Debug for Image {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "an image of {:?} tokens", self.grid)
    }
}

/// How a model's layers treat the tokens of an image.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum ImageStyle {
    /// Each has a row and a column, on the axes of M-RoPE.
    #[default]
    Mrope,
    /// As any other tokens.
    Causal,
    /// They attend to each other both ways, so all must be in one step.
    Bidirectional,
}

/// The range of placeholder tokens that an image takes in a sequence.
#[derive(Clone, Debug)]
pub struct ImageSpan {
    pub start: usize,
    pub grid: [usize; 2],
    pub style: ImageStyle,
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
    for ImageSpan { start, grid: [rows, columns], .. } in image_spans
        .iter()
        .take_while(|image_span| image_span.start <= position && image_span.style == ImageStyle::Mrope)
    {
        let (time, within) = (start - saved, position - start);
        if within < rows * columns {
            return [time, time + within / columns, time + within % columns];
        }
        saved += rows * columns - rows.max(columns);
    }
    [position - saved; 3]
}
