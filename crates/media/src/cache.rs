//! An LRU cache of decoded images and PDFs, keyed by content hash.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError};

use dewar_program::Image;

use crate::{Error, FILE_BYTES, Page};

const MOST_BYTES: usize = 512 << 20;
const MOST_FILES: usize = 1024;

/// The latest first.
#[derive(Default)]
pub struct AttachmentCache(Mutex<VecDeque<(blake3::Hash, Arc<[Page]>)>>);

impl AttachmentCache {
    /// `scope` is what the file is read as, and the request's salt.
    pub fn find_or(
        &self,
        bytes: &[u8],
        scope: (&str, Option<&str>),
        read: impl FnOnce() -> Result<Vec<Page>, Error>,
    ) -> Result<Arc<[Page]>, Error> {
        if bytes.len() > FILE_BYTES {
            return Err(Error::TooLarge);
        }
        let key = blake3::keyed_hash(blake3::hash(format!("{scope:?}").as_bytes()).as_bytes(), bytes);
        let lock = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let known = lock().iter().find(|entry| entry.0 == key).map(|entry| entry.1.clone());
        let pages = known.map_or_else(|| read().map(Arc::from), Ok)?;

        let size = |page: &Page| {
            page.text.len() + page.image.iter().flat_map(Image::parts).map(|part| part.rgb.len()).sum::<usize>()
        };
        if pages.iter().map(size).sum::<usize>() > MOST_BYTES {
            return Ok(pages);
        }
        let (mut all, mut total) = (lock(), 0);
        all.retain(|entry| entry.0 != key);
        all.push_front((key, pages.clone()));
        all.truncate(MOST_FILES);
        all.retain(|(_, pages)| {
            total += pages.iter().map(size).sum::<usize>();
            total <= MOST_BYTES
        });
        Ok(pages)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_read_once_for_each_salt_until_its_room_is_needed() {
        let cache = AttachmentCache::default();
        let is_read = |file: &str, salt, size: usize| {
            let mut is_read = false;
            let read = || Ok(vec![Page { text: " ".repeat(size), image: None }]).inspect(|_| is_read = true);
            cache.find_or(file.as_bytes(), ("pdf", salt), read).unwrap();
            is_read
        };
        assert_eq!([is_read("a", None, 9), is_read("a", None, 9), is_read("a", Some("x"), 9)], [true, false, true]);
        assert_eq!([is_read("b", None, MOST_BYTES), is_read("a", None, 9)], [true, true]);
    }
}
