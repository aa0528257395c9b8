//! GGUF's metadata, under the names that `config.json` gives the same settings.

use dewar_formats::{Checkpoint, ModelMetadata, Result};
use serde_json::{Map, Value, json};

const SIZES: &[(&str, &str)] = &[
    ("hidden_size", "embedding_length"),
    ("intermediate_size", "feed_forward_length"),
    ("max_position_embeddings", "context_length"),
    ("num_attention_heads", "attention.head_count"),
    ("num_key_value_heads", "attention.head_count_kv"),
    ("head_dim", "attention.key_length"),
    ("value_head_dim", "attention.value_length"),
    ("sliding_head_dim", "attention.key_length_swa"),
    ("qk_head_dim", "attention.key_length_mla"),
    ("v_head_dim", "attention.value_length_mla"),
    ("q_lora_rank", "attention.q_lora_rank"),
    ("kv_lora_rank", "attention.kv_lora_rank"),
    ("rotary_dim", "rope.dimension_count"),
    ("sliding_rotary_dim", "rope.dimension_count_swa"),
    ("conv_L_cache", "shortconv.l_cache"),
    ("full_attention_interval", "full_attention_interval"),
    ("linear_conv_kernel_dim", "ssm.conv_kernel"),
    ("linear_key_head_dim", "ssm.state_size"),
    ("linear_num_key_heads", "ssm.group_count"),
    ("linear_num_value_heads", "ssm.time_step_rank"),
    ("conv_kernel", "ssm.conv_kernel"),
    ("ssm_state_size", "ssm.state_size"),
    ("n_groups", "ssm.group_count"),
    ("mamba_num_heads", "ssm.time_step_rank"),
    ("num_experts", "expert_count"),
    ("n_routed_experts", "expert_count"),
    ("num_local_experts", "expert_count"),
    ("num_experts_per_tok", "expert_used_count"),
    ("moe_intermediate_size", "expert_feed_forward_length"),
    ("shared_expert_intermediate_size", "expert_shared_feed_forward_length"),
    ("moe_shared_expert_intermediate_size", "expert_shared_feed_forward_length"),
    ("moe_latent_size", "moe_latent_size"),
    ("sliding_window", "attention.sliding_window"),
    ("hc_count", "hyper_connection.count"),
    ("hc_lowrank", "hyper_connection.low_rank"),
    ("indexer_n_heads", "attention.indexer.head_count"),
    ("indexer_head_dim", "attention.indexer.key_length"),
    ("indexer_budget", "attention.indexer.top_k"),
    ("indexer_compress_ratio", "attention.compress_ratios"),
    ("ngram_size", "ple.ngram_size"),
    ("heads_per_ngram", "ple.heads_per_ngram"),
    ("ple_conv_kernel_size", "ple.conv_kernel"),
];

/// Keys that are copied unchecked. The family that reads one validates it.
const COPIED: &[(&str, &str)] = &[
    ("norm_topk_prob", "expert_weights_norm"),
    ("routed_scaling_factor", "expert_weights_scale"),
    ("n_group", "expert_group_count"),
    ("topk_group", "expert_group_used_count"),
    ("expert_gating_func", "expert_gating_func"),
    ("is_causal", "attention.causal"),
    ("pooling_type", "pooling_type"),
    ("attention_multiplier", "attention.scale"),
    ("embedding_multiplier", "embedding_scale"),
    ("residual_multiplier", "residual_scale"),
    ("logits_scaling", "logit_scale"),
    ("output_multiplier", "logit_scale"),
    ("final_logit_softcapping", "final_logit_softcapping"),
    ("llama_4_scaling_beta", "attention.temperature_scale"),
    ("rope_local_base_freq", "rope.freq_base_swa"),
    ("n_shared_experts", "expert_shared_count"),
    ("num_kv_shared_layers", "attention.shared_kv_layers"),
    ("hidden_size_per_layer_input", "embedding_length_per_layer_input"),
    ("rope_finetuned", "rope.scaling.finetuned"),
    ("rope_pattern", "attention.rope_pattern"),
    ("eos_token_id", "ple.eos_token_id"),
    ("layer_multipliers", "ple.layer_multipliers"),
    ("ngram_heads_offsets", "ple.head_offsets"),
    ("ngram_heads_vocab_sizes", "ple.head_vocab_sizes"),
];

/// Keys that repeat the tensors' shapes, or that matter only with images.
const IGNORED: &[&str] = &[
    "attention.value_length",
    "attention.value_length_swa",
    "classifier.output_labels",
    "expert_shared_count",
    "ple.image_token_id",
    "rope.scaling.finetuned",
    "tensor_data_layout",
    "vocab_size",
];

/// Published MTP heads have one to three blocks.
const MOST_HEAD_BLOCKS: usize = 16;

