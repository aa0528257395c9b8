//! How weights lie in memory: in panels of 32 outputs, one to a lane, so that no sum crosses lanes. A panel is read
//! from its first byte to its last, as one stream.

use crate::integer_tile::kind_of;
use crate::{Codes, LANES, RowParts};

/// The columns that share an activation scale.
pub const BLOCK: usize = 32;
/// The outputs in a panel: two vectors.
pub const PANEL: usize = 2 * LANES;
/// A cache line, and one vector of codes: four columns for each of sixteen outputs.
pub(crate) const LINE: usize = 4 * LANES;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Float {
    F32,
    F16,
    Bf16,
}

impl Float {
    pub const fn size(self) -> usize {
        if matches!(self, Self::F32) { 4 } else { 2 }
    }

    pub(crate) fn read(self, bytes: &[u8], index: usize) -> f32 {
        let short = || u16::from_le_bytes(bytes.as_chunks().0[index]);
        match self {
            Self::F32 => f32::from_le_bytes(bytes.as_chunks().0[index]),
            Self::F16 => half::f16::from_bits(short()).to_f32(),
            Self::Bf16 => f32::from_bits(u32::from(short()) << 16),
        }
    }
}

/// E4M3 lies in f16's bits as a 256th of its value.
#[inline(always)]
pub(crate) fn fp8_in_f16(byte: u8) -> u16 {
    (byte as i8 as u16) << 7 & 0xBF80
}

pub(crate) fn widen_fp8(byte: u8) -> f32 {
    half::f16::from_bits(fp8_in_f16(byte)).to_f32() * 256.0
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// `[column, output]`
    Float(Float),
    /// For each span of columns, the outputs' scales and then E4M3 weights as `[column, output]`.
    Fp8 {
        span: usize,
        float: Float,
    },
    Codes(Codes),
}

/// The shape of a matrix's panels.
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
        let size = match layout {
            Layout::Float(float) => cols * PANEL * float.size(),
            Layout::Fp8 { span, float } => {
                assert!(cols.is_multiple_of(span));
                (cols / span * PANEL * (float.size() + span)).next_multiple_of(LINE)
            }
            Layout::Codes(codes) => {
                assert!(codes.span.is_multiple_of(BLOCK) && cols.is_multiple_of(codes.span));
                cols / codes.span * codes.span_size()
            }
        };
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
        if self.layout == Layout::Float(Float::F32) {
            sized::<4>(lane, row, panel)
        } else {
            sized::<2>(lane, row, panel)
        }
    }

    /// Writes one output's quantized weights into its lane.
    pub fn pack_codes(&self, lane: usize, row: &RowParts, panel: &mut [u8]) {
        match self.layout {
            Layout::Float(_) => panic!("a float panel has no codes"),
            Layout::Fp8 { span, float } => {
                let parts = row.scales.chunks(float.size()).zip(row.codes.chunks(span));
                for (stored, (scale, codes)) in panel.chunks_mut(PANEL * (float.size() + span)).zip(parts) {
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
                out.iter_mut()
                    .enumerate()
                    .for_each(|(column, weight)| *weight = float.read(panel, column * PANEL + lane));
            }
            Layout::Fp8 { span, float } => {
                for (stored, out) in panel.chunks(PANEL * (float.size() + span)).zip(out.chunks_mut(span)) {
                    let (scale, columns) = (float.read(stored, lane), stored[PANEL * float.size()..].chunks(PANEL));
                    out.iter_mut().zip(columns).for_each(|(weight, column)| *weight = scale * widen_fp8(column[lane]));
                }
            }
            Layout::Codes(codes) => {
                let spans = panel.chunks(codes.span_size()).zip(out.chunks_mut(codes.span));
                spans.for_each(|(span, out)| codes.decode_span(span, lane, out));
            }
        }
    }
}
