//! Compiles a program into dispatches.

mod attention;
mod cuda;
mod experts;
mod launch;
mod matmul;
mod recurrent;
mod rows;
mod shortlist;
mod split;
mod vars;

use std::collections::HashMap;
use std::sync::Arc;

use dewar_program::{Lookup, Ngrams, Op, PAGES, Program, Rope, SLOTS, SplitShape, Value};

pub use cuda::cuda_runs;
pub use launch::{Launch, Work};
pub use recurrent::MOST_STATE_DIM;
pub use rows::{MOST_EXPERTS, MOST_ROUTES};
pub use shortlist::read_shortlist;
pub use split::SplitPlan;
pub use vars::{Params, Var};

use crate::layout::BLOCK;
use crate::weights::Banks;
use crate::{Limits, Method, Traits};
use attention::AttentionOp;
use matmul::Projection;
use rows::{Fused, InputFormat};
use vars::{Block, Rows};

/// One op's part of each KV page, of each recurrent-state slot, or of each window page.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Part {
    pub kind: usize,
    pub index: usize,
}

/// One op on the GPU. Its launches are variants for different batch sizes, such as decode and prefill.
#[derive(Default)]
pub struct Dispatch {
    pub launches: Vec<Launch>,
    pub params: Params,
    pub bank: Option<usize>,
    pub state: Option<Part>,
    /// What a matmul writes, while row-wise ops may still become its tail.
    pub product: Option<Var>,
}

/// Rows that come from the host.
pub enum Feed {
    InputEmbeddings,
    /// The image embeddings that replace placeholder tokens' rows.
    Images,
    Lookup(Lookup),
    /// N-gram embeddings, and the offset of their token history in the part of a slot that the host keeps.
    Ngrams(Arc<Ngrams>, usize),
}

/// In a part of a pipeline: values that the host reads or writes before the dispatch with this index.
pub struct Transfer {
    pub before: usize,
    pub vars: Vec<Var>,
}

pub struct Plan {
    pub dispatches: Vec<Dispatch>,
    /// These put a tree's accepted rows into the state.
    pub commit: Vec<Dispatch>,
    pub feeds: Vec<(Feed, Var)>,
    pub transfers: Vec<Transfer>,
    pub ropes: Vec<Rope>,
    pub output: Var,
    pub shortlist: Var,
    pub split_plan: Option<SplitPlan>,
    /// Where each block of values starts, and the words for all.
    pub starts: Vec<usize>,
    pub len: usize,
}

impl Plan {
    pub fn all_dispatches(&self) -> impl Iterator<Item = &Dispatch> {
        let for_split = self.split_plan.iter().flat_map(|split_plan| split_plan.extras.iter().flatten().flatten());
        self.dispatches.iter().chain(&self.commit).chain(for_split)
    }
}

/// The bytes of each part of each kind of state, and the floats of a slot that the host keeps.
#[derive(Clone, Default)]
pub struct StateSizes {
    pub parts: [Vec<usize>; 3],
    pub history: usize,
    /// The part that each attention op reads.
    layers: Vec<Part>,
}

impl StateSizes {
    /// Of one whole page or slot.
    pub fn size(&self, kind: usize) -> usize {
        self.parts[kind].iter().sum::<usize>() + if kind == SLOTS { 4 * self.history } else { 0 }
    }
}

pub struct Compiled {
    /// The plan of the program, and then those of its passes.
    pub plans: Vec<Plan>,
    pub banks: Banks,
    pub state: StateSizes,
}

pub fn compile(program: &Program, traits: Traits, limits: Limits) -> Compiled {
    let mut banks = Banks::default();
    let (plan, [before_drafter, state]) = Compiler::new(traits, limits, &mut banks, None).run(program);
    let passes = (program.passes().iter())
        .map(|pass| Compiler::new(traits, limits, &mut banks, Some(before_drafter.clone())).run(pass).0);
    Compiled { plans: [plan].into_iter().chain(passes).collect(), banks, state }
}

struct Compiler<'a> {
    traits: Traits,
    limits: Limits,
    banks: &'a mut Banks,
    /// A pass is never committed.
    is_pass: bool,
    state: StateSizes,
    blocks: Vec<Block>,
    dispatches: Vec<Dispatch>,
    commit: Vec<Dispatch>,
    feeds: Vec<(Feed, Var)>,
    transfers: Vec<Transfer>,
    ropes: Vec<Rope>,
    split_plan: Option<SplitPlan>,
    /// The row-wise instructions that are not yet a dispatch.
    fused: Option<Fused>,
    /// Inputs as linear layers take them.
    operands: HashMap<(Var, InputFormat), Var>,
    /// The part of a page that holds each pair of keys and values.
    stored: HashMap<[Var; 2], Part>,
}

