//! A checkpoint on disk, as a Hugging Face folder or a GGUF file: its metadata and its tensors by name.

mod module;

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use crate::files::Files;
use crate::tensor::{Dtype, Tensor};
use crate::{Error, HeaderOnlyFile, Matrix, ModelMetadata, Result, Source, folder, gguf};
use module::Module;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Container {
    Folder,
    Gguf,
}

pub struct Checkpoint {
    path: PathBuf,
    container: Container,
    settings: ModelMetadata,
    /// Each tensor has a flag that records whether anything has read it.
    tensors: HashMap<String, (Tensor, AtomicBool)>,
    is_header_only: bool,
}

impl Checkpoint {
    /// Opens a folder or a GGUF file. Only the headers are read.
    pub fn open(path: &Path) -> Result<Self> {
        Self::from_headers(path, &[])
    }

    /// Like `open`, but the header-only files need not exist. The result gives shapes and sizes, and cannot be run.
    pub fn from_headers(path: &Path, header_only: &[HeaderOnlyFile]) -> Result<Self> {
        let (config, files) = (path.join("config.json"), Files(header_only));
        let (container, (settings, listed)) = if !path.is_dir() {
            (Container::Gguf, gguf::read(path, files)?)
        } else if config.exists() {
            let settings = ModelMetadata::read(&config)?;
            reject_other_quantization(&settings)?;
            (Container::Folder, (settings, folder::read_tensors(path, files)?))
        } else {
            let hint = folder::files_ending(path, "gguf")?.first().map(|file| format!("; try {}", file.display()));
            return Err(Error::new(
                path,
                format!(
                    "the folder has no config.json{}",
                    hint.unwrap_or("; name a model's own folder, or a .gguf file".into())
                ),
            ));
        };
        Ok(Self { is_header_only: !header_only.is_empty(), ..Self::new(path, container, settings, listed)? })
    }

    /// Opens a lone safetensors file, which has no settings.
    pub fn tensors_from_headers(path: &Path, header_only: &[HeaderOnlyFile]) -> Result<Self> {
        Self::new(
            path,
            Container::Folder,
            ModelMetadata::new(path, Default::default()),
            folder::read_file(path, Files(header_only))?,
        )
    }

