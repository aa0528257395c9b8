//! The speed suite: one request's prefill and decode, in this process, beside the machine's limits.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use dewar_cpu::{Kernels, Limits};
use dewar_engine::{Engine, Event, Request};
use dewar_runtime::{Host, LoadPlan, LocalPlan, machine};

use crate::config::BenchConfig;
use crate::llama_bench::LlamaBench;
use crate::report::Setting;
use crate::speed_report::{GpuWork, Report, Round, Speeds, Work};

pub fn run(config: &BenchConfig, host: &Host, plan: LocalPlan) -> Result<Report> {
    let (prompt_tokens, decode_tokens, threads) =
        (config.prompt_tokens.unwrap_or(256), config.decode_tokens.unwrap_or(64), host.threads());
    let context = plan.context();
    ensure!(
        prompt_tokens + decode_tokens < context,
        "--prompt-tokens {prompt_tokens} and --decode-tokens {decode_tokens} do not fit the context of {context}"
    );
    let open = |flag, folder: Option<&Path>| {
        folder
            .map(|folder| LlamaBench::new(flag, folder, &plan.source.path, threads, &*plan.placement.backend))
            .transpose()
    };
    let (peer, ik) = (open("--peer", config.peer.as_deref())?, open("--peer-ik", config.peer_ik.as_deref())?);
    let work = Work {
        setting: Setting::new(host, &plan),
        prompt_tokens,
        decode_tokens,
        file_bytes: plan.stored_bytes(),
        prefill_macs: plan.model.program.prefill_macs(prompt_tokens),
        decode_bytes: plan.decode_bytes(prompt_tokens + decode_tokens / 2),
        gpu: on_gpu(&plan, prompt_tokens + decode_tokens / 2),
    };
    // Nothing here is asked twice, so the cache gets room for one request, and the user's disk cache is left alone.
    let service = plan.for_one_sequence(prompt_tokens + decode_tokens + 1).load(host)?.service;

    // The warm-up does all that a round does, and comes before the limits' own memory is allocated.
    measure(&*service.engine, &work, 0)?;
    let peak_memory = machine::peak_memory();
    let mut limits = Limits::new(Kernels::best(), threads)?;
    let mut rounds = Vec::new();
    for round in 1..=config.rounds {
        tracing::info!("Round {round} of {}", config.rounds);
        rounds.push(Round {
            int8_peak: limits.int8_peak(),
            dewar: measure(&*service.engine, &work, round)?,
            read_bandwidth: limits.read_bandwidth(),
            peer: peer.as_ref().map(|peer| peer.measure(&work)).transpose()?,
            ik: ik.as_ref().map(|ik| ik.measure_ik(&work)).transpose()?,
        });
    }
    Ok(Report::new(work, peak_memory, rounds))
}

fn on_gpu(plan: &LoadPlan, context: usize) -> Option<GpuWork> {
    let (program, placement) = (&plan.model.program, &plan.placement);
    let counts = placement.backend.dispatch_counts(program, placement.limits)?;
    let cached = plan.decode_bytes(context) - program.decode_bytes(context, 0);
    Some(GpuWork {
        dispatches: counts.dispatches,
        least_dispatches: counts.least_dispatches,
        bytes_read: counts.weight_bytes_read + cached,
    })
}

/// Random tokens, as the peer uses. Each round has a salt of its own, so nothing is reused.
fn measure(engine: &dyn Engine, work: &Work, round: usize) -> Result<Speeds> {
    let mut rng = fastrand::Rng::with_seed(round as u64);
    let prompt = (0..work.prompt_tokens).map(|_| rng.u32(..engine.limits().vocab_size as u32)).collect();
    // The first token comes with the prefill.
    let request = Request {
        prompt,
        max_tokens: work.decode_tokens + 1,
        cache_salt: Some(round.to_string()),
        ..Request::default()
    };
    let mut speeds = Speeds::default();
    for event in dewar_engine::events(engine, request)? {
        match event {
            Event::Prefilled { elapsed, .. } => speeds.prefill = work.prompt_tokens as f64 / elapsed.as_secs_f64(),
            Event::Token { elapsed, .. } => speeds.decode = work.decode_tokens as f64 / elapsed.as_secs_f64(),
            Event::Finished(_) | Event::Progress { .. } | Event::SelectedLogits(_) => {}
            Event::Failed(failure) => bail!(failure),
        }
    }
    Ok(speeds)
}