impl<'a> Compiler<'a> {
    /// For a pass, `before` is the model's own state, which the drafter's state follows.
    fn new(traits: Traits, limits: Limits, banks: &'a mut Banks, before: Option<StateSizes>) -> Self {
        Self {
            traits,
            limits,
            banks,
            is_pass: before.is_some(),
            state: before.unwrap_or_default(),
            blocks: Vec::new(),
            dispatches: Vec::new(),
            commit: Vec::new(),
            feeds: Vec::new(),
            transfers: Vec::new(),
            ropes: Vec::new(),
            split_plan: None,
            fused: None,
            operands: HashMap::new(),
            stored: HashMap::new(),
        }
    }

    /// Also returns the state's sizes without and with the drafter's part.
    fn run(mut self, program: &Program) -> (Plan, [StateSizes; 2]) {
        let (mut vars, mut before_drafter) = (HashMap::<Value, Var>::new(), StateSizes::default());
        if self.limits.split_channels > 0 && !self.is_pass {
            self.prepare_split(SplitShape::of(program).expect("room is left only for a model that can be split"));
        }
        let page_kinds = if self.is_pass { HashMap::new() } else { program.page_kinds() };
        for (index, op) in program.ops().iter().enumerate() {
            if let (Op::Linear(input, _), false) = (op, vars.contains_key(&Value(index))) {
                let later = (index..).zip(&program.ops()[index..]).filter_map(|(index, op)| match op {
                    Op::Linear(same, linear) if same == input => Some((Value(index), Projection::of(linear))),
                    _ => None,
                });
                let (values, projections): (Vec<_>, Vec<_>) = later.unzip();
                vars.extend(values.into_iter().zip(self.matmuls(vars[input], &projections, None)));
            } else if !matches!(op, Op::Linear(..)) {
                let inputs: Vec<Var> = op.inputs().iter().map(|input| vars[input]).collect();
                if let Op::Attention { keys, values, shape, .. } | Op::Store { keys, values, shape } = *op {
                    let kind = page_kinds.get(&[keys, values]).copied().unwrap_or(PAGES);
                    self.store_once([vars[&keys], vars[&values]], shape, kind);
                }
                vars.insert(Value(index), self.op(op, &inputs, program.shape(Value(index)).width));
            }
            if Value(index) == program.output() {
                before_drafter = self.state.clone();
            }
        }
        let output = vars[&program.output()];
        let output = if output.offset == 0 { output } else { self.join(&[output]) };
        let shortlist = self.shortlist(output);

        let counts = [self.limits.rows, self.limits.outputs];
        let (Self { mut blocks, dispatches, commit, feeds, transfers, ropes, state, split_plan, .. }, mut kept) =
            (self, vec![output.id, shortlist.id]);
        for (index, dispatch) in dispatches.iter().enumerate() {
            for view in dispatch.params.views() {
                assert!(view.extent(counts) <= blocks[view.id].len, "a dispatch stays within its values");
                blocks[view.id].use_in(index);
            }
        }
        feeds.iter().for_each(|(_, var)| blocks[var.id].use_in(0));
        for Transfer { before, vars } in &transfers {
            vars.iter().for_each(|var| blocks[var.id].use_in(*before));
        }
        for Var { id, .. } in split_plan.iter().flat_map(|split_plan| [split_plan.staged, split_plan.result]) {
            blocks[id].use_in(0);
            kept.push(id);
        }
        kept.extend(commit.iter().flat_map(|dispatch| dispatch.params.views()).map(|view| view.id));
        kept.into_iter().for_each(|id| blocks[id].use_in(dispatches.len()));
        let (starts, len) = vars::lay_out(&blocks);
        (
            Plan { dispatches, commit, feeds, transfers, ropes, output, shortlist, split_plan, starts, len },
            [before_drafter, state],
        )
    }

