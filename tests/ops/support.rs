//! Inputs are chosen to lose nothing in 8-bit blocks or in f16, so only the order of float sums differs.

use std::cell::Cell;

use dewar_formats::{BlockType, Codebook, Float, IqType, Matrix, Scheme, Trellis, TrellisCode};
use dewar_program::reference::Reference;
use dewar_program::*;
use fastrand::Rng;

use crate::{executors, runs_everything, tolerance};

pub const TOKENS: usize = 600;
pub const LONGEST: usize = 2200;

pub fn floats(rng: &mut Rng, len: usize, size: f32) -> Vec<f32> {
    (0..len).map(|_| (rng.f32() * 2.0 - 1.0) * size).collect()
}

/// A random row for each token.
pub fn input(program: &mut Program, rng: &mut Rng, width: usize, size: f32) -> Value {
    first_inputs(program, rng, [TOKENS, width], size)
}

/// Each block of 32 is whole numbers up to 127, times a power of two.
pub fn first_inputs(program: &mut Program, rng: &mut Rng, [tokens, width]: [usize; 2], size: f32) -> Value {
    let mut values = Vec::new();
    for _ in 0..tokens {
        for first in (0..width).step_by(32) {
            let (len, scale) = (32.min(width - first), size / (128 << rng.u32(0..3)) as f32);
            // Some blocks are all extremes, which overflow a careless integer sum.
            let extreme = [None, None, None, Some(127), Some(-127)][rng.usize(..5)];
            let mut block: Vec<i8> = (0..len).map(|_| extreme.unwrap_or(rng.i8(-127..=127))).collect();
            block[rng.usize(..len)] = extreme.unwrap_or(-127);
            values.extend(block.into_iter().map(|value| f32::from(value) * scale));
        }
    }
    program.push(Op::Embed(Matrix::from_floats(Float::F32, width, Float::F32.encode(&values))))
}

/// Random bytes, with runs of the largest and smallest codes.
pub fn codes(rng: &mut Rng, len: usize) -> Vec<u8> {
    let mut bytes: Vec<u8> = (0..len).map(|_| rng.u8(..)).collect();
    for run in bytes.chunks_mut(150) {
        if let Some(byte) = [None, None, None, Some(0), Some(0x7F), Some(0x80), Some(0xFF)][rng.usize(..7)] {
            run.fill(byte);
        }
    }
    bytes
}

/// A matrix in every encoding whose blocks divide `cols`.
pub fn matrices(rng: &mut Rng, rows: usize, cols: usize) -> Vec<Matrix> {
    use BlockType::*;
    let mut matrices = Vec::new();
    for float in [Float::F32, Float::F16, Float::Bf16] {
        matrices.push(Matrix::from_floats(float, cols, float.encode(&floats(rng, rows * cols, 0.2))));
    }
    for (_, kind) in BlockType::ALL {
        let scheme = kind.scheme();
        if cols.is_multiple_of(scheme.group_size) {
            let mut bytes = codes(rng, rows * cols / scheme.group_size * kind.size());
            for block in bytes.chunks_mut(kind.size()) {
                let factors = match kind {
                    MXFP4 => vec![rng.u8(118..124)],
                    NVFP4 => vec![],
                    _ => Float::F16.encode(&floats(rng, 1 + usize::from(scheme.has_biases()), 0.002)),
                };
                if kind == Iq(IqType::IQ1_M) {
                    // Its scale lies in four nibbles.
                    for nibble in 0..4 {
                        let byte = &mut block[49 + 2 * nibble];
                        *byte = *byte & 15 | factors[nibble / 2] >> (nibble % 2 * 4) << 4;
                    }
                    continue;
                }
                let start = if matches!(kind, Q2_K | Q3_K | Q6_K) { block.len() - factors.len() } else { 0 };
                block[start..][..factors.len()].copy_from_slice(&factors);
            }
            matrices.push(Matrix::from_blocks(kind, cols, bytes));
        }
    }
    for (bits, group_size, float) in [
        (2, 128, Float::F16),
        (3, 64, Float::Bf16),
        (4, 64, Float::Bf16),
        (5, 32, Float::F16),
        (6, 128, Float::F32),
        (8, 32, Float::Bf16),
    ] {
        if cols.is_multiple_of(group_size) {
            let [scales, biases] = [0.002, 0.1].map(|size| float.encode(&floats(rng, rows * cols / group_size, size)));
            let scheme = Scheme::affine(bits, group_size, float);
            matrices.push(Matrix::from_affine(scheme, cols, [codes(rng, rows * cols * bits / 8), scales, biases]));
        }
    }
    matrices
}

