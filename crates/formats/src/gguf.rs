//! The GGUF reader. Every count, length and offset is checked against the file before it is used.

use std::path::Path;
use std::sync::Arc;

use serde_json::{Map, Value};

use crate::bytes::Bytes;
use crate::tensor::{Dtype, Tensor};
use crate::{BlockType, Error, Float, Result, Settings};

/// Bounds on the memory that a header can claim. The largest vocabularies need about a million values.
const MAX_VALUES: usize = 1 << 22;
const MAX_ENTRIES: usize = 1 << 17;
const MAX_TEXT: usize = 1 << 26;

const ARRAY: u32 = 9;

type Parsed<T> = std::result::Result<T, String>;

pub fn read(path: &Path) -> Result<(Settings, Vec<Tensor>)> {
    parse(path.into(), &Bytes::map(path)?).map_err(|cause| Error::new(path, cause))
}

fn parse(file: Arc<Path>, bytes: &Bytes) -> Parsed<(Settings, Vec<Tensor>)> {
    let mut cursor = Cursor { rest: bytes, values_left: MAX_VALUES };
    if cursor.fixed() != Ok(*b"GGUF") {
        return Err("not a GGUF file; give a .gguf file, or a folder with config.json and safetensors".into());
    }
    match cursor.u32()? {
        2 | 3 => {}
        0x0200_0000 | 0x0300_0000 => return Err("big-endian GGUF files are not supported".into()),
        version => return Err(format!("GGUF version {version} is not supported; Dewar reads versions 2 and 3")),
    }
    let tensor_count = cursor.count("tensor count", MAX_ENTRIES)?;
    let mut metadata = Map::new();
    for _ in 0..cursor.count("metadata count", MAX_ENTRIES)? {
        let (key, kind) = (cursor.text()?, cursor.u32()?);
        metadata.insert(key, if kind == ARRAY { cursor.array()? } else { cursor.scalar(kind)? });
    }
    if metadata.get("split.count").and_then(Value::as_u64).is_some_and(|parts| parts > 1) {
        return Err("this is one part of a split GGUF; join the parts with `llama-gguf-split --merge`".into());
    }
    let alignment = metadata.get("general.alignment").map_or(Some(32), Value::as_u64);
    let alignment = alignment.filter(|&value| value > 0 && value <= 1 << 30).ok_or("`general.alignment` is invalid")?;
    let listed = (0..tensor_count).map(|_| cursor.listing()).collect::<Parsed<Vec<_>>>()?;
    let header_len = bytes.len() - cursor.rest.len();
    let data_start = header_len.next_multiple_of(alignment as usize);
    let tensors = listed.into_iter().map(|listing| listing.locate(&file, bytes, data_start)).collect::<Parsed<_>>()?;
    bytes.release(0..header_len);
    Ok((Settings::new(&file, metadata), tensors))
}

struct Listing {
    name: String,
    shape: Vec<usize>,
    dtype: Dtype,
    offset: usize,
}

impl Listing {
    fn size(&self) -> Option<usize> {
        let count = self.shape.iter().try_fold(1usize, |count, &dim| count.checked_mul(dim))?;
        match self.dtype {
            Dtype::Float(float) => count.checked_mul(float.size()),
            Dtype::Blocks(kind) => {
                let span = kind.scheme().span;
                self.shape.last().filter(|cols| cols.is_multiple_of(span))?;
                (count / span).checked_mul(kind.size())
            }
            Dtype::U32 | Dtype::Unsupported(_) => Some(0),
        }
    }

    fn locate(self, file: &Arc<Path>, bytes: &Bytes, data_start: usize) -> Parsed<Tensor> {
        let size = self.size();
        let Self { name, shape, dtype, offset } = self;
        let size = size.ok_or_else(|| format!("tensor `{name}` has the impossible shape {shape:?}"))?;
        let data = data_start
            .checked_add(offset)
            .and_then(|start| bytes.slice(start, size))
            .ok_or_else(|| format!("the file is cut short: tensor `{name}` lies beyond its {} bytes", bytes.len()))?;
        Ok(Tensor { name, file: file.clone(), shape, dtype, data })
    }
}

