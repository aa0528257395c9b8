//! SmolLM3: Llama's stack, in which every fourth layer has no RoPE (NoPE).

use dewar_formats::Result;

use crate::attention::SelfAttention;
use crate::decoder::Decoder;
use crate::layer::Layer;
use crate::{Config, Family, Model, Weights};

pub const FAMILY: Family = Family {
    defaults: &[("rope_theta", "2e6"), ("tie_word_embeddings", "true")],
    // The window applies only with `use_sliding_window`, which the audit refuses.
    ignored_settings: &["sliding_window"],
    gguf_interleaved_rope: true,
    ..Family::new(&["smollm3"], &["smollm3"], build)
};

fn build(config: &Config, root: &Weights) -> Result<Model> {
    // Despite its name, the list has a 1 for each layer that does use RoPE. GGUF has neither key.
    let listed = config.settings.numbers("no_rope_layers")?;
    let interval = config.settings.dimension("no_rope_layer_interval")?.unwrap_or(4);
    Decoder::new(config, root)?.stack(root, |index| {
        let rope = match listed.as_ref().map(|listed| listed.get(index)) {
            None => !(index + 1).is_multiple_of(interval),
            Some(Some(&uses_rope)) => uses_rope != 0.0,
            Some(None) => return Err(config.settings.error(format!("`no_rope_layers` leaves out layer {index}"))),
        };
        Ok(Layer::attending(SelfAttention { rope, ..SelfAttention::PLAIN }))
    })
}
