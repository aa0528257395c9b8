//! Plans paged flash attention, KV cache writes and the sparse-attention indexer.

use dewar_program::{Attention, Indexer, Mask, PAGE_TOKENS, PAGES};

use super::launch::PER_FLOAT;
use super::rows::{Fused, Instruction, Opcode, numbers};
use super::{Compiler, Dispatch, Launch, Params, Part, Rows, Var, Work};
use crate::shader::{Shader, files};
use crate::tables::{Counts, KEYS_IN_A_RUN, MOST_SPLITS, RowSpan};

/// Stands in for minus infinity, as in the shaders.
pub const LOWEST: f32 = -1e30;

/// The KV splits' partial results may take this many bytes, or else what this many rows need.
const SPLIT_BYTES: usize = 64 << 20;
pub const SPLIT_ROWS: usize = 64;

pub struct AttentionOp<'a> {
    pub queries: Var,
    /// Where its keys and values are cached.
    pub part: Part,
    pub shape: Attention,
    pub sinks: Option<&'a [f32]>,
    pub top_blocks: Option<(Var, Indexer)>,
}

/// How a layer's queries and keys are shared among workgroups. None of it changes a bit.
#[derive(Clone, Copy)]
struct Tiling {
    /// The tiles across a row's heads.
    across: usize,
    /// The rows of a tile, in rising order.
    heights: [usize; 3],
    most_split_rows: usize,
    enough_workgroups: usize,
}

impl Tiling {
    /// As `key_splits` in the shaders.
    fn splits(self, counts: &Counts) -> usize {
        if counts.rows[0] <= self.most_split_rows { counts.key_runs.min(MOST_SPLITS) } else { 1 }
    }

    /// A taller tile reads the cache less often, unless its rows would be empty or it would leave the device idle.
    fn height(self, counts: &Counts) -> usize {
        let [least, _, most] = self.heights;
        let needed = self.heights.into_iter().find(|&height| height >= counts.longest_run).unwrap_or(most);
        let fills = |height: usize| {
            counts.rows[0] <= self.most_split_rows
                || self.across * counts.rows[0].div_ceil(height) >= self.enough_workgroups
        };
        self.heights.into_iter().rfind(|&height| height <= needed && fills(height)).unwrap_or(least)
    }
}

/// The rows of the tile that starts at a row, and the keys that any of them attends to.
pub fn keys_read(mask: Mask, indexer: Option<Indexer>, height: usize, span: RowSpan) -> (usize, usize) {
    let RowSpan { before, left, position } = span;
    // An image's tokens are counted as if they were causal.
    let (rows, visible) = (left.min(height), |at: usize| mask.visible(at, position - before..position + left, at + 1));
    let most = indexer.map_or(usize::MAX, |indexer| rows * indexer.block * (indexer.budget + 1));
    (rows, visible(position + rows - 1).end.saturating_sub(visible(position).start).min(most))
}

pub fn indexer_work(query_width: usize, indexer: Indexer, span: RowSpan) -> Work {
    let blocks = span.position / indexer.block;
    Work { arithmetic: PER_FLOAT * query_width * blocks, state_bytes: 2 * indexer.dim * blocks, ..Work::default() }
}

/// The work of the tile that starts at a row, if one does.
fn tile_work(shape: Attention, tiling: Tiling, height: usize, indexer: Option<Indexer>, span: RowSpan) -> Work {
    if !span.before.is_multiple_of(height) {
        return Work::default();
    }
    let (rows, keys) = keys_read(shape.mask, indexer, height, span);
    Work {
        arithmetic: PER_FLOAT * 2 * rows * shape.heads * shape.head_dim * keys,
        state_bytes: 4 * tiling.across * shape.head_dim * keys,
        ..Work::default()
    }
}

/// The start of a shader that reads a layer's keys from the KV cache.
fn key_shader(heads: usize, kv_heads: usize, dim: usize, indexer: Option<Indexer>) -> Shader {
    let Indexer { block, budget, skipped, .. } = indexer.unwrap_or(Indexer { dim, block: 1, budget: 1, skipped: 0 });
    (Shader::new(files!("scalars", "keys")).with("HEADS", heads).with("KV_HEADS", kv_heads).with("DIM", dim))
        .with("BLOCK", block)
        .with("BUDGET", budget)
        .with("INDEXER_SKIPPED", skipped)
}