fn dtype(id: u32) -> Dtype {
    let unsupported = match id {
        0 => return Dtype::Float(Float::F32),
        1 => return Dtype::Float(Float::F16),
        30 => return Dtype::Float(Float::Bf16),
        2 => return Dtype::Blocks(BlockType::Q4_0),
        3 => return Dtype::Blocks(BlockType::Q4_1),
        6 => return Dtype::Blocks(BlockType::Q5_0),
        7 => return Dtype::Blocks(BlockType::Q5_1),
        8 => return Dtype::Blocks(BlockType::Q8_0),
        12 => return Dtype::Blocks(BlockType::Q4_K),
        13 => return Dtype::Blocks(BlockType::Q5_K),
        14 => return Dtype::Blocks(BlockType::Q6_K),
        10 => "Q2_K",
        11 => "Q3_K",
        16 => "IQ2_XXS",
        17 => "IQ2_XS",
        18 => "IQ3_XXS",
        19 => "IQ1_S",
        20 => "IQ4_NL",
        21 => "IQ3_S",
        22 => "IQ2_S",
        23 => "IQ4_XS",
        29 => "IQ1_M",
        39 => "MXFP4",
        _ => return Dtype::Unsupported(format!("number {id}")),
    };
    Dtype::Unsupported(unsupported.into())
}

struct Cursor<'a> {
    rest: &'a [u8],
    values_left: usize,
}

impl Cursor<'_> {
    fn take(&mut self, len: usize) -> Parsed<&[u8]> {
        Ok(self.rest.split_off(..len).ok_or("the file is cut short inside its header")?)
    }

    fn fixed<const N: usize>(&mut self) -> Parsed<[u8; N]> {
        Ok(self.take(N)?.try_into().expect("N bytes were taken"))
    }

    fn u32(&mut self) -> Parsed<u32> {
        self.fixed().map(u32::from_le_bytes)
    }

    fn count(&mut self, what: &str, limit: usize) -> Parsed<usize> {
        let count = u64::from_le_bytes(self.fixed()?);
        let plausible = usize::try_from(count).ok().filter(|&count| count <= limit);
        plausible.ok_or_else(|| format!("the header is damaged: it gives a {what} of {count}"))
    }

    fn text(&mut self) -> Parsed<String> {
        let len = self.count("string length", MAX_TEXT)?;
        Ok(String::from_utf8_lossy(self.take(len)?).into_owned())
    }

    fn scalar(&mut self, kind: u32) -> Parsed<Value> {
        Ok(match kind {
            0 => u8::from_le_bytes(self.fixed()?).into(),
            1 => i8::from_le_bytes(self.fixed()?).into(),
            2 => u16::from_le_bytes(self.fixed()?).into(),
            3 => i16::from_le_bytes(self.fixed()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.fixed()?).into(),
            6 => f64::from(f32::from_le_bytes(self.fixed()?)).into(),
            7 => (self.fixed()? != [0]).into(),
            8 => self.text()?.into(),
            10 => u64::from_le_bytes(self.fixed()?).into(),
            11 => i64::from_le_bytes(self.fixed()?).into(),
            12 => f64::from_le_bytes(self.fixed()?).into(),
            _ => return Err(format!("the header is damaged: it has a value of type {kind}")),
        })
    }

    fn array(&mut self) -> Parsed<Value> {
        let kind = self.u32()?;
        let len = self.count("list length", self.values_left)?;
        self.values_left -= len;
        (0..len).map(|_| self.scalar(kind)).collect()
    }

    fn listing(&mut self) -> Parsed<Listing> {
        let (name, rank) = (self.text()?, self.u32()?);
        if rank > 4 {
            return Err(format!("the header is damaged: tensor `{name}` has {rank} dimensions"));
        }
        let mut shape = (0..rank).map(|_| self.count("dimension", usize::MAX)).collect::<Parsed<Vec<_>>>()?;
        shape.reverse();
        Ok(Listing { name, shape, dtype: dtype(self.u32()?), offset: self.count("tensor offset", usize::MAX)? })
    }
}
