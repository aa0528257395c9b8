//! Downloads one file. It grows under a `.part` name, resumes from there, and is renamed once it checks out.

use std::fs::{self, File};
use std::io::{Read, Seek, Write};
use std::path::Path;

use sha2::{Digest, Sha256};

use crate::client::RemoteFile;
use crate::{Client, Error, Result};

/// The hub's CDN sends at most 50 GB in one answer.
const LONGEST_RANGE: u64 = 16 << 30;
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
        if let Err(error) = part.extend(client, url, remote.size, progress) {
            // Only tries that bring no new byte are counted.
            (fruitless, furthest) = (if part.len > furthest { 0 } else { fruitless }, furthest.max(part.len));
            client.backoff.wait(error, &mut fruitless)?;
        }
    }
    let cause = "the download does not match the hub's size and checksum, and was discarded; try again".into();
    if part.publish(remote, target)? { Ok(()) } else { Err(Error::Hub { url: url.into(), cause }) }
}

pub fn has_size(path: &Path, size: u64) -> bool {
    path.metadata().is_ok_and(|found| found.len() == size)
}

/// Whether a file that is on this machine already would take no further room in `folder`. Only weights are linked,
/// since people edit the other files.
pub fn can_link(source: &Path, remote: &RemoteFile, folder: &Path) -> bool {
    #[cfg(unix)]
    let device = |path: &Path| path.metadata().ok().map(|found| std::os::unix::fs::MetadataExt::dev(&found));
    #[cfg(not(unix))]
    let device = |path: &Path| path.components().next().map(|drive| drive.as_os_str().to_owned());
    let is_weights = [".safetensors", ".gguf"].iter().any(|ending| remote.path.ends_with(ending));
    is_weights && has_size(source, remote.size) && device(source) == device(folder)
}

/// Links or copies a file that is on this machine already, with the same checks. Returns whether that worked.
pub fn adopt(source: &Path, remote: &RemoteFile, target: &Path, progress: &mut dyn Progress) -> bool {
    let path = target.with_added_extension("part");
    let is_linked = target.parent().is_some_and(|folder| can_link(source, remote, folder));
    // A download that can be resumed is worth more than a copy that may be damaged.
    if path.exists() && !is_linked || !has_size(source, remote.size) {
        return false;
    }
    progress.begin(&format!("{}, from Hugging Face's cache", remote.path), remote.size);
    if is_linked {
        // Never under the part's name, which a download would write through.
        if !File::open(source).and_then(|file| Part::read(source, file)).is_ok_and(|whole| whole.matches(remote)) {
            return false;
        }
        let _ = fs::remove_file(target);
        if source.canonicalize().and_then(|blob| fs::hard_link(blob, target)).is_ok() {
            let _ = fs::remove_file(path);
            return true;
        }
    }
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
        let mut part = Self::read(path, file)?;
        if part.len > size {
            part.restart()?;
        }
        Ok(part)
    }

    fn read(path: &'a Path, file: File) -> std::io::Result<Self> {
        let (mut part, mut buffer) = (Self { path, file, len: 0, hash: Sha256::new() }, vec![0; BUFFER]);
        while let count @ 1.. = part.file.read(&mut buffer)? {
            part.count(&buffer[..count]);
        }
        Ok(part)
    }

    fn matches(&self, remote: &RemoteFile) -> bool {
        let hash: String = self.hash.clone().finalize().iter().map(|byte| format!("{byte:02x}")).collect();
        self.len == remote.size && remote.lfs.as_ref().is_none_or(|lfs| lfs.oid == hash)
    }

    /// Gives it its name if it checks out, and otherwise discards it.
    fn publish(self, remote: &RemoteFile, target: &Path) -> Result<bool> {
        if !self.matches(remote) {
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
        let mut end = Some(self.len.saturating_add(LONGEST_RANGE)).filter(|&end| end < size);
        let response = client.get(url, Some((self.len, end)))?;
        if response.status() != 206 {
            end = None;
            self.restart().map_err(|cause| Error::file(self.path, cause))?;
        }
        let (mut body, mut buffer) = (response.into_body().into_reader(), vec![0; BUFFER]);
        while self.len < end.unwrap_or(size) {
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
