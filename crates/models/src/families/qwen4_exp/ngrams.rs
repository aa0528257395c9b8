//! The hashed n-gram embeddings (`ple` in the checkpoint) that some layers add to the residual streams.

use std::sync::Arc;

use dewar_formats::{Matrix, ModelMetadata, Result};
use dewar_program::{Conv, Function, Ngrams, Op, Value};
use serde_json::Value as Json;

use crate::decoder::Decoder;
use crate::{Config, Weights};

const LONGEST_NGRAM: usize = 16;

/// `index` counts the layers that have a table.
pub fn inject(decoder: &mut Decoder, root: &Weights, ple: &Weights, index: usize, streams: Value) -> Result<Value> {
    let (config, hidden) = (decoder.config, decoder.hidden);
    let (parts, length) = (config.size("hc_count")?, config.size("ple_conv_kernel_size")?);
    let ngrams = read(config, root, &ple.at("ple_embedding"), index)?;
    let dilation = ngrams.multipliers.len();
    let rows = decoder.program.push(Op::Ngrams(Arc::new(ngrams)));
    let key = decoder.linear(rows, ple, "key_proj", parts * hidden)?;
    let value = decoder.linear(rows, ple, "value_proj", hidden)?;
    let pair = [
        decoder.norm_in_parts(key, ple, "norm_key", parts)?,
        decoder.norm_in_parts(streams, ple, "norm_query", parts)?,
    ];
    let shares = decoder.apply(&pair, Function::GateScore { parts });
    let gated = decoder.apply(&[value, shares], Function::BroadcastMul);
    let normed = decoder.norm_in_parts(gated, ple, "norm_conv", parts)?;

    // Zeros between the taps dilate the convolution.
    let (stored, reach) = (ple.floats("conv1d.weight", &[parts * hidden, length])?, (length - 1) * dilation + 1);
    let tap = |taps: &[f32], at: usize| if at.is_multiple_of(dilation) { taps[at / dilation] } else { 0.0 };
    let taps = stored.chunks(length).flat_map(|taps| (0..reach).map(move |at| tap(taps, at))).collect();
    let convolved = decoder.program.push(Op::Conv(normed, Conv::new(taps, reach)));
    let update = decoder.program.push(Op::Add(gated, convolved));
    Ok(decoder.program.push(Op::Add(streams, update)))
}

fn read(config: &Config, root: &Weights, embedding: &Weights, index: usize) -> Result<Ngrams> {
    let (settings, longest) = (&config.settings, config.size("ngram_size")?);
    let (count, width) = ((longest - 1) * config.size("heads_per_ngram")?, config.size("ple_embed_dim")?);
    if !(2..=LONGEST_NGRAM).contains(&longest) || !width.is_multiple_of(count) {
        return Err(settings
            .error(format!("`ngram_size` ({longest}) and `heads_per_ngram` do not fit `ple_embed_dim` ({width})")));
    }
    let shards = shards(root, embedding, width / count)?;
    let rows = shards.last().map_or(0, |(first, shard)| first + shard.rows()) as u64;
    // GGUF keeps these among its settings. One MLX layout drops them, since the config decides them.
    let stored = |name: &str, len: usize| -> Result<Option<Vec<u64>>> {
        let list = |value: &Json| value.as_array().filter(|list| list.len() == len)?.iter().map(Json::as_u64).collect();
        Ok(embedding.integers(name, len)?.or(settings.optional(
            name,
            &format!("a list of {len} whole numbers"),
            list,
        )?))
    };
    let too_short = || settings.error(format!("the n-gram table has {rows} rows, which is too few for its heads"));
    let sizes = match stored("ngram_heads_vocab_sizes", count)? {
        Some(sizes) => sizes,
        None => {
            let base = settings.required("ngram_vocab_size_base", ModelMetadata::integer)?.max(2) as u64;
            let base = Some(base).filter(|base| base.saturating_mul(count as u64) <= rows).ok_or_else(too_short)?;
            (base..)
                .filter(|&size| (2..=size.isqrt()).all(|factor| size % factor != 0))
                .skip(index * count)
                .take(count)
                .collect()
        }
    };
    let ends = sizes.iter().scan(0u64, |end, &size| Some(std::mem::replace(end, end.saturating_add(size))));
    let offsets = stored("ngram_heads_offsets", count)?.unwrap_or_else(|| ends.collect());
    let head = |(&start, &size): (&u64, &u64)| {
        (size > 0 && start.saturating_add(size) <= rows).then(|| start as usize..(start + size) as usize)
    };
    let heads = offsets.iter().zip(&sizes).map(head).collect::<Option<_>>().ok_or_else(too_short)?;
    let multipliers = stored("layer_multipliers", longest)?.map_or_else(|| multipliers(config, longest, index), Ok)?;
    let first_token = |ids: &Json| u32::try_from(ids.as_u64().or(ids[0].as_u64())?).ok();
    let end_token = settings.optional("eos_token_id", "a token, or a list of them", first_token)?;
    Ok(Ngrams {
        shards,
        multipliers,
        heads,
        end_token: end_token.ok_or_else(|| settings.error("`eos_token_id` is missing"))?,
    })
}

fn shards(root: &Weights, embedding: &Weights, cols: usize) -> Result<Vec<(usize, Matrix)>> {
    let (scope, whole) = if root.is_gguf() { (root, "per_layer_token_embd") } else { (embedding, "ngram_embedding") };
    let numbered = |style: &str, index: usize| format!("{whole}.{style}{index}");
    let names: Vec<String> = match ["shard_", "shards.", ""]
        .into_iter()
        .find(|style| scope.has_module(&numbered(style, 0)))
    {
        Some(style) => (0..).map(|index| numbered(style, index)).take_while(|name| scope.has_module(name)).collect(),
        None => vec![whole.into()],
    };
    let mut first = 0;
    let shard = |name: String| {
        let rows = scope.shape(&format!("{name}.weight")).and_then(|shape| shape.first().copied()).unwrap_or(1).max(1);
        let shard = scope.exact().table(&name, rows, cols)?;
        shard.expect_lookups();
        first += rows;
        Ok((first - rows, shard))
    };
    names.into_iter().map(shard).collect()
}

/// Odd numbers from SplitMix64, small enough that no product with a token overflows.
fn multipliers(config: &Config, count: usize, index: usize) -> Result<Vec<u64>> {
    let seed = (config.settings.integer("seed")?.unwrap_or(1234) as u64).wrapping_add(10_007 * index as u64);
    let bound = i64::MAX as u64 / config.size("vocab_size")? as u64 / 2;
    let multiplier = |place: u64| {
        let state = seed.wrapping_add(0x9E37_79B9_7F4A_7C15_u64.wrapping_mul(place + 2));
        let state = (state ^ state >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let state = (state ^ state >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
        (state ^ state >> 31) % bound * 2 + 1
    };
    Ok((0..count as u64).map(multiplier).collect())
}
