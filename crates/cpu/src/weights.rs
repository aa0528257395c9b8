//! Packs matrices into panels, in one arena and in the order that a step reads them.

use std::collections::HashMap;
use std::ops::Range;

use dewar_formats::{self as formats, Encoding, GridType, Matrix, MatrixId, QuantRow, Scheme};
use dewar_kernels::{Codebook, Codes, Float, Layout, Levels, PANEL, Panel, ROTATED, RowParts, Subs, TrellisGroup};
use dewar_program::StepError;
use rayon::prelude::*;

use crate::memory::Memory;

const _: () = assert!(ROTATED == formats::ROTATED);

/// How a run of outputs lies in the arena.
#[derive(Clone, Copy)]
pub enum Unit {
    Panel(Panel),
    /// The file's blocks as `[span, output]`, which expand to such a panel.
    Grid(GridType, Panel, usize),
    Trellis(TrellisGroup),
}

impl Unit {
    fn of(matrix: &Matrix) -> Self {
        let cols = matrix.cols();
        let panel = match matrix.encoding() {
            Encoding::Float(stored) => Panel::new(Layout::Float(float(stored)), cols),
            Encoding::Quantized(scheme) => Panel::new(layout(scheme), cols),
            Encoding::Trellis(code) => {
                let codebook = match code.codebook {
                    formats::Codebook::Default => Codebook::Default,
                    formats::Codebook::Mcg => Codebook::Mcg,
                    formats::Codebook::Mul1 => Codebook::Mul1,
                };
                return Self::Trellis(TrellisGroup { codebook, tile_words: code.tile_words, cols });
            }
        };
        match matrix.grid_type() {
            Some(grid) => Self::Grid(grid, panel, cols / grid.scheme().span * PANEL * grid.size()),
            None => Self::Panel(panel),
        }
    }

    fn size(&self) -> usize {
        match self {
            Self::Panel(panel) => panel.size(),
            Self::Grid(_, _, size) => *size,
            Self::Trellis(group) => group.size(),
        }
    }

    /// How many panels' worth of outputs it has.
    pub fn panels(&self) -> usize {
        if matches!(self, Self::Trellis(_)) { ROTATED / PANEL } else { 1 }
    }

    /// `None` if it multiplies floats.
    pub fn codes(&self) -> Option<Codes> {
        let (Self::Panel(panel) | Self::Grid(_, panel, _)) = self else { return None };
        if let Layout::Codes(codes) = panel.layout() { Some(codes) } else { None }
    }

    /// The bytes of working memory that a thread needs to multiply by it.
    pub fn scratch_size(&self, rows: usize) -> usize {
        match self {
            Self::Panel(_) => 0,
            Self::Grid(_, panel, _) => panel.size(),
            Self::Trellis(_) => TrellisGroup::scratch_len(rows) * size_of::<f32>(),
        }
    }

    fn pack(&self, matrix: &Matrix, rows: Range<usize>, out: &mut [u8]) {
        match (self, matrix.encoding()) {
            (Self::Trellis(shape), _) => {
                let (trellis, group) = matrix.trellis_group(rows.start);
                shape.pack(
                    [trellis.input_scales(), trellis.output_scales(group)],
                    |run| trellis.tiles(group, run),
                    out,
                );
            }
            (Self::Grid(grid, ..), _) => {
                for (lane, row) in rows.enumerate() {
                    let places = out.chunks_mut(grid.size()).skip(lane).step_by(PANEL);
                    places
                        .zip(matrix.stored_row(row).chunks(grid.size()))
                        .for_each(|(out, block)| out.copy_from_slice(block));
                }
            }
            (Self::Panel(panel), Encoding::Quantized(scheme)) => {
                let mut parts = QuantRow::new(scheme, matrix.cols());
                for (lane, row) in rows.enumerate() {
                    matrix.unpack_row(row, &mut parts);
                    let QuantRow { codes, scales, biases, subs } = &parts;
                    panel.pack_codes(lane, &RowParts { codes, scales, biases, subs }, out);
                }
            }
            (Self::Panel(panel), _) => {
                rows.enumerate().for_each(|(lane, row)| panel.pack_floats(lane, matrix.stored_row(row), out))
            }
        }
    }
}

/// Turns a `Unit::Grid` into its panel.
pub fn expand(grid: GridType, stored: &[u8], panel: &mut [u8]) {
    /// Inlined for each type, so that its sizes are constants.
    #[inline(always)]
    fn expand_as(grid: GridType, stored: &[u8], panel: &mut [u8]) {
        let Layout::Codes(codes) = layout(grid.scheme()) else { unreachable!("grids expand to codes") };
        for (blocks, span) in stored.chunks_exact(PANEL * grid.size()).zip(panel.chunks_exact_mut(codes.span_size())) {
            for (lane, block) in blocks.chunks_exact(grid.size()).enumerate() {
                let scale = grid.expand(
                    block,
                    #[inline(always)]
                    |run, words, subs| codes.put_block(span, run, lane, words, subs),
                );
                codes.put_factor(span, 0, lane, &scale.to_le_bytes(), 0);
            }
        }
    }
    match grid {
        GridType::IQ2_XXS => expand_as(GridType::IQ2_XXS, stored, panel),
        GridType::IQ2_XS => expand_as(GridType::IQ2_XS, stored, panel),
        GridType::IQ2_S => expand_as(GridType::IQ2_S, stored, panel),
        GridType::IQ3_XXS => expand_as(GridType::IQ3_XXS, stored, panel),
        GridType::IQ3_S => expand_as(GridType::IQ3_S, stored, panel),
    }
}

