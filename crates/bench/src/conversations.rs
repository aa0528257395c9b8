//! The conversations suite: what an agent does to a server. Times are the client's own.

use std::io::{self, Write};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use dewar_runtime::{Host, LoadPlan};
use fastrand::Rng;
use serde::Serialize;
use serde_json::{Value, json};

use crate::config::BenchConfig;
use crate::report::{Setting, median};
use crate::server::{Answer, Server};

const STREAMS: usize = 4;
const REPLY_TOKENS: usize = 16;
/// Room for the turns after the long prompt.
const LATER_TOKENS: usize = 512;
const WORDS: &str = "the a river engine garden letter bread lamp winter road station answer question window number boat \
                     morning keeper weather counted opened wrote small long under beside before and of to";

#[derive(Clone, Copy, Serialize)]
struct Figures {
    /// Reply tokens a second.
    one_stream: f64,
    four_streams: f64,
    /// Seconds to the first token.
    cold: f64,
    from_memory: f64,
    from_disk: f64,
    /// The share of a second conversation's prompt that was not read again.
    system_reused: f64,
}

impl Figures {
    fn median(rounds: &[Self]) -> Option<Self> {
        let of = |figure: fn(&Self) -> f64| median(rounds.iter().map(figure));
        Some(Self {
            one_stream: of(|round| round.one_stream)?,
            four_streams: of(|round| round.four_streams)?,
            cold: of(|round| round.cold)?,
            from_memory: of(|round| round.from_memory)?,
            from_disk: of(|round| round.from_disk)?,
            system_reused: of(|round| round.system_reused)?,
        })
    }

    fn cells(&self) -> [String; 6] {
        let of_cold = |seconds: f64| format!("{seconds:.3} s ({:.1}% of cold)", 100.0 * seconds / self.cold);
        [
            format!("{:.1} tok/s", self.one_stream),
            format!("{:.1} tok/s ({:.2}x one)", self.four_streams, self.four_streams / self.one_stream),
            format!("{:.2} s", self.cold),
            of_cold(self.from_memory),
            of_cold(self.from_disk),
            format!("{:.1}%", 100.0 * self.system_reused),
        ]
    }
}

#[derive(Serialize)]
pub struct Report {
    #[serde(flatten)]
    setting: Setting,
    prompt_tokens: usize,
    rounds: usize,
    dewar: Option<Figures>,
    peer: Option<Figures>,
}

pub fn run(config: &BenchConfig, host: &Host, plan: &LoadPlan) -> Result<Report> {
    let prompt_tokens = config.prompt_tokens.unwrap_or(4096);
    let decode_tokens = config.decode_tokens.unwrap_or(64);
    let (needed, context) = (prompt_tokens.max(decode_tokens) + LATER_TOKENS, plan.context());
    ensure!(needed <= context, "--prompt-tokens {prompt_tokens} needs a context of {needed}, and there is {context}");
    let mut figures = [Vec::new(), Vec::new()];
    for round in 1..=config.rounds {
        tracing::info!("Round {round} of {}", config.rounds);
        let mut servers = vec![Server::dewar(config, host, plan.context(), false)?];
        servers.extend(
            config.peer.as_deref().map(|peer| Server::llama(peer, host, plan, [STREAMS, needed], &[])).transpose()?,
        );
        let system = text_of_length(&servers[0], prompt_tokens, round as u64)?;
        // Case by case, so that the two servers' figures are close in time.
        let alone = servers.iter().map(|server| streams(server, 1, decode_tokens)).collect::<Result<Vec<_>>>()?;
        let together =
            servers.iter().map(|server| streams(server, STREAMS, decode_tokens)).collect::<Result<Vec<_>>>()?;
        for (index, server) in servers.iter_mut().enumerate() {
            figures[index].push(converse(server, &system, [alone[index], together[index]])?);
        }
    }
    let [dewar, peer] = figures.map(|rounds| Figures::median(&rounds));
    Ok(Report { setting: Setting::new(host, plan), prompt_tokens, rounds: config.rounds, dewar, peer })
}

