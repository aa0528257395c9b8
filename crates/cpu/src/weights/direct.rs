//! Direct I/O, which bypasses the page cache. Streamed experts have a cache of their own, and a second copy in the
//! system's would push other programs out.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use crate::memory::Memory;

/// Offsets, lengths and addresses are multiples of this, which is at least any disk's logical block.
pub const ALIGNMENT: usize = 4096;

/// Not every file system has direct I/O, and the others use the page cache.
pub fn open(path: &Path, options: &OpenOptions) -> io::Result<File> {
    #[cfg(target_os = "linux")]
    match std::os::unix::fs::OpenOptionsExt::custom_flags(&mut options.clone(), libc::O_DIRECT).open(path) {
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => {}
        opened => return opened,
    }
    let file = options.open(path)?;
    #[cfg(target_os = "macos")]
    // SAFETY: the descriptor is open, and the call touches no memory.
    unsafe {
        libc::fcntl(std::os::fd::AsRawFd::as_raw_fd(&file), libc::F_NOCACHE, 1)
    };
    Ok(file)
}

#[cfg(unix)]
pub fn read_at(file: &File, offset: usize, out: &mut [u8]) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, out, offset as u64)
}

#[cfg(windows)]
pub fn read_at(file: &File, offset: usize, out: &mut [u8]) -> io::Result<()> {
    let read = std::os::windows::fs::FileExt::seek_read(file, out, offset as u64)?;
    if read == out.len() { Ok(()) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
}

/// The bytes a second at which `readers` threads get runs of an expert's size from a new file at `path`.
pub fn read_bandwidth(path: &Path, readers: usize) -> io::Result<f64> {
    const RUN: usize = 2 << 20;
    const RUNS: usize = 64;
    /// A slow disk gets a smaller file.
    const PATIENCE: Duration = Duration::from_secs(1);
    let buffer = || Memory::new(RUN).map_err(io::Error::other);
    let (mut file, mut noise) = (open(path, File::options().read(true).write(true).create(true))?, buffer()?);
    let (mut source, began, mut runs) = (blake3::Hasher::new().finalize_xof(), Instant::now(), 0);
    while runs < RUNS && (runs < readers || began.elapsed() < PATIENCE) {
        // Some disks and file systems compress.
        source.fill(noise.all());
        file.write_all(noise.all())?;
        runs += 1;
    }
    file.sync_data()?;
    let (file, began) = (&file, Instant::now());
    let read = move |first: usize| {
        let mut out = buffer()?;
        (first..runs).step_by(readers).rev().try_for_each(|run| read_at(file, run * RUN, out.all()))
    };
    std::thread::scope(|scope| {
        let threads = Vec::from_iter((0..readers).map(|first| scope.spawn(move || read(first))));
        threads.into_iter().try_for_each(|thread| thread.join().expect("a read does not panic"))
    })?;
    Ok((runs * RUN) as f64 / began.elapsed().as_secs_f64())
}
