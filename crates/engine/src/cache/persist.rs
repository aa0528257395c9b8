//! Connects the prefix cache to the disk cache: writes the radix tree's nodes out, and loads them into a block table.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use dewar_program::{PAGE_TOKENS, StateId, StepError};

use super::lookup::Tail;
use super::tree::Contents;
use super::{BlockTable, KvCache};
use crate::disk::{MIN_TOKENS, Part, Use};
use crate::key::Key;

/// How much is read between two steps, so that other requests go on meanwhile.
const RESTORE_BYTES: usize = 128 << 20;

fn parts(key: Key, contents: Contents) -> impl Iterator<Item = (Key, Part, StateId)> {
    contents.ids().map(move |id| (key, if matches!(id, StateId::Slot(_)) { Part::Slot } else { Part::Page }, id))
}

impl KvCache {
    /// Loads the next part of a block table's prefix from disk. Returns false if a file was missing or damaged. The
    /// next lookup then skips that file.
    pub fn restore(&mut self, table: &mut BlockTable, tokens: &[u32]) -> Result<bool, StepError> {
        let (Some((position, tail)), Some(disk)) = (table.restoring, &self.disk) else { return Ok(true) };
        let wanted = position / PAGE_TOKENS;
        let end = wanted.min(table.whole_pages() + RESTORE_BYTES.div_ceil(self.footprint.page.max(1)));
        let (mut files, mut key) = (Vec::new(), table.last_key());
        for index in table.whole_pages()..end {
            key = key.child(&tokens[index * PAGE_TOKENS..][..PAGE_TOKENS]);
            files.push((key, Part::Page, StateId::Page(table.pages[index])));
        }
        if let (true, Tail::Disk(key)) = (end == wanted, tail) {
            files.extend(parts(key, self.own_tail(table, position)));
        }
        if end == wanted {
            files.extend(table.window.take_to_restore().map(|(key, id)| (key, Part::Page, id)));
        }
        let (ids, missed): (Vec<_>, _) = (files.iter().map(|&(_, _, id)| id).collect(), AtomicBool::new(false));
        self.executor.import(&ids, &|index, bytes| {
            missed.fetch_or(!disk.read(files[index].0, files[index].1, bytes), Ordering::Relaxed);
        })?;
        if missed.into_inner() {
            return Ok(false);
        }
        self.publish(table, &tokens[..end * PAGE_TOKENS]);
        if end < wanted {
            return Ok(true);
        }
        table.restoring = None;
        if self.is_recurrent() {
            self.checkpoint(table, &tokens[..position], false);
        }
        Ok(true)
    }

    /// Queues the block table's nodes for the disk cache, if its sequence of `len` tokens is long enough.
    pub fn queue_for_disk(&mut self, table: &mut BlockTable, len: usize) {
        if self.disk.is_none() || len < MIN_TOKENS {
            return;
        }
        let pages = table.path.iter().copied().zip(0..).skip(table.queued_for_disk);
        // The oldest files are deleted first, and a file is no use without those before it. So deeper ones are dated
        // a little earlier.
        let dated = pages
            .chain(table.leaves.drain(..))
            .map(|(key, depth)| (key, Use::At(table.since - Duration::from_micros(depth as u64))));
        self.unwritten.extend(dated);
        table.queued_for_disk = table.path.len();
    }

    pub(super) fn demote(&mut self, leaf: Key) {
        if self.disk.is_some() {
            self.unwritten.push_back((leaf, Use::Superseded));
        }
    }

    /// Passes queued nodes to the writer thread, up to its in-flight limit. Returns whether more are waiting.
    pub fn write_some(&mut self) -> bool {
        let Some(disk) = &self.disk else { return false };
        while let Some(&(key, used)) = self.unwritten.front() {
            let stored: Vec<_> = [Part::Page, Part::Slot].into_iter().filter(|&part| disk.has(key, part)).collect();
            if let (Use::At(time), Some(contents)) = (used, self.tree.get(key)) {
                let missing: Vec<_> = parts(key, contents).filter(|(_, part, _)| !stored.contains(part)).collect();
                if !missing.iter().all(|&(_, part, _)| disk.has_room(part)) {
                    break;
                }
                missing.into_iter().for_each(|(key, part, id)| disk.write(key, part, time, self.executor.export(id)));
            }
            stored.into_iter().for_each(|part| disk.mark(key, part, used));
            self.unwritten.pop_front();
        }
        // A disk that never answers must not make the queue grow for ever.
        self.unwritten.truncate(1 << 20);
        !self.unwritten.is_empty()
    }

    /// Whether every queued write has finished or failed.
    pub fn is_flushed(&mut self) -> bool {
        !self.write_some() && self.disk.as_ref().is_none_or(|disk| disk.is_idle())
    }
}
