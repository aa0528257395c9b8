//! The radix tree of the prefix cache, with LRU eviction. It records which pages and recurrent-state slots hold which
//! tokens, and touches no tensor.
//!
//! Under each salt's root, an inner node is a whole page. A leaf is a place to resume from: the tokens after the last
//! whole page, a page that holds them, and for a recurrent model the state after them.
//!
//! The window page for a node's tokens is a node of its own, without a parent, since most pages outlive theirs.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Bound::{Excluded, Included, Unbounded};

use dewar_program::{Footprint, PAGE_TOKENS, PageId, RecurrentSlot, StateId};

use crate::key::Key;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Contents {
    pub page: Option<PageId>,
    pub slot: Option<RecurrentSlot>,
    pub window_page: Option<PageId>,
}

impl Contents {
    /// For each kind of state.
    pub fn each(self) -> [Option<StateId>; 3] {
        [self.page.map(StateId::Page), self.slot.map(StateId::Slot), self.window_page.map(StateId::WindowPage)]
    }

    pub fn ids(self) -> impl Iterator<Item = StateId> {
        self.each().into_iter().flatten()
    }
}

/// The eviction order: superseded leaves go first, then the least recently used.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct EvictionRank {
    /// False once a later turn of the conversation has superseded the leaf.
    current: bool,
    last_use: u64,
}

#[derive(Default)]
struct Node {
    parent: Option<Key>,
    tokens: Vec<u32>,
    contents: Contents,
    children: BTreeMap<Vec<u32>, Key>,
    /// A sequence pins its whole path, so an unpinned node has no pinned descendant.
    pins: usize,
    rank: EvictionRank,
    /// A leaf that other conversations may start from, so later turns do not supersede it.
    shared: bool,
    /// A window page that some sequence has meant to resume from.
    kept: bool,
}

pub struct RadixTree {
    footprint: Footprint,
    nodes: HashMap<Key, Node>,
    /// The nodes with neither pins nor children.
    evictable: BTreeSet<(EvictionRank, Key)>,
    unpinned_bytes: usize,
    uses: u64,
}

impl RadixTree {
    pub fn new(footprint: Footprint) -> Self {
        Self { footprint, nodes: HashMap::new(), evictable: BTreeSet::new(), unpinned_bytes: 0, uses: 0 }
    }

    pub fn get(&self, key: Key) -> Option<Contents> {
        self.nodes.get(&key).map(|node| node.contents)
    }

    /// The bytes that eviction could free.
    pub fn unpinned_bytes(&self) -> usize {
        self.unpinned_bytes
    }

    /// The child that starts with the most of `tokens`, and how many those are.
    pub fn closest_child(&self, parent: Key, tokens: &[u32]) -> Option<(usize, Key)> {
        let children = &self.nodes.get(&parent)?.children;
        // In sorted order, the best match is next to where the tokens would go.
        let before = children.range::<[u32], _>((Unbounded, Included(tokens))).next_back();
        let after = children.range::<[u32], _>((Excluded(tokens), Unbounded)).next();
        before.into_iter().chain(after).map(|(edge, &key)| (shared_len(edge, tokens), key)).max()
    }

    /// The leaves of `parent` whose tokens are a proper prefix of `tokens`.
    pub fn leaves_before(&self, parent: Key, tokens: &[u32]) -> Vec<Key> {
        let children = &self.nodes[&parent].children;
        // Most nodes of a long path have only the next page.
        let has_leaves = children.len() > 1 || children.keys().any(|edge| edge.len() < PAGE_TOKENS);
        (0..if has_leaves { tokens.len().min(PAGE_TOKENS) } else { 0 })
            .filter_map(|len| children.get(&tokens[..len]).copied())
            .collect()
    }

    /// Adds a child that is not there yet.
    pub fn insert(&mut self, parent: Key, tokens: &[u32], contents: Contents) -> Key {
        let key = parent.child(tokens);
        self.edit(parent, |node| node.children.insert(tokens.to_vec(), key));
        self.attach(key, Node { parent: Some(parent), tokens: tokens.to_vec(), contents, ..Node::default() });
        self.touch(key, false);
        key
    }

    /// Adds a window page that is not there yet.
    pub fn insert_window_page(&mut self, key: Key, id: PageId) {
        self.attach(
            key,
            Node { contents: Contents { window_page: Some(id), ..Contents::default() }, ..Node::default() },
        );
    }

    /// Notes a use of a window page, and that it should outlive the windows that hold it.
    pub fn keep(&mut self, key: Key, shared: bool) {
        self.edit(key, |node| node.kept = true);
        self.touch(key, shared);
    }

    /// Whether a sequence is using the node, and whether it was kept.
    pub fn is_pinned_and_kept(&self, key: Key) -> Option<[bool; 2]> {
        self.nodes.get(&key).map(|node| [node.pins > 0, node.kept])
    }

    /// Notes a use, and whether other conversations may want the node.
    pub fn touch(&mut self, key: Key, shared: bool) {
        self.uses += 1;
        let rank = EvictionRank { current: true, last_use: self.uses };
        self.edit(key, |node| (node.rank, node.shared) = (rank, node.shared || shared));
    }

