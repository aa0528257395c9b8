//! Allocates activations in one buffer by liveness, and builds the parameters that tell a shader where they are.

use std::ops::Range;

/// Which rows a value has.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Rows {
    pub selected: bool,
    /// The rows for each token: `top_k` inside a MoE, and otherwise one.
    pub times: usize,
}

impl Rows {
    pub const ALL: Self = Self { selected: false, times: 1 };
    pub const SELECTED: Self = Self { selected: true, times: 1 };

    /// Given the counts of all rows and of the selected ones.
    pub fn count(self, counts: [usize; 2]) -> usize {
        counts[usize::from(self.selected)] * self.times
    }
}

/// Some columns of a block of words.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Var {
    pub id: usize,
    pub offset: usize,
    pub width: usize,
    pub stride: usize,
    pub rows: Rows,
}

impl Var {
    /// The words from its block's start to the end of its last row, given the counts of all rows and selected ones.
    pub fn extent(self, counts: [usize; 2]) -> usize {
        self.rows.count(counts).checked_sub(1).map_or(0, |last| last * self.stride + self.offset + self.width)
    }

    pub fn columns(self, columns: Range<usize>) -> Self {
        assert!(self.offset + columns.end <= self.stride, "a view lies within its rows");
        Self { offset: self.offset + columns.start, width: columns.len(), ..self }
    }
}

#[derive(Clone, Default)]
pub struct Params {
    words: Vec<u32>,
    /// The words that count from a block's start, which is not known until all dispatches are.
    starts: Vec<(usize, Var)>,
}

impl Params {
    pub fn of(views: &[Var]) -> Self {
        views.iter().fold(Self::default(), |params, &var| params.view(var))
    }

    pub fn view(mut self, var: Var) -> Self {
        self.starts.push((self.words.len(), var));
        self.numbers([var.offset, var.stride])
    }

    pub fn numbers(self, numbers: impl IntoIterator<Item = usize>) -> Self {
        self.words(numbers.into_iter().map(|number| number.try_into().expect("a count fits a word")))
    }

    pub fn floats<'a>(self, floats: impl IntoIterator<Item = &'a f32>) -> Self {
        self.words(floats.into_iter().map(|float| float.to_bits()))
    }

    pub fn words(mut self, words: impl IntoIterator<Item = u32>) -> Self {
        self.words.extend(words);
        self
    }

    pub fn then(mut self, other: Self) -> Self {
        self.starts.extend(other.starts.into_iter().map(|(at, var)| (self.words.len() + at, var)));
        self.words(other.words)
    }

    pub fn word_count(&self) -> usize {
        self.words.len()
    }

    pub fn views(&self) -> impl Iterator<Item = Var> {
        self.starts.iter().map(|&(_, var)| var)
    }

    pub fn resolve(&self, starts: &[usize]) -> Vec<u32> {
        let mut words = self.words.clone();
        self.starts.iter().for_each(|&(at, var)| words[at] += starts[var.id] as u32);
        words
    }
}

/// A block's words, and the dispatches from its first use to its last.
pub struct Block {
    pub len: usize,
    pub life: Option<Range<usize>>,
}

impl Block {
    pub fn use_in(&mut self, dispatch: usize) {
        let life = self.life.get_or_insert(dispatch..dispatch + 1);
        *life = life.start.min(dispatch)..life.end.max(dispatch + 1);
    }
}

/// Each block's start, and the words for all. Blocks share words only if no dispatch lies in both their lives.
pub fn lay_out(blocks: &[Block]) -> (Vec<usize>, usize) {
    let mut order: Vec<_> =
        blocks.iter().enumerate().filter_map(|(id, block)| Some((block.life.clone()?, id))).collect();
    order.sort_by_key(|(life, id)| (life.start, *id));
    let (mut starts, mut len, mut live) = (vec![0; blocks.len()], 0, Vec::<(Range<usize>, usize)>::new());
    for (life, id) in order {
        live.retain(|&(_, end)| end > life.start);
        let (mut start, mut place) = (0, 0);
        while live.get(place).is_some_and(|(words, _)| start + blocks[id].len > words.start) {
            (start, place) = (live[place].0.end, place + 1);
        }
        live.insert(place, (start..start + blocks[id].len, life.end));
        (starts[id], len) = (start, len.max(start + blocks[id].len));
    }
    (starts, len)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_that_live_together_share_no_word_and_others_do() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut block = || {
            let first = rng.usize(..100);
            Block { len: rng.usize(1..50), life: Some(first..first + rng.usize(1..8)) }
        };
        let blocks: Vec<_> = (0..300).map(|_| block()).collect();
        let (starts, len) = lay_out(&blocks);
        let meet = |a: Range<usize>, b: Range<usize>| a.start < b.end && b.start < a.end;
        let (words, life) = (|id: usize| starts[id]..starts[id] + blocks[id].len, |id: usize| blocks[id].life.clone());
        for a in 0..blocks.len() {
            assert!(words(a).end <= len);
            assert!((0..a).all(|b| !(meet(words(a), words(b)) && meet(life(a).unwrap(), life(b).unwrap()))));
        }
        assert!(len < blocks.iter().map(|block| block.len).sum::<usize>() / 4);
    }
}
