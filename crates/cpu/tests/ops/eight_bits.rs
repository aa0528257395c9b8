//! Where the CPU rounds to 8 bits.

use dewar_cpu::{Cpu, KvDtype};
use dewar_formats::{Float, Matrix};
use dewar_program::*;
use fastrand::Rng;

use crate::support::*;
use crate::{on, tiers};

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
    for kernels in tiers() {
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

/// Rounding errors have no bias, so against the reference they stay small both at worst and on average.
#[test]
fn attention_in_eight_bits() {
    let rng = &mut Rng::with_seed(16);
    let chunks = [1, 2, 29, 32, 3, 188, 1, 1, 50, 7];
    for (heads, kv_heads, head_dim, window, sparse) in [
        (2, 2, 64, None, None),
        (6, 2, 7, None, None),
        (7, 1, 80, Some(260), None),
        (2, 1, 32, Some(1), None),
        (4, 1, 40, None, Some((4, 0))),
        (2, 1, 64, None, Some((4, 1))),
        (2, 1, 32, None, Some((8, 0))),
    ] {
        let program = program(|program| {
            let top_blocks = sparse.map(|(block, skipped)| {
                let ([queries, keys], indexer) = (
                    [96, 32].map(|width| input(program, rng, width, 1.0)),
                    Indexer { dim: 32, block, budget: 11, skipped },
                );
                (program.push(Op::Indexer { queries, keys, indexer }), indexer)
            });
            let [queries, keys, values] = [heads, kv_heads, kv_heads].map(|heads| {
                let values = floats(rng, TOKENS * heads * head_dim, 2.0);
                program.push(Op::Embed(Matrix::from_floats(Float::F32, heads * head_dim, Float::F32.encode(&values))))
            });
            let shape = Attention { heads, kv_heads, head_dim, mask: Mask { window, ..Mask::default() } };
            Op::Attention {
                queries,
                keys,
                values,
                shape,
                sinks: (head_dim == 80).then(|| floats(rng, heads, 3.0)),
                top_blocks,
            }
        });
        let whole = [chunks.iter().sum()];
        let expected = reference_results(&program, &whole);
        let size = |values: &mut dyn Iterator<Item = f32>| values.map(|value| value * value).sum::<f32>().sqrt();
        for kernels in tiers() {
            let mut cpu = Cpu::new(&program, kernels.with_kv_dtype(KvDtype::Int8), 2).unwrap();
            let found = run(&mut cpu, &chunks);
            let errors = || found.iter().zip(&expected).map(|(found, expected)| (found - expected).abs());
            let relative = size(&mut errors()) / size(&mut expected.iter().copied());
            assert!(
                relative < 0.015 && errors().all(|error| error < 0.04),
                "{:?}, {head_dim}: {relative}",
                kernels.tier()
            );
            assert!(run(&mut cpu, &whole) == found, "{:?} depends on the chunks", kernels.tier());
        }
    }
}

#[test]
fn a_nan_survives_the_rounding() {
    crate::attention::check_nan(|program| {
        tiers().map(|kernels| on(program, kernels.with_kv_dtype(KvDtype::Int8))).collect()
    });
}
