//! The window pages of layers with a sliding window. A running sequence holds only those in its window. As it moves on,
//! the others are freed, except for the window before each of its *resume points*.

use std::ops::Range;

use dewar_program::{PAGE_TOKENS, PageId, StateId, StepError, first_window_page};

use super::allocator::Allocator;
use super::lookup::WindowMatch;
use super::tree::Contents;
use super::{BlockTable, KvCache};
use crate::key::Key;

/// Positions at which a later request may part from a sequence.
#[derive(Clone)]
pub struct ResumePoint {
    pub positions: Range<usize>,
    /// Other conversations may start there, so later turns do not supersede it.
    pub shared: bool,
}

/// A running sequence's window pages. `passed <= first <= published <= ids.len()`
#[derive(Default)]
pub struct WindowTable {
    /// One for each page. Those before `first` mean nothing.
    pub ids: Vec<PageId>,
    /// From here to `published` they are in the prefix cache, and pinned. Later ones are the sequence's own.
    first: usize,
    published: usize,
    /// The pages before this have been kept or let go.
    passed: usize,
    /// Which were kept.
    kept: Vec<usize>,
    /// What is still to be read from disk, for the pages from `first` on.
    to_restore: Vec<Key>,
}

impl WindowTable {
    /// The keys and ids to read from disk.
    pub fn take_to_restore(&mut self) -> impl Iterator<Item = (Key, StateId)> {
        self.to_restore.drain(..).zip(self.ids[self.first..].iter().copied().map(StateId::WindowPage))
    }
}

impl KvCache {
    pub fn has_windows(&self) -> bool {
        self.footprint.window_page > 0
    }

    /// The pages whose window pages are needed to resume at any of these positions.
    pub(super) fn window_for(&self, positions: Range<usize>) -> Range<usize> {
        first_window_page(positions.start, self.footprint.window)..(positions.end - 1).div_ceil(PAGE_TOKENS)
    }

    /// Fills a new table's window. The keys of a match in memory must be pinned, and the table takes those of whole
    /// pages over.
    pub(super) fn open_window(&mut self, table: &mut BlockTable, start: usize, found: &WindowMatch, len: usize) {
        if !self.has_windows() {
            return;
        }
        let first = first_window_page(start, self.footprint.window);
        let known = found.in_memory().iter().take(start / PAGE_TOKENS - first).map(|&key| self.window_page(key));
        let ids: Vec<_> = std::iter::repeat_n(PageId(0), first).chain(known).collect();
        let to_restore = if found.is_on_disk { found.keys.clone() } else { Vec::new() };
        table.window = WindowTable { published: ids.len(), ids, first, to_restore, ..WindowTable::default() };
        let end = len.min((first + self.footprint.window_pages(len)) * PAGE_TOKENS);
        assert!(self.grow_window(table, end), "there is room");
    }

    /// Copies the partial page of a match in memory, if it has one, and unpins that.
    pub(super) fn copy_window_tail(&mut self, table: &BlockTable, found: &WindowMatch) -> Result<(), StepError> {
        let WindowTable { ids, first, published, .. } = &table.window;
        let Some(&key) = found.in_memory().get(published - first) else { return Ok(()) };
        let [from, to] = [self.window_page(key), ids[*published]].map(StateId::WindowPage);
        self.tree.unpin(key);
        self.executor.copy(from, to)
    }

    /// Allocates window pages for the first `len` tokens, evicting as needed. Returns whether there were enough.
    pub fn grow_window(&mut self, table: &mut BlockTable, len: usize) -> bool {
        while self.has_windows() && table.window.ids.len() * PAGE_TOKENS < len {
            let Some(id) = self.allocate(Allocator::window_page) else { return false };
            table.window.ids.push(id);
        }
        true
    }