impl Compiler<'_> {
    /// Layers with the same keys and values share their part of a page.
    pub(super) fn store_once(&mut self, pair @ [keys, values]: [Var; 2], shape: Attention, kind: usize) {
        let part = match self.stored.get(&pair) {
            Some(_) => return,
            None if self.is_cuda() => self.store_in_8_bits(pair, shape, kind),
            None => self.store(keys, shape.latent_start.is_none().then_some(values), shape.kv_heads, kind),
        };
        self.stored.insert(pair, part);
    }

    fn store(&mut self, keys: Var, values: Option<Var>, heads: usize, kind: usize) -> Part {
        let (dim, kinds) = (keys.width / heads, 1 + usize::from(values.is_some()));
        let part = self.part(kind, PAGE_TOKENS * heads * kinds * dim.next_multiple_of(8) / 2);
        let instruction = |code, vars| Instruction {
            code,
            rows: Rows::ALL,
            width: keys.width,
            unit: dim,
            vars,
            more: numbers([heads, dim, kinds]),
            state: Some(part),
        };
        let store = instruction(Opcode::Store, vec![keys, keys, values.unwrap_or(keys)]);
        self.push_store(store, instruction(Opcode::CommitKv, Vec::new()));
        part
    }

    /// A write to the cache, and what moves a tree's accepted rows there.
    pub(super) fn push_store(&mut self, store: Instruction, commit: Instruction) {
        self.push(store);
        if !self.is_pass {
            self.commit.push(Fused(vec![commit]).into_dispatch(self.traits));
        }
    }

    pub(super) fn attention(&mut self, op: AttentionOp) -> Var {
        if self.is_cuda() {
            return self.attention_in_8_bits(op);
        }
        let AttentionOp { queries, part, shape, sinks, top_blocks } = op;
        let Attention { heads, kv_heads, head_dim, mask, latent_start } = shape;
        let (state, indexer) = (Some(part), top_blocks.map(|(_, indexer)| indexer));
        let shader = (key_shader(heads, kv_heads, head_dim, indexer).and(files!("attend")))
            .with("HAS_VALUES", latent_start.is_none())
            .with("LATENT_START", latent_start.unwrap_or(0))
            .with("SCALE", 1.0 / (head_dim as f32).sqrt())
            .with("SKIPPED", mask.skipped)
            .with("WINDOW", mask.window.unwrap_or(usize::MAX).min(1 << 30))
            .with("REACH", mask.reach as usize)
            .with("IS_SPARSE", indexer.is_some());

        // A tile's sums lie in its threads' registers.
        let tuning = self.traits.tuning;
        let (most_queries, group) = (((16 << 10) / head_dim).clamp(1, tuning.attention_queries), heads / kv_heads);
        let tile_heads = (1..=most_queries).rfind(|&count| group.is_multiple_of(count)).expect("one divides all");
        let (across, tallest) = (heads / tile_heads, if indexer.is_some() { 1 } else { most_queries / tile_heads });
        let (row_words, most_splits) = (heads * (head_dim + 2), self.limits.context.div_ceil(KEYS_IN_A_RUN));
        let split_row_bytes = 4 * row_words * most_splits.clamp(1, MOST_SPLITS);
        let most_split_rows = (tuning.enough_workgroups * tallest / across)
            .min((SPLIT_BYTES / split_row_bytes).max(SPLIT_ROWS))
            .min(self.traits.largest_buffer / 2 / split_row_bytes)
            .min(self.limits.rows);
        let heights = [1, (tallest / 4).max(2).min(tallest), tallest];
        let tiling = Tiling { across, heights, most_split_rows, enough_workgroups: tuning.enough_workgroups };

        let launch = |height: usize| {
            let grid = move |counts: &Counts| {
                [across, counts.rows[0], if tiling.height(counts) == height { tiling.splits(counts) } else { 0 }]
            };
            Launch::new(shader.clone().with("TILE_HEADS", tile_heads).with("TILE_ROWS", height), grid)
                .counted(move |counts, row| tile_work(shape, tiling, height, indexer, counts.spans[row]))
        };
        let launches = heights.chunk_by(usize::eq).map(|same| launch(same[0])).collect();
        let parts = self.scratch((self.limits.rows * row_words).max(most_split_rows * split_row_bytes / 4));
        let params =
            Params::of(&[queries, parts, top_blocks.map_or(queries, |(var, _)| var)]).numbers([most_split_rows]);
        self.dispatch(Dispatch { launches, params, state, ..Dispatch::default() });

        let (out, sinks) = (self.var(Rows::ALL, heads * head_dim), sinks.map_or(vec![LOWEST; heads], <[f32]>::to_vec));
        self.push(Instruction::new(Opcode::Merge, out, &[parts], numbers([head_dim, most_split_rows]).floats(&sinks)));
        out
    }

    pub(super) fn select_blocks(&mut self, queries: Var, keys: Var, indexer: Indexer) -> Var {
        let state = Some(self.store(keys, None, 1, PAGES));
        let shader = key_shader(queries.width / indexer.dim, 1, indexer.dim, Some(indexer)).with("HAS_VALUES", false);
        let [out, scores] =
            [indexer.budget, self.limits.context / indexer.block].map(|width| self.var(Rows::ALL, width));
        let launch = Launch::new(shader.and(files!("indexer")), |counts| [1, counts.rows[0], 1]);
        let launches = vec![launch.counted(move |counts, row| indexer_work(queries.width, indexer, counts.spans[row]))];
        self.dispatch(Dispatch { launches, params: Params::of(&[queries, out, scores]), state, ..Dispatch::default() });
        out
    }
}