/// Lists of flags, each with the type of the layers that it marks.
const LAYER_TYPES: [(&str, &str); 2] =
    [("attention.sliding_window_pattern", "sliding_attention"), ("attention.recurrent_layers", "linear_attention")];

/// Where translated settings came from.
pub struct Origin {
    /// The GGUF metadata. Keys marked as read here went into settings that every family uses.
    metadata: ModelMetadata,
    /// The architecture, and a dot.
    scope: String,
    /// Each published name, with its key.
    sources: Vec<(&'static str, String)>,
    /// How the names of an MTP head's tensors start.
    pub head_scopes: Vec<String>,
}

impl Origin {
    pub fn stored_name(&self, published: &str) -> Option<&str> {
        self.sources.iter().find(|(name, _)| *name == published).map(|(_, key)| key.as_str())
    }

    /// The architecture's keys, less those with a published name that `is_known`.
    pub fn unread(&self, is_known: impl Fn(&str) -> bool) -> Vec<(String, &Value)> {
        let mut unread = self.metadata.unread();
        unread.retain(|(key, _)| {
            key.strip_prefix(&self.scope).is_some_and(|local| !IGNORED.contains(&local))
                && !self.sources.iter().any(|(published, source)| source == key && is_known(published))
        });
        unread
    }
}

/// A size may be given for each layer, with zeros for the layers that have no use for it.
fn size(metadata: &ModelMetadata, key: &str) -> Result<Option<usize>> {
    let sizes = match metadata.get(key) {
        Some(Value::Array(sizes)) => sizes.as_slice(),
        // A zero means that the feature is absent, as in `expert_count = 0`.
        Some(zero)
            if zero == 0
                && ["expert", "latent", "lora", "ssm", "rope", "window", "per_layer"]
                    .iter()
                    .any(|part| key.contains(part)) =>
        {
            return Ok(None);
        }
        _ => return metadata.dimension(key),
    };
    let used = sizes.iter().find(|&size| size != 0);
    if sizes.iter().any(|size| size != 0 && Some(size) != used) {
        return Err(metadata.error(format!("`{key}` differs from layer to layer, which is not supported")));
    }
    ModelMetadata::new(metadata.file(), Map::from_iter([(key.into(), json!(used))])).dimension(key)
}

/// Sizes that differ from layer to layer stay a list, which few families take.
fn size_or_list(metadata: &ModelMetadata, key: &str) -> Result<Value> {
    size(metadata, key)
        .map(|size| json!(size))
        .or_else(|fault| metadata.get(key).filter(|it| it.is_array()).cloned().ok_or(fault))
}

fn rope_scaling(metadata: &ModelMetadata, architecture: &str) -> Result<Value> {
    let key = |name: &str| format!("{architecture}.rope.{name}");
    let number = |name: &str| -> Result<_> { Ok(metadata.number(&key(name))?.filter(|&number| number != 0.0)) };
    let factor = number("scaling.factor")?.or(number("scale_linear")?);
    // There is one key for YaRN's two mscales. DeepSeek's are equal, and it holds a tenth of them.
    let mscales = number("scaling.yarn_log_multiplier")?
        .map(|stored| if architecture == "deepseek2" { [10.0 * stored; 2] } else { [1.0, stored] });
    Ok(json!({
        "type": metadata.text(&key("scaling.type"))?.or(factor.map(|_| "linear")),
        "factor": factor,
        "original_max_position_embeddings": number("scaling.original_context_length")?,
        "attention_factor": number("scaling.yarn_attn_factor")?,
        "amplitude": number("scaling.attn_factor")?,
        "beta_fast": number("scaling.yarn_beta_fast")?,
        "beta_slow": number("scaling.yarn_beta_slow")?,
        "mscale": mscales.map(|mscales| mscales[0]),
        "mscale_all_dim": mscales.map(|mscales| mscales[1]),
        "mrope_section": metadata.numbers(&key("dimension_sections"))?,
        // The format has no key for it, and gpt-oss is the one family that is published without it.
        "truncate": architecture != "gpt-oss",
    }))
}

/// Nemotron-H's blocks, told apart by which sizes they have.
fn block_types(
    metadata: &ModelMetadata,
    [heads, widths]: [String; 2],
    has_experts: bool,
    layers: usize,
) -> Vec<&'static str> {
    let has = |key: &str, layer: usize| metadata.get(key).is_some_and(|sizes| sizes.get(layer).unwrap_or(sizes) != 0);
    let kind = |layer| match (has(&widths, layer), has(&heads, layer)) {
        (true, _) if has_experts => "moe",
        (true, _) => "mlp",
        (false, true) => "attention",
        (false, false) => "mamba",
    };
    (0..layers).map(kind).collect()
}

