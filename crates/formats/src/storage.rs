//! How files store a matrix's rows (floats, GGUF blocks, MLX, NVFP4, FP8 or EXL3), and how each is unpacked.

use std::ops::Range;

use crate::bytes::Bytes;
use crate::scheme::power_of_two;
use crate::{BlockType, Float, Levels, Quant, QuantRow, Scheme, Trellis, TrellisCode};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Encoding {
    Float(Float),
    Quantized(Scheme),
    Trellis(TrellisCode),
}

#[derive(Clone)]
pub enum Storage {
    Float(Float),
    /// GGUF blocks, and a global scale for all of them.
    Blocks(BlockType, f32),
    /// Each row is one little-endian stream of codes.
    Stream(Scheme, Factors),
    QuantizedOnLoad(Float, Quant),
    Trellis(Trellis),
}

/// What scales a stream of codes. Tables cover all the rows of the tensor.
#[derive(Clone)]
pub enum Factors {
    /// Scales and biases, as the scheme has them.
    Affine([Bytes; 2]),
    /// A power of two (E8M0) for each group, as in MXFP4 and MXFP8.
    Exponents(Bytes),
    /// An E4M3 sub-scale for each 16 columns, and one scale for all.
    Fp8(Bytes, f32),
    /// A scale for each tile of so many rows and columns.
    Tiles(Bytes, Float, [usize; 2]),
}

impl Storage {
    pub fn encoding(&self) -> Encoding {
        match *self {
            Self::Float(float) => Encoding::Float(float),
            Self::Blocks(kind, _) => Encoding::Quantized(kind.scheme()),
            Self::Stream(scheme, _) => Encoding::Quantized(scheme),
            Self::QuantizedOnLoad(_, quant) => Encoding::Quantized(quant.scheme()),
            Self::Trellis(ref trellis) => Encoding::Trellis(trellis.code),
        }
    }

    /// Each table beside the codes, with the part of it that these rows of the tensor use.
    pub fn tables(&self, rows: Range<usize>, cols: usize) -> Vec<(&Bytes, Range<usize>)> {
        let part = |len: usize| rows.start * len..rows.end * len;
        match self {
            Self::Stream(scheme, Factors::Affine(both)) => {
                both.iter().map(|table| (table, part(cols / scheme.group_size * scheme.float.size()))).collect()
            }
            Self::Stream(scheme, Factors::Exponents(table)) => vec![(table, part(cols / scheme.group_size))],
            Self::Stream(_, Factors::Fp8(table, _)) => vec![(table, part(cols / 16))],
            Self::Stream(_, Factors::Tiles(table, float, [height, width])) => {
                let len = cols.div_ceil(*width) * float.size();
                vec![(table, rows.start / height * len..rows.end.div_ceil(*height) * len)]
            }
            Self::Trellis(trellis) => trellis.scales.iter().map(|table| (table, 0..table.len())).collect(),
            Self::Float(_) | Self::Blocks(..) | Self::QuantizedOnLoad(..) => vec![],
        }
    }

    /// Names all that decides the weights, besides the bytes. Disk caches are keyed by it.
    pub fn describe(&self) -> String {
        match self {
            Self::Float(float) => float.name().into(),
            Self::Blocks(kind, 1.0) => kind.name(),
            Self::Blocks(kind, factor) => format!("{} times {factor}", kind.name()),
            Self::Stream(scheme, factors) => match factors {
                Factors::Affine(_) => format!("affine {} {} {}", scheme.bits, scheme.group_size, scheme.float.name()),
                Factors::Exponents(_) => format!("mxfp{}", scheme.bits),
                Factors::Fp8(_, factor) => format!("nvfp4 times {factor}"),
                Factors::Tiles(_, float, [height, width]) => format!("fp8 {} {height} {width}", float.name()),
            },
            Self::QuantizedOnLoad(float, quant) => format!("{} as {}", float.name(), quant.block_type().name()),
            Self::Trellis(trellis) => format!("exl3 {:?} {}", trellis.code.codebook, trellis.code.tile_words),
        }
    }

    /// `stored` is the row with this `index` in its tensor.
    pub fn unpack(&self, stored: &[u8], index: usize, out: &mut QuantRow) {
        let cols = out.codes.len();
        match self {
            Self::Float(_) | Self::Trellis(_) => panic!("only quantized rows have codes"),
            Self::Blocks(kind, factor) => kind.unpack(stored, *factor, out),
            Self::Stream(scheme, factors) => {
                match scheme.bits {
                    2 => unpack_bit_stream::<2>(stored, &mut out.codes),
                    3 => unpack_bit_stream::<3>(stored, &mut out.codes),
                    4 => unpack_bit_stream::<4>(stored, &mut out.codes),
                    5 => unpack_bit_stream::<5>(stored, &mut out.codes),
                    6 => unpack_bit_stream::<6>(stored, &mut out.codes),
                    _ => out.codes.copy_from_slice(stored),
                }
                let tables = self.tables(index..index + 1, cols);
                let table = |which: usize| &tables[which].0[tables[which].1.clone()];
                match factors {
                    Factors::Affine(_) => {
                        out.scales.copy_from_slice(table(0));
                        out.biases.copy_from_slice(table(1));
                    }
                    Factors::Exponents(_) => {
                        let halvings = u8::from(scheme.levels != Levels::Fp8);
                        let scales = out.scales.as_chunks_mut().0.iter_mut();
                        scales.zip(table(0)).for_each(|(scale, &exponent)| *scale = power_of_two(exponent, halvings));
                    }
                    Factors::Fp8(_, factor) => {
                        out.scales.as_chunks_mut().0.fill((factor / 2.0).to_le_bytes());
                        out.sub_scales.as_flattened_mut().copy_from_slice(table(0));
                    }
                    Factors::Tiles(_, float, [_, width]) => {
                        for (group, scale) in out.scales.as_chunks_mut().0.iter_mut().enumerate() {
                            *scale = float.get(table(0), group * scheme.group_size / width).to_le_bytes();
                        }
                    }
                }
            }
            Self::QuantizedOnLoad(float, quant) => {
                let mut weights = vec![0.0; cols];
                float.decode(stored, &mut weights);
                quant.quantize(&weights, out);
            }
        }
    }
}

/// Eight codes fill `BITS` bytes, whatever the width.
fn unpack_bit_stream<const BITS: usize>(stream: &[u8], codes: &mut [u8]) {
    for (bytes, codes) in stream.as_chunks::<BITS>().0.iter().zip(codes.as_chunks_mut::<8>().0) {
        let word = bytes.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte));
        *codes = std::array::from_fn(|i| (word >> (i * BITS) & ((1 << BITS) - 1)) as u8);
    }
}
