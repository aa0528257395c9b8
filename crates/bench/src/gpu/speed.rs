//! The speed stage: prefill and decode at several depths, in turn with llama.cpp, and where a token's time goes.

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::{Context, Result};
use dewar_gpu::{Gpu, Needs};
use dewar_program::{PAGE_TOKENS, Segment, Step};
use serde_json::json;

use super::item::{Item, PREFILL_ROWS, limits};
use super::sequence::{MOST_TOKENS, SLOT, Sequence, tokens};
use crate::llama_bench::LlamaBench;
use crate::report::median;
use crate::shapes::Shape;

const ROWS: [usize; 8] = [1, 2, 4, 8, 16, 17, 32, 64];
/// llama.cpp's default micro-batch, and a larger one.
const MICRO_BATCHES: [usize; 2] = [512, 2048];

/// Two prompts' lengths, and the tokens to decode.
type Work = [usize; 3];

/// llama.cpp's side of a race.
#[derive(Clone, Copy)]
pub struct Rival<'a> {
    pub peer: Option<&'a LlamaBench>,
    /// The layers whose experts both engines leave to the CPU.
    pub cpu_moe: usize,
}

fn ours(sequence: &mut Sequence, [short, long, decoded]: Work) -> Result<[f64; 3]> {
    let mut speed = |count: usize, chunk: usize| sequence.time(count, [chunk, 1]).map(|seconds| count as f64 / seconds);
    Ok([speed(short, PREFILL_ROWS)?, speed(long, PREFILL_ROWS)?, speed(decoded, 1)?])
}

/// Its speeds by default and at its best, and the name of its GPU.
fn theirs(
    peer: &LlamaBench,
    [short, long, decoded]: Work,
    [depth, cpu_moe]: [usize; 2],
) -> Result<([[f64; 3]; 2], String)> {
    let [usual, large] = MICRO_BATCHES;
    let flags = format!("-fa 1 -p {short},{long} -n {decoded} -d {depth} -ub {usual},{large} -ncmoe {cpu_moe}");
    let tests = peer.tests(&flags.split(' ').collect::<Vec<_>>())?;
    let best = |most_batch: usize, prompt: usize| {
        let speeds = tests.iter().filter(|test| test.n_prompt == prompt && test.n_ubatch <= most_batch);
        speeds.map(|test| test.avg_ts).reduce(f64::max).context("llama-bench left out a test")
    };
    let speeds = |batch| anyhow::Ok([best(batch, short)?, best(batch, long)?, best(batch, 0)?]);
    Ok(([speeds(usual)?, speeds(large)?], tests[0].gpu_info.clone()))
}

pub fn side_by_side(
    item: &mut Item,
    sequence: &mut Sequence,
    Rival { peer, cpu_moe }: Rival,
    work: Work,
    until: Instant,
) -> Result<()> {
    let (mut rounds, mut peers_gpu, depth, began) = (Vec::new(), None, sequence.depth, Instant::now());
    ours(sequence, work)?;
    // There is always one round, and another only if there is time for it.
    while rounds.is_empty()
        || rounds.len() < item.config.rounds && Instant::now() + began.elapsed() / (rounds.len() as u32) < until
    {
        let found = ours(sequence, work)?;
        let (speeds, gpu) = peer.map(|peer| theirs(peer, work, [depth, cpu_moe])).transpose()?.unzip();
        peers_gpu = gpu;
        rounds.push((found, speeds));
    }
    for (index, phase) in ["prefill", "prefill", "decode"].into_iter().enumerate() {
        let speeds: Vec<_> = rounds.iter().map(|(ours, _)| ours[index]).collect();
        let [usual, best] =
            [0, 1].map(|mode| Vec::from_iter(rounds.iter().filter_map(|round| Some(round.1?[mode][index]))));
        let mut ratios: Vec<_> = speeds.iter().zip(&best).map(|(ours, theirs)| ours / theirs).collect();
        ratios.sort_by(f64::total_cmp);
        let beside = median(ratios.iter().copied()).map_or(String::new(), |ratio| {
            let device = if peers_gpu.as_deref() == Some("") { " on the CPU" } else { "" };
            format!(", {ratio:.2}x llama.cpp{device} ({:.2} to {:.2})", ratios[0], ratios[ratios.len() - 1])
        });
        let speed = median(speeds.iter().copied()).unwrap_or_default();
        let offload = if cpu_moe > 0 { format!(" with --cpu-moe {cpu_moe}") } else { String::new() };
        item.record(
            format!("{phase} of {} after {depth} tokens{offload}: {speed:.0} tok/s{beside}", work[index]),
            json!({
                "phase": phase, "tokens": work[index], "depth": depth, "cpu_moe": cpu_moe, "speeds": speeds,
                "peer_speeds": usual, "peer_best_speeds": best, "peer_gpu": peers_gpu,
            }),
        )?;
    }
    Ok(())
}

