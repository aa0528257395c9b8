//! The paged KV cache: block tables for running sequences, and the prefix cache that finished ones leave in the radix
//! tree and on disk. A recurrent model's state lives here too, in recurrent-state slots.
//!
//! A page is written by one sequence until it is full. Then it joins the tree and never changes.

mod allocator;
mod lookup;
mod persist;
mod tree;
mod windows;

use std::collections::VecDeque;
use std::time::SystemTime;

use dewar_program::{Executor, Footprint, PAGE_TOKENS, PageId, RecurrentSlot, StateId, StepError};

pub use lookup::PrefixMatch;
pub use tree::shared_len;
pub use windows::ResumePoint;

use crate::disk::{Disk, Use};
use crate::key::Key;
use allocator::Allocator;
use lookup::Tail;
use tree::{Contents, RadixTree};
use windows::WindowTable;

pub struct KvCache {
    pub executor: Box<dyn Executor>,
    footprint: Footprint,
    allocator: Allocator,
    tree: RadixTree,
    disk: Option<Disk>,
    /// Nodes to write to disk or to mark there, in order.
    unwritten: VecDeque<(Key, Use)>,
}

/// A running sequence's part of the paged KV cache: its pages in token order, and its recurrent-state slot.
pub struct BlockTable {
    /// The radix tree's root, then the node of each full page. All are pinned.
    path: Vec<Key>,
    /// The pages of those nodes, then the pages that only this sequence has.
    pub pages: Vec<PageId>,
    pub slot: RecurrentSlot,
    window: WindowTable,
    /// While its prefix is loading from disk: the position that it will start at, and the source of the last partial
    /// page.
    restoring: Option<(usize, Tail)>,
    /// The leaves and window pages that it used or made, with their depths.
    leaves: Vec<(Key, usize)>,
    /// How many nodes of `path` have been queued for the disk cache.
    queued_for_disk: usize,
    since: SystemTime,
}

impl BlockTable {
    fn whole_pages(&self) -> usize {
        self.path.len() - 1
    }

    fn last_key(&self) -> Key {
        self.path[self.whole_pages()]
    }

    fn window_key(&self, page: usize) -> Key {
        self.path[1 + page].window()
    }

    /// The window page of the last partial page at `position`.
    fn window_tail(&self, position: usize) -> Option<PageId> {
        self.window.ids.get(position / PAGE_TOKENS).copied().filter(|_| !position.is_multiple_of(PAGE_TOKENS))
    }

    /// As `Segment::window_pages`.
    pub fn window_pages(&self) -> &[PageId] {
        &self.window.ids
    }

    pub fn is_restoring(&self) -> bool {
        self.restoring.is_some()
    }
}

impl KvCache {
    pub fn new(executor: Box<dyn Executor>, footprint: Footprint, budget: usize, disk: Option<Disk>) -> Self {
        let (allocator, tree) = (Allocator::new(footprint, budget), RadixTree::new(footprint));
        Self { executor, footprint, allocator, tree, disk, unwritten: VecDeque::new() }
    }

    /// Drops everything in memory. No block table may be used afterwards.
    pub fn reset(&mut self) {
        self.allocator.reset(&mut *self.executor);
        self.tree = RadixTree::new(self.footprint);
        self.unwritten.clear();
    }

    /// The bytes in use, and the budget.
    pub fn usage(&self) -> (usize, usize) {
        (self.allocator.budget - self.allocator.free(), self.allocator.budget)
    }

    /// Evicts what a smaller budget has no room for. Fails if running sequences hold more.
    pub fn set_budget(&mut self, bytes: usize) -> bool {
        while !self.allocator.set_budget(bytes, &mut *self.executor) {
            let Some(evicted) = self.tree.evict() else { return false };
            self.allocator.give_back(evicted.ids());
        }
        true
    }

    pub fn is_recurrent(&self) -> bool {
        self.footprint.slot > 0
    }

