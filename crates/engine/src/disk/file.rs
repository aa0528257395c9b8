//! One file of the cache: a header, then an executor's bytes. Nothing is synced, since a torn file fails its checksum.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;
use std::time::{Duration, SystemTime};

use super::{Entry, MAX_AGE, Use};

pub const VERSION: u32 = 1;
pub const HEADER_LEN: usize = 44;
/// The extension of a file that is still being written.
pub const TEMPORARY: &str = "draft";

fn header(checksum: blake3::Hash) -> Vec<u8> {
    [&b"DEWARKV\n"[..], &VERSION.to_le_bytes(), checksum.as_bytes()].concat()
}

pub fn read(entry: &Entry, out: &mut [u8]) -> io::Result<()> {
    // Each piece is hashed while it is still in the CPU's cache.
    const PIECE: usize = 1 << 18;
    let (mut file, mut found) = (File::open(&entry.path)?, [0; HEADER_LEN]);
    file.read_exact(&mut found)?;
    let mut hasher = blake3::Hasher::new_keyed(&entry.checksum_key);
    for piece in out.chunks_mut(PIECE) {
        file.read_exact(piece)?;
        hasher.update(piece);
    }
    if header(hasher.finalize()) == found { Ok(()) } else { Err(io::ErrorKind::InvalidData.into()) }
}

pub fn write(entry: &Entry, bytes: &[u8], time: SystemTime) -> io::Result<()> {
    publish(&entry.path, &[&header(blake3::keyed_hash(&entry.checksum_key, bytes)), bytes], time)
}

/// Writes an owner-only file under another name, and then renames it.
pub fn publish(path: &Path, pieces: &[&[u8]], time: SystemTime) -> io::Result<()> {
    let temporary = path.with_extension(format!("{:016x}.{TEMPORARY}", fastrand::u64(..)));
    let mut options = File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    let mut file = options.write(true).create_new(true).open(&temporary)?;
    let written = pieces.iter().try_for_each(|piece| file.write_all(piece));
    let renamed = written.and_then(|()| fs::rename(&temporary, path)).inspect_err(|_| _ = fs::remove_file(&temporary));
    renamed.and_then(|()| file.set_modified(time))
}

/// Records a use in the file's modification time, which LRU eviction and expiry go by.
pub fn mark(path: &Path, used: Use) -> io::Result<()> {
    const GRACE: Duration = Duration::from_secs(24 * 60 * 60);
    let file = File::options().write(true).open(path)?;
    file.set_modified(match used {
        Use::At(time) => time.max(file.metadata()?.modified()?),
        Use::Superseded => SystemTime::now() - MAX_AGE + GRACE,
    })
}

/// Makes owner-only folders.
pub fn create_folder(path: &Path) -> io::Result<()> {
    let mut builder = fs::DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.recursive(true).create(path)
}
