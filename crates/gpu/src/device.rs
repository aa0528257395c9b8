//! An opened GPU, which any number of executors may share.

use std::sync::Arc;

use dewar_program::StepError;

use crate::adapter::{self, Adapter};
use crate::health::{Health, failed};
use crate::stream::Stream;
use crate::submits::Pace;
use crate::traits::{Method, Traits};
use crate::{cuda, webgpu};

/// Raise these with any change that moves a bit of the cached state, or its layout, so that old disk caches miss.
const WGSL_NUMERICS: u32 = 2;
const CUDA_NUMERICS: u32 = 1;

enum Api {
    Cuda(Arc<cuda::Module>),
    Wgpu(Arc<webgpu::Device>),
}

pub struct Device {
    pub traits: Traits,
    pub name: String,
    pub driver: String,
    pub pace: Pace,
    pub(crate) health: Arc<Health>,
    api: Api,
}

impl Device {
    pub fn open(adapter: &Adapter, method: Method) -> Result<Self, StepError> {
        if !adapter.methods().contains(&method) {
            let lacked = if method == Method::Cooperative { "8 by 8 cooperative matrices" } else { method.name() };
            return Err(failed(format!("it has no {lacked}")));
        }
        let health = Arc::new(Health::default());
        let (api, traits) = match &adapter.0 {
            adapter::Api::Cuda(card) => (Api::Cuda(Arc::new(cuda::Module::load(card)?)), Traits::cuda()),
            adapter::Api::Wgpu(adapter) => {
                let (device, traits) = webgpu::Device::open(adapter, method, health.clone())?;
                (Api::Wgpu(Arc::new(device)), traits)
            }
        };
        Ok(Self { traits, name: adapter.name(), driver: adapter.driver(), pace: Pace::default(), health, api })
    }

    pub(crate) fn stream(&self) -> Result<Arc<dyn Stream>, StepError> {
        Ok(match &self.api {
            Api::Cuda(module) => Arc::new(cuda::CudaStream::new(module.clone(), self.health.clone())?),
            Api::Wgpu(device) => Arc::new(webgpu::WgpuStream::new(device.clone(), self.traits.largest_buffer)?),
        })
    }

    /// Names all that decides the bits of cached state, besides the program. A driver compiles shaders its own way,
    /// while PTX fixes each rounding.
    pub fn numerics_version(&self) -> String {
        let (Self { name, driver, .. }, method) = (self, self.traits.method.name());
        match self.api {
            Api::Cuda(_) => format!("gpu ({name}), {method}, 8-bit cache, arithmetic {CUDA_NUMERICS}"),
            Api::Wgpu(_) => format!("gpu ({name}, {driver}), {method}, f16 cache, arithmetic {WGSL_NUMERICS}"),
        }
    }

    pub fn check(&self) -> Result<(), StepError> {
        self.health.check()
    }

    /// The reason to fall back to another device, if this one has failed or run out of memory.
    pub fn fallback_reason(&self) -> Option<String> {
        let ran_out = self.health.has_run_out().then(|| "the GPU ran out of memory".into());
        self.check().err().map(|cause| cause.to_string()).or(ran_out)
    }

    /// Ends the device as a driver's reset would. A real loss under CUDA would end all of the process's devices.
    pub fn simulate_loss(&self) {
        match &self.api {
            Api::Cuda(_) => _ = self.health.fail("the device was lost"),
            Api::Wgpu(device) => device.device.destroy(),
        }
    }
}
