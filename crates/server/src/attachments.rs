//! A request's images and files, each as the text that stands for it in its message.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_PAD_INDIFFERENT;
use dewar_chat::Images;
use dewar_engine::{Image, ValidationError};
use dewar_media::{Error, FILE_BYTES, Kind, Page};

use crate::Service;
use crate::error::{ApiError, Result};
use crate::fields::Fields;
use crate::limits::{ATTACHED_FILES, ATTACHED_TEXT_BYTES};

/// An agent's turn goes on when it meets one of these, and the model can say what it missed.
const IMAGE_NOTE: &str = "[An image was here, but this model cannot see images.]";
const FILE_NOTE: &str = "[A file was attached here, but this model cannot read attachments.]";
const NO_TEXT_NOTE: &str = "[This page has no text, and this model cannot see images.]";

/// Whether a prompt has a note in the place of a file.
pub fn has_note(prompt: &str) -> bool {
    [IMAGE_NOTE, FILE_NOTE, NO_TEXT_NOTE].iter().any(|note| prompt.contains(note))
}

#[derive(Debug, thiserror::Error)]
pub enum Problem {
    #[error(transparent)]
    File(#[from] Error),
    #[error(transparent)]
    Room(#[from] ValidationError),
}

type Taken = std::result::Result<String, Problem>;

pub struct Attachments<'a> {
    service: &'a Service,
    salt: Option<&'a str>,
    images: RefCell<Images>,
    /// What has been taken so far: files, the tokens of images, and the bytes of text. A small body can hold much.
    files: Cell<usize>,
    tokens: Cell<usize>,
    text_bytes: Cell<usize>,
}

fn add(count: &Cell<usize>, more: usize) -> usize {
    count.set(count.get() + more);
    count.get()
}

impl<'a> Attachments<'a> {
    pub fn new(service: &'a Service, salt: Option<&'a str>) -> Self {
        let [files, tokens, text_bytes] = Default::default();
        Self { service, salt, images: RefCell::default(), files, tokens, text_bytes }
    }

    pub fn into_images(self) -> Images {
        self.images.into_inner()
    }

    /// Those of an earlier response.
    pub(crate) fn inherit(&self, images: &Images) {
        images.iter().for_each(|image| _ = self.images.borrow_mut().add(image.clone()));
    }

    fn show(&self, image: Arc<Image>) -> Taken {
        let (prompt, context) =
            (add(&self.tokens, image.parts().map(|part| part.tokens()).sum()), self.service.context());
        if prompt > context {
            return Err(ValidationError::TooLong { prompt, context }.into());
        }
        Ok(self.images.borrow_mut().add(image))
    }

    /// A PDF, an image or a text. `None` for anything else.
    pub fn take(&self, bytes: &[u8]) -> Option<Taken> {
        match Kind::of(bytes) {
            Kind::Image | Kind::Video => Some(self.add_image(bytes)),
            Kind::Pdf => Some(self.pdf(bytes)),
            Kind::Other => plain_text(bytes).map(Ok),
        }
    }

    fn add_image(&self, bytes: &[u8]) -> Taken {
        self.service.media.image(bytes, self.salt)?.map_or(Ok(IMAGE_NOTE.into()), |image| self.show(image))
    }

    fn pdf(&self, bytes: &[u8]) -> Taken {
        let (Some(pages), mut parts) = (self.service.media.pdf(bytes, self.salt)?, Vec::new()) else {
            return Ok(FILE_NOTE.into());
        };
        for (number, Page { text, image }) in (1..).zip(&*pages) {
            let text = if text.is_empty() && image.is_none() { NO_TEXT_NOTE } else { text };
            parts.push(format!("[Page {number} of {}]\n{text}\n", pages.len()));
            parts.extend(image.clone().map(|image| self.show(image)).transpose()?);
        }
        Ok(Images::join(&parts))
    }

    /// `key` holds base64 or a `data:` URL, unless the image is elsewhere.
    pub(crate) fn image(&self, fields: &Fields, key: &str) -> Result<String> {
        match self.service.media.image_config {
            _ if is_said_to_be("video/", fields, key) => Err(fields.invalid(key, Error::Video)),
            Some(_) => self.read(fields, key, |bytes| self.add_image(bytes)),
            None => Ok(IMAGE_NOTE.into()),
        }
    }

    /// The same for a file.
    pub(crate) fn file(&self, fields: &Fields, key: &str) -> Result<String> {
        self.read(fields, key, |bytes| match Kind::of(bytes) {
            Kind::Other if is_said_to_be("application/pdf", fields, key) => {
                Err(Error::Pdf("is damaged, or is another kind of file".into()).into())
            }
            _ => self.take(bytes).unwrap_or_else(|| Ok(FILE_NOTE.into())),
        })
    }

    fn read(&self, fields: &Fields, key: &str, take: impl FnOnce(&[u8]) -> Taken) -> Result<String> {
        let given = fields.text(key)?;
        let url = given.and_then(|given| given.strip_prefix("data:")?.split_once(','));
        let bare = given.filter(|given| !given.bytes().take(16).any(|byte| byte == b':'));
        let Some((head, data)) = url.or(bare.map(|data| (";base64", data))) else {
            let invalid = fields.invalid(key, "must hold the file in base64; Dewar fetches no URL and stores no file");
            return if self.service.media.image_config.is_some() { Err(invalid) } else { Ok(FILE_NOTE.into()) };
        };
        if add(&self.files, 1) > ATTACHED_FILES {
            return Err(fields.invalid(key, format!("a request may have {ATTACHED_FILES} images and files at most")));
        }
        dewar_chat::check_waiter().map_err(|cause| fields.invalid(key, cause))?;
        // The `base64` command wraps its lines.
        let letters = || data.bytes().filter(|byte| !byte.is_ascii_whitespace()).collect::<Vec<_>>();
        let bytes = match head.ends_with(";base64") {
            true => {
                STANDARD_PAD_INDIFFERENT.decode(letters()).map_err(|_| fields.invalid(key, "is not valid base64"))?
            }
            false => percent_encoding::percent_decode_str(data).collect(),
        };
        if bytes.len() > FILE_BYTES {
            return Err(fields.invalid(key, Error::TooLarge));
        }
        let text = take(&bytes).map_err(|problem| match problem {
            Problem::Room(invalid) => ApiError::refused(key, invalid),
            Problem::File(cause @ Error::NoReader(_)) => ApiError::busy(cause),
            Problem::File(cause) => fields.invalid(key, cause),
        })?;
        if add(&self.text_bytes, text.len()) > ATTACHED_TEXT_BYTES {
            return Err(fields.invalid(key, format!("the files have over {} MiB of text", ATTACHED_TEXT_BYTES >> 20)));
        }
        Ok(text)
    }
}

fn is_said_to_be(kind: &str, fields: &Fields, key: &str) -> bool {
    let text = |key| fields.get(key).and_then(|value| value.as_str()).unwrap_or_default();
    text(key).strip_prefix("data:").unwrap_or(text("media_type")).starts_with(kind)
}

fn plain_text(bytes: &[u8]) -> Option<String> {
    let text = str::from_utf8(bytes).ok().filter(|text| !text.contains('\0'))?;
    Some(text.trim_start_matches('\u{FEFF}').replace("\r\n", "\n"))
}