    /// Allocates a block table for all of `tokens`, reusing the cached prefix in `start`. If memory is too short, it
    /// returns `None` and evicts nothing.
    pub fn admit(&mut self, start: &PrefixMatch, tokens: &[u32]) -> Result<Option<BlockTable>, StepError> {
        let source = if let Tail::Memory(key) = start.tail { Some(key) } else { None };
        let pinned = || start.path.iter().chain(&source).chain(start.window.in_memory());
        pinned().for_each(|&key| self.tree.pin(key));
        let known_window = start.window.in_memory().len().min(self.footprint.window.div_ceil(PAGE_TOKENS));
        let known_window = known_window.min(start.position / PAGE_TOKENS) * self.footprint.window_page;
        let missing =
            self.footprint.sequence(tokens.len()) - (start.path.len() - 1) * self.footprint.page - known_window;
        if missing > self.allocator.free() + self.tree.unpinned_bytes() {
            pinned().rev().for_each(|&key| self.tree.unpin(key));
            return Ok(None);
        }
        for (depth, &parent) in start.path.iter().enumerate() {
            let passed = self.tree.leaves_before(parent, &tokens[depth * PAGE_TOKENS..start.position]);
            for leaf in passed {
                for key in [leaf, leaf.window()] {
                    if self.tree.get(key).is_some() && self.tree.supersede(key) {
                        self.demote(key);
                    }
                }
            }
        }
        let from_disk = start.window.is_on_disk
            || matches!(start.tail, Tail::Disk(_))
            || start.path.len() <= start.position / PAGE_TOKENS;
        let mut table = BlockTable {
            pages: start.path.iter().filter_map(|&key| self.tree.get(key)?.page).collect(),
            path: start.path.clone(),
            slot: self.allocate(Allocator::slot).expect("there is room"),
            window: WindowTable::default(),
            restoring: from_disk.then_some((start.position, start.tail)),
            leaves: Vec::new(),
            queued_for_disk: 1,
            since: SystemTime::now(),
        };
        assert!(self.grow(&mut table, tokens.len()), "there is room");
        self.open_window(&mut table, start.position, &start.window, tokens.len());
        let mut copied = self.copy_window_tail(&table, &start.window);
        if let Some(source) = source {
            if self.is_recurrent() {
                table.leaves.push((source, table.path.len()));
            }
            let own = self.own_tail(&table, start.position);
            copied = copied.and(self.copy(self.tree.get(source).expect("it is pinned"), own));
            self.tree.unpin(source);
        }
        match copied {
            Ok(()) => Ok(Some(table)),
            Err(error) => {
                self.abandon(table);
                Err(error)
            }
        }
    }

    /// Allocates pages for `len` tokens, evicting as needed. Returns whether there were enough.
    pub fn grow(&mut self, table: &mut BlockTable, len: usize) -> bool {
        while table.pages.len() * PAGE_TOKENS < len {
            let Some(page) = self.allocate(Allocator::page) else { return false };
            table.pages.push(page);
        }
        true
    }

    /// Allocates what it can for `len` tokens, and returns how many of them have their pages.
    pub fn reach(&mut self, table: &mut BlockTable, len: usize) -> usize {
        self.grow(table, len);
        let len = len.min(table.pages.len() * PAGE_TOKENS);
        if self.grow_window(table, len) { len } else { table.window.ids.len() * PAGE_TOKENS }
    }

    /// Adds the full pages of the `computed` tokens to the prefix cache. A page that is there already is shared, and
    /// the sequence's own copy is freed.
    pub fn publish(&mut self, table: &mut BlockTable, computed: &[u32]) {
        for (index, tokens) in computed.chunks_exact(PAGE_TOKENS).enumerate().skip(table.whole_pages()) {
            let (key, own) = (table.last_key().child(tokens), table.pages[index]);
            match self.tree.get(key).and_then(|known| known.page) {
                Some(known) => {
                    table.pages[index] = known;
                    self.allocator.give_back([StateId::Page(own)]);
                }
                None => self.insert(table.last_key(), tokens, Contents { page: Some(own), ..Contents::default() }),
            }
            self.tree.pin(key);
            table.path.push(key);
        }
    }

    /// Checkpoints the state after the `computed` tokens, which must be published, so that later requests can resume
    /// there. It does nothing if there is no memory for the copy.
    pub fn checkpoint(&mut self, table: &mut BlockTable, computed: &[u32], shared: bool) {
        let own = self.own_tail(table, computed.len());
        let Some(leaf) = self.add_leaf(table, computed, shared, |cache| cache.duplicate(own)) else { return };
        if let window_page @ Some(_) = table.window_tail(computed.len()) {
            let own = Contents { window_page, ..Contents::default() };
            self.add_window_leaf(table, (leaf, shared), |cache| cache.duplicate(own)?.window_page);
        }
    }

    /// A copy, if there is memory for it.
    fn duplicate(&mut self, own: Contents) -> Option<Contents> {
        let copy = Contents {
            page: own.page.and_then(|_| self.allocate(Allocator::page)),
            slot: own.slot.and_then(|_| self.allocate(Allocator::slot)),
            window_page: own.window_page.and_then(|_| self.allocate(Allocator::window_page)),
        };
        if copy.ids().count() == own.ids().count() && self.copy(own, copy).is_ok() {
            return Some(copy);
        }
        self.allocator.give_back(copy.ids());
        None
    }

