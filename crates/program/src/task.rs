//! What a model's output is for: the next token, a text's embedding, or a document's relevance to a query.

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Task {
    #[default]
    Generate,
    /// The output is a vector of this `width`. The `prefix` goes before every text.
    Embed { width: usize, prefix: String, lowercases: bool },
    /// A cross-encoder. Its output is one logit for a query and a document together.
    Classify { has_sigmoid: bool },
    /// A language model is asked whether the document fits, and the score is the chance of `yes` against `no`. Its
    /// `template` holds `{query}` and `{document}`. A head that `is_cut` has only those two rows.
    YesOrNo { template: String, is_cut: bool },
}

/// How a text's rows become one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pooling {
    Mean,
    First,
    Last,
}

/// The parts of a bidirectional text encoder, such as BERT, that lie outside its program.
pub struct TextEncoder {
    pub pooling: Pooling,
    pub width: usize,
    /// A row for each position, or none where the model has RoPE.
    pub positions: Vec<f32>,
    /// A row for the first text of a pair, and perhaps another for the second.
    pub token_types: Vec<f32>,
}

impl TextEncoder {
    /// The rows of `Op::InputEmbeddings` for `len` tokens, which are of the second type from `second_start` on.
    pub fn input_embeddings(&self, len: usize, second_start: Option<usize>) -> Vec<f32> {
        let (first, mut rows) = (&self.token_types[..self.width], Vec::with_capacity(len * self.width));
        let second = self.token_types.chunks(self.width).nth(1).unwrap_or(first);
        for position in 0..len {
            rows.extend_from_slice(if second_start.is_some_and(|start| position >= start) { second } else { first });
        }
        rows.iter_mut().zip(&self.positions).for_each(|(sum, position)| *sum += position);
        rows
    }

    /// The rows are added in their order, so the result has the same bits in any batch.
    pub fn pool(&self, rows: &[&[f32]]) -> Vec<f32> {
        match self.pooling {
            Pooling::First => rows[0].to_vec(),
            Pooling::Last => rows[rows.len() - 1].to_vec(),
            Pooling::Mean => {
                let mut sums = vec![0.0; rows[0].len()];
                rows.iter().for_each(|row| sums.iter_mut().zip(*row).for_each(|(sum, value)| *sum += value));
                sums.iter().map(|sum| sum / rows.len() as f32).collect()
            }
        }
    }

    pub fn host_size(&self) -> usize {
        size_of_val(&*self.positions) + size_of_val(&*self.token_types)
    }
}
