//! The vision encoder (ViT), which turns an image into the embeddings of its placeholder tokens.
//!
//! Each layer is a separate pass over all patches. So all layers reuse one layer's KV pages, and encoding can be
//! cancelled between layers.

use dewar_formats::Matrix;

use crate::{
    Attention, Executor, Image, ImageConfig, ImageSpan, Op, PAGE_TOKENS, PageId, Program, RecurrentSlot, Segment, Step,
    StepError,
};

/// The spatial merge size: the number of patches along each side of a token.
pub const MERGE: usize = 2;

/// A vision encoder (vision tower) with its projector, which llama.cpp calls the mmproj.
#[derive(Clone)]
pub struct Tower {
    pub program: Program,
    pub image_config: ImageConfig,
    /// A square table of learned position embeddings, interpolated bilinearly over the patches.
    positions: Matrix,
    /// The mean and standard deviation that normalize each colour channel.
    pixel_mean_std: [[f32; 2]; 3],
    /// The text model's M-RoPE axes. They affect only prompts with images, so they are hashed into the encoder's
    /// identity and not into the model's fingerprint.
    pub mrope_axes: Vec<usize>,
}

impl Tower {
    /// The first pass is the patch embedding, and takes each patch's pixels and position embedding. The last is the
    /// merger, and takes each token's patches concatenated. The others take the output of the pass before. Patches are
    /// in row-major order, as one image span.
    pub fn new(
        passes: Vec<Program>,
        shape: Attention,
        image_config: ImageConfig,
        positions: Matrix,
        pixel_mean_std: [[f32; 2]; 3],
    ) -> Self {
        let (mut program, mut state) = (Program::default(), Program::default());
        let input = program.push(Op::InputEmbeddings(shape.kv_heads * shape.head_dim));
        let keys = state.push(program.ops()[0].clone());
        state.push(Op::Store { keys, values: keys, shape });
        program.attach(&state, &[input], passes);
        Self { program, image_config, positions, pixel_mean_std, mrope_axes: Vec::new() }
    }

    pub fn most_patches(&self) -> usize {
        self.image_config.most_tokens() * MERGE * MERGE
    }

    /// The bytes of the rows for the largest image.
    pub fn output_size(&self) -> usize {
        let last = self.program.passes().last().expect("there is a merger");
        self.image_config.most_tokens() * last.shape(last.output()).width * size_of::<f32>()
    }

    /// The bytes that an `Encoder` needs beside its executor's.
    pub fn host_size(&self) -> usize {
        let (width, pixels) = (self.positions.cols(), 3 * (self.image_config.side / MERGE).pow(2));
        (self.positions.rows() * width + self.most_patches() * (pixels + 3 * width)) * size_of::<f32>()
    }

    /// Changes when the weights' file does. Reads next to nothing.
    pub fn stamp(&self) -> [u8; 32] {
        self.positions.stamp()
    }
}

pub struct Encoder {
    executor: Box<dyn Executor>,
    /// A hash of all that decides the bits of its rows.
    pub identity: [u8; 32],
    passes: usize,
    patch: usize,
    positions: Vec<Vec<f32>>,
    pixel_mean_std: [[f32; 2]; 3],
}

impl Encoder {
    /// `executor` runs the tower's program. Nothing refers to the model's files afterwards.
    pub fn new(tower: &Tower, executor: Box<dyn Executor>) -> Self {
        let Tower { program, image_config, positions, pixel_mean_std, mrope_axes } = tower;
        let mut hasher = blake3::Hasher::new();
        hasher.update(&program.fingerprint()).update(&positions.digest()).update(bytemuck::bytes_of(pixel_mean_std));
        mrope_axes.iter().for_each(|&axis| _ = hasher.update(&[axis as u8]));
        let (identity, positions) = (hasher.finalize().into(), positions.decode_rows(0..positions.rows()));
        let (passes, patch) = (program.passes().len(), image_config.side / MERGE);
        Self { executor, identity, passes, patch, positions, pixel_mean_std: *pixel_mean_std }
    }

    /// Returns the image's embeddings, or `None` if `is_wanted` turned false first.
    pub fn encode(&mut self, image: &Image, is_wanted: &dyn Fn() -> bool) -> Result<Option<Vec<f32>>, StepError> {
        let grid = image.grid.map(|tokens| tokens * MERGE);
        let (tokens, image_spans) = (vec![0; grid[0] * grid[1]], [ImageSpan { start: 0, grid, rows: Some([].into()) }]);
        let pages: Vec<_> = (0..tokens.len().div_ceil(PAGE_TOKENS)).map(PageId).collect();
        let (mut rows, mut tokens) = (self.patches(image, grid), &tokens[..]);
        for pass in 0..self.passes {
            if !is_wanted() {
                return Ok(None);
            }
            if pass + 1 == self.passes {
                (rows, tokens) = (merged(&rows, grid), &tokens[..image.tokens()]);
            }
            let segment = Segment {
                input_embeddings: &rows,
                image_spans: &image_spans,
                ..Segment::chain(tokens, 0, &pages, RecurrentSlot(0), 0)
            };
            rows = self.executor.run_pass(pass, Step { segments: &[segment] })?.rows().collect::<Vec<_>>().concat();
        }
        Ok(Some(rows))
    }

    fn patches(&self, image: &Image, [rows, columns]: [usize; 2]) -> Vec<f32> {
        let (line, side, mut out) = (3 * self.patch, self.positions.len().isqrt(), Vec::new());
        // Linear interpolation along one axis, with aligned corners: the two nearest entries and their weights.
        let between = |index: usize, count: usize| {
            let place = (index * (side - 1)) as f32 / (count - 1) as f32;
            [(place as usize, 1.0 - place.fract()), ((place as usize + 1).min(side - 1), place.fract())]
        };
        for (row, column) in (0..rows * columns).map(|patch| (patch / columns, patch % columns)) {
            for y in row * self.patch..(row + 1) * self.patch {
                let values =
                    image.rgb[(y * columns + column) * line..][..line].iter().zip(self.pixel_mean_std.iter().cycle());
                out.extend(values.map(|(&value, [mean, deviation])| (f32::from(value) / 255.0 - mean) / deviation));
            }
            let start = out.len();
            out.resize(start + self.positions[0].len(), 0.0);
            for (down, a) in between(row, rows) {
                for (across, b) in between(column, columns) {
                    let entry = &self.positions[down * side + across];
                    out[start..].iter_mut().zip(entry).for_each(|(sum, value)| *sum += a * b * value);
                }
            }
        }
        out
    }
}

/// The spatial merge: reorders the patches so that those of each token are adjacent.
fn merged(patches: &[f32], [rows, columns]: [usize; 2]) -> Vec<f32> {
    let (run, across) = (MERGE * patches.len() / (rows * columns), columns / MERGE);
    let runs = (0..rows * across).map(|index| {
        let (token, line) = (index / MERGE, index % MERGE);
        &patches[((token / across * MERGE + line) * across + token % across) * run..][..run]
    });
    runs.collect::<Vec<_>>().concat()
}
