//! What only CUDA has: an 8-bit cache, tails, graphs, and bits that are the same on every card. wgpu runs these too, but
//! for the last.

use dewar_formats::{Float, Matrix, Quant};
use dewar_gpu::{Gpu, Method, Tuning};
use dewar_program::*;
use fastrand::Rng;

use crate::support::*;
use crate::{LIMITS, devices, executors};

#[test]
fn attention_in_eight_bits() {
    crate::eight_bit_cache::check_attention(executors);
}

/// Layers so wide that their row-wise ops have several slices, and their matmuls several blocks in a part.
fn layers() -> Program {
    const WIDTH: usize = 576;
    let rng = &mut Rng::with_seed(1);
    let mut matrix = |rows: usize, cols: usize| {
        let values = floats(rng, rows * cols, 0.1);
        Matrix::from_floats(Float::F32, cols, Float::F32.encode(&values)).quantized(Quant::Bits4)
    };
    let norm = |input, group| Op::Norm(input, Norm { group, weight: vec![1.0; group], epsilon: 1e-6 });
    program(|program| {
        let embedded = input(program, &mut Rng::with_seed(2), WIDTH, 1.0);
        let mut project = |rows| program.push(Op::Linear(embedded, Linear { weight: matrix(rows, WIDTH), bias: None }));
        let [queries, keys, values, qkv, dt, write] = [768, 256, 256, 384, 2, 2].map(&mut project);
        let queries = program.push(norm(queries, 256));
        let shape = Attention::new(3, 1, 256);
        let attended = program.push(Op::attention([queries, keys, values], shape));
        let qkv = program.push(Op::Conv(qkv, Conv::new([0.3, 0.7].repeat(384), 2)));
        let (rate, dt_bias, sharing) = (vec![-0.5; 2], vec![0.0; 2], KeySharing::Grouped);
        let rule = DeltaRule { key_heads: 1, key_dim: 160, value_heads: 2, value_dim: 32, sharing, rate, dt_bias };
        let recalled = program.push(Op::DeltaRule { qkv, dt, write, rule });
        let input = program.push(Op::Join(vec![attended, recalled]));
        let [gate, up, down] = [(WIDTH, 832), (WIDTH, 832), (64, WIDTH)]
            .map(|(rows, cols)| Linear { weight: matrix(rows, cols), bias: None });
        let fed = program.push(Op::swiglu(input, [gate, up, down]));
        let input = program.push(norm(fed, 64));
        let logits = program.push(Op::Linear(input, Linear { weight: matrix(5, 64), bias: None }));
        let [gates, ups, downs] =
            [(320, 64), (320, 64), (64, 320)].map(|(rows, cols)| (0..5).map(|_| matrix(rows, cols)).collect());
        let routing = Routing::softmax(2);
        Op::Experts { input, logits, experts: Experts::new(routing, Some(gates), ups, downs).into() }
    })
}

fn results(program: &Program, tuning: Tuning, chunks: &[usize]) -> Vec<f32> {
    run(&mut Gpu::tuned(program, devices()[0].clone(), tuning, LIMITS, 1 << 30).unwrap(), chunks)
}

/// The single rows after the second run from a graph.
#[test]
fn single_rows_give_the_bits_of_a_chunk_with_tails_and_without() {
    let (program, usual) = (layers(), devices()[0].traits.tuning);
    let expected = results(&program, usual, &[140]);
    for fuses_tails in [true, false] {
        let found = results(&program, Tuning { fuses_tails, ..usual }, &[64, 1, 1, 1, 1, 1, 3, 9, 59]);
        assert!(found == expected, "{fuses_tails}");
    }
}

/// The hash is of the build for a CPU. A card that differs has shown a fault in the kernels or in `tests/cuda`. A change
/// to the arithmetic must raise `CUDA_NUMERICS` too.
#[test]
fn every_card_gives_the_same_bits() {
    let (program, traits) = (layers(), devices()[0].traits);
    let found = results(&program, traits.tuning, &[140]);
    let expected = run(&mut reference::Reference::new(program), &[140]);
    let is_close = |(found, expected): &(&[f32], &[f32])| {
        let errors = found.iter().zip(*expected).map(|(a, b)| (a - b) * (a - b));
        errors.sum::<f32>() < 0.01 * expected.iter().map(|value| value * value).sum::<f32>()
    };
    // A route that is nearly a tie may go to another expert.
    assert!(found.chunks(64).zip(expected.chunks(64)).filter(is_close).count() > 125);
    let fnv = |hash: u64, value: &f32| (hash ^ u64::from(value.to_bits())).wrapping_mul(0x100_0000_01B3);
    let hash = found.iter().fold(0xCBF2_9CE4_8422_2325, fnv);
    assert!(traits.method != Method::Cuda || hash == 0xFAE6_0B34_51EA_D1DC, "{hash:#X}");
}
