//! Plans row-wise ops, such as RMSNorm and RoPE. Consecutive ones are fused, as instructions of one dispatch.

use dewar_program::{Activation, DynamicConv, Function, Glu, Norm, Rope};

use super::{Compiler, Dispatch, Launch, Params, Part, Rows, Var};
use crate::kernel::{CUDA_THREADS, CudaKernel};
use crate::layout::BLOCK;
use crate::shader::{Shader, files};
use crate::traits::{Method, Traits};

/// The workgroup's memory holds a word for each expert, and a thread for each one that is chosen.
pub const MOST_EXPERTS: usize = 2048;
pub const MOST_ROUTES: usize = 128;
/// The most columns that a thread computes before it writes them.
const BATCH: usize = 8;
const WHOLE_ROW: usize = 1 << 30;
/// As in `rows.cuh`: from this many rows on, a CUDA block takes several slices.
const MANY_ROWS: usize = 32;
const SLICES_OF_MANY_ROWS: usize = 8;

macro_rules! opcodes {
    (by column: $($by_column:ident = $gives:literal),*; by slice: $($by_slice:ident = $writes:literal),*; in CUDA alone: $($in_cuda:ident),*) => {
        #[derive(Clone, Copy, PartialEq, Eq)]
        pub enum Opcode { $($by_column,)* $($by_slice,)* $($in_cuda),* }

        impl Opcode {
            #[cfg(test)]
            const NAMES: &[&str] = &[$(stringify!($by_column),)* $(stringify!($by_slice),)* $(stringify!($in_cuda)),*];

            /// The WGSL that runs the instruction `it`.
            fn call(self) -> &'static str {
                match self {
                    $(Self::$by_column => concat!(
                        "for (var first = it.first + thread; first < it.end; first += BATCH * THREADS) {",
                        " var results: array<f32, BATCH>; for (var index = 0u; index < BATCH; index++) {",
                        " results[index] = ", $gives, "(it, batched_column(it, first, index)); }",
                        " write_batch(it, first, &results); }",
                    ),)*
                    $(Self::$by_slice => concat!($writes, "(it);"),)*
                    $(Self::$in_cuda)|* => unreachable!("a plan is for its device's method"),
                }
            }
        }
    };
}

opcodes! {
    by column: Activate = "activate", Add = "add", Bias = "add_bias", BroadcastMul = "broadcast_mul",
        Clamp = "clamped", ClampedGate = "clamped_gate", Copy = "copy", DynamicConv = "dynamic_conv", ExpertBias = "add_expert_bias",
        Gate = "gate", Gelu = "gelu", GeluGate = "gelu_gate", Mean = "mean", Merge = "merged_splits", Mix = "mixed",
        Multiply = "multiply", Rope = "apply_rope", Scale = "scaled", Select = "select_row", SoftCap = "soft_cap",
        Softplus = "apply_softplus", SquaredRelu = "squared_relu", TanhGelu = "tanh_gelu", Trim = "trim";
    by slice: CommitKv = "commit_kv", GateScore = "gate_score", Keep = "keep", Narrow = "narrow", Norm = "norm",
        Quantize = "quantize", Rotate = "rotate", Route = "route", Store = "store", SubtractMean = "subtract_mean";
    in CUDA alone: CommitIndexKey, QuantizeQueries, StoreIndexKey
}

impl Opcode {
    /// Whether it looks beyond any slice of what earlier instructions wrote.
    fn needs_whole_row(self) -> bool {
        use Opcode::*;
        matches!(self, GateScore | DynamicConv | SubtractMean | Mean | Narrow | Route | BroadcastMul | Multiply)
    }
}

/// How a linear layer takes its input. Zeros fill the last block.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum InputFormat {
    Floats,
    /// In 8 bits, with a scale and sums for each block.
    Blocks,
    /// The same, with each level as an f32.
    FloatBlocks,
    /// In f16, with a scale for the row.
    Halves,
}

