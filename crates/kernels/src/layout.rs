//! How weights lie in memory: in panels of 16 outputs, one to a lane, so that no sum crosses lanes.

use crate::LANES;

/// The columns that share an activation scale.
pub const BLOCK: usize = 32;
/// One vector of codes: four columns of each of a panel's outputs.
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

    fn read(self, bytes: &[u8]) -> f32 {
        let short = u16::from_le_bytes([bytes[0], bytes[1]]);
        match self {
            Self::F32 => f32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]),
            Self::F16 => half::f16::from_bits(short).to_f32(),
            Self::Bf16 => f32::from_bits(u32::from(short) << 16),
        }
    }
}

/// Quantized weights: `scale * sub_scale * (code - zero) + bias * sub_bias`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Codes {
    /// 4, 5, 6 or 8.
    pub bits: usize,
    /// Whether there are biases. Otherwise the middle code is zero.
    pub affine: bool,
    /// The columns that share a scale and a bias: a power of two, from 32.
    pub span: usize,
    pub float: Float,
    /// The columns that share a sub-scale and a sub-bias, if there are any: 32, or 16 for symmetric 6-bit codes.
    pub sub_span: Option<usize>,
}

impl Codes {
    pub(crate) fn zero(self) -> i32 {
        if self.affine { 0 } else { 1 << (self.bits - 1) }
    }

