//! The options that choose a model, and how it runs.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use clap::builder::{BoolishValueParser, PathBufValueParser, TypedValueParser};
use dewar_runtime::*;

use super::TemplateArgs;
use super::values::*;

#[derive(Args)]
pub struct ModelArgs {
    /// An alias from `dewar list --catalog`, a name from `dewar list`, owner/repo[:variant][@revision], a folder or a .gguf file [default: the
    /// best alias that fits]
    #[arg(long, short, env = "DEWAR_MODEL")]
    pub model: Option<PathBuf>,
    /// The most tokens in a prompt and its reply, such as 32k [default: the model's own limit]
    #[arg(long, short, visible_aliases = ["ctx-size", "max-model-len"], env = "DEWAR_CONTEXT",
          value_name = "N", value_parser = tokens)]
    pub context: Option<usize>,
    /// Threads to compute with [default: the performance cores that this process may use]
    #[arg(long, short, env = "DEWAR_THREADS", value_name = "N", value_parser = from_one_to(1024))]
    pub threads: Option<usize>,
    /// Where the model runs
    #[arg(long, env = "DEWAR_DEVICE", default_value = "auto", value_parser = DEVICES.parser())]
    pub device: Device,
    /// How many layers run on the GPU, counted from the last [default: as many as fit]
    #[arg(long, visible_alias = "n-gpu-layers", env = "DEWAR_GPU_LAYERS", value_name = "N|all", value_parser = count_or_all)]
    pub gpu_layers: Option<usize>,
    /// How many layers have their routed experts on the CPU, counted from the first [default: as few as must]
    #[arg(long, visible_alias = "n-cpu-moe", env = "DEWAR_CPU_MOE", value_name = "N|all", num_args = 0..=1,
          default_missing_value = "all", value_parser = count_or_all)]
    pub cpu_moe: Option<usize>,
    /// How a GPU multiplies by weights
    #[arg(long, env = "DEWAR_GPU_METHOD", default_value = "auto", value_parser = GPU_METHODS.parser())]
    pub gpu_method: GpuMethod,
    /// The instruction set of the CPU's kernels. All but portable give the same answers
    #[arg(long, env = "DEWAR_CPU_TIER", default_value = "auto", value_parser = CPU_TIERS.parser())]
    pub cpu_tier: OrOff<Tier>,
    /// Give the CPU a share of a GPU's feed-forward work on prompts, such as 0.3; auto measures it. This changes
    /// answers a little, and they no longer repeat bit for bit
    #[arg(long, env = "DEWAR_FFN_SPLIT", value_name = "auto|off|SHARE", default_value = "off",
          value_parser = share_or_off)]
    pub ffn_split: OrOff<Share>,
    /// Quantize float weights on loading [default: none, unless the alias says otherwise]
    #[arg(long, visible_alias = "quantization", env = "DEWAR_QUANT", value_parser = QUANTS.parser())]
    pub quant: Option<OrOff<Quant>>,
    /// The precision of the CPU's KV cache
    #[arg(long, visible_alias = "kv-cache-dtype", env = "DEWAR_KV_CACHE", default_value = "auto",
          value_parser = KV_CACHES.parser())]
    pub kv_cache: KvCache,
    /// The drafter for speculative decoding, which makes replies faster and never changes them: whatever pays, none,
    /// prompt lookup (also called ngram), the model's MTP head, or a drafter that is named like --model
    #[arg(long, visible_alias = "model-draft", env = "DEWAR_DRAFT", value_name = "auto|off|lookup|mtp|MODEL",
          default_value = "auto", value_parser = PathBufValueParser::new().map(draft))]
    pub draft: Draft,
    /// Leave a model's vision tower out. An image then becomes a note, and a PDF its text
    #[arg(long, visible_aliases = ["language-model-only", "no-mmproj"], env = "DEWAR_LANGUAGE_ONLY",
          value_parser = BoolishValueParser::new())]
    pub language_only: bool,
    /// Larger images are scaled down to this many pixels [default: the model's own limit, or 1310720 for Qwen]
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
    /// Those of `LOADING_OPTIONS` that were given.
    #[arg(skip)]
    pub given: BTreeMap<String, String>,
}

