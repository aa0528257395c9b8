//! Attention on inputs that 8 bits do not hold exactly.

use dewar_formats::{Float, Matrix};
use dewar_program::*;
use fastrand::Rng;

use crate::support::*;

/// The case with this size is of latent attention.
const LATENT_DIM: usize = 136;

/// Rounding errors have no bias, so against the reference they stay small both at worst and on average.
pub fn check_attention(start: impl Fn(&Program) -> Vec<(String, Box<dyn Executor>)>) {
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
        (3, 1, LATENT_DIM, None, None),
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
            let shape = Attention::new(heads, kv_heads, head_dim).masked(Mask { window, ..Mask::default() });
            let latent_start = (head_dim == LATENT_DIM).then_some(40);
            Op::Attention {
                queries,
                keys,
                values: latent_start.map_or(values, |_| keys),
                shape: Attention { latent_start, ..shape },
                sinks: (head_dim == 80).then(|| floats(rng, heads, 3.0)),
                top_blocks,
            }
        });
        let whole = [chunks.iter().sum()];
        let expected = reference_results(&program, &whole);
        let size = |values: &mut dyn Iterator<Item = f32>| values.map(|value| value * value).sum::<f32>().sqrt();
        for (name, mut executor) in start(&program) {
            let found = run(&mut *executor, &chunks);
            let errors = || found.iter().zip(&expected).map(|(found, expected)| (found - expected).abs());
            let relative = size(&mut errors()) / size(&mut expected.iter().copied());
            // A latent has one scale, where other keys have one for each 32 dimensions.
            let worst = if head_dim == LATENT_DIM { 0.06 } else { 0.04 };
            assert!(relative < 0.015 && errors().all(|error| error < worst), "{name}, {head_dim}: {relative}");
            assert!(run(&mut *executor, &whole) == found, "{name} depends on the chunks");
        }
    }
}
