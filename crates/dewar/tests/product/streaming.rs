//! Experts that are read from the disk as they are needed.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use dewar_cpu::{Cpu, ExpertCounts, Kernels, Quota, Sizes, Storage, Store, Streaming, Threads};
use dewar_engine::{Native, Request};
use dewar_program::{Executor, PageId, Program, RecurrentSlot, Segment, Step};
use fastrand::Rng;
use serde_json::{Value, json};

use crate::exactness;
use crate::support::*;

pub const MODEL: &str = "qwen3_moe";

fn streamed(
    program: &Program,
    kernels: Kernels,
    folder: &Path,
    room: usize,
    counts: &Arc<ExpertCounts>,
) -> Box<dyn Executor> {
    let (store, streaming) =
        (Store { folder: folder.into(), quota: Quota::Auto }, Streaming { room, counts: counts.clone() });
    let storage = program.experts().next().map(|_| Storage { store, model: "test".into(), streaming: Some(streaming) });
    Box::new(Cpu::sharing(program, kernels, Arc::new(Threads::new(2)), storage).unwrap())
}

#[test]
fn streaming_changes_no_bit_of_any_family_in_any_memory() {
    let (mut rng, folder) = (Rng::with_seed(1), tempfile::tempdir().unwrap());
    let models =
        each_kind().map(|name| (name, load(name))).filter(|(_, model)| model.program.experts().next().is_some());
    for (name, model) in models {
        let (prompt, kernels) = (tokens(&mut rng, 150), as_served(Kernels::best(), name));
        let request = Request { prompt, max_tokens: 20, logprobs: Some(3), ..Request::default() };
        let whole = ask(&cpu_engine(&model, kernels, 1, 64), request.clone());
        let Sizes { footprint, experts, least_experts, .. } = Sizes::of(&model.program, kernels, 1, 256, 1);
        let read = [0, rng.usize(..footprint.scratch), 1 << 30].map(|room| {
            let counts = Arc::default();
            let engine = Native::start(
                streamed(&model.program, kernels, folder.path(), room, &counts),
                options(&model, footprint),
            );
            assert!(ask(&engine.unwrap(), request.clone()) == whole, "{name} in {room}");
            counts.bytes_read.load(Relaxed) as usize
        });
        assert!(
            (read[0] > experts) == (experts > least_experts) && read[2] <= experts,
            "{name}: {read:?} of {experts}"
        );
    }
}

#[test]
fn a_chunk_reads_each_expert_about_once() {
    let (program, folder, counts) = (load(MODEL).program, tempfile::tempdir().unwrap(), Arc::default());
    let (prompt, pages) = (tokens(&mut Rng::with_seed(1), 256), Vec::from_iter((0..8).map(PageId)));
    let step = Step { segments: &[Segment::chain(&prompt, 0, &pages, RecurrentSlot(0), 256)] };
    streamed(&program, Kernels::best(), folder.path(), 0, &counts).run(step).unwrap();
    let (slabs, bytes) = (
        program.experts().map(|it| it.ups.len()).sum::<usize>(),
        Sizes::of(&program, Kernels::best(), 1, 1, 1).experts,
    );
    assert_eq!(counts.uses.load(Relaxed) as usize, slabs);
    // A guess may have to make way for an expert that is needed sooner, which costs a few more reads in so little memory.
    assert!((bytes..bytes * 3 / 2).contains(&(counts.bytes_read.load(Relaxed) as usize)));
}

#[test]
fn a_streamed_model_is_exact_with_neighbours_drafting_caches_and_restarts() {
    let (name, folder) = ("qwen3_5_moe-mlx-mixed", tempfile::tempdir().unwrap());
    let kernels = as_served(Kernels::best(), name);
    exactness::check_everything(1, name, 4, |program, _| {
        (
            streamed(program, kernels, folder.path(), 600_000, &Arc::default()),
            Cpu::footprint(program, kernels, 1, 64, 1),
        )
    });
}

/// The options under which `MODEL` just fails to fit.
pub fn cramped() -> [String; 4] {
    let mut doctor = dewar(&tempfile::tempdir().unwrap());
    let output = doctor.args(["doctor", "--json", "-t", "2", "-c", "256", "-m"]).arg(fixture(MODEL)).output().unwrap();
    let fit = &serde_json::from_slice::<Value>(&output.stdout).unwrap()["model"];
    let footprint = Cpu::footprint(&load(MODEL).program, Kernels::best(), 2, 304, 1);
    let fixed = fit["limit_bytes"].as_u64().unwrap() - fit["cache_bytes"].as_u64().unwrap();
    let needed = fixed as usize + dewar_engine::MemoryPlan::cache_for(footprint, 256);
    ["--threads=2".into(), "--context=256".into(), "--language-only".into(), format!("--max-memory={}", needed - 1)]
}

#[test]
fn a_model_that_does_not_fit_streams_with_no_flag_and_says_so() {
    let (home, cramped) = (tempfile::tempdir().unwrap(), cramped());
    let (flags, body) =
        (cramped.each_ref().map(String::as_str), json!({"prompt": "The keeper", "temperature": 0, "logprobs": 2}));
    let [small, ample] = [&flags[..], &[]].map(|flags| Server::start_in(&home, &fixture(MODEL), flags));
    assert_eq!(small.post("/v1/completions", &body)["choices"], ample.post("/v1/completions", &body)["choices"]);
    assert!(small.banner.contains("disk: the experts") && !ample.banner.contains("Layout"), "{}", small.banner);
    assert!(
        small.get("/status")["streaming"]["bytes_read"].as_u64().unwrap() > 0
            && ample.get("/status")["streaming"].is_null()
    );
    // Both ways of running it use one file.
    assert_eq!(Store { folder: home.path().join("packed"), quota: Quota::Auto }.list().unwrap().len(), 1);

    let command = |more: &[&str]| {
        let mut command = dewar(&home);
        command.arg("doctor").arg("-m").arg(fixture(MODEL)).args(flags).args(more);
        command
    };
    let report = String::from_utf8(command(&[]).output().unwrap().stdout).unwrap();
    assert!(
        ["Layout    cpu: the shared weights", "Disk      reads", "Estimate"].iter().all(|line| report.contains(line)),
        "{report}"
    );
    for (more, cure) in
        [("--cache-disk=off", "With --packed-disk auto"), ("--packed-disk=1KB", "--packed-disk leave 0 MiB")]
    {
        let message = failure(&mut command(&[more]), 1);
        assert!(message.contains("--max-memory allows") && message.contains(cure), "{message}");
    }
}
