//! The graph's ops. Each yields one value: a row of floats for each token of the step.
//!
//! Functions such as `exp` come from `libm`, because the system's may change under a cache that is on disk.

mod attention;
mod experts;
mod function;
mod glu;
mod ngrams;
mod recurrent;

use std::sync::Arc;

use dewar_formats::Matrix;

pub use attention::{Attention, Indexer, Mask, Reach, Rope, Temperature};
pub use experts::{ExpertBiases, Experts, Routing, Scoring};
pub use function::Function;
pub use glu::Glu;
pub use ngrams::Ngrams;
pub use recurrent::{Conv, DeltaRule, KeySharing, MambaScan};

/// The result of the op with this index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Value(pub usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub width: usize,
    /// Whether the value has only the rows that `SelectRows` kept.
    pub selected: bool,
}

#[derive(Clone)]
pub struct Linear {
    pub weight: Matrix,
    pub bias: Option<Vec<f32>>,
}

/// A token embedding that is too large to copy, and so is read from its file at each step.
#[derive(Clone)]
pub struct Lookup {
    pub table: Matrix,
    /// The tokens of an image have this one's row.
    pub image_token: u32,
}

impl Lookup {
    /// `token` is as `Step::text_token`.
    pub fn apply(&self, token: Option<u32>, out: &mut [f32]) {
        self.table.decode_row(token.unwrap_or(self.image_token) as usize, out);
    }
}

/// RMSNorm over each run of `group` columns. The weight repeats if it is shorter than the row.
#[derive(Clone)]
pub struct Norm {
    pub group: usize,
    pub weight: Vec<f32>,
    pub epsilon: f32,
}

/// DFlash2's dynamic convolution. It is causal and depthwise, and keeps no state between segments. Each row adds its
/// own deltas to the taps, laid out as `[tap, group of channels]`.
#[derive(Clone)]
pub struct DynamicConv {
    /// `[tap, channel]`. The first tap meets the current row.
    pub taps: Vec<f32>,
    pub length: usize,
}

