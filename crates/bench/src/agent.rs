//! The agent suite: recorded runs, replayed turn by turn. Times are the client's own.
//!
//! Dewar gets each request as the agent sent it, and replies with as many tokens as were recorded. The peer gets
//! Dewar's prompt as tokens, and a grammar that holds it to Dewar's reply. So both read, write and cache the very same
//! tokens.

use std::io::{self, Write};

use anyhow::{Context, Result, ensure};
use dewar_runtime::{Host, LoadPlan};
use serde::Serialize;
use serde_json::{Value, json};

use crate::config::BenchConfig;
use crate::recording::{self, Run, Turn};
use crate::report::{Setting, median};
use crate::server::{Answer, Server};

/// llama-server as it comes, and with its best drafter that needs no second model.
const PEER_MODES: [(&str, &[&str]); 2] =
    [("llama-server", &[]), ("llama-server, ngram-mod", &["--spec-type", "ngram-mod"])];

/// One turn's tokens, as Dewar made them.
struct Exchange {
    prompt: Vec<u32>,
    reply: Vec<u32>,
    /// How much of the prompt a server has read before, and how much it has read or written.
    seen: usize,
    known: usize,
}

#[derive(Clone, Copy, Default, Serialize)]
struct Totals {
    seconds: f64,
    prompt_seconds: f64,
    reply_seconds: f64,
    read_tokens: usize,
    /// Of those: tokens of an earlier prompt that the client did not change, and of a reply that it sent back.
    read_twice: usize,
    replies_read_again: usize,
    reply_tokens: usize,
}

impl Totals {
    fn add(&mut self, exchange: &Exchange, answer: &Answer) -> Result<()> {
        let cached = answer.timing("cache_n")? as usize;
        self.seconds += answer.seconds;
        self.prompt_seconds += answer.timing("prompt_ms")? / 1e3;
        self.reply_seconds += answer.timing("predicted_ms")? / 1e3;
        self.read_tokens += answer.timing("prompt_n")? as usize;
        self.read_twice += exchange.seen.saturating_sub(cached);
        self.replies_read_again += exchange.known.saturating_sub(cached.max(exchange.seen));
        self.reply_tokens += answer.timing("predicted_n")? as usize;
        Ok(())
    }
}

#[derive(Serialize)]
struct Row {
    server: &'static str,
    #[serde(flatten)]
    totals: Totals,
}

#[derive(Serialize)]
pub struct Report {
    #[serde(flatten)]
    setting: Setting,
    runs: usize,
    turns: usize,
    rounds: usize,
    /// Dewar's comes first.
    rows: Vec<Row>,
    /// Dewar with `--draft off`.
    undrafted: Totals,
}

pub fn run(config: &BenchConfig, host: &Host, plan: &LoadPlan) -> Result<Report> {
    let runs = config.runs.as_deref().map_or_else(|| Ok(recording::built_in()), recording::read)?;
    let mut rounds = Vec::new();
    for round in 1..=config.rounds {
        tracing::info!("Round {round} of {}", config.rounds);
        rounds.push(replay(config, host, plan, &runs)?);
    }
    let typical = |index: usize| {
        let of = |time: fn(&Totals) -> f64| median(rounds.iter().map(|round| time(&round[index]))).unwrap_or(0.0);
        Totals {
            seconds: of(|totals| totals.seconds),
            prompt_seconds: of(|totals| totals.prompt_seconds),
            reply_seconds: of(|totals| totals.reply_seconds),
            ..rounds[0][index]
        }
    };
    let names = ["Dewar"].into_iter().chain(PEER_MODES.map(|(name, _)| name)).take(rounds[0].len() - 1);
    let rows = names.enumerate().map(|(index, server)| Row { server, totals: typical(index) });
    let turns = runs.iter().map(|run| run.turns.len()).sum();
    Ok(Report {
        setting: Setting::new(host, plan),
        runs: runs.len(),
        turns,
        rounds: config.rounds,
        rows: rows.collect(),
        undrafted: typical(rounds[0].len() - 1),
    })
}

/// From cold servers. They take turns run by run, so that all meet the same noise. The totals are Dewar's, the
/// peers', and Dewar's without drafting.
fn replay(config: &BenchConfig, host: &Host, plan: &LoadPlan, runs: &[Run]) -> Result<Vec<Totals>> {
    let dewar = Server::dewar(config, host, plan.context(), true)?;
    let undrafted = Server::dewar(config, host, plan.context(), false)?;
    // The peer sets its whole cache aside at once, so it gets no more than the longest turn needs.
    let context = longest_turn(&dewar, runs)?;
    let start = |folder| PEER_MODES.map(|(_, flags)| Server::llama(folder, host, plan, [1, context], flags));
    let peers = config.peer.as_deref().into_iter().flat_map(start).collect::<Result<Vec<_>>>()?;
    let end_tokens = peers.first().map(end_tokens).transpose()?.unwrap_or_default();
    let (mut totals, mut exchanges) = (vec![Totals::default(); 2 + peers.len()], Vec::new());
    for run in runs {
        let first = exchanges.len();
        for (index, turn) in run.turns.iter().enumerate() {
            let answer = dewar.post(recording::ROUTE, &request(turn)).with_context(|| run.task.clone())?;
            let extends_last = index > 0 && turn.extends(&run.turns[index - 1]);
            let exchange = Exchange::new(&answer.body, &exchanges, extends_last)?;
            totals[0].add(&exchange, &answer)?;
            let plain = undrafted.post(recording::ROUTE, &request(turn))?;
            ensure!(token_ids(&plain.body["choices"][0]["token_ids"])? == exchange.reply, "drafting changed a reply");
            totals[1 + peers.len()].add(&exchange, &plain)?;
            exchanges.push(exchange);
        }
        for (peer, totals) in peers.iter().zip(&mut totals[1..]) {
            for exchange in &exchanges[first..] {
                totals.add(exchange, &exchange.repeat_on(peer, &end_tokens)?)?;
            }
        }
    }
    Ok(totals)
}

