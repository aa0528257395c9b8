//! Plans row-wise ops, such as RMSNorm and RoPE. Consecutive ones are fused, as instructions of one dispatch.

use dewar_program::{Activation, DynamicConv, Function, Norm, Rope};

use super::{Compiler, Dispatch, Launch, Params, Part, Rows, Var};
use crate::layout::BLOCK;
use crate::shader::{Shader, files};

/// The columns of a workgroup, where no instruction needs the whole row.
const SLICE: usize = 1024;

macro_rules! opcodes {
    ($($name:ident = $in_shader:literal),*) => {
        #[derive(Clone, Copy, PartialEq, Eq)]
        pub enum Opcode { $($name),* }

        fn shader() -> Shader {
            Shader::new(files!("scalars", "rows_attention", "rows_experts", "rows"))
                $(.with($in_shader, Opcode::$name as usize))*
        }
    };
}

opcodes! {
    Activate = "ACTIVATE", Add = "ADD", GateScore = "GATE_SCORE", Bias = "BIAS", DynamicConv = "DYNAMIC_CONV",
    SubtractMean = "SUBTRACT_MEAN", Copy = "COPY", Gate = "GATE", Gelu = "GELU", Keep = "KEEP", Mean = "MEAN",
    Merge = "MERGE", Mix = "MIX", Narrow = "NARROW", Norm = "NORM", Quantize = "QUANTIZE", Rope = "ROPE",
    Rotate = "ROTATE", Route = "ROUTE", Scale = "SCALE", Select = "SELECT", CommitKv = "COMMIT_KV",
    BroadcastMul = "BROADCAST_MUL", SquaredRelu = "SQUARED_RELU", Store = "STORE", TanhGelu = "TANH_GELU", Trim = "TRIM"
}

impl Opcode {
    /// Whether it looks beyond a slice of what earlier instructions wrote.
    fn needs_whole_row(self) -> bool {
        use Opcode::*;
        matches!(
            self,
            GateScore
                | DynamicConv
                | SubtractMean
                | Mean
                | Narrow
                | Norm
                | Rope
                | Route
                | CommitKv
                | BroadcastMul
                | Store
        )
    }
}

/// How a linear layer takes its input. Zeros fill the last block.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum InputFormat {
    Floats,
    /// In 8 bits, with a scale and sums for each block.
    Blocks,
    /// In f16, with a scale for the row.
    Halves,
}

impl InputFormat {
    pub fn words(self, blocks: usize) -> usize {
        match self {
            Self::Floats => BLOCK * blocks,
            Self::Blocks => 12 * blocks,
            Self::Halves => BLOCK / 2 * blocks + 4,
        }
    }
}

pub struct Instruction {
    pub code: Opcode,
    pub rows: Rows,
    pub width: usize,
    /// The output, and two inputs. One that is not needed repeats another.
    pub vars: Vec<Var>,
    pub more: Params,
    pub state: Option<Part>,
}

impl Instruction {
    pub fn new(code: Opcode, out: Var, inputs: &[Var], more: Params) -> Self {
        let vars = vec![out, inputs[0], inputs[inputs.len() - 1]];
        Self { code, rows: out.rows, width: out.width, vars, more, state: None }
    }
}

pub struct Fused(pub Vec<Instruction>);

impl Fused {
    fn state(&self) -> Option<Part> {
        self.0.iter().find_map(|instruction| instruction.state)
    }

    fn can_take(&self, next: &Instruction) -> bool {
        // A dynamic convolution reads other rows, which other workgroups write.
        self.0[0].rows == next.rows && next.code != Opcode::DynamicConv && self.state().and(next.state).is_none()
    }

    /// Whether each workgroup would read only what it wrote itself, if it had only a slice of the columns.
    fn can_be_sliced(&self) -> bool {
        let written = || self.0.iter().filter_map(|instruction| instruction.vars.first());
        let is_shifted = |read: &Var| written().any(|out| out.id == read.id && out.offset != read.offset);
        !self.0.iter().any(|it| it.code.needs_whole_row() || it.vars.iter().skip(1).any(is_shifted))
    }

    pub fn into_dispatch(self) -> Dispatch {
        const HEADER: usize = 3;
        let widest = self.0.iter().map(|instruction| instruction.width).max().unwrap_or(0).max(1);
        let slice = if self.can_be_sliced() { SLICE } else { widest.next_multiple_of(BLOCK) };
        let (rows, state, count) = (self.0[0].rows, self.state(), self.0.len());
        let is_for_trees = self.0.iter().all(|instruction| instruction.code == Opcode::Keep);
        let (mut more, mut list) = (Params::default(), Params::default());
        for Instruction { code, width, vars, more: own, .. } in self.0 {
            let views = if vars.is_empty() { Params::default().numbers([0; 6]) } else { Params::of(&vars) };
            list = list.numbers([code as usize, width]).then(views).numbers([HEADER + more.word_count()]);
            more = more.then(own);
        }
        let launch = Launch::new(shader(), move |counts| {
            [widest.div_ceil(slice), rows.count(counts.rows), usize::from(!is_for_trees || counts.tree_rows > 0)]
        });
        let params = Params::default().numbers([HEADER + more.word_count(), count, slice]).then(more).then(list);
        Dispatch { launches: vec![launch], params, state, ..Dispatch::default() }
    }
}

