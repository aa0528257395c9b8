//! A step: the ragged batch that serves prefill, decoding and the verification of draft trees alike.

use crate::ImageSpan;

/// The tokens in a KV page.
pub const PAGE_TOKENS: usize = 32;

/// The id of a page (vLLM's block) of the paged KV cache, across all full attention layers, or of a *window page*,
/// across all layers with a sliding window. The caller allocates each kind's ids densely from zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PageId(pub usize);

/// The id of a recurrent-state slot, which holds one sequence's state for all recurrent layers. It is not a server slot
/// in llama.cpp's sense.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RecurrentSlot(pub usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum StateId {
    Page(PageId),
    Slot(RecurrentSlot),
    WindowPage(PageId),
}

/// The kinds of state, as indexes into arrays that have an entry for each.
pub const PAGES: usize = 0;
pub const SLOTS: usize = 1;
pub const WINDOW_PAGES: usize = 2;
pub const STATE_KINDS: [usize; 3] = [PAGES, SLOTS, WINDOW_PAGES];

impl StateId {
    pub fn new(kind: usize, index: usize) -> Self {
        [Self::Page(PageId(index)), Self::Slot(RecurrentSlot(index)), Self::WindowPage(PageId(index))][kind]
    }

    /// Its kind, and its number among that kind.
    pub fn locate(self) -> (usize, usize) {
        match self {
            Self::Page(PageId(index)) => (PAGES, index),
            Self::Slot(RecurrentSlot(index)) => (SLOTS, index),
            Self::WindowPage(PageId(index)) => (WINDOW_PAGES, index),
        }
    }
}

/// The first page that a segment from `start` on may read through a sliding window of this many tokens.
pub fn first_window_page(start: usize, window: usize) -> usize {
    (start / PAGE_TOKENS).saturating_sub(window.div_ceil(PAGE_TOKENS))
}

/// One sequence's slice of a batch, with a *row* for each token. A *chain* is a run of consecutive tokens (prefill or
/// decode), and running it writes the KV pages and the recurrent-state slot. A *tree* is a draft tree for speculative
/// decoding, and writes nothing until one of its paths is committed.
#[derive(Clone, Copy, Debug)]
pub struct Segment<'a> {
    pub tokens: &'a [u32],
    /// For a tree, each row's parent, which is an earlier row. The first row is the root, and its entry is unused.
    pub parents: Option<&'a [usize]>,
    /// The position of the first token. At zero, the recurrent state is reset.
    pub start: usize,
    /// The block table: the sequence's KV pages in order, covering every row's position.
    pub pages: &'a [PageId],
    /// The same for window pages, or empty if the program has none. Those before `first_window_page` are not read.
    pub window_pages: &'a [PageId],
    pub slot: RecurrentSlot,
    /// How many of the last rows need logits.
    pub outputs: usize,
    /// The rows of `Op::InputEmbeddings`, one after another. Those that are missing are zeros.
    pub input_embeddings: &'a [f32],
    /// All of the sequence's images, in order.
    pub image_spans: &'a [ImageSpan],
}

/// A path from a segment's root, whose last `new` rows are consecutive and on no earlier branch.
pub struct Branch {
    pub rows: Vec<usize>,
    pub new: usize,
}

impl<'a> Segment<'a> {
    /// Its window pages have the numbers of its pages.
    pub fn chain(tokens: &'a [u32], start: usize, pages: &'a [PageId], slot: RecurrentSlot, outputs: usize) -> Self {
        let window_pages = pages;
        Self {
            tokens,
            parents: None,
            start,
            pages,
            window_pages,
            slot,
            outputs,
            input_embeddings: &[],
            image_spans: &[],
        }
    }

    /// A tree continues a sequence, so it cannot start at zero. It runs fastest in depth-first order.
    pub fn tree(
        tokens: &'a [u32],
        parents: &'a [usize],
        start: usize,
        pages: &'a [PageId],
        slot: RecurrentSlot,
    ) -> Self {
        assert!(start > 0 && parents.len() == tokens.len() && (1..parents.len()).all(|row| parents[row] < row));
        Self { parents: Some(parents), ..Self::chain(tokens, start, pages, slot, tokens.len()) }
    }

