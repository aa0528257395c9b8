//! How weights lie in memory: in panels of 32 outputs, one to a lane, so that no sum crosses lanes. A panel is read
//! from its first byte to its last, as one stream.

use crate::LANES;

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

    fn read(self, bytes: &[u8], index: usize) -> f32 {
        let short = || u16::from_le_bytes(bytes.as_chunks().0[index]);
        match self {
            Self::F32 => f32::from_le_bytes(bytes.as_chunks().0[index]),
            Self::F16 => half::f16::from_bits(short()).to_f32(),
            Self::Bf16 => f32::from_bits(u32::from(short()) << 16),
        }
    }
}

/// Quantized weights: `scale * sub_scale * (code - zero) + bias * sub_bias`.
///
/// For each span, a panel holds the scales, the biases, and then the span's blocks. A block is its lines of codes,
/// `[line, vector]`, and then one line of sub-factors if there are any: two groups' sub-scales, or the sub-scales and
/// the sub-biases.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Codes {
    pub bits: usize,
    /// Whether there are biases. Otherwise the middle code is zero.
    pub affine: bool,
    /// The columns that share a scale and a bias.
    pub span: usize,
    pub float: Float,
    /// The columns that share a sub-scale and a sub-bias, if there are any.
    pub sub_span: Option<usize>,
}

impl Codes {
    /// The only span, float type and sub-span that symmetric codes, or codes with sub-factors, come in. Tiles
    /// compile these in.
    #[inline(always)]
    pub(crate) const fn fixed(bits: usize, affine: bool, subs: bool) -> Option<Self> {
        let (span, sub_span) = match (affine, subs) {
            (true, false) => return None,
            (false, false) => (BLOCK, None),
            (true, true) => (8 * BLOCK, Some(BLOCK)),
            (false, true) => (8 * BLOCK, Some(BLOCK / 2)),
        };
        Some(Self { bits, affine, span, float: Float::F16, sub_span })
    }

    pub(crate) fn zero(self) -> i32 {
        if self.affine { 0 } else { 1 << (self.bits - 1) }
    }

    /// The columns in one integer sum.
    #[inline(always)]
    pub(crate) fn group(self) -> usize {
        self.sub_span.unwrap_or(BLOCK)
    }

    /// The bytes of a span's scales, and of its biases.
    #[inline(always)]
    pub(crate) fn factors_size(self) -> usize {
        PANEL * self.float.size()
    }

    #[inline(always)]
    pub(crate) fn lines_size(self) -> usize {
        2 * self.bits * LINE
    }

    /// Where a block starts in its span.
    #[inline(always)]
    pub(crate) fn block_start(self, block: usize) -> usize {
        let block_size = self.lines_size() + if self.sub_span.is_some() { LINE } else { 0 };
        (1 + usize::from(self.affine)) * self.factors_size() + block * block_size
    }

    #[inline(always)]
    pub(crate) fn span_size(self) -> usize {
        self.block_start(self.span / BLOCK)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// `[column, output]`
    Float(Float),
    Codes(Codes),
}

/// One output's quantized weights, with scales and biases as little-endian bytes. Unused parts are empty.
pub struct RowParts<'a> {
    pub codes: &'a [u8],
    pub scales: &'a [u8],
    pub biases: &'a [u8],
    pub sub_scales: &'a [i8],
    pub sub_biases: &'a [i8],
}

/// Where `width` of a code's bits, from bit `shift` up, lie in a block: in line `line`, at bit `at` of their byte.
#[derive(Clone, Copy)]
pub(crate) struct Field {
    pub line: usize,
    pub width: u32,
    pub at: u32,
    pub shift: u32,
}

/// A block has eight steps of four columns, in `bits` lines a vector. Codes of 5 and 6 bits keep their low four bits
/// as 4-bit codes do, and the rest in further lines.
#[inline(always)]
pub(crate) fn fields(bits: usize, step: usize) -> (Field, Option<Field>) {
    #[inline(always)]
    fn plane(first_line: usize, width: usize, shift: u32, step: usize) -> Field {
        Field { line: first_line + step * width / 8, width: width as u32, at: (step * width % 8) as u32, shift }
    }
    match bits {
        4 | 8 => (plane(0, bits, 0, step), None),
        _ => (plane(0, 4, 0, step), Some(plane(4, bits - 4, 4, step))),
    }
}

