//! A model that is divided among devices. Here each of them is a CPU, so the bits must be those of one alone.

use dewar_cpu::{Cpu, Kernels};
use dewar_engine::{Native, Request};
use dewar_program::{Executor, Footprint, Offload, Part, Pipelined, Program};
use fastrand::Rng;

use crate::drafters::{self, Tolerance};
use crate::support::*;
use crate::{drafting, exactness};

/// The kinds of division: by experts, by layers, over two cards, and all at once.
pub const KINDS: usize = 4;

pub fn division(program: &Program, kind: usize) -> Offload {
    let layers = program.layers();
    let (cpu_layers, cpu_experts, cards) = match kind % KINDS {
        0 if program.experts().next().is_some() => (0, layers, vec![layers]),
        0 | 1 => (layers - 1, 0, vec![1]),
        2 => (0, 0, vec![1, layers - 1]),
        _ => (1, layers, if layers > 2 { vec![1, layers - 2] } else { vec![1] }),
    };
    // That adds the lookahead, which then has to cross from device to device.
    Offload { cpu_layers, cpu_experts, cards, is_streamed: kind % KINDS == 3 }
}

pub fn on_cpu(program: &Program, kernels: Kernels) -> (Box<dyn Part>, Footprint) {
    (Box::new(Cpu::new(program, kernels, 1).unwrap()), Cpu::footprint(program, kernels, 1, 304, 1))
}

/// `start` is given a device and its part. A vision tower has no layers, and stays whole.
pub fn divided(
    program: &Program,
    kind: usize,
    start: impl Fn(usize, &Program) -> (Box<dyn Part>, Footprint),
) -> (Box<dyn Executor>, Footprint) {
    if program.layers() == 0 {
        let (executor, footprint) = start(1, program);
        return (executor, footprint);
    }
    let mut parts = Vec::new();
    let pipeline = Pipelined::new::<()>(program, division(program, kind), |device, part| {
        let (executor, footprint) = start(device, part);
        parts.push(footprint);
        Ok((executor, footprint.sizes()))
    });
    assert!(parts.len() > 1);
    (Box::new(pipeline.unwrap()), Footprint::joined(parts))
}

#[test]
fn no_division_of_any_family_changes_a_bit() {
    let mut rng = Rng::with_seed(1);
    for (name, model) in each_kind().map(|name| (name, load(name))) {
        let (prompt, kernels) = (tokens(&mut rng, 70), as_served(Kernels::best(), name));
        let request = Request { prompt, max_tokens: 6, logprobs: Some(3), ..Request::default() };
        let whole = ask(&cpu_engine(&model, kernels, 1, 64), request.clone());
        for kind in 0..KINDS {
            let start = || divided(&model.program, kind, |_, part| on_cpu(part, kernels));
            let (executor, footprint) = start();
            let engine = Native::start(executor, options(&model, footprint)).unwrap();
            assert!(ask(&engine, request.clone()) == whole, "{name}, kind {kind}");
            drafting::check_trees(&mut rng, || start().0, [2, 60], 1);
        }
    }
}

#[test]
fn a_divided_models_state_is_cached_evicted_and_restored() {
    for (kind, name) in
        ["qwen3_5_moe-mlx-mixed", "gemma4", "qwen4_exp-mlx-4bit", "gpt_oss-mxfp4"].into_iter().enumerate()
    {
        let kernels = as_served(Kernels::best(), name);
        exactness::check_everything(kind as u64, name, 4, |program, _| {
            divided(program, kind, |_, part| on_cpu(part, kernels))
        });
    }
}

#[test]
fn drafters_on_the_last_device_propose_what_the_outside_references_do() {
    drafters::check_drafts(|model| {
        let start = |kind| divided(&model.program, kind, |_, part| on_cpu(part, Kernels::best())).0;
        (0..KINDS).map(|kind| (start(kind), Tolerance::Each(0.03))).collect()
    });
}
