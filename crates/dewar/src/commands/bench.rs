//! `dewar bench`

use anyhow::{Result, ensure};
use dewar_bench::{BenchConfig, Suite};
use dewar_runtime::{Draft, ModelConfig};

use crate::args::{BenchArgs, draft_value};
use crate::ui::progress::planner;
use crate::ui::wording;

pub fn bench(args: &BenchArgs) -> Result<()> {
    let BenchArgs { suite, prompt_tokens, decode_tokens, rounds, json, .. } = *args;
    ensure!(args.runs.is_none() || suite == Suite::Agent, "--runs is only for --suite agent");
    let draft = if matches!(suite, Suite::Drafting | Suite::Agent) { args.model.draft.clone() } else { Draft::Off };
    let host = args.model.host()?;
    let plan = planner(&host).fetch(&ModelConfig { draft, ..args.model.config() }).map_err(wording::error)?;
    let config = BenchConfig {
        suite,
        prompt_tokens,
        decode_tokens,
        rounds,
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
