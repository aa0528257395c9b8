//! `dewar bench`: each round measures Dewar, the machine's limits and the peer in turn, so that all meet the same noise.

mod machine;
mod peer;
mod report;

use anyhow::{Result, bail, ensure};
use dewar_cpu::{Kernels, Limits};
use dewar_engine::{Engine, Event, Request};

use crate::cli::BenchArgs;
use crate::load::Opened;
use peer::Peer;
use report::{Report, Round, Speeds, Work};

pub fn bench(args: &BenchArgs) -> Result<()> {
    let opened = Opened::new(&args.model)?;
    let (prompt_tokens, decode_tokens, threads) = (args.prompt_tokens, args.decode_tokens, opened.threads);
    let context = opened.capacity.context;
    ensure!(
        prompt_tokens + decode_tokens < context,
        "--prompt-tokens {prompt_tokens} and --decode-tokens {decode_tokens} do not fit the context of {context}"
    );
    let peer = args.peer.as_deref().map(|folder| Peer::new(folder, &opened.path, threads)).transpose()?;
    let work = Work {
        model: opened.name.clone(),
        cpu: machine::cpu_name(),
        device: opened.device_name(),
        threads,
        prompt_tokens,
        decode_tokens,
        file_bytes: opened.stored_bytes,
        prefill_macs: opened.model.program.prefill_macs(prompt_tokens),
        decode_bytes: opened.model.program.decode_bytes(prompt_tokens + decode_tokens / 2),
    };
    let service = opened.start()?;

    // The warm-up does all that a round does, and comes before the limits' own memory is allocated.
    measure(&*service.engine, &work, 0)?;
    let peak_memory = machine::peak_memory();
    let mut limits = Limits::new(Kernels::best(), threads)?;
    let mut rounds = Vec::new();
    for round in 1..=args.rounds {
        eprintln!("Round {round} of {}", args.rounds);
        rounds.push(Round {
            int8_peak: limits.int8_peak(),
            dewar: measure(&*service.engine, &work, round)?,
            read_bandwidth: limits.read_bandwidth(),
            peer: peer.as_ref().map(|peer| peer.measure(&work)).transpose()?,
        });
    }
    Ok(Report::new(work, peak_memory, rounds).print(args.json)?)
}

/// Random tokens, as the peer uses. Each round has its own, so nothing can be reused.
fn measure(engine: &dyn Engine, work: &Work, round: usize) -> Result<Speeds> {
    let mut rng = fastrand::Rng::with_seed(round as u64);
    let prompt = (0..work.prompt_tokens).map(|_| rng.u32(..engine.capacity().vocab_size as u32)).collect();
    // The first token comes with the prefill.
    let request = Request { prompt, max_tokens: work.decode_tokens + 1, ..Request::default() };
    let mut speeds = Speeds::default();
    for event in dewar_engine::events(engine, request)? {
        match event {
            Event::Prefilled { elapsed, .. } => speeds.prefill = work.prompt_tokens as f64 / elapsed.as_secs_f64(),
            Event::Token { elapsed, .. } => speeds.decode = work.decode_tokens as f64 / elapsed.as_secs_f64(),
            Event::Finished(_) => {}
            Event::Failed(failure) => bail!(failure),
        }
    }
    Ok(speeds)
}