    /// Counts the checkpoint after `tokens`, in memory or on disk, as shared and just used.
    pub fn refresh(&mut self, table: &mut BlockTable, tokens: &[u32]) {
        let pages = tokens.len() / PAGE_TOKENS;
        let Some(parent) = table.path.get(pages) else { return };
        let key = parent.child(&tokens[pages * PAGE_TOKENS..]);
        for key in [key].into_iter().chain(self.has_windows().then(|| key.window())) {
            if self.tree.get(key).is_some() {
                self.tree.touch(key, true);
            }
            table.leaves.push((key, pages + 1));
        }
    }

    /// Frees a block table, and leaves the first `computed` of its `tokens` in the prefix cache.
    pub fn release(&mut self, mut table: BlockTable, tokens: &[u32], computed: usize, resume_points: &[ResumePoint]) {
        let (own, mut kept) = (self.own_tail(&table, computed), Contents::default());
        if !table.is_restoring() {
            self.slide(&mut table, resume_points);
            self.keep_window(&mut table, resume_points);
            let leaf = self.add_leaf(&mut table, &tokens[..computed], false, |_| {
                kept = own;
                Some(own)
            });
            if let Some((leaf, tail)) = leaf.zip(table.window_tail(computed)) {
                self.add_window_leaf(&mut table, (leaf, false), |_| Some(*kept.window_page.insert(tail)));
            }
        }
        self.queue_for_disk(&mut table, tokens.len());
        self.free(table, kept);
    }

    /// Frees a block table after a failure. Its unpublished pages and recurrent state cannot be trusted, so they are
    /// not cached.
    pub fn abandon(&mut self, table: BlockTable) {
        self.free(table, Contents::default());
    }

    /// Returns unused memory to the system.
    pub fn shrink(&mut self) {
        self.allocator.shrink(&mut *self.executor);
    }

    fn free(&mut self, table: BlockTable, kept: Contents) {
        let own = table.pages[table.whole_pages()..].iter().copied().filter(|&page| Some(page) != kept.page);
        self.allocator
            .give_back(own.map(StateId::Page).chain(kept.slot.is_none().then_some(StateId::Slot(table.slot))));
        self.free_own_window_pages(&table, kept);
        for (depth, &key) in table.path.iter().enumerate().rev() {
            depth.checked_sub(1).into_iter().for_each(|index| self.leave_window_page(&table, index));
            self.tree.unpin(key);
        }
    }

    /// The state at `position` that full pages do not cover: the last partial page, and the recurrent-state slot.
    fn own_tail(&self, table: &BlockTable, position: usize) -> Contents {
        let page = (!position.is_multiple_of(PAGE_TOKENS)).then(|| table.pages[position / PAGE_TOKENS]);
        Contents { page, slot: self.is_recurrent().then_some(table.slot), window_page: None }
    }

    /// Adds a leaf to resume from, and returns its key. `contents` is called only if the tree has none for these tokens.
    fn add_leaf(
        &mut self,
        table: &mut BlockTable,
        computed: &[u32],
        shared: bool,
        contents: impl FnOnce(&mut Self) -> Option<Contents>,
    ) -> Option<Key> {
        let tokens = &computed[table.whole_pages() * PAGE_TOKENS..];
        let (len, closest) = self.tree.closest_child(table.last_key(), tokens).unwrap_or((0, table.last_key()));
        let has_window = tokens.is_empty() || !self.has_windows() || self.tree.get(closest.window()).is_some();
        if computed.is_empty() || len == tokens.len() && has_window && !self.is_recurrent() {
            return None;
        }
        let key = table.last_key().child(tokens);
        if self.tree.get(key).is_none() {
            let contents = contents(self)?;
            self.insert(table.last_key(), tokens, contents);
        }
        self.tree.touch(key, shared);
        table.leaves.push((key, table.path.len()));
        Some(key)
    }

    fn insert(&mut self, parent: Key, tokens: &[u32], contents: Contents) {
        self.tree.insert(parent, tokens, contents);
        if !self.is_recurrent() {
            // Without recurrent state, the new node makes its shorter siblings redundant.
            for leaf in self.tree.leaves_before(parent, tokens) {
                self.allocator.give_back(self.tree.remove(leaf).ids());
                self.remove_window_leaf(leaf);
            }
        }
    }

    /// Copies each kind of state that both sides have.
    fn copy(&mut self, from: Contents, to: Contents) -> Result<(), StepError> {
        let mut pairs = from.each().into_iter().zip(to.each()).filter_map(|(from, to)| from.zip(to));
        pairs.try_for_each(|(from, to)| self.executor.copy(from, to))
    }

    fn allocate<T>(&mut self, take: fn(&mut Allocator, &mut dyn Executor) -> Option<T>) -> Option<T> {
        loop {
            if let Some(id) = take(&mut self.allocator, &mut *self.executor) {
                return Some(id);
            }
            let evicted = self.tree.evict()?;
            self.allocator.give_back(evicted.ids());
        }
    }
}
