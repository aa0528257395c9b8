//! The sampling settings that a model's publisher recommends.

use std::ops::RangeInclusive;

use dewar_formats::{ModelMetadata, Result};

/// For a model that recommends nothing. Small models ramble at 1 and loop at 0.
const FALLBACK_TEMPERATURE: f32 = 0.7;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SamplingDefaults {
    pub temperature: f32,
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
    pub repetition_penalty: f32,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
}

impl SamplingDefaults {
    pub(crate) fn from_generation_config(config: &ModelMetadata) -> Result<Self> {
        let mut defaults = Self::read(config, "", ["temperature", "repetition_penalty"])?;
        match config.flag("do_sample")? {
            Some(false) => defaults.temperature = 0.0,
            Some(true) if config.get("temperature").is_none() => defaults.temperature = 1.0,
            _ => {}
        }
        Ok(defaults)
    }

    pub(crate) fn from_gguf(metadata: &ModelMetadata) -> Result<Self> {
        Self::read(metadata, "general.sampling.", ["temp", "penalty_repeat"])
    }

    fn read(settings: &ModelMetadata, prefix: &str, [temperature, repetition]: [&str; 2]) -> Result<Self> {
        let within = |name: &str, range: RangeInclusive<f64>, fallback: f32| -> Result<f32> {
            let expected = format!("a number from {} to {}", range.start(), range.end());
            let found = settings.optional(&format!("{prefix}{name}"), &expected, |value| {
                value.as_f64().filter(|number| range.contains(number))
            })?;
            Ok(found.map_or(fallback, |number| number as f32))
        };
        Ok(Self {
            temperature: within(temperature, 0.0..=100.0, FALLBACK_TEMPERATURE)?,
            top_k: settings.integer(&format!("{prefix}top_k"))?.unwrap_or(0).max(0) as usize,
            top_p: within("top_p", 0.0..=1.0, 1.0)?,
            min_p: within("min_p", 0.0..=1.0, 0.0)?,
            repetition_penalty: within(repetition, 0.01..=100.0, 1.0)?,
            presence_penalty: within("presence_penalty", -2.0..=2.0, 0.0)?,
            frequency_penalty: within("frequency_penalty", -2.0..=2.0, 0.0)?,
        })
    }
}
