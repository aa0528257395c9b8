//! The options that choose a model, and how it runs.

use std::path::PathBuf;

use clap::builder::{BoolishValueParser, PathBufValueParser, TypedValueParser};
use clap::{Args, ValueEnum};

use super::TemplateArgs;
use super::values::*;

#[derive(Args, Clone, Default)]
pub struct ModelArgs {
    /// An alias from `dewar list --catalog`, owner/repo[:variant][@revision], a folder or a .gguf file [default: the
    /// best alias that fits]
    #[arg(long, short, env = "DEWAR_MODEL")]
    pub model: Option<PathBuf>,
    /// The most tokens in a prompt and its reply [default: the model's own limit]
    #[arg(long, env = "DEWAR_CONTEXT", value_name = "N", value_parser = from_one_to(1 << 24))]
    pub context: Option<usize>,
    /// Threads to compute with [default: the performance cores that this process may use]
    #[arg(long, env = "DEWAR_THREADS", value_name = "N", value_parser = from_one_to(1024))]
    pub threads: Option<usize>,
    /// Where the model runs
    #[arg(long, env = "DEWAR_DEVICE", value_enum, default_value_t = Device::Auto)]
    pub device: Device,
    /// How a GPU multiplies by weights
    #[arg(long, env = "DEWAR_GPU_METHOD", value_enum, default_value_t = GpuMethod::Auto)]
    pub gpu_method: GpuMethod,
    /// Give the CPU a share of a GPU's feed-forward work on prompts, such as 0.3; auto measures it. This changes
    /// answers a little, and they no longer repeat bit for bit
    #[arg(long, env = "DEWAR_FFN_SPLIT", value_name = "auto|off|SHARE", default_value = "off", value_parser = share_or_off)]
    pub ffn_split: OrOff<dewar_gpu::Share>,
    /// Quantize float weights on loading [default: none, unless the alias says otherwise]
    #[arg(long, env = "DEWAR_QUANT", value_enum)]
    pub quant: Option<Quantize>,
    /// How precisely the CPU keeps keys and values
    #[arg(long, env = "DEWAR_KV_CACHE", value_enum, default_value_t = KvCache::Auto)]
    pub kv_cache: KvCache,
    /// What guesses tokens ahead, which makes replies faster and never changes them: whatever pays, nothing, text that
    /// was seen before, the model's MTP head, or a drafter that is named like --model
    #[arg(long, env = "DEWAR_DRAFT", value_name = "auto|off|lookup|mtp|MODEL", default_value = "auto",
          value_parser = PathBufValueParser::new().map(Draft::from))]
    pub draft: Draft,
    /// Leave a model's vision tower out. An image then becomes a note, and a PDF its text
    #[arg(long, env = "DEWAR_LANGUAGE_ONLY", value_parser = BoolishValueParser::new())]
    pub language_only: bool,
    /// Larger images are scaled down to this many pixels; 1,024 make a token [default: 1310720]
    #[arg(long, env = "DEWAR_MAX_IMAGE_PIXELS", value_name = "N", value_parser = from_one_to(1 << 23))]
    pub max_image_pixels: Option<usize>,
    #[command(flatten)]
    pub template: TemplateArgs,
    #[command(flatten)]
    pub memory: MemoryArgs,
    /// Refuse whatever would listen beyond this machine or send a request off it, downloads included
    #[arg(long, env = "DEWAR_PRIVATE", value_parser = BoolishValueParser::new())]
    pub private: bool,
    /// Download nothing: use the models that Dewar or Hugging Face's cache has
    #[arg(long, env = "DEWAR_OFFLINE", value_parser = BoolishValueParser::new())]
    pub offline: bool,
    #[command(flatten)]
    pub disk: DiskArgs,
}

impl ModelArgs {
    /// `None` if no image is to be seen.
    pub fn image_pixels(&self) -> Option<usize> {
        (!self.language_only).then(|| self.max_image_pixels.unwrap_or(crate::vision::DEFAULT_PIXELS))
    }

    /// With the quantization that a catalog entry has, unless one was given.
    pub fn as_in(&self, entry: Option<&dewar_hub::Entry>) -> Self {
        let own =
            entry.and_then(|entry| entry.bits).map(|bits| if bits == 4 { Quantize::Bits4 } else { Quantize::Bits8 });
        Self { quant: self.quant.or(own), ..self.clone() }
    }

    pub fn flag_against_downloads(&self) -> Option<&'static str> {
        self.private.then_some("--private").or(self.offline.then_some("--offline"))
    }
}

#[derive(Args, Clone, Copy, Default)]
pub struct MemoryArgs {
    /// The most memory to use, such as 8GiB [default: the weights, and half of the machine's other memory]
    #[arg(long, env = "DEWAR_MAX_MEMORY", value_name = "SIZE", value_parser = size)]
    pub max_memory: Option<u64>,
}

impl MemoryArgs {
    pub fn limit(self) -> Option<usize> {
        self.max_memory.map(|bytes| bytes.min(isize::MAX as u64) as usize)
    }
}

#[derive(Args, Clone, Default)]
pub struct DiskArgs {
    /// The most disk space for kept prompts; off writes nothing
    #[arg(long, env = "DEWAR_CACHE_DISK", value_name = "SIZE|off", default_value = "10GiB", value_parser = size_or_off)]
    pub cache_disk: OrOff<u64>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, ValueEnum)]
pub enum Device {
    /// A real GPU that holds the model, or else the CPU
    #[default]
    Auto,
    /// Vector kernels for this CPU
    Cpu,
    /// A GPU, through Metal, Vulkan or DirectX 12
    Gpu,
    /// Plain f32: slow, and the yardstick for the others
    Reference,
}

#[derive(Clone, Copy, Default, ValueEnum)]
pub enum GpuMethod {
    /// integer, unless only cooperative passes the check at start
    #[default]
    Auto,
    /// Exact sums of 8-bit blocks
    Integer,
    /// Cooperative matrices, where the GPU has them
    Cooperative,
}

#[derive(Clone, Copy, Default, ValueEnum)]
pub enum Quantize {
    /// Run the weights as stored
    #[default]
    None,
    #[value(name = "8bit")]
    Bits8,
    #[value(name = "4bit")]
    Bits4,
}

#[derive(Clone, Copy, Default, ValueEnum)]
pub enum KvCache {
    /// 8bit if the weights are quantized, and otherwise f16
    #[default]
    Auto,
    /// Half the memory, and faster in long contexts
    #[value(name = "8bit")]
    Bits8,
    F16,
}

#[derive(Clone, Default, PartialEq)]
pub enum Draft {
    #[default]
    Auto,
    Off,
    Lookup,
    Mtp,
    Model(PathBuf),
}

impl Draft {
    const WORDS: [(&str, Self); 4] =
        [("auto", Self::Auto), ("off", Self::Off), ("lookup", Self::Lookup), ("mtp", Self::Mtp)];

    pub fn as_flag_value(&self) -> PathBuf {
        match self {
            Self::Model(path) => path.clone(),
            _ => Self::WORDS.iter().find(|(_, draft)| draft == self).expect("the others are words").0.into(),
        }
    }
}

impl From<PathBuf> for Draft {
    fn from(value: PathBuf) -> Self {
        Self::WORDS
            .into_iter()
            .find(|(word, _)| value.as_os_str() == *word)
            .map_or(Self::Model(value), |(_, draft)| draft)
    }
}
