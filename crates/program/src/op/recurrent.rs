//! Ops that carry a state from token to token.

/// A causal depthwise convolution.
#[derive(Clone)]
pub struct Conv {
    /// `[channel, tap]`. The last tap meets the current token.
    pub taps: Vec<f32>,
    pub length: usize,
    pub bias: Option<Vec<f32>>,
    /// Whether SiLU follows.
    pub silu: bool,
}

impl Conv {
    /// With SiLU and no bias.
    pub fn new(taps: Vec<f32>, length: usize) -> Self {
        Self { taps, length, bias: None, silu: true }
    }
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
    /// For each value head, negative: the state decays by `exp(rate * softplus(dt + dt_bias))`.
    pub rate: Vec<f32>,
    pub dt_bias: Vec<f32>,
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

    pub fn decay(&self, head: usize, dt: f32) -> f32 {
        libm::expf(self.rate[head] * softplus(dt + self.dt_bias[head]))
    }
}

fn softplus(x: f32) -> f32 {
    x.max(0.0) + libm::log1pf(libm::expf(-x.abs()))
}

/// The Mamba-2 scan. Its input holds all heads, then each group's vector for writing, then each one's for reading.
#[derive(Clone)]
pub struct MambaScan {
    pub heads: usize,
    pub head_dim: usize,
    /// Consecutive heads share a group.
    pub groups: usize,
    pub state_dim: usize,
    /// For each head, negative: the state decays by `exp(rate * dt)`.
    pub rate: Vec<f32>,
    pub dt_bias: Vec<f32>,
    /// The least step and the greatest.
    pub dt_limits: [f32; 2],
    /// How much of its input each head passes straight on.
    pub skip: Vec<f32>,
}

impl MambaScan {
    /// Where a head's input, and its vectors for writing and reading, start.
    pub fn columns(&self, head: usize) -> [usize; 3] {
        let write = self.heads * self.head_dim + head / (self.heads / self.groups) * self.state_dim;
        [head * self.head_dim, write, write + self.groups * self.state_dim]
    }

    /// A head's step and its decay.
    pub fn discretize(&self, head: usize, dt: f32) -> (f32, f32) {
        let dt = softplus(dt + self.dt_bias[head]).clamp(self.dt_limits[0], self.dt_limits[1]);
        (dt, libm::expf(self.rate[head] * dt))
    }
}
