//! The latency suite: what a few more rows add to a step, and the time from starting a server to its first token.

use std::io::{self, Write};
use std::time::Instant;

use anyhow::{Result, ensure};
use dewar_program::{PAGE_TOKENS, PageId, RecurrentSlot, Segment, Step};
use dewar_runtime::{Host, LoadPlan, Placement};
use serde::Serialize;

use crate::config::BenchConfig;
use crate::report::{Setting, median};
use crate::server::Server;

const ROWS: [usize; 5] = [1, 2, 4, 8, 16];
/// How often each is timed in a round.
const STEPS: usize = 8;

#[derive(Serialize)]
struct Rows {
    rows: usize,
    step_seconds: f64,
    over_one_row: f64,
}

#[derive(Serialize)]
pub struct Report {
    #[serde(flatten)]
    setting: Setting,
    prompt_tokens: usize,
    steps: Vec<Rows>,
    start_seconds: Option<f64>,
    peer_start_seconds: Option<f64>,
}

pub fn run(config: &BenchConfig, host: &Host, plan: &LoadPlan) -> Result<Report> {
    let prompt_tokens = config.prompt_tokens.unwrap_or(256);
    let context = prompt_tokens + ROWS[ROWS.len() - 1];
    ensure!(context <= plan.context(), "--prompt-tokens {prompt_tokens} does not fit the context");
    let steps = time_steps(plan, prompt_tokens, config.rounds)?;
    let context = plan.context().min(4096);
    let to_first_token = |start: &dyn Fn() -> Result<Server>| -> Result<f64> {
        let began = Instant::now();
        let server = start()?;
        server.complete(&[1], 1)?;
        Ok(began.elapsed().as_secs_f64())
    };
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for _ in 0..config.rounds {
        ours.push(to_first_token(&|| Server::dewar(config, host, context, false))?);
        if let Some(peer) = &config.peer {
            theirs.push(to_first_token(&|| Server::llama(peer, host, plan, [1, context], &[]))?);
        }
    }
    let [start_seconds, peer_start_seconds] = [ours, theirs].map(|times| median(times.into_iter()));
    Ok(Report { setting: Setting::new(host, plan), prompt_tokens, steps, start_seconds, peer_start_seconds })
}

/// The rows are a run of draft tokens after the prompt, and each gets logits.
fn time_steps(plan: &LoadPlan, prompt_tokens: usize, rounds: usize) -> Result<Vec<Rows>> {
    let Placement { backend, limits, memory, .. } = &plan.placement;
    let mut executor = backend.executor(&plan.model.program, *limits, memory.cache)?;
    let mut rng = fastrand::Rng::with_seed(0);
    let mut tokens = |count| -> Vec<u32> { (0..count).map(|_| rng.u32(..plan.model.vocab_size as u32)).collect() };
    let pages: Vec<_> = (0..prompt_tokens / PAGE_TOKENS + 2).map(PageId).collect();
    for (index, chunk) in tokens(prompt_tokens).chunks(256).enumerate() {
        executor.run(Step { segments: &[Segment::chain(chunk, 256 * index, &pages, RecurrentSlot(0), 0)] })?;
    }
    let mut times = ROWS.map(|_| Vec::new());
    for _ in 0..rounds * STEPS {
        for (rows, times) in ROWS.into_iter().zip(&mut times) {
            let (drafts, parents): (_, Vec<_>) = (tokens(rows), (0..rows).map(|row| row.saturating_sub(1)).collect());
            let began = Instant::now();
            executor
                .run(Step { segments: &[Segment::tree(&drafts, &parents, prompt_tokens, &pages, RecurrentSlot(0))] })?;
            times.push(began.elapsed().as_secs_f64());
        }
    }
    let times = times.map(|times| median(times.into_iter()).unwrap_or_default());
    let describe = |(rows, step_seconds)| Rows { rows, step_seconds, over_one_row: step_seconds / times[0] };
    Ok(ROWS.into_iter().zip(times).map(describe).collect())
}

impl Report {
    pub fn print(&self, out: &mut impl Write) -> io::Result<()> {
        writeln!(out, "{}, after {} tokens\n", self.setting, self.prompt_tokens)?;
        for Rows { rows, step_seconds, over_one_row } in &self.steps {
            writeln!(out, "A step of {rows:2} {:8.1} ms   {over_one_row:.2}x one row", 1e3 * step_seconds)?;
        }
        for (name, seconds) in [("Dewar", self.start_seconds), ("llama-server", self.peer_start_seconds)] {
            seconds.map_or(Ok(()), |seconds| writeln!(out, "From start to first token, {name}: {seconds:.2} s"))?;
        }
        Ok(())
    }
}