    /// The page or the window page that holds a position.
    pub fn page_at(&self, kind: usize, position: usize) -> StateId {
        StateId::new(kind, if kind == WINDOW_PAGES { self.window_pages } else { self.pages }[position / PAGE_TOKENS].0)
    }

    /// The rows from the root to this one.
    pub fn path(&self, row: usize) -> Vec<usize> {
        let parent = |&row: &usize| (row > 0).then(|| self.parents.map_or(row - 1, |parents| parents[row]));
        let mut path: Vec<_> = std::iter::successors(Some(row), parent).collect();
        path.reverse();
        path
    }

    pub fn position(&self, row: usize) -> usize {
        self.start + if self.parents.is_some() { self.path(row).len() - 1 } else { row }
    }

    pub fn image_at(&self, position: usize) -> Option<&'a ImageSpan> {
        self.image_spans.iter().find(|image_span| image_span.positions().contains(&position))
    }

    /// The position after a token, or after the image that it is part of.
    pub fn image_end(&self, position: usize) -> usize {
        self.image_at(position).map_or(position + 1, |image_span| image_span.positions().end)
    }

    /// The image embedding that replaces a row's token embedding, if any. Trees always come after all images.
    pub fn image_embedding(&self, row: usize) -> Option<&'a [f32]> {
        let position = self.start + row;
        let image_span = self.image_at(position)?;
        let rows = image_span.rows.as_ref().expect("an image is encoded before its tokens run");
        let width = rows.len() / image_span.positions().len();
        Some(&rows[(position - image_span.start) * width..][..width])
    }

    /// Cuts the segment into paths from its root, so that each row is new in exactly one. A chain is one branch.
    pub fn branches(&self) -> Vec<Branch> {
        let rows: Vec<usize> = (0..self.tokens.len()).collect();
        let runs = rows.chunk_by(|&row, &next| self.parents.is_none_or(|parents| parents[next] == row));
        runs.map(|run| Branch { rows: self.path(run[run.len() - 1]), new: run.len() }).collect()
    }

    /// The end of the positions that running the segment writes.
    pub fn end(&self) -> usize {
        self.start + if self.parents.is_some() { 0 } else { self.tokens.len() }
    }

    /// The pages and the slot that this segment is the first to write. They are cleared, so that nothing of an
    /// earlier sequence is left in them to be exported.
    pub fn fresh_state(&self) -> impl Iterator<Item = StateId> {
        self.pages_from(self.start.div_ceil(PAGE_TOKENS)).chain((self.start == 0).then_some(StateId::Slot(self.slot)))
    }

    /// The pages and window pages from this one on, up to the last that the segment writes.
    pub fn pages_from(&self, first: usize) -> impl Iterator<Item = StateId> {
        let written = first..self.end().div_ceil(PAGE_TOKENS);
        let window_pages = self.window_pages.get(written.clone()).unwrap_or_default().iter().copied();
        self.pages[written].iter().copied().map(StateId::Page).chain(window_pages.map(StateId::WindowPage))
    }
}

/// A ragged batch: the input of one forward pass under continuous batching. Each segment is from a different sequence.
/// No two share a recurrent-state slot, none names a page twice, and none reads a page that another writes.
#[derive(Clone, Copy, Debug)]
pub struct Step<'a> {
    pub segments: &'a [Segment<'a>],
}

impl<'a> Step<'a> {
    /// Each segment, with the index of its first row in the batch.
    pub fn placed(self) -> impl Iterator<Item = (usize, &'a Segment<'a>)> {
        self.segments.iter().scan(0, |next, segment| {
            let first = *next;
            *next += segment.tokens.len();
            Some((first, segment))
        })
    }

    pub fn tokens(self) -> impl Iterator<Item = u32> {
        self.segments.iter().flat_map(|segment| segment.tokens.iter().copied())
    }

    pub fn positions(self) -> impl Iterator<Item = usize> {
        self.rows().map(|(segment, row)| segment.position(row))
    }