impl InputFormat {
    pub fn words(self, blocks: usize) -> usize {
        match self {
            Self::Floats => BLOCK * blocks,
            Self::Blocks => (BLOCK / 4 + 4) * blocks,
            Self::FloatBlocks => (BLOCK + 4) * blocks,
            Self::Halves => BLOCK / 2 * blocks + 4,
        }
    }
}

pub struct Instruction {
    pub code: Opcode,
    pub rows: Rows,
    pub width: usize,
    /// The columns that must stay in one workgroup, such as a head.
    pub unit: usize,
    /// The output, and two inputs. One that is not needed repeats another.
    pub vars: Vec<Var>,
    pub more: Params,
    pub state: Option<Part>,
}

impl Instruction {
    pub fn new(code: Opcode, out: Var, inputs: &[Var], more: Params) -> Self {
        let vars = vec![out, inputs[0], inputs[inputs.len() - 1]];
        let unit = if code.needs_whole_row() { WHOLE_ROW } else { 1 };
        Self { code, rows: out.rows, width: out.width, unit, vars, more, state: None }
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

    /// The fewest columns, in whole multiples of `least`, for which each workgroup reads only what it wrote itself.
    fn slice(&self, least: usize, widest: usize) -> usize {
        let written = || self.0.iter().filter_map(|instruction| instruction.vars.first());
        let is_shifted = |read: &Var| written().any(|out| out.id == read.id && out.offset != read.offset);
        let can_be_sliced = !self.0.iter().any(|instruction| instruction.vars.iter().skip(1).any(is_shifted));
        let holds_units = |slice: &usize| self.0.iter().all(|instruction| slice.is_multiple_of(instruction.unit));
        let slice = (least..widest).step_by(least).find(holds_units).filter(|_| can_be_sliced);
        slice.unwrap_or(widest.next_multiple_of(least))
    }

    fn shader(&self, threads: usize, slice: usize) -> Shader {
        let call = |(index, instruction): (usize, &Instruction)| {
            format!("    {{ let it = instruction({index}u, group, thread); {} }}\n", instruction.code.call())
        };
        let calls: Vec<_> = self.0.iter().enumerate().map(call).collect();
        let calls = calls.join("    storageBarrier();\n    workgroupBarrier();\n");
        (Shader::new(files!("scalars", "rows_attention", "rows_experts", "rows")).with("THREADS", threads))
            .with("BATCH", (slice / threads).next_power_of_two().min(BATCH))
            .with("MOST_EXPERTS", MOST_EXPERTS)
            .with_function(&format!("fn chain(group: vec3<u32>, thread: u32) {{\n{calls}}}"))
    }

    pub fn rows(&self) -> Rows {
        self.0[0].rows
    }

    pub fn is_for_trees(&self) -> bool {
        self.0.iter().all(|instruction| instruction.code == Opcode::Keep)
    }

    /// The columns of a slice, and the slices in a row.
    pub fn slicing(&self, traits: Traits) -> [usize; 2] {
        let widest = self.0.iter().map(|instruction| instruction.width).max().unwrap_or(0).max(1);
        let slice =
            self.slice(if traits.method == Method::Cuda { CUDA_THREADS } else { traits.tuning.row_threads }, widest);
        [slice, widest.div_ceil(slice)]
    }

    pub fn into_dispatch(self, traits: Traits) -> Dispatch {
        const HEADER: usize = 3;
        let ([slice, slices], rows, is_for_trees) = (self.slicing(traits), self.rows(), self.is_for_trees());
        let launch = if traits.method == Method::Cuda {
            Launch::new(CudaKernel::new("rows"), move |counts| {
                let together = if counts.rows[0] >= MANY_ROWS { SLICES_OF_MANY_ROWS } else { 1 };
                [slices.div_ceil(together), rows.count(counts.rows), 1]
            })
        } else {
            Launch::new(self.shader(traits.tuning.row_threads, slice), move |counts| {
                [slices, rows.count(counts.rows), 1]
            })
        };
        let (state, count, mut more, mut list) = (self.state(), self.0.len(), Params::default(), Params::default());
        for Instruction { code, width, vars, more: own, .. } in self.0 {
            let views = if vars.is_empty() { Params::default().numbers([0; 6]) } else { Params::of(&vars) };
            list = list.numbers([width]).then(views).numbers([HEADER + more.word_count(), code as usize]);
            more = more.then(own);
        }
        let params = numbers([HEADER + more.word_count(), slice, count]).then(more).then(list);
        let launches = vec![launch.only_if(move |counts| !is_for_trees || counts.tree_rows > 0)];
        Dispatch { launches, params, state, ..Dispatch::default() }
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
        match self.fused.take() {
            Some(fused) if self.is_cuda() => self.add_as_tail(fused),
            fused => self.dispatches.extend(fused.map(|fused| fused.into_dispatch(self.traits))),
        }
    }

    /// An instruction that yields a new value, with the rows of its first input.
    pub(super) fn compute(&mut self, code: Opcode, width: usize, inputs: &[Var], more: Params) -> Var {
        let out = self.var(inputs[0].rows, width);
        self.push(Instruction::new(code, out, inputs, more));
        out
    }

    /// The same, for an instruction that works on each `unit` columns together.
    fn compute_by(&mut self, code: Opcode, unit: usize, input: Var, more: Params) -> Var {
        let out = self.var(input.rows, input.width);
        self.push(Instruction { unit, ..Instruction::new(code, out, &[input], more) });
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

    pub(super) fn glu(&mut self, up: Var, gate: Var, glu: Glu) -> Var {
        let (code, more) = match glu {
            Glu::Silu => return self.gate(up, gate, Activation::Silu),
            Glu::TanhGelu => (Opcode::GeluGate, Params::default()),
            Glu::Clamped { alpha, limit } => (Opcode::ClampedGate, Params::default().floats([&alpha, &limit])),
        };
        self.compute(code, up.width, &[up, gate], more)
    }

    pub(super) fn norm(&mut self, input: Var, Norm { group, weight, epsilon }: &Norm) -> Var {
        let more = numbers([*group, input.width / group]).floats([epsilon]).numbers([weight.len()]).floats(weight);
        self.compute_by(Opcode::Norm, *group, input, more)
    }

    pub(super) fn rope(&mut self, input: Var, rope: &Rope) -> Var {
        if !self.ropes.contains(rope) {
            self.ropes.push(rope.clone());
        }
        let before = self.ropes.iter().take_while(|&known| known != rope).map(|known| 2 * known.frequencies.len());
        let more = numbers([rope.head_dim, rope.frequencies.len(), before.sum()]);
        self.compute_by(Opcode::Rope, rope.head_dim, input, more)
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
            Function::Softplus => (Opcode::Softplus, Params::default()),
            Function::SoftCap(cap) => (Opcode::SoftCap, Params::default().floats([cap])),
            Function::Clamp(limits) => (Opcode::Clamp, Params::default().floats(limits)),
            Function::Multiply => (Opcode::Multiply, numbers([width / inputs[1].width])),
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
            InputFormat::Blocks | InputFormat::FloatBlocks => {
                let (out, level_words) = (self.var(input.rows, words), format.words(1) - 4);
                self.push(Instruction {
                    width: input.width,
                    ..Instruction::new(Opcode::Quantize, out, &[input], numbers([level_words]))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cuda_numbers_the_opcodes_alike() {
        let source = include_str!("../cuda/kernels/rows.cuh");
        let list = source.split_once("enum class Opcode : u32 {").unwrap().1.split_once('}').unwrap().0;
        assert_eq!(Vec::from_iter(list.split(',').map(str::trim)), Opcode::NAMES);
    }
}
