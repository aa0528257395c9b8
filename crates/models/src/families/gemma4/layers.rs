//! The sizes of Gemma 4's layers. Folders give those of full layers apart, and GGUF those of sliding ones.

use dewar_formats::Result;
use dewar_program::{Attention, Mask, Reach};

use crate::{Config, Weights, towers};

#[derive(Clone, Copy)]
pub struct LayerSizes {
    pub attention: Attention,
    pub window: Option<usize>,
    pub mlp_width: usize,
    /// Otherwise its key projection gives them.
    pub has_values: bool,
    /// The earlier layer whose keys and values it reads.
    pub shares_with: Option<usize>,
}

/// Also returns the head sizes of full and of sliding layers.
pub fn read(config: &Config, root: &Weights) -> Result<(Vec<LayerSizes>, [usize; 2])> {
    let (settings, mut windows) = (&config.settings, config.windows(|index| index % 6 != 5)?);
    // As in transformers.
    windows.last_mut().into_iter().for_each(|last| *last = None);
    let shared = settings.integer("num_kv_shared_layers")?.unwrap_or(0).max(0) as usize;
    let (owners, sliding_dim) = (windows.len().saturating_sub(shared), config.size("sliding_head_dim")?);
    let keys_are_values = settings.flag("attention_k_eq_v")?.unwrap_or(false);
    let is_double_wide = settings.flag("use_double_wide_mlp")?.unwrap_or(false);
    let is_bidirectional = towers::gemma4::is_bidirectional(config)?;
    let (full_dim, full_kv_heads) = full_heads(config, keys_are_values, &windows)?;
    let layer = |(index, &window): (usize, &Option<usize>)| {
        let keys = ["num_attention_heads", "num_key_value_heads"];
        let kv_heads = full_kv_heads.filter(|_| window.is_none()).unwrap_or(config.size_at(keys[1], index)?);
        let (heads, kv_heads) = config.check_sharing(keys, config.size(keys[0])?, kv_heads)?;
        let shares_with = windows[..owners].iter().rposition(|&earlier| earlier == window).filter(|_| index >= owners);
        if index >= owners && shares_with.is_none() {
            return Err(settings.error(format!("`num_kv_shared_layers` leaves layer {index} no layer to share with")));
        }
        let has_values = match root.is_gguf() {
            true => ["v_proj", "qkv_proj"]
                .iter()
                .any(|name| root.has_module(&format!("model.layers.{index}.self_attn.{name}"))),
            false => !keys_are_values || window.is_some(),
        };
        let head_dim = if window.is_some() { sliding_dim } else { full_dim };
        let mlp_width =
            config.size_at("intermediate_size", index)? * if is_double_wide && index >= owners { 2 } else { 1 };
        let reach = if is_bidirectional && window.is_some() { Reach::Image } else { Reach::Causal };
        let attention = Attention::new(heads, kv_heads, head_dim).masked(Mask { reach, ..Mask::default() });
        Ok(LayerSizes { attention, window, mlp_width, has_values, shares_with })
    };
    let layers: Vec<_> = windows.iter().enumerate().map(layer).collect::<Result<_>>()?;
    let kv_heads = |layer: &LayerSizes| layer.attention.kv_heads;
    if layers.iter().any(|layer| layer.shares_with.is_some_and(|earlier| kv_heads(&layers[earlier]) != kv_heads(layer)))
    {
        return Err(settings.error("layers that share their keys differ in `num_key_value_heads`"));
    }
    Ok((layers, [full_dim, sliding_dim]))
}

/// The size of a full layer's heads, and the number of its KV heads if that is not the usual one.
fn full_heads(config: &Config, keys_are_values: bool, windows: &[Option<usize>]) -> Result<(usize, Option<usize>)> {
    let settings = &config.settings;
    if config.gguf.is_some() {
        return Ok((config.size("head_dim")?, None));
    }
    let kv_heads = settings.dimension("num_global_key_value_heads")?.filter(|_| keys_are_values);
    let older = (settings.dimension("global_head_dim")?.unwrap_or(512), kv_heads);
    let Some(listed) = settings.section("per_layer_config")? else { return Ok(older) };
    // The keys are padded with zeros. What is listed for any other layer stays unread, and the audit reports it.
    let digits = (windows.len() - 1).to_string().len();
    let mut sizes = Vec::new();
    for index in (0..windows.len()).filter(|&index| windows[index].is_none()) {
        let own = listed.section(&format!("{index:0digits$}"))?.or(listed.section(&index.to_string())?);
        let size = |key| own.as_ref().map_or(Ok(None), |own| own.dimension(key));
        sizes.push((size("head_dim")?.unwrap_or(config.size("sliding_head_dim")?), size("num_key_value_heads")?));
    }
    sizes.dedup();
    let [same] = sizes[..] else {
        return Err(settings.error("`per_layer_config` gives the full layers unequal heads"));
    };
    Ok(same)
}
