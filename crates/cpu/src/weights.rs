//! Packs matrices into panels, in one arena and in the order that a step reads them.

use dewar_formats::{Encoding, Matrix, QuantRow};
use dewar_kernels::{Codes, Float, LANES, Layout, Panel, RowParts};
use dewar_program::StepError;
use rayon::prelude::*;

use crate::memory::Memory;

/// The outputs in a pair of panels, which is the unit of work. The last pair is padded with zeros.
pub const PAIR: usize = 2 * LANES;

/// Where a matrix lies in the arena.
#[derive(Clone, Copy)]
pub struct Packed {
    pub panel: Panel,
    pub pairs: usize,
    start: usize,
    /// The distance between pairs.
    stride: usize,
}

impl Packed {
    fn range(&self, pair: usize) -> std::ops::Range<usize> {
        let start = self.start + pair * self.stride;
        start..start + 2 * self.panel.size()
    }

    pub fn pair<'a>(&self, arena: &'a [u8], pair: usize) -> &'a [u8] {
        &arena[self.range(pair)]
    }

    pub fn decode_row(&self, arena: &[u8], row: usize, out: &mut [f32]) {
        assert!(row < self.pairs * PAIR);
        let panel = &self.pair(arena, row / PAIR)[row % PAIR / LANES * self.panel.size()..];
        self.panel.decode_lane(panel, row % LANES, out);
    }
}

/// Places are handed out first, so that the arena is allocated once.
#[derive(Default)]
pub struct Packer {
    matrices: Vec<(Matrix, Packed)>,
    size: usize,
}

impl Packer {
    /// A matrix that was placed before, as a tied head is, keeps its place.
    pub fn place(&mut self, matrix: &Matrix) -> Packed {
        match self.matrices.iter().find(|(placed, _)| placed.is_same(matrix)) {
            Some(&(_, packed)) => packed,
            None => self.interleave([matrix])[0],
        }
    }

    /// Places matrices of one height pair by pair, for a task that reads a pair of each.
    pub fn interleave<const N: usize>(&mut self, matrices: [&Matrix; N]) -> [Packed; N] {
        let pairs = matrices[0].rows().div_ceil(PAIR);
        let stride = matrices.iter().map(|matrix| 2 * panel_of(matrix).size()).sum();
        let mut start = self.size;
        self.size += pairs * stride;
        matrices.map(|matrix| {
            assert_eq!(matrix.rows(), matrices[0].rows());
            let packed = Packed { panel: panel_of(matrix), pairs, start, stride };
            start += 2 * packed.panel.size();
            self.matrices.push((matrix.clone(), packed));
            packed
        })
    }

    pub fn pack(self) -> Result<Memory, StepError> {
        // The file's pages are let go a batch at a time, so that loading needs little more memory than serving.
        const BATCH_BYTES: usize = 4 << 20;
        let arena = Memory::new(self.size)?;
        self.matrices.par_iter().for_each(|(matrix, packed)| {
            let batch = BATCH_BYTES.div_ceil(packed.stride);
            (0..packed.pairs).into_par_iter().step_by(batch).for_each(|first| {
                let end = packed.pairs.min(first + batch);
                for pair in first..end {
                    // SAFETY: `interleave` gave each pair of each matrix a range of its own.
                    pack_pair(matrix, &packed.panel, pair, unsafe { arena.write(packed.range(pair)) });
                }
                matrix.release_rows(first * PAIR..matrix.rows().min(end * PAIR));
            });
        });
        // The system maps pages around those that are read, which brings released neighbours back.
        self.matrices.iter().for_each(|(matrix, _)| matrix.release_rows(0..matrix.rows()));
        Ok(arena)
    }
}

fn panel_of(matrix: &Matrix) -> Panel {
    let float = |float| match float {
        dewar_formats::Float::F32 => Float::F32,
        dewar_formats::Float::F16 => Float::F16,
        dewar_formats::Float::Bf16 => Float::Bf16,
    };
    let layout = match matrix.encoding() {
        Encoding::Float(stored) => Layout::Float(float(stored)),
        Encoding::Quantized(scheme) => Layout::Codes(Codes {
            bits: scheme.bits,
            affine: scheme.affine,
            span: scheme.span,
            float: float(scheme.float),
            sub_span: scheme.sub_span,
        }),
    };
    Panel::new(layout, matrix.cols())
}

fn pack_pair(matrix: &Matrix, panel: &Panel, pair: usize, out: &mut [u8]) {
    let mut parts = match matrix.encoding() {
        Encoding::Float(_) => None,
        Encoding::Quantized(scheme) => Some(QuantRow::new(scheme, matrix.cols())),
    };
    for row in pair * PAIR..matrix.rows().min((pair + 1) * PAIR) {
        let (lane, out) = (row % LANES, &mut out[row % PAIR / LANES * panel.size()..][..panel.size()]);
        match &mut parts {
            None => panel.pack_floats(lane, matrix.stored_row(row), out),
            Some(parts) => {
                matrix.unpack_row(row, parts);
                let QuantRow { codes, scales, biases, sub_scales, sub_biases } = parts;
                panel.pack_codes(lane, &RowParts { codes, scales, biases, sub_scales, sub_biases }, out);
            }
        }
    }
}
