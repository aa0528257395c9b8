//! Llama, and the models that share its architecture, such as SmolLM2.

use crate::Family;
use crate::attention::SelfAttention;
use crate::decoder::Decoder;
use crate::layer::Layer;
use crate::towers::siglip;

pub const FAMILY: Family = Family {
    // GGUF gives Mixtral the architecture `llama` too.
    assumes: &[("num_experts", "0")],
    gguf_interleaved_rope: true,
    // And SmolVLM.
    tower: Some(&siglip::SMOLVLM),
    ..Family::new(&["llama"], &["llama"], |config, root| {
        Decoder::new(config, root)?.stack(root, |_| Ok(Layer::attending(SelfAttention::PLAIN)))
    })
};