    /// Publishes the window pages of the table's whole pages, and lets go of those that the window has left.
    pub fn slide(&mut self, table: &mut BlockTable, resume_points: &[ResumePoint]) {
        if !self.has_windows() {
            return;
        }
        for index in table.window.published..table.whole_pages() {
            let (key, own) = (table.window_key(index), table.window.ids[index]);
            match self.tree.get(key) {
                Some(_) => self.allocator.give_back([StateId::WindowPage(own)]),
                None => self.tree.insert_window_page(key, own),
            }
            self.tree.pin(key);
            (table.window.ids[index], table.window.published) = (self.window_page(key), index + 1);
            // It goes to disk now, in case the reply never ends.
            table.leaves.extend(self.wanted(index, resume_points).map(|_| (key, index + 1)));
        }
        let first = first_window_page(table.whole_pages() * PAGE_TOKENS, self.footprint.window);
        for index in table.window.passed..first {
            let (key, wanted) = (table.window_key(index), self.wanted(index, resume_points));
            if index >= table.window.first {
                self.tree.unpin(key);
            }
            match (wanted, self.tree.is_pinned_and_kept(key)) {
                (Some(shared), _) => self.keep_window_page(table, index, shared),
                (None, Some([false, false])) => self.allocator.give_back(self.tree.remove(key).ids()),
                // An earlier turn's.
                (None, Some([false, true])) if self.tree.supersede(key) => self.demote(key),
                (None, _) => {}
            }
        }
        (table.window.passed, table.window.first) = (first, first.max(table.window.first));
    }

    /// Keeps the window that a sequence ends with.
    pub(super) fn keep_window(&mut self, table: &mut BlockTable, resume_points: &[ResumePoint]) {
        for index in table.window.first..table.window.published {
            self.keep_window_page(table, index, self.wanted(index, resume_points) == Some(true));
        }
    }

    /// Gives a leaf the window page for its tokens, from `id` if it has none.
    pub(super) fn add_window_leaf(
        &mut self,
        table: &mut BlockTable,
        (leaf, shared): (Key, bool),
        id: impl FnOnce(&mut Self) -> Option<PageId>,
    ) {
        if self.tree.get(leaf.window()).is_none() {
            let Some(id) = id(self) else { return };
            self.tree.insert_window_page(leaf.window(), id);
        }
        self.tree.keep(leaf.window(), shared);
        table.leaves.push((leaf.window(), table.path.len()));
    }

    /// Frees the window page of a leaf that is gone, unless it is being read.
    pub(super) fn remove_window_leaf(&mut self, leaf: Key) {
        if let Some([false, _]) = self.tree.is_pinned_and_kept(leaf.window()) {
            self.allocator.give_back(self.tree.remove(leaf.window()).ids());
        }
    }

    /// Frees the sequence's own window pages, but for that of `kept`.
    pub(super) fn free_own_window_pages(&mut self, table: &BlockTable, kept: Contents) {
        let own = table.window.ids[table.window.published..].iter().filter(|&&id| Some(id) != kept.window_page);
        self.allocator.give_back(own.copied().map(StateId::WindowPage));
    }

    /// Unpins the window page of one of a table's pages, or marks a use of it, just before that page is unpinned. So
    /// eviction takes a sequence from its end, and what is left can still be resumed.
    pub(super) fn leave_window_page(&mut self, table: &BlockTable, index: usize) {
        let WindowTable { first, published, ref kept, .. } = table.window;
        if (first..published).contains(&index) {
            self.tree.unpin(table.window_key(index));
        } else if kept.binary_search(&index).is_ok() && self.tree.get(table.window_key(index)).is_some() {
            self.tree.touch(table.window_key(index), false);
        }
    }

    fn keep_window_page(&mut self, table: &mut BlockTable, index: usize, shared: bool) {
        let key = table.window_key(index);
        if self.tree.get(key).is_some() {
            self.tree.keep(key, shared);
        }
        table.window.kept.push(index);
        table.leaves.push((key, index + 1));
    }

    /// Whether any resume point needs this page's window page, and if so whether a shared one does.
    fn wanted(&self, index: usize, resume_points: &[ResumePoint]) -> Option<bool> {
        let needing = resume_points.iter().filter(|point| self.window_for(point.positions.clone()).contains(&index));
        needing.map(|point| point.shared).max()
    }

    fn window_page(&self, key: Key) -> PageId {
        self.tree.get(key).and_then(|contents| contents.window_page).expect("it is pinned")
    }
}
