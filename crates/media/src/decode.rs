//! From an image file to the pixels that a model takes.

use std::io::Cursor;
use std::sync::{Mutex, PoisonError};

use dewar_program::{Image, ImageConfig};
use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, Limits};

use crate::prepare::prepare;
use crate::{Error, MOST_ASPECT, MOST_PIXELS};

/// Of an animation, the first frame.
pub fn image(bytes: &[u8], image_config: ImageConfig) -> Result<Image, Error> {
    // The largest image takes some 500 MB on its way.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _guard = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
    let decoded = std::panic::catch_unwind(|| decode(bytes));
    let image = decoded.unwrap_or_else(|_| Err(Error::DamagedImage("its decoder failed".into())))?;
    let size = [image.height(), image.width()].map(|pixels| pixels as usize);
    Ok(prepare(on_white(image), size, image_config))
}

fn decode(bytes: &[u8]) -> Result<DynamicImage, Error> {
    let damaged = |cause: ImageError| Error::DamagedImage(format!("{:.200}", cause.to_string().trim()));
    let format = image::guess_format(bytes).map_err(damaged)?;
    let (mut reader, mut limits) = (ImageReader::with_format(Cursor::new(bytes), format), Limits::default());
    limits.max_alloc = Some(9 * MOST_PIXELS as u64);
    reader.limits(limits);
    let mut decoder = reader.into_decoder().map_err(damaged)?;
    let [width, height] = <[u32; 2]>::from(decoder.dimensions()).map(|pixels| pixels as usize);
    if width.saturating_mul(height) > MOST_PIXELS {
        return Err(Error::TooManyPixels(width, height));
    }
    if width.max(height).max(1) > MOST_ASPECT * width.min(height) {
        return Err(Error::TooNarrow(width, height));
    }
    if format == ImageFormat::Jpeg && !is_whole_jpeg(bytes) {
        return Err(Error::DamagedImage("it ends early".into()));
    }
    let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
    let mut image = DynamicImage::from_decoder(decoder).map_err(damaged)?;
    image.apply_orientation(orientation);
    Ok(image)
}

/// The decoder would paint what is missing grey. A thumbnail has an end of its own, so the segments are walked.
fn is_whole_jpeg(bytes: &[u8]) -> bool {
    let mut rest = bytes;
    loop {
        rest = match rest {
            [0xFF, 0xD9, ..] => return true,
            &[0xFF, 0xC0..=0xCF | 0xDA..=0xFE, high, low, ..] => {
                rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default()
            }
            [_, after @ ..] => after,
            [] => return false,
        };
    }
}

fn on_white(image: DynamicImage) -> Vec<u8> {
    if !image.color().has_alpha() {
        return image.into_rgb8().into_raw();
    }
    let over = |value: u8, alpha: u8| 255 - ((u16::from(255 - value) * u16::from(alpha) + 127) / 255) as u8;
    let pixels = image.into_rgba8().into_raw();
    pixels.as_chunks().0.iter().flat_map(|&[r, g, b, alpha]| [r, g, b].map(|value| over(value, alpha))).collect()
}
