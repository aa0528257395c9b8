use std::sync::Arc;

use dewar_formats::{Checkpoint, Encoding, Float, Matrix};
use dewar_program::*;
use fastrand::Rng;

use crate::support::*;
use crate::{executors, rounds_weights};

/// These tests have many cases of few tokens, so making a row for every token would take most of their time.
fn input(program: &mut Program, rng: &mut Rng, width: usize, size: f32) -> Value {
    first_inputs(program, rng, [ROW_COUNTS.iter().sum(), width], size)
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
fn long_rows() {
    let rng = &mut Rng::with_seed(19);
    for weight in matrices(rng, 20, 1280).into_iter().step_by(7) {
        check(ROW_COUNTS, |program| Op::Linear(input(program, rng, 1280, 1.0), Linear { weight, bias: None }));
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
    let (rng, usual) = (&mut Rng::with_seed(12), concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures"));
    let fixtures = std::path::PathBuf::from(std::env::var_os("DEWAR_TEST_FIXTURES").unwrap_or(usual.into()));
    for name in ["qwen3_5-mlx-fp", "qwen3_5-ct-nvfp4", "qwen3_5_moe-fp8", "nemotron_h_moe-modelopt"] {
        let path = fixtures.join(name);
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

/// With each weight rounded to f16. A trellis is rotated around its matmul, so it stays as it is.
fn in_f16(experts: &Experts) -> Arc<Experts> {
    let round = |matrix: &Matrix| match matrix.encoding() {
        Encoding::Trellis { .. } => matrix.clone(),
        _ => {
            let weights = matrix.decode_rows(0..matrix.rows()).concat();
            Matrix::from_floats(Float::F16, matrix.cols(), Float::F16.encode(&weights))
        }
    };
    let all = |matrices: &[Matrix]| Vec::from_iter(matrices.iter().map(round));
    Arc::new(Experts {
        routing: experts.routing.clone(),
        glu: experts.glu,
        biases: experts.biases.clone(),
        gates: experts.gates.as_deref().map(all),
        ups: all(&experts.ups),
        downs: all(&experts.downs),
    })
}

/// Inner values that are rounded differ from the reference's, so quantized and bf16 experts are held to one MLP each.
#[test]
fn experts() {
    let rng = &mut Rng::with_seed(13);
    for (glu, scoring, normalizes, is_biased) in [
        (Some(Glu::Silu), Scoring::Softmax, true, false),
        (Some(Glu::Silu), Scoring::Softmax, false, false),
        (None, Scoring::Sigmoid { bias: Some(floats(rng, 9, 0.5)) }, true, false),
        (Some(Glu::Clamped { alpha: 1.7, limit: 0.8 }), Scoring::Softmax, true, true),
    ] {
        let expert_scales = is_biased.then(|| floats(rng, 9, 2.0));
        let biases = is_biased.then(|| [150, 150, 256].map(|outputs| floats(rng, 9 * outputs, 0.5)));
        let routing = Routing { top_k: 3, scoring, normalizes, scale: 2.5, expert_scales };
        let mut nine = |rows, cols, floats_only: bool| {
            let mut all = matrices(rng, rows, cols);
            all.truncate(if floats_only { 2 } else { all.len() });
            all.extend(trellises(rng, rows, cols));
            (0..9).map(|_| all[rng.usize(..all.len())].clone()).collect()
        };
        let experts = Arc::new(Experts {
            routing,
            glu: glu.unwrap_or_default(),
            biases,
            gates: glu.map(|_| nine(150, 256, false)),
            ups: nine(150, 256, false),
            downs: nine(256, 150, true),
        });
        let with = |experts, rng: &mut Rng| {
            program(|program| Op::Experts {
                input: input(program, rng, 256, 1.0),
                logits: input(program, rng, 9, 4.0),
                experts,
            })
        };
        // Squared ReLU doubles the error of a rounded weight, which alone would take most of the tolerance.
        let same_inputs = rng.clone();
        let model = |name: &str| rounds_weights(name).then(|| with(in_f16(&experts), &mut same_inputs.clone()));
        check_against(&[1, 2, 5, 32], &with(experts.clone(), rng), model);
    }
    for down in matrices(rng, 256, 256) {
        let [gate, up] = [0, 1].map(|_| matrices(rng, 256, 256).remove(3));
        let routing = Routing::softmax(1);
        let [gates, ups, downs] = [&gate, &up, &down].map(|matrix| vec![matrix.clone(); 3]);
        let experts = Arc::new(Experts::new(routing, Some(gates), ups, downs));
        let same_input = |program: &mut Program| input(program, &mut Rng::with_seed(5), 256, 1.0);
        let routed =
            program(|program| Op::Experts { input: same_input(program), logits: input(program, rng, 3, 1.0), experts });
        let [gate, up, down] = [gate, up, down].map(|weight| Linear { weight, bias: None });
        let single = program(|program| Op::swiglu(same_input(program), [gate, up, down]));
        assert_same(&routed, &single, 20);
    }
}

#[test]
fn gated_mlp_with_float_weights() {
    let rng = &mut Rng::with_seed(3);
    let mut linear = |rows, cols, kind| Linear {
        weight: matrices(rng, rows, cols).remove(kind),
        bias: Some(floats(rng, rows, 0.1)),
    };
    // The last is f16, since bf16 may round the inner values.
    let (gate, up, down) = (linear(75, 50, 2), linear(75, 50, 2), linear(41, 75, 1));
    for glu in [Glu::Silu, Glu::TanhGelu, Glu::Clamped { alpha: 1.7, limit: 1.5 }] {
        let [gate, up, down] = [&gate, &up, &down].map(Linear::clone);
        check(ROW_COUNTS, |program| Op::GatedMlp { input: input(program, rng, 50, 4.0), gate, up, down, glu });
    }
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
        let fused = program(|program| Op::swiglu(input(program, &mut Rng::with_seed(5), 256, 1.0), [gate, up, down]));
        assert_same(&fused, &separate, 9);
    }
}

fn assert_same(a: &Program, b: &Program, rows: usize) {
    for ((name, mut a), (_, mut b)) in executors(a).into_iter().zip(executors(b)) {
        assert_eq!(run(&mut *a, &[rows]), run(&mut *b, &[rows]), "{name}");
    }
}
