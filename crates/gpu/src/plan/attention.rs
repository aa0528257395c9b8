//! Plans paged flash attention, KV cache writes and the sparse-attention indexer.

use dewar_program::{Attention, Indexer, PAGE_TOKENS};

use super::rows::{Fused, Instruction, Opcode, numbers};
use super::{Compiler, Dispatch, Launch, PAGES, Params, Part, Rows, Var};
use crate::shader::{Shader, files};
use crate::tables::{FEW_ROWS, MOST_SPLITS};

/// Stands in for minus infinity, as in the shaders.
const LOWEST: f32 = -1e30;

/// The start of a shader that reads a layer's keys from the KV cache.
fn key_shader(heads: usize, kv_heads: usize, dim: usize, indexer: Option<Indexer>) -> Shader {
    let Indexer { block, budget, skipped, .. } = indexer.unwrap_or(Indexer { dim, block: 1, budget: 1, skipped: 0 });
    (Shader::new(files!("scalars", "keys")).with("HEADS", heads).with("KV_HEADS", kv_heads).with("DIM", dim))
        .with("BLOCK", block)
        .with("BUDGET", budget)
        .with("INDEXER_SKIPPED", skipped)
}

impl Compiler<'_> {
    pub(super) fn store(&mut self, keys: Var, values: Option<Var>, heads: usize) -> Part {
        let (dim, kinds) = (keys.width / heads, 1 + usize::from(values.is_some()));
        let part = self.part(PAGES, PAGE_TOKENS * heads * kinds * dim.next_multiple_of(8) / 2);
        let instruction = |code, vars| Instruction {
            code,
            rows: Rows::ALL,
            width: 0,
            vars,
            more: numbers([heads, dim, kinds]),
            state: Some(part),
        };
        self.push(instruction(Opcode::Store, vec![keys, keys, values.unwrap_or(keys)]));
        if !self.is_pass {
            self.commit.push(Fused(vec![instruction(Opcode::CommitKv, Vec::new())]).into_dispatch());
        }
        part
    }

    /// `inputs` are the queries, keys and values, and then the top-k blocks if there is an indexer.
    pub(super) fn attention(
        &mut self,
        inputs: &[Var],
        shape: Attention,
        sinks: Option<&[f32]>,
        indexer: Option<Indexer>,
    ) -> Var {
        let Attention { heads, kv_heads, head_dim, mask } = shape;
        let state = Some(self.store(inputs[1], Some(inputs[2]), kv_heads));
        let shader = (key_shader(heads, kv_heads, head_dim, indexer).and(files!("attend")).with("HAS_VALUES", true))
            .with("MOST_SPLITS", MOST_SPLITS)
            .with("SCALE", 1.0 / (head_dim as f32).sqrt())
            .with("SKIPPED", mask.skipped)
            .with("WINDOW", mask.window.unwrap_or(usize::MAX).min(1 << 30))
            .with("NON_CAUSAL", mask.non_causal)
            .with("IS_SPARSE", indexer.is_some());

        // A tile's queries lie in the workgroup's memory.
        let (most_queries, group) = ((2048 / head_dim).clamp(1, 16), heads / kv_heads);
        let tile_heads = (1..=most_queries).rfind(|&count| group.is_multiple_of(count)).expect("one divides all");
        let launch = |tile_rows: usize, lengths: std::ops::Range<usize>| {
            Launch::new(shader.clone().with("TILE_HEADS", tile_heads).with("TILE_ROWS", tile_rows), move |counts| {
                [heads / tile_heads, counts.rows[0], if lengths.contains(&counts.longest) { counts.splits } else { 0 }]
            })
        };
        let launches = match if indexer.is_some() { 1 } else { most_queries / tile_heads } {
            1 => vec![launch(1, 1..usize::MAX)],
            tile_rows => vec![launch(1, 1..2), launch(tile_rows, 2..usize::MAX)],
        };
        let parts = self.scratch(self.limits.rows.max(FEW_ROWS * MOST_SPLITS) * heads * (head_dim + 2));
        let params = Params::of(&[inputs[0], parts, *inputs.get(3).unwrap_or(&inputs[0])]);
        self.dispatch(Dispatch { launches, params, state, ..Dispatch::default() });

        let (out, sinks) = (self.var(Rows::ALL, heads * head_dim), sinks.map_or(vec![LOWEST; heads], <[f32]>::to_vec));
        self.push(Instruction::new(Opcode::Merge, out, &[parts], numbers([head_dim]).floats(&sinks)));
        out
    }

    pub(super) fn select_blocks(&mut self, queries: Var, keys: Var, indexer: Indexer) -> Var {
        let state = Some(self.store(keys, None, 1));
        let shader = key_shader(queries.width / indexer.dim, 1, indexer.dim, Some(indexer)).with("HAS_VALUES", false);
        let [out, scores] =
            [indexer.budget, self.limits.context / indexer.block].map(|width| self.var(Rows::ALL, width));
        let launches = vec![Launch::new(shader.and(files!("indexer")), |counts| [1, counts.rows[0], 1])];
        self.dispatch(Dispatch { launches, params: Params::of(&[queries, out, scores]), state, ..Dispatch::default() });
        out
    }
}
