//! What the attention kernels are given, and their fixed sizes.

use core::ops::Range;

use crate::{BLOCK, MatrixView};

pub const KEYS_PER_PAGE: usize = 32;
/// The most queries in one call.
pub const MAX_QUERIES: usize = 64;
pub const SPLIT_PAGES: usize = 8;
pub const SPLIT_KEYS: usize = SPLIT_PAGES * KEYS_PER_PAGE;
/// The number of partitions that the KV splits are dealt into.
pub const KV_PARTITIONS: usize = 16;
pub const TILE_QUERIES: usize = 8;

/// Several queries to one KV head. Query `i` attends to the tokens `visible[i]` of `pages`.
#[derive(Clone, Copy)]
pub struct AttentionJob<'a, 'b> {
    pub queries: MatrixView<'b, f32>,
    pub dim: usize,
    /// For a latent cache, which holds only keys: the column from which they are the values too.
    pub latent_start: Option<usize>,
    pub visible: &'b [Range<usize>],
    pub pages: &'b dyn Fn(usize) -> &'a [u16],
}

impl AttentionJob<'_, '_> {
    /// The first group of 32 dimensions that has any values.
    #[inline(always)]
    pub fn first_value_group(self) -> usize {
        self.latent_start.unwrap_or(0) / BLOCK
    }
}

/// One split of the keys, for a tile of `R` queries that starts at query `first`.
pub struct KvSplit<'a, const R: usize> {
    pub first: usize,
    /// The keys that each query attends to, counted from the split's start.
    pub visible: [Range<usize>; R],
    /// The largest end among those ranges.
    pub keys: usize,
    /// This split's pages and then those of the next to be read. Those past the last visible key are empty.
    pub pages: &'a [&'a [u16]; 2 * SPLIT_PAGES],
    /// The values of this split's pages, from the first group that has any.
    pub values: &'a [&'a [u16]; SPLIT_PAGES],
    /// Whether this tile is the first to read the split, and so should prefetch.
    pub prefetches: bool,
}
