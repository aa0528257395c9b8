//! The coarse ops. Each yields one value: a row of floats for each row of the step.
//!
//! Functions such as `exp` come from `libm`, because the system's may change under a cache that is on disk.

use dewar_formats::Matrix;

/// The result of the op with this index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Value(pub usize);

#[derive(Clone)]
pub struct Linear {
    pub weight: Matrix,
    pub bias: Option<Vec<f32>>,
}

/// RMS norm over each run of `gain.len()` columns, so a short gain norms head by head.
#[derive(Clone)]
pub struct Norm {
    pub gain: Vec<f32>,
    pub epsilon: f32,
}

/// In each head, turns column `i` with column `i + frequencies.len()`. Later columns pass through.
#[derive(Clone, PartialEq)]
pub struct Rope {
    pub head_dim: usize,
    /// Radians for each position.
    pub frequencies: Vec<f32>,
}

impl Rope {
    /// The sine and cosine of each pair's angle. The angle is an f32 product, as it is in training.
    pub fn turns(&self, position: usize) -> impl Iterator<Item = (f32, f32)> {
        self.frequencies.iter().map(move |frequency| libm::sincosf(position as f32 * frequency))
    }
}

/// Causal softmax attention, scaled by `1 / sqrt(head_dim)`. Consecutive query heads share a key head.
#[derive(Clone, Copy, Debug)]
pub struct Attention {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
}

/// A causal depthwise convolution, then SiLU.
#[derive(Clone)]
pub struct Conv {
    /// `[channel, tap]`. The last tap meets the current token.
    pub taps: Vec<f32>,
    pub length: usize,
}

/// Which key head a value head uses.
#[derive(Clone, Copy, Debug)]
pub enum KeySharing {
    /// Neighbours share one.
    Grouped,
    /// The key heads repeat in order.
    Tiled,
}

/// The gated delta rule. Its input holds all query heads, then all key heads, then all value heads.
#[derive(Clone)]
pub struct DeltaRule {
    pub key_heads: usize,
    pub key_dim: usize,
    pub value_heads: usize,
    pub value_dim: usize,
    pub sharing: KeySharing,
    /// For each value head, negative: the state decays by `exp(rate * softplus(step + step_bias))`.
    pub rate: Vec<f32>,
    pub step_bias: Vec<f32>,
}

impl DeltaRule {
    /// Added to the sum of squares that queries and keys are divided by.
    pub const EPSILON: f32 = 1e-6;

    /// Where a value head's query, key and value start in the input.
    pub fn columns(&self, head: usize) -> [usize; 3] {
        let key_head = match self.sharing {
            KeySharing::Grouped => head / (self.value_heads / self.key_heads),
            KeySharing::Tiled => head % self.key_heads,
        };
        let keys = self.key_heads * self.key_dim;
        [key_head * self.key_dim, keys + key_head * self.key_dim, 2 * keys + head * self.value_dim]
    }

    pub fn decay(&self, head: usize, step: f32) -> f32 {
        let step = step + self.step_bias[head];
        let softplus = step.max(0.0) + libm::log1pf(libm::expf(-step.abs()));
        libm::expf(self.rate[head] * softplus)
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
    /// The table's row for each token.
    Embed(Matrix),
    Norm(Value, Norm),
    Linear(Value, Linear),
    /// `down(silu(gate(input)) * up(input))`
    GatedMlp {
        input: Value,
        gate: Linear,
        up: Linear,
        down: Linear,
    },
    Rope(Value, Rope),
    Attention {
        queries: Value,
        keys: Value,
        values: Value,
        shape: Attention,
    },
    Conv(Value, Conv),
    /// `step` and `write` have a column for each value head. A head writes with the strength `sigmoid(write)`.
    DeltaRule {
        qkv: Value,
        step: Value,
        write: Value,
        rule: DeltaRule,
    },
    /// `input * activation(gate)`
    Gate {
        input: Value,
        gate: Value,
        activation: Activation,
    },
    Add(Value, Value),
    /// Keeps the rows whose logits the step asks for.
    SelectRows(Value),
}

impl Op {
    pub fn inputs(&self) -> Vec<Value> {
        match *self {
            Self::Embed(_) => vec![],
            Self::Norm(input, _)
            | Self::Linear(input, _)
            | Self::GatedMlp { input, .. }
            | Self::Rope(input, _)
            | Self::Conv(input, _)
            | Self::SelectRows(input) => vec![input],
            Self::Gate { input: a, gate: b, .. } | Self::Add(a, b) => vec![a, b],
            Self::Attention { queries, keys, values, .. } => vec![queries, keys, values],
            Self::DeltaRule { qkv, step, write, .. } => vec![qkv, step, write],
        }
    }

    /// The matrices that the op multiplies by.
    pub fn matrices(&self) -> Vec<&Matrix> {
        match self {
            Self::Linear(_, linear) => vec![&linear.weight],
            Self::GatedMlp { gate, up, down, .. } => vec![&gate.weight, &up.weight, &down.weight],
            _ => vec![],
        }
    }
}
