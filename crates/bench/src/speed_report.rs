//! What the speed suite prints.

use std::io::{self, Write};

use serde::Serialize;

use crate::report::{Setting, median};

#[derive(Serialize)]
pub struct Work {
    #[serde(flatten)]
    pub setting: Setting,
    pub prompt_tokens: usize,
    pub decode_tokens: usize,
    pub file_bytes: usize,
    /// The multiply-adds that the whole prompt needs.
    pub prefill_macs: usize,
    /// The bytes that each decoded token must read.
    pub decode_bytes: usize,
    pub gpu: Option<GpuWork>,
}

/// What a GPU is given to do for each decoded token.
#[derive(Serialize)]
pub struct GpuWork {
    pub dispatches: usize,
    pub least_dispatches: usize,
    pub bytes_read: usize,
}

/// Tokens a second.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Speeds {
    pub prefill: f64,
    pub decode: f64,
}

#[derive(Serialize)]
pub struct Round {
    pub dewar: Speeds,
    pub peer: Option<Speeds>,
    pub ik: Option<Speeds>,
    /// Multiply-adds a second.
    pub int8_peak: f64,
    /// Bytes a second.
    pub read_bandwidth: f64,
}

#[derive(Serialize)]
struct Phase {
    tokens_per_second: f64,
    /// The limits are the CPU's, so a GPU has none.
    share_of_limit: Option<f64>,
    peer_tokens_per_second: Option<f64>,
    over_peer: Option<f64>,
    ik_tokens_per_second: Option<f64>,
    over_ik: Option<f64>,
}

#[derive(Serialize)]
pub struct Report {
    #[serde(flatten)]
    work: Work,
    prefill: Phase,
    decode: Phase,
    int8_peak: f64,
    read_bandwidth: f64,
    peak_memory_bytes: Option<usize>,
    rounds: Vec<Round>,
}

impl Report {
    /// Speeds are the rounds' medians, and limits their best.
    pub fn new(work: Work, peak_memory_bytes: Option<usize>, rounds: Vec<Round>) -> Self {
        let best = |limit: fn(&Round) -> f64| rounds.iter().map(limit).fold(0.0, f64::max);
        let (int8_peak, read_bandwidth) = (best(|round| round.int8_peak), best(|round| round.read_bandwidth));
        let phase = |speed: fn(Speeds) -> f64, most_tokens_per_second: f64| {
            let ours = median(rounds.iter().map(|round| speed(round.dewar))).unwrap_or_default();
            let theirs = median(rounds.iter().filter_map(|round| round.peer.map(speed)));
            let iks = median(rounds.iter().filter_map(|round| round.ik.map(speed)));
            Phase {
                ik_tokens_per_second: iks,
                over_ik: iks.map(|theirs| ours / theirs),
                tokens_per_second: ours,
                share_of_limit: work.gpu.is_none().then_some(ours / most_tokens_per_second),
                peer_tokens_per_second: theirs,
                over_peer: theirs.map(|theirs| ours / theirs),
            }
        };
        let prefill = phase(|speeds| speeds.prefill, int8_peak / work.prefill_macs as f64 * work.prompt_tokens as f64);
        let decode = phase(|speeds| speeds.decode, read_bandwidth / work.decode_bytes as f64);
        Self { work, prefill, decode, int8_peak, read_bandwidth, peak_memory_bytes, rounds }
    }

    pub fn print(&self, out: &mut impl Write) -> io::Result<()> {
        let Work { setting, prompt_tokens, decode_tokens, file_bytes, .. } = &self.work;
        writeln!(out, "{setting}, median of {} rounds\n", self.rounds.len())?;
        let rows = [
            ("Prefill", prompt_tokens, &self.prefill, format!("int8 peak ({:.0} GMAC/s)", self.int8_peak / 1e9)),
            ("Decode", decode_tokens, &self.decode, format!("read bandwidth ({:.1} GB/s)", self.read_bandwidth / 1e9)),
        ];
        for (name, tokens, phase, limit) in rows {
            write!(out, "{name:7} {tokens:5} tokens {:8.1} tok/s", phase.tokens_per_second)?;
            if let Some((theirs, ratio)) = phase.peer_tokens_per_second.zip(phase.over_peer) {
                write!(out, "   {ratio:.2}x llama.cpp ({theirs:6.1} tok/s)")?;
            }
            if let Some((theirs, ratio)) = phase.ik_tokens_per_second.zip(phase.over_ik) {
                write!(out, "   {ratio:.2}x ik_llama.cpp ({theirs:6.1} tok/s)")?;
            }
            let share = phase.share_of_limit.map(|share| format!("   {:3.0}% of the {limit}", 100.0 * share));
            writeln!(out, "{}", share.unwrap_or_default())?;
        }
        if let Some(GpuWork { dispatches, least_dispatches, bytes_read }) = self.work.gpu {
            let [read, least] = [bytes_read, self.work.decode_bytes].map(|bytes| bytes as f64 / 1e6);
            writeln!(out, "A token takes {dispatches} dispatches, of at least {least_dispatches}")?;
            writeln!(out, "A token reads {read:.1} MB of weights and cache, of at least {least:.1} MB")?;
        }
        match self.peak_memory_bytes {
            Some(peak) => writeln!(
                out,
                "Peak memory {} MB, for {} MB of stored weights",
                peak / 1_000_000,
                file_bytes / 1_000_000
            ),
            None => Ok(()),
        }
    }
}
