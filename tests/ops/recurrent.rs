use dewar_program::*;
use fastrand::Rng;

use crate::support::*;

#[test]
fn mamba() {
    let rng = &mut Rng::with_seed(15);
    for (head_dim, state_dim) in [(80, 128), (7, 13)] {
        let (rate, [dt_bias, skip]) =
            ((0..6).map(|_| -rng.f32()).collect(), [2.0, 1.0].map(|size| floats(rng, 6, size)));
        let scan = MambaScan { heads: 6, head_dim, groups: 2, state_dim, rate, dt_bias, dt_limits: [0.1, 2.0], skip };
        check(ROW_COUNTS, |program| Op::MambaScan {
            input: input(program, rng, 6 * head_dim + 4 * state_dim, 2.0),
            dt: input(program, rng, 6, 2.0),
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
        let rule =
            DeltaRule { key_heads: 2, key_dim, value_heads: 6, value_dim, sharing, rate, dt_bias: floats(rng, 6, 2.0) };
        check(ROW_COUNTS, |program| {
            let [qkv, dt, write] = [4 * key_dim + 6 * value_dim, 6, 6].map(|width| input(program, rng, width, 2.0));
            Op::DeltaRule { qkv, dt, write, rule }
        });
    }
}
