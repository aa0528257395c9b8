//! Reads RoPE's config: the base, partial rotary dimensions, linear and Llama 3 scaling, and M-RoPE sections.

use std::f64::consts::TAU;

use dewar_formats::{ModelMetadata, Result};
use dewar_program::Rope;

use crate::{Config, Weights};

/// Where a GGUF file keeps the result of Llama 3's rescaling.
const DIVISORS: &str = "rope_freqs.weight";

pub fn read(config: &Config, root: &Weights, head_dim: usize) -> Result<Rope> {
    let outer = &config.settings;
    let (scaling, parameters) = (outer.section("rope_scaling")?, outer.section("rope_parameters")?);
    let section =
        scaling.clone().or(parameters.clone()).unwrap_or_else(|| ModelMetadata::new(outer.file(), Default::default()));
    let setting = |key| -> Result<_> {
        let in_parameters = parameters.as_ref().map_or(Ok(None), |parameters| parameters.positive(key))?;
        Ok(section.positive(key)?.or(in_parameters).or(outer.positive(key)?))
    };
    // A file that has both sections repeats the scaling in the second.
    if let (Some(scaling), Some(parameters)) = (&scaling, &parameters) {
        scaling.unread().iter().for_each(|(name, _)| _ = parameters.get(name.rsplit('.').next().unwrap_or_default()));
    }
    if section.flag("mrope_interleaved")? == Some(false) {
        return Err(outer.error("`mrope_interleaved` is false, which is not supported"));
    }
    let base = setting("rope_theta")?.unwrap_or(10_000.0);
    let share = setting("partial_rotary_factor")?.filter(|_| !config.full_rotary).unwrap_or(1.0);
    let dims = outer.dimension("rotary_dim")?.unwrap_or((head_dim as f64 * share) as usize);
    if dims > head_dim || !dims.is_multiple_of(2) {
        return Err(outer.error(format!("RoPE cannot turn {dims} of a head's {head_dim} dimensions")));
    }
    let plain = (0..dims / 2).map(|pair| libm::pow(base, -2.0 * pair as f64 / dims as f64));
    let required = |key| section.required(key, ModelMetadata::positive);
    let mut frequencies: Vec<f64> = match section.text("rope_type")?.or(section.text("type")?) {
        None | Some("default" | "none" | "mrope") => plain.collect(),
        Some("linear") => {
            let factor = required("factor")?;
            plain.map(|frequency| frequency / factor).collect()
        }
        Some("llama3") => {
            let (factor, trained) = (required("factor")?, required("original_max_position_embeddings")?);
            let (low, high) = (required("low_freq_factor")?, required("high_freq_factor")?);
            // Llama 3 scaling leaves short wavelengths alone, stretches long ones by `factor`, and blends in between.
            let rescale = |frequency: f64| {
                let kept = ((trained * frequency / TAU - low) / (high - low)).clamp(0.0, 1.0);
                frequency * (kept + (1.0 - kept) / factor)
            };
            plain.map(rescale).collect()
        }
        Some(other) => return Err(outer.error(format!("the RoPE scaling `{other}` is not supported"))),
    };
    if root.has(DIVISORS) {
        let divisors = root.floats(DIVISORS, &[dims / 2])?;
        frequencies.iter_mut().zip(divisors).for_each(|(frequency, divisor)| *frequency /= f64::from(divisor));
    }
    // M-RoPE is interleaved: pairs cycle through time, height and width. Once an axis has its count from
    // `mrope_section`, its remaining pairs use time.
    let shares = section.numbers("mrope_section")?.unwrap_or(vec![11.0, 11.0, 10.0]);
    let has_share = |pair: usize| shares.get(pair % 3).is_some_and(|&share| ((pair / 3) as f64) < share);
    let axes = (0..dims / 2).map(|pair| if has_share(pair) { pair % 3 } else { 0 }).collect();
    Ok(Rope {
        head_dim,
        frequencies: frequencies.into_iter().map(|frequency| frequency as f32).collect(),
        lag: 0,
        axes,
    })
}
