//! Measures how far `cpu` is from `reference` on real text, and prints the figures as JSON.
//!
//!     cargo run --release --example fidelity -- MODEL TEXT_FILE WINDOWS
//!
//! The text is cut into windows of 512 tokens. The divergence is the mean over all positions. Perplexity is taken
//! over each window's second half, as `llama-perplexity` takes it.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use dewar_chat::Chat;
use dewar_cpu::{Cpu, Kernels};
use dewar_formats::{Checkpoint, read_text};
use dewar_program::reference::Reference;
use dewar_program::{Executor, PAGE_TOKENS, PageId, Segment, SlotId, Step};

const WINDOW: usize = 512;

fn logprobs(executor: &mut dyn Executor, tokens: &[u32], chunk: usize) -> Result<Vec<Vec<f64>>> {
    let pages: Vec<_> = (0..WINDOW / PAGE_TOKENS).map(PageId).collect();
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
    let [_, model, text, windows] = &std::env::args().collect::<Vec<_>>()[..] else {
        bail!("usage: fidelity MODEL TEXT_FILE WINDOWS")
    };
    let windows: usize = windows.parse()?;
    let checkpoint = Checkpoint::open(Path::new(model))?;
    let tokens = Chat::load(&checkpoint)?.tokenizer.encode(&read_text(Path::new(text))?, true)?;
    ensure!(tokens.len() >= windows * WINDOW, "{text} has only {} tokens", tokens.len());
    let program = dewar_models::load(&checkpoint, None)?.program;
    let mut cpu = Cpu::new(&program, Kernels::best(), 2)?;
    let mut other_cpu = Cpu::new(&program, Kernels::best(), 3)?;
    let mut reference = Reference::new(program);

    let (mut divergence, mut losses, mut exact) = (0.0, [0.0; 2], true);
    for window in tokens.chunks(WINDOW).take(windows) {
        let rows = [logprobs(&mut cpu, window, 256)?, logprobs(&mut reference, window, WINDOW)?];
        exact &= logprobs(&mut other_cpu, window, 37)? == rows[0];
        for (cpu, reference) in rows[0].iter().zip(&rows[1]) {
            divergence += cpu.iter().zip(reference).map(|(q, p)| p.exp() * (p - q)).sum::<f64>();
        }
        for (loss, rows) in losses.iter_mut().zip(&rows) {
            *loss -= (WINDOW / 2..WINDOW - 1).map(|at| rows[at][window[at + 1] as usize]).sum::<f64>();
        }
    }
    let [cpu, reference] = losses.map(|loss| (loss / (windows * (WINDOW / 2 - 1)) as f64).exp());
    let report = serde_json::json!({
        "kl_divergence": divergence / (windows * WINDOW) as f64,
        "cpu_perplexity": cpu,
        "reference_perplexity": reference,
        "same_bits_with_other_threads_and_chunks": exact,
    });
    println!("{report}");
    Ok(())
}
