use dewar_cpu::{Cpu, Kernels};
use dewar_program::{Linear, Op};
use fastrand::Rng;

use crate::support::{matrices, program, trellises};

#[test]
fn packed_weights_stay_near_their_stored_size() {
    let (rng, cols) = (&mut Rng::with_seed(1), 1024);
    for weight in matrices(rng, 128, cols).into_iter().chain(trellises(rng, 128, cols)) {
        let (format, stored) = (weight.format(), weight.size());
        let linear =
            program(|program| Op::Linear(program.push(Op::InputEmbeddings(cols)), Linear { weight, bias: None }));
        let ratio = Cpu::footprint(&linear, Kernels::best(), 1, 1, 1).weights as f64 / stored as f64;
        assert!((0.9..=1.15).contains(&ratio), "{format}: {ratio}");
    }
}
