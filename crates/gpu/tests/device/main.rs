//! Each op by each method that the first GPU has, against the reference executor, and then what only a GPU does.
//! `CUDA_VISIBLE_DEVICES=` turns an NVIDIA card from CUDA to Vulkan.

mod cuda;
mod memory;
mod shortlists;
mod split;
mod tuning;

#[path = "../../../../tests/ops/attention.rs"]
mod attention;
#[path = "../../../../tests/ops/eight_bit_cache.rs"]
mod eight_bit_cache;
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
use dewar_program::{Executor, Op, Program};

const LIMITS: Limits =
    Limits { rows: support::LONGEST, outputs: support::LONGEST, context: support::LONGEST, split_channels: 0 };

fn adapter() -> Adapter {
    Adapter::all().into_iter().next().expect("these tests need a GPU, software Vulkan or the CUDA stand-in")
}

fn usual_method() -> Method {
    adapter().methods()[0]
}

fn open(adapter: &Adapter, method: Method) -> Device {
    let mut device = Device::open(adapter, method).unwrap();
    // These shapes are so small that they would otherwise never get tall tiles, or keys that are not split.
    device.traits.tuning.enough_workgroups = 1;
    device
}

/// Software Vulkan must have both methods, so that neither goes untested unnoticed.
fn open_each(adapter: &Adapter) -> Vec<Arc<Device>> {
    assert!(adapter.methods() != [Method::Integer] || !adapter.is_software());
    adapter.methods().iter().map(|&method| Arc::new(open(adapter, method))).collect()
}

/// Each test has its own, since software Vulkan compiles one shader at a time for each device.
fn devices() -> Vec<Arc<Device>> {
    thread_local!(static DEVICES: Vec<Arc<Device>> = open_each(&adapter()));
    DEVICES.with(Vec::clone)
}

fn executors(program: &Program) -> Vec<(String, Box<dyn Executor>)> {
    let start = |device: &Arc<Device>| -> (String, Box<dyn Executor>) {
        (device.traits.method.name().into(), Box::new(Gpu::new(program, device.clone(), LIMITS, 1 << 30).unwrap()))
    };
    devices().iter().map(start).collect()
}

/// CUDA leaves trellises to Vulkan.
fn runs_everything() -> bool {
    devices()[0].traits.method != Method::Cuda
}

/// To f16.
fn rounds_weights(executor: &str) -> bool {
    executor == Method::Cooperative.name()
}

/// As a part of the largest result. Cooperative matrices round their weights to f16, and CUDA its keys and values to 8 bits.
fn tolerance(executor: &str, program: &Program) -> f32 {
    let multiplies = program.ops().iter().any(|op| !op.matrices().is_empty());
    let attends = program.ops().iter().any(|op| matches!(op, Op::Attention { .. }));
    match executor {
        _ if multiplies && rounds_weights(executor) => 1e-3,
        // These inputs give scores of up to 30, whose rounding shifts weight between keys. `eight_bit_cache` is stricter.
        _ if attends && executor == Method::Cuda.name() => 8e-2,
        _ => 5e-6,
    }
}

#[test]
fn the_check_at_start_passes() {
    devices().iter().for_each(|device| dewar_gpu::check_against_reference(device).unwrap());
}
