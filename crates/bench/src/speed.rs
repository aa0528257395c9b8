//! The speed suite: one request's prefill and decode, in this process, beside the machine's limits.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use dewar_cpu::{Arithmetic, Cpu, Limits};
use dewar_engine::{Engine, Event, Request};
use dewar_runtime::{Host, LoadPlan, LocalPlan, machine};

use crate::config::BenchConfig;
use crate::llama_bench::LlamaBench;
use crate::report::{Setting, median};
use crate::speed_report::{GpuWork, MANY_THREADS, ManyThreads, Report, Round, Speeds, Work};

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
    let arithmetic = Arithmetic::of(&plan.model.program, host.kernels().tier());
    let work = Work {
        setting: Setting::new(host, &plan),
        prompt_tokens,
        decode_tokens,
        file_bytes: plan.stored_bytes(),
        prefill_macs: plan.model.program.prefill_macs(prompt_tokens),
        decode_bytes: plan.decode_bytes(prompt_tokens + decode_tokens / 2),
        arithmetic: arithmetic.name(),
        many_threads: on_many_threads(host, &plan, prompt_tokens + decode_tokens / 2),
        gpu: on_gpu(&plan, prompt_tokens + decode_tokens / 2),
    };
    // Nothing here is asked twice, so the cache gets room for one request, and the user's disk cache is left alone.
    let service = plan.for_one_sequence(prompt_tokens + decode_tokens + 1).load(host)?.service;

    // The warm-up does all that a round does, and comes before the limits' own memory is allocated.
    measure(&*service.engine, &work, 0)?;
    let peak_memory = machine::peak_memory();
    let mut limits = Limits::new(host.kernels(), threads, usize::MAX)?;
    let (mut rounds, mut bandwidths) = (Vec::new(), Vec::new());
    for round in 1..=config.rounds {
        tracing::info!("Round {round} of {}", config.rounds);
        let [int8_peak, peak] = [Arithmetic::Int8, arithmetic].map(|kind| limits.peak(kind));
        let dewar = measure(&*service.engine, &work, round)?;
        bandwidths.push(limits.read_bandwidths());
        rounds.push(Round {
            dewar,
            int8_peak,
            peak,
            read_bandwidth: 0.0,
            peer: peer.as_ref().map(|peer| peer.measure(&work)).transpose()?,
            ik: ik.as_ref().map(|ik| ik.measure_ik(&work)).transpose()?,
        });
    }
    let best = best_loop(&bandwidths);
    rounds.iter_mut().zip(&bandwidths).for_each(|(round, rates)| round.read_bandwidth = rates[best]);
    Ok(Report::new(work, peak_memory, rounds))
}

/// The loop with the best median, of `[round, loop]`. One quiet moment cannot choose it.
fn best_loop(rates: &[Vec<f64>]) -> usize {
    let typical = |which: usize| median(rates.iter().map(|rates| rates[which])).unwrap_or_default();
    (0..rates[0].len()).max_by(|&a, &b| typical(a).total_cmp(&typical(b))).unwrap_or(0)
}

fn on_many_threads(host: &Host, plan: &LoadPlan, context: usize) -> Option<ManyThreads> {
    let count = || Cpu::parallelism(&plan.model.program, host.kernels(), MANY_THREADS, context);
    let found = (plan.placement.backend.info().kind == "cpu").then(count)?;
    Some(ManyThreads { barriers: found.barriers, narrow_loops: found.narrow_loops })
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

#[cfg(test)]
mod tests {
    use dewar_cpu::Kernels;

    use super::*;
    use crate::shapes::REAL;

    #[test]
    fn a_limit_is_the_best_median_and_not_the_best_moment() {
        assert_eq!(best_loop(&[vec![30.0, 35.0], vec![60.0, 36.0], vec![31.0, 20.0]]), 1);
    }

    #[test]
    fn one_row_has_work_for_sixteen_threads_at_the_real_shapes() {
        let folder = tempfile::tempdir().unwrap();
        let [dense, hybrid] = REAL.map(|shape| {
            let program = shape.sample().outline(folder.path()).unwrap().program;
            Cpu::parallelism(&program, Kernels::best(), MANY_THREADS, 8192)
        });
        // Two layers of QKV, storing, attention, output, gate and up, and down; and the head.
        assert_eq!(dense.barriers, 2 * 6 + 1);
        assert_eq!(Vec::from_iter(dense.narrow_loops), [("row-wise ops", 1)]);
        // Every layer has a router, two loops of experts, two for the shared one, and two for its mixer's linear layers.
        // Between those the delta rule takes two, and attention three.
        assert_eq!(hybrid.barriers, 4 * 7 + 3 * 2 + 3 + 1);
        // The only narrow loop that reads weights is the router's 256 outputs, with the shared expert's gate.
        let narrow = [("a linear layer", 8 + 1), ("row-wise ops", 1), ("storing keys", 2)];
        assert_eq!(Vec::from_iter(hybrid.narrow_loops), narrow);
    }
}
