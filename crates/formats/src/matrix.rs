//! A weight matrix, read a row at a time from wherever it is stored.

use std::ops::Range;
use std::sync::Arc;

use crate::bytes::Bytes;
use crate::{BlockType, Float, Quant, QuantRow, Scheme};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    Float(Float),
    Quantized(Scheme),
}

#[derive(Clone)]
enum Storage {
    Float(Float),
    Blocks(BlockType),
    /// MLX's layout: each row is one little-endian stream of codes.
    Affine {
        scheme: Scheme,
        scales: Bytes,
        biases: Bytes,
    },
    QuantizedOnLoad(Float, Quant),
}

/// A row-major `[outputs, inputs]` matrix. Clones share the stored bytes.
#[derive(Clone)]
pub struct Matrix {
    cols: usize,
    data: Bytes,
    row_bytes: usize,
    storage: Storage,
    /// The stored row behind each row, when they differ.
    order: Option<Arc<[usize]>>,
}

impl Matrix {
    fn new(cols: usize, data: Bytes, row_bytes: usize, storage: Storage) -> Self {
        assert!(row_bytes > 0 && data.len().is_multiple_of(row_bytes), "the bytes are whole rows");
        Self { cols, data, row_bytes, storage, order: None }
    }

    pub fn from_floats(float: Float, cols: usize, data: impl Into<Bytes>) -> Self {
        Self::new(cols, data.into(), cols * float.size(), Storage::Float(float))
    }

    pub fn from_blocks(kind: BlockType, cols: usize, data: impl Into<Bytes>) -> Self {
        let span = kind.scheme().span;
        assert!(cols.is_multiple_of(span));
        Self::new(cols, data.into(), cols / span * kind.size(), Storage::Blocks(kind))
    }

    /// `parts` are the codes, the scales and the biases.
    pub fn from_affine(scheme: Scheme, cols: usize, parts: [impl Into<Bytes>; 3]) -> Self {
        assert!(scheme.affine && scheme.sub_span.is_none() && cols.is_multiple_of(scheme.span));
        let [codes, scales, biases] = parts.map(Into::into);
        Self::new(cols, codes, cols * scheme.bits / 8, Storage::Affine { scheme, scales, biases })
    }

    pub fn rows(&self) -> usize {
        self.order.as_ref().map_or(self.data.len() / self.row_bytes, |order| order.len())
    }

    pub fn cols(&self) -> usize {
        self.cols
    }

    pub fn encoding(&self) -> Encoding {
        match self.storage {
            Storage::Float(float) => Encoding::Float(float),
            Storage::Blocks(kind) => Encoding::Quantized(kind.scheme()),
            Storage::Affine { scheme, .. } => Encoding::Quantized(scheme),
            Storage::QuantizedOnLoad(_, quant) => Encoding::Quantized(quant.scheme()),
        }
    }

    /// The bytes that the weights take in their encoding.
    pub fn size(&self) -> usize {
        let row = match &self.storage {
            Storage::Float(_) | Storage::Blocks(_) => self.row_bytes,
            Storage::Affine { scheme, .. } => self.row_bytes + 2 * self.cols / scheme.span * scheme.float.size(),
            Storage::QuantizedOnLoad(_, quant) => self.cols / quant.scheme().span * quant.block_type().size(),
        };
        self.rows() * row
    }

    /// Whether both are the same view of the same bytes, as a tied embedding and head are.
    pub fn is_same(&self, other: &Self) -> bool {
        std::ptr::eq::<[u8]>(&*self.data, &*other.data)
            && (self.cols, self.encoding(), &self.order) == (other.cols, other.encoding(), &other.order)
    }

    /// The given rows, in the given order.
    pub fn select_rows(&self, rows: impl IntoIterator<Item = usize>) -> Self {
        Self { order: Some(rows.into_iter().map(|row| self.stored_index(row)).collect()), ..self.clone() }
    }

    /// Quantizes float weights as they are read. Other matrices, and rows that are not whole blocks, stay as stored.
    pub fn quantized(mut self, quant: Quant) -> Self {
        if let Storage::Float(float) = self.storage
            && self.cols.is_multiple_of(quant.scheme().span)
        {
            self.storage = Storage::QuantizedOnLoad(float, quant);
        }
        self
    }

