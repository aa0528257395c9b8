//! Compiles a program into stages, with op fusion, and assigns their buffers by liveness.
//!
//! Consecutive row-wise ops become one stage, and so do linear layers with one input or with one for each head. An MLP's gate, activation and
//! requantization are one stage too.

use std::collections::HashMap;

use dewar_kernels::{BLOCK, Block, InputFormat, Kernels, LANES, PANEL};
use dewar_program::{Attention, Experts, Function, Glu, Linear, Op, PAGES, Program, Rope, SLOTS, Value};

use crate::buffers::{Place, Var};
use crate::stages::{
    Attend, Convolve, Delta, GateUp, Mamba, Matmul, Moe, NgramLookup, Operand, Prefetch, RowOp, SelectBlocks, Stage,
    Store, TokenShift,
};
use crate::state::StateLens;
use crate::weights::{Packed, PackedExpert, Packer};

pub struct Plan {
    pub stages: Vec<Stage>,
    pub places: Vec<Place>,
    pub ropes: Vec<Rope>,
    pub output: Var,
    pub state: StateLens,
}

/// The program's plan, and then that of each of its passes.
pub fn compile(program: &Program, kernels: Kernels) -> (Vec<Plan>, Packer) {
    let mut packer = Packer::default();
    // Lookahead meets these earlier, and the same file must serve with it and without.
    program.routers().for_each(|router| _ = packer.place(router));
    program.experts().for_each(|experts| _ = packer.place_experts(experts));
    let (own, before) = compile_one(program, kernels, &mut packer, None);
    let passes = program.passes().iter().map(|pass| compile_one(pass, kernels, &mut packer, Some(&before)).0);
    ([own].into_iter().chain(passes).collect(), packer)
}

/// A program's own state, which that of its drafter follows.
struct ModelState {
    lens: StateLens,
    /// For each attention op, its kind of page and where it starts in one.
    layers: Vec<(usize, usize)>,
}

/// A pass is given its `model`'s state.
fn compile_one(
    program: &Program,
    kernels: Kernels,
    packer: &mut Packer,
    model: Option<&ModelState>,
) -> (Plan, ModelState) {
    let (output, state) = (Var(program.output().0), model.map_or([0; 3], |model| model.lens));
    let plan = Plan { stages: vec![], places: vec![], ropes: vec![], output, state };
    let page_kinds = model.map_or_else(|| program.page_kinds(), |_| HashMap::new());
    let mut compiler =
        Compiler { kernels, plan, packer, model, page_kinds, quantized: HashMap::new(), stored: HashMap::new() };
    // The program's values are the first variables.
    for index in 0..program.ops().len() {
        let shape = program.shape(Value(index));
        compiler.new_var(shape.width, None, (shape.selected, 1));
    }
    let numbered: Vec<_> = program.ops().iter().enumerate().map(|(index, op)| (Var(index), op)).collect();
    let (before, after) = numbered.split_at(output.0 + 1);
    let [lens, _] = [before, after].map(|ops| {
        let groups = ops.chunk_by(|a, b| can_share_a_stage(program, a.1, b.1));
        groups.for_each(|group| compiler.lower(group));
        compiler.plan.state
    });
    let (layers, mut plan) =
        (program.attention_layers().map(|(pair, _)| compiler.stored[&pair]).collect(), compiler.plan);
    assign_buffers(&plan.stages, &mut plan.places, output);
    (plan, ModelState { lens, layers })
}

/// Whether both are linear layers that read one value, or some columns of one value each.
fn can_share_a_stage(program: &Program, first: &Op, second: &Op) -> bool {
    let source = |op: &Op| {
        let &Op::Linear(input, _) = op else { return None };
        Some(if let Op::Apply(whole, Function::Columns(_)) = &program.ops()[input.0] { whole[0] } else { input })
    };
    source(first).is_some() && source(first) == source(second)
}

struct Compiler<'a> {
    kernels: Kernels,
    plan: Plan,
    packer: &'a mut Packer,
    quantized: HashMap<(Var, InputFormat), Operand>,
    model: Option<&'a ModelState>,
    page_kinds: HashMap<[Value; 2], usize>,
    /// For each pair of keys and values, its kind of page and where it starts in one.
    stored: HashMap<[Value; 2], (usize, usize)>,
}

fn var(value: &Value) -> Var {
    Var(value.0)
}

/// Takes `len` more of a page or a slot, and returns where that starts.
fn reserve(total: &mut usize, len: usize) -> usize {
    *total += len;
    *total - len
}

