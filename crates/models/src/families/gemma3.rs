//! Gemma 3: sandwich norms, GeGLU and scaled embeddings, with a sliding window in five layers of six.

use dewar_formats::Result;
use dewar_program::{Attention, Glu, Reach};

use super::qwen3;
use crate::attention::SelfAttention;
use crate::audit::ENCODER_TENSORS;
use crate::decoder::Decoder;
use crate::layer::Layer;
use crate::towers::siglip;
use crate::{Config, Family, Model, Weights};

pub const GELU: &str = "gelu_pytorch_tanh";
/// The depth of the 27B model, whose attention scale GGUF leaves to be known.
const LAYERS_OF_27B: usize = 62;

pub const FAMILY: Family = Family {
    tower: Some(&siglip::GEMMA3),
    // The published files with vision leave all of these out.
    defaults: &[
        ("vocab_size", "262208"),
        ("num_attention_heads", "8"),
        ("num_key_value_heads", "4"),
        ("head_dim", "256"),
        ("max_position_embeddings", "131072"),
        ("query_pre_attn_scalar", "256"),
        ("sliding_window", "4096"),
        ("rope_theta", "1e6"),
        ("tie_word_embeddings", "true"),
    ],
    assumes: &[("hidden_activation", GELU), ("hidden_act", GELU)],
    ignored_settings: &["vision_config", "mm_tokens_per_image"],
    ignored_tensors: ENCODER_TENSORS,
    gguf_names: &[("post_attention_layernorm", "post_attention_norm")],
    ..Family::new(&["gemma3", "gemma3_text"], &["gemma3"], build)
};

/// What Gemma 3 and 4 share.
pub fn decoder(config: &Config, attention: Attention) -> Result<Decoder<'_>> {
    Ok(Decoder {
        glu: Glu::TanhGelu,
        embedding_scale: (config.size("hidden_size")? as f32).sqrt(),
        logit_cap: config.factor("final_logit_softcapping")?,
        ..Decoder::with_attention(config, attention)?
    })
}

fn build(config: &Config, root: &Weights) -> Result<Model> {
    let period = config.settings.dimension("sliding_window_pattern")?.unwrap_or(6);
    let (windows, shape) =
        (config.windows(|index| (index + 1) % period != 0)?, Decoder::without_positions(config)?.attention);
    let mut decoder = decoder(config, shape)?.with_two_ropes(root, [shape.head_dim; 2])?;
    decoder.attention.mask.reach = Reach::Image;
    decoder.norm_weight_offset = f32::from(!root.is_gguf());
    let unstated = if windows.len() == LAYERS_OF_27B { decoder.hidden / shape.heads } else { shape.head_dim };
    let scale = Some(config.factor("query_pre_attn_scalar")?.unwrap_or(unstated as f32).sqrt().recip());
    let post_norm_epsilon = Some(decoder.epsilon);
    decoder.stack(root, |index| {
        let attention = SelfAttention { window: windows[index], scale, ..qwen3::ATTENTION };
        Ok(Layer { post_norm_epsilon, ..Layer::attending(attention) })
    })
}
