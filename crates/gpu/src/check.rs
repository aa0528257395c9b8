//! The GPU's self-test at start: accuracy against the reference executor, and batch invariance. Drivers differ in their
//! bugs, and in which float operations they reorder.

use std::sync::Arc;

use dewar_formats::{Float, Matrix, Quant};
use dewar_program::reference::Reference;
use dewar_program::*;
use fastrand::Rng;

use crate::{Device, Gpu, Limits, Tuning};

/// These chunk sizes exercise each matmul tile height, and two runs of keys.
const CHUNKS: [usize; 7] = [1, 3, 12, 47, 1, 1, 2];
const TOKENS: usize = 67;
/// Far enough for a KV split to have two runs of keys.
const DEPTH: usize = 2112;
const LIMITS: Limits = Limits { rows: TOKENS, outputs: TOKENS, context: DEPTH + TOKENS, split_channels: 0 };

/// The logits of the last `TOKENS` rows. The state is discarded.
fn run(executor: &mut dyn Executor, tokens: &[u32], chunks: &[usize]) -> Result<Vec<Vec<f32>>, StepError> {
    let pages: Vec<_> = (0..tokens.len().div_ceil(PAGE_TOKENS)).map(PageId).collect();
    let (mut start, mut rows) = (0, Vec::new());
    for &len in chunks {
        let outputs = TOKENS.saturating_sub(tokens.len() - start - len).min(len);
        let segment = Segment::chain(&tokens[start..start + len], start, &pages, RecurrentSlot(0), outputs);
        rows.extend(executor.run(Step { segments: &[segment] })?.rows().map(<[f32]>::to_vec));
        start += len;
    }
    pages.into_iter().map(StateId::Page).chain([StateId::Slot(RecurrentSlot(0))]).for_each(|id| executor.discard(id));
    Ok(rows)
}

/// A layer of each common kind, with random weights.
fn small_model() -> Program {
    const WIDTH: usize = 64;
    let (mut program, mut rng) = (Program::default(), Rng::with_seed(0));
    let mut floats = |len: usize| -> Vec<f32> { (0..len).map(|_| rng.f32() * 0.4 - 0.2).collect() };
    let mut matrix = |rows: usize| Matrix::from_floats(Float::F16, WIDTH, Float::F16.encode(&floats(rows * WIDTH)));
    let embedded = program.push(Op::Embed(matrix(TOKENS)));
    let input = program.push(Op::Norm(embedded, Norm { group: WIDTH, weight: vec![1.0; WIDTH], epsilon: 1e-6 }));
    let mut project = |weight| program.push(Op::Linear(input, Linear { weight, bias: None }));
    let [queries, keys, values, qkv] = [64, 32, 32, 96].map(|rows| project(matrix(rows).quantized(Quant::Bits4)));
    let [dt, write] = [2, 2].map(|rows| project(matrix(rows)));

    let keys = program.push(Op::Rope(keys, Rope::new(32, vec![1.0, 0.1])));
    let shape = Attention::new(2, 1, 32);
    let attended = program.push(Op::attention([queries, keys, values], shape));
    let qkv = program.push(Op::Conv(qkv, Conv::new([0.3, 0.7].repeat(96), 2)));
    let (rate, dt_bias, sharing) = (vec![-0.5; 2], vec![0.0; 2], KeySharing::Grouped);
    let rule = DeltaRule { key_heads: 1, key_dim: 16, value_heads: 2, value_dim: 32, sharing, rate, dt_bias };
    let recalled = program.push(Op::DeltaRule { qkv, dt, write, rule });
    let parts = program.push(Op::Join(vec![queries, attended, recalled]));
    program.push(Op::SelectRows(parts));
    program
}

