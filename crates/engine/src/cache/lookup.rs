//! Prefix cache lookup: finds the longest cached prefix of a sequence, in memory or on disk.

use dewar_program::{PAGE_TOKENS, first_window_page};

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
    /// checkpoint, and one with a sliding window only where that was kept.
    pub seen: usize,
    /// The root, and the pages before `position` that are in memory. The others are on disk.
    pub(super) path: Vec<Key>,
    pub(super) tail: Tail,
    pub(super) window: WindowMatch,
}

/// The window pages before a position, the last of which may be partial. All are in memory, or all on disk.
#[derive(Default)]
pub struct WindowMatch {
    pub keys: Vec<Key>,
    pub is_on_disk: bool,
}

impl WindowMatch {
    pub fn in_memory(&self) -> &[Key] {
        if self.is_on_disk { &[] } else { &self.keys }
    }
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
        let with_window = |(position, tail)| Some((position, tail, self.find_window(&path, position, tail)?));
        let found = if self.is_recurrent() {
            let tail = |(position, key): (usize, Key)| match self.tree.get(key) {
                Some(_) => Some((position, Tail::Memory(key))),
                None => (on_disk(key, Part::Slot)
                    && (position.is_multiple_of(PAGE_TOKENS) || on_disk(key, Part::Page)))
                .then_some((position, Tail::Disk(key))),
            };
            (0..=pages).rev().flat_map(leaves).filter_map(tail).find_map(with_window)
        } else {
            // Without recurrent state, a partly matching page can be reused up to its first different token.
            let longer =
                leaves(pages).take_while(|&(position, _)| position > seen).find(|&(_, key)| on_disk(key, Part::Page));
            let nearest = (shared > 0).then_some((seen, Tail::Memory(closest)));
            let whole = (0..=pages).rev().map(|pages| (pages * PAGE_TOKENS, Tail::Nothing));
            let partial = longer.map(|(position, key)| (position, Tail::Disk(key))).into_iter().chain(nearest);
            partial.chain(whole).find_map(with_window)
        };
        let (position, tail, window) = found.unwrap_or((0, Tail::Nothing, WindowMatch::default()));
        path.truncate(1 + in_memory.min(position / PAGE_TOKENS));
        PrefixMatch { position, seen, path, tail, window }
    }

    /// `path` has the root, and at least the pages before `position`.
    fn find_window(&self, path: &[Key], position: usize, tail: Tail) -> Option<WindowMatch> {
        if !self.has_windows() {
            return Some(WindowMatch::default());
        }
        let whole = &path[1..][first_window_page(position, self.footprint.window)..position / PAGE_TOKENS];
        let partial = match tail {
            Tail::Memory(key) | Tail::Disk(key) if !position.is_multiple_of(PAGE_TOKENS) => Some(key),
            _ => None,
        };
        let keys = whole.iter().copied().chain(partial).map(Key::window);
        let is_on_disk = !keys.clone().all(|key| self.tree.get(key).is_some());
        let on_disk = |key| self.disk.as_ref().is_some_and(|disk| disk.has(key, Part::Page));
        (!is_on_disk || keys.clone().all(on_disk)).then(|| WindowMatch { keys: keys.collect(), is_on_disk })
    }
}
