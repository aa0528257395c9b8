//! The endurance suite: 1,000 turns of one length. Each is a new conversation after a shared start, so the last
//! tenth runs with ten times as many behind it as the first.

use std::io::{self, Write};

use anyhow::{Result, ensure};
use dewar_runtime::{Host, LoadPlan, machine};
use serde::Serialize;

use crate::config::BenchConfig;
use crate::report::{Setting, median};
use crate::server::Server;

const TURNS: usize = 1000;
const NEW_TOKENS: usize = 32;
const REPLY_TOKENS: usize = 9;

/// Medians over a tenth of the turns, and the memory after them.
#[derive(Serialize)]
struct Tenth {
    turns: usize,
    turn_ms: Option<f64>,
    token_ms: Option<f64>,
    resident_bytes: Option<u64>,
}

#[derive(Serialize)]
pub struct Report {
    #[serde(flatten)]
    setting: Setting,
    prompt_tokens: usize,
    tenths: Vec<Tenth>,
}

pub fn run(config: &BenchConfig, host: &Host, plan: &LoadPlan) -> Result<Report> {
    ensure!(config.peer.is_none(), "--peer has no part in the endurance suite");
    let (server, prompt_tokens) =
        (Server::dewar(config, host, plan.context(), false)?, config.prompt_tokens.unwrap_or(256));
    let mut rng = fastrand::Rng::with_seed(0);
    let mut draw = |tokens: &mut [u32]| tokens.fill_with(|| rng.u32(..plan.model.vocab_size as u32));
    let (mut prompt, mut tenths) = (vec![0; prompt_tokens], Vec::new());
    draw(&mut prompt);
    for tenth in 1..=10 {
        let mut times = Vec::new();
        for _ in 0..TURNS / 10 {
            draw(&mut prompt[prompt_tokens.saturating_sub(NEW_TOKENS)..]);
            let answer = server.complete(&prompt, REPLY_TOKENS)?;
            times.push([1e3 * answer.seconds, answer.timing("predicted_ms")? / (REPLY_TOKENS - 1) as f64]);
        }
        let [turn_ms, token_ms] = [0, 1].map(|which| median(times.iter().map(|times| times[which])));
        let resident_bytes = server.process().and_then(machine::resident_memory);
        tenths.push(Tenth { turns: tenth * TURNS / 10, turn_ms, token_ms, resident_bytes });
    }
    Ok(Report { setting: Setting::new(host, plan), prompt_tokens, tenths })
}

impl Report {
    pub fn print(&self, out: &mut impl Write) -> io::Result<()> {
        writeln!(
            out,
            "{}, prompts of {} tokens\n\nTurns   ms a turn   ms a token  Resident MiB",
            self.setting, self.prompt_tokens
        )?;
        self.tenths.iter().try_for_each(|Tenth { turns, turn_ms, token_ms, resident_bytes }| {
            let [turn_ms, token_ms] = [turn_ms, token_ms].map(|time| time.unwrap_or_default());
            writeln!(out, "{turns:5} {turn_ms:11.1} {token_ms:12.2} {:13}", resident_bytes.unwrap_or(0) >> 20)
        })
    }
}
