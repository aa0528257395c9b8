//! The shared secret that makes machines one cluster.

use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::str::FromStr;

/// Names the format, in the file and on the screen alike. Each version must stay readable.
const PREFIX: &str = "dewar-cluster-1-";
const CHECK_DIGITS: usize = 6;

#[derive(Clone, PartialEq, Eq)]
pub struct Secret(blake3::Hash);

#[derive(Debug, thiserror::Error)]
pub enum SecretError {
    #[error("this is not a cluster's secret, which starts with {PREFIX}")]
    Foreign,
    #[error("this secret was made by a newer Dewar; upgrade this one")]
    Newer,
    #[error("the secret is incomplete or mistyped; copy it again from `dewar cluster init`")]
    Damaged,
    #[error("{}: {}", .0.display(), .1)]
    File(PathBuf, String),
}

impl Secret {
    pub fn generate() -> Self {
        Self(crate::random().into())
    }

    /// As a user copies it, with digits that catch a slip.
    pub fn reveal(&self) -> String {
        format!("{PREFIX}{}{}", self.0.to_hex(), &blake3::hash(self.0.as_bytes()).to_hex()[..CHECK_DIGITS])
    }

    pub(crate) fn signing_seed(&self) -> [u8; 32] {
        blake3::derive_key("dewar cluster 1 ed25519 seed", self.0.as_bytes())
    }

    /// `None` if there is no such file.
    pub fn read(path: &Path) -> Result<Option<Self>, SecretError> {
        let in_file = |cause: String| SecretError::File(path.into(), cause);
        match std::fs::read(path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
            Err(cause) => Err(in_file(cause.to_string())),
            Ok(bytes) => String::from_utf8_lossy(&bytes).parse().map(Some).map_err(|cause| in_file(format!("{cause}"))),
        }
    }

    /// For its owner alone, as temporary files are.
    pub fn write(&self, path: &Path) -> Result<(), SecretError> {
        let write = || {
            let folder = path.parent().unwrap_or(path);
            std::fs::create_dir_all(folder)?;
            let mut file = tempfile::NamedTempFile::new_in(folder)?;
            writeln!(file, "{}", self.reveal())?;
            file.as_file().sync_all()?;
            file.persist(path).map(drop).map_err(|failure| failure.error)
        };
        write().map_err(|cause| SecretError::File(path.into(), cause.to_string()))
    }
}

impl FromStr for Secret {
    type Err = SecretError;

    fn from_str(text: &str) -> Result<Self, SecretError> {
        // A terminal may have wrapped it, and an editor marked it.
        let text = text.replace(|letter: char| letter.is_whitespace() || letter == '\u{FEFF}', "").to_ascii_lowercase();
        let Some(digits) = text.strip_prefix(PREFIX) else {
            return Err(if text.starts_with("dewar-cluster-") { SecretError::Newer } else { SecretError::Foreign });
        };
        let secret = digits.get(..64).and_then(|digits| blake3::Hash::from_hex(digits).ok()).map(Self);
        secret.filter(|secret| secret.reveal() == text).ok_or(SecretError::Damaged)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// BLAKE3 of 32 zero bytes begins with these digits.
    const FIRST_VERSION: &str =
        "dewar-cluster-1-00000000000000000000000000000000000000000000000000000000000000002ada83";

    #[test]
    fn the_first_version_is_read_however_it_was_saved_and_slips_are_caught() {
        let saved = format!("\u{FEFF}{}\r\n  {}\r\n", &FIRST_VERSION[..40], FIRST_VERSION[40..].to_uppercase());
        assert_eq!(saved.parse::<Secret>().unwrap().reveal(), FIRST_VERSION);
        let error = |text: &str| text.parse::<Secret>().err().unwrap();
        assert!(matches!(error(&FIRST_VERSION.replacen("00", "01", 1)), SecretError::Damaged));
        assert!(matches!(error(&FIRST_VERSION[..80]), SecretError::Damaged));
        assert!(matches!(error(&FIRST_VERSION.replace("-1-", "-2-")), SecretError::Newer));
        assert!(matches!(error("hunter2"), SecretError::Foreign));
    }
}