/// The shape of a matrix's panels.
#[derive(Clone, Copy, Debug)]
pub struct Panel {
    pub(crate) layout: Layout,
    pub(crate) cols: usize,
    pub(crate) size: usize,
}

impl Panel {
    pub fn new(layout: Layout, cols: usize) -> Self {
        let size = match layout {
            Layout::Float(float) => cols * PANEL * float.size(),
            Layout::Codes(codes) => {
                assert!(codes.span.is_multiple_of(BLOCK) && cols.is_multiple_of(codes.span));
                assert!(
                    Codes::fixed(codes.bits, codes.affine, codes.sub_span.is_some()).is_none_or(|only| only == codes)
                );
                cols / codes.span * codes.span_size()
            }
        };
        Self { layout, cols, size }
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
        let Layout::Codes(codes) = self.layout else { panic!("a float panel has no codes") };
        match codes.bits {
            4 => pack_spans::<4>(codes, lane, row, panel),
            5 => pack_spans::<5>(codes, lane, row, panel),
            6 => pack_spans::<6>(codes, lane, row, panel),
            _ => pack_spans::<8>(codes, lane, row, panel),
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
            Layout::Codes(codes) => {
                let spans = panel.chunks(codes.span_size()).zip(out.chunks_mut(codes.span));
                spans.for_each(|(span, out)| decode_span(codes, span, lane, out));
            }
        }
    }
}

fn pack_spans<const BITS: usize>(codes: Codes, lane: usize, row: &RowParts, panel: &mut [u8]) {
    let blocks = codes.span / BLOCK;
    for (index, span) in panel.chunks_exact_mut(codes.span_size()).enumerate() {
        for (part, factors) in [row.scales, row.biases].into_iter().take(1 + usize::from(codes.affine)).enumerate() {
            let place = part * PANEL + lane;
            match codes.float {
                Float::F32 => span.as_chunks_mut::<4>().0[place] = factors.as_chunks().0[index],
                _ => span.as_chunks_mut::<2>().0[place] = factors.as_chunks().0[index],
            }
        }
        for in_span in 0..blocks {
            let (at, block) = (index * blocks + in_span, &mut span[codes.block_start(in_span)..]);
            for (line, word) in code_words::<BITS>(&row.codes.as_chunks().0[at]).into_iter().enumerate() {
                block.as_chunks_mut().0[line * PANEL + lane] = word.to_le_bytes();
            }
            let subs = match (codes.sub_span, codes.affine) {
                (None, _) => continue,
                (_, true) => [row.sub_scales[at], row.sub_biases[at]],
                (_, false) => row.sub_scales.as_chunks().0[at],
            };
            (0..2).for_each(|part| block[codes.lines_size() + part * PANEL + lane] = subs[part] as u8);
        }
    }
}

/// One output's four bytes in each of a block's lines.
fn code_words<const BITS: usize>(codes: &[u8; BLOCK]) -> [u32; BITS] {
    let mut words = [0; BITS];
    for step in 0..BLOCK / 4 {
        let four = u32::from_le_bytes(codes.as_chunks().0[step]);
        let mut place = |Field { line, width, at, shift }| {
            words[line] |= (four >> shift & (0x0101_0101 * ((1 << width) - 1))) << at;
        };
        let (low, high) = fields(BITS, step);
        place(low);
        high.into_iter().for_each(place);
    }
    words
}

fn decode_span(codes: Codes, span: &[u8], lane: usize, out: &mut [f32]) {
    for (group, weights) in out.chunks_exact_mut(codes.group()).enumerate() {
        let first = group * codes.group();
        let block = &span[codes.block_start(first / BLOCK)..];
        let sub = |part: usize| {
            codes.sub_span.map_or(1.0, |_| f32::from(block[codes.lines_size() + part * PANEL + lane] as i8))
        };
        let scale = codes.float.read(span, lane) * sub(first % BLOCK / codes.group());
        let bias = if codes.affine { codes.float.read(span, PANEL + lane) * sub(1) } else { 0.0 };
        for (column, weight) in (first % BLOCK..).zip(weights) {
            let read = |Field { line, width, at, shift }| {
                (i32::from(block[4 * (line * PANEL + lane) + column % 4]) >> at & ((1 << width) - 1)) << shift
            };
            let (low, high) = fields(codes.bits, column / 4);
            *weight = scale * ((read(low) | high.map_or(0, read)) - codes.zero()) as f32 + bias;
        }
    }
}