impl DynamicConv {
    /// `inputs` are a row and then its ancestors.
    pub fn apply<'a>(&self, inputs: impl Iterator<Item = &'a [f32]>, tap_deltas: &[f32], out: &mut [f32]) {
        let (width, groups) = (out.len(), tap_deltas.len() / self.length);
        out.fill(0.0);
        for ((taps, tap_deltas), input) in self.taps.chunks(width).zip(tap_deltas.chunks(groups)).zip(inputs) {
            let size = width / groups;
            for (((out, taps), input), delta) in
                out.chunks_mut(size).zip(taps.chunks(size)).zip(input.chunks(size)).zip(tap_deltas)
            {
                out.iter_mut().zip(taps).zip(input).for_each(|((out, tap), input)| *out += (tap + delta) * input);
            }
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Activation {
    Sigmoid,
    Silu,
}

impl Activation {
    pub fn apply(self, x: f32) -> f32 {
        let numerator = match self {
            Self::Sigmoid => 1.0,
            Self::Silu => x,
        };
        numerator / (1.0 + libm::expf(-x))
    }
}

#[allow(clippy::large_enum_variant, reason = "a program has a few hundred ops")]
#[derive(Clone)]
pub enum Op {
    /// The token embedding. An image's placeholder tokens take their rows from its `ImageSpan`.
    Embed(Matrix),
    Lookup(Lookup),
    /// Rows of this width that the caller supplies with each segment, such as hidden states or image patches.
    InputEmbeddings(usize),
    Norm(Value, Norm),
    Linear(Value, Linear),
    /// `down(glu(up(input), gate(input)))`
    GatedMlp {
        input: Value,
        gate: Linear,
        up: Linear,
        down: Linear,
        glu: Glu,
    },
    /// A mixture of experts. `logits` are the router's.
    Experts {
        input: Value,
        logits: Value,
        experts: Arc<Experts>,
    },
    Rope(Value, Rope),
    /// Ops with the same `keys` and `values` share one part of the KV cache.
    Attention {
        queries: Value,
        keys: Value,
        values: Value,
        shape: Attention,
        /// Learned attention sinks: for each head, an extra softmax logit that has no value.
        sinks: Option<Vec<f32>>,
        /// The result of an `Op::Indexer`. Where attention is sparse, these blocks replace the mask.
        top_blocks: Option<(Value, Indexer)>,
    },
    /// In a drafter's pass: attends to what the model's attention op of this number has cached, with
    /// `Reach::BeforeSegment`. It writes nothing.
    CrossAttention {
        queries: Value,
        layer: usize,
        shape: Attention,
    },
    /// The indices of each row's top-k blocks, or zeros where attention is dense.
    Indexer {
        queries: Value,
        keys: Value,
        indexer: Indexer,
    },
    /// Writes to the KV cache as `Attention` does, without attending. Its result has no columns.
    Store {
        keys: Value,
        values: Value,
        shape: Attention,
    },
    Conv(Value, Conv),
    DynamicConv {
        input: Value,
        tap_deltas: Value,
        dynamic_conv: DynamicConv,
    },
    /// The previous token's row, or zeros for a sequence's first token.
    TokenShift(Value),
    /// Gated DeltaNet. `dt` and `write` have a column for each value head, and the rule's beta is `sigmoid(write)`.
    DeltaRule {
        qkv: Value,
        dt: Value,
        write: Value,
        rule: DeltaRule,
    },
    /// `dt` has a column for each head.
    MambaScan {
        input: Value,
        dt: Value,
        scan: MambaScan,
    },
    Ngrams(Arc<Ngrams>),
    Apply(Vec<Value>, Function),
    /// `input * activation(gate)`
    Gate {
        input: Value,
        gate: Value,
        activation: Activation,
    },
    Add(Value, Value),
    /// Concatenates the inputs' columns.
    Join(Vec<Value>),
    /// Keeps the rows whose logits the step asks for.
    SelectRows(Value),
    /// A guess at the router's logits for later `experts`, whose weights can then be read ahead. It has no columns.
    Prefetch {
        logits: Value,
        experts: Arc<Experts>,
    },
    /// In a part of a `Pipeline`: hands these values to another part. Its result is the first of them.
    Send(Vec<Value>),
    /// One value that another part has sent.
    Receive(Shape),
}

/// An op's inputs, by shared or by mutable reference.
macro_rules! inputs {
    ($op:expr) => {
        match $op {
            Op::Embed(_) | Op::Lookup(_) | Op::InputEmbeddings(_) | Op::Ngrams(_) | Op::Receive(_) => vec![],
            Op::Norm(input, _)
            | Op::Linear(input, _)
            | Op::GatedMlp { input, .. }
            | Op::Rope(input, _)
            | Op::CrossAttention { queries: input, .. }
            | Op::Conv(input, _)
            | Op::TokenShift(input)
            | Op::Prefetch { logits: input, .. }
            | Op::SelectRows(input) => vec![input],
            Op::Gate { input: a, gate: b, .. }
            | Op::Add(a, b)
            | Op::Experts { input: a, logits: b, .. }
            | Op::Indexer { queries: a, keys: b, .. }
            | Op::MambaScan { input: a, dt: b, .. }
            | Op::Store { keys: a, values: b, .. }
            | Op::DynamicConv { input: a, tap_deltas: b, .. } => vec![a, b],
            Op::Attention { queries, keys, values, top_blocks: Some((top_blocks, _)), .. } => {
                vec![queries, keys, values, top_blocks]
            }
            Op::Attention { queries, keys, values, .. } => vec![queries, keys, values],
            Op::DeltaRule { qkv, dt, write, .. } => vec![qkv, dt, write],
            Op::Join(parts) | Op::Apply(parts, _) | Op::Send(parts) => parts.into_iter().collect(),
        }
    };
}

impl Op {
    /// Dense attention without sinks.
    pub fn attention([queries, keys, values]: [Value; 3], shape: Attention) -> Self {
        Self::Attention { queries, keys, values, shape, sinks: None, top_blocks: None }
    }

    pub fn swiglu(input: Value, [gate, up, down]: [Linear; 3]) -> Self {
        Self::GatedMlp { input, gate, up, down, glu: Glu::Silu }
    }

    pub fn inputs(&self) -> Vec<Value> {
        inputs!(self).into_iter().copied().collect()
    }

    pub(crate) fn with_inputs(mut self, rename: impl Fn(Value) -> Value) -> Self {
        inputs!(&mut self).into_iter().for_each(|input| *input = rename(*input));
        self
    }

    /// Whether the op keeps state in KV pages or in recurrent-state slots.
    pub fn has_state(&self) -> bool {
        matches!(
            self,
            Self::Attention { .. }
                | Self::Store { .. }
                | Self::Conv(..)
                | Self::DeltaRule { .. }
                | Self::TokenShift(_)
                | Self::Indexer { .. }
                | Self::MambaScan { .. }
                | Self::Ngrams(_)
        )
    }

    /// The matrices that the op multiplies by.
    pub fn matrices(&self) -> Vec<&Matrix> {
        match self {
            Self::Linear(_, linear) => vec![&linear.weight],
            Self::GatedMlp { gate, up, down, .. } => vec![&gate.weight, &up.weight, &down.weight],
            Self::Experts { experts, .. } => {
                experts.gates.iter().flatten().chain(&experts.ups).chain(&experts.downs).collect()
            }
            _ => vec![],
        }
    }

    /// The sum of `measure` over the matrices that are active for one token. For a MoE this is an average.
    pub fn for_one_row(&self, measure: impl Fn(&Matrix) -> usize) -> usize {
        let all = self.matrices().into_iter().map(measure).sum();
        if let Self::Experts { experts, .. } = self { all / experts.ups.len() * experts.routing.top_k } else { all }
    }
}
