//! Prefix cache lookup: finds the longest cached prefix of a sequence, in memory or on disk.

use dewar_program::PAGE_TOKENS;

use super::KvCache;
use crate::disk::Part;
use crate::key::Key;

/// The source of the state after the last full page: a partial page, recurrent state, or both.
#[derive(Clone, Copy)]
pub enum Tail {
    Nothing,
    Memory(Key),
    Disk(Key),
}

pub struct PrefixMatch {
    pub position: usize,
    /// How many tokens match the cache. This can exceed `position`, since a recurrent model resumes only at a
    /// checkpoint.
    pub seen: usize,
    /// The root, and the pages before `position` that are in memory. The others are on disk.
    pub(super) path: Vec<Key>,
    pub(super) tail: Tail,
}

impl KvCache {
    pub fn lookup(&self, root: Key, tokens: &[u32]) -> PrefixMatch {
        let on_disk = |key, part| self.disk.as_ref().is_some_and(|disk| disk.has(key, part));
        let (mut path, mut in_memory) = (vec![root], 0);
        for page in tokens.chunks_exact(PAGE_TOKENS) {
            let key = path[path.len() - 1].child(page);
            if self.tree.get(key).is_some() {
                in_memory += 1;
            } else if !on_disk(key, Part::Page) {
                break;
            }
            path.push(key);
        }
        let after = |pages: usize| &tokens[pages * PAGE_TOKENS..tokens.len().min((pages + 1) * PAGE_TOKENS - 1)];
        let pages = path.len() - 1;
        let (shared, closest) = self.tree.closest_child(path[pages], after(pages)).unwrap_or((0, root));
        let seen = pages * PAGE_TOKENS + shared;

        // The leaves that could lie under a page, longest first.
        let leaves = |pages: usize| {
            let parent = path[pages];
            (0..=after(pages).len())
                .rev()
                .map(move |len| (pages * PAGE_TOKENS + len, parent.child(&after(pages)[..len])))
        };
        let found = if self.is_recurrent() {
            let tail = |(position, key): (usize, Key)| match self.tree.get(key) {
                Some(_) => Some((position, Tail::Memory(key))),
                None => (on_disk(key, Part::Slot)
                    && (position.is_multiple_of(PAGE_TOKENS) || on_disk(key, Part::Page)))
                .then_some((position, Tail::Disk(key))),
            };
            (0..=pages).rev().flat_map(leaves).find_map(tail).unwrap_or((0, Tail::Nothing))
        } else {
            // Without recurrent state, a partly matching page can be reused up to its first different token.
            let longer =
                leaves(pages).take_while(|&(position, _)| position > seen).find(|&(_, key)| on_disk(key, Part::Page));
            let nearest = (seen, if shared > 0 { Tail::Memory(closest) } else { Tail::Nothing });
            longer.map_or(nearest, |(position, key)| (position, Tail::Disk(key)))
        };
        let (position, tail) = found;
        path.truncate(1 + in_memory.min(position / PAGE_TOKENS));
        PrefixMatch { position, seen, path, tail }
    }
}
