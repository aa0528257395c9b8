//! The settings that all image processors share.

use dewar_formats::{ModelMetadata, Result};
use dewar_program::Filter;

/// `resample`, by Pillow's numbers.
pub fn filter(processor: &ModelMetadata, default: Filter) -> Result<Filter> {
    match processor.integer("resample")? {
        None => Ok(default),
        Some(1) => Ok(Filter::Lanczos),
        Some(2) => Ok(Filter::Bilinear),
        Some(3) => Ok(Filter::Bicubic),
        Some(_) => Err(processor.error("this `resample` is not supported")),
    }
}

/// Each colour's mean and standard deviation, for values from zero to one. `default` is for all of them.
pub fn pixel_mean_std(processor: &ModelMetadata, default: [f64; 2]) -> Result<[[f32; 2]; 3]> {
    if processor.flag("do_resize")? == Some(false) {
        return Err(processor.error("`do_resize` is false, which is not supported"));
    }
    let factor = 255.0 * processor.positive("rescale_factor")?.unwrap_or(1.0 / 255.0);
    let factor = if processor.flag("do_rescale")? == Some(false) { 255.0 } else { factor };
    let normalizes = processor.flag("do_normalize")? != Some(false);
    let each_colour = |key, default: f64, neutral: f64| {
        let values = if normalizes { processor.numbers(key)?.unwrap_or(vec![default; 3]) } else { vec![neutral; 3] };
        <[f64; 3]>::try_from(values).map_err(|_| processor.error(format!("`{key}` must have three numbers")))
    };
    let (means, deviations) = (each_colour("image_mean", default[0], 0.0)?, each_colour("image_std", default[1], 1.0)?);
    Ok([0, 1, 2].map(|colour| [means[colour], deviations[colour]].map(|value| (value / factor) as f32)))
}

/// A number within a section, such as `size.longest_edge`.
pub fn edge(processor: &ModelMetadata, section: &str, key: &str) -> Result<Option<usize>> {
    let found = processor.section(section)?.map_or(Ok(None), |section| section.positive(key))?;
    Ok(found.map(|pixels| pixels as usize))
}
