//! Measures how far `cpu` is from `reference` on real text, and prints the figures as JSON.
//!
//!     cargo run --release --example fidelity -- MODEL TEXT_FILE WINDOWS TOKENS
//!
//! The text is cut into windows of that many tokens. The divergence is the mean over all positions. Perplexity is
//! taken over each window's second half, as `llama-perplexity` takes it.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use dewar_chat::Chat;
use dewar_cpu::{Cells, Cpu, Kernels};
use dewar_formats::{Checkpoint, read_text};
use dewar_program::reference::Reference;
use dewar_program::{Executor, PAGE_TOKENS, PageId, Segment, SlotId, Step};

fn logprobs(executor: &mut dyn Executor, tokens: &[u32], chunk: usize) -> Result<Vec<Vec<f64>>> {
    let pages: Vec<_> = (0..tokens.len().div_ceil(PAGE_TOKENS)).map(PageId).collect();
    let mut rows = Vec::new();
    for tokens in tokens.chunks(chunk) {
        let segment = Segment::chain(tokens, rows.len(), &pages, SlotId(0), tokens.len());
        for logits in executor.run(Step { segments: &[segment] })?.rows() {
            let total = logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
            rows.push(logits.iter().map(|&logit| f64::from(logit) - total).collect());
        }
    }
    Ok(rows)
}

fn main() -> Result<()> {
    let [_, model, text, windows, size] = &std::env::args().collect::<Vec<_>>()[..] else {
        bail!("usage: fidelity MODEL TEXT_FILE WINDOWS TOKENS")
    };
    let (windows, size): (usize, usize) = (windows.parse()?, size.parse()?);
    let checkpoint = Checkpoint::open(Path::new(model))?;
    let tokens = Chat::load(&checkpoint)?.tokenizer.encode(&read_text(Path::new(text))?, true)?;
    ensure!(tokens.len() >= windows * size, "{text} has only {} tokens", tokens.len());
    let program = dewar_models::load(&checkpoint, None)?.program;
    let cpu = |cells, threads| Cpu::new(&program, Kernels::best().with_cells(cells), threads);
    let (mut cpus, mut other_cpu) = ([cpu(Cells::Bytes, 2)?, cpu(Cells::F16, 2)?], cpu(Cells::Bytes, 3)?);
    let mut reference = Reference::new(program);

    let (mut divergences, mut losses, mut exact) = ([0.0; 2], [0.0; 3], true);
    for window in tokens.chunks(size).take(windows) {
        let [bytes, halves] = cpus.each_mut().map(|cpu| logprobs(cpu, window, 256));
        let rows = [bytes?, halves?, logprobs(&mut reference, window, size)?];
        exact &= logprobs(&mut other_cpu, window, 37)? == rows[0];
        for (divergence, found) in divergences.iter_mut().zip(&rows) {
            *divergence +=
                found.iter().flatten().zip(rows[2].iter().flatten()).map(|(q, p)| p.exp() * (p - q)).sum::<f64>();
        }
        for (loss, rows) in losses.iter_mut().zip(&rows) {
            *loss -= (size / 2..size - 1).map(|at| rows[at][window[at + 1] as usize]).sum::<f64>();
        }
    }
    let divergences = divergences.map(|sum| sum / (windows * size) as f64);
    let perplexities = losses.map(|loss| (loss / (windows * (size - 1 - size / 2)) as f64).exp());
    let report = serde_json::json!({
        "8bit": {"kl_divergence": divergences[0], "perplexity": perplexities[0]},
        "f16": {"kl_divergence": divergences[1], "perplexity": perplexities[1]},
        "reference_perplexity": perplexities[2],
        "same_bits_with_other_threads_and_chunks": exact,
    });
    println!("{report}");
    Ok(())
}
