//! Measures the machine's roofline (memory bandwidth and peak arithmetic) with the executor's threads and memory.

use std::hint::black_box;
use std::time::Instant;

use dewar_kernels::{Kernels, READ_STREAMS};
use dewar_program::StepError;

use crate::arithmetic::Arithmetic;
use crate::memory::Memory;
use crate::pool::Pool;

/// No power of two, so that a task's streams do not compete for the same cache sets.
const TASK_FLOATS: usize = 1021 << 10;
/// How far ahead to prefetch, in bytes. Whether it helps differs from CPU to CPU.
const LEADS: [usize; 3] = [0, 4096, 8192];

pub struct Limits {
    kernels: Kernels,
    pool: Pool<()>,
    memory: Memory,
}

impl Limits {
    /// It takes `most_bytes` of memory, but no more than 1 GiB, which is far more than any cache holds.
    pub fn new(kernels: Kernels, threads: usize, most_bytes: usize) -> Result<Self, StepError> {
        let task_bytes = TASK_FLOATS * size_of::<f32>();
        let mut memory = Memory::new((most_bytes / task_bytes).clamp(1, 256) * task_bytes)?;
        // Pages that were never written all read from one page of zeros.
        memory.all::<f32>().fill(1.0);
        Ok(Self { kernels, pool: Pool::new(threads), memory })
    }

    /// Bytes a second, for each number of streams and prefetch distance. The order is always the same.
    pub fn read_bandwidths(&mut self) -> Vec<f64> {
        let (kernels, values) = (self.kernels, &*self.memory.all::<f32>());
        let measure = |(streams, lead)| {
            let start = Instant::now();
            self.pool.run(values.len() / TASK_FLOATS, |task, ()| {
                black_box(kernels.read_loop(&values[task * TASK_FLOATS..][..TASK_FLOATS], streams, lead));
            });
            size_of_val(values) as f64 / start.elapsed().as_secs_f64()
        };
        READ_STREAMS.into_iter().flat_map(|streams| LEADS.map(|lead| (streams, lead))).map(measure).collect()
    }

    /// Multiply-adds a second, in an arithmetic that the tier has.
    pub fn peak(&mut self, arithmetic: Arithmetic) -> f64 {
        const ROUNDS: u64 = 200_000;
        let bare_loop = match arithmetic {
            Arithmetic::Int8 => Kernels::peak_loop,
            Arithmetic::Bf16 => Kernels::bf16_peak_loop,
            Arithmetic::F32 => Kernels::f32_peak_loop,
        };
        let (kernels, tasks) = (self.kernels, 64 * self.pool.threads());
        let macs = tasks as f64 * bare_loop(kernels, ROUNDS) as f64;
        let mut rates = [(); 5].map(|()| {
            let start = Instant::now();
            self.pool.run(tasks, |_, ()| _ = bare_loop(kernels, ROUNDS));
            macs / start.elapsed().as_secs_f64()
        });
        rates.sort_by(f64::total_cmp);
        rates[rates.len() / 2]
    }
}
