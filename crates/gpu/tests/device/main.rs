//! Each op by each method that this GPU has, against the reference executor, and then what only a GPU does.

mod memory;
mod shortlists;
mod split;
mod tuning;

#[path = "../../../../tests/ops/attention.rs"]
mod attention;
#[path = "../../../../tests/ops/linear.rs"]
mod linear;
#[path = "../../../../tests/ops/recurrent.rs"]
mod recurrent;
#[path = "../../../../tests/ops/rows.rs"]
mod rows;
#[path = "../../../../tests/ops/support.rs"]
mod support;

use std::sync::Arc;

use dewar_gpu::{Adapter, Device, Gpu, Limits, Method};
use dewar_program::{Executor, Program};

const LIMITS: Limits =
    Limits { rows: support::LONGEST, outputs: support::LONGEST, context: support::LONGEST, split_channels: 0 };

fn open(method: Method) -> Device {
    let mut device =
        Device::open(Adapter::all().first().expect("these tests need a GPU or software Vulkan"), method).unwrap();
    // These shapes are so small that they would otherwise never get tall tiles, or keys that are not split.
    device.traits.tuning.enough_workgroups = 1;
    device
}

/// Software Vulkan must have both methods, so that neither goes untested unnoticed.
fn open_each() -> Vec<Arc<Device>> {
    let has_both =
        Adapter::all().first().is_some_and(|adapter| adapter.is_software() || adapter.has_cooperative_matrices());
    let methods = [Method::Integer].into_iter().chain(has_both.then_some(Method::Cooperative));
    methods.map(|method| Arc::new(open(method))).collect()
}

/// Each test has its own, since software Vulkan compiles one shader at a time for each device.
fn devices() -> Vec<Arc<Device>> {
    thread_local!(static DEVICES: Vec<Arc<Device>> = open_each());
    DEVICES.with(Vec::clone)
}

fn executors(program: &Program) -> Vec<(String, Box<dyn Executor>)> {
    let start = |device: &Arc<Device>| -> (String, Box<dyn Executor>) {
        (device.traits.method.name().into(), Box::new(Gpu::new(program, device.clone(), LIMITS, 1 << 30).unwrap()))
    };
    devices().iter().map(start).collect()
}

/// As a part of the largest result. Cooperative matrices round their weights to f16.
fn tolerance(executor: &str, program: &Program) -> f32 {
    let multiplies = program.ops().iter().any(|op| !op.matrices().is_empty());
    if multiplies && executor == Method::Cooperative.name() { 1e-3 } else { 5e-6 }
}

#[test]
fn the_check_at_start_passes() {
    devices().iter().for_each(|device| dewar_gpu::check_against_reference(device).unwrap());
}
