//! BERT, XLM-RoBERTa and nomic's BERT: post-norm encoders, which embed a text or score a pair of them.

use std::sync::Arc;

use dewar_formats::Result;
use dewar_program::{Function, Linear, Op, Pooling, Program, Task, TextEncoder, Value};

use crate::model::DrafterInputs;
use crate::towers::blocks::{attention, layer_norm, mlp};
use crate::{Config, Family, Model, Weights, rope};

pub const BERT: Family = Family {
    aliases: &[("rms_norm_eps", "layer_norm_eps")],
    assumes: &[("hidden_act", "gelu"), ("is_causal", "false"), ("position_embedding_type", "absolute")],
    ignored_settings: &["output_past", "problem_type", "sentence_transformers*", "sbert_*", "type_vocab_size"],
    ignored_tensors: &["*position_ids", "*token_type_ids", "*pooler.dense.*", "cls.predictions.*", "lm_head.*"],
    is_encoder: true,
    ..Family::new(&["bert", "xlm-roberta"], &["bert"], build)
};

#[rustfmt::skip]
pub const NOMIC: Family = Family {
    aliases: &[
        ("hidden_size", "n_embd"), ("num_attention_heads", "n_head"), ("num_hidden_layers", "n_layer"),
        ("intermediate_size", "n_inner"), ("max_position_embeddings", "max_trained_positions"),
        ("rms_norm_eps", "layer_norm_eps"), ("rms_norm_eps", "layer_norm_epsilon"), ("rope_theta", "rotary_emb_base"),
    ],
    defaults: &[("max_position_embeddings", "2048"), ("rope_theta", "1000.0")],
    assumes: &[
        ("activation_function", "swiglu"), ("is_causal", "false"), ("causal", "false"), ("prenorm", "false"),
        ("parallel_block", "false"), ("rotary_emb_fraction", "1.0|1"), ("scale_attn_weights", "true"),
    ],
    // Its scaling of RoPE begins beyond the trained positions.
    ignored_settings: &[
        "*_pdrop", "dense_seq_output", "fused_*", "n_positions", "pad_vocab_size_multiple", "rotary_scaling_factor",
        "summary_*", "type_vocab_size", "use_xentropy",
    ],
    is_encoder: true,
    ..Family::new(&["nomic_bert"], &["nomic-bert"], build)
};

/// Of a module's names in BERT's folders, in nomic's and in GGUF, the one that the file has.
fn named<'a>(weights: &Weights, names: &'a str) -> &'a str {
    names.split(' ').find(|name| weights.has_module(name)).or(names.split(' ').next()).unwrap_or_default()
}

fn build(config: &Config, root: &Weights) -> Result<Model> {
    // These are small, and 4 bits would cost a search much.
    let root = &root.precise();
    let body =
        ["bert", "roberta"].into_iter().find(|scope| root.has_scope(scope)).map_or(root.clone(), |it| root.at(it));
    let (width, vocab_size) = (config.size("hidden_size")?, config.size("vocab_size")?);
    let (mut program, epsilon) = (Program::default(), config.factor("rms_norm_eps")?.unwrap_or(1e-12));
    let words = body.table(named(&body, "embeddings.word_embeddings token_embd"), vocab_size, width)?;
    let [embedded, added] = [Op::Embed(words.clone()), Op::InputEmbeddings(width)].map(|op| program.push(op));
    let (summed, norm) = (program.push(Op::Add(embedded, added)), "embeddings.LayerNorm emb_ln token_embd_norm");
    let mut stream = layer_norm(&mut program, summed, &body.at(named(&body, norm)), epsilon)?;
    let positions = positions(config, &body, width)?;
    for index in 0..config.size("num_hidden_layers")? {
        let scopes = ["encoder.layer", "encoder.layers", "blk"].map(|scope| format!("{scope}.{index}"));
        let weights = body.at(scopes.iter().find(|scope| body.has_scope(scope)).unwrap_or(&scopes[0]));
        stream = layer(&mut program, config, &weights, stream, (epsilon, positions.is_empty()))?;
    }
    let stream = program.push(Op::SelectRows(stream));
    let (task, pooling) = match (classifier(config, root, &body, width)?, &config.purpose.task, config.purpose.pooling)
    {
        (Some([dense, output]), ..) => {
            mlp(&mut program, stream, [dense, output], Function::SoftCap(1.0));
            (Task::Classify { has_sigmoid: has_sigmoid(config)? }, Pooling::First)
        }
        (None, Task::Embed { prefix, lowercases, .. }, Some(pooling)) => {
            (Task::Embed { width, prefix: prefix.clone(), lowercases: *lowercases }, pooling)
        }
        _ => {
            let source = if root.is_gguf() { "`pooling_type`" } else { "modules.json" };
            return Err(config.settings.error(format!("it has no {source} to say how its tokens become one vector")));
        }
    };
    let types = format!("{}.weight", named(&body, "embeddings.token_type_embeddings token_types"));
    let type_count = body.shape(&types).map_or(1, |shape| shape.iter().product::<usize>() / width).max(1);
    let learned = Some(positions.len() / width).filter(|&count| count > 0).unwrap_or(usize::MAX);
    let token_types = body.floats(&types, &[type_count, width])?;
    let head = Linear { weight: words.clone(), bias: None };
    let for_drafters = DrafterInputs { embedding: words, head, hidden_states: Vec::new(), mtp_state: stream };
    let model = Model::new(program, config.size("max_position_embeddings")?.min(learned), task, for_drafters);
    Ok(Model { text_encoder: Some(Arc::new(TextEncoder { pooling, width, positions, token_types })), ..model })
}