fn request(turn: &Turn) -> Value {
    let mut body = turn.request.clone();
    body.retain(|key, _| !["stream", "stream_options", "max_completion_tokens", "stop", "n"].contains(&key.as_str()));
    body.entry("seed").or_insert(json!(1));
    let fixed =
        [("max_tokens", json!(turn.reply_tokens)), ("ignore_eos", json!(true)), ("return_token_ids", json!(true))];
    body.extend(fixed.map(|(key, value)| (key.into(), value)));
    body.into()
}

fn longest_turn(dewar: &Server, runs: &[Run]) -> Result<usize> {
    /// For draft tokens beyond a reply's end.
    const SPARE_TOKENS: usize = 256;
    runs.iter().flat_map(|run| &run.turns).try_fold(0, |longest: usize, turn| {
        let prompt = dewar.post("/apply-template", &request(turn))?.body["prompt"].take();
        let tokens = token_ids(&dewar.post("/tokenize", &json!({"content": prompt}))?.body["tokens"])?;
        Ok(longest.max(tokens.len() + turn.reply_tokens.unwrap_or(0) + SPARE_TOKENS))
    })
}

fn token_ids(list: &Value) -> Result<Vec<u32>> {
    serde_json::from_value(list.clone()).context("a reply has no token ids")
}

impl Exchange {
    fn new(body: &Value, earlier: &[Self], extends_last: bool) -> Result<Self> {
        let (prompt, reply) = (token_ids(&body["prompt_token_ids"])?, token_ids(&body["choices"][0]["token_ids"])?);
        let shared =
            |other: &Self| prompt.iter().zip(&other.prompt).take_while(|(ours, theirs)| ours == theirs).count();
        // What the client has left alone counts even if the template has moved it.
        let extended = earlier.last().filter(|_| extends_last);
        let seen = earlier.iter().map(shared).chain(extended.map(|last| last.prompt.len())).max().unwrap_or(0);
        // A reply's last token has not been through the model.
        let written = extended.map_or(0, |last| last.prompt.len() + last.reply.len().saturating_sub(1));
        // A prompt's last token is always read, for its logits.
        let most = prompt.len().saturating_sub(1);
        Ok(Self { seen: seen.min(most), known: seen.max(written).min(most), prompt, reply })
    }

    fn repeat_on(&self, peer: &Server, end_tokens: &[u32]) -> Result<Answer> {
        // No rule can ask for an end token, so any other stands in for one.
        let not = |token| if end_tokens.contains(token) { "!" } else { "" };
        let rule: String = self.reply.iter().map(|token| format!(" {}<[{token}]>", not(token))).collect();
        let body = json!({
            "prompt": self.prompt, "n_predict": self.reply.len(), "temperature": 0, "ignore_eos": true,
            "grammar": format!("root ::={rule}"), "return_tokens": true,
        });
        let answer = peer.post("/completion", &body)?;
        let written = token_ids(&answer.body["tokens"])?;
        let agrees = |(ours, theirs): (&u32, &u32)| ours == theirs || end_tokens.contains(ours);
        ensure!(
            written.len() == self.reply.len() && self.reply.iter().zip(&written).all(agrees),
            "llama-server did not keep to the reply that it was given"
        );
        Ok(answer)
    }
}

/// llama-server lists them among the biases by which it obeys `ignore_eos`.
fn end_tokens(peer: &Server) -> Result<Vec<u32>> {
    let answer = peer.post("/completion", &json!({"prompt": [1], "n_predict": 1, "ignore_eos": true}))?;
    let biases = answer.body["generation_settings"]["logit_bias"].as_array().into_iter().flatten();
    token_ids(&biases.map(|bias| bias["token"].clone()).collect())
}

impl Report {
    pub fn print(&self, out: &mut impl Write) -> io::Result<()> {
        let Self { setting, runs, turns, rounds, rows, undrafted } = self;
        writeln!(out, "{setting}, {runs} runs of {turns} turns in all, median of {rounds} rounds\n")?;
        writeln!(out, "{:24}{:>9}{:>9}{:>9}     Read  Twice  Replies read  Written", "", "Time", "Prompts", "Replies")?;
        for (index, Row { server, totals }) in rows.iter().enumerate() {
            let Totals { seconds, prompt_seconds, reply_seconds, read_tokens, read_twice, .. } = totals;
            write!(out, "{server:24}{seconds:7.1} s{prompt_seconds:7.1} s{reply_seconds:7.1} s{read_tokens:9}")?;
            write!(out, "{read_twice:7}{:14}{:9}", totals.replies_read_again, totals.reply_tokens)?;
            if index > 0 {
                write!(out, "   Dewar takes {:.2} of this", rows[0].totals.seconds / seconds)?;
            }
            writeln!(out)?;
        }
        let (seconds, gain) = (undrafted.reply_seconds, undrafted.reply_seconds / rows[0].totals.reply_seconds);
        writeln!(
            out,
            "\nWith --draft off, Dewar's replies take {seconds:.1} s, so drafting makes them {gain:.2}x as fast"
        )
    }
}
