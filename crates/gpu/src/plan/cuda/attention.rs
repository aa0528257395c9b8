//! Plans attention over the 8-bit cache that `cache.cuh` describes, its writes, and the sparse-attention indexer.

use dewar_program::{Attention, Indexer, PAGE_TOKENS, PAGES};

use crate::kernel::CudaKernel;
use crate::plan::attention::{AttentionOp, LOWEST, SPLIT_ROWS, indexer_work, keys_read};
use crate::plan::rows::{Instruction, Opcode, numbers};
use crate::plan::{Compiler, Dispatch, Launch, Params, Part, Rows, Var, Work};
use crate::tables::{Counts, KEYS_IN_A_RUN};

const MOST_DIM: usize = 512;
/// A warp has registers for the sums of this many dimensions. Wider values are cut into slices, each with its own warp.
const SLICE_DIM: usize = 256;
/// The padded rotary part of a latent key.
const ROTARY_DIM: usize = 64;
/// The queries of a warp, which are the rows of an MMA.
const WARP_QUERIES: usize = 16;
/// The words after a quantized query, and after a KV split's sums.
const TRAILER: usize = 4;
const SPLIT_BYTES: usize = 128 << 20;

pub fn cuda_runs(shape: Attention) -> bool {
    padded(shape) <= MOST_DIM && shape.latent_start.is_none_or(|start| (1..=ROTARY_DIM).contains(&start))
}

/// The dimensions of a value, or of a latent.
fn padded(Attention { head_dim, latent_start, .. }: Attention) -> usize {
    latent_start.map_or(head_dim.max(64), |start| (head_dim - start).max(MOST_DIM)).next_power_of_two()
}

/// The bytes of a token's key and value for one head, or of its latent and rotary part, with their scales.
fn entry_size(shape: Attention) -> usize {
    padded(shape) + shape.latent_start.map_or(padded(shape), |_| ROTARY_DIM) + 8
}

/// Fewer KV heads need more splits to fill a card. This is part of the arithmetic, so it depends on the shape alone.
fn most_splits(kv_heads: usize) -> usize {
    (512 / kv_heads.next_power_of_two()).clamp(32, 128)
}

fn by_head(code: Opcode, vars: Vec<Var>, heads: usize, shape: Attention) -> Instruction {
    let (dim, latent_start) = (shape.head_dim, shape.latent_start.unwrap_or(0));
    let more = numbers([heads, dim, padded(shape), latent_start]);
    Instruction { code, rows: Rows::ALL, width: heads * dim, unit: dim, vars, more, state: None }
}