    /// Each row's segment, and its number there.
    pub fn rows(self) -> impl Iterator<Item = (&'a Segment<'a>, usize)> {
        self.segments.iter().flat_map(|segment| (0..segment.tokens.len()).map(move |row| (segment, row)))
    }

    /// Fills `out` with a row of `Op::Embed`, if it lies in an image. A draft model of another width gets zeros.
    pub fn embed_image(self, row: usize, out: &mut [f32]) -> bool {
        let (first, segment) = self.segment_of(row);
        let Some(embedding) = segment.image_embedding(row - first) else { return false };
        if embedding.len() == out.len() {
            out.copy_from_slice(embedding)
        } else {
            out.fill(0.0)
        }
        true
    }

    /// A row's token. `None` if it is part of an image.
    pub fn text_token(self, row: usize) -> Option<u32> {
        let (first, segment) = self.segment_of(row);
        segment.image_at(segment.start + row - first).is_none().then(|| segment.tokens[row - first])
    }

    pub fn trees(self) -> impl Iterator<Item = (usize, &'a Segment<'a>)> {
        self.placed().filter(|(_, segment)| segment.parents.is_some())
    }

    /// The rows on each tree's path to its last accepted node. They are numbered among the trees' rows only.
    pub fn accepted_rows(self, last_accepted: &[usize]) -> Vec<usize> {
        let (mut accepted, mut first) = (Vec::new(), 0);
        for ((_, tree), &node) in self.trees().zip(last_accepted) {
            accepted.extend(tree.path(node).into_iter().map(|row| first + row));
            first += tree.tokens.len();
        }
        accepted
    }

    /// Calls `run` with each tree's accepted path as a chain, in a step without outputs.
    pub fn with_accepted<T>(self, last_accepted: &[usize], run: impl FnOnce(Step) -> T) -> T {
        let tokens =
            |((_, tree), &node): ((_, &Segment), _)| tree.path(node).into_iter().map(|row| tree.tokens[row]).collect();
        let accepted: Vec<Vec<u32>> = self.trees().zip(last_accepted).map(tokens).collect();
        let chain = |((_, tree), tokens): ((_, &Segment<'a>), _)| Segment {
            tokens: Vec::as_slice(tokens),
            parents: None,
            outputs: 0,
            input_embeddings: &[],
            ..*tree
        };
        let chains = self.trees().zip(&accepted).map(chain);
        run(Step { segments: &chains.collect::<Vec<_>>() })
    }

    /// Fills `out` with a row of `Op::InputEmbeddings`.
    pub fn input_embeddings(self, row: usize, out: &mut [f32]) {
        let (first, segment) = self.segment_of(row);
        match segment.input_embeddings.chunks(out.len()).nth(row - first) {
            Some(input_embeddings) => out.copy_from_slice(input_embeddings),
            None => out.fill(0.0),
        }
    }

    /// A row, then its ancestors within its segment.
    pub fn ancestors(self, row: usize) -> impl Iterator<Item = usize> {
        let (first, segment) = self.segment_of(row);
        segment.path(row - first).into_iter().rev().map(move |row| first + row)
    }

    fn segment_of(self, row: usize) -> (usize, &'a Segment<'a>) {
        self.placed().find(|(first, segment)| row < first + segment.tokens.len()).expect("the row is in the step")
    }

    /// The rows that need logits.
    pub fn selected_rows(self) -> impl Iterator<Item = usize> {
        self.placed().flat_map(|(first, segment)| {
            let end = first + segment.tokens.len();
            end - segment.outputs..end
        })
    }
}

/// A row of logits for each selected row of a step, in order.
#[derive(Clone, Copy)]
pub struct Logits<'a> {
    pub values: &'a [f32],
    pub width: usize,
    /// The distance between rows.
    pub stride: usize,
}

impl<'a> Logits<'a> {
    pub fn rows(self) -> impl Iterator<Item = &'a [f32]> {
        self.values.chunks_exact(self.stride).map(move |row| &row[..self.width])
    }
}
