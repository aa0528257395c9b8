//! Files that are nobody else's business.

use std::fs::OpenOptions;

/// A file that these options create can be read by its owner alone.
pub fn owner_only() -> OpenOptions {
    let mut options = OpenOptions::new();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options.create(true);
    options
}