    fn op(&mut self, op: &Op, inputs: &[Var], width: usize) -> Var {
        match op {
            Op::Linear(..) => unreachable!("those with one input are compiled together"),
            Op::Embed(table) => self.embed(table),
            Op::Lookup(lookup) => self.feed(Feed::Lookup(lookup.clone()), width),
            Op::InputEmbeddings(_) => self.feed(Feed::InputEmbeddings, width),
            Op::Ngrams(ngrams) => {
                self.state.history += ngrams.history_len();
                self.feed(Feed::Ngrams(ngrams.clone(), self.state.history - ngrams.history_len()), width)
            }
            Op::GatedMlp { gate, up, down, glu, .. } => self.gated_mlp(inputs[0], [gate, up, down], *glu),
            Op::Experts { experts, .. } => self.experts(inputs[0], inputs[1], experts),
            Op::Attention { shape, sinks, top_blocks, .. } => {
                let (part, top_blocks) =
                    (self.stored[&inputs[1..3]], top_blocks.map(|(_, indexer)| (inputs[3], indexer)));
                self.state.layers.push(part);
                self.attention(AttentionOp {
                    queries: inputs[0],
                    part,
                    shape: *shape,
                    sinks: sinks.as_deref(),
                    top_blocks,
                })
            }
            &Op::CrossAttention { layer, shape, .. } => {
                let part = self.state.layers[layer];
                self.attention(AttentionOp { queries: inputs[0], part, shape, sinks: None, top_blocks: None })
            }
            Op::Indexer { indexer, .. } if self.is_cuda() => self.select_blocks_on_cuda(inputs[0], inputs[1], *indexer),
            Op::Indexer { indexer, .. } => self.select_blocks(inputs[0], inputs[1], *indexer),
            Op::Store { .. } => inputs[0].columns(0..0),
            Op::Conv(_, conv) => self.convolve(inputs[0], conv),
            Op::TokenShift(_) => self.token_shift(inputs[0]),
            Op::DeltaRule { rule, .. } => self.delta_rule(inputs, rule),
            Op::MambaScan { scan, .. } => self.scan(inputs, scan),
            Op::Norm(_, norm) => self.norm(inputs[0], norm),
            Op::Rope(_, rope) => self.rope(inputs[0], rope),
            Op::DynamicConv { dynamic_conv, .. } => self.dynamic_conv(inputs[0], inputs[1], dynamic_conv),
            Op::Apply(_, function) => self.apply(inputs, function, width),
            Op::Gate { activation, .. } => self.gate(inputs[0], inputs[1], *activation),
            Op::Add(..) => self.add(inputs[0], inputs[1]),
            Op::Join(_) => self.join(inputs),
            Op::SelectRows(_) => self.select(inputs[0]),
            Op::Prefetch { .. } => inputs[0].columns(0..0),
            Op::Send(_) => self.transfer(inputs.to_vec()),
            Op::Receive(shape) => {
                let var = self.var(Rows { selected: shape.selected, times: 1 }, width);
                self.transfer(vec![var])
            }
        }
    }

    fn is_cuda(&self) -> bool {
        self.traits.method == Method::Cuda
    }

    fn most_rows(&self, rows: Rows) -> usize {
        rows.count([self.limits.rows, self.limits.outputs])
    }

    /// Its rows are padded to whole blocks.
    fn var(&mut self, rows: Rows, width: usize) -> Var {
        let stride = width.next_multiple_of(BLOCK);
        Var { width, stride, rows, ..self.scratch(self.most_rows(rows) * stride) }
    }

    /// Words that a shader lays out itself.
    fn scratch(&mut self, len: usize) -> Var {
        self.blocks.push(Block { len: len.next_multiple_of(BLOCK), life: None });
        Var { id: self.blocks.len() - 1, offset: 0, width: 0, stride: 0, rows: Rows::ALL }
    }

    fn feed(&mut self, feed: Feed, width: usize) -> Var {
        let var = self.var(Rows::ALL, width);
        self.feeds.push((feed, var));
        var
    }

    /// Returns the first of `vars`.
    fn transfer(&mut self, vars: Vec<Var>) -> Var {
        self.end_fusion();
        // Nothing that comes after it may become the tail of a matmul before it.
        self.dispatches.last_mut().into_iter().for_each(|last| last.product = None);
        let first = vars[0];
        self.transfers.push(Transfer { before: self.dispatches.len(), vars });
        first
    }

    fn part(&mut self, kind: usize, words: usize) -> Part {
        self.state.parts[kind].push(4 * words);
        Part { kind, index: self.state.parts[kind].len() - 1 }
    }

    fn dispatch(&mut self, dispatch: Dispatch) {
        self.end_fusion();
        self.dispatches.push(dispatch);
    }
}
