//! Weight repacking. A panel interleaves 32 output rows, one to a SIMD lane, so that matmul needs no horizontal sums.
//! It is read from its first byte to its last, as one stream.

use crate::codes::kind_of;
use crate::float::widen_fp8;
use crate::sizes::LINE;
use crate::{BLOCK, Codes, Float, PANEL, RowParts};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// `[column, output]`. Bf16 is `[pair of columns, output, column]`, so that a shift or a mask widens it.
    Float(Float),
    /// For each group of columns, the outputs' scales and then E4M3 weights as `[column, output]`.
    Fp8 {
        group_size: usize,
        float: Float,
    },
    Codes(Codes),
}

impl Layout {
    /// The bytes of a panel's first `cols` columns, which are whole quantization groups.
    pub(crate) fn size(self, cols: usize) -> usize {
        match self {
            Self::Float(Float::Bf16) => cols.next_multiple_of(2) * PANEL * Float::Bf16.size(),
            Self::Float(float) => cols * PANEL * float.size(),
            Self::Fp8 { group_size, float } => {
                assert!(cols.is_multiple_of(group_size));
                cols / group_size * PANEL * (float.size() + group_size)
            }
            Self::Codes(codes) => {
                assert!(codes.group_size.is_multiple_of(BLOCK) && cols.is_multiple_of(codes.group_size));
                cols / codes.group_size * codes.group_bytes()
            }
        }
    }
}

/// The shape of a matrix's panels. A panel is a packed tile of `PANEL` output rows by all columns, as in BLAS packing
/// or ggml's repacked weights.
#[derive(Clone, Copy, Debug)]
pub struct Panel {
    pub(crate) layout: Layout,
    pub(crate) cols: usize,
    pub(crate) size: usize,
    /// Which integer tile takes it.
    pub(crate) kind: Option<usize>,
}

impl Panel {
    pub fn new(layout: Layout, cols: usize) -> Self {
        let size = layout.size(cols).next_multiple_of(LINE);
        let kind = if let Layout::Codes(codes) = layout { kind_of(codes) } else { None };
        Self { layout, cols, size, kind }
    }

    pub fn layout(&self) -> Layout {
        self.layout
    }

    /// A panel's size in bytes, which is whole cache lines.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Writes one output's little-endian float weights into its lane.
    pub fn pack_floats(&self, lane: usize, row: &[u8], panel: &mut [u8]) {
        fn sized<const N: usize>(lane: usize, row: &[u8], panel: &mut [u8]) {
            let columns = panel.as_chunks_mut::<N>().0.as_chunks_mut::<PANEL>().0;
            row.as_chunks().0.iter().zip(columns).for_each(|(value, column)| column[lane] = *value);
        }
        if self.layout == Layout::Float(Float::F16) {
            return sized::<2>(lane, row, panel);
        }
        sized::<4>(lane, row, panel);
        // Half a pair of bf16 may be left.
        let (pairs, rest) = row.as_chunks::<4>();
        if !rest.is_empty() {
            panel.as_chunks_mut().0[pairs.len() * PANEL + lane] = [rest[0], rest[1], 0, 0];
        }
    }

    /// Writes one output's quantized weights into its lane.
    pub fn pack_codes(&self, lane: usize, row: &RowParts, panel: &mut [u8]) {
        match self.layout {
            Layout::Float(_) => panic!("a float panel has no codes"),
            Layout::Fp8 { group_size, float } => {
                let parts = row.scales.chunks(float.size()).zip(row.codes.chunks(group_size));
                for (stored, (scale, codes)) in panel.chunks_mut(PANEL * (float.size() + group_size)).zip(parts) {
                    let (scales, columns) = stored.split_at_mut(PANEL * float.size());
                    scales[lane * float.size()..][..float.size()].copy_from_slice(scale);
                    columns
                        .as_chunks_mut::<PANEL>()
                        .0
                        .iter_mut()
                        .zip(codes)
                        .for_each(|(column, code)| column[lane] = *code);
                }
            }
            Layout::Codes(codes) => codes.pack(lane, row, panel),
        }
    }

    /// Reads one output's weights back, as an embedding lookup does.
    pub fn decode_lane(&self, panel: &[u8], lane: usize, out: &mut [f32]) {
        assert_eq!(out.len(), self.cols);
        match self.layout {
            Layout::Float(float) => {
                let run = if float == Float::Bf16 { 2 } else { 1 };
                for (column, weight) in out.iter_mut().enumerate() {
                    *weight = float.read(panel, (column / run * PANEL + lane) * run + column % run);
                }
            }
            Layout::Fp8 { group_size, float } => {
                for (stored, out) in panel.chunks(PANEL * (float.size() + group_size)).zip(out.chunks_mut(group_size)) {
                    let (scale, columns) = (float.read(stored, lane), stored[PANEL * float.size()..].chunks(PANEL));
                    out.iter_mut().zip(columns).for_each(|(weight, column)| *weight = scale * widen_fp8(column[lane]));
                }
            }
            Layout::Codes(codes) => {
                let groups = panel.chunks(codes.group_bytes()).zip(out.chunks_mut(codes.group_size));
                groups.for_each(|(group, out)| codes.decode_group(group, lane, out));
            }
        }
    }
}
