//! Nemotron-H, a hybrid: each block has one mixer, which is Mamba-2, NoPE attention, an MLP or a MoE.

use dewar_formats::Result;
use dewar_program::{Activation, Conv, Function, MambaScan, Op, Scoring, Value};

use super::heads;
use crate::attention::SelfAttention;
use crate::decoder::Decoder;
use crate::weights::select_outputs;
use crate::{Config, Family, Model, Weights, experts};

pub const FAMILY: Family = Family {
    head: Some(heads::nemotron_h::build),
    assumes: &[("mlp_hidden_act", "relu2"), ("mamba_hidden_act", "silu"), ("expert_gating_func", "2")],
    #[rustfmt::skip]
    ignored_settings: &[
        // Its attention has no RoPE, whatever these say.
        "rope_*", "rotary_*", "partial_rotary_factor",
        // Initial values, and how other programs run it
        "time_step_floor", "time_step_max", "time_step_min", "rescale_prenorm_residual", "residual_in_fp32",
        "chunk_size", "use_mamba_kernels", "moe_shared_expert_overlap",
        // The blocks and their tensors decide
        "num_hidden_layers", "expand", "attention_head_dim", "num_query_groups", "mamba_num_groups", "mamba_state_dim",
        "time_step_rank", "use_conv_bias", "mamba_*_bias", "*intermediate_size", "n_shared_experts", "norm_eps",
        // A model without experts may still describe them.
        "n_routed_experts", "num_experts_per_tok", "n_group", "norm_topk_prob", "routed_scaling_factor",
    ],
    ..Family::new(&["nemotron_h"], &["nemotron_h", "nemotron_h_moe"], build)
};

#[derive(Clone, Copy, PartialEq)]
pub enum Block {
    Mamba,
    Attention,
    Mlp,
    Experts,
}

fn build(config: &Config, root: &Weights) -> Result<Model> {
    let (blocks, mut decoder) = (blocks(config)?, decoder(config)?);
    let body = root.at(if root.has("model.norm_f.weight") { "model" } else { "backbone" });
    let (embedding, mut stream) = decoder.embed(&body, "embeddings")?;
    let last_mixing = blocks.iter().rposition(|block| matches!(block, Block::Mamba | Block::Attention)).unwrap_or(0);
    let mut outputs = Vec::new();
    for (index, &kind) in blocks.iter().enumerate() {
        let layer = body.at(&format!("layers.{index}"));
        let normed = decoder.norm(stream, &layer, "norm", decoder.hidden)?;
        stream = block(&mut decoder, kind, &layer, [stream, normed], index == last_mixing)?;
        outputs.push(stream);
    }
    let normed = decoder.norm(stream, &body, "norm_f", decoder.hidden)?;
    decoder.finish(root, embedding, outputs, [normed; 2])
}

pub fn decoder(config: &Config) -> Result<Decoder<'_>> {
    let settings = &config.settings;
    let epsilon = settings.positive("layer_norm_epsilon")?.or(settings.positive("rms_norm_eps")?).unwrap_or(1e-5);
    let mut decoder = Decoder::without_positions(config)?;
    decoder.epsilon = epsilon as f32;
    Ok(decoder)
}

fn blocks(config: &Config) -> Result<Vec<Block>> {
    let settings = &config.settings;
    let names =
        match settings.texts("layers_block_type")?.or(settings.texts("hybrid_override_pattern").unwrap_or_default()) {
            Some(names) => names,
            None => settings
                .required("hybrid_override_pattern", dewar_formats::ModelMetadata::text)?
                .split_inclusive(|_| true)
                .collect(),
        };
    let kind = |name: &str| match name {
        "M" | "mamba" | "linear_attention" => Ok(Block::Mamba),
        "*" | "attention" | "full_attention" => Ok(Block::Attention),
        "-" | "mlp" => Ok(Block::Mlp),
        "E" | "moe" => Ok(Block::Experts),
        _ => Err(settings.error(format!("`{name}` is no known kind of block"))),
    };
    if names.is_empty() {
        return Err(settings.error("the list of blocks is empty"));
    }
    names.into_iter().map(kind).collect()
}

