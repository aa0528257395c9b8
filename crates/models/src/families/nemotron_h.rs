//! Nemotron-H, a hybrid: each block has one mixer, which is Mamba-2, NoPE attention, an MLP or a MoE.

use dewar_formats::Result;
use dewar_program::{Function, Op, Scoring, Value};

use super::heads;
use crate::attention::SelfAttention;
use crate::decoder::Decoder;
use crate::expert_weights::ExpertWeights;
use crate::mamba::mamba;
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
        decoder.program.mark_layer_edge();
        let normed = decoder.norm(stream, &layer, "norm", decoder.hidden)?;
        stream = block(&mut decoder, kind, &layer, [stream, normed], index == last_mixing)?;
        outputs.push(stream);
    }
    decoder.program.mark_layer_edge();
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
    let scoring = Scoring::Sigmoid { bias: Some(bias) };
    let router = experts::router(decoder, mixer, input, ("n_routed_experts", true), scoring)?;
    let routed = match decoder.config.settings.dimension("moe_latent_size")? {
        None => experts::routed(decoder, mixer, input, router, "moe_intermediate_size", ExpertWeights::Ungated)?,
        Some(latent) => {
            let narrow = decoder.linear(input, mixer, "fc1_latent_proj", latent)?;
            let routed =
                experts::routed(decoder, mixer, narrow, router, "moe_intermediate_size", ExpertWeights::Ungated)?;
            decoder.linear(routed, mixer, "fc2_latent_proj", decoder.hidden)?
        }
    };
    let shared = mlp(decoder, &mixer.at("shared_experts"), input, "moe_shared_expert_intermediate_size")?;
    Ok(decoder.program.push(Op::Add(routed, shared)))
}
