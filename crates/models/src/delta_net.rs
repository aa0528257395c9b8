//! Gated DeltaNet, a linear attention with recurrent state.

use dewar_formats::Result;
use dewar_program::{Activation, Conv, DeltaRule, KeySharing, Norm, Op, Value};

use crate::Weights;
use crate::decoder::Decoder;

pub fn delta_net(decoder: &mut Decoder, net: &Weights, input: Value, activation: Activation) -> Result<Value> {
    let config = decoder.config;
    let (value_heads, key_heads) = config.shared_heads("linear_num_value_heads", "linear_num_key_heads")?;
    let (key_dim, value_dim) = (config.size("linear_key_head_dim")?, config.size("linear_value_head_dim")?);
    let channels = 2 * key_heads * key_dim + value_heads * value_dim;
    let length = config.size("linear_conv_kernel_dim")?;

    // GGUF reorders the value heads.
    let sharing = if net.is_gguf() { KeySharing::Tiled } else { KeySharing::Grouped };
    let (rate, dt_bias) = (net.decay_rates(value_heads)?, net.floats("dt_bias", &[value_heads])?);
    let rule = DeltaRule { key_heads, key_dim, value_heads, value_dim, sharing, rate, dt_bias };
    let conv = Conv::new(net.floats("conv1d.weight", &[channels, length])?, length);
    // Unlike the model's other norms, this one is never zero-centred.
    let norm = Norm { group: value_dim, weight: net.floats("norm.weight", &[value_dim])?, epsilon: decoder.epsilon };

    let qkv = decoder.linear(input, net, "in_proj_qkv", channels)?;
    let gate = decoder.linear(input, net, "in_proj_z", value_heads * value_dim)?;
    let dt = decoder.linear(input, &net.precise(), "in_proj_a", value_heads)?;
    let write = decoder.linear(input, &net.precise(), "in_proj_b", value_heads)?;
    let qkv = decoder.program.push(Op::Conv(qkv, conv));
    let recalled = decoder.program.push(Op::DeltaRule { qkv, dt, write, rule });
    let normed = decoder.program.push(Op::Norm(recalled, norm));
    let gated = decoder.program.push(Op::Gate { input: normed, gate, activation });
    decoder.linear(gated, net, "out_proj", decoder.hidden)
}
