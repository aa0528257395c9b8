//! A pre-norm decoder layer as data: a token mixer and then a feed-forward block, each added to the residual stream.

use dewar_formats::Result;
use dewar_program::{Activation, Op, Value};

use crate::attention::SelfAttention;
use crate::decoder::Decoder;
use crate::delta_net::delta_net;
use crate::experts::Moe;
use crate::{Model, Weights};

#[derive(Clone, Copy)]
pub struct Layer {
    pub mixer: Mixer,
    pub feed_forward: FeedForward,
    /// What both branches are multiplied by before they are added.
    pub residual_scale: f32,
}

#[derive(Clone, Copy)]
pub enum Mixer {
    Attention(SelfAttention),
    /// With the activation of its output gate.
    DeltaNet(Activation),
}

#[derive(Clone, Copy)]
pub enum FeedForward {
    /// SwiGLU
    Mlp,
    Experts(Moe),
}

impl Layer {
    /// With a dense MLP and plain residual sums.
    pub const fn attending(attention: SelfAttention) -> Self {
        Self { mixer: Mixer::Attention(attention), feed_forward: FeedForward::Mlp, residual_scale: 1.0 }
    }

    pub fn build(self, decoder: &mut Decoder, layer: &Weights, stream: Value, is_last: bool) -> Result<Value> {
        let normed = decoder.norm(stream, layer, "input_layernorm", decoder.hidden)?;
        let mixed = match self.mixer {
            Mixer::Attention(attention) => attention.build(decoder, &layer.at("self_attn"), normed, None)?,
            Mixer::DeltaNet(activation) => delta_net(decoder, &layer.at("linear_attn"), normed, activation)?,
        };
        let mut stream = self.add(decoder, stream, mixed);
        if is_last {
            // No later op mixes tokens, so the last feed-forward block runs only for the rows that need logits.
            stream = decoder.program.push(Op::SelectRows(stream));
        }
        let normed = decoder.norm(stream, layer, "post_attention_layernorm", decoder.hidden)?;
        let update = match self.feed_forward {
            FeedForward::Mlp => decoder.mlp(&layer.at("mlp"), normed, "intermediate_size")?,
            FeedForward::Experts(moe) => moe.build(decoder, &layer.at("mlp"), normed)?,
        };
        Ok(self.add(decoder, stream, update))
    }

    fn add(self, decoder: &mut Decoder, stream: Value, branch: Value) -> Value {
        let branch = decoder.scaled(branch, self.residual_scale);
        decoder.program.push(Op::Add(stream, branch))
    }
}

impl Decoder<'_> {
    /// The whole model, given a description of the layer at each index.
    pub fn stack(mut self, root: &Weights, layer: impl Fn(usize) -> Result<Layer>) -> Result<Model> {
        let ((body, outer), layers) = (&root.text_model(), self.config.size("num_hidden_layers")?);
        let ((embedding, mut stream), mut outputs) = (self.embed(body, "embed_tokens")?, Vec::new());
        for index in 0..layers {
            stream =
                layer(index)?.build(&mut self, &body.at(&format!("layers.{index}")), stream, index + 1 == layers)?;
            outputs.push(stream);
        }
        let normed = self.norm(stream, body, "norm", self.hidden)?;
        self.finish(outer, embedding, outputs, [normed; 2])
    }
}
