//! Plans the recurrent ops: conv1d, Gated DeltaNet and the Mamba-2 scan. A draft tree's inputs are kept, and a commit
//! replays the accepted ones.

use dewar_program::{Conv, DeltaRule, MambaScan, SLOTS};

use super::launch::PER_FLOAT;
use super::rows::{Instruction, Opcode, numbers};
use super::{Compiler, Dispatch, Launch, Params, Rows, Var, Work};
use crate::kernel::{CUDA_THREADS, CudaKernel, Kernel};
use crate::shader::{Shader, files};
use crate::tables::Counts;

/// Of the scans under CUDA.
pub const MOST_STATE_DIM: usize = 256;

struct Recurrence {
    kernel: Kernel,
    heads: usize,
    /// The columns of a head's output, and those of a workgroup.
    columns: [usize; 2],
    /// The tokens of a workgroup, for a kernel that has no heads and does not take them all.
    chunk: Option<usize>,
    /// The words of state for each column.
    depth: usize,
    /// The views that the kernel takes. The last input stands in for any that are missing.
    views: usize,
    more: Params,
}

impl Compiler<'_> {
    /// `each` gives where a head's three parts of the input start, and then its rate, dt bias and skip weight.
    fn scan_of(
        &self,
        [heads, columns, state_dim]: [usize; 3],
        limits: Option<[f32; 2]>,
        each: impl Fn(usize) -> ([usize; 3], [f32; 3]),
    ) -> Recurrence {
        let (kernel, own_columns, depth, shape) = if self.is_cuda() {
            let shape = numbers([heads, columns, state_dim, limits.is_none().into()]).floats(&[DeltaRule::EPSILON]);
            let kernel = CudaKernel::new(if state_dim <= 128 { "scan_128" } else { "scan_256" });
            (kernel.into(), 32, state_dim.next_multiple_of(32), shape)
        } else {
            let shader =
                (Shader::new(files!("scalars", "recurrent", "scan")).with("HEADS", heads).with("COLUMNS", columns))
                    .with("STATE_DIM", state_dim)
                    .with("IS_DELTA", limits.is_none())
                    .with("EPSILON", DeltaRule::EPSILON);
            (shader.into(), 64, state_dim.next_multiple_of(4), Params::default())
        };
        let more = shape.floats(&limits.unwrap_or_default());
        let more = (0..heads).map(each).fold(more, |more, (starts, floats)| more.numbers(starts).floats(&floats));
        Recurrence { kernel, heads, columns: [columns, own_columns], chunk: None, depth, views: 3, more }
    }

    fn recur(&mut self, inputs: &[Var], recurrence: Recurrence) -> Var {
        let Recurrence { kernel, heads, columns: [columns, own_columns], chunk, depth, views, more } = recurrence;
        let words = heads * columns * depth;
        let (state, out) = (Some(self.part(SLOTS, words)), self.var(Rows::ALL, heads * columns));
        let dispatch = |out: Option<Var>, inputs: &[Var]| {
            let params = out.map_or(numbers([1, 0, 0]), |out| numbers([0]).view(out));
            let params = (0..views).fold(params, |params, index| params.view(inputs[index.min(inputs.len() - 1)]));
            let grid = move |counts: &Counts| {
                [
                    columns.div_ceil(own_columns),
                    counts.branches.len(),
                    chunk.map_or(heads, |chunk| counts.longest.div_ceil(chunk)),
                ]
            };
            let launch = Launch::new(kernel.clone(), grid).counted(move |counts, branch| Work {
                arithmetic: PER_FLOAT * 4 * words * counts.branches[branch],
                weight_bytes: 0,
                state_bytes: 4 * words,
            });
            Dispatch { launches: vec![launch], params: params.then(more.clone()), state, ..Dispatch::default() }
        };
        if !self.is_pass {
            // Every row of a tree is an output.
            let kept: Vec<_> = inputs.iter().map(|input| self.var(Rows::SELECTED, input.width)).collect();
            for (&kept, &input) in kept.iter().zip(inputs) {
                self.push(Instruction {
                    rows: Rows::ALL,
                    ..Instruction::new(Opcode::Keep, kept, &[input], numbers([]))
                });
            }
            self.commit.push(dispatch(None, &kept));
        }
        self.dispatch(dispatch(Some(out), inputs));
        out
    }

    pub(super) fn convolve(&mut self, input: Var, Conv { taps, length, bias, silu }: &Conv) -> Var {
        let (kernel, own_columns, chunk, shape) = if self.is_cuda() {
            let chunk = (*length).max(16);
            let shape = numbers([input.width, *length, (*silu).into(), chunk]);
            (CudaKernel::new("convolve").into(), CUDA_THREADS, Some(chunk), shape)
        } else {
            let shader = Shader::new(files!("scalars", "recurrent", "convolve")).with("CHANNELS", input.width);
            (shader.with("LENGTH", *length).with("HAS_SILU", *silu).into(), 64, None, Params::default())
        };
        let more = shape.floats(bias.as_ref().unwrap_or(&vec![0.0; input.width])).floats(taps);
        let columns = [input.width, own_columns];
        self.recur(&[input], Recurrence { kernel, heads: 1, columns, chunk, depth: *length, views: 1, more })
    }

    pub(super) fn token_shift(&mut self, input: Var) -> Var {
        self.convolve(input, &Conv { taps: [1.0, 0.0].repeat(input.width), length: 2, bias: None, silu: false })
    }

    pub(super) fn delta_rule(&mut self, inputs: &[Var], rule: &DeltaRule) -> Var {
        let each = |head: usize| {
            let [query, key, value] = rule.columns(head);
            ([value, key, query], [rule.rate[head], rule.dt_bias[head], 0.0])
        };
        self.recur(inputs, self.scan_of([rule.value_heads, rule.value_dim, rule.key_dim], None, each))
    }

    pub(super) fn scan(&mut self, inputs: &[Var], scan: &MambaScan) -> Var {
        let each = |head: usize| (scan.columns(head), [scan.rate[head], scan.dt_bias[head], scan.skip[head]]);
        self.recur(inputs, self.scan_of([scan.heads, scan.head_dim, scan.state_dim], Some(scan.dt_limits), each))
    }
}
