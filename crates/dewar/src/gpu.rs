//! Finds the GPU that the options ask for, and checks it.

use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, anyhow, ensure};
use dewar_gpu::{Adapter, Method};

use crate::cli::{Device, GpuMethod, ModelArgs};
use crate::machine;
use crate::terminal::say;

/// A GPU that has passed its check.
pub struct Found {
    pub device: Arc<dewar_gpu::Device>,
    pub own_memory: Option<usize>,
}

/// Several plans may be tried in a process, all with the same options, and the GPU is opened for the first.
pub fn find(args: &ModelArgs) -> Result<Option<&'static Found>> {
    static FOUND: OnceLock<Result<Option<Found>, String>> = OnceLock::new();
    let find = || match (open(args), args.device) {
        (Err(cause), Device::Auto) => {
            say!("warning: {cause:#}; going on with the CPU");
            Ok(None)
        }
        (found, _) => found.map_err(|cause| format!("{cause:#}; try --device cpu")),
    };
    FOUND.get_or_init(find).as_ref().map(Option::as_ref).map_err(|message| anyhow!("{message}"))
}

pub fn open(args: &ModelArgs) -> Result<Option<Found>> {
    let is_asked_for = args.device == Device::Gpu;
    let Some(adapter) = Adapter::all().into_iter().find(|adapter| is_asked_for || !adapter.is_software()) else {
        ensure!(!is_asked_for, "--device gpu found no GPU with a Vulkan, Metal or DirectX 12 driver");
        return Ok(None);
    };
    let open = |method| {
        let device = Arc::new(dewar_gpu::Device::open(&adapter, method)?);
        dewar_gpu::check_against_reference(&device).map(|()| device)
    };
    // The global pool is made when the model starts.
    let pool = rayon::ThreadPoolBuilder::new().num_threads(machine::threads(args.threads)).build()?;
    let device = pool.install(|| match args.gpu_method {
        GpuMethod::Integer => open(Method::Integer),
        GpuMethod::Cooperative => open(Method::Cooperative),
        GpuMethod::Auto => open(Method::Integer).or_else(|cause| open(Method::Cooperative).map_err(|_| cause)),
    });
    let device = device.with_context(|| format!("{} cannot be used", adapter.name()))?;
    Ok(Some(Found { device, own_memory: adapter.own_memory() }))
}