/// Returns the metadata as a `config.json` would have it, and the record of where each key came from.
pub fn translate(checkpoint: &Checkpoint, architecture: &str) -> Result<(ModelMetadata, Origin)> {
    // Reading from `stored` leaves no record, so such a key counts as read only once its translation is.
    let (stored, metadata) = (checkpoint.settings(), &checkpoint.settings().unread_copy());
    let key = |name: &str| format!("{architecture}.{name}");
    let has_experts = size(stored, &key("expert_count"))?.is_some();
    let mut values = Map::new();
    for (published, name) in SIZES {
        values.insert((*published).into(), size_or_list(stored, &key(name))?);
    }
    values.extend(COPIED.iter().map(|&(published, name)| (published.into(), json!(stored.get(&key(name))))));
    let mut sources: Vec<_> = SIZES.iter().chain(COPIED).map(|&(published, name)| (published, key(name))).collect();
    // The block count includes the drafting head's blocks.
    let blocks = metadata.required(&key("block_count"), ModelMetadata::dimension)? as i64;
    let layers = blocks.saturating_sub(metadata.integer(&key("nextn_predict_layers"))?.unwrap_or(0));
    let value_heads = size(metadata, &key("ssm.time_step_rank"))?;
    let value_dim = size(metadata, &key("ssm.inner_size"))?.zip(value_heads).map(|(width, heads)| width / heads);
    let mut layer_types = None;
    if let Some((name, kind)) = LAYER_TYPES.into_iter().find(|(name, _)| stored.get(&key(name)).is_some()) {
        let type_of = |flag: &Value| Some(if flag.as_bool()? { kind } else { "full_attention" });
        let types = |flags: &Value| flags.as_array()?.iter().map(type_of).collect::<Option<Vec<_>>>();
        layer_types = stored.optional(&key(name), "a list of flags", types)?;
        sources.push(("layer_types", key(name)));
    }
    let dense_layers =
        metadata.integer(&key("leading_dense_block_count"))?.map(|count| Vec::from_iter(0..count.min(blocks)));
    let embedding = checkpoint.shape("token_embd.weight").and_then(|shape| shape.first());
    let vocab_size = embedding.ok_or_else(|| metadata.error("tensor `token_embd.weight` is missing"))?;
    let attending = stored.get(&key("attention.head_count_kv")).and_then(Value::as_array);
    let attending = attending.map(|heads| Vec::from_iter((0..heads.len()).filter(|&layer| heads[layer] != 0)));
    let sizes = ["attention.head_count_kv", "feed_forward_length"].map(key);
    let block_types = block_types(metadata, sizes, has_experts, layers.clamp(0, blocks) as usize);
    let ngram_layers =
        metadata.numbers(&key("ple.layers"))?.map(|ids| ids.iter().map(|id| id + 1.0).collect::<Vec<_>>());
    let ngram_sizes = [
        size(metadata, &key("ple.ngram_size"))?,
        size(metadata, &key("ple.heads_per_ngram"))?,
        size(metadata, &key("embedding_length_per_layer_input"))?,
    ];
    let ngram_width = if let [Some(longest), Some(heads), Some(dim)] = ngram_sizes {
        Some((longest - 1) * heads * dim)
    } else {
        None
    };
    let epsilon = metadata.positive(&key("attention.layer_norm_epsilon"))?;
    let epsilon = metadata
        .required(&key("attention.layer_norm_rms_epsilon"), ModelMetadata::positive)
        .or_else(|missing| epsilon.ok_or(missing))?;
    let derived = [
        ("layers_block_type", json!(block_types)),
        ("mlp_only_layers", json!(dense_layers)),
        ("mamba_head_dim", json!(value_dim)),
        ("ple_layer_ids", json!(ngram_layers)),
        ("ple_embed_dim", json!(ngram_width)),
        ("num_hidden_layers", json!(layers)),
        ("vocab_size", json!(vocab_size)),
        ("linear_value_head_dim", json!(value_dim)),
        ("layer_types", json!(layer_types)),
        ("rms_norm_eps", json!(epsilon)),
        ("rope_theta", json!(metadata.positive(&key("rope.freq_base"))?)),
        ("rope_scaling", rope_scaling(metadata, architecture)?),
        ("full_attn_idxs", json!(attending)),
    ];
    values.extend(derived.map(|(name, value)| (name.to_owned(), value)));
    let head_scopes = (layers.max(0)..blocks).take(MOST_HEAD_BLOCKS).map(|block| format!("blk.{block}.")).collect();
    let origin = Origin { metadata: metadata.clone(), scope: key(""), sources, head_scopes };
    Ok((ModelMetadata::new(metadata.file(), values), origin))
}