#[inline(always)]
fn float(stored: formats::Float) -> Float {
    match stored {
        formats::Float::F32 => Float::F32,
        formats::Float::F16 => Float::F16,
        formats::Float::Bf16 => Float::Bf16,
    }
}

#[inline(always)]
fn layout(scheme: Scheme) -> Layout {
    let (span, float) = (scheme.span, float(scheme.float));
    let levels = match scheme.levels {
        formats::Levels::Affine => Levels::Affine,
        formats::Levels::Centred => Levels::Centred,
        formats::Levels::Table(table) => Levels::Table(table),
        formats::Levels::Fp8 => return Layout::Fp8 { span, float },
    };
    let subs = match scheme.subs {
        formats::Subs::None => Subs::None,
        formats::Subs::Whole => Subs::Whole,
        formats::Subs::Halves => Subs::Halves,
        formats::Subs::Fp8Halves => Subs::Fp8Halves,
        formats::Subs::NibbleHalves => Subs::NibbleHalves,
    };
    Layout::Codes(Codes { bits: scheme.bits, levels, span, float, subs })
}

/// Where a matrix lies in the arena. Its last panel is padded with zeros.
#[derive(Clone, Copy)]
pub struct Packed {
    pub unit: Unit,
    pub panels: usize,
    start: usize,
    /// The distance between units.
    stride: usize,
}

impl Packed {
    fn range(&self, unit: usize) -> Range<usize> {
        let start = self.start + unit * self.stride;
        start..start + self.unit.size()
    }

    pub fn bytes<'a>(&self, arena: &'a [u8], unit: usize) -> &'a [u8] {
        &arena[self.range(unit)]
    }

    pub fn decode_row(&self, arena: &[u8], row: usize, out: &mut [f32]) {
        assert!(row < self.panels * PANEL);
        match self.unit {
            Unit::Panel(panel) => panel.decode_lane(self.bytes(arena, row / PANEL), row % PANEL, out),
            Unit::Grid(grid, panel, _) => {
                let mut expanded = vec![0; panel.size()];
                expand(grid, self.bytes(arena, row / PANEL), &mut expanded);
                panel.decode_lane(&expanded, row % PANEL, out);
            }
            Unit::Trellis(_) => unreachable!("`Program::push` takes no such table"),
        }
    }
}

/// Places are handed out first, so that the arena is allocated once.
#[derive(Default)]
pub struct Packer {
    matrices: Vec<(Matrix, Packed)>,
    known: HashMap<MatrixId, Packed>,
    size: usize,
}

impl Packer {
    pub fn place(&mut self, matrix: &Matrix) -> Packed {
        self.interleave([matrix])[0]
    }

    /// Places matrices of one height unit by unit, for a task that reads one of each. Matrices that were placed
    /// before, as a tied head is, keep their places.
    pub fn interleave<const N: usize>(&mut self, matrices: [&Matrix; N]) -> [Packed; N] {
        let (known, units) = (matrices.map(|matrix| self.known.get(&matrix.id())), matrices.map(Unit::of));
        if known.iter().all(Option::is_some) {
            return known.map(|known| *known.expect("it was found"));
        }
        if units.iter().any(|unit| unit.panels() != units[0].panels()) {
            return matrices.map(|matrix| self.place(matrix));
        }
        let (panels, stride) = (matrices[0].rows().div_ceil(PANEL), units.iter().map(Unit::size).sum());
        let mut start = self.size;
        self.size += panels.div_ceil(units[0].panels()) * stride;
        matrices.map(|matrix| {
            assert_eq!(matrix.rows(), matrices[0].rows());
            let packed = Packed { unit: Unit::of(matrix), panels, start, stride };
            start += packed.unit.size();
            self.matrices.push((matrix.clone(), packed));
            self.known.entry(matrix.id()).or_insert(packed);
            packed
        })
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// The most working memory that a thread needs for any of the matrices.
    pub fn scratch_size(&self, rows: usize) -> usize {
        self.matrices.iter().map(|(_, packed)| packed.unit.scratch_size(rows)).max().unwrap_or(0)
    }

    pub fn pack(self) -> Result<Memory, StepError> {
        // The file's pages are let go a batch at a time, so that loading needs little more memory than serving.
        const BATCH_BYTES: usize = 4 << 20;
        let arena = Memory::new(self.size)?;
        self.matrices.par_iter().for_each(|(matrix, packed)| {
            let (batch, outputs) = (BATCH_BYTES.div_ceil(packed.stride), packed.unit.panels() * PANEL);
            let (units, rows) =
                (matrix.rows().div_ceil(outputs), |from, to| from * outputs..matrix.rows().min(to * outputs));
            (0..units).into_par_iter().step_by(batch).for_each(|first| {
                let end = units.min(first + batch);
                for index in first..end {
                    // SAFETY: `interleave` gave each unit of each matrix a range of its own.
                    packed.unit.pack(matrix, rows(index, index + 1), unsafe { arena.write(packed.range(index)) });
                }
                matrix.release_rows(rows(first, end));
            });
        });
        Ok(arena)
    }
}
