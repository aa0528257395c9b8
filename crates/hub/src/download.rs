//! Downloads one file. It grows under a `.part` name, resumes from there, and is renamed once it checks out.

use std::fs::{self, File};
use std::io::{Read, Seek, Write};
use std::path::Path;
use std::time::Duration;

use sha2::{Digest, Sha256};

use crate::client::RemoteFile;
use crate::{Client, Error, Result};

/// How many tries in a row may bring no new byte.
pub const FRUITLESS_TRIES: u32 = 3;
pub const RETRY_PAUSE: Duration = Duration::from_millis(300);
const BUFFER: usize = 1 << 18;

pub trait Progress {
    fn begin(&mut self, file: &str, size: u64);
    /// How many of the file's bytes are here.
    fn reach(&mut self, bytes: u64);
    /// Another process is downloading the same model.
    fn wait(&mut self);
}

pub struct Silent;

impl Progress for Silent {
    fn begin(&mut self, _: &str, _: u64) {}
    fn reach(&mut self, _: u64) {}
    fn wait(&mut self) {}
}

pub fn download(
    client: &Client,
    url: &str,
    remote: &RemoteFile,
    target: &Path,
    progress: &mut dyn Progress,
) -> Result<()> {
    let path = target.with_added_extension("part");
    let mut part = Part::open(&path, remote.size).map_err(|cause| Error::file(&path, cause))?;
    progress.begin(&remote.path, remote.size);
    let (mut fruitless, mut furthest) = (0, part.len);
    while part.len < remote.size {
        match part.extend(client, url, remote.size, progress) {
            Err(error @ Error::Network { .. }) => {
                fruitless = if part.len > furthest { 0 } else { fruitless + 1 };
                furthest = furthest.max(part.len);
                if fruitless == FRUITLESS_TRIES {
                    return Err(error);
                }
                std::thread::sleep(RETRY_PAUSE * fruitless);
            }
            other => other?,
        }
    }
    let cause = "the download does not match the hub's size and checksum, and was discarded; try again".into();
    if part.publish(remote, target)? { Ok(()) } else { Err(Error::Hub { url: url.into(), cause }) }
}

pub fn has_size(path: &Path, size: u64) -> bool {
    path.metadata().is_ok_and(|found| found.len() == size)
}

/// Copies a file that is on this machine already, with the same checks. Returns whether that worked.
pub fn adopt(source: &Path, remote: &RemoteFile, target: &Path, progress: &mut dyn Progress) -> bool {
    let path = target.with_added_extension("part");
    // A download that can be resumed is worth more than a copy that may be damaged.
    if path.exists() || !has_size(source, remote.size) {
        return false;
    }
    progress.begin(&format!("{}, from Hugging Face's cache", remote.path), remote.size);
    // Not `fs::copy`, which would also copy a lack of the right to write.
    let copied = File::open(source).and_then(|mut source| std::io::copy(&mut source, &mut File::create(&path)?));
    copied.and_then(|_| Part::open(&path, remote.size)).is_ok_and(|part| part.publish(remote, target).unwrap_or(false))
}

struct Part<'a> {
    path: &'a Path,
    file: File,
    len: u64,
    hash: Sha256,
}

impl<'a> Part<'a> {
    fn open(path: &'a Path, size: u64) -> std::io::Result<Self> {
        let file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        let mut part = Self { path, file, len: 0, hash: Sha256::new() };
        let mut buffer = vec![0; BUFFER];
        while let count @ 1.. = part.file.read(&mut buffer)? {
            part.count(&buffer[..count]);
        }
        if part.len > size {
            part.restart()?;
        }
        Ok(part)
    }

    /// Gives it its name if it checks out, and otherwise discards it.
    fn publish(self, remote: &RemoteFile, target: &Path) -> Result<bool> {
        let hash: String = self.hash.finalize().iter().map(|byte| format!("{byte:02x}")).collect();
        if self.len != remote.size || remote.lfs.as_ref().is_some_and(|lfs| lfs.oid != hash) {
            return fs::remove_file(self.path).map(|()| false).map_err(|cause| Error::file(self.path, cause));
        }
        let renamed = self.file.sync_all().and_then(|()| fs::rename(self.path, target));
        renamed.map(|()| true).map_err(|cause| Error::file(target, cause))
    }

    fn count(&mut self, bytes: &[u8]) {
        self.hash.update(bytes);
        self.len += bytes.len() as u64;
    }

    fn restart(&mut self) -> std::io::Result<()> {
        (self.len, self.hash) = (0, Sha256::new());
        self.file.set_len(0)?;
        self.file.rewind()
    }

    fn extend(&mut self, client: &Client, url: &str, size: u64, progress: &mut dyn Progress) -> Result<()> {
        let response = client.get(url, self.len, None)?;
        if response.status() != 206 {
            self.restart().map_err(|cause| Error::file(self.path, cause))?;
        }
        let (mut body, mut buffer) = (response.into_body().into_reader(), vec![0; BUFFER]);
        while self.len < size {
            progress.reach(self.len);
            let count = body.read(&mut buffer).map_err(|cause| Error::network(url, cause))?;
            if count == 0 {
                return Err(Error::network(url, "the connection closed early"));
            }
            self.file.write_all(&buffer[..count]).map_err(|cause| Error::unwritable(self.path, cause))?;
            self.count(&buffer[..count]);
        }
        progress.reach(self.len);
        Ok(())
    }
}
