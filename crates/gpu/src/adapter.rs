//! Lists the machine's GPUs. A card that both CUDA and Vulkan offer is there twice.

use crate::traits::{Memory, Method};
use crate::{cuda, webgpu};

pub(crate) enum Api {
    Cuda(cuda::Card),
    Wgpu(webgpu::Adapter),
}

pub struct Adapter(pub(crate) Api);

impl Adapter {
    /// CUDA's cards come first. Each kind is in order of free memory, and software renderers are last.
    pub fn all() -> Vec<Self> {
        Self::on_cuda().into_iter().chain(Self::on_wgpu()).collect()
    }

    pub fn on_cuda() -> Vec<Self> {
        cuda::Card::all().into_iter().map(|card| Self(Api::Cuda(card))).collect()
    }

    pub fn on_wgpu() -> Vec<Self> {
        webgpu::Adapter::all().into_iter().map(|adapter| Self(Api::Wgpu(adapter))).collect()
    }

    pub fn name(&self) -> String {
        match &self.0 {
            Api::Cuda(card) => format!("{} on CUDA", card.name),
            Api::Wgpu(adapter) => adapter.name(),
        }
    }

    /// Such as `CUDA` or `Vulkan`.
    pub fn api(&self) -> String {
        match &self.0 {
            Api::Cuda(_) => "CUDA".into(),
            Api::Wgpu(adapter) => adapter.api(),
        }
    }

    /// The driver's name and version, where it tells them.
    pub fn driver(&self) -> String {
        match &self.0 {
            Api::Cuda(card) => card.driver.clone(),
            Api::Wgpu(adapter) => adapter.driver(),
        }
    }

    pub fn is_software(&self) -> bool {
        match &self.0 {
            Api::Cuda(card) => card.multiprocessors == 0,
            Api::Wgpu(adapter) => adapter.is_software(),
        }
    }

    /// Its maker's PCI id.
    pub fn vendor(&self) -> u32 {
        match &self.0 {
            Api::Cuda(_) => 0x10DE,
            Api::Wgpu(adapter) => adapter.vendor(),
        }
    }

    pub fn memory(&self) -> Memory {
        match &self.0 {
            Api::Cuda(card) => card.memory(),
            Api::Wgpu(adapter) => adapter.memory(),
        }
    }

    /// The usual one comes first.
    pub fn methods(&self) -> &'static [Method] {
        match &self.0 {
            Api::Cuda(_) => &[Method::Cuda],
            Api::Wgpu(adapter) if adapter.has_cooperative_matrices() => &[Method::Integer, Method::Cooperative],
            Api::Wgpu(_) => &[Method::Integer],
        }
    }
}
