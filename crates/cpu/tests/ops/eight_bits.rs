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

#[test]
fn attention_in_eight_bits() {
    crate::eight_bit_cache::check_attention(|program| {
        tiers().map(|kernels| on(program, kernels.with_kv_dtype(KvDtype::Int8))).collect()
    });
}

#[test]
fn a_nan_survives_the_rounding() {
    crate::attention::check_nan(|program| {
        tiers().map(|kernels| on(program, kernels.with_kv_dtype(KvDtype::Int8))).collect()
    });
}