pub fn trellises(rng: &mut Rng, rows: usize, cols: usize) -> Vec<Matrix> {
    let [inputs, outputs] = [cols, rows].map(|size| size.next_multiple_of(128));
    let all = [(Codebook::Default, 24), (Codebook::Mcg, 8), (Codebook::Mul1, 20), (Codebook::Mul1, 64)].map(
        |(codebook, tile_words)| {
            let tiles = codes(rng, inputs * outputs / 64 * tile_words);
            let scales = [inputs, outputs].map(|len| Float::F16.encode(&floats(rng, len, 0.3)));
            Matrix::from_trellis(Trellis::new(TrellisCode { codebook, tile_words }, tiles, scales), rows, cols)
        },
    );
    all.into_iter().filter(|_| runs_everything()).collect()
}

/// Runs tokens `0..` in chunks of the given sizes. The pages are scattered.
pub fn run(executor: &mut dyn Executor, chunks: &[usize]) -> Vec<f32> {
    let tokens: Vec<u32> = (0..TOKENS as u32).cycle().take(LONGEST).collect();
    let pages: Vec<_> = (0..LONGEST.div_ceil(PAGE_TOKENS)).map(|page| PageId(page * 7 % 71)).collect();
    let (mut start, mut results) = (0, Vec::new());
    for &len in chunks {
        let segment = Segment::chain(&tokens[start..start + len], start, &pages, RecurrentSlot(1), len);
        results.extend(executor.run(Step { segments: &[segment] }).unwrap().rows().flatten());
        start += len;
    }
    results
}

pub fn program(build: impl FnOnce(&mut Program) -> Op) -> Program {
    let mut program = Program::default();
    let op = build(&mut program);
    let result = program.push(op);
    program.push(Op::SelectRows(result));
    program
}

/// The reference executor's results. It is slow under emulation, so a native run can leave them for an emulated one, in
/// the folder that `DEWAR_TEST_EXPECTED` names.
pub fn reference_results(program: &Program, chunks: &[usize]) -> Vec<f32> {
    thread_local!(static CASES: Cell<usize> = const { Cell::new(0) });
    let compute = || run(&mut Reference::new(program.clone()), chunks);
    let Some(folder) = std::env::var_os("DEWAR_TEST_EXPECTED") else { return compute() };
    // Each test has a thread of its own, which bears its name.
    let (test, case) = (std::thread::current(), CASES.replace(CASES.get() + 1));
    let file = std::path::Path::new(&folder).join(format!("{}-{case}", test.name().unwrap()));
    if !file.exists() {
        std::fs::write(&file, Float::F32.encode(&compute())).unwrap();
    }
    let bytes = std::fs::read(file).unwrap();
    let mut results = vec![0.0; bytes.len() / Float::F32.size()];
    Float::F32.decode(&bytes, &mut results);
    results
}

/// Close to the reference, and the same to the bit in one step as in chunks.
#[track_caller]
pub fn check(chunks: &[usize], build: impl FnOnce(&mut Program) -> Op) {
    check_against(chunks, &program(build), |_| None);
}

/// The same. `model` is given an executor's name, and may return another program for the reference to run.
#[track_caller]
pub fn check_against(chunks: &[usize], program: &Program, model: impl Fn(&str) -> Option<Program>) {
    let whole = [chunks.iter().sum()];
    let exact = reference_results(program, &whole);
    let largest = exact.iter().fold(1e-20, |top: f32, value| top.max(value.abs()));
    for (name, mut executor) in executors(program) {
        let modelled = model(&name).map(|model| reference_results(&model, &whole));
        let expected = modelled.as_ref().unwrap_or(&exact);
        let (found, tolerance) = (run(&mut *executor, chunks), largest * tolerance(&name, program));
        assert_eq!(found.len(), expected.len());
        for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
            assert!((found - expected).abs() <= tolerance, "{name}, value {index}: {found} is not {expected}");
        }
        assert!(run(&mut *executor, &whole) == found, "{name} depends on the chunks");
    }
}

/// Every tile height, and several tiles.
pub const ROW_COUNTS: &[usize] = &[1, 2, 3, 4, 5, 6, 7, 16];
