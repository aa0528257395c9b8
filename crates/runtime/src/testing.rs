//! What this crate's tests share.

use std::path::Path;
use std::sync::Arc;

use dewar_gpu::{Adapter, Memory};

use crate::gpus::Choice;
use crate::{Device, Home, Host, HostConfig, LocalPlan, ModelConfig, ModelSource, plan};

/// Nothing is written to its home, since the default configuration has no disk cache, and nothing is measured.
pub fn host(device: Device) -> Host {
    let host =
        Host::new(HostConfig { threads: Some(1), device, ..HostConfig::default() }, Home::at(Path::new("unused")));
    Host { bandwidths: [60e9, 3e9].map(|rate| Some(rate).into()), ..host.unwrap() }
}

/// `Device::Auto` never takes software Vulkan, so this hands it over as if it were a card.
pub fn host_with_card(own_memory: usize) -> (Host, Arc<dewar_gpu::Device>) {
    let host = host(Device::Auto);
    let mut gpu = host.open_gpu(&Adapter::all()[0]).unwrap();
    gpu.memory = Memory::Own { size: own_memory, budget: None };
    host.gpu.get_or_init(|| Choice { gpu: Some(Arc::new(gpu.clone())), ..Choice::default() });
    (host, gpu.device)
}

pub fn source(fixture: &str) -> ModelSource {
    ModelSource::local(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(fixture))
}

pub fn planned(host: &Host, fixture: &str) -> LocalPlan {
    let config = ModelConfig { wants_vision: true, image_pixels: Some(1 << 12), ..ModelConfig::default() };
    LocalPlan(plan(host, &config, &source(fixture), None).unwrap())
}

pub fn llama(host: &Host) -> LocalPlan {
    planned(host, "llama")
}
