//! The GPU executor. Most of these need a GPU, software Vulkan or the CUDA stand-in, and so run only with `--ignored`.

use std::sync::{Arc, LazyLock};

use dewar_cpu::{Kernels, KvDtype};
use dewar_engine::{Native, STEP_OUTPUTS, STEP_ROWS};
use dewar_gpu::{Adapter, Device, Gpu, Limits, Method, Needs};
use dewar_models::Model;
use dewar_program::{Executor, Footprint, Part, Program};
use fastrand::Rng;

use crate::drafters::Tolerance;
use crate::support::*;
use crate::{drafters, drafting, exactness, families, pipelines, vision};

const LIMITS: Limits = Limits { rows: STEP_ROWS, outputs: STEP_OUTPUTS, context: 1024, split_channels: 0 };

static DEVICES: LazyLock<Vec<Arc<Device>>> = LazyLock::new(|| {
    let adapter = Adapter::all().into_iter().next().expect("these tests need a GPU or software Vulkan");
    adapter.methods().iter().map(|&method| Arc::new(Device::open(&adapter, method).unwrap())).collect()
});

fn start(program: &Program, device: &Arc<Device>) -> (Box<dyn Executor>, Footprint) {
    (
        Box::new(Gpu::new(program, device.clone(), LIMITS, 1 << 30).unwrap()),
        Needs::of(program, device.traits, LIMITS).footprint,
    )
}

/// The cards are all this one. The CPU's cache is like the card's, so that the same bounds hold.
fn start_divided(program: &Program, device: &Arc<Device>, kind: usize) -> (Box<dyn Executor>, Footprint) {
    let kv_dtype = if device.traits.method == Method::Cuda { KvDtype::Int8 } else { KvDtype::F16 };
    pipelines::divided(program, kind, |index, part| match index {
        0 => pipelines::on_cpu(part, Kernels::best().with_kv_dtype(kv_dtype)),
        _ => {
            let gpu: Box<dyn Part> = Box::new(Gpu::new(part, device.clone(), LIMITS, 1 << 30).unwrap());
            (gpu, Needs::of(part, device.traits, LIMITS).footprint)
        }
    })
}

/// CUDA's cache always has 8 bits, so its error is held to that of the CPU with such a cache.
fn error_bound(name: &str, model: &Model, device: &Device) -> f32 {
    if device.traits.method != Method::Cuda {
        return if name.contains('-') { 0.35 } else { 0.01 };
    }
    let (errors, _) = families::errors(name, &cpu_engine(model, Kernels::best().with_kv_dtype(KvDtype::Int8), 1, 64));
    1.5 * errors[errors.len() / 2]
}

/// CUDA leaves EXL3 to Vulkan, and must say so.
fn devices_for(name: &str, program: &Program) -> Vec<&'static Arc<Device>> {
    let runs = |device: &&Arc<Device>| {
        let is_refused = name.contains("exl3") && device.traits.method == Method::Cuda;
        if is_refused {
            let refusal = Gpu::new(program, Arc::clone(device), LIMITS, 1 << 30).err().unwrap();
            assert!(refusal.to_string().contains("EXL3 weights run on Vulkan"), "{refusal}");
        }
        !is_refused
    };
    DEVICES.iter().filter(runs).collect()
}

