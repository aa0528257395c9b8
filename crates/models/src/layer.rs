//! A pre-norm decoder layer as data: a token mixer and then a feed-forward block, each added to the residual stream.

use dewar_formats::{Matrix, Result};
use dewar_program::{Activation, Op, Value};

use crate::attention::SelfAttention;
use crate::decoder::Decoder;
use crate::delta_net::delta_net;
use crate::experts::Moe;
use crate::latent_attention::LatentAttention;
use crate::mamba::mamba;
use crate::short_conv::short_conv;
use crate::{Model, Weights};

#[derive(Clone, Copy)]
pub struct Layer {
    pub mixer: Mixer,
    pub feed_forward: FeedForward,
    /// What both branches are multiplied by before they are added.
    pub residual_scale: f32,
    /// Each branch has a second norm at its end (a sandwich norm), with this epsilon.
    pub post_norm_epsilon: Option<f32>,
}

#[derive(Clone, Copy)]
pub enum Mixer {
    Attention(SelfAttention),
    LatentAttention(LatentAttention),
    /// With the activation of its output gate.
    DeltaNet(Activation),
    Mamba,
    ShortConv,
}

#[derive(Clone, Copy)]
pub enum FeedForward {
    /// As wide as `intermediate_size`.
    Mlp,
    MlpOfWidth(usize),
    Experts(Moe),
}

impl Layer {
    /// With plain residual sums.
    pub const fn new(mixer: Mixer, feed_forward: FeedForward) -> Self {
        Self { mixer, feed_forward, residual_scale: 1.0, post_norm_epsilon: None }
    }

    /// With a dense MLP.
    pub const fn attending(attention: SelfAttention) -> Self {
        Self::new(Mixer::Attention(attention), FeedForward::Mlp)
    }

    pub fn build(self, decoder: &mut Decoder, layer: &Weights, stream: Value, is_last: bool) -> Result<Value> {
        let normed = decoder.norm(stream, layer, "input_layernorm", decoder.hidden)?;
        let mixed = match self.mixer {
            Mixer::Attention(attention) => attention.build(decoder, &layer.at("self_attn"), normed, None)?,
            Mixer::LatentAttention(attention) => attention.build(decoder, &layer.at("self_attn"), normed)?,
            Mixer::DeltaNet(activation) => delta_net(decoder, &layer.at("linear_attn"), normed, activation)?,
            Mixer::Mamba => mamba(decoder, &layer.at("mamba"), normed)?,
            Mixer::ShortConv => short_conv(decoder, &layer.at("conv"), normed)?,
        };
        let mut stream = self.add(decoder, stream, mixed, (layer, "post_attention_layernorm"))?;
        if is_last {
            // No later op mixes tokens, so the last feed-forward block runs only for the rows that need logits.
            stream = decoder.program.push(Op::SelectRows(stream));
        }
        let norm = self.post_norm_epsilon.map_or("post_attention_layernorm", |_| "pre_feedforward_layernorm");
        let (normed, mlp) = (decoder.norm(stream, layer, norm, decoder.hidden)?, layer.at("mlp"));
        let update = match self.feed_forward {
            FeedForward::Mlp => decoder.mlp(&mlp, normed, "intermediate_size")?,
            FeedForward::MlpOfWidth(width) => decoder.mlp_of(&mlp, normed, width)?,
            FeedForward::Experts(moe) => moe.build(decoder, &mlp, normed)?,
        };
        self.add(decoder, stream, update, (layer, "post_feedforward_layernorm"))
    }

    fn add(
        self,
        decoder: &mut Decoder,
        stream: Value,
        branch: Value,
        (layer, norm): (&Weights, &str),
    ) -> Result<Value> {
        let normed = self.post_norm_epsilon.map(|epsilon| decoder.norm_within(epsilon, branch, layer, norm));
        let branch = decoder.scaled(normed.unwrap_or(Ok(branch))?, self.residual_scale);
        Ok(decoder.program.push(Op::Add(stream, branch)))
    }
}

impl FeedForward {
    pub fn dense_or(is_dense: bool, moe: Moe) -> Self {
        if is_dense { Self::Mlp } else { Self::Experts(moe) }
    }
}

impl Decoder<'_> {
    /// The whole model, given a description of the layer at each index.
    pub fn stack(mut self, root: &Weights, layer: impl Fn(usize) -> Result<Layer>) -> Result<Model> {
        let (embedded, layers) =
            (self.embed(&root.text_model().0, "embed_tokens")?, self.config.size("num_hidden_layers")?);
        self.stack_on(root, embedded, |decoder, index, weights, stream| {
            layer(index)?.build(decoder, weights, stream, index + 1 == layers)
        })
    }

    /// The same after `embed`, for layers that `Layer` cannot describe. `layer` gets its index and the residual stream.
    pub fn stack_on(
        mut self,
        root: &Weights,
        (embedding, mut stream): (Matrix, Value),
        mut layer: impl FnMut(&mut Decoder, usize, &Weights, Value) -> Result<Value>,
    ) -> Result<Model> {
        let ((body, outer), mut outputs) = (&root.text_model(), Vec::new());
        for index in 0..self.config.size("num_hidden_layers")? {
            self.program.mark_layer_edge();
            stream = layer(&mut self, index, &body.at(&format!("layers.{index}")), stream)?;
            outputs.push(stream);
        }
        self.program.mark_layer_edge();
        let (norm, offset) = self.final_norm;
        self.norm_weight_offset = offset.unwrap_or(self.norm_weight_offset);
        let normed = self.norm(stream, body, norm, self.hidden)?;
        self.finish(outer, embedding, outputs, [normed; 2])
    }
}
