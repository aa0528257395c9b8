//! The builder of a decoder's graph, with the parts that families share: embedding, RMSNorm, MLP and LM head.

use dewar_formats::{Matrix, Result};
use dewar_program::{Attention, Function, Glu, Linear, Norm, Op, Pooling, Program, Rope, Task, Value};

use crate::model::DrafterInputs;
use crate::{Config, Model, Weights, rope};

pub struct Decoder<'a> {
    pub config: &'a Config,
    pub program: Program,
    pub hidden: usize,
    pub attention: Attention,
    pub rope: Option<Rope>,
    /// The RoPE of layers with a sliding window, where that is another.
    pub sliding_rope: Option<Rope>,
    pub epsilon: f32,
    pub glu: Glu,
    /// The embeddings get an RMSNorm without weights.
    pub norms_embedding: bool,
    /// The multipliers for the embeddings and for the logits.
    pub embedding_scale: f32,
    pub logit_scale: f32,
    /// The logits are soft-capped at this, after their multiplier.
    pub logit_cap: Option<f32>,
    /// Added to each stored norm weight. It is 1 for zero-centred RMSNorm, which scales by `1 + weight`.
    pub norm_weight_offset: f32,
    /// The last norm's module, and its offset where that is another.
    pub final_norm: (&'static str, Option<f32>),
    /// Norms whose weights a converter may have left zero-centred. Each has a threshold: below that mean, 1 is added.
    pub repairs: Vec<(&'static str, f32)>,
}

impl<'a> Decoder<'a> {
    pub fn new(config: &'a Config, root: &Weights) -> Result<Self> {
        let decoder = Self::without_positions(config)?;
        Ok(Self { rope: Some(rope::read(config, root, decoder.attention.head_dim)?), ..decoder })
    }

    pub fn without_positions(config: &'a Config) -> Result<Self> {
        let (heads, kv_heads) = config.shared_heads("num_attention_heads", "num_key_value_heads")?;
        let head_dim = config.settings.dimension("head_dim")?.unwrap_or(config.size("hidden_size")? / heads);
        if head_dim == 0 {
            return Err(config.settings.error("`num_attention_heads` is larger than `hidden_size`"));
        }
        Self::with_attention(config, Attention::new(heads, kv_heads, head_dim))
    }

    pub fn with_attention(config: &'a Config, attention: Attention) -> Result<Self> {
        Ok(Self {
            config,
            program: Program::default(),
            hidden: config.size("hidden_size")?,
            attention,
            rope: None,
            sliding_rope: None,
            glu: Glu::Silu,
            norms_embedding: false,
            logit_cap: None,
            final_norm: ("norm", None),
            embedding_scale: 1.0,
            logit_scale: 1.0,
            epsilon: config.settings.positive("rms_norm_eps")?.unwrap_or(1e-6) as f32,
            norm_weight_offset: 0.0,
            repairs: Vec::new(),
        })
    }

    /// With one RoPE for full layers and another for sliding ones, whose heads have these sizes.
    pub fn with_two_ropes(self, root: &Weights, head_dims: [usize; 2]) -> Result<Self> {
        let [rope, sliding_rope] = rope::read_full_and_sliding(self.config, root, head_dims)?.map(Some);
        Ok(Self { rope, sliding_rope, ..self })
    }

    pub fn embed(&mut self, body: &Weights, module: &str) -> Result<(Matrix, Value)> {
        let embedding = body.precise().table(module, self.config.size("vocab_size")?, self.hidden)?;
        let mut embedded = self.program.push(Op::Embed(embedding.clone()));
        if self.norms_embedding {
            embedded = self.unweighted_norm(embedded, self.hidden);
        }
        Ok((embedding, self.scaled(embedded, self.embedding_scale)))
    }

    /// Adds the LM head, which reads `normed`. An MTP head reads `mtp_state`.
    pub fn finish(
        mut self,
        outer: &Weights,
        embedding: Matrix,
        hidden_states: Vec<Value>,
        [normed, mtp_state]: [Value; 2],
    ) -> Result<Model> {
        let (vocab_size, context) = (embedding.rows(), self.config.size("max_position_embeddings")?);
        let (mut task, tied) = (self.config.purpose.task.clone(), Linear { weight: embedding.clone(), bias: None });
        let head = match &mut task {
            Task::Embed { .. } if self.config.purpose.pooling != Some(Pooling::Last) => {
                let source = self.config.stored_name("pooling_type");
                return Err(self.config.settings.error(format!("a causal model's `{source}` must be its last token")));
            }
            Task::Embed { width, .. } => {
                *width = self.hidden;
                outer.skip("lm_head");
                None
            }
            Task::YesOrNo { is_cut: true, .. } => {
                outer.skip("lm_head");
                Some(outer.exact().linear("cls.output", 2, self.hidden)?)
            }
            _ if self.config.tied_head && !outer.has_own_head(&embedding)? => Some(tied.clone()),
            _ => Some(outer.precise().linear("lm_head", vocab_size, self.hidden)?),
        };
        if let Some(head) = &head {
            let logits = self.program.push(Op::Linear(normed, head.clone()));
            let logits = self.scaled(logits, self.logit_scale);
            if let Some(cap) = self.logit_cap {
                self.apply(&[logits], Function::SoftCap(cap));
            }
        } else {
            // A program's output is its last value.
            self.apply(&[normed], Function::Scale(1.0));
        }
        let for_drafters = DrafterInputs { embedding, head: head.unwrap_or(tied), hidden_states, mtp_state };
        Ok(Model::new(self.program, context, task, for_drafters))
    }

    pub fn norm(&mut self, input: Value, weights: &Weights, module: &str, width: usize) -> Result<Value> {
        self.norm_with(input, weights, module, &[width], width)
    }

    pub fn unweighted_norm(&mut self, input: Value, group: usize) -> Value {
        self.program.push(Op::Norm(input, Norm { group, weight: vec![1.0; group], epsilon: self.epsilon }))
    }

    /// A norm with an epsilon of its own.
    pub fn norm_within(&mut self, epsilon: f32, input: Value, weights: &Weights, module: &str) -> Result<Value> {
        let usual = std::mem::replace(&mut self.epsilon, epsilon);
        let normed = self.norm(input, weights, module, self.program.shape(input).width);
        self.epsilon = usual;
        normed
    }

    /// A grouped RMSNorm: each of the row's equal parts is normalized separately, with its own weights.
    pub fn norm_in_parts(&mut self, input: Value, weights: &Weights, module: &str, parts: usize) -> Result<Value> {
        let width = self.program.shape(input).width;
        let is_flat = weights.shape(&format!("{module}.weight")).is_none_or(|shape| shape.len() == 1);
        self.norm_with(
            input,
            weights,
            module,
            &if is_flat { [1, width] } else { [parts, width / parts] },
            width / parts,
        )
    }

    fn norm_with(
        &mut self,
        input: Value,
        weights: &Weights,
        module: &str,
        shape: &[usize],
        group: usize,
    ) -> Result<Value> {
        let mut weight = weights.floats(&format!("{module}.weight"), shape)?;
        let is_unshifted = self.repairs.iter().any(|&(name, least)| name == module && mean(&weight) < least);
        let offset = if is_unshifted { 1.0 } else { self.norm_weight_offset };
        weight.iter_mut().for_each(|weight| *weight += offset);
        Ok(self.program.push(Op::Norm(input, Norm { group, weight, epsilon: self.epsilon })))
    }

    pub fn linear(&mut self, input: Value, weights: &Weights, module: &str, outputs: usize) -> Result<Value> {
        let linear = weights.linear(module, outputs, self.program.shape(input).width)?;
        Ok(self.program.push(Op::Linear(input, linear)))
    }

    /// The widths of the queries, and of the keys or values.
    pub fn attention_widths(&self) -> (usize, usize) {
        (self.attention.heads * self.attention.head_dim, self.attention.kv_heads * self.attention.head_dim)
    }

    pub fn apply(&mut self, inputs: &[Value], function: Function) -> Value {
        self.program.push(Op::Apply(inputs.to_vec(), function))
    }

    /// Returns `value` unchanged if the model has no RoPE.
    pub fn apply_rope(&mut self, value: Value) -> Value {
        self.rope.clone().map_or(value, |rope| self.program.push(Op::Rope(value, rope)))
    }

    pub fn scaled(&mut self, value: Value, factor: f32) -> Value {
        if factor == 1.0 { value } else { self.apply(&[value], Function::Scale(factor)) }
    }

    pub fn mlp(&mut self, mlp: &Weights, input: Value, size_key: &str) -> Result<Value> {
        self.mlp_of(mlp, input, self.config.size(size_key)?)
    }

    pub fn mlp_of(&mut self, mlp: &Weights, input: Value, inner: usize) -> Result<Value> {
        let [gate, up] = match mlp.has_module("gate_up_proj") {
            true => mlp.fused("gate_up_proj", [inner; 2], self.hidden)?,
            false => [mlp.linear("gate_proj", inner, self.hidden)?, mlp.linear("up_proj", inner, self.hidden)?],
        };
        let down = mlp.linear("down_proj", self.hidden, inner)?;
        Ok(self.program.push(Op::GatedMlp { input, gate, up, down, glu: self.glu }))
    }
}

pub fn mean(values: &[f32]) -> f32 {
    values.iter().sum::<f32>() / values.len() as f32
}
