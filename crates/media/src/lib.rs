//! From the bytes of an image or a PDF to images and text.
//!
//! Internal to Dewar: this API may change in any release.

mod cache;
mod decode;
mod pdf;
mod prepare;
mod resize;

use std::sync::Arc;

use dewar_program::{Image, ImageConfig};

pub use pdf::{PdfReader, serve_reader};

use cache::AttachmentCache;

/// `docs/images.md` lists these for users.
pub const FILE_BYTES: usize = 32 << 20;
const MOST_PIXELS: usize = 1 << 25;
const MOST_ASPECT: usize = 200;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("the file is over {} MiB", FILE_BYTES >> 20)]
    TooLarge,
    #[error("video is not supported")]
    Video,
    #[error("the image is not a PNG, JPEG, WebP or GIF")]
    Foreign,
    #[error("the image is damaged: {0}")]
    DamagedImage(String),
    #[error("the image has {0} by {1} pixels, and the most is {MOST_PIXELS} in all")]
    TooManyPixels(usize, usize),
    #[error("the image has {0} by {1} pixels, and one side may be at most {MOST_ASPECT} times the other")]
    TooNarrow(usize, usize),
    #[error("the PDF {0}")]
    Pdf(String),
    /// Not the file's fault.
    #[error("the PDF reader could not be started: {0}")]
    NoReader(String),
}

/// As its first bytes show, whatever it is said to be.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Image,
    Pdf,
    Video,
    Other,
}

impl Kind {
    pub fn of(bytes: &[u8]) -> Self {
        use image::ImageFormat::{Gif, Jpeg, Png, WebP};
        let has = |at: usize, text: &[u8]| bytes.get(at..).is_some_and(|rest| rest.starts_with(text));
        // These share their container with MP4.
        let is_still = [b"hei", b"avi", b"mif"].iter().any(|brand| has(8, *brand));
        match image::guess_format(bytes) {
            Ok(Png | Jpeg | WebP | Gif) => Self::Image,
            _ if has(4, b"ftyp") && !is_still || has(0, b"\x1A\x45\xDF\xA3") || has(0, b"RIFF") && has(8, b"AVI ") => {
                Self::Video
            }
            _ if has(0, b"%PDF-") => Self::Pdf,
            // Readers allow other bytes before it, but a text may only speak of it.
            _ if (1..1024).any(|at| has(at, b"%PDF-")) && str::from_utf8(bytes).is_err() => Self::Pdf,
            _ => Self::Other,
        }
    }
}

/// An image is one page without text.
pub struct Page {
    pub text: String,
    pub image: Option<Arc<Image>>,
}

/// What reads a model's attachments. It remembers the latest, since agents send them again with every turn.
#[derive(Default)]
pub struct Media {
    /// `None` for a model without vision.
    pub image_config: Option<ImageConfig>,
    pub pdf_reader: Option<PdfReader>,
    cache: AttachmentCache,
}

impl Media {
    pub fn new(image_config: Option<ImageConfig>, pdf_reader: PdfReader) -> Self {
        Self { image_config, pdf_reader: Some(pdf_reader), cache: AttachmentCache::default() }
    }

    /// `None` if the model cannot see. Files with different salts share no work.
    pub fn image(&self, bytes: &[u8], salt: Option<&str>) -> Result<Option<Arc<Image>>, Error> {
        if Kind::of(bytes) == Kind::Video {
            return Err(Error::Video);
        }
        let Some(image_config) = self.image_config else { return Ok(None) };
        let read =
            || Ok(vec![Page { text: String::new(), image: Some(Arc::new(decode::image(bytes, image_config)?)) }]);
        match Kind::of(bytes) {
            Kind::Image => Ok(self.cache.find_or(bytes, ("image", salt), read)?[0].image.clone()),
            _ => Err(Error::Foreign),
        }
    }

    /// `None` without a reader.
    pub fn pdf(&self, bytes: &[u8], salt: Option<&str>) -> Result<Option<Arc<[Page]>>, Error> {
        let read =
            |reader: &PdfReader| self.cache.find_or(bytes, ("pdf", salt), || reader.read(bytes, self.image_config));
        self.pdf_reader.as_ref().map(read).transpose()
    }
}