impl Compiler<'_> {
    /// A group is one op, or several linear layers that can share a stage.
    fn lower(&mut self, group: &[(Var, &Op)]) {
        let (out, op) = group[0];
        let row_op = match op {
            Op::Embed(table) => RowOp::Embed(self.packer.place(table)),
            Op::Lookup(lookup) => RowOp::Lookup(lookup.clone()),
            Op::Norm(input, norm) => RowOp::Norm(var(input), norm.clone()),
            Op::Rope(input, rope) => {
                RowOp::Rope { input: var(input), head_dim: rope.head_dim, table: self.rope_table(rope) }
            }
            Op::Gate { input, gate, activation } => RowOp::Gate(var(input), var(gate), *activation),
            Op::Add(a, b) => RowOp::Add(var(a), var(b)),
            Op::InputEmbeddings(_) => RowOp::InputEmbeddings,
            Op::Join(parts) => RowOp::Join(parts.iter().map(var).collect()),
            Op::Apply(inputs, function) => RowOp::Apply(inputs.iter().map(var).collect(), function.clone()),
            Op::DynamicConv { input, tap_deltas, dynamic_conv } => {
                RowOp::DynamicConv(var(input), var(tap_deltas), dynamic_conv.clone())
            }
            Op::SelectRows(input) => RowOp::Select(var(input)),
            Op::Linear(..) => return self.linears(group),
            Op::GatedMlp { input, gate, up, down, glu } => {
                return self.gated_mlp(var(input), [gate, up, down], *glu, out);
            }
            Op::Experts { input, logits, experts } => return self.moe(var(input), var(logits), experts, out),
            Op::Prefetch { logits, experts } => {
                let slabs = self.packer.place_experts(experts).iter().map(|expert| expert.slab).collect();
                let prefetch = Prefetch { logits: var(logits), routing: experts.routing.clone(), slabs };
                return self.plan.stages.push(Stage::Prefetch(prefetch));
            }
            Op::Send(values) => return self.plan.stages.push(Stage::Transfer(values.iter().map(var).collect())),
            Op::Receive(_) => return self.plan.stages.push(Stage::Transfer(vec![out])),
            Op::Attention { queries, keys, values, shape, sinks, top_blocks } => {
                let (store, top_blocks) = (
                    self.store(keys, values, shape),
                    top_blocks.map(|(top_blocks, indexer)| (var(&top_blocks), indexer)),
                );
                let attend = Attend { queries: var(queries), store, sinks: sinks.clone(), top_blocks, out };
                return self.plan.stages.push(Stage::Attend(attend));
            }
            &Op::CrossAttention { ref queries, layer, shape } => {
                let (kind, start) = self.model.expect("only a pass has a model to attend to").layers[layer];
                // A shared store writes nothing, and no row sees its own segment, so it reads no keys or values.
                let (queries, kv_dtype) = (var(queries), self.kernels.kv_dtype);
                let store = Store { keys: queries, values: queries, shape, kv_dtype, kind, start, is_shared: true };
                return self.plan.stages.push(Stage::Attend(Attend {
                    queries,
                    store,
                    sinks: None,
                    top_blocks: None,
                    out,
                }));
            }
            Op::Indexer { queries, keys, indexer } => {
                let start = reserve(&mut self.plan.state[PAGES], SelectBlocks::page_len(indexer));
                let select_blocks =
                    SelectBlocks { queries: var(queries), keys: var(keys), out, indexer: *indexer, start };
                return self.plan.stages.push(Stage::SelectBlocks(select_blocks));
            }
            Op::MambaScan { input, dt, scan } => {
                let start = reserve(&mut self.plan.state[SLOTS], Mamba::slot_len(scan));
                let mamba = Mamba { input: var(input), dt: var(dt), out, scan: scan.clone(), start };
                return self.plan.stages.push(Stage::Mamba(mamba));
            }
            Op::Ngrams(ngrams) => {
                let start = reserve(&mut self.plan.state[SLOTS], ngrams.history_len().next_multiple_of(LANES));
                return self.plan.stages.push(Stage::NgramLookup(NgramLookup { ngrams: ngrams.clone(), out, start }));
            }
            Op::Store { keys, values, shape } => {
                let store = self.store(keys, values, shape);
                return self.plan.stages.push(Stage::Store(store));
            }
            Op::TokenShift(input) => {
                let width = self.plan.places[input.0].width;
                let start = reserve(&mut self.plan.state[SLOTS], width.next_multiple_of(LANES));
                return self.plan.stages.push(Stage::TokenShift(TokenShift {
                    input: var(input),
                    out,
                    part: start..start + width,
                }));
            }
            Op::Conv(input, conv) => {
                let start = reserve(&mut self.plan.state[SLOTS], Convolve::slot_len(conv));
                return self.plan.stages.push(Stage::Convolve(Convolve::new(var(input), out, conv, start)));
            }
            Op::DeltaRule { qkv, dt, write, rule } => {
                let start = reserve(&mut self.plan.state[SLOTS], Delta::slot_len(rule));
                let [qkv, dt, write] = [qkv, dt, write].map(var);
                return self.plan.stages.push(Stage::Delta(Delta { qkv, dt, write, out, rule: rule.clone(), start }));
            }
        };
        self.push_row_op(out, row_op);
    }

    fn store(&mut self, keys: &Value, values: &Value, &shape: &Attention) -> Store {
        let (pair, kv_dtype) = ([*keys, *values], self.kernels.kv_dtype);
        let (kind, is_shared) = (self.page_kinds.get(&pair).copied().unwrap_or(PAGES), self.stored.contains_key(&pair));
        let store = Store { keys: var(keys), values: var(values), shape, kv_dtype, kind, start: 0, is_shared };
        let new = || (kind, reserve(&mut self.plan.state[kind], shape.kv_heads * store.head_len()));
        Store { start: self.stored.entry(pair).or_insert_with(new).1, ..store }
    }

    fn push_row_op(&mut self, out: Var, op: RowOp) {
        let selected = |var: Var| self.plan.places[var.0].selected;
        match self.plan.stages.last_mut() {
            Some(Stage::Rows(ops)) if selected(ops[0].0) == selected(out) && !op.reads_other_rows() => {
                ops.push((out, op));
            }
            _ => self.plan.stages.push(Stage::Rows(vec![(out, op)])),
        }
    }

    fn rope_table(&mut self, rope: &Rope) -> usize {
        self.plan.ropes.iter().position(|known| known == rope).unwrap_or_else(|| {
            self.plan.ropes.push(rope.clone());
            self.plan.ropes.len() - 1
        })
    }

    fn linears(&mut self, group: &[(Var, &Op)]) {
        let matmul = |&(out, op): &(Var, &Op)| {
            let Op::Linear(input, linear) = op else { unreachable!("only linear layers are grouped") };
            let weights = self.packer.place(&linear.weight);
            (out, Matmul { bias: linear.bias.clone(), ..self.matmul(var(input), weights) })
        };
        let matmuls = group.iter().map(matmul).collect();
        self.plan.stages.push(Stage::Matmuls(matmuls));
    }

    fn gated_mlp(&mut self, input: Var, linears: [&Linear; 3], glu: Glu, out: Var) {
        let ([gate, up, down], biases) = (linears.map(|it| &it.weight), linears.map(|it| it.bias.clone()));
        let ([gate, up], inner) = (self.packer.interleave([gate, up]), down.cols());
        let down = self.packer.place(down);
        let (inner, down) = self.mlp(input, (Some(gate), glu), ([up, down], inner), biases, (1, &mut HashMap::new()));
        self.plan.stages.push(Stage::GateUp(inner));
        self.plan.stages.push(Stage::Matmuls(vec![(out, down)]));
    }

    fn moe(&mut self, input: Var, logits: Var, all: &Experts, out: Var) {
        let (Experts { routing, glu, downs, .. }, mut inners) = (all, HashMap::new());
        let packed = self.packer.place_experts(all);
        let expert = |(index, &PackedExpert { gate, up, down, .. })| {
            let weights = ([up, down], downs[0].cols());
            self.mlp(input, (gate, *glu), weights, all.biases_of(index), (routing.top_k, &mut inners))
        };
        let (experts, slabs) =
            (packed.iter().enumerate().map(expert).collect(), packed.iter().map(|it| it.slab).collect());
        let Place { width, selected, .. } = self.plan.places[out.0];
        let results = self.new_var(width, None, (selected, routing.top_k));
        self.plan.stages.push(Stage::Moe(Moe { logits, routing: routing.clone(), experts, slabs, results, out }));
    }

    /// An MLP's gate and up stage, and its down projection. Experts share the intermediate buffers in `inners`, which
    /// have `fan_out` rows for each row of the step.
    fn mlp(
        &mut self,
        input: Var,
        (gate, glu): (Option<Packed>, Glu),
        ([up, down], inner_width): ([Packed; 2], usize),
        [gate_bias, up_bias, bias]: [Option<Vec<f32>>; 3],
        (fan_out, inners): (usize, &mut HashMap<Option<InputFormat>, Operand>),
    ) -> (GateUp, Matmul) {
        let gate = gate.map(|gate| Matmul { bias: gate_bias, ..self.matmul(input, gate) });
        let up = Matmul { bias: up_bias, ..self.matmul(input, up) };
        let (format, rows) = (self.input_format(&down), (self.plan.places[input.0].selected, fan_out));
        let out = *inners.entry(format).or_insert_with(|| {
            let mut var = || self.new_var(inner_width, format, rows);
            match format {
                None => Operand::Floats(var()),
                Some(format) => Operand::Blocks { blocks: var(), remainder: var(), format },
            }
        });
        (GateUp { glu, gate, up, out }, Matmul { input: out, weights: down, bias })
    }

    fn input_format(&self, weights: &Packed) -> Option<InputFormat> {
        weights.unit.codes().map(|codes| self.kernels.input_format(codes))
    }

    /// Quantizes the input first if the weights need that, once for each input format.
    fn matmul(&mut self, input: Var, weights: Packed) -> Matmul {
        let Some(format) = self.input_format(&weights) else {
            return Matmul { input: Operand::Floats(input), weights, bias: None };
        };
        if !self.quantized.contains_key(&(input, format)) {
            let Place { width, selected, .. } = self.plan.places[input.0];
            let [blocks, remainder] = [(); 2].map(|()| self.new_var(width, Some(format), (selected, 1)));
            self.push_row_op(blocks, RowOp::Quantize(input, format));
            self.push_row_op(remainder, RowOp::Remainder(input, blocks, format));
            self.quantized.insert((input, format), Operand::Blocks { blocks, remainder, format });
        }
        Matmul { input: self.quantized[&(input, format)], weights, bias: None }
    }

    fn new_var(&mut self, cols: usize, format: Option<InputFormat>, (selected, fan_out): (bool, usize)) -> Var {
        // Spare room in each row keeps rows off the same cache sets, as widths are often powers of two.
        let (width, stride) = match format {
            None => (cols, (cols.next_multiple_of(PANEL) + PANEL) * size_of::<f32>()),
            Some(_) => (cols / BLOCK, (cols / BLOCK + 4).next_multiple_of(4) * size_of::<Block>()),
        };
        self.plan.places.push(Place { buffer: 0, live: [0, 0], width, stride, selected, fan_out });
        Var(self.plan.places.len() - 1)
    }
}

