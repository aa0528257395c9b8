//! Multi-head latent attention (MLA), in its absorbed form. The cache holds one latent and one rotary key for each token,
//! and no head's own keys or values: each query is mapped into the latent's space, and each result out of it.

use dewar_formats::{Matrix, Result};
use dewar_program::{Attention, Function, Linear, Op, Value};

use crate::attention::interleaved;
use crate::decoder::Decoder;
use crate::weights::select_outputs;
use crate::{Config, Weights, rope};

/// That of the two inner norms, whatever `rms_norm_eps` is.
const EPSILON: f32 = 1e-6;

#[derive(Clone, Copy)]
pub struct LatentAttention {
    heads: usize,
    /// The width of the latent.
    rank: usize,
    /// The parts of a head's query that have RoPE and that have none.
    rotary: usize,
    plain: usize,
    value_dim: usize,
    is_interleaved: bool,
    scale: f32,
}

impl LatentAttention {
    pub fn new(config: &Config) -> Result<Self> {
        let (settings, rotary) = (&config.settings, config.size("rotary_dim")?);
        // Older GGUF files give the heads' own sizes under the usual keys.
        let size = |key, older| settings.dimension(key)?.map_or_else(|| config.size(older), Ok);
        let whole = match settings.dimension("qk_nope_head_dim")? {
            Some(plain) => rotary + plain,
            None => size("qk_head_dim", "head_dim")?,
        };
        if whole <= rotary {
            return Err(settings.error(format!("a head of {whole} dimensions has no room beside {rotary} rotary ones")));
        }
        Ok(Self {
            heads: config.size("num_attention_heads")?,
            rank: config.size("kv_lora_rank")?,
            rotary,
            plain: whole - rotary,
            value_dim: size("v_head_dim", "value_head_dim")?,
            is_interleaved: settings.flag("rope_interleave")?.unwrap_or(true),
            scale: rope::score_factor(config)? / (whole as f32).sqrt(),
        })
    }

    /// A head has its rotary part first, as partial RoPE needs.
    pub fn shape(self) -> Attention {
        Attention { latent_start: Some(self.rotary), ..Attention::new(self.heads, 1, self.rotary + self.rank) }
    }

    pub fn build(self, decoder: &mut Decoder, attn: &Weights, input: Value) -> Result<Value> {
        let (Self { rank, rotary, plain, .. }, shape) = (self, decoder.attention);
        let (whole, dim) = (rotary + plain, shape.head_dim);
        let turned = |column| if self.is_interleaved { interleaved(column, rotary / 2) } else { column };
        let compressed = attn.linear("kv_a_proj_with_mqa", rank + rotary, decoder.hidden)?;
        let rows = [Vec::from_iter(0..rank), (0..rotary).map(|column| rank + turned(column)).collect()];
        let [latent, key] =
            rows.map(|rows| decoder.program.push(Op::Linear(input, select_outputs(&compressed, rows.into_iter()))));

        let (source, module) = match attn.has_module("q_a_proj") {
            true => {
                let low = decoder.linear(input, attn, "q_a_proj", decoder.config.size("q_lora_rank")?)?;
                (decoder.norm_within(EPSILON, low, attn, "q_a_layernorm")?, "q_b_proj")
            }
            false => (input, "q_proj"),
        };
        let stored = attn.linear(module, self.heads * whole, decoder.program.shape(source).width)?;
        let row = |row: usize| match row % whole {
            column if column < rotary => row - column + plain + turned(column),
            _ => row - rotary,
        };
        let queries =
            decoder.program.push(Op::Linear(source, select_outputs(&stored, (0..self.heads * whole).map(row))));

        let [into_latent, out_of_latent] = self.head_matrices(attn)?;
        let absorbed = each_head(decoder, queries, rotary, into_latent);
        let head = |(head, absorbed)| {
            [decoder.apply(&[queries], Function::Columns(head * whole..head * whole + rotary)), absorbed]
        };
        let parts = absorbed.into_iter().enumerate().flat_map(head).collect();
        let queries = decoder.program.push(Op::Join(parts));
        let queries = decoder.scaled(queries, self.scale * (dim as f32).sqrt());

        let latent = decoder.norm_within(EPSILON, latent, attn, "kv_a_layernorm")?;
        let keys = decoder.program.push(Op::Join(vec![key, latent]));
        let [queries, keys] = [queries, keys].map(|value| decoder.apply_rope(value));
        let attended = decoder.program.push(Op::attention([queries, keys, keys], shape));
        let results = each_head(decoder, attended, rotary, out_of_latent);
        let joined = decoder.program.push(Op::Join(results));
        decoder.linear(joined, attn, "o_proj", decoder.hidden)
    }

    /// Each head's map from its query to the latent's space, and from there to its value.
    fn head_matrices(self, attn: &Weights) -> Result<[Vec<Matrix>; 2]> {
        let (Self { heads, rank, plain, value_dim, .. }, attn) = (self, attn.precise());
        if !attn.has_module("kv_b_proj") {
            return Ok([
                attn.stack("embed_q", heads, rank, plain)?,
                attn.stack("unembed_out", heads, value_dim, rank)?,
            ]);
        }
        let both = attn.exact().matrix("kv_b_proj", heads * (plain + value_dim), rank)?.split(heads);
        let keys = both.iter().map(|both| attn.quantized(both.slice_rows(0..plain).transposed()));
        let values = both.iter().map(|both| attn.quantized(both.slice_rows(plain..plain + value_dim)));
        Ok([keys.collect(), values.collect()])
    }
}

/// Multiplies each head of `input`, less its first `skipped` columns, by its own matrix.
fn each_head(decoder: &mut Decoder, input: Value, skipped: usize, matrices: Vec<Matrix>) -> Vec<Value> {
    let dim = decoder.program.shape(input).width / matrices.len();
    let columns = |head| decoder.apply(&[input], Function::Columns(head * dim + skipped..(head + 1) * dim));
    // The products come together, so that an executor can run them as one.
    let heads = Vec::from_iter((0..matrices.len()).map(columns));
    let product = |(head, weight)| decoder.program.push(Op::Linear(head, Linear { weight, bias: None }));
    heads.into_iter().zip(matrices).map(product).collect()
}
