//! What a model's image processor does: the sizes of image that it makes, and how a prompt marks them.

/// The image processor's config.
#[derive(Clone, Copy, Debug)]
pub struct ImageConfig {
    /// The pixels along a token's side.
    pub side: usize,
    pub most_pixels: usize,
    pub sizing: Sizing,
    pub filter: Filter,
    pub markup: &'static ImageMarkup,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sizing {
    /// Qwen's `smart_resize`: to the nearest whole tokens, within the least pixels and the most.
    Nearest { least_pixels: usize },
    /// Gemma 4's: every image is scaled to just under the most.
    Filling,
    /// Gemma 3's: every image is stretched to a square of the most.
    Square,
    /// Idefics 3's: scaled to fit a square of the most, stretched to whole tiles with sides of this many tokens, and
    /// cut up. A copy of one tile's size shows the whole.
    Tiles { tokens: usize, is_cut: bool },
}

/// Pillow's resampling filters.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Filter {
    Lanczos,
    Bilinear,
    Bicubic,
}

/// An image's text in a prompt: `around`, `opening`, a placeholder for each token, `closing`, and `around` again.
#[derive(Debug)]
pub struct ImageMarkup {
    pub around: &'static str,
    pub opening: &'static [&'static str],
    pub placeholder: &'static str,
    pub closing: &'static str,
    /// What the template writes for an image among a message's parts. `None` if it treats parts as it treats text.
    pub in_template: Option<&'static str>,
}

impl ImageMarkup {
    pub const QWEN: Self = Self {
        around: "",
        opening: &["<|vision_start|>"],
        placeholder: "<|image_pad|>",
        closing: "<|vision_end|>",
        in_template: None,
    };
}

impl ImageConfig {
    /// The limit for a model that takes images of nearly any size, unless the user sets another. It holds a screenshot of
    /// 1440 by 900.
    pub const USUAL_PIXELS: usize = 1280 << 10;

    /// As Qwen has it.
    pub const fn nearest(side: usize, least_pixels: usize, most_pixels: usize) -> Self {
        let sizing = Sizing::Nearest { least_pixels };
        Self { side, most_pixels, sizing, filter: Filter::Bicubic, markup: &ImageMarkup::QWEN }
    }

    /// With at most `limit` pixels, as far as the encoder can do with so few.
    pub fn within(self, limit: usize) -> Self {
        let most_pixels = self.most_pixels.min(limit);
        match self.sizing {
            Sizing::Nearest { least_pixels } => {
                Self { most_pixels, sizing: Sizing::Nearest { least_pixels: least_pixels.min(most_pixels) }, ..self }
            }
            Sizing::Filling => Self { most_pixels, ..self },
            Sizing::Tiles { tokens, .. } if limit < self.most_pixels => {
                let tile = tokens * self.side;
                Self { most_pixels: ((limit.isqrt() / tile).max(1) * tile).pow(2).min(self.most_pixels), ..self }
            }
            Sizing::Square | Sizing::Tiles { .. } => self,
        }
    }

    /// The most tokens that are encoded together.
    pub fn most_tokens(self) -> usize {
        match self.sizing {
            Sizing::Tiles { tokens, .. } => tokens * tokens,
            _ => (self.most_pixels / self.side.pow(2)).max(1),
        }
    }

    /// The token grid for an image of this height and width, without its tiles.
    pub fn grid(self, size: [usize; 2]) -> [usize; 2] {
        let (side, sides, most) = (self.side as f64, size.map(|pixels| pixels as f64), self.most_tokens());
        let (nearest, area) = (sides.map(|pixels| (pixels / side).round_ties_even()), sides[0] * sides[1]);
        let grid = match (self.sizing, (nearest[0] * nearest[1] * side * side) as usize) {
            (Sizing::Square | Sizing::Tiles { .. }, _) => return [most.isqrt(); 2],
            (Sizing::Filling, _) => {
                match sides.map(|pixels| ((most as f64 * side * side / area).sqrt() * pixels / side).floor()) {
                    [0.0, _] => [1.0, (sides[1] / sides[0]).floor()],
                    [_, 0.0] => [(sides[0] / sides[1]).floor(), 1.0],
                    grid => grid,
                }
            }
            (Sizing::Nearest { .. }, pixels) if pixels > self.most_pixels => {
                sides.map(|pixels| (pixels / (area / self.most_pixels as f64).sqrt() / side).floor())
            }
            (Sizing::Nearest { least_pixels }, pixels) if pixels < least_pixels => {
                sides.map(|pixels| (pixels * (least_pixels as f64 / area).sqrt() / side).ceil())
            }
            (Sizing::Nearest { .. }, _) => nearest,
        };
        // Rounding up may pass the limit that memory was planned for.
        let rows = (grid[0] as usize).clamp(1, most);
        [rows, (grid[1] as usize).clamp(1, most / rows)]
    }
}
