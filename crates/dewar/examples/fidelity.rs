//! Measures how far a device is from `reference` on real text, and prints the figures as JSON.
//!
//!     cargo run --release --example fidelity -- cpu|gpu MODEL TEXT_FILE WINDOWS TOKENS
//!
//! The text is cut into windows of that many tokens. The divergence is the mean over all positions. Perplexity is
//! taken over each window's second half, as `llama-perplexity` takes it.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use dewar_chat::Chat;
use dewar_cpu::{Cpu, Kernels, KvDtype, SecondCpu};
use dewar_formats::{Checkpoint, read_text};
use dewar_gpu::{Adapter, Device, Gpu, Limits, Method, Share, SplitOptions, SplitState};
use dewar_program::reference::Reference;
use dewar_program::{Executor, PAGE_TOKENS, PageId, Program, RecurrentSlot, Segment, SplitShape, Step};
use serde_json::json;

const CHUNK: usize = 256;

type Named = (&'static str, Box<dyn Executor>);

fn logprobs(executor: &mut dyn Executor, tokens: &[u32], chunk: usize) -> Result<Vec<Vec<f64>>> {
    let pages: Vec<_> = (0..tokens.len().div_ceil(PAGE_TOKENS)).map(PageId).collect();
    let mut rows = Vec::new();
    for tokens in tokens.chunks(chunk) {
        let segment = Segment::chain(tokens, rows.len(), &pages, RecurrentSlot(0), tokens.len());
        for logits in executor.run(Step { segments: &[segment] })?.rows() {
            let total = logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
            rows.push(logits.iter().map(|&logit| f64::from(logit) - total).collect());
        }
    }
    Ok(rows)
}

fn cpu(program: &Program, kv_dtype: KvDtype, threads: usize) -> Result<Box<dyn Executor>> {
    Ok(Box::new(Cpu::new(program, Kernels::best().with_kv_dtype(kv_dtype), threads)?))
}

/// Alone, and on wgpu also with half of each feed-forward block at the CPU.
fn gpus(program: &Program, context: usize) -> Result<Vec<Named>> {
    let adapter = Adapter::all().into_iter().next().context("there is no GPU")?;
    let device = Arc::new(Device::open(&adapter, adapter.methods()[0])?);
    let limits = |split_channels| Limits { rows: CHUNK, outputs: CHUNK, context, split_channels };
    let start = |split_channels| Gpu::new(program, device.clone(), limits(split_channels), usize::MAX);
    if device.traits.method == Method::Cuda {
        return Ok(vec![("alone", Box::new(start(0)?))]);
    }
    let shape = SplitShape::of(program).map_err(anyhow::Error::msg)?;
    let (alone, mut split) = (start(0)?, start(shape.inner - shape.unit)?);
    let options = SplitOptions {
        share: Share::Fixed(0.5),
        chunk_rows: 64,
        patience: Duration::from_secs(600),
        remembered: None,
        remember: Box::new(drop),
    };
    let report = split.start_split(Box::new(SecondCpu(Kernels::best())), options)?.get().clone();
    ensure!(report.state == SplitState::Split, report.reason);
    Ok(vec![("alone", Box::new(alone)), ("split", Box::new(split))])
}

fn main() -> Result<()> {
    let [_, device, model, text, windows, size] = &std::env::args().collect::<Vec<_>>()[..] else {
        bail!("usage: fidelity cpu|gpu MODEL TEXT_FILE WINDOWS TOKENS")
    };
    let (windows, size): (usize, usize) = (windows.parse()?, size.parse()?);
    let checkpoint = Checkpoint::open(Path::new(model))?;
    let tokens = Chat::load(&checkpoint)?.tokenizer.encode(&read_text(Path::new(text))?, true)?;
    ensure!(tokens.len() >= windows * size, "{text} has only {} tokens", tokens.len());
    let (program, windows): (_, Vec<_>) =
        (dewar_models::load(&checkpoint, None)?.program, tokens.chunks(size).take(windows).collect());
    let executors = match device.as_str() {
        "cpu" => vec![("8bit", cpu(&program, KvDtype::Int8, 2)?), ("f16", cpu(&program, KvDtype::F16, 2)?)],
        "gpu" => gpus(&program, size)?,
        _ => bail!("the device is cpu or gpu"),
    };

    let on_all = |executor: &mut dyn Executor, chunk| -> Result<Vec<_>> {
        windows.iter().map(|window| logprobs(executor, window, chunk)).collect()
    };
    let perplexity = |rows: &[Vec<Vec<f64>>]| {
        let losses = rows
            .iter()
            .zip(&windows)
            .flat_map(|(rows, window)| (size / 2..size - 1).map(|at| -rows[at][window[at + 1] as usize]));
        (losses.sum::<f64>() / (windows.len() * (size - 1 - size / 2)) as f64).exp()
    };
    let expected = on_all(&mut Reference::new(program.clone()), size)?;
    let mut report = json!({"reference_perplexity": perplexity(&expected)});
    for (name, mut executor) in executors {
        let found = on_all(&mut *executor, CHUNK)?;
        let pairs = found.iter().flatten().flatten().zip(expected.iter().flatten().flatten());
        let divergence = pairs.map(|(q, p)| p.exp() * (p - q)).sum::<f64>() / (windows.len() * size) as f64;
        report[name] = json!({"kl_divergence": divergence, "perplexity": perplexity(&found)});
        if name == "8bit" {
            let again = logprobs(&mut *cpu(&program, KvDtype::Int8, 3)?, windows[0], 37)?;
            report["same_bits_with_other_threads_and_chunks"] = json!(again == found[0]);
        }
    }
    println!("{report}");
    Ok(())
}