    /// The columns in one integer sum.
    pub(crate) fn group(self) -> usize {
        self.sub_span.unwrap_or(BLOCK)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// `[column, lane]`
    Float(Float),
    /// All blocks' codes, then the scales, biases, sub-scales and sub-biases, each `[index, lane]`.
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

/// The shape of a matrix's panels, and where their parts start.
#[derive(Clone, Copy, Debug)]
pub struct Panel {
    pub(crate) layout: Layout,
    pub(crate) cols: usize,
    pub(crate) scales: usize,
    pub(crate) biases: usize,
    pub(crate) sub_scales: usize,
    pub(crate) sub_biases: usize,
    pub(crate) size: usize,
}

/// Where `width` of a code's bits, from bit `shift` up, lie in a block: in line `line`, at bit `at` of their byte.
#[derive(Clone, Copy)]
pub(crate) struct Field {
    pub line: usize,
    pub width: u32,
    pub at: u32,
    pub shift: u32,
}

/// A block has eight steps of four columns, in `bits` lines. Codes of 5 and 6 bits keep their low four bits as
/// 4-bit codes do, and the rest in further lines.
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

impl Panel {
    pub fn new(layout: Layout, cols: usize) -> Self {
        let (weights, floats, subs, copies) = match layout {
            Layout::Float(float) => (cols * float.size() * LANES, 0, 0, 0),
            Layout::Codes(codes) => {
                assert!([4, 5, 6, 8].contains(&codes.bits) && codes.span.is_power_of_two() && codes.span >= BLOCK);
                assert!(cols.is_multiple_of(codes.span));
                assert_eq!(codes.group(), if codes.bits == 6 && !codes.affine { BLOCK / 2 } else { BLOCK });
                let floats = cols / codes.span * codes.float.size() * LANES;
                let subs = codes.sub_span.map_or(0, |span| cols / span * LANES);
                (cols / BLOCK * codes.bits * LINE, floats, subs, 1 + usize::from(codes.affine))
            }
        };
        let sub_scales = weights + copies * floats;
        let size = (sub_scales + copies * subs).next_multiple_of(LINE);
        Self {
            layout,
            cols,
            scales: weights,
            biases: weights + floats,
            sub_scales,
            sub_biases: sub_scales + subs,
            size,
        }
    }

    pub fn layout(&self) -> Layout {
        self.layout
    }

    pub fn cols(&self) -> usize {
        self.cols
    }

    /// A panel's size in bytes.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Writes one output's little-endian float weights into its lane.
    pub fn pack_floats(&self, lane: usize, row: &[u8], panel: &mut [u8]) {
        scatter(row, row.len() / self.cols, lane, panel);
    }

    /// Writes one output's quantized weights into its lane.
    pub fn pack_codes(&self, lane: usize, row: &RowParts, panel: &mut [u8]) {
        let Layout::Codes(codes) = self.layout else { panic!("a float panel has no codes") };
        match codes.bits {
            4 => pack_lines::<4>(row.codes, lane, panel),
            5 => pack_lines::<5>(row.codes, lane, panel),
            6 => pack_lines::<6>(row.codes, lane, panel),
            _ => pack_lines::<8>(row.codes, lane, panel),
        }
        scatter(row.scales, codes.float.size(), lane, &mut panel[self.scales..]);
        scatter(row.biases, codes.float.size(), lane, &mut panel[self.biases..]);
        scatter(bytemuck::cast_slice(row.sub_scales), 1, lane, &mut panel[self.sub_scales..]);
        scatter(bytemuck::cast_slice(row.sub_biases), 1, lane, &mut panel[self.sub_biases..]);
    }

    /// Reads one output's weights back, as an embedding lookup does.
    pub fn decode_lane(&self, panel: &[u8], lane: usize, out: &mut [f32]) {
        assert_eq!(out.len(), self.cols);
        let float_at = |float: Float, start, index| float.read(&panel[start + (index * LANES + lane) * float.size()..]);
        let codes = match self.layout {
            Layout::Codes(codes) => codes,
            Layout::Float(float) => {
                return out.iter_mut().enumerate().for_each(|(column, weight)| *weight = float_at(float, 0, column));
            }
        };
        for (group, weights) in out.chunks_exact_mut(codes.group()).enumerate() {
            let first = group * codes.group();
            let factor = |outer, subs: usize| {
                let sub = codes.sub_span.map_or(1, |_| panel[subs + group * LANES + lane] as i8);
                float_at(codes.float, outer, first / codes.span) * f32::from(sub)
            };
            let scale = factor(self.scales, self.sub_scales);
            let bias = if codes.affine { factor(self.biases, self.sub_biases) } else { 0.0 };
            let block = &panel[first / BLOCK * codes.bits * LINE + 4 * lane..];
            for (column, weight) in (first % BLOCK..).zip(weights) {
                let read = |Field { line, width, at, shift }| {
                    (i32::from(block[line * LINE + column % 4]) >> at & ((1 << width) - 1)) << shift
                };
                let (low, high) = fields(codes.bits, column / 4);
                *weight = scale * ((read(low) | high.map_or(0, read)) - codes.zero()) as f32 + bias;
            }
        }
    }
}

fn pack_lines<const BITS: usize>(codes: &[u8], lane: usize, panel: &mut [u8]) {
    for (codes, block) in codes.as_chunks::<BLOCK>().0.iter().zip(panel.chunks_exact_mut(BITS * LINE)) {
        let mut words = [0u32; BITS];
        for step in 0..BLOCK / 4 {
            let four = u32::from_le_bytes(codes.as_chunks().0[step]);
            let mut place = |Field { line, width, at, shift }| {
                words[line] |= (four >> shift & (0x0101_0101 * ((1 << width) - 1))) << at;
            };
            let (low, high) = fields(BITS, step);
            place(low);
            high.into_iter().for_each(place);
        }
        for line in 0..BITS {
            block[line * LINE + 4 * lane..][..4].copy_from_slice(&words[line].to_le_bytes());
        }
    }
}

/// Writes values of `size` bytes into one lane of consecutive vectors.
fn scatter(values: &[u8], size: usize, lane: usize, vectors: &mut [u8]) {
    fn sized<const N: usize>(values: &[u8], lane: usize, vectors: &mut [u8]) {
        let vectors = vectors.as_chunks_mut::<N>().0.as_chunks_mut::<LANES>().0;
        values.as_chunks().0.iter().zip(vectors).for_each(|(value, vector)| vector[lane] = *value);
    }
    match size {
        1 => sized::<1>(values, lane, vectors),
        2 => sized::<2>(values, lane, vectors),
        _ => sized::<4>(values, lane, vectors),
    }
}