/// The options that decide how a model is loaded, which a request cannot change afterwards.
#[rustfmt::skip]
pub const LOADING_OPTIONS: [&str; 20] = [
    "context", "threads", "device", "gpu-layers", "cpu-moe", "gpu-method", "cpu-tier", "ffn-split", "quant", "kv-cache",
    "draft", "language-only", "max-image-pixels", "chat-template", "tool-format", "date", "max-memory", "cache-disk",
    "packed-disk", "engine",
];

impl ModelArgs {
    pub fn host(&self) -> Result<Host> {
        Host::new(
            HostConfig {
                threads: self.threads,
                device: self.device,
                gpu_method: self.gpu_method,
                cpu_tier: self.cpu_tier,
            },
            Home::from_environment(),
        )
    }

    pub fn config(&self) -> ModelConfig {
        ModelConfig {
            model: self.model.clone(),
            context: self.context,
            context_cap: None,
            max_memory: self.memory.limit(),
            quant: self.quant,
            kv_cache: self.kv_cache,
            draft: self.draft.clone(),
            wants_vision: !self.language_only,
            image_pixels: self.max_image_pixels,
            ffn_split: self.ffn_split,
            template: self.template.overrides(),
            cache_disk: self.disk.cache_disk,
            packed_disk: self.disk.packed_quota(),
            gpu_layers: self.gpu_layers,
            cpu_moe: self.cpu_moe,
            idle_release: None,
            no_downloads: self.private.then_some(NoDownloads::Private).or(self.offline.then_some(NoDownloads::Offline)),
            replies: ReplyConfig::default(),
            given: self.given.clone(),
        }
    }

    /// The options that give another process a device, and the same method and tier.
    pub fn on_device(&self, device: Device, threads: usize) -> Vec<OsString> {
        let (device, method, tier) = (DEVICES.of(device), GPU_METHODS.of(self.gpu_method), CPU_TIERS.of(self.cpu_tier));
        ["--threads", &threads.to_string(), "--device", device, "--gpu-method", method, "--cpu-tier", tier]
            .map(Into::into)
            .into()
    }

    /// The options that make another process run `plan` too, without `--context` and `--draft`.
    pub fn for_plan(&self, plan: &LoadPlan, threads: usize) -> Vec<OsString> {
        let share = |share| if let Share::Fixed(share) = share { share.to_string() } else { "auto".into() };
        let offload = plan.placement.pipeline.as_ref().map(|pipeline| &pipeline.offload);
        let packed_disk = match self.disk.packed_quota() {
            Some(Quota::Auto) => "auto".into(),
            Some(Quota::Bytes(bytes)) => bytes.to_string(),
            None => "off".into(),
        };
        let options: [(_, Option<OsString>); 12] = [
            ("--model", Some(plan.source.path.clone().into())),
            ("--quant", Some(QUANTS.of(plan.quant()).into())),
            ("--kv-cache", Some(KV_CACHES.of(self.kv_cache).into())),
            ("--ffn-split", Some(self.ffn_split.map_or("off".into(), share).into())),
            ("--cache-disk", Some(self.disk.cache_disk.unwrap_or(0).to_string().into())),
            ("--packed-disk", Some(packed_disk.into())),
            ("--gpu-layers", offload.map(|it| it.cards.iter().sum::<usize>().to_string().into())),
            ("--cpu-moe", offload.map(|it| it.cpu_experts.to_string().into())),
            ("--max-memory", self.memory.max_memory.map(|bytes| bytes.to_string().into())),
            ("--chat-template", self.template.chat_template.clone().map(Into::into)),
            ("--tool-format", self.template.tool_format.map(|format| format.name.into())),
            ("--date", self.template.date.map(|date| date.to_string().into())),
        ];
        // The other process has a home of its own, so under `auto` it would race the GPU again and might differ.
        let device = match self.device {
            Device::Auto if plan.placement.backend.memory().is_some() => Device::Gpu,
            Device::Auto => Device::Cpu,
            Device::Gpu if plan.placement.backend.memory().is_none() => Device::Cpu,
            device => device,
        };
        let options = options.into_iter().filter_map(|(flag, value)| Some([flag.into(), value?])).flatten();
        self.on_device(device, threads).into_iter().chain(options).collect()
    }
}

#[derive(Args, Clone, Copy)]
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

