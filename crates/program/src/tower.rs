//! The vision encoder (ViT), which turns an image into the embeddings of its placeholder tokens.
//!
//! Each layer is a separate pass over all patches. So all layers reuse one layer's KV pages, and encoding can be
//! cancelled between layers.

use dewar_formats::Matrix;

use crate::{
    Attention, Executor, Image, ImageConfig, ImageSpan, ImageStyle, Op, PAGE_TOKENS, PageId, Program, RecurrentSlot,
    Segment, Step, StepError,
};

/// A vision encoder (vision tower) with its projector, which llama.cpp calls the mmproj.
#[derive(Clone)]
pub struct Tower {
    pub program: Program,
    pub image_config: ImageConfig,
    pub style: ImageStyle,
    patch: usize,
    positions: Positions,
    pixel_mean_std: [[f32; 2]; 3],
    /// The text model's M-RoPE axes. They affect only prompts with images, so they are hashed into the encoder's
    /// identity and not into the model's fingerprint.
    pub mrope_axes: Vec<usize>,
}

pub struct TowerParts {
    /// The first is the patch embedding, and takes each patch's pixels and position embedding. The last is the
    /// projector, and takes each token's patches concatenated. The others take the output of the pass before. Patches
    /// are in row-major order, as one image span.
    pub passes: Vec<Program>,
    /// Of each layer.
    pub attention: Attention,
    pub image_config: ImageConfig,
    pub style: ImageStyle,
    /// The pixels along a patch's side.
    pub patch: usize,
    pub positions: Positions,
    /// The mean and standard deviation that normalize each colour channel.
    pub pixel_mean_std: [[f32; 2]; 3],
}

/// Learned position embeddings.
#[derive(Clone)]
pub enum Positions {
    /// A square table, interpolated bilinearly over the patches.
    Square(Matrix),
    /// A patch has the sum of its row's entry and its column's.
    Axial { rows: Matrix, columns: Matrix },
}

impl Positions {
    fn tables(&self) -> Vec<&Matrix> {
        match self {
            Self::Square(table) => vec![table],
            Self::Axial { rows, columns } => vec![rows, columns],
        }
    }
}

impl Tower {
    pub fn new(parts: TowerParts) -> Self {
        let TowerParts { passes, attention: shape, image_config, style, patch, positions, pixel_mean_std } = parts;
        let (mut program, mut state) = (Program::default(), Program::default());
        let input = program.push(Op::InputEmbeddings(shape.kv_heads * shape.head_dim));
        let keys = state.push(program.ops()[0].clone());
        state.push(Op::Store { keys, values: keys, shape });
        program.attach(&state, &[input], passes);
        Self { program, image_config, style, patch, positions, pixel_mean_std, mrope_axes: Vec::new() }
    }

    pub fn most_patches(&self) -> usize {
        self.image_config.most_tokens() * (self.image_config.side / self.patch).pow(2)
    }

    /// The rows that one step of the model must have room for.
    pub fn indivisible_rows(&self) -> usize {
        if self.style == ImageStyle::Bidirectional { self.image_config.most_tokens() } else { 1 }
    }

    /// The bytes of the rows for the largest image.
    pub fn output_size(&self) -> usize {
        let last = self.program.passes().last().expect("there is a projector");
        self.image_config.most_tokens() * last.shape(last.output()).width * size_of::<f32>()
    }

    /// The bytes that an `Encoder` needs beside its executor's.
    pub fn host_size(&self) -> usize {
        let tables = self.positions.tables();
        let (width, entries) = (tables[0].cols(), tables.iter().map(|table| table.rows()).sum::<usize>());
        (entries * width + self.most_patches() * (3 * self.patch.pow(2) + 3 * width)) * size_of::<f32>()
    }

    /// Changes when the weights' file does. Reads next to nothing.
    pub fn stamp(&self) -> [u8; 32] {
        self.positions.tables()[0].stamp()
    }
}

pub struct Encoder {
    executor: Box<dyn Executor>,
    /// A hash of all that decides the bits of its rows.
    pub identity: [u8; 32],
    passes: usize,
    patch: usize,
    /// The patches along a token's side.
    merge: usize,
    /// The tables of `Positions`.
    positions: Vec<Vec<Vec<f32>>>,
    pixel_mean_std: [[f32; 2]; 3],
}

