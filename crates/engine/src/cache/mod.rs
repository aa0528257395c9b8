//! The memory of running sequences, and what earlier ones left: in the prefix tree, and on disk.
//!
//! A page is written by one sequence until it is full. Then it joins the tree and never changes.

mod allocator;
mod lookup;
mod persist;
mod tree;

use std::collections::VecDeque;
use std::time::SystemTime;

use dewar_program::{Executor, Footprint, PAGE_TOKENS, PageId, RecurrentSlot, StateId, StepError};

pub use lookup::PrefixMatch;
pub use tree::shared_len;

use crate::disk::{Disk, Use};
use crate::key::Key;
use allocator::Allocator;
use lookup::Tail;
use tree::{Contents, RadixTree};

pub struct Cache {
    pub executor: Box<dyn Executor>,
    footprint: Footprint,
    allocator: Allocator,
    tree: RadixTree,
    disk: Option<Disk>,
    /// Nodes to write to disk or to mark there, in order.
    unwritten: VecDeque<(Key, Use)>,
}

/// A running sequence's memory.
pub struct BlockTable {
    /// The root, then the node of each whole page, all pinned.
    path: Vec<Key>,
    /// Those nodes' pages, then the sequence's own.
    pub pages: Vec<PageId>,
    pub slot: RecurrentSlot,
    /// Where the sequence starts once that has come from disk.
    restoring: Option<(usize, Tail)>,
    /// The leaves that it used or made, with their depths, and how much of `path` has been offered to the disk.
    leaves: Vec<(Key, usize)>,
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

    pub fn is_restoring(&self) -> bool {
        self.restoring.is_some()
    }
}

impl Cache {
    pub fn new(executor: Box<dyn Executor>, footprint: Footprint, budget: usize, disk: Option<Disk>) -> Self {
        let (allocator, tree) = (Allocator::new(footprint, budget), RadixTree::new(footprint));
        Self { executor, footprint, allocator, tree, disk, unwritten: VecDeque::new() }
    }

    /// Forgets all that is in memory. No hold may be used afterwards.
    pub fn reset(&mut self) {
        self.allocator.reset(&mut *self.executor);
        self.tree = RadixTree::new(self.footprint);
        self.unwritten.clear();
    }

    /// The bytes in use, and the budget.
    pub fn usage(&self) -> (usize, usize) {
        (self.allocator.budget - self.allocator.free(), self.allocator.budget)
    }

    pub fn is_recurrent(&self) -> bool {
        self.footprint.slot > 0
    }

    /// Memory for all of `tokens`, ready to go on from `start`. If there is too little, nothing is evicted.
    pub fn admit(&mut self, start: &PrefixMatch, tokens: &[u32]) -> Result<Option<BlockTable>, StepError> {
        let source = if let Tail::Memory(key) = start.tail { Some(key) } else { None };
        start.path.iter().chain(&source).for_each(|&key| self.tree.pin(key));
        let missing = tokens.len().div_ceil(PAGE_TOKENS) + 1 - start.path.len();
        if missing * self.footprint.page + self.footprint.slot > self.allocator.free() + self.tree.unpinned_bytes() {
            start.path.iter().chain(&source).rev().for_each(|&key| self.tree.unpin(key));
            return Ok(None);
        }
        for (depth, &parent) in start.path.iter().enumerate() {
            let passed = self.tree.leaves_before(parent, &tokens[depth * PAGE_TOKENS..start.position]);
            for leaf in passed {
                if self.tree.supersede(leaf) {
                    self.demote(leaf);
                }
            }
        }
        let from_disk = matches!(start.tail, Tail::Disk(_)) || start.path.len() <= start.position / PAGE_TOKENS;
        let mut table = BlockTable {
            pages: start.path.iter().filter_map(|&key| self.tree.get(key)?.page).collect(),
            path: start.path.clone(),
            slot: self.allocate(Allocator::slot).expect("there is room"),
            restoring: from_disk.then_some((start.position, start.tail)),
            leaves: Vec::new(),
            queued_for_disk: 1,
            since: SystemTime::now(),
        };
        assert!(self.grow(&mut table, tokens.len()), "there is room");
        let Some(source) = source else { return Ok(Some(table)) };
        if self.is_recurrent() {
            table.leaves.push((source, table.path.len()));
        }
        let own = self.own_tail(&table, start.position);
        let copied = self.copy(self.tree.get(source).expect("it is pinned"), own);
        self.tree.unpin(source);
        match copied {
            Ok(()) => Ok(Some(table)),
            Err(error) => {
                self.abandon(table);
                Err(error)
            }
        }
    }

    /// Whether the hold now has pages for `len` tokens.
    pub fn grow(&mut self, table: &mut BlockTable, len: usize) -> bool {
        while table.pages.len() * PAGE_TOKENS < len {
            let Some(page) = self.allocate(Allocator::page) else { return false };
            table.pages.push(page);
        }
        true
    }