    fn new(path: &Path, container: Container, settings: ModelMetadata, listed: Vec<Tensor>) -> Result<Self> {
        let mut tensors = HashMap::new();
        for tensor in listed {
            if let Some((twin, _)) = tensors.insert(tensor.name.clone(), (tensor, false.into())) {
                return Err(Error::new(&twin.file, format!("tensor `{}` is stored twice", twin.name)));
            }
        }
        Ok(Self { path: path.to_owned(), container, settings, tensors, is_header_only: false })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn container(&self) -> Container {
        self.container
    }

    /// `config.json`, or the GGUF metadata.
    pub fn settings(&self) -> &ModelMetadata {
        &self.settings
    }

    /// The size of all tensors as stored.
    pub fn stored_bytes(&self) -> usize {
        self.tensors.values().map(|(tensor, _)| tensor.data.len()).sum()
    }

    /// Fails if a file has changed since it was opened.
    pub fn check_sources(&self) -> Result<()> {
        Source::distinct(self.tensors.values().filter_map(|(tensor, _)| tensor.data.source()))
            .iter()
            .try_for_each(Source::check)
    }

    pub fn is_quantized(&self) -> bool {
        self.tensors
            .values()
            .any(|(tensor, _)| !matches!(tensor.dtype, Dtype::Float(_) | Dtype::I64 | Dtype::Unsupported(_)))
    }

    /// The name of the type that holds the most bytes, such as `Q4_K` or `BF16`.
    pub fn main_type(&self) -> String {
        let mut bytes = BTreeMap::new();
        for (tensor, _) in self.tensors.values() {
            *bytes.entry(tensor.dtype.name()).or_insert(0) += tensor.data.len();
        }
        bytes.into_iter().max_by_key(|(_, bytes)| *bytes).unwrap_or_default().0
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    /// `None` when there is no such tensor.
    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.tensors.get(name).map(|(tensor, _)| tensor.shape.as_slice())
    }

    /// The tensors that nothing has read, in order of name. Asking for a shape is not reading.
    pub fn unread(&self) -> Vec<&str> {
        let unread = self.tensors.iter().filter(|(_, (_, is_read))| !is_read.load(Ordering::Relaxed));
        let mut names: Vec<_> = unread.map(|(name, _)| name.as_str()).collect();
        names.sort_unstable();
        names
    }

    /// Counts the tensor as read.
    pub(crate) fn find(&self, name: &str) -> Option<&Tensor> {
        let (tensor, is_read) = self.tensors.get(name)?;
        is_read.store(true, Ordering::Relaxed);
        Some(tensor)
    }

    pub(crate) fn tensor(&self, name: &str) -> Result<&Tensor> {
        self.find(name).ok_or_else(|| Error::new(&self.path, format!("tensor `{name}` is missing")))
    }

    /// A small float tensor, widened and flattened.
    pub fn floats(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        self.tensor(name)?.floats(shape)
    }

    /// A small tensor of 64-bit integers. `None` if it is missing, or if only the headers are available.
    pub fn integers(&self, name: &str, len: usize) -> Result<Option<Vec<u64>>> {
        let Some(tensor) = self.find(name) else { return Ok(None) };
        tensor.expect_type(&[Dtype::I64])?;
        tensor.expect_shape(&[len])?;
        Ok((!self.is_header_only).then(|| tensor.data.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect()))
    }

    /// Whether there are weights for `module`, in any format.
    pub fn has_module(&self, module: &str) -> bool {
        ["", ".weight", ".weight_packed", ".trellis", "_blocks"]
            .iter()
            .any(|part| self.shape(&format!("{module}{part}")).is_some())
    }

    /// A module's weights, in whatever format they are.
    pub fn matrix(&self, module: &str, rows: usize, cols: usize) -> Result<Matrix> {
        Ok(self.stack(module, 1, rows, cols)?.remove(0))
    }

    /// `count` matrices that are stored as one module, as experts often are.
    pub fn stack(&self, module: &str, count: usize, rows: usize, cols: usize) -> Result<Vec<Matrix>> {
        let matrices = self.unscaled_stack(module, count, rows, cols)?;
        let Some(factors) = self.find(&format!("{module}.scale")) else { return Ok(matrices) };
        let scaled = matrices.into_iter().zip(factors.floats(&[count])?).map(|(matrix, factor)| matrix.scaled(factor));
        scaled.collect::<Option<_>>().ok_or_else(|| factors.error("is supported only beside NVFP4 weights"))
    }

    /// For a caller that applies the module's `scale` itself.
    pub fn unscaled_stack(&self, module: &str, count: usize, rows: usize, cols: usize) -> Result<Vec<Matrix>> {
        let whole = Module { checkpoint: self, name: module, count, rows, cols }.read()?;
        Ok(if count == 1 { vec![whole] } else { whole.split(count) })
    }

    /// Counts all tensors whose names start with `prefix` as read.
    pub fn skip(&self, prefix: &str) {
        self.names().filter(|name| name.starts_with(prefix)).for_each(|name| _ = self.find(name));
    }
}

impl HeaderOnlyFile {
    /// Whether `head` covers the whole header. A damaged header counts as covered, so that opening the file reports it.
    pub fn holds_header(&self) -> bool {
        /// safetensors refuses any header that is longer.
        const LONGEST: u64 = 100_000_000;
        if self.head.len() as u64 >= self.size {
            return true;
        }
        if folder::has_extension(&self.path, "gguf") {
            return !gguf::ends_in_header(&self.head);
        }
        let Some((len, rest)) = self.head.split_first_chunk() else { return false };
        !(rest.len() as u64 + 1..=LONGEST.min(self.size)).contains(&u64::from_le_bytes(*len))
    }
}

/// Rejects an unsupported `quantization_config`. Formats are detected from the tensors, so this only gives a clearer
/// error and catches what the tensors do not show.
fn reject_other_quantization(config: &ModelMetadata) -> Result<()> {
    const KNOWN: [&str; 8] = ["affine", "mxfp4", "mxfp8", "nvfp4", "modelopt", "compressed-tensors", "fp8", "exl3"];
    for key in ["quantization", "quantization_config"] {
        let Some(recipe) = config.section(key)? else { continue };
        if let Some(method) = recipe.text("quant_method")?.or(recipe.text("mode")?).filter(|name| !KNOWN.contains(name))
        {
            return Err(config.error(format!(
                "the quantization `{method}` is not supported; use float weights, GGUF, an MLX pack, NVFP4, FP8 or EXL3"
            )));
        }
        if recipe.get("transform_config").and_then(|found| found.as_object()).is_some_and(|found| !found.is_empty()) {
            return Err(config.error("a quantization with a `transform_config` is not supported"));
        }
    }
    Ok(())
}