pub fn numbers(numbers: impl IntoIterator<Item = usize>) -> Params {
    Params::default().numbers(numbers)
}

fn is_silu(activation: Activation) -> Params {
    numbers([matches!(activation, Activation::Silu).into()])
}

impl Compiler<'_> {
    pub(super) fn push(&mut self, instruction: Instruction) {
        if self.fused.as_ref().is_some_and(|fused| !fused.can_take(&instruction)) {
            self.end_fusion();
        }
        self.fused.get_or_insert(Fused(Vec::new())).0.push(instruction);
    }

    pub(super) fn end_fusion(&mut self) {
        self.dispatches.extend(self.fused.take().map(Fused::into_dispatch));
    }

    /// An instruction that yields a new value, with the rows of its first input.
    fn compute(&mut self, code: Opcode, width: usize, inputs: &[Var], more: Params) -> Var {
        let out = self.var(inputs[0].rows, width);
        self.push(Instruction::new(code, out, inputs, more));
        out
    }

    pub(super) fn add(&mut self, a: Var, b: Var) -> Var {
        self.compute(Opcode::Add, a.width, &[a, b], Params::default())
    }

    pub(super) fn bias(&mut self, input: Var, bias: &[f32]) -> Var {
        self.compute(Opcode::Bias, input.width, &[input], Params::default().floats(bias))
    }

    pub(super) fn gate(&mut self, input: Var, gate: Var, activation: Activation) -> Var {
        self.compute(Opcode::Gate, input.width, &[input, gate], is_silu(activation))
    }

    pub(super) fn norm(&mut self, input: Var, Norm { group, weight, epsilon }: &Norm) -> Var {
        let more = numbers([*group, input.width / group]).floats([epsilon]).numbers([weight.len()]).floats(weight);
        self.compute(Opcode::Norm, input.width, &[input], more)
    }

    pub(super) fn rope(&mut self, input: Var, rope: &Rope) -> Var {
        if !self.ropes.contains(rope) {
            self.ropes.push(rope.clone());
        }
        let before = self.ropes.iter().take_while(|&known| known != rope).map(|known| 2 * known.frequencies.len());
        self.compute(
            Opcode::Rope,
            input.width,
            &[input],
            numbers([rope.head_dim, rope.frequencies.len(), before.sum()]),
        )
    }

    pub(super) fn dynamic_conv(
        &mut self,
        input: Var,
        tap_deltas: Var,
        DynamicConv { taps, length }: &DynamicConv,
    ) -> Var {
        self.compute(
            Opcode::DynamicConv,
            input.width,
            &[input, tap_deltas],
            numbers([*length, tap_deltas.width / length]).floats(taps),
        )
    }

    pub(super) fn apply(&mut self, inputs: &[Var], function: &Function, width: usize) -> Var {
        let (code, more) = match function {
            Function::Columns(columns) => return inputs[0].columns(columns.clone()),
            Function::Activate { before, activation, after } => {
                (Opcode::Activate, is_silu(*activation).floats([before, after]))
            }
            Function::SquaredRelu => (Opcode::SquaredRelu, Params::default()),
            Function::Gelu => (Opcode::Gelu, Params::default()),
            Function::TanhGelu => (Opcode::TanhGelu, Params::default()),
            Function::SubtractMean => (Opcode::SubtractMean, Params::default()),
            Function::Scale(factor) => (Opcode::Scale, Params::default().floats([factor])),
            Function::AddBias(values) => return self.bias(inputs[0], values),
            Function::Mean { parts } => (Opcode::Mean, numbers([*parts])),
            Function::BroadcastMul => (Opcode::BroadcastMul, numbers([inputs[0].width])),
            Function::GateScore { parts } => (Opcode::GateScore, numbers([inputs[0].width / parts, *parts])),
        };
        self.compute(code, width, inputs, more)
    }

    pub(super) fn join(&mut self, parts: &[Var]) -> Var {
        let (out, mut first) = (self.var(parts[0].rows, parts.iter().map(|part| part.width).sum()), 0);
        for &part in parts {
            self.push(Instruction::new(
                Opcode::Copy,
                out.columns(first..first + part.width),
                &[part],
                numbers([part.width]),
            ));
            first += part.width;
        }
        out
    }

    pub(super) fn select(&mut self, input: Var) -> Var {
        let out = self.var(Rows::SELECTED, input.width);
        self.push(Instruction::new(Opcode::Select, out, &[input], Params::default()));
        out
    }

    pub(super) fn operand(&mut self, input: Var, format: InputFormat) -> Var {
        if let Some(&known) = self.operands.get(&(input, format)) {
            return known;
        }
        let words = format.words(input.width.div_ceil(BLOCK));
        let operand = match format {
            InputFormat::Blocks => {
                let out = self.var(input.rows, words);
                self.push(Instruction {
                    width: input.width,
                    ..Instruction::new(Opcode::Quantize, out, &[input], numbers([]))
                });
                out
            }
            InputFormat::Halves => self.compute(Opcode::Narrow, words, &[input], numbers([input.width])),
            InputFormat::Floats if input.width == words && input.offset.is_multiple_of(4) => input,
            InputFormat::Floats => self.compute(Opcode::Copy, words, &[input], numbers([input.width])),
        };
        *self.operands.entry((input, format)).or_insert(operand)
    }
}