/// Reply tokens a second over all streams, from the first request to the last reply, after one warm-up.
fn streams(server: &Server, count: usize, tokens: usize) -> Result<f64> {
    let burst = |first_token: u32, tokens: usize| {
        let began = Instant::now();
        let generated = std::thread::scope(|scope| {
            let ask = |stream| {
                scope.spawn(move || server.complete(&[first_token + stream, 70, 71, 72], tokens)?.timing("predicted_n"))
            };
            let asked: Vec<_> = (0..count as u32).map(ask).collect();
            asked.into_iter().map(|thread| thread.join().expect("a request does not panic")).sum::<Result<f64>>()
        });
        Ok(generated? / began.elapsed().as_secs_f64())
    };
    burst(40, 2).and_then(|_: f64| burst(50 + 4 * count as u32, tokens))
}

fn converse(server: &mut Server, system: &str, [one_stream, four_streams]: [f64; 2]) -> Result<Figures> {
    let message = |role: &str, content: &str| json!({"role": role, "content": content});
    let ask = |server: &Server, messages: &[Value], tokens: usize| {
        let body =
            json!({"messages": messages, "max_tokens": tokens, "temperature": 0, "ignore_eos": true, "id_slot": 0});
        server.post("/v1/chat/completions", &body)
    };
    // A request for one token ends with that token. The same request then gives the reply to follow up.
    let turn = |server: &Server, messages: &mut Vec<Value>, question: &str| -> Result<f64> {
        messages.push(message("user", question));
        let seconds = ask(server, messages, 1)?.seconds;
        let Answer { body, .. } = ask(server, messages, REPLY_TOKENS)?;
        messages.push(message("assistant", body["choices"][0]["message"]["content"].as_str().unwrap_or_default()));
        Ok(seconds)
    };
    let mut messages = vec![message("system", system)];
    let cold = turn(server, &mut messages, "What is this text about?")?;
    let from_memory = turn(server, &mut messages, "Which of its words comes up most often?")?;
    let from_disk = server.restart()? + turn(server, &mut messages, "And which of them comes up least often?")?;
    let second = ask(server, &[message("system", system), message("user", "Give this list a title.")], 1)?;
    let system_reused = second.timing("cache_n")? / (second.timing("cache_n")? + second.timing("prompt_n")?);
    Ok(Figures { one_stream, four_streams, cold, from_memory, from_disk, system_reused })
}

/// The most random words that make no more than `tokens` tokens.
fn text_of_length(server: &Server, tokens: usize, seed: u64) -> Result<String> {
    let (mut rng, choices) = (Rng::with_seed(seed), WORDS.split_whitespace().collect::<Vec<_>>());
    let words: Vec<&str> = (0..tokens).map(|_| choices[rng.usize(..choices.len())]).collect();
    let (mut fitting, mut too_many) = (0, words.len() + 1);
    while too_many - fitting > 1 {
        let count = (fitting + too_many) / 2;
        let Answer { body, .. } = server.post("/tokenize", &json!({"content": words[..count].join(" ")}))?;
        *if body["tokens"].as_array().context("no tokens")?.len() <= tokens { &mut fitting } else { &mut too_many } =
            count;
    }
    Ok(words[..fitting].join(" "))
}

impl Report {
    pub fn print(&self, out: &mut impl Write) -> io::Result<()> {
        const CASES: [&str; 6] = [
            "Decode, one stream",
            "Decode, four streams together",
            "First token, cold",
            "First token of a follow-up",
            "The same after a restart",
            "Reused by a second conversation",
        ];
        writeln!(
            out,
            "{}, a system text of {} tokens, median of {} rounds\n",
            self.setting, self.prompt_tokens, self.rounds
        )?;
        let [ours, theirs] =
            [self.dewar, self.peer].map(|figures| figures.map(|figures| figures.cells()).unwrap_or_default());
        let heading = format!("{:33} {:28} {}", "", "Dewar", if self.peer.is_some() { "llama-server" } else { "" });
        let rows = (0..CASES.len()).map(|row| format!("{:33} {:28} {}", CASES[row], ours[row], theirs[row]));
        [heading].into_iter().chain(rows).try_for_each(|line| writeln!(out, "{}", line.trim_end()))
    }
}
