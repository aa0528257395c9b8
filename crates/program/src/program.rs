//! The compute graph: a list of ops whose shapes are checked as they are added.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use dewar_formats::{Encoding, Matrix, Source};

use crate::{Attention, Experts, Indexer, Linear, Op, PAGE_TOKENS, PAGES, Reach, Shape, Value, WINDOW_PAGES};

/// The most outputs in a step of a drafter's pass.
pub const PASS_OUTPUTS: usize = 32;

/// A copy of a drafter's pass 0 that scores only the likely part of the vocabulary, as in FR-Spec.
#[derive(Clone, Debug)]
pub struct ShortHead {
    pub pass: usize,
    /// The token of each of its logits, in rising order.
    pub tokens: Arc<[u32]>,
}

/// A model's compute graph, as ops in execution order. The model's last op yields the logits, and ops that maintain a
/// drafter's state may follow it. A *pass* is an auxiliary graph on the same executor, such as a drafter's forward pass
/// or one layer of a vision encoder.
#[derive(Clone, Default)]
pub struct Program {
    pub(crate) ops: Vec<Op>,
    shapes: Vec<Shape>,
    /// Where each layer's ops begin, and where those of the last end.
    layer_edges: Vec<usize>,
    /// Where a drafter's ops begin.
    pub(crate) drafter_start: Option<usize>,
    pub(crate) passes: Vec<Program>,
    pub(crate) short_head: Option<ShortHead>,
}

impl Program {
    /// Appends an op. Executors rely on the checks made here, which fail only through a fault in a family's code:
    /// tensors are checked against the model's settings as they are loaded.
    pub fn push(&mut self, op: Op) -> Value {
        let inputs: Vec<Shape> = op.inputs().into_iter().map(|input| self.shape(input)).collect();
        let selected = inputs.iter().any(|shape| shape.selected);
        assert!(inputs.iter().all(|shape| shape.selected == selected), "an op's inputs have the same rows");
        let needs_all_rows = op.has_state()
            || matches!(op, Op::Rope(..) | Op::CrossAttention { .. } | Op::DynamicConv { .. } | Op::SelectRows(_));
        assert!(!(selected && needs_all_rows), "ops that look at positions come before rows are selected");
        let widths: Vec<usize> = inputs.iter().map(|shape| shape.width).collect();
        let width = output_width(&op, &widths);
        self.shapes.push(Shape {
            width,
            selected: selected || matches!(op, Op::SelectRows(_) | Op::Receive(Shape { selected: true, .. })),
        });
        self.ops.push(op);
        Value(self.ops.len() - 1)
    }

    /// Notes that a layer begins here, or that the last has ended.
    pub fn mark_layer_edge(&mut self) {
        self.layer_edges.push(self.ops.len());
    }

    pub fn layers(&self) -> usize {
        self.layer_edges.len().saturating_sub(1)
    }

    /// The embedding counts as the first layer's. What comes after the last layer gives `layers()`.
    pub fn layer_of(&self, value: Value) -> usize {
        self.layer_edges.partition_point(|&edge| edge <= value.0).saturating_sub(1)
    }

    /// A copy in which `rewrite` pushes whatever takes each op's place, and returns its value. It is given the op's old
    /// value, and the new values of all ops before it.
    pub(crate) fn rewritten(&self, mut rewrite: impl FnMut(&mut Self, Value, &[Value]) -> Value) -> Self {
        let mut new = Self { passes: self.passes.clone(), short_head: self.short_head.clone(), ..Self::default() };
        let (mut renamed, mut starts) = (Vec::new(), vec![0]);
        for index in 0..self.ops.len() {
            renamed.push(rewrite(&mut new, Value(index), &renamed));
            starts.push(new.ops.len());
        }
        new.layer_edges = self.layer_edges.iter().map(|&edge| starts[edge]).collect();
        Self { drafter_start: self.drafter_start.map(|start| starts[start]), ..new }
    }

    /// The routed experts of each layer that has any.
    pub fn experts(&self) -> impl Iterator<Item = &Experts> {
        self.ops.iter().filter_map(|op| if let Op::Experts { experts, .. } = op { Some(&**experts) } else { None })
    }

    pub fn ops(&self) -> &[Op] {
        &self.ops
    }

    pub fn shape(&self, value: Value) -> Shape {
        self.shapes[value.0]
    }

    pub fn output(&self) -> Value {
        Value(self.drafter_start.unwrap_or(self.ops.len()) - 1)
    }

    /// The auxiliary graphs. Their stateful ops share, in order, the state of the ops that come after `output`.
    pub fn passes(&self) -> &[Program] {
        &self.passes
    }

    /// The keys, the values and the shape of each of the model's own attention ops.
    pub fn attention_layers(&self) -> impl Iterator<Item = ([Value; 2], Attention)> {
        self.ops[..self.drafter_start.unwrap_or(self.ops.len())].iter().filter_map(|op| match *op {
            Op::Attention { keys, values, shape, .. } | Op::Store { keys, values, shape } => {
                Some(([keys, values], shape))
            }
            _ => None,
        })
    }

