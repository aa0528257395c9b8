//! Makes row-wise ops the tail of the matmul before them. In a step of one row, the last block to finish a slice of the
//! product runs them on it, which saves a launch.

use crate::kernel::Kernel;
use crate::layout::LANES;
use crate::plan::rows::{Fused, numbers};
use crate::plan::{Compiler, Dispatch, Var};

const NONE: usize = u32::MAX as usize;

/// For each of the product's panels, the one slice of the chain that reads it, or `NONE`.
fn slices_of_panels(product: Var, chain: &Fused, slice: usize) -> Option<Vec<usize>> {
    let mut slices = vec![NONE; product.width / LANES];
    let inputs = chain.0.iter().flat_map(|instruction| instruction.vars.iter().skip(1));
    for input in inputs.filter(|input| input.id == product.id) {
        for column in input.offset.max(product.offset)..(input.offset + input.width).min(product.offset + product.width)
        {
            let (known, reader) = (&mut slices[(column - product.offset) / LANES], (column - input.offset) / slice);
            if ![NONE, reader].contains(&std::mem::replace(known, reader)) {
                return None;
            }
        }
    }
    Some(slices)
}

/// The words of `Tail` in `few_rows.cuh` and of its lists, but for the first. `None` if some slice has no panel to wait
/// for, or shares one.
fn tail_words(product: Var, chain: &Fused, [slice, count]: [usize; 2]) -> Option<Vec<usize>> {
    let (jobs, rows) = (product.rows.times, chain.rows().times);
    let slices = if count == 1 { vec![0; product.width / LANES] } else { slices_of_panels(product, chain, slice)? };
    let mut arrivals = vec![0; count];
    slices.iter().filter(|&&slice| slice != NONE).for_each(|&slice| arrivals[slice] += jobs / rows);
    let is_possible = [1, jobs].contains(&rows) && !arrivals.contains(&0);
    is_possible.then(|| [vec![count, (rows > 1).into()], slices, arrivals, vec![0; rows * count]].concat())
}

impl Compiler<'_> {
    /// The two become one dispatch, so that their values share no memory. Other steps launch the chain by itself.
    pub(in crate::plan) fn add_as_tail(&mut self, chain: Fused) {
        let (traits, slicing) = (self.traits, chain.slicing(self.traits));
        let product = self.dispatches.last_mut().and_then(|last| last.product.take());
        let product = product.filter(|_| traits.tuning.fuses_tails && !chain.is_for_trees());
        let (words, mut alone) = (product.and_then(|it| tail_words(it, &chain, slicing)), chain.into_dispatch(traits));
        let Some((words, matmul)) = words.zip(self.dispatches.last_mut()) else { return self.dispatches.push(alone) };

        let Dispatch { launches, params, state, .. } = matmul;
        let (tail_at, chain_at) = (params.word_count(), params.word_count() + 1 + words.len());
        *params = std::mem::take(params).then(numbers([chain_at]).numbers(words)).then(alone.params);
        *state = alone.state;
        let mut separate = alone.launches.remove(0);
        for (launch, at) in [(&mut launches[0], tail_at), (&mut separate, chain_at)] {
            let Kernel::Cuda(kernel) = &mut launch.kernel else { unreachable!("only CUDA has tails") };
            kernel.argument = at;
        }
        launches.push(separate.only_if(|counts| counts.rows != [1, 1]));
    }
}
