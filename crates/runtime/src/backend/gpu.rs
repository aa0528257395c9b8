//! A GPU, through CUDA or wgpu.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use dewar_cpu::{Kernels, KvDtype};
use dewar_gpu::{Adapter, Counter, Device, Gpu, Method, Needs, SplitWatch, Traits, Tuning};
use dewar_program::{Executor, Footprint, PAGE_TOKENS, Part, Program, STATE_KINDS, StepError};
use rayon::ThreadPool;

use super::pooled::Pooled;
use super::*;
use crate::calibration::CalibrationFile;
use crate::config::GpuMethod;

/// With this many rows, each of 35B-A3B's experts fills a tall tile.
const LARGE_PREFILL_ROWS: usize = 1024;
/// The pools of pages and slots take this part more than what is in them, so that they seldom need moving.
const POOL_SLACK: usize = 8;

/// A GPU that has passed its check against the reference executor.
#[derive(Clone)]
pub struct GpuBackend {
    pub device: Arc<Device>,
    pub(crate) memory: Memory,
    /// For the work that it leaves to the CPU.
    kernels: Kernels,
    pool: Arc<ThreadPool>,
    threads: Arc<dewar_cpu::Threads>,
    tuning_file: Option<CalibrationFile>,
}

impl GpuBackend {
    /// `calibrations` is the folder in which its tuning is remembered.
    pub(crate) fn open(
        adapter: &Adapter,
        method: GpuMethod,
        kernels: Kernels,
        (pool, threads): (&Arc<ThreadPool>, &Arc<dewar_cpu::Threads>),
        calibrations: Option<&Path>,
    ) -> Result<Self, StepError> {
        // This is asked before the check has taken any of it.
        let memory = adapter.memory();
        let open = |method| {
            let mut device = Device::open(adapter, method)?;
            let setting = (env!("CARGO_PKG_VERSION"), device.numerics_version());
            let tuning_file = calibrations.map(|folder| CalibrationFile::new(folder, "tuning-", setting));
            let stored = tuning_file.as_ref().and_then(CalibrationFile::recall).unwrap_or_default();
            device.traits.tuning = with_stored(device.traits, &stored);
            let device = Arc::new(device);
            dewar_gpu::check_against_reference(&device)?;
            Ok(Self { device, memory, kernels, pool: pool.clone(), threads: threads.clone(), tuning_file })
        };
        pool.install(|| match method {
            GpuMethod::Integer => open(Method::Integer),
            GpuMethod::Cooperative => open(Method::Cooperative),
            GpuMethod::Cuda => open(Method::Cuda),
            GpuMethod::Auto => {
                let (&usual, others) = adapter.methods().split_first().expect("every GPU has one");
                open(usual).or_else(|cause| others.iter().find_map(|&other| open(other).ok()).ok_or(cause))
            }
        })
    }

    /// It applies from the next time that this GPU is opened.
    pub fn remember(&self, tuning: Tuning) {
        let values =
            BTreeMap::from_iter(self.device.traits.method.knobs().iter().map(|knob| (knob.name, (knob.get)(&tuning))));
        self.tuning_file.iter().for_each(|file| file.remember(Some(&values)));
    }

    fn load(&self, program: &Program, limits: StepLimits, cache_bytes: usize) -> Result<Gpu> {
        Ok(self.pool.install(|| Gpu::new(program, self.device.clone(), limits, cache_bytes))?)
    }

    fn load_warm(&self, program: &Program, limits: StepLimits, memory: MemoryPlan) -> Result<Gpu> {
        let gpu = self.load(program, limits, memory.cache + memory.cache / POOL_SLACK)?;
        Ok(self.pool.install(move || gpu.warm_up().map(|()| gpu))?)
    }

    /// A card keeps the memory for one whole context.
    fn reserve(&self, gpu: &mut Gpu, context: usize) -> Result<(), StepError> {
        let Memory::Own { .. } = self.memory else { return Ok(()) };
        gpu.reserve([context.div_ceil(PAGE_TOKENS) + 1, 2, gpu.window_pages(context) + 1])
    }
}

/// A value that no kernel is written for is passed over.
fn with_stored(traits: Traits, stored: &BTreeMap<String, usize>) -> Tuning {
    traits.method.knobs().iter().fold(traits.tuning, |tuning, knob| {
        let value = stored.get(knob.name).filter(|value| knob.values.contains(value));
        value.map_or(tuning, |&value| knob.turned(tuning, value))
    })
}

