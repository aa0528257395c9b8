//! The GGUF reader. Every count, length and offset is checked against the file before it is used.

use std::path::Path;
use std::sync::Arc;

use serde_json::{Map, Value};

use crate::bytes::Bytes;
use crate::files::Files;
use crate::tensor::{Dtype, Tensor};
use crate::{BlockType, Error, Float, ModelMetadata, Result};

/// Bounds on the memory that a header can claim. The largest vocabularies need about a million values.
const MAX_VALUES: usize = 1 << 22;
const MAX_ENTRIES: usize = 1 << 17;
const MAX_TEXT: usize = 1 << 26;

const ARRAY: u32 = 9;

type Parsed<T> = std::result::Result<T, String>;

const CUT_SHORT: &str = "the file is cut short inside its header";

/// `path` may be any part of a split file. The first has the settings.
pub fn read(path: &Path, files: Files) -> Result<(ModelMetadata, Vec<Tensor>)> {
    let (settings, tensors) = read_part(path, files)?;
    let Some(count @ 2..) = settings.integer("split.count")? else { return Ok((settings, tensors)) };
    let ending = |part: i64| format!("-{:05}-of-{count:05}.gguf", part.saturating_add(1));
    let own = ending(settings.required("split.no", ModelMetadata::integer)?);
    let stem = path.file_name().and_then(|name| name.to_str()?.strip_suffix(&own));
    let stem = stem.ok_or_else(|| settings.error(format!("this part of a split GGUF must keep its ending, {own}")))?;
    let part = |index: i64| {
        let path = path.with_file_name(format!("{stem}{}", ending(index)));
        if !files.exists(&path) {
            return Err(Error::new(&path, format!("this part is missing; all {count} must be in one folder")));
        }
        let (settings, tensors) = read_part(&path, files)?;
        match [settings.integer("split.no")?, settings.integer("split.count")?] == [Some(index), Some(count)] {
            true => Ok((settings, tensors)),
            false => Err(settings.error("this is not the part that its name says")),
        }
    };
    let (settings, mut tensors) = part(0)?;
    for index in 1..count {
        tensors.extend(part(index)?.1);
    }
    Ok((settings, tensors))
}

fn read_part(path: &Path, files: Files) -> Result<(ModelMetadata, Vec<Tensor>)> {
    let (bytes, file): (_, Arc<Path>) = (files.map(path)?, path.into());
    let Header { metadata, listed, len, alignment } = parse(&bytes).map_err(|cause| Error::new(path, cause))?;
    let tensors = listed.into_iter().map(|listing| listing.locate(&file, &bytes, len.next_multiple_of(alignment)));
    let tensors = tensors.collect::<Parsed<_>>().map_err(|cause| Error::new(path, cause))?;
    bytes.release(0..len);
    Ok((ModelMetadata::new(path, metadata), tensors))
}

pub fn ends_in_header(start: &[u8]) -> bool {
    start.len() < 4 || parse(start).is_err_and(|cause| cause == CUT_SHORT)
}

struct Header {
    metadata: Map<String, Value>,
    listed: Vec<Listing>,
    len: usize,
    alignment: usize,
}

fn parse(bytes: &[u8]) -> Parsed<Header> {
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
    let alignment = metadata.get("general.alignment").map_or(Some(32), Value::as_u64);
    let alignment = alignment.filter(|&value| value > 0 && value <= 1 << 30).ok_or("`general.alignment` is invalid")?;
    let listed = (0..tensor_count).map(|_| cursor.listing()).collect::<Parsed<Vec<_>>>()?;
    Ok(Header { metadata, listed, len: bytes.len() - cursor.rest.len(), alignment: alignment as usize })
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
                let group_size = kind.scheme().group_size;
                self.shape.last().filter(|cols| cols.is_multiple_of(group_size))?;
                (count / group_size).checked_mul(kind.size())
            }
            _ => Some(0),
        }
    }

    fn locate(self, file: &Arc<Path>, bytes: &Bytes, data_start: usize) -> Parsed<Tensor> {
        let size = self.size();
        let Self { name, shape, dtype, offset } = self;
        let size = size.ok_or_else(|| format!("tensor `{name}` has the impossible shape {shape:?}"))?;
        let data = data_start.checked_add(offset).and_then(|start| bytes.slice(start, size)).ok_or_else(|| {
            format!("the file is cut short: tensor `{name}` lies beyond its {} bytes; download it again", bytes.len())
        })?;
        Ok(Tensor { name, file: file.clone(), shape, dtype, data })
    }
}

fn dtype(id: u32) -> Dtype {
    let unsupported = |name: &str| Dtype::Unsupported(name.into());
    match id {
        0 => Dtype::Float(Float::F32),
        1 => Dtype::Float(Float::F16),
        30 => Dtype::Float(Float::Bf16),
        34 => unsupported("TQ1_0"),
        35 => unsupported("TQ2_0"),
        41 => unsupported("Q1_0"),
        42 => unsupported("Q2_0"),
        _ => match BlockType::ALL.into_iter().find(|&(known, _)| known == id) {
            Some((_, kind)) => Dtype::Blocks(kind),
            None => unsupported(&format!("number {id}")),
        },
    }
}

struct Cursor<'a> {
    rest: &'a [u8],
    values_left: usize,
}

impl Cursor<'_> {
    fn take(&mut self, len: usize) -> Parsed<&[u8]> {
        Ok(self.rest.split_off(..len).ok_or(CUT_SHORT)?)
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
