//! A device that models run on. All that differs between devices at start-up is behind `Backend`.

mod cpu;
mod ffn_split;
mod gpu;
mod pipeline;
mod pooled;
mod reference;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, bail};
use dewar_cpu::Storage;
use dewar_engine::MemoryPlan;
use dewar_gpu::{Memory, Share, SplitWatch};
use dewar_program::{Executor, Footprint, Part, Program};

pub use cpu::CpuBackend;
/// The largest step that an executor is sized for.
pub use dewar_gpu::Limits as StepLimits;
pub use gpu::GpuBackend;
pub use pipeline::{Member, PipelineBackend};
pub use reference::ReferenceBackend;

pub trait Backend: Send + Sync {
    fn info(&self) -> BackendInfo;

    /// Names all that decides the bits of cached state, besides the program. It keys the disk cache.
    fn numerics_version(&self) -> String;

    /// An error says what the program has that the device cannot run.
    fn check_support(&self, _: &Program) -> Result<(), &'static str> {
        Ok(())
    }

    /// A GPU's. `None` for a device that simply has the machine's.
    fn memory(&self) -> Option<Memory> {
        None
    }

    /// Reads no weights.
    fn needs(&self, program: &Program, limits: StepLimits) -> MemoryNeeds;

    /// Loads the weights. `cache_bytes` bounds the KV cache and the recurrent state together.
    fn executor(&self, program: &Program, limits: StepLimits, cache_bytes: usize) -> Result<Box<dyn Executor>>;

    /// The executor for a language model, warmed up and checked, with the FFN split if one was asked for.
    fn start(&self, program: &Program, options: StartOptions) -> Result<(Box<dyn Executor>, Option<SplitWatch>)> {
        Ok((self.executor(program, options.limits, options.memory.cache)?, None))
    }

    /// The same for one part of a pipeline.
    fn start_part(&self, _: &Program, _: StartOptions) -> Result<Box<dyn Part>> {
        bail!("{} cannot share a model with another device", self.info().name())
    }

    /// Where an encoder runs that is meant for this backend: a model's vision tower, or BERT.
    fn for_encoder(&self, tower: &Program, limits: StepLimits) -> Arc<dyn Backend>;

    fn health(&self) -> Health {
        Health::Good
    }

    /// `None` for a device that does not work by dispatches.
    fn dispatch_counts(&self, _: &Program, _: StepLimits) -> Option<DispatchCounts> {
        None
    }
}

#[derive(Clone, Default)]
pub struct BackendInfo {
    /// `cpu`, `gpu` or `reference`.
    pub kind: &'static str,
    /// The name of a GPU, and of its driver.
    pub device: String,
    pub driver: String,
    pub kernels: Option<String>,
    /// The bytes of one element of a cached key or value.
    pub kv_element_bytes: usize,
    /// Whether steps read all weights from their files, and not only the tables that are looked up.
    pub maps_weights: bool,
    /// Whether the device can be lost while it runs.
    pub can_fail: bool,
    /// Whether it can hand a share of its feed-forward work to the CPU.
    pub can_split: bool,
    /// A larger chunk size than the usual one, with which it reads prompts faster.
    pub large_prefill_rows: Option<usize>,
}

impl BackendInfo {
    /// Only CUDA has a GPU's cache in 8 bits.
    pub fn is_cuda(&self) -> bool {
        self.kind == "gpu" && self.kv_element_bytes == 1
    }

    pub fn name(&self) -> String {
        self.kernels.as_ref().map_or(self.kind.into(), |kernels| format!("{} ({kernels})", self.kind))
    }
}

#[derive(Clone, Copy)]
pub struct DeviceMemory {
    /// What a model may take of a card's own memory.
    pub own: Option<usize>,
    /// The most of the machine's memory that the device can use.
    pub shared: usize,
    /// What the driver keeps back of a card's memory, mostly for other programs.
    pub held_by_others: usize,
    /// All of a card's own memory.
    size: usize,
}

impl DeviceMemory {
    pub fn of(backend: &dyn Backend, machine: usize) -> Self {
        let (own, shared, held_by_others) = match backend.memory() {
            None => (None, machine, 0),
            // The margin is for the driver's own buffers, and for a desktop that grows.
            Some(Memory::Own { size, budget: Some(budget) }) => {
                (Some(budget.saturating_sub((size / 32).max(256 << 20))), machine, size.saturating_sub(budget))
            }
            // Without a budget, it must also cover what a desktop holds now.
            Some(Memory::Own { size, budget: None }) => {
                (Some(size.saturating_sub((size / 10).max(512 << 20))), machine, 0)
            }
            Some(Memory::Shared { budget }) => (None, budget.unwrap_or(machine / 3 * 2).min(machine / 4 * 3), 0),
        };
        let size = if let Some(Memory::Own { size, .. }) = backend.memory() { size } else { usize::MAX };
        Self { own, shared, held_by_others, size }
    }

    /// A `configured` limit overrides what a card seems to have free, unless it is beyond the whole card.
    pub(crate) fn limit(self, configured: Option<usize>) -> Option<usize> {
        configured.filter(|&limit| limit <= self.size).or(self.own)
    }
}

#[derive(Clone, Copy)]
pub struct MemoryNeeds {
    pub footprint: Footprint,
    /// The same, with what the device's allocator adds to each page and slot.
    pub padded: Footprint,
    /// The most bytes of pages and slots that the device's buffers can hold.
    pub most_cache: usize,
    /// Whether they can hold a step's activations.
    pub step_fits: bool,
    /// `None` unless the device can read some of the weights from the disk as it needs them.
    pub streamable: Option<Streamable>,
}

/// Parts of a footprint.
#[derive(Clone, Copy)]
pub struct Streamable {
    /// Of its weights: the routed experts, and how much of them must be in memory.
    pub experts: usize,
    pub least_experts: usize,
    /// Of its scratch: what experts can use between large steps.
    pub activations: usize,
}

impl MemoryNeeds {
    /// For a device that allocates each page and slot at its exact size.
    pub(crate) fn exactly(footprint: Footprint) -> Self {
        Self { footprint, padded: footprint, most_cache: usize::MAX, step_fits: true, streamable: None }
    }
}

pub struct StartOptions {
    pub limits: StepLimits,
    pub memory: MemoryPlan,
    pub vocab_size: usize,
    pub split: Option<SplitRequest>,
    /// For the weights that the CPU has.
    pub storage: Option<Storage>,
}

pub struct SplitRequest {
    pub share: Share,
    /// The program's fingerprint and the folder, under which a calibration is remembered.
    pub fingerprint: [u8; 32],
    pub calibrations: PathBuf,
}

pub enum Health {
    Good,
    /// It still works, but another device would now serve better.
    Degraded(String),
    Lost(String),
}

/// The work that a GPU does to decode one token.
pub struct DispatchCounts {
    pub dispatches: usize,
    /// The fewest that any fusing of ops could reach.
    pub least_dispatches: usize,
    pub weight_bytes_read: usize,
}
