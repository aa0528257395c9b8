//! `dewar bench`

use std::time::Duration;

use anyhow::{Result, ensure};
use dewar_bench::{BenchConfig, Suite, gpu};
use dewar_runtime::{Device, Draft, ModelConfig};

use crate::args::{BenchArgs, Measured, draft_value};
use crate::ui::progress::planner;
use crate::ui::wording;

const ROUNDS: usize = 3;
const SHORT_ROUNDS: usize = 5;

pub fn bench(args: &BenchArgs) -> Result<()> {
    let BenchArgs { prompt_tokens, decode_tokens, rounds, json, .. } = *args;
    ensure!(args.runs.is_none() || args.suite == Measured::Model(Suite::Agent), "--runs is only for --suite agent");
    let Measured::Model(suite) = args.suite else { return gpu_report(args) };
    ensure!(
        args.stage.is_none() && args.report.is_none() && args.time_limit.is_none(),
        "--stage, --report and --time-limit are only for --suite gpu"
    );
    let draft = if matches!(suite, Suite::Drafting | Suite::Agent) { args.model.draft.clone() } else { Draft::Off };
    let host = args.model.host()?;
    let plan = planner(&host).fetch(&ModelConfig { draft, ..args.model.config() }).map_err(wording::error)?;
    plan.check_generates().map_err(wording::error)?;
    let has_short_rounds = suite == Suite::Speed && prompt_tokens.is_none_or(|tokens| tokens < 4096);
    let config = BenchConfig {
        suite,
        prompt_tokens,
        decode_tokens,
        rounds: rounds.unwrap_or(if has_short_rounds { SHORT_ROUNDS } else { ROUNDS }),
        json,
        peer: args.peer.clone(),
        peer_ik: args.peer_ik.clone(),
        peer_draft: args.peer_draft.clone(),
        runs: args.runs.clone(),
        server_arguments: args.model.for_plan(&plan, host.threads()),
        // The servers have homes of their own, so a drafter is given as the file that was found for it.
        draft: plan.drafters.named_file().map_or_else(|| draft_value(&args.model.draft), Into::into),
    };
    dewar_bench::run(&config, &host, plan, &mut std::io::stdout())
}

fn gpu_report(args: &BenchArgs) -> Result<()> {
    let has_own_work = args.model.model.is_some() || args.prompt_tokens.or(args.decode_tokens).is_some();
    ensure!(!has_own_work, "--suite gpu has its own models and lengths; --device gpu runs another suite on yours");
    ensure!(args.peer_ik.is_none() && args.peer_draft.is_none(), "--suite gpu takes no other peer than --peer");
    ensure!(matches!(args.model.device, Device::Auto | Device::Gpu), "--suite gpu needs --device gpu or auto");
    let host = args.model.host()?;
    let config = gpu::Config {
        stage: args.stage,
        report: args.report.clone().unwrap_or_else(|| "dewar-gpu-report.jsonl".into()),
        time_limit: Duration::from_secs(args.time_limit.unwrap_or(450) as u64),
        rounds: args.rounds.unwrap_or(ROUNDS),
        peer: args.peer.clone(),
        json: args.json,
        host_arguments: args.model.on_device(Device::Gpu, host.threads()),
    };
    match &args.item {
        Some(item) => gpu::run_item(&config, &host, item),
        None => gpu::report(&config, &host, &mut std::io::stdout()),
    }
}
