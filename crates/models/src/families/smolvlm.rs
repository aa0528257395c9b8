//! SmolVLM and Idefics 3: a Llama with SigLIP's vision encoder.

use super::llama;
use crate::Family;

pub const FAMILY: Family = Family {
    model_types: &["idefics3", "smolvlm"],
    gguf_architectures: &[],
    defaults: &[("num_attention_heads", "32")],
    assumes: &[("model_type", "llama|vllama3")],
    #[rustfmt::skip]
    ignored_settings: &[
        "vision_config", "scale_factor", "vocab_size", "architectures",
        // Left over from training, and from transformers' old defaults for generation.
        "perceiver_config", "pixel_shuffle_factor", "*_penalty", "max_length", "num_beam*", "num_return_sequences",
        "temperature", "top_k", "top_p", "typical_p",
    ],
    ignored_tensors: &["*vision_model.*", "*connector.*"],
    ..llama::FAMILY
};
