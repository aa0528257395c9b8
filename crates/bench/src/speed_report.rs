//! What the speed suite prints.

use std::collections::BTreeMap;
use std::io::{self, Write};

use serde::Serialize;

use crate::report::{Setting, median};

/// What most users have at most.
pub const MANY_THREADS: usize = 16;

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
    /// Prefill is measured against the peak for this.
    pub arithmetic: &'static str,
    pub many_threads: Option<ManyThreads>,
    pub gpu: Option<GpuWork>,
}

/// How the CPU's plan would divide each decoded token among `MANY_THREADS`.
#[derive(Serialize)]
pub struct ManyThreads {
    pub barriers: usize,
    /// The kinds of loop with fewer tasks than that, and the fewest that each has.
    pub narrow_loops: BTreeMap<&'static str, usize>,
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
    /// Multiply-adds a second, in int8 and in the work's own arithmetic.
    pub int8_peak: f64,
    pub peak: f64,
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
    /// The least and the greatest of the rounds' ratios.
    over_peer_range: Option<[f64; 2]>,
    over_ik_range: Option<[f64; 2]>,
}

#[derive(Serialize)]
pub struct Report {
    #[serde(flatten)]
    work: Work,
    prefill: Phase,
    decode: Phase,
    int8_peak: f64,
    peak: f64,
    read_bandwidth: f64,
    peak_memory_bytes: Option<usize>,
    rounds: Vec<Round>,
}

impl Report {
    /// Speeds and limits are the rounds' medians. So are ratios, each of which compares within one round.
    pub fn new(work: Work, peak_memory_bytes: Option<usize>, rounds: Vec<Round>) -> Self {
        let typical = |limit: fn(&Round) -> f64| median(rounds.iter().map(limit)).unwrap_or_default();
        let (int8_peak, peak) = (typical(|round| round.int8_peak), typical(|round| round.peak));
        let read_bandwidth = typical(|round| round.read_bandwidth);
        let phase = |speed: fn(Speeds) -> f64, most_tokens_per_second: f64| {
            let ours = median(rounds.iter().map(|round| speed(round.dewar))).unwrap_or_default();
            let compare = |peer: fn(&Round) -> Option<Speeds>| {
                let ratios = || rounds.iter().filter_map(|round| Some(speed(round.dewar) / speed(peer(round)?)));
                let range = ratios().reduce(f64::min).zip(ratios().reduce(f64::max)).map(Into::into);
                (median(rounds.iter().filter_map(peer).map(speed)), median(ratios()), range)
            };
            let (peer_tokens_per_second, over_peer, over_peer_range) = compare(|round| round.peer);
            let (ik_tokens_per_second, over_ik, over_ik_range) = compare(|round| round.ik);
            Phase {
                tokens_per_second: ours,
                share_of_limit: work.gpu.is_none().then_some(ours / most_tokens_per_second),
                peer_tokens_per_second,
                over_peer,
                ik_tokens_per_second,
                over_ik,
                over_peer_range,
                over_ik_range,
            }
        };
        let prefill = phase(|speeds| speeds.prefill, peak / work.prefill_macs as f64 * work.prompt_tokens as f64);
        let decode = phase(|speeds| speeds.decode, read_bandwidth / work.decode_bytes as f64);
        Self { work, prefill, decode, int8_peak, peak, read_bandwidth, peak_memory_bytes, rounds }
    }

    pub fn print(&self, out: &mut impl Write) -> io::Result<()> {
        let Work { setting, prompt_tokens, decode_tokens, file_bytes, .. } = &self.work;
        writeln!(out, "{setting}, median of {} rounds\n", self.rounds.len())?;
        let (arithmetic, peak) = (self.work.arithmetic, self.peak);
        let rows = [
            ("Prefill", prompt_tokens, &self.prefill, format!("{arithmetic} peak ({:.0} GMAC/s)", peak / 1e9)),
            (
                "Decode",
                decode_tokens,
                &self.decode,
                format!("read bandwidth ({:.1} GiB/s)", self.read_bandwidth / f64::from(1 << 30)),
            ),
        ];
        for (name, tokens, phase, limit) in rows {
            let share = phase.share_of_limit.map(|share| format!("   {:3.0}% of the {limit}", 100.0 * share));
            writeln!(
                out,
                "{name:7} {tokens:5} tokens {:8.1} tok/s{}",
                phase.tokens_per_second,
                share.unwrap_or_default()
            )?;
            for (peer, speed, ratio, range) in [
                ("llama.cpp", phase.peer_tokens_per_second, phase.over_peer, phase.over_peer_range),
                ("ik_llama.cpp", phase.ik_tokens_per_second, phase.over_ik, phase.over_ik_range),
            ] {
                if let (Some(speed), Some(ratio), Some([least, most])) = (speed, ratio, range) {
                    writeln!(out, "{peer:>20} {speed:8.1} tok/s   Dewar is {ratio:.2}x ({least:.2} to {most:.2})")?;
                }
            }
        }
        if let Some(ManyThreads { barriers, narrow_loops }) = &self.work.many_threads {
            let narrow: Vec<_> = narrow_loops.iter().map(|(name, tasks)| format!("{name} ({tasks})")).collect();
            writeln!(
                out,
                "On {MANY_THREADS} threads a token takes {barriers} barriers. With fewer tasks: {}",
                narrow.join(", ")
            )?;
        }
        if let Some(GpuWork { dispatches, least_dispatches, bytes_read }) = self.work.gpu {
            let [read, least] = [bytes_read, self.work.decode_bytes].map(|bytes| bytes as f64 / f64::from(1 << 20));
            writeln!(out, "A token takes {dispatches} dispatches, of at least {least_dispatches}")?;
            writeln!(out, "A token reads {read:.1} MiB of weights and cache, of at least {least:.1} MiB")?;
        }
        match self.peak_memory_bytes {
            Some(peak) => {
                writeln!(out, "Peak memory {} MiB, for {} MiB of stored weights", peak >> 20, file_bytes >> 20)
            }
            None => Ok(()),
        }
    }
}
