//! A short race between a GPU and the CPU, on a few layers of an 8B model's shape with random weights.

use std::time::{Duration, Instant};

use anyhow::Result;
use dewar_formats::{BlockType, Float, Matrix};
use dewar_program::*;
use fastrand::Rng;
use serde::{Deserialize, Serialize};

use crate::backend::{Backend, StepLimits};

/// Three layers this wide are 300 MB, which is more than a CPU's or a GPU's caches hold.
pub const WIDTH: usize = 4096;
const LAYERS: usize = 3;
const HEAD_DIM: usize = 128;
const PROMPT_ROWS: usize = 128;
/// Each step is timed over and over for this long, and at least twice. The best time counts.
const TIME_EACH: Duration = Duration::from_millis(300);

/// A GPU's speeds, over the CPU's.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub struct Speedup {
    pub prefill: f64,
    pub decode: f64,
}

impl Speedup {
    pub fn is_worth_it(self) -> bool {
        self.prefill > 1.0 && self.decode > 1.0
    }
}

/// Fills `out` with Q4_0 blocks whose weights have about this deviation, and a mean of zero.
pub fn fill_random_q4_0(out: &mut [u8], deviation: f32, rng: &mut Rng) {
    /// The root mean square of a random code's level.
    const LEVEL: f32 = 4.64;
    let scale = Float::F16.encode(&[deviation / LEVEL]);
    rng.fill(out);
    for block in out.chunks_mut(BlockType::Q4_0.size()) {
        // The random sign is kept.
        (block[0], block[1]) = (scale[0], scale[1] | block[1] & 0x80);
    }
}

fn model(width: usize) -> Program {
    let (mut program, mut rng) = (Program::default(), Rng::with_seed(0));
    let mut linear = |rows: usize, cols: usize| {
        let mut blocks = vec![0; rows * cols / 32 * BlockType::Q4_0.size()];
        fill_random_q4_0(&mut blocks, (cols as f32).sqrt().recip(), &mut rng);
        Linear { weight: Matrix::from_blocks(BlockType::Q4_0, cols, blocks), bias: None }
    };
    let norm = |input| Op::Norm(input, Norm { group: width, weight: vec![1.0; width], epsilon: 1e-6 });
    let (heads, inner) = (width / HEAD_DIM, width / 4 * 11);
    let shape = Attention::new(heads, heads / 4, HEAD_DIM);
    let mut hidden = program.push(Op::Embed(linear(PROMPT_ROWS, width).weight));
    for _ in 0..LAYERS {
        let input = program.push(norm(hidden));
        let parts = [width, width / 4, width / 4].map(|rows| program.push(Op::Linear(input, linear(rows, width))));
        let attended = program.push(Op::attention(parts, shape));
        let mixed = program.push(Op::Linear(attended, linear(width, width)));
        hidden = program.push(Op::Add(hidden, mixed));
        let input = program.push(norm(hidden));
        let (gate, up, down) = (linear(inner, width), linear(inner, width), linear(width, inner));
        let fed = program.push(Op::swiglu(input, [gate, up, down]));
        hidden = program.push(Op::Add(hidden, fed));
    }
    program.push(Op::SelectRows(hidden));
    program
}

/// The seconds for a prompt's chunk and for one token, after `depth` tokens.
fn time(backend: &dyn Backend, program: &Program, depth: usize) -> Result<[f64; 2]> {
    let limits = StepLimits { rows: PROMPT_ROWS, outputs: 1, context: depth + PROMPT_ROWS, split_channels: 0 };
    let mut executor = backend.executor(program, limits, 0)?;
    // One page stands for all of the context, so that it need not be computed.
    let pages: Vec<_> = (0..depth / PAGE_TOKENS).map(|_| 0).chain(1..=PROMPT_ROWS / PAGE_TOKENS).map(PageId).collect();
    let tokens: Vec<_> = (0..PROMPT_ROWS as u32).collect();
    let mut run = |start: usize, rows: usize| -> Result<f64> {
        let began = Instant::now();
        executor.run(Step { segments: &[Segment::chain(&tokens[..rows], start, &pages, RecurrentSlot(0), 1)] })?;
        Ok(began.elapsed().as_secs_f64())
    };
    run(0, PAGE_TOKENS)?;
    let mut best = |rows: usize| -> Result<f64> {
        // The first run compiles shaders.
        let (mut best, began) = (run(depth, rows)?, Instant::now());
        while began.elapsed() < TIME_EACH {
            best = best.min(run(depth, rows)?);
        }
        Ok(best)
    };
    Ok([best(PROMPT_ROWS)?, best(1)?])
}

/// The context is as long as the model is wide.
pub fn race(gpu: &dyn Backend, cpu: &dyn Backend, width: usize) -> Result<Speedup> {
    let program = model(width);
    let (theirs, ours) = (time(cpu, &program, width)?, time(gpu, &program, width)?);
    Ok(Speedup { prefill: theirs[0] / ours[0], decode: theirs[1] / ours[1] })
}
