//! Reads the safetensors files of a Hugging Face model folder, single or sharded.

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use safetensors::{SafeTensorError, SafeTensors};

use crate::files::Files;
use crate::tensor::{Dtype, Tensor};
use crate::{Error, Float, ModelMetadata, Result};

/// The folder's files with one extension, in order. Hidden ones, such as macOS's `._` twins, are left out.
pub fn files_ending(folder: &Path, extension: &str) -> Result<Vec<PathBuf>> {
    let entries = folder.read_dir().map_err(|cause| Error::new(folder, cause))?;
    let visible = entries.flatten().filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
    let mut files: Vec<_> = visible.map(|entry| entry.path()).collect();
    files.retain(|path| has_extension(path, extension));
    files.sort();
    Ok(files)
}

pub fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|found| found.eq_ignore_ascii_case(extension))
}

/// Where a folder may keep an MTP head apart from its model.
pub const HEAD_FILES: [&str; 2] = ["mtp.safetensors", "model-mtp.safetensors"];

pub fn read_tensors(folder: &Path, files: Files) -> Result<Vec<Tensor>> {
    let mut tensors = Vec::new();
    for file in weight_files(folder, files)? {
        match read_file(&file, files) {
            // The model can run without its MTP head. Loading the head as a drafter reports this error again.
            Err(_) if HEAD_FILES.iter().any(|name| file.ends_with(name)) && files.exists(&file) => {}
            read => tensors.extend(read?),
        }
    }
    Ok(tensors)
}

fn weight_files(folder: &Path, known: Files) -> Result<Vec<PathBuf>> {
    // A single file comes first, as in transformers: converters leave stale indexes beside it.
    let single = folder.join("model.safetensors");
    if known.exists(&single) {
        return Ok(vec![single]);
    }
    let index = ModelMetadata::read_optional(&folder.join("model.safetensors.index.json"))?;
    let shards: Option<BTreeSet<&str>> = index.optional("weight_map", "a map to files in this folder", |map| {
        let is_plain = |name: &&str| {
            Path::new(name).components().all(|step| matches!(step, Component::Normal(_) | Component::CurDir))
        };
        map.as_object()?.values().map(|name| name.as_str().filter(is_plain)).collect()
    })?;
    let files = match shards {
        Some(shards) => shards.into_iter().map(|name| folder.join(name)).collect(),
        None => {
            let header_only = known.0.iter().map(|header_file| header_file.path.clone());
            let header_only =
                header_only.filter(|path| path.parent() == Some(folder) && has_extension(path, "safetensors"));
            Vec::from_iter(header_only.chain(files_ending(folder, "safetensors")?).collect::<BTreeSet<_>>())
        }
    };
    if files.is_empty() {
        return Err(Error::new(folder, "the folder has no weights: expected model.safetensors, or shards of it"));
    }
    Ok(files)
}

pub fn read_file(path: &Path, files: Files) -> Result<Vec<Tensor>> {
    let bytes = files.map(path)?;
    let (header_len, header) = SafeTensors::read_metadata(&bytes).map_err(|cause| match cause {
        SafeTensorError::MetadataIncompleteBuffer | SafeTensorError::InvalidHeaderLength => Error::new(
            path,
            "the file is cut short or damaged: its size is not what its header says; download it again",
        ),
        _ => Error::new(path, format!("not a valid safetensors file: {cause}")),
    })?;
    let file: Arc<Path> = path.into();
    let tensor = |(name, info): (String, &safetensors::tensor::TensorInfo)| {
        let dtype = match info.dtype {
            safetensors::Dtype::F32 => Dtype::Float(Float::F32),
            safetensors::Dtype::F16 => Dtype::Float(Float::F16),
            safetensors::Dtype::BF16 => Dtype::Float(Float::Bf16),
            safetensors::Dtype::F8_E4M3 => Dtype::Fp8,
            safetensors::Dtype::U8 => Dtype::U8,
            safetensors::Dtype::I16 => Dtype::I16,
            safetensors::Dtype::U32 => Dtype::U32,
            safetensors::Dtype::I64 => Dtype::I64,
            other => Dtype::Unsupported(other.to_string()),
        };
        let (start, end) = info.data_offsets;
        let data = bytes.slice(8 + header_len + start, end - start).expect("safetensors checked the offsets");
        Tensor { name, file: file.clone(), shape: info.shape.clone(), dtype, data }
    };
    Ok(header.tensors().into_iter().map(tensor).collect())
}