/// Every row gets logits, as a draft token does.
fn few_rows(item: &mut Item, sequence: &mut Sequence) -> Result<()> {
    let seconds: Vec<_> = ROWS.into_iter().map(|rows| sequence.best_time([rows, rows])).collect::<Result<_>>()?;
    let (ratios, depth): (Vec<_>, _) = (seconds.iter().map(|time| time / seconds[0]).collect(), sequence.depth);
    let summary =
        format!("{ROWS:?} rows after {depth} tokens take {ratios:.2?} of one row's {:.2} ms", 1e3 * seconds[0]);
    item.record(summary, json!({"rows": ROWS, "depth": depth, "seconds": seconds}))
}

fn profile(item: &mut Item, gpu: &mut Gpu, depth: usize, rows: usize) -> Result<()> {
    let (pages, tokens) = (Sequence::new(gpu, depth)?.pages, tokens(rows));
    let segments = [Segment::chain(&tokens, depth, &pages, SLOT, 1)];
    let mut kernels = BTreeMap::<_, (usize, f64, dewar_gpu::Work)>::new();
    let Some(launches) = gpu.profile(Step { segments: &segments })? else { return Ok(()) };
    for launch in launches {
        let (count, seconds, work) = kernels.entry(launch.kernel).or_default();
        (*count, *seconds, *work) = (*count + 1, *seconds + launch.seconds, *work + launch.work);
    }
    let times: Vec<_> = kernels.iter().map(|(name, (_, seconds, _))| format!("{name} {:.2}", 1e3 * seconds)).collect();
    let kernels = kernels.into_iter().map(|(name, (launches, seconds, work))| {
        let bytes = work.weight_bytes + work.state_bytes;
        json!({"kernel": name, "launches": launches, "seconds": seconds, "bytes": bytes, "arithmetic": work.arithmetic})
    });
    let summary = format!("ms for {rows} rows after {depth} tokens: {}", times.join(", "));
    item.record(summary, json!({"profile": Vec::from_iter(kernels), "rows": rows, "depth": depth}))
}

pub fn run(item: &mut Item, shape: Shape) -> Result<()> {
    let (work, depths) =
        if item.is_toy { ([32, 128, 8], [0, 128, 256]) } else { ([512, MOST_TOKENS, 128], [0, 8192, 32_768]) };
    // Both engines hold the model at once.
    let room = item.memory() / if item.config.peer.is_some() { 2 } else { 1 };
    let (layers, shape) = (shape.layers, shape.within(room / 4 * 3));
    item.record(format!("{} of its {layers} layers fit", shape.layers), json!({"layers": shape.layers}))?;
    let (model, path) = shape.model(item.folder())?;
    let open = |folder| LlamaBench::new("--peer", folder, &path, item.host.threads(), &item.gpu);
    let (peer, limits) = (item.config.peer.as_deref().map(open).transpose()?, limits(ROWS[ROWS.len() - 1]));
    let footprint = Needs::of(&model.program, item.gpu.device.traits, limits).footprint;
    let cache_bytes = room.saturating_sub(footprint.weights + footprint.scratch);
    let mut gpu = Gpu::new(&model.program, item.gpu.device.clone(), limits, cache_bytes)?;
    gpu.warm_up()?;
    for (index, depth) in depths.into_iter().enumerate() {
        if (depth + MOST_TOKENS) / PAGE_TOKENS * footprint.page / 8 * 9 > cache_bytes {
            item.record(format!("{depth} tokens do not fit"), json!({"depth": depth, "skipped": true}))?;
            continue;
        }
        // Deeper rounds take longer, so they get more of the time.
        let share = item.deadline.saturating_duration_since(Instant::now()) / (depths.len() - index + 1) as u32;
        let (until, mut sequence) = (Instant::now() + share, Sequence::new(&mut gpu, depth)?);
        side_by_side(item, &mut sequence, Rival { peer: peer.as_ref(), cpu_moe: 0 }, work, until)?;
        few_rows(item, &mut sequence)?;
        [1, work[0]].into_iter().try_for_each(|rows| profile(item, &mut gpu, depth, rows))?;
    }
    Ok(())
}