    fn stored_index(&self, row: usize) -> usize {
        self.order.as_ref().map_or(row, |order| order[row])
    }

    /// A row as the file has it. For a float encoding, these are its values.
    pub fn stored_row(&self, row: usize) -> &[u8] {
        &self.data[self.stored_index(row) * self.row_bytes..][..self.row_bytes]
    }

    /// Takes a row of a quantized matrix apart.
    pub fn unpack_row(&self, row: usize, out: &mut QuantRow) {
        let stored = self.stored_row(row);
        match &self.storage {
            Storage::Float(_) => panic!("a float matrix has no codes"),
            Storage::Blocks(kind) => kind.unpack(stored, out),
            Storage::Affine { scheme, scales, biases } => {
                let len = out.scales.len();
                let start = self.stored_index(row) * len;
                out.scales.copy_from_slice(&scales[start..][..len]);
                out.biases.copy_from_slice(&biases[start..][..len]);
                unpack_bit_stream(stored, scheme.bits, &mut out.codes);
            }
            Storage::QuantizedOnLoad(float, quant) => {
                let mut weights = vec![0.0; self.cols];
                float.decode(stored, &mut weights);
                quant.quantize(&weights, out);
            }
        }
    }

    pub fn decode_row(&self, row: usize, out: &mut [f32]) {
        match self.encoding() {
            Encoding::Float(float) => float.decode(self.stored_row(row), out),
            Encoding::Quantized(scheme) => {
                let mut parts = QuantRow::new(scheme, self.cols);
                self.unpack_row(row, &mut parts);
                parts.decode(scheme, out);
            }
        }
    }

    /// A hash of the weights as they will run. Disk caches are keyed by it, so its recipe must stay as it is.
    pub fn digest(&self) -> [u8; 32] {
        const BATCH_BYTES: usize = 4 << 20;
        let form = match &self.storage {
            Storage::Float(float) => float.name().into(),
            Storage::Blocks(kind) => format!("{kind:?}"),
            Storage::Affine { scheme, .. } => format!("affine {} {} {}", scheme.bits, scheme.span, scheme.float.name()),
            Storage::QuantizedOnLoad(float, quant) => format!("{} as {:?}", float.name(), quant.block_type()),
        };
        let mut hasher = blake3::Hasher::new();
        hasher.update(format!("{form} {} {}\n", self.rows(), self.cols).as_bytes());
        self.order
            .iter()
            .flat_map(|order| order.iter())
            .for_each(|&row| _ = hasher.update(&(row as u64).to_le_bytes()));
        let factors =
            if let Storage::Affine { scales, biases, .. } = &self.storage { vec![scales, biases] } else { vec![] };
        for part in [&self.data].into_iter().chain(factors) {
            // Hashed apart, since BLAKE3 is fastest on input that starts at zero.
            let mut contents = blake3::Hasher::new();
            for (index, batch) in part.chunks(BATCH_BYTES).enumerate() {
                contents.update(batch);
                part.release(index * BATCH_BYTES..index * BATCH_BYTES + batch.len());
            }
            hasher.update(contents.finalize().as_bytes());
        }
        hasher.finalize().into()
    }

    /// Says that `rows` have been copied, so that their part of the file need not stay resident.
    pub fn release_rows(&self, rows: Range<usize>) {
        let stored = rows.map(|row| self.stored_index(row));
        let (Some(first), Some(last)) = (stored.clone().min(), stored.max()) else { return };
        self.data.release(first * self.row_bytes..(last + 1) * self.row_bytes);
        if let Storage::Affine { scheme, scales, biases } = &self.storage {
            let len = self.cols / scheme.span * scheme.float.size();
            scales.release(first * len..(last + 1) * len);
            biases.release(first * len..(last + 1) * len);
        }
    }
}

/// Eight codes fill `bits` bytes, whatever the width.
fn unpack_bit_stream(stream: &[u8], bits: usize, codes: &mut [u8]) {
    let mask = (1u64 << bits) - 1;
    for (bytes, codes) in stream.chunks_exact(bits).zip(codes.as_chunks_mut::<8>().0) {
        let word = bytes.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte));
        *codes = std::array::from_fn(|i| (word >> (i * bits) & mask) as u8);
    }
}
