//! What this crate's tests share.

use std::path::Path;
use std::sync::Arc;

use crate::backend::GpuBackend;
use crate::{Device, GpuMethod, Home, Host, HostConfig, LocalPlan, ModelConfig, ModelSource, plan};

/// Nothing is written to its home, since the default configuration has no disk cache.
pub fn host(device: Device) -> Host {
    Host::new(HostConfig { threads: Some(1), device, ..HostConfig::default() }, Home::at(Path::new("unused"))).unwrap()
}

/// `Device::Auto` never takes software Vulkan, so this hands it over as if it were a card.
pub fn host_with_card(own_memory: usize) -> (Host, Arc<dewar_gpu::Device>) {
    let host = host(Device::Auto);
    let mut gpu = GpuBackend::open(GpuMethod::Auto, true, &host.pool).unwrap().unwrap();
    gpu.own_memory = Some(own_memory);
    host.gpu.get_or_init(|| Ok(Some(gpu.clone())));
    (host, gpu.device)
}

pub fn planned(host: &Host, fixture: &str) -> LocalPlan {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(fixture);
    let config = ModelConfig { image_pixels: Some(1 << 12), ..ModelConfig::default() };
    LocalPlan(plan(host, &config, &ModelSource::local(&path), None).unwrap())
}

pub fn llama(host: &Host) -> LocalPlan {
    planned(host, "llama")
}