    /// Shares the whole pages of the `computed` tokens. Of two pages with the same tokens, one is kept.
    pub fn publish(&mut self, table: &mut BlockTable, computed: &[u32]) {
        for (index, tokens) in computed.chunks_exact(PAGE_TOKENS).enumerate().skip(table.whole_pages()) {
            let (key, own) = (table.last_key().child(tokens), table.pages[index]);
            match self.tree.get(key).and_then(|known| known.page) {
                Some(known) => {
                    table.pages[index] = known;
                    self.allocator.give_back([own], None);
                }
                None => self.insert(table.last_key(), tokens, Contents { page: Some(own), slot: None }),
            }
            self.tree.pin(key);
            table.path.push(key);
        }
    }

    /// Makes the end of the published `computed` tokens a place to resume from, if there is memory for a copy.
    pub fn checkpoint(&mut self, table: &mut BlockTable, computed: &[u32], shared: bool) {
        let own = self.own_tail(table, computed.len());
        self.add_leaf(table, computed, shared, |cache| {
            let page = own.page.and_then(|_| cache.allocate(Allocator::page));
            let copy = Contents { page, slot: own.slot.and_then(|_| cache.allocate(Allocator::slot)) };
            let whole = (copy.page.is_some(), copy.slot.is_some()) == (own.page.is_some(), own.slot.is_some());
            if whole && cache.copy(own, copy).is_ok() {
                return Some(copy);
            }
            cache.allocator.give_back(copy.page, copy.slot);
            None
        });
    }

    /// Counts the checkpoint after `tokens`, in memory or on disk, as shared and just used.
    pub fn refresh(&mut self, table: &mut BlockTable, tokens: &[u32]) {
        let pages = tokens.len() / PAGE_TOKENS;
        let Some(parent) = table.path.get(pages) else { return };
        let key = parent.child(&tokens[pages * PAGE_TOKENS..]);
        if self.tree.get(key).is_some() {
            self.tree.touch(key, true);
        }
        table.leaves.push((key, pages + 1));
    }

    /// Ends a hold, and keeps the first `computed` of its `tokens` for later.
    pub fn release(&mut self, mut table: BlockTable, tokens: &[u32], computed: usize) {
        let (own, mut kept) = (self.own_tail(&table, computed), Contents::default());
        if !table.is_restoring() {
            self.add_leaf(&mut table, &tokens[..computed], false, |_| {
                kept = own;
                Some(own)
            });
        }
        self.queue_for_disk(&mut table, tokens.len());
        self.free(table, kept);
    }

    /// Ends a hold whose own page and slot cannot be trusted.
    pub fn abandon(&mut self, table: BlockTable) {
        self.free(table, Contents::default());
    }

    /// Returns unused memory to the system.
    pub fn shrink(&mut self) {
        self.allocator.shrink(&mut *self.executor);
    }

    fn free(&mut self, table: BlockTable, kept: Contents) {
        let own = table.pages[table.whole_pages()..].iter().copied().filter(|&page| Some(page) != kept.page);
        self.allocator.give_back(own, kept.slot.is_none().then_some(table.slot));
        table.path.iter().rev().for_each(|&key| self.tree.unpin(key));
    }

    /// What a sequence at `position` needs besides whole pages.
    fn own_tail(&self, table: &BlockTable, position: usize) -> Contents {
        let page = (!position.is_multiple_of(PAGE_TOKENS)).then(|| table.pages[position / PAGE_TOKENS]);
        Contents { page, slot: self.is_recurrent().then_some(table.slot) }
    }

    /// `contents` is called only if the tree lacks such a place.
    fn add_leaf(
        &mut self,
        table: &mut BlockTable,
        computed: &[u32],
        shared: bool,
        contents: impl FnOnce(&mut Self) -> Option<Contents>,
    ) {
        let tokens = &computed[table.whole_pages() * PAGE_TOKENS..];
        let covered = self.tree.closest_child(table.last_key(), tokens).map_or(0, |(len, _)| len) == tokens.len();
        if computed.is_empty() || covered && !self.is_recurrent() {
            return;
        }
        let key = table.last_key().child(tokens);
        if self.tree.get(key).is_none() {
            let Some(contents) = contents(self) else { return };
            self.insert(table.last_key(), tokens, contents);
        }
        self.tree.touch(key, shared);
        table.leaves.push((key, table.path.len()));
    }

    fn insert(&mut self, parent: Key, tokens: &[u32], contents: Contents) {
        self.tree.insert(parent, tokens, contents);
        if !self.is_recurrent() {
            // The new node serves wherever these did.
            for leaf in self.tree.leaves_before(parent, tokens) {
                let contents = self.tree.remove(leaf);
                self.allocator.give_back(contents.page, None);
            }
        }
    }

    /// Copies the parts that both have.
    fn copy(&mut self, from: Contents, to: Contents) -> Result<(), StepError> {
        if let Some((from, to)) = from.page.zip(to.page) {
            self.executor.copy(StateId::Page(from), StateId::Page(to))?;
        }
        from.slot.zip(to.slot).map_or(Ok(()), |(from, to)| self.executor.copy(StateId::Slot(from), StateId::Slot(to)))
    }

    fn allocate<T>(&mut self, take: fn(&mut Allocator, &mut dyn Executor) -> Option<T>) -> Option<T> {
        loop {
            if let Some(id) = take(&mut self.allocator, &mut *self.executor) {
                return Some(id);
            }
            let evicted = self.tree.evict()?;
            self.allocator.give_back(evicted.page, evicted.slot);
        }
    }
}
