//! Each op on each tier that this CPU has, against the reference executor.
//!
//! Inputs are chosen to lose nothing in 8-bit blocks or in f16, so only the order of float sums differs.

use std::sync::Arc;

use dewar_cpu::{Cpu, Kernels, Tier};
use dewar_formats::{BlockType, Checkpoint, Codebook, Float, Matrix, Scheme, Trellis, TrellisCode};
use dewar_program::reference::Reference;
use dewar_program::*;
use fastrand::Rng;

const TOKENS: usize = 600;

fn floats(rng: &mut Rng, len: usize, size: f32) -> Vec<f32> {
    (0..len).map(|_| (rng.f32() * 2.0 - 1.0) * size).collect()
}

/// A random row for each token. Each block of 32 is whole numbers up to 127, times a power of two.
fn input(program: &mut Program, rng: &mut Rng, width: usize, size: f32) -> Value {
    let mut values = Vec::new();
    for _ in 0..TOKENS {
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
fn codes(rng: &mut Rng, len: usize) -> Vec<u8> {
    let mut bytes: Vec<u8> = (0..len).map(|_| rng.u8(..)).collect();
    for run in bytes.chunks_mut(150) {
        if let Some(byte) = [None, None, None, Some(0), Some(0x7F), Some(0x80), Some(0xFF)][rng.usize(..7)] {
            run.fill(byte);
        }
    }
    bytes
}

/// A matrix in every encoding whose blocks divide `cols`.
fn matrices(rng: &mut Rng, rows: usize, cols: usize) -> Vec<Matrix> {
    use BlockType::*;
    let mut matrices = Vec::new();
    for float in [Float::F32, Float::F16, Float::Bf16] {
        matrices.push(Matrix::from_floats(float, cols, float.encode(&floats(rng, rows * cols, 0.2))));
    }
    for (_, kind) in BlockType::ALL {
        let scheme = kind.scheme();
        if cols.is_multiple_of(scheme.span) {
            let mut bytes = codes(rng, rows * cols / scheme.span * kind.size());
            for block in bytes.chunks_mut(kind.size()) {
                let factors = match kind {
                    MXFP4 => vec![rng.u8(118..124)],
                    NVFP4 => vec![],
                    _ => Float::F16.encode(&floats(rng, 1 + usize::from(scheme.has_biases()), 0.002)),
                };
                let start = if matches!(kind, Q2_K | Q3_K | Q6_K) { block.len() - factors.len() } else { 0 };
                block[start..][..factors.len()].copy_from_slice(&factors);
            }
            matrices.push(Matrix::from_blocks(kind, cols, bytes));
        }
    }
    for (bits, span, float) in [
        (2, 128, Float::F16),
        (3, 64, Float::Bf16),
        (4, 64, Float::Bf16),
        (5, 32, Float::F16),
        (6, 128, Float::F32),
        (8, 32, Float::Bf16),
    ] {
        if cols.is_multiple_of(span) {
            let [scales, biases] = [0.002, 0.1].map(|size| float.encode(&floats(rng, rows * cols / span, size)));
            let scheme = Scheme::affine(bits, span, float);
            matrices.push(Matrix::from_affine(scheme, cols, [codes(rng, rows * cols * bits / 8), scales, biases]));
        }
    }
    matrices
}

fn trellises(rng: &mut Rng, rows: usize, cols: usize) -> [Matrix; 4] {
    let [inputs, outputs] = [cols, rows].map(|size| size.next_multiple_of(128));
    [(Codebook::Default, 24), (Codebook::Mcg, 8), (Codebook::Mul1, 20), (Codebook::Mul1, 64)].map(
        |(codebook, tile_words)| {
            let tiles = codes(rng, inputs * outputs / 64 * tile_words);
            let scales = [inputs, outputs].map(|len| Float::F16.encode(&floats(rng, len, 0.3)));
            Matrix::from_trellis(Trellis::new(TrellisCode { codebook, tile_words }, tiles, scales), rows, cols)
        },
    )
}

/// Runs tokens `0..` in chunks of the given sizes. The pages are scattered.
fn run(executor: &mut dyn Executor, chunks: &[usize]) -> Vec<f32> {
    let tokens: Vec<u32> = (0..TOKENS as u32).collect();
    let pages: Vec<_> = (0..TOKENS.div_ceil(PAGE_TOKENS)).map(|page| PageId(page * 7 % 23)).collect();
    let (mut start, mut results) = (0, Vec::new());
    for &len in chunks {
        let segment = Segment::chain(&tokens[start..start + len], start, &pages, SlotId(1), len);
        results.extend(executor.run(Step { segments: &[segment] }).unwrap().rows().flatten());
        start += len;
    }
    results
}

fn program(build: impl FnOnce(&mut Program) -> Op) -> Program {
    let mut program = Program::default();
    let op = build(&mut program);
    let result = program.push(op);
    program.push(Op::SelectRows(result));
    program
}

/// Close to the reference, and the same to the bit in one step as in chunks.
#[track_caller]
fn check(chunks: &[usize], build: impl FnOnce(&mut Program) -> Op) {
    let (program, whole) = (program(build), [chunks.iter().sum()]);
    let expected = run(&mut Reference::new(program.clone()), &whole);
    let tolerance = 5e-6 * expected.iter().fold(1e-20, |top: f32, value| top.max(value.abs()));
    for kernels in Kernels::available() {
        let (mut cpu, tier) = (Cpu::new(&program, kernels, 2).unwrap(), kernels.tier());
        let found = run(&mut cpu, chunks);
        assert_eq!(found.len(), expected.len());
        for (index, (found, expected)) in found.iter().zip(&expected).enumerate() {
            assert!((found - expected).abs() <= tolerance, "{tier:?}, value {index}: {found} is not {expected}");
        }
        assert!(run(&mut cpu, &whole) == found, "{tier:?} depends on the chunks");
    }
}

/// Every tile height, and several tiles.
const ROW_COUNTS: &[usize] = &[1, 2, 3, 4, 5, 6, 7, 16];

#[test]
fn every_tier_of_this_cpu_is_found() {
    let mut expected = vec![Tier::Portable];
    #[cfg(target_arch = "x86_64")]
    {
        expected.extend(is_x86_feature_detected!("avx2").then_some(Tier::Avx2));
        expected.extend(is_x86_feature_detected!("avx512vnni").then_some(Tier::Avx512Vnni));
    }
    expected.sort();
    assert_eq!(Kernels::available().map(Kernels::tier).collect::<Vec<_>>(), expected);
}

#[test]
fn linear() {
    let rng = &mut Rng::with_seed(1);
    for (rows, cols) in [(1, 32), (33, 96), (17, 77), (70, 768), (170, 320)] {
        for weight in matrices(rng, rows, cols).into_iter().chain(trellises(rng, rows, cols)) {
            let bias = rng.bool().then(|| floats(rng, rows, 0.1));
            check(ROW_COUNTS, |program| Op::Linear(input(program, rng, cols, 1.0), Linear { weight, bias }));
        }
    }
}

#[test]
fn embedding() {
    for table in matrices(&mut Rng::with_seed(2), 45, 512) {
        check(&[45], |_| Op::Embed(table));
    }
}

/// FP8 and FP4 in each of the layouts that safetensors files have.
#[test]
fn small_floats() {
    let rng = &mut Rng::with_seed(12);
    for name in ["qwen3_5-mlx-fp", "qwen3_5-ct-nvfp4", "qwen3_5_moe-fp8", "nemotron_h_moe-modelopt"] {
        let path = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(name);
        let (file, mut seen) = (Checkpoint::open(&path).unwrap(), std::collections::HashSet::new());
        let mut modules: Vec<_> =
            file.names().filter_map(|name| name.rsplit_once('.').filter(|(_, part)| part.contains("scale"))).collect();
        modules.sort();
        for (module, _) in modules {
            let shape = ["weight", "weight_packed"].iter().find_map(|part| file.shape(&format!("{module}.{part}")));
            let Some(&[rows, stored]) = shape else { continue };
            let weight = [1, 2, 4, 8]
                .into_iter()
                .rev()
                .find_map(|packing| file.matrix(module, rows, stored * packing).ok())
                .unwrap();
            if seen.insert((weight.encoding(), rows, stored)) {
                check(&[rows.min(45)], |_| Op::Embed(weight.clone()));
                check(ROW_COUNTS, |program| {
                    Op::Linear(input(program, rng, weight.cols(), 1.0), Linear { weight, bias: None })
                });
            }
        }
        assert!(seen.len() >= 2, "{name}");
    }
}

/// Inner values that are requantized differ from the reference's, so quantized experts are held to one MLP each.
#[test]
fn experts() {
    let rng = &mut Rng::with_seed(13);
    for (gated, scoring, normalizes) in [
        (true, Scoring::Softmax, true),
        (true, Scoring::Softmax, false),
        (false, Scoring::Sigmoid { bias: Some(floats(rng, 9, 0.5)) }, true),
    ] {
        let routing = Routing { chosen: 3, scoring, normalizes, scale: 2.5 };
        let mut nine = |rows, cols, floats_only: bool| {
            let mut all = matrices(rng, rows, cols);
            all.truncate(if floats_only { 3 } else { all.len() });
            all.extend(trellises(rng, rows, cols));
            (0..9).map(|_| all[rng.usize(..all.len())].clone()).collect()
        };
        let experts = Arc::new(Experts {
            routing,
            gates: gated.then(|| nine(150, 256, false)),
            ups: nine(150, 256, false),
            downs: nine(256, 150, true),
        });
        check(&[1, 2, 5, 32], |program| Op::Experts {
            input: input(program, rng, 256, 1.0),
            logits: input(program, rng, 9, 4.0),
            experts,
        });
    }
    for down in matrices(rng, 256, 256) {
        let [gate, up] = [0, 1].map(|_| matrices(rng, 256, 256).remove(3));
        let routing = Routing { chosen: 1, scoring: Scoring::Softmax, normalizes: true, scale: 1.0 };
        let experts = Arc::new(Experts {
            routing,
            gates: Some(vec![gate.clone(); 3]),
            ups: vec![up.clone(); 3],
            downs: vec![down.clone(); 3],
        });
        let same_input = |program: &mut Program| input(program, &mut Rng::with_seed(5), 256, 1.0);
        let routed =
            program(|program| Op::Experts { input: same_input(program), logits: input(program, rng, 3, 1.0), experts });
        let [gate, up, down] = [gate, up, down].map(|weight| Linear { weight, bias: None });
        let single = program(|program| Op::GatedMlp { input: same_input(program), gate, up, down });
        let [routed, single] =
            [routed, single].map(|program| run(&mut Cpu::new(&program, Kernels::best(), 2).unwrap(), &[20]));
        assert_eq!(routed, single);
    }
}

#[test]
fn gated_mlp_with_float_weights() {
    let rng = &mut Rng::with_seed(3);
    let mut linear =
        |rows, cols| Linear { weight: matrices(rng, rows, cols).remove(2), bias: Some(floats(rng, rows, 0.1)) };
    let (gate, up, down) = (linear(75, 50), linear(75, 50), linear(41, 75));
    check(ROW_COUNTS, |program| Op::GatedMlp { input: input(program, rng, 50, 4.0), gate, up, down });
}

/// The inner values are requantized, so the yardstick is the separate ops, each of which is checked here.
#[test]
fn gated_mlp_equals_its_separate_ops() {
    let rng = &mut Rng::with_seed(4);
    let [gates, mut ups, mut downs] = [256, 256, 40].map(|rows| matrices(rng, rows, 256));
    rng.shuffle(&mut ups);
    rng.shuffle(&mut downs);
    for ((gate, up), down) in gates.into_iter().zip(ups).zip(downs) {
        let [gate, up, down] = [gate, up, down].map(|weight| Linear { weight, bias: None });
        let separate = program(|program| {
            let input = input(program, &mut Rng::with_seed(5), 256, 1.0);
            let [gate, input] = [&gate, &up].map(|linear| program.push(Op::Linear(input, linear.clone())));
            Op::Linear(program.push(Op::Gate { input, gate, activation: Activation::Silu }), down.clone())
        });
        let fused =
            program(|program| Op::GatedMlp { input: input(program, &mut Rng::with_seed(5), 256, 1.0), gate, up, down });
        for kernels in Kernels::available() {
            let [fused, separate] =
                [&fused, &separate].map(|program| run(&mut Cpu::new(program, kernels, 2).unwrap(), &[9]));
            assert_eq!(fused, separate);
        }
    }
}

#[test]
fn activations_round_to_the_nearest_step_and_the_first_six_keep_more() {
    let values = floats(&mut Rng::with_seed(6), 9 * 64, 3.0);
    let identity: Vec<f32> = (0..64 * 64).map(|index| f32::from(index / 64 == index % 64)).collect();
    let weight =
        Matrix::from_floats(Float::F32, 64, Float::F32.encode(&identity)).quantized(dewar_formats::Quant::Bits8);
    let program = program(|program| {
        let table = Matrix::from_floats(Float::F32, 64, Float::F32.encode(&values));
        Op::Linear(program.push(Op::Embed(table)), Linear { weight, bias: None })
    });
    for kernels in Kernels::available() {
        let found = run(&mut Cpu::new(&program, kernels, 1).unwrap(), &[4, 5]);
        for (block, (found, values)) in found.chunks(32).zip(values.chunks(32)).enumerate() {
            let step = values.iter().fold(0.0, |top: f32, value| top.max(value.abs())) / 127.0;
            for (found, value) in found.iter().zip(values) {
                let (expected, bound) =
                    if block / 2 < 6 { (*value, step / 400.0) } else { ((value / step).round() * step, 1e-5) };
                assert!((found - expected).abs() < bound);
            }
        }
    }
}

#[test]
fn row_wise_ops() {
    let rng = &mut Rng::with_seed(7);
    for (width, group) in [(1, 1), (45, 15), (64, 64), (100, 50)] {
        for gains in [group, width] {
            let norm = Norm { group, gain: floats(rng, gains, 2.0), epsilon: 0.01 };
            check(&[3, 1], |program| Op::Norm(input(program, rng, width, 1.0), norm));
        }
        check(&[3, 1], |program| Op::Apply(vec![input(program, rng, width, 2.0)], Function::SquaredRelu));
        check(&[3, 1], |program| Op::Add(input(program, rng, width, 1.0), input(program, rng, width, 1.0)));
        for (activation, size) in [(Activation::Sigmoid, 8.0), (Activation::Silu, 8.0), (Activation::Silu, 512.0)] {
            check(&[9], |program| Op::Gate {
                input: input(program, rng, width, 1.0),
                gate: input(program, rng, width, size),
                activation,
            });
        }
    }
    for (head_dim, pairs) in [(6, 3), (64, 32), (80, 21)] {
        let rope = Rope { head_dim, frequencies: floats(rng, pairs, 1.0), lag: pairs % 4 };
        check(&[1, 40], |program| Op::Rope(input(program, rng, 3 * head_dim, 1.0), rope));
    }
}

#[test]
fn attention() {
    let rng = &mut Rng::with_seed(8);
    // The chunks start and end inside pages and on their edges, and cross two spans of keys.
    let chunks = [1, 2, 29, 32, 3, 188, 1, 1, 250, 7, 5, 21];
    for (heads, kv_heads, head_dim, window) in
        [(2, 2, 64, None), (6, 2, 7, None), (7, 1, 80, None), (2, 1, 32, Some(3)), (2, 1, 32, Some(260))]
    {
        let mask = Mask { window, ..Mask::default() };
        check(&chunks, |program| {
            let [queries, keys, values] =
                [heads, kv_heads, kv_heads].map(|heads| input(program, rng, heads * head_dim, 2.0));
            let (shape, sinks) =
                (Attention { heads, kv_heads, head_dim, mask }, (head_dim < 64).then(|| floats(rng, heads, 6.0)));
            Op::Attention { queries, keys, values, shape, sinks, chosen: None }
        });
    }
}

#[test]
fn sparse_attention() {
    let rng = &mut Rng::with_seed(14);
    for (block, budget, skipped) in [(4, 70, 0), (4, 3, 1), (16, 2, 0), (1, 5, 0)] {
        let (choice, shape) = (
            Choice { dim: 20, block, budget, skipped },
            Attention { heads: 4, kv_heads: 2, head_dim: 40, mask: Mask::default() },
        );
        check(&[1, 2, 29, 32, 3, 188, 1, 1, 100, 7], |program| {
            let [queries, keys] = [60, 20].map(|width| input(program, rng, width, 1.0));
            let chosen = Some((program.push(Op::Choose { queries, keys, choice }), choice));
            let [queries, keys, values] = [160, 80, 80].map(|width| input(program, rng, width, 2.0));
            Op::Attention { queries, keys, values, shape, sinks: None, chosen }
        });
    }
}

#[test]
fn mamba() {
    let rng = &mut Rng::with_seed(15);
    for (head_dim, state_dim) in [(80, 128), (7, 13)] {
        let (rate, [step_bias, skip]) =
            ((0..6).map(|_| -rng.f32()).collect(), [2.0, 1.0].map(|size| floats(rng, 6, size)));
        let scan = Scan { heads: 6, head_dim, groups: 2, state_dim, rate, step_bias, step_limits: [0.1, 2.0], skip };
        check(ROW_COUNTS, |program| Op::Scan {
            input: input(program, rng, 6 * head_dim + 4 * state_dim, 2.0),
            step: input(program, rng, 6, 2.0),
            scan,
        });
    }
}

#[test]
fn convolution() {
    let rng = &mut Rng::with_seed(9);
    for (channels, length) in [(5, 1), (32, 2), (533, 4)] {
        let bias = (length != 2).then(|| floats(rng, channels, 1.0));
        let conv = Conv { taps: floats(rng, channels * length, 1.0), length, bias, silu: length != 1 };
        check(ROW_COUNTS, |program| Op::Conv(input(program, rng, channels, 2.0), conv));
    }
}

#[test]
fn delta_rule() {
    let rng = &mut Rng::with_seed(10);
    for (key_dim, value_dim, sharing) in
        [(128, 128, KeySharing::Grouped), (19, 70, KeySharing::Tiled), (8, 3, KeySharing::Grouped)]
    {
        let rate = (0..6).map(|_| -rng.f32()).collect();
        let rule = DeltaRule {
            key_heads: 2,
            key_dim,
            value_heads: 6,
            value_dim,
            sharing,
            rate,
            step_bias: floats(rng, 6, 2.0),
        };
        check(ROW_COUNTS, |program| {
            let [qkv, step, write] = [4 * key_dim + 6 * value_dim, 6, 6].map(|width| input(program, rng, width, 2.0));
            Op::DeltaRule { qkv, step, write, rule }
        });
    }
}

#[test]
fn a_nan_value_reaches_later_rows_and_no_earlier_one() {
    let rng = &mut Rng::with_seed(11);
    let mut table = floats(rng, 6 * 32, 1.0);
    table[3 * 32 + 5] = f32::NAN;
    let program = program(|program| {
        let [queries, keys] = [0, 1].map(|_| input(program, rng, 32, 1.0));
        let values = program.push(Op::Embed(Matrix::from_floats(Float::F32, 32, Float::F32.encode(&table))));
        Op::attention([queries, keys, values], Attention { heads: 1, kv_heads: 1, head_dim: 32, mask: Mask::default() })
    });
    for kernels in Kernels::available() {
        let found = run(&mut Cpu::new(&program, kernels, 1).unwrap(), &[6]);
        let spoiled: Vec<_> = found.chunks(32).map(|row| row.iter().any(|value| value.is_nan())).collect();
        assert_eq!(spoiled, [false, false, false, true, true, true]);
    }
}

#[test]
fn a_snapshot_stays_as_it_was_and_a_reused_page_keeps_nothing() {
    let program = program(|program| {
        let [queries, keys, values] = [0, 1, 2].map(|seed| input(program, &mut Rng::with_seed(seed), 32, 1.0));
        Op::attention([queries, keys, values], Attention { heads: 1, kv_heads: 1, head_dim: 32, mask: Mask::default() })
    });
    let (start, page) = (|| Cpu::new(&program, Kernels::best(), 1).unwrap(), StateId::Page(PageId(0)));
    let bytes = |snapshot: &Snapshot| (**snapshot).as_ref().to_vec();
    let (mut used, mut fresh) = (start(), start());
    run(&mut used, &[30]);
    let snapshot = used.export(page);
    let before = bytes(&snapshot);
    run(&mut used, &[2]);
    run(&mut fresh, &[2]);
    assert!(bytes(&snapshot) == before && bytes(&used.export(page)) != before);
    assert!(bytes(&used.export(page)) == bytes(&fresh.export(page)));
}
