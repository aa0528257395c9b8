//! The drafting suite: agent-like prompts, each answered in turn without drafting, with it, and by the peer.

use std::io::{self, Write};
use std::path::Path;

use anyhow::{Result, ensure};
use dewar_runtime::{Host, LoadPlan};
use serde::Serialize;
use serde_json::json;

use crate::config::BenchConfig;
use crate::report::Setting;
use crate::server::{Answer, Server};

pub const EDIT_PROMPTS: &str = include_str!("prompts/edit.txt");
/// Each kind of work, its temperature, and its prompts.
const WORK: [(&str, f64, &str); 5] = [
    ("Edit", 0.0, EDIT_PROMPTS),
    ("Edit at 0.7", 0.7, EDIT_PROMPTS),
    ("New code", 0.0, include_str!("prompts/code.txt")),
    ("Prose", 0.0, include_str!("prompts/prose.txt")),
    ("JSON", 0.0, include_str!("prompts/json.txt")),
];
/// llama-server's drafters that need no second model. The fastest of all that are tried counts.
const PEER_DRAFTERS: [&str; 2] = ["ngram-simple", "ngram-mod"];
const PEER_CONTEXT: usize = 1024;

/// Sums over replies. A reply's first token comes with its prompt, and is left out.
#[derive(Clone, Copy, Default, Serialize)]
struct Totals {
    tokens: f64,
    seconds: f64,
    checked: f64,
    accepted: f64,
}

impl Totals {
    fn add(&mut self, answer: &Answer) -> Result<()> {
        self.tokens += answer.timing("predicted_n")? - 1.0;
        self.seconds += answer.timing("predicted_ms")? / 1e3;
        // The peer leaves these out when it has drafted nothing.
        self.checked += answer.timing("draft_n").unwrap_or(0.0);
        self.accepted += answer.timing("draft_n_accepted").unwrap_or(0.0);
        Ok(())
    }

    fn speed(&self) -> f64 {
        self.tokens / self.seconds
    }
}

#[derive(Serialize)]
struct Row {
    work: &'static str,
    plain: Totals,
    drafted: Totals,
    peer: Option<Totals>,
}

#[derive(Serialize)]
pub struct Report {
    #[serde(flatten)]
    setting: Setting,
    rounds: usize,
    rows: Vec<Row>,
}

pub fn run(config: &BenchConfig, host: &Host, plan: &LoadPlan) -> Result<Report> {
    let (max_tokens, mut rows) = (config.decode_tokens.unwrap_or(160), Vec::new());
    let mut peer_flags = PEER_DRAFTERS.map(|drafter| vec!["--spec-type", drafter]).to_vec();
    let small_model = config.peer_draft.as_deref().map(Path::to_string_lossy);
    peer_flags.extend(small_model.as_deref().map(|file| vec!["--spec-type", "draft-simple", "--model-draft", file]));
    for (work, temperature, prompts) in WORK {
        tracing::info!("{work}");
        let mut totals = [Totals::default(); 3 + PEER_DRAFTERS.len()];
        for round in 0..config.rounds {
            // New servers, since drafters remember earlier replies.
            let mut servers = vec![
                Server::dewar(config, host, plan.context(), false)?,
                Server::dewar(config, host, plan.context(), true)?,
            ];
            for (peer, flags) in config.peer.iter().flat_map(|peer| peer_flags.iter().map(move |flags| (peer, flags))) {
                servers.push(Server::llama(peer, host, plan, [1, PEER_CONTEXT + max_tokens], flags)?);
            }
            for prompt in prompts.split("\n---\n") {
                let messages = json!([{"role": "user", "content": prompt.trim_end()}]);
                let body = json!({
                    "messages": messages, "max_tokens": max_tokens, "seed": round,
                    "temperature": temperature, "top_k": 0, "top_p": 1, "min_p": 0,
                });
                let answers = servers
                    .iter()
                    .map(|server| server.post("/v1/chat/completions", &body))
                    .collect::<Result<Vec<_>>>()?;
                ensure!(answers[0].body["choices"] == answers[1].body["choices"], "drafting changed a reply");
                totals.iter_mut().zip(&answers).try_for_each(|(totals, answer)| totals.add(answer))?;
            }
        }
        let [plain, drafted, peers @ ..] = totals;
        let peer = peers.into_iter().filter(|peer| peer.tokens > 0.0).max_by(|a, b| a.speed().total_cmp(&b.speed()));
        rows.push(Row { work, plain, drafted, peer });
    }
    Ok(Report { setting: Setting::new(host, plan), rounds: config.rounds, rows })
}

impl Report {
    pub fn print(&self, out: &mut impl Write) -> io::Result<()> {
        writeln!(out, "{}, {} rounds, in tok/s\n", self.setting, self.rounds)?;
        writeln!(out, "              Plain  Drafted    Gain  Accepted  Tokens a step")?;
        for Row { work, plain, drafted, peer } in &self.rows {
            let (speed, accepted) = (drafted.speed(), 100.0 * drafted.accepted / drafted.checked.max(1.0));
            let per_step = drafted.tokens / (drafted.tokens - drafted.accepted).max(1.0);
            write!(
                out,
                "{work:12} {:6.1} {speed:8.1} {:6.2}x {accepted:8.0}% {per_step:14.2}",
                plain.speed(),
                speed / plain.speed()
            )?;
            if let Some(peer) = peer {
                write!(out, "   {:.2}x llama-server ({:.1})", speed / peer.speed(), peer.speed())?;
            }
            writeln!(out)?;
        }
        Ok(())
    }
}