#[derive(Args)]
pub struct DiskArgs {
    /// The most disk space for kept prompts; off writes nothing
    #[arg(long, env = "DEWAR_CACHE_DISK", value_name = "SIZE|off", default_value = "10GiB", value_parser = size_or_off)]
    pub cache_disk: OrOff<u64>,
    /// The most disk space for packed weights, which make later starts fast, and let a mixture of experts run that is
    /// larger than memory. Auto is half of the free space, or what such a model needs [default: auto, or off with
    /// --cache-disk off]
    #[arg(long, env = "DEWAR_PACKED_DISK", value_name = "SIZE|auto|off", value_parser = quota_or_off)]
    pub packed_disk: Option<OrOff<Quota>>,
}

impl DiskArgs {
    pub fn packed_quota(&self) -> Option<Quota> {
        self.packed_disk.unwrap_or(self.cache_disk.map(|_| Quota::Auto))
    }
}

pub(super) const DEVICES: Words<Device> = Words(&[
    ("auto", Device::Auto, "A GPU that is faster than the CPU, with the CPU for whatever it cannot hold"),
    ("cpu", Device::Cpu, "Vector kernels for this CPU"),
    ("gpu", Device::Gpu, "A GPU, through CUDA, Metal, Vulkan or DirectX 12"),
    ("reference", Device::Reference, "Plain f32: slow, and the yardstick for the others"),
]);

const GPU_METHODS: Words<GpuMethod> = Words(&[
    (
        "auto",
        GpuMethod::Auto,
        "cuda on NVIDIA's cards, and otherwise integer, unless only cooperative passes its check",
    ),
    ("integer", GpuMethod::Integer, "Exact sums of 8-bit blocks, on Metal, Vulkan or DirectX 12"),
    ("cooperative", GpuMethod::Cooperative, "Cooperative matrices, where the GPU has them"),
    ("cuda", GpuMethod::Cuda, "Int8 tensor cores, on NVIDIA's cards from Ampere on"),
]);

const CPU_TIERS: Words<Option<Tier>> = Words(&[
    ("auto", None, "The fastest that this CPU has, other than a bf16 one"),
    ("portable", Some(Tier::Portable), "Plain Rust, for any CPU"),
    ("avx2", Some(Tier::Avx2), "AVX2, with FMA and F16C"),
    ("avx-vnni", Some(Tier::AvxVnni), "The same with VNNI"),
    ("avx512-vnni", Some(Tier::Avx512Vnni), "AVX-512 with VNNI"),
    ("avx512-bf16", Some(Tier::Avx512Bf16), "On AMD: faster prompts for bf16 weights, but less precise"),
    ("neon", Some(Tier::Neon), "Any 64-bit Arm"),
    ("neon-dotprod", Some(Tier::NeonDotprod), "NEON with dot products"),
    ("neon-i8mm", Some(Tier::NeonI8mm), "NEON with int8 matrices"),
    ("neon-bf16", Some(Tier::NeonBf16), "Bf16 arithmetic for bf16 weights, which is less precise"),
]);

pub const QUANTS: Words<OrOff<Quant>> = Words(&[
    ("none", None, "Run the weights as stored"),
    ("8bit", Some(Quant::Bits8), "About half the memory of 16-bit weights"),
    ("4bit", Some(Quant::Bits4), "Less than a third of it"),
]);

const KV_CACHES: Words<KvCache> = Words(&[
    ("auto", KvCache::Auto, "8bit for quantized weights, if the model's family bears it well, and otherwise f16"),
    ("8bit", KvCache::Bits8, "Half the memory, and faster in long contexts"),
    ("f16", KvCache::F16, "16-bit floats"),
]);

const DRAFTS: [(&str, Draft); 4] =
    [("auto", Draft::Auto), ("off", Draft::Off), ("lookup", Draft::PromptLookup), ("mtp", Draft::Mtp)];

fn draft(value: PathBuf) -> Draft {
    // A drafter's folder that is called `ngram` keeps its meaning.
    let word = if value.as_os_str() == "ngram" && !value.exists() { "lookup".as_ref() } else { value.as_os_str() };
    let known = DRAFTS.into_iter().find(|(known, _)| word == *known);
    known.map_or(Draft::Model(value), |(_, draft)| draft)
}

/// The value of `--draft` that means `draft`.
pub fn draft_value(draft: &Draft) -> PathBuf {
    match draft {
        Draft::Model(path) => path.clone(),
        _ => DRAFTS.iter().find(|(_, known)| known == draft).expect("the others are words").0.into(),
    }
}
