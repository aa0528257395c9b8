//! A weight matrix, read a row at a time from wherever it is stored.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use crate::bytes::Bytes;
use crate::storage::{Encoding, Factors, Storage};
use crate::{BlockType, Float, HADAMARD_SIZE, IqType, Quant, QuantRow, Scheme, Trellis};

/// Equal for two matrices that are the same view of the same bytes, as a tied embedding and head are. It means
/// nothing once they are dropped.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct MatrixId(Range<usize>, usize, Encoding, Option<Arc<[usize]>>, bool);

/// A row-major `[outputs, inputs]` matrix. Clones share the stored bytes.
#[derive(Clone)]
pub struct Matrix {
    cols: usize,
    data: Bytes,
    storage: Storage,
    /// Which rows of its tensor `data` holds.
    part: Range<usize>,
    /// The row of `data` behind each row, when they differ.
    order: Option<Arc<[usize]>>,
    /// `data` holds floats column by column.
    is_transposed: bool,
}

impl Matrix {
    fn new(cols: usize, data: Bytes, row_bytes: usize, storage: Storage) -> Self {
        assert!(row_bytes > 0 && data.len().is_multiple_of(row_bytes), "the bytes are whole rows");
        Self { cols, part: 0..data.len() / row_bytes, data, storage, order: None, is_transposed: false }
    }

    pub fn from_floats(float: Float, cols: usize, data: impl Into<Bytes>) -> Self {
        Self::new(cols, data.into(), cols * float.size(), Storage::Float(float))
    }

    pub fn from_blocks(kind: BlockType, cols: usize, data: impl Into<Bytes>) -> Self {
        let group_size = kind.scheme().group_size;
        assert!(cols.is_multiple_of(group_size));
        Self::new(cols, data.into(), cols / group_size * kind.size(), Storage::Blocks(kind, 1.0))
    }

    /// `parts` are the codes, the scales and the biases.
    pub fn from_affine(scheme: Scheme, cols: usize, parts: [impl Into<Bytes>; 3]) -> Self {
        assert_eq!(scheme, Scheme::affine(scheme.bits, scheme.group_size, scheme.float));
        let [codes, scales, biases] = parts.map(Into::into);
        Self::from_stream(scheme, cols, codes, Factors::Affine([scales, biases]))
    }

    pub(crate) fn from_stream(scheme: Scheme, cols: usize, codes: Bytes, factors: Factors) -> Self {
        assert!(cols.is_multiple_of(scheme.group_size));
        Self::new(cols, codes, cols * scheme.bits / 8, Storage::Stream(scheme, factors))
    }

    /// Leaves out the padding beyond `rows` and `cols`.
    pub fn from_trellis(trellis: Trellis, rows: usize, cols: usize) -> Self {
        let (data, storage) = (trellis.tiles.clone(), Storage::Trellis(trellis));
        Self { cols, data, storage, part: 0..rows, order: None, is_transposed: false }
    }

    /// Applies the global scale that GGUF stores beside NVFP4 weights. `None` for any other format.
    pub(crate) fn scaled(self, factor: f32) -> Option<Self> {
        let storage = Storage::Blocks(BlockType::NVFP4, factor);
        matches!(self.storage, Storage::Blocks(BlockType::NVFP4, _)).then_some(Self { storage, ..self })
    }

    pub fn rows(&self) -> usize {
        self.order.as_ref().map_or(self.part.len(), |order| order.len())
    }

    pub fn cols(&self) -> usize {
        self.cols
    }

    fn row_bytes(&self) -> usize {
        self.data.len() / self.part.len()
    }

    pub fn encoding(&self) -> Encoding {
        self.storage.encoding()
    }

    /// The format's name, without any factor of this matrix's own.
    pub fn format(&self) -> String {
        self.storage.describe().split(" times ").next().unwrap_or_default().into()
    }

    /// The codebook type, if it has one. These rows are much smaller stored than unpacked, so the CPU keeps them
    /// packed.
    pub fn iq_type(&self) -> Option<IqType> {
        if let Storage::Blocks(BlockType::Iq(iq), _) = self.storage { Some(iq) } else { None }
    }

    /// The EXL3 trellis, and the index of the Hadamard group of outputs that starts at `row`.
    pub fn trellis_group(&self, row: usize) -> (&Trellis, usize) {
        let Storage::Trellis(trellis) = &self.storage else { panic!("the matrix is no trellis") };
        (trellis, self.stored_index(row) / HADAMARD_SIZE)
    }

