//! No tuning changes a bit, and nor does cutting a step into submissions.

use std::sync::Arc;

use dewar_formats::{Float, Matrix, Quant};
use dewar_gpu::{Gpu, Method, Tuning};
use dewar_program::*;
use fastrand::Rng;

use crate::support::*;
use crate::{LIMITS, adapter, devices, open};

fn results(program: &Program, tuning: Tuning, chunks: &[usize]) -> Vec<f32> {
    run(&mut Gpu::tuned(program, devices()[0].clone(), tuning, LIMITS, 1 << 30).unwrap(), chunks)
}

/// Each kind of op that a knob or a cut bears on.
fn layer() -> Program {
    let rng = &mut Rng::with_seed(1);
    let mut matrix = |rows: usize, cols: usize| {
        Matrix::from_floats(Float::F32, cols, Float::F32.encode(&floats(rng, rows * cols, 0.1))).quantized(Quant::Bits4)
    };
    program(|program| {
        let embedded = input(program, &mut Rng::with_seed(2), 96, 1.0);
        let mut project = |rows| program.push(Op::Linear(embedded, Linear { weight: matrix(rows, 96), bias: None }));
        let [queries, keys, values, logits] = [640, 160, 160, 6].map(&mut project);
        let queries = program.push(Op::Norm(queries, Norm { group: 160, weight: vec![1.0; 160], epsilon: 1e-6 }));
        let shape = Attention::new(4, 1, 160);
        let attended = program.push(Op::attention([queries, keys, values], shape));
        let input = program.push(Op::Norm(attended, Norm { group: 640, weight: vec![1.0; 640], epsilon: 1e-6 }));
        let input = program.push(Op::Conv(input, Conv::new([0.3, 0.7].repeat(640), 2)));
        let [ups, downs] = [(32, 640), (640, 32)].map(|(rows, cols)| (0..6).map(|_| matrix(rows, cols)).collect());
        let routing = Routing::softmax(2);
        Op::Experts { input, logits, experts: Arc::new(Experts::new(routing, None, ups, downs)) }
    })
}

#[test]
fn no_value_of_any_knob_changes_a_bit() {
    let (program, usual, chunks) = (layer(), devices()[0].traits.tuning, [70, 1, 1, 3, 20]);
    let expected = results(&program, usual, &chunks);
    // Three tunings have every value between them.
    for turn in 0..3 {
        let tuning = devices()[0]
            .traits
            .method
            .knobs()
            .iter()
            .fold(usual, |tuning, knob| knob.turned(tuning, knob.values[turn % knob.values.len()]));
        assert!(results(&program, tuning, &chunks) == expected, "{tuning:?}");
    }
}

#[test]
fn float_dots_give_the_integer_sums_of_every_encoding() {
    let rng = &mut Rng::with_seed(3);
    let program = program(|program| {
        let input = input(program, rng, 256, 1.0);
        let linear = |weight| program.push(Op::Linear(input, Linear { weight, bias: None }));
        Op::Join(matrices(rng, 20, 256).into_iter().skip(3).map(linear).collect())
    });
    let [packed, floats] = [false, true]
        .map(|float_dots| results(&program, Tuning { float_dots, ..devices()[0].traits.tuning }, &[20, 1]));
    assert!(packed == floats);
}

#[test]
fn a_step_that_is_cut_after_every_line_of_workgroups_gives_the_same_bits() {
    let (program, tokens) = (layer(), Vec::from_iter(0..70));
    let pages = Vec::from_iter((0..6).map(PageId));
    let segments = [0, 1].map(|at| Segment::chain(&tokens[at..], 0, &pages[3 * at..], RecurrentSlot(at), 69));
    for method in devices().iter().map(|device| device.traits.method) {
        let device: Arc<_> = open(&adapter(), method).into();
        let mut gpu = Gpu::new(&program, device.clone(), LIMITS, 1 << 30).unwrap();
        let [whole, cut] = [usize::MAX, 1].map(|most_work| {
            device.pace.set(most_work);
            gpu.run(Step { segments: &segments }).unwrap().rows().flatten().copied().collect::<Vec<_>>()
        });
        assert!(whole == cut, "{}", Method::name(method));
    }
}
