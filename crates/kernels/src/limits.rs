//! Roofline microbenchmarks: peak int8 throughput and memory read bandwidth.

use crate::isa::Isa;
use crate::{Kernels, LANES};

/// The stream counts worth trying: the best one differs from CPU to CPU.
pub const READ_STREAMS: [usize; 5] = [1, 2, 4, 8, 16];

impl Kernels {
    /// Runs the tier's fastest 8-bit multiply-add loop, and returns the multiply-adds done.
    pub fn peak_loop(self, rounds: u64) -> u64 {
        with_isa!(self, |isa| isa.peak_loop(rounds))
    }

    /// Sums `values` as several interleaved streams, each fetched `lead` bytes ahead unless that is zero.
    pub fn read_loop(self, values: &[f32], streams: usize, lead: usize) -> f32 {
        const UNROLL: usize = 4;
        let runs = values.as_chunks::<LANES>().0.as_chunks::<UNROLL>().0;
        let len = runs.len() / streams;
        assert_eq!(len * streams * UNROLL * LANES, values.len());
        vectorized!(self, |isa| {
            let mut sums = [isa.splat(0.0); UNROLL];
            for index in 0..len {
                for stream in 0..streams {
                    for (sum, vector) in sums.iter_mut().zip(&runs[stream * len + index]) {
                        if lead > 0 {
                            isa.prefetch_once(vector.as_ptr().cast::<u8>().wrapping_add(lead));
                        }
                        *sum = isa.add(*sum, isa.load(vector));
                    }
                }
            }
            isa.reduce_sum(isa.add(isa.add(sums[0], sums[1]), isa.add(sums[2], sums[3])))
        })
    }
}
