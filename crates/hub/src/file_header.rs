//! Fetches only the header of a weights file, with range requests.

use std::io::Read;
use std::path::PathBuf;

use crate::{Client, Error, Result};

const FIRST_TRY: u64 = 1 << 16;
const GROWTH: u64 = 4;

#[derive(Clone)]
pub struct FileHeader {
    /// Where the file would be. Nothing is there.
    pub path: PathBuf,
    /// Of the whole file.
    pub size: u64,
    pub bytes: Vec<u8>,
}

impl FileHeader {
    /// Takes more and more of the file, up to `most` bytes, until that `is_enough`.
    pub(crate) fn fill(&mut self, client: &Client, url: &str, most: u64, is_enough: fn(&Self) -> bool) -> Result<()> {
        let mut failures = 0;
        loop {
            let held = self.bytes.len() as u64;
            if held == self.size || held > 0 && is_enough(self) {
                return Ok(());
            }
            if held >= most {
                return Err(Error::Hub { url: url.into(), cause: "its header is too large to be a model's".into() });
            }
            if let Err(error) = self.extend(client, url, (held * GROWTH).max(FIRST_TRY).min(most).min(self.size)) {
                self.bytes.truncate(held as usize);
                client.backoff.wait(error, &mut failures)?;
            }
        }
    }

    fn extend(&mut self, client: &Client, url: &str, end: u64) -> Result<()> {
        let response = client.get(url, Some((self.bytes.len() as u64, Some(end))))?;
        if response.status() != 206 {
            self.bytes.clear();
        }
        // Dropping the reader hangs up on a server that sends more than it was asked for.
        let mut wanted = response.into_body().into_reader().take(end - self.bytes.len() as u64);
        wanted.read_to_end(&mut self.bytes).map_err(|cause| Error::network(url, cause))?;
        if wanted.limit() == 0 { Ok(()) } else { Err(Error::network(url, "the connection closed early")) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_header_that_does_not_end_is_given_up() {
        let mut header = FileHeader { path: PathBuf::new(), size: 1 << 40, bytes: vec![0; 100] };
        let refusal = header
            .fill(&Client::new("", None, &|_| None, Default::default()).unwrap(), "m.gguf", 100, |_| false)
            .unwrap_err();
        assert_eq!(refusal.to_string(), "m.gguf: its header is too large to be a model's");
    }
}
