//! The reference executor's pages and slots, in f32.

use std::collections::HashMap;
use std::ops::Range;

use super::Rows;
use crate::{Op, PAGE_TOKENS, PAGES, Program, SLOTS, Segment, StateId, Step, Value};

/// A page holds an entry for each token of each attention or indexer op. A recurrent-state slot holds the state of
/// each recurrent op.
pub struct States {
    /// Each op's part: for the program, and then for each of its passes.
    pub parts: Vec<Vec<Part>>,
    /// The floats in each kind of state.
    pub lens: [usize; 3],
    pub values: HashMap<StateId, Vec<f32>>,
}

#[derive(Clone, Default)]
pub struct Part {
    kind: usize,
    floats: Range<usize>,
}

/// What a pass knows of its model: the floats of each kind in use, and the part of each attention op.
#[derive(Default)]
struct Before {
    lens: [usize; 3],
    layers: Vec<Part>,
}

/// Gives each op its part. Also returns the new totals.
fn lay_out(
    program: &Program,
    ops: &[Op],
    page_kinds: &HashMap<[Value; 2], usize>,
    before: &Before,
) -> (Vec<Part>, [usize; 3]) {
    let (mut stored, mut lens) = (HashMap::new(), before.lens);
    let mut reserve = |kind: usize, len: usize| {
        lens[kind] += len;
        Part { kind, floats: lens[kind] - len..lens[kind] }
    };
    let part = |op: &Op| match op {
        Op::Attention { keys, values, shape, .. } | Op::Store { keys, values, shape } => {
            let kind = page_kinds.get(&[*keys, *values]).copied().unwrap_or(PAGES);
            stored.entry([*keys, *values]).or_insert_with(|| reserve(kind, PAGE_TOKENS * shape.cached_width())).clone()
        }
        Op::CrossAttention { layer, .. } => before.layers[*layer].clone(),
        Op::Indexer { indexer, .. } => reserve(PAGES, PAGE_TOKENS * indexer.dim),
        Op::MambaScan { scan, .. } => reserve(SLOTS, scan.heads * scan.head_dim * scan.state_dim),
        Op::Ngrams(ngrams) => reserve(SLOTS, ngrams.history_len()),
        Op::Conv(_, conv) => reserve(SLOTS, conv.taps.len()),
        Op::DeltaRule { rule, .. } => reserve(SLOTS, rule.value_heads * rule.value_dim * rule.key_dim),
        Op::TokenShift(input) => reserve(SLOTS, program.shape(*input).width),
        _ => Part::default(),
    };
    (ops.iter().map(part).collect(), lens)
}

impl States {
    pub fn new(program: &Program) -> Self {
        let of_model = |ops| lay_out(program, ops, &program.page_kinds(), &Before::default());
        let (own, lens) = of_model(program.ops());
        let layers = program.ops().iter().zip(&own).filter(|(op, _)| matches!(op, Op::Attention { .. }));
        let before = Before {
            lens: of_model(&program.ops()[..=program.output().0]).1,
            layers: layers.map(|(_, part)| part.clone()).collect(),
        };
        let passes = program.passes().iter().map(|pass| lay_out(pass, pass.ops(), &HashMap::new(), &before).0);
        Self { parts: [own].into_iter().chain(passes).collect(), lens, values: HashMap::new() }
    }

    pub fn whole(&mut self, id: StateId) -> &mut Vec<f32> {
        self.values.entry(id).or_insert_with(|| vec![0.0; self.lens[id.locate().0]])
    }

    /// Runs a recurrent op. A chain's rows update its slot in order. A tree's row replays its ancestors on a copy.
    pub fn scan(
        &mut self,
        part: Part,
        rows: &[(&Segment, Vec<usize>)],
        update: impl Fn(usize, &mut [f32]) -> Vec<f32>,
    ) -> Rows {
        let output = |(row, (segment, path)): (usize, &(&Segment, Vec<usize>))| {
            let state = &mut self.whole(StateId::Slot(segment.slot))[part.floats.clone()];
            if segment.parents.is_none() {
                return update(row, state);
            }
            let mut copy = state.to_vec();
            path.iter().fold(Vec::new(), |_, &row| update(row, &mut copy))
        };
        rows.iter().enumerate().map(output).collect()
    }

    /// Writes the chains' entries to their pages.
    pub fn store(&mut self, part: &Part, step: Step, entries: &Rows) {
        for (first, segment) in step.placed() {
            for (row, at) in (first..).zip(segment.start..segment.end()) {
                self.whole(segment.page_at(part.kind, at))[part.entry(at)].copy_from_slice(&entries[row]);
            }
        }
    }

    /// The entries at some positions. They are in the pages, or those of the row's ancestors, the row, or the rows
    /// after it.
    pub fn recall<'a>(
        &'a self,
        part: &Part,
        (segment, path): &(&Segment, Vec<usize>),
        entries: &'a [Vec<f32>],
        positions: impl Iterator<Item = usize>,
    ) -> Vec<&'a [f32]> {
        let entry = |at: usize| match at.checked_sub(segment.start) {
            None => &self.values[&segment.page_at(part.kind, at)][part.entry(at)],
            Some(depth) => &entries[path.get(depth).copied().unwrap_or(path[0] + depth)][..],
        };
        positions.map(entry).collect()
    }
}

impl Part {
    /// Where in its page a token's entry is.
    fn entry(&self, position: usize) -> Range<usize> {
        let len = self.floats.len() / PAGE_TOKENS;
        let start = self.floats.start + position % PAGE_TOKENS * len;
        start..start + len
    }
}