/// Runs a small model here and on the reference executor.
pub fn check_against_reference(device: &Arc<Device>) -> Result<(), StepError> {
    let (program, tokens): (_, Vec<_>) = (small_model(), (0..TOKENS as u32).collect());
    let mut gpu = Gpu::new(&program, device.clone(), LIMITS, 0)?;
    gpu.warm_up()?;
    let found = run(&mut gpu, &tokens, &CHUNKS)?;
    let expected = run(&mut Reference::new(program.clone()), &tokens, &[TOKENS])?;
    // Each op's columns are judged apart. 8-bit activations cost them about one part in a hundred.
    for (name, first) in [("a linear layer", 0), ("attention", 64), ("the delta rule", 128)] {
        let pairs = || found.iter().zip(&expected).flat_map(|(a, b)| a[first..first + 64].iter().zip(&b[first..]));
        let error = pairs().map(|(a, b)| (a - b) * (a - b)).sum::<f32>() / pairs().map(|(_, b)| b * b).sum::<f32>();
        if error.is_nan() || error.sqrt() > 0.03 {
            let percent = 100.0 * error.sqrt();
            return Err(StepError::Device(format!("{name} is {percent:.0}% off the reference executor's result")));
        }
    }
    check_row_counts(&mut gpu, &program, TOKENS, TOKENS)?;
    let unsplit = Tuning { enough_workgroups: 0, ..device.traits.tuning };
    check_at_depth(&mut gpu, &mut Gpu::tuned(&program, device.clone(), unsplit, LIMITS, 0)?)
}

/// Deep in a context, a tree's rows with their keys split among workgroups must equal a chain's without.
fn check_at_depth(split: &mut dyn Executor, unsplit: &mut dyn Executor) -> Result<(), StepError> {
    // The first two pages stand for all of the context, so that it need not be computed.
    let pages: Vec<_> = (0..DEPTH / PAGE_TOKENS).map(|page| page % 2).chain([2]).map(PageId).collect();
    let (first, slot): (Vec<_>, _) = ((0..2 * PAGE_TOKENS as u32).collect(), RecurrentSlot(0));
    let rows = |executor: &mut dyn Executor, segment| -> Result<Vec<Vec<f32>>, StepError> {
        executor.run(Step { segments: &[Segment::chain(&first, 0, &pages, slot, 0)] })?;
        Ok(executor.run(Step { segments: &[segment] })?.rows().map(<[f32]>::to_vec).collect())
    };
    let tree = rows(split, Segment::tree(&[1, 2, 3, 4, 5], &[0, 0, 0, 2, 3], DEPTH, &pages, slot))?;
    let chain = rows(unsplit, Segment::chain(&[1, 3, 4, 5], DEPTH, &pages, slot, 4))?;
    if [0, 2, 3, 4].iter().map(|&row| &tree[row]).ne(&chain) {
        return Err(StepError::Device("its results for a draft tree differ from those for a chain".into()));
    }
    Ok(())
}

/// Runs the same tokens in steps of several sizes, which must change no bit. A driver may compile each model's
/// shaders anew, so this is for the executor that will serve. It must have no state yet, and is left with none.
pub fn check_row_counts(
    executor: &mut dyn Executor,
    program: &Program,
    vocab_size: usize,
    most_rows: usize,
) -> Result<(), StepError> {
    // An expert meets only a few of a step's rows, so its taller tiles need longer steps.
    let count = if program.rows_for_all_experts() > 0 { most_rows } else { most_rows.min(TOKENS) };
    let (mut left, mut rng) = (count, Rng::with_seed(1));
    let take = |len: usize| {
        let len = len.min(left);
        left -= len;
        (len > 0).then_some(len)
    };
    let chunks: Vec<_> = CHUNKS.into_iter().chain(std::iter::repeat(140)).map_while(take).collect();
    let tokens: Vec<_> = (0..count).map(|_| rng.u32(..vocab_size as u32)).collect();
    let [whole, parts] = [&[count][..], &chunks].map(|chunks| run(executor, &tokens, chunks));
    let differs = |(a, b): (&f32, &f32)| a != b && !(a.is_nan() && b.is_nan());
    if whole?.iter().flatten().zip(parts?.iter().flatten()).any(differs) {
        return Err(StepError::Device("its results for a row depend on the rows beside it".into()));
    }
    Ok(())
}
