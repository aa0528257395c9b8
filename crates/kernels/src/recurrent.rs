//! Recurrent kernels: causal conv1d, the gated delta rule and the Mamba-2 scan. Each takes one token, in prefill too.

use crate::isa::Isa;
use crate::math::{load_at, store_at, sum_of_squares, times_sigmoid};
use crate::{Kernels, LANES};

/// The vectors of value columns that are updated together.
const STRIP: usize = 4;

/// The floats in one head's delta-rule state, which is `[strip of value columns, key column, value column]`.
pub const fn delta_state_len(key_dim: usize, value_dim: usize) -> usize {
    key_dim * value_dim.next_multiple_of(STRIP * LANES)
}

/// One head's inputs for one token. The query and the key are not yet normed.
pub struct DeltaToken<'a> {
    pub query: &'a [f32],
    pub key: &'a [f32],
    pub value: &'a [f32],
    pub decay: f32,
    pub beta: f32,
    pub epsilon: f32,
}

/// The floats in one head's Mamba-2 state, which is `[vector of columns, state column, lane]`.
pub const fn mamba_state_len(head_dim: usize, state_dim: usize) -> usize {
    head_dim.next_multiple_of(LANES) * state_dim
}

/// One Mamba-2 head's inputs for one token. In the paper, `input`, `write`, `read` and `skip` are x, B, C and D.
pub struct MambaToken<'a> {
    pub input: &'a [f32],
    pub write: &'a [f32],
    pub read: &'a [f32],
    pub decay: f32,
    pub dt: f32,
    pub skip: f32,
}

impl Kernels {
    /// A causal convolution of `length` taps. `taps` and `window`, which holds the latest inputs, are both
    /// `[vector of channels, tap, lane]`. `bias` may be empty.
    pub fn convolve(
        self,
        input: &[f32],
        (taps, length): (&[f32], usize),
        bias: &[f32],
        silu: bool,
        window: &mut [f32],
        out: &mut [f32],
    ) {
        let (taps, window) = (taps.as_chunks().0, window.as_chunks_mut().0);
        vectorized!(self, |isa| {
            for (vector, (taps, window)) in taps.chunks_exact(length).zip(window.chunks_exact_mut(length)).enumerate() {
                let mut sum = if bias.is_empty() { isa.splat(0.0) } else { load_at(isa, bias, vector * LANES) };
                for tap in 0..length {
                    let x = match window.get(tap + 1) {
                        Some(later) => isa.load(later),
                        None => load_at(isa, input, vector * LANES),
                    };
                    isa.store(x, &mut window[tap]);
                    sum = isa.mul_add(x, isa.load(&taps[tap]), sum);
                }
                store_at(isa, if silu { times_sigmoid(isa, sum, sum) } else { sum }, out, vector * LANES);
            }
        })
    }

    /// The Mamba-2 update for one head.
    pub fn mamba_scan(self, token: &MambaToken, state: &mut [f32], out: &mut [f32]) {
        assert_eq!(state.len(), mamba_state_len(token.input.len(), token.write.len()));
        vectorized!(self, |isa| mamba_scan(isa, token, state, out))
    }

    /// The gated delta rule for one head.
    pub fn delta_rule(self, token: &DeltaToken, state: &mut [f32], out: &mut [f32]) {
        assert_eq!(state.len(), delta_state_len(token.key.len(), token.value.len()));
        vectorized!(self, |isa| delta_rule(isa, token, state, out))
    }
}

#[inline(always)]
fn delta_rule<I: Isa>(isa: I, token: &DeltaToken, state: &mut [f32], out: &mut [f32]) {
    let &DeltaToken { query, key, value, decay, beta, epsilon } = token;
    // The norms are folded into the scalars, so the loops can use the vectors as they are.
    let key_scale = 1.0 / libm::sqrtf(sum_of_squares(isa, key) + epsilon);
    let query_scale = 1.0 / libm::sqrtf((sum_of_squares(isa, query) + epsilon) * key.len() as f32);
    let cells = state.as_chunks_mut::<LANES>().0.as_chunks_mut::<STRIP>().0;
    for (strip, cells) in cells.chunks_exact_mut(key.len()).enumerate() {
        let mut recalled = [isa.splat(0.0); STRIP];
        for (cells, &key) in cells.iter().zip(key) {
            for v in 0..STRIP {
                recalled[v] = isa.mul_add(isa.load(&cells[v]), isa.splat(key), recalled[v]);
            }
        }
        let mut change = recalled;
        for v in 0..STRIP {
            let wanted = load_at(isa, value, (strip * STRIP + v) * LANES);
            let error = isa.mul_add(recalled[v], isa.splat(-decay * key_scale), wanted);
            change[v] = isa.mul(error, isa.splat(beta * key_scale));
        }
        let mut read = [isa.splat(0.0); STRIP];
        for ((cells, &key), &query) in cells.iter_mut().zip(key).zip(query) {
            for v in 0..STRIP {
                let cell = isa.mul_add(change[v], isa.splat(key), isa.mul(isa.load(&cells[v]), isa.splat(decay)));
                isa.store(cell, &mut cells[v]);
                read[v] = isa.mul_add(cell, isa.splat(query), read[v]);
            }
        }
        for v in 0..STRIP {
            store_at(isa, isa.mul(read[v], isa.splat(query_scale)), out, (strip * STRIP + v) * LANES);
        }
    }
}

#[inline(always)]
fn mamba_scan<I: Isa>(isa: I, token: &MambaToken, state: &mut [f32], out: &mut [f32]) {
    /// Independent accumulators, which hide the latency of each addition.
    const SUMS: usize = 8;
    let (decay, (writes, last_writes), (reads, last_reads)) =
        (isa.splat(token.decay), token.write.as_chunks::<SUMS>(), token.read.as_chunks::<SUMS>());
    for (vector, cells) in state.as_chunks_mut::<LANES>().0.chunks_exact_mut(token.write.len()).enumerate() {
        let input = load_at(isa, token.input, vector * LANES);
        let (change, mut sums) = (isa.mul(input, isa.splat(token.dt)), [isa.splat(0.0); SUMS]);
        let (cells, last_cells) = cells.as_chunks_mut::<SUMS>();
        for ((cells, writes), reads) in cells.iter_mut().zip(writes).zip(reads) {
            for i in 0..SUMS {
                let cell = isa.mul_add(change, isa.splat(writes[i]), isa.mul(isa.load(&cells[i]), decay));
                isa.store(cell, &mut cells[i]);
                sums[i] = isa.mul_add(cell, isa.splat(reads[i]), sums[i]);
            }
        }
        let mut sum = isa.mul(input, isa.splat(token.skip));
        for ((stored, &write), &read) in last_cells.iter_mut().zip(last_writes).zip(last_reads) {
            let cell = isa.mul_add(change, isa.splat(write), isa.mul(isa.load(stored), decay));
            isa.store(cell, stored);
            sum = isa.mul_add(cell, isa.splat(read), sum);
        }
        for part in sums {
            sum = isa.add(sum, part);
        }
        store_at(isa, sum, out, vector * LANES);
    }
}
