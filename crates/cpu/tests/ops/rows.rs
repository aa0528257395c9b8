use dewar_program::*;
use fastrand::Rng;

use crate::support::*;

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