    /// The bytes that the weights take in their encoding.
    pub fn size(&self) -> usize {
        if let Storage::QuantizedOnLoad(_, quant) = self.storage {
            return self.rows() * (self.cols / quant.scheme().group_size * quant.block_type().size());
        }
        let tables: usize = self.storage.tables(self.part.clone(), self.cols).iter().map(|(_, part)| part.len()).sum();
        self.rows() * ((self.data.len() + tables) / self.part.len())
    }

    /// The bytes that they take in their file.
    pub fn stored_size(&self) -> usize {
        if let Storage::QuantizedOnLoad(..) = self.storage { self.rows() * self.row_bytes() } else { self.size() }
    }

    pub fn id(&self) -> MatrixId {
        let start = self.data.as_ptr() as usize;
        MatrixId(start..start + self.data.len(), self.cols, self.encoding(), self.order.clone(), self.is_transposed)
    }

    /// The given rows, in the given order.
    pub fn select_rows(&self, rows: impl IntoIterator<Item = usize>) -> Self {
        let order: Arc<[usize]> = rows.into_iter().map(|row| self.stored_index(row)).collect();
        let keeps_groups =
            |run: &[usize]| run[0].is_multiple_of(HADAMARD_SIZE) && run.windows(2).all(|two| two[1] == two[0] + 1);
        if matches!(self.storage, Storage::Trellis(_)) && !order.chunks(HADAMARD_SIZE).all(keeps_groups) {
            // A Hadamard group cannot be split, so the rows are decoded to f32. No published model needs this.
            let weights = Self { order: None, ..self.clone() }.decode_rows(0..self.part.len());
            let floats = order.iter().flat_map(|&row| Float::F32.encode(&weights[row]));
            return Self::from_floats(Float::F32, self.cols, floats.collect::<Vec<_>>());
        }
        Self { order: Some(order), ..self.clone() }
    }

    pub fn slice_rows(&self, rows: Range<usize>) -> Self {
        if self.order.is_some() || self.is_transposed || matches!(self.storage, Storage::Trellis(_)) {
            return self.select_rows(rows);
        }
        let data = self.data.slice(rows.start * self.row_bytes(), rows.len() * self.row_bytes());
        let part = self.part.start + rows.start..self.part.start + rows.end;
        Self { data: data.expect("they are its rows"), part, ..self.clone() }
    }

    /// Cuts a stack of matrices apart.
    pub fn split(&self, count: usize) -> Vec<Self> {
        let rows = self.rows() / count;
        (0..count).map(|index| self.slice_rows(index * rows..(index + 1) * rows)).collect()
    }

    /// Float weights stay in their file. Quantized ones are decoded to f32 at once, so they should be few.
    pub fn transposed(&self) -> Self {
        if matches!(self.storage, Storage::Float(_)) && self.order.is_none() {
            return Self { cols: self.rows(), part: 0..self.cols, is_transposed: !self.is_transposed, ..self.clone() };
        }
        let floats = Float::F32.encode(&self.decode_rows(0..self.rows()).concat());
        Self::from_floats(Float::F32, self.cols, floats).transposed()
    }

    /// Quantizes float weights as they are read. Other matrices, and rows that are not whole blocks, stay as stored.
    pub fn quantized(mut self, quant: Quant) -> Self {
        if let Storage::Float(float) = self.storage
            && self.cols.is_multiple_of(quant.scheme().group_size)
        {
            self.storage = Storage::QuantizedOnLoad(float, quant);
        }
        self
    }

    fn stored_index(&self, row: usize) -> usize {
        self.order.as_ref().map_or(row, |order| order[row])
    }