impl Encoder {
    /// `executor` runs the tower's program. Nothing refers to the model's files afterwards.
    pub fn new(tower: &Tower, executor: Box<dyn Executor>) -> Self {
        let Tower { program, image_config, patch, positions, pixel_mean_std, mrope_axes, .. } = tower;
        let (mut hasher, tables) = (blake3::Hasher::new(), positions.tables());
        hasher.update(&program.fingerprint());
        tables.iter().for_each(|table| _ = hasher.update(&table.digest()));
        hasher.update(bytemuck::bytes_of(pixel_mean_std));
        mrope_axes.iter().for_each(|&axis| _ = hasher.update(&[axis as u8]));
        Self {
            executor,
            identity: hasher.finalize().into(),
            passes: program.passes().len(),
            patch: *patch,
            merge: image_config.side / patch,
            positions: tables.iter().map(|table| table.decode_rows(0..table.rows())).collect(),
            pixel_mean_std: *pixel_mean_std,
        }
    }

    /// Returns the image's embeddings, or `None` if `is_wanted` turned false first.
    pub fn encode(&mut self, image: &Image, is_wanted: &dyn Fn() -> bool) -> Result<Option<Vec<f32>>, StepError> {
        let grid = image.grid.map(|tokens| tokens * self.merge);
        let tokens = vec![0; grid[0] * grid[1]];
        let image_spans = [ImageSpan { start: 0, grid, style: ImageStyle::Mrope, rows: Some([].into()) }];
        let pages: Vec<_> = (0..tokens.len().div_ceil(PAGE_TOKENS)).map(PageId).collect();
        let (mut rows, mut tokens) = (self.patches(image, grid), &tokens[..]);
        for pass in 0..self.passes {
            if !is_wanted() {
                return Ok(None);
            }
            if pass + 1 == self.passes {
                (rows, tokens) = (merged(&rows, grid, self.merge), &tokens[..image.tokens()]);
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
        let (line, mut out) = (3 * self.patch, Vec::new());
        for (row, column) in (0..rows * columns).map(|patch| (patch / columns, patch % columns)) {
            for y in row * self.patch..(row + 1) * self.patch {
                let values =
                    image.rgb[(y * columns + column) * line..][..line].iter().zip(self.pixel_mean_std.iter().cycle());
                out.extend(values.map(|(&value, [mean, deviation])| (f32::from(value) / 255.0 - mean) / deviation));
            }
            let start = out.len();
            out.resize(start + self.positions[0][0].len(), 0.0);
            for (entry, weight) in self.position_entries([row, column], [rows, columns]) {
                out[start..].iter_mut().zip(entry).for_each(|(sum, value)| *sum += weight * value);
            }
        }
        out
    }

    /// The entries whose weighted sum is a patch's position embedding.
    fn position_entries(&self, [row, column]: [usize; 2], grid: [usize; 2]) -> Vec<(&[f32], f32)> {
        let [table] = &self.positions[..] else {
            return vec![(&self.positions[0][row], 1.0), (&self.positions[1][column], 1.0)];
        };
        let side = table.len().isqrt();
        // Linear interpolation along one axis, with aligned corners: the two nearest entries and their weights.
        let between = |index: usize, count: usize| {
            let place = (index * (side - 1)) as f32 / (count - 1).max(1) as f32;
            [(place as usize, 1.0 - place.fract()), ((place as usize + 1).min(side - 1), place.fract())]
        };
        let line = |(down, a): (usize, f32)| {
            between(column, grid[1]).map(|(across, b)| (&table[down * side + across][..], a * b))
        };
        between(row, grid[0]).map(line).concat()
    }
}

/// The spatial merge: reorders the patches so that those of each token are adjacent.
fn merged(patches: &[f32], [rows, columns]: [usize; 2], merge: usize) -> Vec<f32> {
    let (run, across) = (merge * patches.len() / (rows * columns), columns / merge);
    let runs = (0..rows * across).map(|index| {
        let (token, line) = (index / merge, index % merge);
        &patches[((token / across * merge + line) * across + token % across) * run..][..run]
    });
    runs.collect::<Vec<_>>().concat()
}
