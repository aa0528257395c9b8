//! One file of packed weights: the arena, and then a trailer with a checksum for each of its pieces.

use std::fs::{self, File};
use std::io::{self, Write};
use std::ops::Range;
use std::path::Path;
use std::sync::mpsc;

use dewar_formats::Bytes;
use rayon::prelude::*;

use super::direct::{self, ALIGNMENT};
use super::packer::{Packer, Piece};
use crate::memory::Memory;

pub const VERSION: u32 = 1;
/// The extension of the file that says when all checksums were last found right.
pub const SEAL: &str = "checked";
/// Writes are whole huge pages, so that the page cache can keep them as such.
const HUGE_PAGE: usize = 2 << 20;
const BATCH_BYTES_A_THREAD: usize = 8 << 20;

fn damaged() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the file is damaged")
}

/// A run of the file, and what it must hold.
#[derive(Clone)]
pub struct Extent {
    pub range: Range<usize>,
    checksum: u32,
}

impl Extent {
    fn check(&self, bytes: &[u8]) -> io::Result<()> {
        if crc32fast::hash(bytes) == self.checksum { Ok(()) } else { Err(damaged()) }
    }

    pub fn read(&self, file: &File, out: &mut [u8]) -> io::Result<()> {
        direct::read_at(file, self.range.start, out).and_then(|()| self.check(out))
    }
}

/// What a file must be, to hold a packer's arena.
pub struct Expected<'a> {
    pub key: blake3::Hash,
    pieces: Vec<Piece<'a>>,
    arena_size: usize,
    shared_size: usize,
}

impl<'a> Expected<'a> {
    pub fn of(packer: &'a Packer) -> Self {
        let key = blake3::keyed_hash(packer.key().as_bytes(), &VERSION.to_le_bytes());
        Self { key, pieces: packer.pieces(), arena_size: packer.size(), shared_size: packer.shared_size() }
    }

    fn head(&self) -> Vec<u8> {
        [&b"DEWARPK\n"[..], &VERSION.to_le_bytes(), self.key.as_bytes()].concat()
    }

    fn trailer_size(&self) -> usize {
        (self.head().len() + 4 * self.pieces.len()).next_multiple_of(ALIGNMENT)
    }

    pub fn size(&self) -> usize {
        self.arena_size + self.trailer_size()
    }

    fn extents(&self, trailer: &[u8]) -> io::Result<Vec<Extent>> {
        let checksums = trailer.strip_prefix(&self.head()[..]).ok_or_else(damaged)?.as_chunks().0;
        let extent =
            |(piece, bytes): (&Piece, _)| Extent { range: piece.range.clone(), checksum: u32::from_le_bytes(bytes) };
        Ok(self.pieces.iter().zip(checksums.iter().copied()).map(extent).collect())
    }

    /// Packs a batch of pieces while the one before is written.
    pub fn write(&self, mut file: &File) -> io::Result<()> {
        let (batch_size, (batches, packed)) =
            (rayon::current_num_threads() * BATCH_BYTES_A_THREAD, mpsc::sync_channel::<(Memory, usize)>(0));
        std::thread::scope(|scope| {
            let writer = scope
                .spawn(move || packed.into_iter().try_for_each(|(mut batch, len)| file.write_all(&batch.all()[..len])));
            let (mut trailer, mut carried, mut rest) = (self.head(), Vec::new(), &self.pieces[..]);
            loop {
                let count =
                    rest.iter().take_while(|piece| piece.range.start - rest[0].range.start < batch_size).count();
                let pieces = rest.split_off(..count).expect("they were counted");
                let end = carried.len() + pieces.iter().map(|piece| piece.range.len()).sum::<usize>();
                let mut batch = Memory::new(end + self.trailer_size()).map_err(io::Error::other)?;
                let bytes = batch.all::<u8>();
                bytes[..carried.len()].copy_from_slice(&carried);
                let checksums = Piece::pack_all(pieces, &mut bytes[carried.len()..], crc32fast::hash);
                trailer.extend(checksums.into_iter().flat_map(u32::to_le_bytes));
                let len = if rest.is_empty() {
                    bytes[end..][..trailer.len()].copy_from_slice(&trailer);
                    bytes.len()
                } else {
                    carried = bytes[end / HUGE_PAGE * HUGE_PAGE..end].to_vec();
                    end - carried.len()
                };
                // The writer hangs up when it fails.
                if batches.send((batch, len)).is_err() || rest.is_empty() {
                    drop(batches);
                    return writer.join().expect("a write does not panic");
                }
            }
        })
    }

    /// Checks all of it, unless that has been done to this very version since the machine started. Until it stops, even
    /// writes that have not reached the disk are safe.
    pub fn map(&self, path: &Path) -> io::Result<Bytes> {
        let bytes = Bytes::map(path).map_err(io::Error::other)?;
        if bytes.len() != self.size() {
            return Err(damaged());
        }
        bytes.prefer_huge_pages();
        let (extents, seal_path) = (self.extents(&bytes[self.arena_size..])?, path.with_extension(SEAL));
        let boot = fs::read("/proc/sys/kernel/random/boot_id").ok();
        let seal =
            bytes.source().zip(boot).map(|(file, boot)| blake3::keyed_hash(&file.version(), &boot).as_bytes().to_vec());
        if seal.is_none() || fs::read(&seal_path).ok() != seal {
            extents.par_iter().try_for_each(|extent| extent.check(&bytes[extent.range.clone()]))?;
            // Without it, the next start only checks again.
            let _ = seal.map(|seal| fs::write(seal_path, seal));
        }
        Ok(bytes)
    }

    /// Reads and checks the shared weights, and returns them with the extents of the slabs.
    pub fn read_shared(&self, file: &File) -> io::Result<(Memory, Vec<Extent>)> {
        let read = |start: usize, len: usize| {
            let mut memory = Memory::new(len).map_err(io::Error::other)?;
            let runs = memory.all()[..len].par_chunks_mut(BATCH_BYTES_A_THREAD).enumerate();
            runs.try_for_each(|(run, out)| direct::read_at(file, start + run * BATCH_BYTES_A_THREAD, out))?;
            io::Result::Ok(memory)
        };
        let mut extents = self.extents(read(self.arena_size, self.trailer_size())?.all())?;
        let slabs = extents.split_off(extents.partition_point(|extent| extent.range.start < self.shared_size));
        let mut shared = read(0, self.shared_size)?;
        let bytes = &*shared.all::<u8>();
        extents.par_iter().try_for_each(|extent| extent.check(&bytes[extent.range.clone()]))?;
        Ok((shared, slabs))
    }
}
