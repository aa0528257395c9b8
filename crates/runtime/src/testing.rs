//! What this crate's tests share.

use std::path::Path;
use std::sync::Arc;

use dewar_gpu::{Adapter, Memory};

use crate::gpus::Choice;
use crate::{Device, Home, Host, HostConfig, LocalPlan, ModelConfig, ModelSource, plan};

/// Nothing is written to its home, since the default configuration has no disk cache.
pub fn host(device: Device) -> Host {
    Host::new(HostConfig { threads: Some(1), device, ..HostConfig::default() }, Home::at(Path::new("unused"))).unwrap()
}

/// `Device::Auto` never takes software Vulkan, so this hands it over as if it were a card.
pub fn host_with_card(own_memory: usize) -> (Host, Arc<dewar_gpu::Device>) {
    let host = host(Device::Auto);
    let mut gpu = host.open_gpu(&Adapter::all()[0]).unwrap();
    gpu.memory = Memory::Own { size: own_memory, budget: None };
    host.gpu.get_or_init(|| Choice { gpu: Some(Arc::new(gpu.clone())), ..Choice::default() });
    (host, gpu.device)
}

pub fn planned(host: &Host, fixture: &str) -> LocalPlan {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(fixture);
    let config = ModelConfig { wants_vision: true, image_pixels: Some(1 << 12), ..ModelConfig::default() };
    LocalPlan(plan(host, &config, &ModelSource::local(&path), None).unwrap())
}

pub fn llama(host: &Host) -> LocalPlan {
    planned(host, "llama")
}
