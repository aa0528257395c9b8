//! Plans the recurrent ops: conv1d, Gated DeltaNet and the Mamba-2 scan. A draft tree's inputs are kept, and a commit
//! replays the accepted ones.

use dewar_program::{Conv, DeltaRule, MambaScan};

use super::launch::PER_FLOAT;
use super::rows::{Instruction, Opcode, numbers};
use super::{Compiler, Dispatch, Launch, Params, Rows, SLOTS, Var, Work};
use crate::shader::{Shader, files};
use crate::tables::Counts;

/// The columns of a workgroup.
const COLUMNS: usize = 64;

struct Recurrence {
    shader: Shader,
    heads: usize,
    /// The columns of a head's output.
    columns: usize,
    /// The words of state for each column.
    depth: usize,
    /// The views that the shader takes. The last input stands in for any that are missing.
    views: usize,
    more: Params,
}

impl Recurrence {
    /// `each` gives where a head's three parts of the input start, and then its rate, dt bias and skip weight.
    fn scan(
        [heads, columns, state_dim]: [usize; 3],
        limits: Option<[f32; 2]>,
        each: impl Fn(usize) -> ([usize; 3], [f32; 3]),
    ) -> Self {
        let shader =
            (Shader::new(files!("scalars", "recurrent", "scan")).with("HEADS", heads).with("COLUMNS", columns))
                .with("STATE_DIM", state_dim)
                .with("IS_DELTA", limits.is_none())
                .with("EPSILON", DeltaRule::EPSILON);
        let more = Params::default().floats(&limits.unwrap_or_default());
        let more = (0..heads).map(each).fold(more, |more, (starts, floats)| more.numbers(starts).floats(&floats));
        Self { shader, heads, columns, depth: state_dim.next_multiple_of(4), views: 3, more }
    }
}

impl Compiler<'_> {
    fn recur(&mut self, inputs: &[Var], Recurrence { shader, heads, columns, depth, views, more }: Recurrence) -> Var {
        let words = heads * columns * depth;
        let (state, out) = (Some(self.part(SLOTS, words)), self.var(Rows::ALL, heads * columns));
        let dispatch = |out: Option<Var>, inputs: &[Var]| {
            let params = out.map_or(numbers([1, 0, 0]), |out| numbers([0]).view(out));
            let params = (0..views).fold(params, |params, index| params.view(inputs[index.min(inputs.len() - 1)]));
            let grid = move |counts: &Counts| [columns.div_ceil(COLUMNS), counts.branches.len(), heads];
            let launch = Launch::new(shader.clone(), grid).counted(move |counts, branch| Work {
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
        let shader = Shader::new(files!("scalars", "recurrent", "convolve")).with("CHANNELS", input.width);
        let shader = shader.with("LENGTH", *length).with("HAS_SILU", *silu);
        let more = Params::default().floats(bias.as_ref().unwrap_or(&vec![0.0; input.width])).floats(taps);
        self.recur(&[input], Recurrence { shader, heads: 1, columns: input.width, depth: *length, views: 1, more })
    }

    pub(super) fn token_shift(&mut self, input: Var) -> Var {
        self.convolve(input, &Conv { taps: [1.0, 0.0].repeat(input.width), length: 2, bias: None, silu: false })
    }

    pub(super) fn delta_rule(&mut self, inputs: &[Var], rule: &DeltaRule) -> Var {
        let each = |head: usize| {
            let [query, key, value] = rule.columns(head);
            ([value, key, query], [rule.rate[head], rule.dt_bias[head], 0.0])
        };
        self.recur(inputs, Recurrence::scan([rule.value_heads, rule.value_dim, rule.key_dim], None, each))
    }

    pub(super) fn scan(&mut self, inputs: &[Var], scan: &MambaScan) -> Var {
        let each = |head: usize| (scan.columns(head), [scan.rate[head], scan.dt_bias[head], scan.skip[head]]);
        self.recur(inputs, Recurrence::scan([scan.heads, scan.head_dim, scan.state_dim], Some(scan.dt_limits), each))
    }
}