/// None for a model with RoPE.
fn positions(config: &Config, body: &Weights, width: usize) -> Result<Vec<f32>> {
    let name = format!("{}.weight", named(body, "embeddings.position_embeddings position_embd"));
    if !body.has(&name) && config.settings.get("rope_theta").is_some() {
        return Ok(Vec::new());
    }
    let count = config.size("max_position_embeddings")?;
    // RoBERTa counts from after its padding token. GGUF has those rows cut off.
    let is_roberta = config.settings.text("model_type")?.is_some_and(|name| name.ends_with("roberta"));
    let skipped = if is_roberta { config.settings.integer("pad_token_id")?.unwrap_or(1).saturating_add(1) } else { 0 };
    let skipped = usize::try_from(skipped).ok().filter(|&skipped| skipped < count);
    let skipped = skipped.ok_or_else(|| config.settings.error("`pad_token_id` leaves the model no positions"))?;
    Ok(body.floats(&name, &[count, width])?.split_off(skipped * width))
}

fn layer(
    program: &mut Program,
    config: &Config,
    weights: &Weights,
    input: Value,
    (epsilon, has_rope): (f32, bool),
) -> Result<Value> {
    let (width, inner) = (config.size("hidden_size")?, config.size("intermediate_size")?);
    let (_, heads) = config.shared_heads("hidden_size", "num_attention_heads")?;
    for (key, implied) in [("head_dim", width / heads), ("num_key_value_heads", heads)] {
        if config.settings.dimension(key)?.is_some_and(|given| given != implied) {
            return Err(config.settings.error(format!("`{}` must be {implied} in BERT", config.stored_name(key))));
        }
    }
    let linear = |names, rows, columns| weights.linear(named(weights, names), rows, columns);
    let projections = match named(weights, "attn.Wqkv attn_qkv") {
        fused if weights.has_module(fused) => weights.fused(fused, [width; 3], width)?,
        _ => [
            linear("attention.self.query attn_q", width, width)?,
            linear("attention.self.key attn_k", width, width)?,
            linear("attention.self.value attn_v", width, width)?,
        ],
    };
    let [mut queries, mut keys, values] = projections.map(|linear| program.push(Op::Linear(input, linear)));
    if has_rope {
        let rope = rope::read(config, weights, width / heads)?;
        [queries, keys] = [queries, keys].map(|value| program.push(Op::Rope(value, rope.clone())));
    }
    let add_and_norm = |program: &mut Program, stream, update, norm| {
        let sum = program.push(Op::Add(stream, update));
        layer_norm(program, sum, &weights.at(named(weights, norm)), epsilon)
    };
    let attended = program.push(Op::attention([queries, keys, values], attention(heads, heads, width / heads)));
    let update =
        program.push(Op::Linear(attended, linear("attention.output.dense attn.out_proj attn_output", width, width)?));
    let stream = add_and_norm(program, input, update, "attention.output.LayerNorm norm1 attn_output_norm")?;
    let up = linear("intermediate.dense mlp.fc11 ffn_up", inner, width)?;
    let down = linear("output.dense mlp.fc2 ffn_down", width, inner)?;
    let update = match has_rope {
        true => program.push(Op::swiglu(stream, [linear("mlp.fc12 ffn_gate", inner, width)?, up, down])),
        false => mlp(program, stream, [up, down], Function::Gelu),
    };
    add_and_norm(program, stream, update, "output.LayerNorm norm2 layer_output_norm")
}

/// A reranker's two layers, which have a tanh between them.
fn classifier(config: &Config, root: &Weights, body: &Weights, width: usize) -> Result<Option<[Linear; 2]>> {
    let output = named(root, "classifier.out_proj classifier cls.output");
    let Some(shape) = root.shape(&format!("{output}.weight")) else { return Ok(None) };
    if shape.iter().product::<usize>() != width {
        return Err(config.settings.error("it classifies into several labels, and a reranker has one"));
    }
    let dense = match named(root, "classifier.dense cls") {
        dense if root.has_module(dense) => root.linear(dense, width, width)?,
        _ if root.is_gguf() => {
            let cause =
                "its converter dropped BERT's `pooler`, so its scores would be wrong; use the model's safetensors";
            return Err(config.settings.error(cause));
        }
        _ => body.linear("pooler.dense", width, width)?,
    };
    Ok(Some([dense, root.exact().linear(output, 1, width)?]))
}

/// As sentence-transformers decides.
fn has_sigmoid(config: &Config) -> Result<bool> {
    let (settings, section) = (&config.settings, config.settings.section("sentence_transformers")?);
    let current = section.as_ref().map_or(Ok(None), |section| section.text("activation_fn"))?;
    let class =
        current.or(config.purpose.activation.as_deref()).or(settings.text("sbert_ce_default_activation_function")?);
    match class.and_then(|class| class.rsplit('.').next()).unwrap_or("Sigmoid") {
        "Sigmoid" => Ok(true),
        "Identity" => Ok(false),
        other => Err(settings.error(format!("Dewar does not know the score's activation `{other}`"))),
    }
}