fn padded_needs(Needs { footprint, largest_parts, most_cache, values_fit }: Needs) -> MemoryNeeds {
    // While a pool moves, its largest part is there twice.
    let sizes = footprint.sizes();
    let [page, slot, window_page] =
        STATE_KINDS.map(|kind| sizes[kind] + sizes[kind].div_ceil(POOL_SLACK) + largest_parts[kind]);
    MemoryNeeds {
        footprint,
        padded: Footprint { page, slot, window_page, ..footprint },
        most_cache,
        step_fits: values_fit,
        streamable: None,
    }
}

impl Backend for GpuBackend {
    fn info(&self) -> BackendInfo {
        let Device { name, driver, traits, .. } = &*self.device;
        BackendInfo {
            kind: "gpu",
            device: name.clone(),
            driver: driver.clone(),
            kernels: Some(format!("{name}, {}", traits.method.name())),
            kv_element_bytes: traits.method.kv_element_bytes(),
            maps_weights: false,
            can_fail: true,
            can_split: traits.method != Method::Cuda,
            large_prefill_rows: Some(LARGE_PREFILL_ROWS),
        }
    }

    fn numerics_version(&self) -> String {
        self.device.numerics_version()
    }

    fn check_support(&self, program: &Program) -> Result<(), &'static str> {
        dewar_gpu::check_support(program, self.device.traits.method)
    }

    fn memory(&self) -> Option<Memory> {
        Some(self.memory)
    }

    fn needs(&self, program: &Program, limits: StepLimits) -> MemoryNeeds {
        padded_needs(Needs::of(program, self.device.traits, limits))
    }

    fn executor(&self, program: &Program, limits: StepLimits, cache_bytes: usize) -> Result<Box<dyn Executor>> {
        Ok(Pooled::for_loading(self.load(program, limits, cache_bytes)?, &self.pool))
    }

    fn start(&self, program: &Program, options: StartOptions) -> Result<(Box<dyn Executor>, Option<SplitWatch>)> {
        let StartOptions { limits, memory, vocab_size, split, .. } = options;
        let (mut gpu, most_rows) = (self.load_warm(program, limits, memory)?, limits.rows.min(memory.context));
        self.pool.install(|| dewar_gpu::check_row_counts(&mut gpu, program, vocab_size, most_rows))?;
        self.reserve(&mut gpu, memory.context)?;
        let threads = self.pool.current_num_threads();
        let split = split
            .map(|split| ffn_split::start(&mut gpu, split, &self.device, limits, self.kernels, threads))
            .transpose()?;
        Ok((Pooled::for_loading(gpu, &self.pool), split))
    }

    fn start_part(
        &self,
        program: &Program,
        StartOptions { limits, memory, .. }: StartOptions,
    ) -> Result<Box<dyn Part>> {
        let mut gpu = self.load_warm(program, limits, memory)?;
        self.reserve(&mut gpu, memory.context)?;
        Ok(Box::new(gpu))
    }

    /// The tower goes to the CPU if the GPU cannot run it, or an image's activations do not fit one of its buffers.
    fn for_encoder(&self, tower: &Program, limits: StepLimits) -> Arc<dyn Backend> {
        if self.check_support(tower).is_ok() && Needs::of(tower, self.device.traits, limits).values_fit {
            Arc::new(self.clone())
        } else {
            Arc::new(CpuBackend::new(self.kernels, KvDtype::F16, self.pool.clone(), self.threads.clone()))
        }
    }

    fn health(&self) -> Health {
        match self.device.check() {
            Err(cause) => Health::Lost(cause.to_string()),
            Ok(()) => self.device.fallback_reason().map_or(Health::Good, Health::Degraded),
        }
    }

    fn dispatch_counts(&self, program: &Program, limits: StepLimits) -> Option<DispatchCounts> {
        let counter = Counter::new(program, self.device.traits, limits);
        let token = counter.step(0, [1, 1]);
        Some(DispatchCounts {
            dispatches: token.launches,
            least_dispatches: counter.least_launches,
            weight_bytes_read: token.work.weight_bytes,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_tuning_is_taken_as_far_as_the_kernels_allow_it() {
        let stored = [("tile_rows", 64), ("row_threads", 7), ("float_dots", 1), ("mma_rows", 64)];
        let found = with_stored(
            Traits { method: Method::Integer, ..Traits::cuda() },
            &stored.map(|(name, value)| (name.to_owned(), value)).into(),
        );
        assert_eq!(found, Tuning { tile_rows: 64, float_dots: true, ..Tuning::default() });
    }
}