    /// Moves a leaf to the front of the eviction order, unless it is shared or there already. Returns whether it moved.
    pub fn supersede(&mut self, key: Key) -> bool {
        let Node { shared, rank, .. } = self.nodes[&key];
        self.edit(key, |node| node.rank.current &= shared);
        rank.current && !shared
    }

    /// Protects a node from eviction. An unknown key becomes a new root.
    pub fn pin(&mut self, key: Key) {
        if !self.nodes.contains_key(&key) {
            self.attach(key, Node::default());
        }
        self.edit(key, |node| node.pins += 1);
    }

    pub fn unpin(&mut self, key: Key) {
        self.touch(key, false);
        self.edit(key, |node| node.pins -= 1);
    }

    /// Evicts the first node in the eviction order.
    pub fn evict(&mut self) -> Option<Contents> {
        let &(_, key) = self.evictable.first()?;
        Some(self.remove(key))
    }

    /// Removes a node with neither pins nor children.
    pub fn remove(&mut self, key: Key) -> Contents {
        let node = self.detach(key);
        assert!(node.pins == 0 && node.children.is_empty());
        if let Some(parent) = node.parent {
            self.edit(parent, |parent| parent.children.remove(&node.tokens));
        }
        node.contents
    }

    /// Every change goes through here, which keeps the totals true. A root that holds nothing goes away.
    fn edit<T>(&mut self, key: Key, change: impl FnOnce(&mut Node) -> T) {
        let mut node = self.detach(key);
        change(&mut node);
        if node.parent.is_some() || node.pins > 0 || !node.children.is_empty() || node.contents.window_page.is_some() {
            self.attach(key, node);
        }
    }

    fn attach(&mut self, key: Key, node: Node) {
        if node.pins == 0 {
            self.unpinned_bytes += self.bytes(node.contents);
            if node.children.is_empty() {
                self.evictable.insert((node.rank, key));
            }
        }
        assert!(self.nodes.insert(key, node).is_none());
    }

    fn detach(&mut self, key: Key) -> Node {
        let node = self.nodes.remove(&key).expect("the node is in the tree");
        if node.pins == 0 {
            self.unpinned_bytes -= self.bytes(node.contents);
            self.evictable.remove(&(node.rank, key));
        }
        node
    }

    fn bytes(&self, contents: Contents) -> usize {
        contents.ids().map(|id| self.footprint.sizes()[id.locate().0]).sum()
    }
}

/// The length of the common prefix.
pub fn shared_len(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rooted() -> (RadixTree, Key) {
        let (mut tree, root) =
            (RadixTree::new(Footprint { page: 10, slot: 100, ..Footprint::default() }), Key::salt_hash(None));
        tree.pin(root);
        (tree, root)
    }

    fn page(index: usize) -> Contents {
        Contents { page: Some(PageId(index)), ..Contents::default() }
    }

    fn eviction_order(tree: &mut RadixTree) -> Vec<usize> {
        std::iter::from_fn(|| tree.evict()).map(|contents| contents.page.unwrap().0).collect()
    }

    #[test]
    fn the_closest_child_is_the_one_that_a_scan_finds() {
        let (mut rng, (mut tree, root), mut edge) = (fastrand::Rng::with_seed(1), rooted(), Vec::<Vec<u32>>::new());
        for index in 0..300 {
            let tokens: Vec<u32> = (0..rng.usize(1..8)).map(|_| rng.u32(..3)).collect();
            let best = edge.iter().map(|edge| shared_len(edge, &tokens)).max();
            assert_eq!(tree.closest_child(root, &tokens).map(|(len, _)| len), best);
            if !edge.contains(&tokens) {
                tree.insert(root, &tokens, page(index));
                edge.push(tokens);
            }
        }
    }

    #[test]
    fn eviction_takes_the_least_recent_leaf_and_spares_what_is_pinned() {
        let (mut tree, root) = rooted();
        let [first, second, pinned] =
            [0, 1, 2].map(|index| tree.insert(root, &[index as u32; PAGE_TOKENS], page(index)));
        tree.insert(second, &[7], page(3));
        tree.touch(first, false);
        tree.pin(pinned);
        assert_eq!(tree.unpinned_bytes(), 30);
        assert_eq!(eviction_order(&mut tree), [3, 1, 0]);
        [pinned, root].into_iter().for_each(|key| tree.unpin(key));
        assert_eq!(eviction_order(&mut tree), [2]);
        assert!(tree.nodes.is_empty() && tree.unpinned_bytes() == 0);
    }

    #[test]
    fn a_superseded_leaf_goes_first_unless_it_is_shared() {
        let (mut tree, root) = rooted();
        let [_, shared, _] = [&[9][..], &[1], &[1, 2]]
            .map(|tokens| tree.insert(root, tokens, page(tokens.iter().sum::<u32>() as usize)));
        tree.touch(shared, true);
        tree.leaves_before(root, &[1, 2, 3]).into_iter().for_each(|leaf| _ = tree.supersede(leaf));
        assert_eq!(eviction_order(&mut tree), [3, 9, 1]);
    }
}
