//! Hashed n-gram embeddings, looked up from the current token and the few before it.

use std::ops::Range;

use dewar_formats::Matrix;

/// The table may be larger than memory, so its rows are read from the file as they are needed.
pub struct Ngrams {
    /// The table's shards, each with the index of its first row.
    pub shards: Vec<(usize, Matrix)>,
    /// The hash multipliers: for the current token, and then for each one before it.
    pub multipliers: Vec<u64>,
    /// Each head's rows of the table. Those of bigrams come first, and each order has as many.
    pub heads: Vec<Range<usize>>,
    /// No n-gram reaches back past this token or past the sequence's start. Such positions read as this token.
    pub end_token: u32,
}

impl Ngrams {
    pub fn width(&self) -> usize {
        self.heads.len() * self.shards[0].1.cols()
    }

    pub fn history_len(&self) -> usize {
        self.multipliers.len() - 1
    }

    /// `history` holds the tokens before, latest first, each plus one. Zero stands for the end token.
    pub fn look_up(&self, token: u32, history: &mut [f32], out: &mut [f32]) {
        let mut hash = u64::from(token).wrapping_mul(self.multipliers[0]);
        let mut outs = out.chunks_mut(self.shards[0].1.cols());
        let orders = self.heads.chunks(self.heads.len() / history.len());
        for ((&earlier, multiplier), heads) in history.iter().zip(&self.multipliers[1..]).zip(orders) {
            hash ^= (earlier as u64).checked_sub(1).unwrap_or(self.end_token.into()).wrapping_mul(*multiplier);
            for (rows, out) in heads.iter().zip(&mut outs) {
                let row = rows.start + (hash as i64).rem_euclid(rows.len() as i64) as usize;
                let (first, shard) = &self.shards[self.shards.partition_point(|(first, _)| *first <= row) - 1];
                shard.decode_row(row - first, out);
            }
        }
        history.rotate_right(1);
        history[0] = (token + 1) as f32;
        if token == self.end_token {
            history.fill(0.0);
        }
    }
}