    /// A row as the file has it. For a float encoding, these are its values. A trellis has no rows of its own.
    pub fn stored_row(&self, row: usize) -> Cow<'_, [u8]> {
        let (index, len) = (self.stored_index(row), self.row_bytes());
        if !self.is_transposed {
            return self.data[index * len..][..len].into();
        }
        let size = len / self.cols;
        let columns = self.data.chunks(self.part.len() * size);
        columns.flat_map(|column| &column[index * size..][..size]).copied().collect()
    }

    /// Takes a row of a quantized matrix apart.
    pub fn unpack_row(&self, row: usize, out: &mut QuantRow) {
        self.storage.unpack(&self.stored_row(row), self.part.start + self.stored_index(row), out);
    }

    pub fn decode_row(&self, row: usize, out: &mut [f32]) {
        match self.encoding() {
            Encoding::Float(float) => float.decode(&self.stored_row(row), out),
            Encoding::Quantized(scheme) => {
                let mut parts = QuantRow::new(scheme, self.cols);
                self.unpack_row(row, &mut parts);
                parts.decode(scheme, out);
            }
            Encoding::Trellis(_) => out.copy_from_slice(&self.decode_rows(row..row + 1)[0]),
        }
    }

    /// For a trellis, `HADAMARD_SIZE` rows cost no more than one.
    pub fn decode_rows(&self, rows: Range<usize>) -> Vec<Vec<f32>> {
        let mut latest = (usize::MAX, Vec::new());
        let decode = |row: usize| {
            let (mut weights, stored) = (vec![0.0; self.cols], self.stored_index(row));
            if let Storage::Trellis(trellis) = &self.storage {
                if latest.0 != stored / HADAMARD_SIZE {
                    latest = (stored / HADAMARD_SIZE, trellis.decode_group(stored / HADAMARD_SIZE));
                }
                weights.copy_from_slice(&latest.1[stored % HADAMARD_SIZE][..self.cols]);
            } else {
                self.decode_row(row, &mut weights);
            }
            weights
        };
        rows.map(decode).collect()
    }

    fn hash_form(&self) -> blake3::Hasher {
        let mut hasher = blake3::Hasher::new();
        hasher.update(format!("{} {} {}\n", self.storage.describe(), self.rows(), self.cols).as_bytes());
        if self.is_transposed {
            hasher.update(b"transposed\n");
        }
        for &row in self.order.iter().flat_map(|order| order.iter()) {
            hasher.update(&(row as u64).to_le_bytes());
        }
        hasher
    }

    /// A hash of the weights as they will run. Disk caches are keyed by it, so its recipe must stay as it is.
    pub fn digest(&self) -> [u8; 32] {
        const BATCH_BYTES: usize = 4 << 20;
        let (mut hasher, tables) = (self.hash_form(), self.storage.tables(self.part.clone(), self.cols));
        for (bytes, part) in [(&self.data, 0..self.data.len())].into_iter().chain(tables) {
            // Hashed apart, since BLAKE3 is fastest on input that starts at zero.
            let mut contents = blake3::Hasher::new();
            for start in part.clone().step_by(BATCH_BYTES) {
                let batch = start..part.end.min(start + BATCH_BYTES);
                contents.update(&bytes[batch.clone()]);
                bytes.release(batch);
            }
            hasher.update(contents.finalize().as_bytes());
        }
        hasher.finalize().into()
    }

    /// As `digest`, but of where the weights lie, so it reads none. It changes whenever their file is touched.
    pub fn identity(&self) -> [u8; 32] {
        let (mut hasher, tables) = (self.hash_form(), self.storage.tables(self.part.clone(), self.cols));
        hasher.update(&(self.part.start as u64).to_le_bytes());
        for (bytes, part) in [(&self.data, 0..self.data.len())].into_iter().chain(tables) {
            bytes.identify(part, &mut hasher);
        }
        hasher.finalize().into()
    }

    /// A cheap substitute for `digest`, for a table too large to read: it hashes a few rows and the file's modification
    /// time.
    pub fn stamp(&self) -> [u8; 32] {
        const SAMPLES: usize = 16;
        let mut hasher = self.hash_form();
        hasher.update(&self.data.written().to_le_bytes());
        for row in (0..self.rows()).step_by(self.rows().div_ceil(SAMPLES)) {
            hasher.update(&Float::F32.encode(&self.decode_rows(row..row + 1)[0]));
        }
        hasher.finalize().into()
    }

    /// The files that hold its bytes.
    pub fn sources(&self) -> impl Iterator<Item = &crate::Source> {
        let tables = self.storage.tables(self.part.clone(), self.cols).into_iter().map(|(table, _)| table);
        [&self.data].into_iter().chain(tables).filter_map(Bytes::source)
    }

    /// Turns off readahead, for a table whose rows are looked up one at a time.
    pub fn expect_lookups(&self) {
        self.data.expect_lookups();
        self.storage.tables(self.part.clone(), self.cols).iter().for_each(|(table, _)| table.expect_lookups());
    }

    /// Lets the system drop the file pages of `rows`, once they have been copied.
    pub fn release_rows(&self, rows: Range<usize>) {
        let stored = rows.map(|row| self.stored_index(row));
        let (Some(first), Some(last)) = (stored.clone().min(), stored.max()) else { return };
        self.data.release(match self.storage {
            Storage::Trellis(_) => 0..self.data.len(),
            // Each row is spread over all the pages.
            _ if self.is_transposed && last + 1 < self.part.len() => return,
            _ if self.is_transposed => 0..self.data.len(),
            _ => first * self.row_bytes()..(last + 1) * self.row_bytes(),
        });
        for (table, part) in self.storage.tables(self.part.start + first..self.part.start + last + 1, self.cols) {
            table.release(part);
        }
    }
}