/// With `selects`, only the rows that need logits continue. It is set where no later block mixes tokens.
pub fn block(
    decoder: &mut Decoder,
    kind: Block,
    layer: &Weights,
    [stream, input]: [Value; 2],
    selects: bool,
) -> Result<Value> {
    let mixer = layer.at("mixer");
    let mixed = match kind {
        Block::Mamba => mamba(decoder, &mixer, input)?,
        Block::Attention => {
            SelfAttention { rope: false, ..SelfAttention::PLAIN }.build(decoder, &mixer, input, None)?
        }
        Block::Mlp => mlp(decoder, &mixer, input, "intermediate_size")?,
        Block::Experts => moe(decoder, &mixer, input)?,
    };
    let stream = decoder.program.push(Op::Add(stream, mixed));
    Ok(if selects { decoder.program.push(Op::SelectRows(stream)) } else { stream })
}

fn mlp(decoder: &mut Decoder, mlp: &Weights, input: Value, size_key: &str) -> Result<Value> {
    let up = decoder.linear(input, mlp, "up_proj", decoder.config.size(size_key)?)?;
    let inner = decoder.apply(&[up], Function::SquaredRelu);
    decoder.linear(inner, mlp, "down_proj", decoder.hidden)
}

fn moe(decoder: &mut Decoder, mixer: &Weights, input: Value) -> Result<Value> {
    let bias = mixer.floats("gate.e_score_correction_bias", &[decoder.config.size("n_routed_experts")?])?;
    let router = experts::router(decoder, mixer, input, "n_routed_experts", Scoring::Sigmoid { bias: Some(bias) })?;
    let routed = match decoder.config.settings.dimension("moe_latent_size")? {
        None => experts::routed(decoder, mixer, input, router, "moe_intermediate_size", false)?,
        Some(latent) => {
            let narrow = decoder.linear(input, mixer, "fc1_latent_proj", latent)?;
            let routed = experts::routed(decoder, mixer, narrow, router, "moe_intermediate_size", false)?;
            decoder.linear(routed, mixer, "fc2_latent_proj", decoder.hidden)?
        }
    };
    let shared = mlp(decoder, &mixer.at("shared_experts"), input, "moe_shared_expert_intermediate_size")?;
    Ok(decoder.program.push(Op::Add(routed, shared)))
}

fn mamba(decoder: &mut Decoder, mixer: &Weights, input: Value) -> Result<Value> {
    let config = decoder.config;
    let ((heads, groups), head_dim) =
        (config.shared_heads("mamba_num_heads", "n_groups")?, config.size("mamba_head_dim")?);
    let (state_dim, length, inner) = (config.size("ssm_state_size")?, config.size("conv_kernel")?, heads * head_dim);
    let channels = inner + 2 * groups * state_dim;
    // An upper limit that is no number is one of the ways to write infinity.
    let dt_limits = config.settings.optional("time_step_limit", "a least step and a greatest", |limits| {
        Some([limits[0].as_f64()? as f32, limits[1].as_f64().unwrap_or(f64::INFINITY) as f32])
            .filter(|[low, high]| low <= high)
    })?;
    let (rate, dt_bias, skip) =
        (mixer.decay_rates(heads)?, mixer.floats("dt_bias", &[heads])?, mixer.floats("D", &[heads])?);
    let dt_limits = dt_limits.unwrap_or([0.0, f32::INFINITY]);
    let scan = MambaScan { heads, head_dim, groups, state_dim, rate, dt_bias, dt_limits, skip };
    let bias = mixer.has("conv1d.bias").then(|| mixer.floats("conv1d.bias", &[channels])).transpose()?;
    let conv = Conv { bias, ..Conv::new(mixer.floats("conv1d.weight", &[channels, length])?, length) };

    let all = mixer.linear("in_proj", inner + channels + heads, decoder.hidden)?;
    let parts = [0..inner, inner..inner + channels, inner + channels..inner + channels + heads];
    let [gate, mixed, dt] = parts.map(|rows| decoder.program.push(Op::Linear(input, select_outputs(&all, rows))));
    let mixed = decoder.program.push(Op::Conv(mixed, conv));
    let scanned = decoder.program.push(Op::MambaScan { input: mixed, dt, scan });
    let gated = decoder.program.push(Op::Gate { input: scanned, gate, activation: Activation::Silu });
    let normed = decoder.norm_in_parts(gated, mixer, "norm", groups)?;
    decoder.linear(normed, mixer, "out_proj", decoder.hidden)
}