    /// The kind of page for each of the model's own keys and values. They are in window pages if all their readers have
    /// a sliding window. A drafter's never are.
    pub fn page_kinds(&self) -> HashMap<[Value; 2], usize> {
        let mut kinds = HashMap::from_iter(self.attention_layers().map(|(pair, _)| (pair, WINDOW_PAGES)));
        let full = self.attention_layers().filter(|(_, shape)| shape.mask.window.is_none());
        kinds.extend(full.map(|(pair, _)| (pair, PAGES)));
        kinds
    }

    /// The longest of the model's sliding windows. Zero if it has none.
    pub fn window(&self) -> usize {
        self.attention_layers().filter_map(|(_, shape)| shape.mask.window).max().unwrap_or(0)
    }

    /// Every matrix that is held in memory, once: a tied head is the embedding.
    pub fn matrices(&self) -> Vec<&Matrix> {
        let (ops, mut known) = (self.ops.iter().chain(self.passes.iter().flat_map(Self::ops)), HashSet::new());
        let all = ops.flat_map(|op| if let Op::Embed(table) = op { vec![table] } else { op.matrices() });
        all.filter(|matrix| known.insert(matrix.id())).collect()
    }

    /// The files of all its weights.
    pub fn sources(&self) -> Vec<Source> {
        Source::distinct(self.matrices().into_iter().chain(self.looked_up()).flat_map(Matrix::sources))
    }

    /// The files that executors keep reading after the load, because their tables are too large to copy.
    pub fn looked_up_sources(&self) -> Vec<Source> {
        Source::distinct(self.looked_up().flat_map(Matrix::sources))
    }

    fn looked_up(&self) -> impl Iterator<Item = &Matrix> {
        self.ops.iter().flat_map(|op| match op {
            Op::Ngrams(ngrams) => ngrams.shards.iter().map(|(_, shard)| shard).collect(),
            Op::Lookup(lookup) => vec![&lookup.table],
            _ => vec![],
        })
    }

    /// The prefill batch size that gives each expert eight rows on average. A smaller batch is bound by memory
    /// bandwidth.
    pub fn rows_for_all_experts(&self) -> usize {
        let rows = |op: &Op| {
            if let Op::Experts { experts, .. } = op { 8 * experts.ups.len() / experts.routing.top_k } else { 0 }
        };
        self.ops.iter().map(rows).max().unwrap_or(0)
    }

    /// The number of active parameters for one token.
    pub fn active_weights(&self) -> usize {
        self.ops.iter().map(|op| op.for_one_row(|matrix| matrix.rows() * matrix.cols())).sum()
    }

    /// The bytes of routed experts that one token reads.
    pub fn routed_bytes(&self) -> usize {
        self.ops.iter().filter(|op| matches!(op, Op::Experts { .. })).map(|op| op.for_one_row(Matrix::size)).sum()
    }

    /// The multiply-adds of the linear layers and of attention, to read a prompt and predict one token.
    pub fn prefill_macs(&self, tokens: usize) -> usize {
        let macs = |(op, shape): (&Op, &Shape)| match op {
            Op::Attention { shape, .. } => {
                2 * shape.heads * shape.head_dim * (0..tokens).map(|at| keys_attended(op, at)).sum::<usize>()
            }
            _ => op.for_one_row(|matrix| matrix.rows() * matrix.cols()) * if shape.selected { 1 } else { tokens },
        };
        self.ops.iter().zip(&self.shapes).map(macs).sum()
    }

    /// The context length at which a token's attention costs as many multiply-adds as all its other ops. `None` if
    /// attention's cost does not grow.
    pub fn attention_parity(&self) -> Option<usize> {
        // Long enough for sliding windows to have filled.
        const STRIDE: usize = 4096;
        let [first, second, third] = [1, 2, 3].map(|strides| self.prefill_macs(strides * STRIDE));
        let growth = ((third - second) - (second - first)) / (STRIDE * STRIDE);
        (first / STRIDE).saturating_sub(growth * STRIDE / 2).checked_div(growth)
    }

    /// The bytes of weights, and of keys and values of `kv_element_bytes` each, that must be read to decode a token
    /// after `context` others.
    pub fn decode_bytes(&self, context: usize, kv_element_bytes: usize) -> usize {
        let bytes = |op: &Op| match op {
            Op::Attention { shape, .. } => kv_element_bytes * shape.cached_width() * keys_attended(op, context),
            _ => op.for_one_row(Matrix::size),
        };
        self.ops.iter().map(bytes).sum()
    }
}

fn keys_attended(op: &Op, position: usize) -> usize {
    let Op::Attention { shape, top_blocks, .. } = op else { return 0 };
    let most = top_blocks.map_or(usize::MAX, |(_, Indexer { block, budget, .. })| block * (budget + 1));
    shape.mask.visible(position, position..position + 1, position + 1).len().min(most)
}