/// A GGUF file's tensors are those of its folder, so one of them is enough.
#[test]
#[ignore = "needs a GPU"]
fn each_family_and_format_is_close_to_the_outside_references() {
    for name in families::MODELS.into_iter().filter(|name| !name.ends_with(".gguf") || *name == "qwen3_5.gguf") {
        let model = load(name);
        for device in devices_for(name, &model.program) {
            let (executor, footprint) = start(&model.program, device);
            let (errors, _) = families::errors(name, &Native::start(executor, options(&model, footprint)).unwrap());
            let (median, bound) = (errors[errors.len() / 2], error_bound(name, &model, device));
            assert!(median < bound, "{name} with {}: {median}", device.traits.method.name());
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_row_of_a_tree_equals_a_chain_to_it() {
    let mut rng = Rng::with_seed(1);
    for name in each_kind() {
        let program = load(name).program;
        for device in devices_for(name, &program) {
            drafting::check_trees(&mut rng, || start(&program, device).0, [2, 60], 2);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn neighbours_drafting_caches_eviction_and_restarts_change_no_bit() {
    let names = [
        "qwen4_exp-mlx-4bit",
        "qwen3_5-mlx-4bit",
        "nemotron_h_moe-modelopt",
        "flint-mlx-4bit",
        "gemma4",
        "gemma3",
        "glm4_moe_lite",
    ];
    for (seed, (name, device)) in (0..).zip(names.into_iter().zip(DEVICES.iter().cycle())) {
        exactness::check_everything(seed, name, 5, |program, _| start(program, device));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn drafters_propose_what_the_outside_references_do() {
    let tolerance = if DEVICES[0].traits.method == Method::Cuda { Tolerance::Int8Cache } else { Tolerance::Each(0.03) };
    drafters::check_drafts(|model| vec![(start(&model.program, &DEVICES[0]).0, tolerance)]);
    drafters::check_short_head(|model| start(&model.program, &DEVICES[0]).0);
}

#[test]
#[ignore = "needs a GPU"]
fn divided_models_are_close_to_the_outside_references() {
    let names = [
        "qwen3_5_moe-mlx-mixed",
        "qwen4_exp",
        "nemotron_h_moe",
        "gemma4",
        "gemma4_moe",
        "gpt_oss",
        "glm4_moe_lite",
        "llama",
    ];
    for (name, model, device) in names.map(|name| (name, load(name), &DEVICES[0])) {
        for kind in 0..pipelines::KINDS {
            let (executor, footprint) = start_divided(&model.program, device, kind);
            let (errors, _) = families::errors(name, &Native::start(executor, options(&model, footprint)).unwrap());
            let (median, bound) = (errors[errors.len() / 2], error_bound(name, &model, device));
            assert!(median < bound, "{name}, kind {kind}: {median}");
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_divided_model_is_exact_with_neighbours_drafting_caches_and_restarts() {
    let names = ["qwen3_5_moe-mlx-mixed", "gemma4", "qwen3_5-mlx-4bit", "gpt_oss-mxfp4"];
    for (kind, name) in names.into_iter().enumerate() {
        let (program, start) = (load(name).program, |program: &Program, _| start_divided(program, &DEVICES[0], kind));
        drafting::check_trees(&mut Rng::with_seed(1), || start(&program, 1).0, [2, 60], 2);
        exactness::check_everything(kind as u64, name, 4, start);
    }
    let tolerance = if DEVICES[0].traits.method == Method::Cuda { Tolerance::Int8Cache } else { Tolerance::Each(0.03) };
    drafters::check_drafts(|model| vec![(start_divided(&model.program, &DEVICES[0], 3).0, tolerance)]);
}

#[cfg(target_os = "linux")]
#[test]
fn without_a_driver_the_gpu_is_refused_and_a_split_says_that_it_is_off() {
    let home = tempfile::tempdir().unwrap();
    let run = |flags: &[&str]| {
        let mut command = dewar(&home);
        command.env("VK_DRIVER_FILES", home.path().join("none.json")).env("CUDA_VISIBLE_DEVICES", "").args([
            "run",
            "--max-tokens",
            "1",
            "Hi",
            "--model",
        ]);
        command.arg(fixture("llama")).args(flags).env_remove("DEWAR_DEVICE");
        command
    };
    let message = failure(&mut run(&["--device", "gpu"]), 1);
    assert!(message.contains("found no GPU") && message.contains("--device cpu"), "{message}");
    assert!(failure(&mut run(&["--ffn-split", "1.5"]), 2).contains("a share below 1"));
    let output = run(&["--ffn-split", "auto"]).output().unwrap();
    let said = String::from_utf8(output.stderr).unwrap();
    assert!(
        output.status.success() && said.contains("--ffn-split is off, since the model does not run on a GPU"),
        "{said}"
    );
}

#[test]
#[ignore = "needs a GPU"]
fn images_are_seen_as_transformers_sees_them() {
    for name in ["qwen3_5", "qwen4_exp", "gemma3"] {
        let mut command = dewar(&tempfile::tempdir().unwrap());
        command.envs(std::env::vars()).env("DEWAR_CACHE_DISK", "off");
        let server = Server::start_with(command, &fixture(name), &["--device", "gpu"]);
        let (error, agreed) = vision::error(name, &server);
        // CUDA's cache always has 8 bits, so it is allowed what those cost the CPU.
        let on_cpu =
            || vision::error(name, &Server::start(&fixture(name), &["--device", "cpu", "--kv-cache", "8bit"])).0;
        let of_cache = if DEVICES[0].traits.method == Method::Cuda { on_cpu() } else { 0.0 };
        assert!(error < 0.05 + of_cache && agreed == 12, "{name}: {error} over {agreed} tokens");
    }
}
