//! The batch metadata that kernels read: positions, block tables, tree parents and RoPE's sines. `common.wgsl` and
//! `tables.cuh` read what this writes.

use dewar_program::{Branch, PAGE_TOKENS, Rope, Segment, Step};

pub const KEYS_IN_A_RUN: usize = 64;
/// The number of KV splits in WGSL, as in flash-decoding. Runs of keys are assigned to them round-robin.
pub const MOST_SPLITS: usize = 32;

const NONE: usize = u32::MAX as usize;
/// The word that says how many of a feed-forward block's channels are computed here.
pub const LEAD_AT: usize = 6;
const HEADER: usize = 8;
const ROW_WORDS: usize = 7;
const BRANCH_WORDS: usize = 7;

/// Where a row stands among the consecutive rows that are new in its branch.
#[derive(Clone, Copy)]
pub struct RowSpan {
    pub before: usize,
    /// With the row itself.
    pub left: usize,
    pub position: usize,
}

/// The sizes of a step that decide its workgroup counts.
#[derive(Clone, Default)]
pub struct Counts {
    /// All rows, and the selected ones.
    pub rows: [usize; 2],
    pub tree_rows: usize,
    pub spans: Vec<RowSpan>,
    /// The length of each branch, from its segment's root.
    pub branches: Vec<usize>,
    /// The rows that are new in each.
    pub fresh: Vec<usize>,
    /// The rows of the longest segment, and the most that are new in one branch.
    pub longest: usize,
    pub longest_run: usize,
    /// The runs of keys in the longest sequence.
    pub key_runs: usize,
    /// The channels of a feed-forward block that a second device has.
    pub split_channels: usize,
    /// The leading columns of the output from which a shortlist is made. Zero if none is.
    pub shortlisted: usize,
}

impl Counts {
    pub fn of(step: Step) -> Self {
        let mut counts = Self::default();
        for segment in step.segments {
            for Branch { rows, new } in segment.branches() {
                counts.add_branch(segment.start, rows.len(), new);
            }
            counts.longest = counts.longest.max(segment.tokens.len());
        }
        let tree_rows = step.trees().map(|(_, tree)| tree.tokens.len()).sum();
        Self { rows: [counts.spans.len(), step.selected_rows().count()], tree_rows, ..counts }
    }

    /// For one chain after `start` tokens.
    pub fn of_chain(start: usize, [rows, outputs]: [usize; 2]) -> Self {
        let mut counts = Self { rows: [rows, outputs], longest: rows, ..Self::default() };
        counts.add_branch(start, rows, rows);
        counts
    }

    /// For one chain at the start of its sequence, whose last row is selected.
    pub fn of_rows(rows: usize) -> Self {
        Self::of_chain(0, [rows, 1])
    }

    fn add_branch(&mut self, start: usize, len: usize, new: usize) {
        let end = start + len;
        self.spans.extend((0..new).map(|before| RowSpan { before, left: new - before, position: end - new + before }));
        self.branches.push(len);
        self.fresh.push(new);
        self.longest_run = self.longest_run.max(new);
        self.key_runs = self.key_runs.max(end.div_ceil(KEYS_IN_A_RUN));
    }

    /// The tiles of `height` rows that the branches' new rows are cut into.
    pub fn tiles(&self, height: usize) -> usize {
        self.fresh.iter().map(|new| new.div_ceil(height)).sum()
    }

    /// The first row of one of those.
    pub fn tile_start(&self, height: usize, mut tile: usize) -> RowSpan {
        let mut first = 0;
        for new in &self.fresh {
            let Some(later) = tile.checked_sub(new.div_ceil(height)) else { break };
            (first, tile) = (first + new, later);
        }
        self.spans[first + tile * height]
    }

    /// `starts` are those of the selected rows, the branches and RoPE's sines.
    fn header(&self, starts: [usize; 3]) -> [usize; HEADER] {
        [self.rows[0], self.rows[1], self.key_runs, starts[0], starts[1], starts[2], NONE, self.shortlisted]
    }
}

/// Enough for ops that do not look at positions.
pub fn for_rows_alone(counts: &Counts) -> [u32; HEADER] {
    counts.header([0; 3]).map(|number| number as u32)
}

/// `place` says where in its pool a segment's page at a position is, and `slot` the same for its slot. The rows of trees
/// have their keys at the start of the pool. In a commit, `accepted` has each row's number among those.
pub fn write(
    step: Step,
    counts: &Counts,
    ropes: &[Rope],
    accepted: &[usize],
    place: impl Fn(&Segment, usize) -> usize,
    slot: impl Fn(&Segment) -> usize,
) -> Vec<u32> {
    let branches_at = HEADER + ROW_WORDS * counts.rows[0];
    let lists_at = branches_at + BRANCH_WORDS * counts.branches.len();
    let (mut rows, mut branches, mut lists, mut tree_rows) = (Vec::new(), Vec::new(), Vec::new(), 0..);
    for (first, segment) in step.placed() {
        let (&Segment { tokens, parents, start, .. }, pages_at) = (segment, lists.len());
        lists.extend((0..segment.end()).step_by(PAGE_TOKENS).map(|position| place(segment, position)));
        for Branch { rows: path, new } in segment.branches() {
            for (depth, &row) in path.iter().enumerate().skip(path.len() - new) {
                let (position, kept) = (start + depth, parents.and_then(|_| tree_rows.next()));
                let in_page = || lists[pages_at + position / PAGE_TOKENS] * PAGE_TOKENS + position % PAGE_TOKENS;
                let parent = depth.checked_sub(1).map_or(NONE, |depth| first + path[depth]);
                rows.extend([
                    // The host has written an image's rows.
                    segment.image_embedding(row).map_or(tokens[row] as usize, |_| NONE),
                    position,
                    branches.len() / BRANCH_WORDS,
                    kept.unwrap_or_else(in_page),
                ]);
                rows.extend([
                    parent,
                    kept.or(accepted.get(first + row).copied()).unwrap_or(NONE),
                    segment.image_end(position),
                ]);
            }
            branches.extend([slot(segment), parents.is_some().into(), lists_at + lists.len()]);
            branches.extend([path.len(), new, start, lists_at + pages_at]);
            lists.extend(path.into_iter().map(|row| first + row));
        }
    }
    let selected_at = lists_at + lists.len();
    let header = counts.header([selected_at, branches_at, selected_at + counts.rows[1]]);
    let numbers = header.into_iter().chain(rows).chain(branches).chain(lists).chain(step.selected_rows());
    let sin_cos = ropes.iter().flat_map(|rope| rope.sin_cos_table(step));
    numbers.map(|number| number as u32).chain(sin_cos.flat_map(|(sin, cos)| [sin, cos].map(f32::to_bits))).collect()
}