/// A buffer is free again only after the last stage that uses its variable, since a stage's tasks run in any order.
fn assign_buffers(stages: &[Stage], places: &mut [Place], output: Var) {
    let mut last_use: HashMap<Var, usize> = HashMap::new();
    for (index, stage) in stages.iter().enumerate() {
        last_use.extend(stage.vars().into_iter().map(|var| (var, index)));
    }
    last_use.insert(output, stages.len());
    let mut holders: Vec<Var> = Vec::new();
    for (index, stage) in stages.iter().enumerate() {
        for var in stage.vars() {
            if holders.contains(&var) {
                continue;
            }
            let buffer = holders.iter().position(|holder| last_use[holder] < index).unwrap_or_else(|| {
                holders.push(var);
                holders.len() - 1
            });
            holders[buffer] = var;
            (places[var.0].buffer, places[var.0].live) = (buffer, [index, last_use[&var] + 1]);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};

    use dewar_program::{PageId, RecurrentSlot, Segment, Step};

    use super::*;
    use crate::buffers::ActivationBuffers;
    use crate::stages::TokenShift;

    #[test]
    fn a_stage_cannot_touch_a_variable_whose_buffer_it_has_not_claimed() {
        let stages = [(0, 1), (1, 2), (2, 3)]
            .map(|(input, out)| Stage::TokenShift(TokenShift { input: Var(input), out: Var(out), part: 0..4 }));
        let mut places = [Place { buffer: 0, live: [0, 0], width: 4, stride: 64, selected: false, fan_out: 1 }; 5];
        assign_buffers(&stages, &mut places, Var(3));
        let mut buffers = ActivationBuffers::default();
        let segments = [Segment::chain(&[1], 0, &[PageId(0)], RecurrentSlot(0), 0)];
        buffers.prepare(&places, Step { segments: &segments }).unwrap();
        for (index, stage) in stages.iter().enumerate() {
            buffers.stage = index;
            for var in (0..places.len()).map(Var) {
                // SAFETY: nothing writes to the buffers.
                let read = catch_unwind(AssertUnwindSafe(|| unsafe { buffers.read_row::<f32>(var, 0).len() }));
                assert_eq!(read.is_ok(), stage.vars().contains(&var), "stage {index}, {var:?}");
            }
        }
    }
}
