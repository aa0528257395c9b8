//! Plans the shortlist of each row's likeliest tokens, and reads it.

use dewar_program::Shortlist;

use super::{Compiler, Dispatch, Launch, Params, Var};
use crate::kernel::{CUDA_THREADS, CudaKernel, Kernel};
use crate::shader::{Shader, files};

/// Three of the best 40 tokens share one of this many buckets about once in a hundred rows.
const MOST_BUCKETS: usize = 1024;
/// Three tokens, each with its logit.
const BUCKET_WORDS: usize = 6;

impl Compiler<'_> {
    pub(super) fn shortlist(&mut self, logits: Var) -> Var {
        // A vision tower's output has all rows, and they are not logits.
        let buckets = if logits.rows.selected { logits.width.div_ceil(16).min(MOST_BUCKETS) } else { 0 };
        let out = self.var(logits.rows, BUCKET_WORDS * buckets);
        let (kernel, threads): (Kernel, _) = if self.is_cuda() {
            (CudaKernel::new("shortlist").into(), CUDA_THREADS)
        } else {
            (Shader::new(files!("scalars", "shortlist")).into(), 64)
        };
        let launch = Launch::new(kernel, move |counts| {
            [buckets.div_ceil(threads), logits.rows.count(counts.rows), (counts.shortlisted > 0).into()]
        });
        let params = Params::of(&[logits, out]).numbers([buckets]);
        self.dispatch(Dispatch { launches: vec![launch], params, ..Dispatch::default() });
        out
    }
}

/// No token that a bucket left out is above its third, so the largest third is the floor.
pub fn read_shortlist(buckets: &[u32], extra: Vec<f32>) -> Shortlist {
    let buckets = buckets.as_chunks::<BUCKET_WORDS>().0;
    let floor = buckets.iter().map(|bucket| f32::from_bits(bucket[5])).fold(f32::NEG_INFINITY, f32::max);
    let pairs = buckets.iter().flat_map(|bucket| [0, 2].map(|at| (bucket[at], f32::from_bits(bucket[at + 1]))));
    Shortlist { tokens: pairs.filter(|&(_, logit)| logit > floor).collect(), floor, extra }
}