impl Compiler<'_> {
    pub(in crate::plan) fn store_in_8_bits(&mut self, [keys, values]: [Var; 2], shape: Attention, kind: usize) -> Part {
        let part = self.part(kind, PAGE_TOKENS * shape.kv_heads * entry_size(shape) / 4);
        let instruction = |code, vars| Instruction { state: Some(part), ..by_head(code, vars, shape.kv_heads, shape) };
        self.push_store(
            instruction(Opcode::Store, vec![keys, keys, values]),
            instruction(Opcode::CommitKv, Vec::new()),
        );
        part
    }

    pub(in crate::plan) fn attention_in_8_bits(&mut self, op: AttentionOp) -> Var {
        let AttentionOp { queries: floats, part, shape, sinks, top_blocks } = op;
        let Attention { heads, kv_heads, head_dim, mask, latent_start } = shape;
        let (state, indexer, dim) = (Some(part), top_blocks.map(|(_, indexer)| indexer), padded(shape));
        let queries = self.var(Rows::ALL, heads * (dim / 4 + TRAILER + latent_start.map_or(0, |_| ROTARY_DIM / 4)));
        self.push(by_head(Opcode::QuantizeQueries, vec![queries, floats, floats], heads, shape));

        let divides = |count: &usize| (heads / kv_heads).is_multiple_of(*count);
        let tile_heads = (1..=WARP_QUERIES).rfind(divides).expect("one divides all");
        let (slice, slices) = (dim.min(SLICE_DIM), dim.div_ceil(SLICE_DIM));
        let (across, tile_rows) =
            (heads / tile_heads * slices, if indexer.is_some() { 1 } else { WARP_QUERIES / tile_heads });
        let (row_words, most_splits) = (heads * (dim + TRAILER), most_splits(kv_heads));
        let split_row_words = row_words * self.limits.context.div_ceil(KEYS_IN_A_RUN).clamp(1, most_splits);
        // A workgroup of the other kernels is eight warps.
        let most_split_rows = (8 * self.traits.tuning.enough_workgroups * tile_rows / across)
            .min((SPLIT_BYTES / 4 / split_row_words).max(SPLIT_ROWS))
            .min(self.limits.rows);

        let name = ["attend_64", "attend_128", "attend_256", "attend_512"][(dim / 64).ilog2() as usize];
        let name = latent_start.map_or(name, |_| "attend_latent");
        let launch = |warps: usize, is_split: bool, suits: fn(usize, usize) -> bool| {
            let (height, shared_bytes) =
                (warps * tile_rows, if is_split { 0 } else { 4 * warps * WARP_QUERIES * slice });
            // A power of two, so that a growing context seldom needs another graph.
            let splits =
                move |counts: &Counts| if is_split { counts.key_runs.next_power_of_two().min(most_splits) } else { 1 };
            let grid = move |counts: &Counts| [across, counts.tiles(height), splits(counts)];
            let work = move |counts: &Counts, tile| {
                let (rows, keys) = keys_read(mask, indexer, height, counts.tile_start(height, tile));
                let (arithmetic, state_bytes) =
                    ((1 + slices) * rows * heads * dim * keys, across * entry_size(shape) * keys);
                Work { arithmetic, state_bytes, ..Work::default() }
            };
            Launch::new(CudaKernel { threads: 32 * warps, shared_bytes, ..CudaKernel::new(name) }, grid)
                .counted(work)
                .only_if(move |counts| {
                    (counts.rows[0] <= most_split_rows) == is_split && suits(counts.longest_run, tile_rows)
                })
        };
        // A block's warps read the same keys at about the same time, so they share them in the first cache.
        let launches = vec![
            launch(1, true, |longest, tile_rows| longest <= tile_rows),
            launch(4, true, |longest, tile_rows| longest > tile_rows),
            launch(4.min(512 / slice), false, |_, _| true),
        ];
        let parts = self.scratch((self.limits.rows * row_words).max(most_split_rows * split_row_words));
        let sparse = indexer.map_or([0; 4], |Indexer { block, budget, skipped, .. }| [1, block, budget, skipped]);
        let params = (Params::of(&[queries, parts, top_blocks.map_or(queries, |(var, _)| var)]))
            .numbers([heads, kv_heads, tile_heads, tile_rows, most_splits, most_split_rows])
            .numbers([mask.skipped, mask.window.unwrap_or(usize::MAX).min(1 << 30), mask.reach as usize])
            .numbers(sparse);
        self.dispatch(Dispatch { launches, params, state, ..Dispatch::default() });

        let (out, sinks) = (self.var(Rows::ALL, heads * head_dim), sinks.map_or(vec![LOWEST; heads], <[f32]>::to_vec));
        let merge = by_head(Opcode::Merge, vec![out, parts, parts], heads, shape);
        self.push(Instruction { more: merge.more.numbers([most_splits, most_split_rows]).floats(&sinks), ..merge });
        out
    }

    pub(in crate::plan) fn select_blocks_on_cuda(&mut self, queries: Var, keys: Var, indexer: Indexer) -> Var {
        let Indexer { dim, block, budget, skipped } = indexer;
        let state = Some(self.part(PAGES, PAGE_TOKENS * dim.next_multiple_of(8) / 2));
        let instruction = |code, vars| Instruction { state, ..by_head(code, vars, 1, Attention::new(1, 1, dim)) };
        self.push_store(
            instruction(Opcode::StoreIndexKey, vec![keys; 3]),
            instruction(Opcode::CommitIndexKey, Vec::new()),
        );
        let [out, scores] = [budget, self.limits.context / block].map(|width| self.var(Rows::ALL, width));
        let launch = Launch::new(CudaKernel::new("indexer"), |counts| [1, counts.rows[0], 1]);
        let launches = vec![launch.counted(move |counts, row| indexer_work(queries.width, indexer, counts.spans[row]))];
        let params = Params::of(&[queries, out, scores]).numbers([queries.width / dim, dim, block, budget, skipped]);
        self.dispatch(Dispatch { launches, params, state, ..Dispatch::default() });
        out
    }
}
