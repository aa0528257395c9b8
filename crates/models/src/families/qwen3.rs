//! Qwen3: Llama's stack, with queries and keys normed head by head.

use crate::Family;
use crate::attention::SelfAttention;
use crate::decoder::Decoder;
use crate::layer::Layer;

pub const FAMILY: Family = Family {
    assumes: &[("num_experts", "0"), ("use_qk_norm", "true")],
    // It takes `use_sliding_window`, which is refused.
    ignored_settings: &["sliding_window"],
    ..Family::new(&["qwen3"], &["qwen3"], |config, root| {
        Decoder::new(config, root)?.stack(root, |_| Ok(Layer::attending(ATTENTION)))
    })
};

pub const ATTENTION: SelfAttention = SelfAttention { qk_norm: true, ..SelfAttention::PLAIN };