fn output_width(op: &Op, inputs: &[usize]) -> usize {
    let project = |linear: &Linear, width: usize| {
        assert_eq!(linear.weight.cols(), width);
        assert!(linear.bias.as_ref().is_none_or(|bias| bias.len() == linear.weight.rows()));
        linear.weight.rows()
    };
    match op {
        Op::Embed(table) => {
            assert!(!matches!(table.encoding(), Encoding::Trellis(_)), "a trellis has no rows to look up");
            return table.cols();
        }
        Op::Lookup(lookup) => return lookup.table.cols(),
        Op::CrossAttention { shape, .. } => {
            assert!(inputs[0] == shape.heads * shape.head_dim && shape.mask.reach == Reach::BeforeSegment);
        }
        Op::InputEmbeddings(width) | Op::Receive(Shape { width, .. }) => return *width,
        Op::Prefetch { experts, .. } => {
            assert_eq!(inputs[0], experts.ups.len());
            return 0;
        }
        Op::Ngrams(ngrams) => return ngrams.width(),
        Op::Apply(_, function) => return function.width(inputs),
        Op::Indexer { indexer, .. } => {
            assert!(
                inputs[0].is_multiple_of(indexer.dim)
                    && inputs[1] == indexer.dim
                    && PAGE_TOKENS.is_multiple_of(indexer.block)
            );
            return indexer.budget;
        }
        Op::Experts { experts, .. } => {
            let inner = experts.ups[0].rows();
            let all_are = |matrices: &[Matrix], shape| {
                matrices.len() == inputs[1] && matrices.iter().all(|matrix| (matrix.rows(), matrix.cols()) == shape)
            };
            assert!(experts.gates.iter().chain([&experts.ups]).all(|matrices| all_are(matrices, (inner, inputs[0]))));
            assert!(all_are(&experts.downs, (inputs[0], inner)) && (1..=inputs[1]).contains(&experts.routing.top_k));
            let bias_lens = [inner, inner, inputs[0]].map(|outputs| outputs * inputs[1]);
            assert!(experts.biases.iter().all(|biases| biases.each_ref().map(Vec::len) == bias_lens));
            assert!(experts.routing.expert_scales.iter().all(|scales| scales.len() == inputs[1]));
        }
        Op::MambaScan { scan, .. } => {
            assert_eq!(inputs, [scan.heads * scan.head_dim + 2 * scan.groups * scan.state_dim, scan.heads]);
            assert!([&scan.rate, &scan.dt_bias, &scan.skip].iter().all(|values| values.len() == scan.heads));
            assert!(scan.heads.is_multiple_of(scan.groups) && scan.dt_limits[0] <= scan.dt_limits[1]);
            return scan.heads * scan.head_dim;
        }
        Op::Join(_) => return inputs.iter().sum(),
        Op::Store { shape, .. } => {
            assert_eq!(inputs, [shape.kv_heads * shape.head_dim; 2]);
            return 0;
        }
        Op::DynamicConv { dynamic_conv, .. } => {
            assert!(
                dynamic_conv.taps.len() == inputs[0] * dynamic_conv.length
                    && inputs[1].is_multiple_of(dynamic_conv.length)
            );
            assert!(inputs[0].is_multiple_of(inputs[1] / dynamic_conv.length));
        }
        Op::Linear(_, linear) => return project(linear, inputs[0]),
        Op::GatedMlp { gate, up, down, .. } => {
            assert_eq!(project(gate, inputs[0]), project(up, inputs[0]));
            return project(down, gate.weight.rows());
        }
        Op::DeltaRule { rule, .. } => {
            let (heads, values) = (rule.value_heads, rule.value_heads * rule.value_dim);
            assert_eq!(inputs, [2 * rule.key_heads * rule.key_dim + values, heads, heads]);
            assert!(heads.is_multiple_of(rule.key_heads) && rule.rate.len() == heads && rule.dt_bias.len() == heads);
            return values;
        }
        Op::Attention { keys, values, shape, sinks, top_blocks, .. } => {
            assert!(top_blocks.is_none() || shape.mask.window.is_none() && shape.latent_start.is_none());
            assert!(
                shape.latent_start.is_none_or(|start| start < shape.head_dim && keys == values && shape.kv_heads == 1)
            );
            assert!(sinks.as_ref().is_none_or(|sinks| sinks.len() == shape.heads));
            assert!(top_blocks.is_none_or(|(_, indexer)| inputs[3] == indexer.budget));
            assert_eq!(inputs[..3], [shape.heads, shape.kv_heads, shape.kv_heads].map(|heads| heads * shape.head_dim));
            assert!(shape.heads.is_multiple_of(shape.kv_heads));
        }
        Op::Norm(_, norm) => {
            assert!(inputs[0].is_multiple_of(norm.weight.len()) && norm.weight.len().is_multiple_of(norm.group))
        }
        Op::Rope(_, rope) => {
            assert!(inputs[0].is_multiple_of(rope.head_dim) && 2 * rope.frequencies.len() <= rope.head_dim);
        }
        Op::Conv(_, conv) => assert_eq!(conv.taps.len(), inputs[0] * conv.length),
        Op::Gate { .. } | Op::Add(..) => assert_eq!(inputs[0], inputs[1]),
        Op::TokenShift(_) | Op::SelectRows(_) | Op::Send(_) => {}
    }
    inputs[0]
}
