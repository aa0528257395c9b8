//! Weights on the device, in banks that each fit one buffer.

use std::collections::HashMap;
use std::ops::Range;

use dewar_formats::{Matrix, MatrixId};
use dewar_program::StepError;
use rayon::prelude::*;

use crate::layout::{LANES, Layout};
use crate::stream::{Buffer, Stream};

/// Some panels of matrices that follow one another.
pub struct Bank {
    pub layout: Layout,
    pub matrices: Vec<Matrix>,
    pub panels: Range<usize>,
}

impl Bank {
    pub fn size(&self) -> usize {
        self.panels.len() * self.layout.panel_size()
    }

    fn upload(&self, stream: &dyn Stream) -> Result<Buffer, StepError> {
        // The file's pages are let go a batch at a time, so that loading needs little of the machine's memory.
        const BATCH_BYTES: usize = 32 << 20;
        let (buffer, size) = (stream.allocate(self.size())?, self.layout.panel_size());
        let all =
            self.matrices.iter().flat_map(|matrix| (0..self.layout.panels(matrix.rows())).map(move |at| (matrix, at)));
        let (panels, mut offset): (Vec<_>, _) = (all.skip(self.panels.start).take(self.panels.len()).collect(), 0);
        for batch in panels.chunks(BATCH_BYTES.div_ceil(size)) {
            let mut bytes = vec![0; batch.len() * size];
            bytes
                .par_chunks_mut(size)
                .zip(batch)
                .for_each(|(out, &(matrix, panel))| self.layout.pack(matrix, panel, out));
            stream.write(buffer.span(offset, bytes.len()), &bytes);
            stream.finish()?;
            offset += bytes.len();
            for run in batch.chunk_by(|a, b| std::ptr::eq(a.0, b.0)) {
                let (matrix, first) = run[0];
                matrix.release_rows(first * LANES..matrix.rows().min((first + run.len()) * LANES));
            }
        }
        Ok(buffer)
    }
}

#[derive(Default)]
pub struct Banks {
    pub all: Vec<Bank>,
    known: HashMap<(Vec<MatrixId>, Range<usize>), usize>,
}

impl Banks {
    /// A bank that was placed before, as a tied head's is, keeps its place.
    pub fn place(&mut self, bank: Bank) -> usize {
        *self.known.entry((bank.matrices.iter().map(Matrix::id).collect(), bank.panels.clone())).or_insert_with(|| {
            self.all.push(bank);
            self.all.len() - 1
        })
    }

    pub fn size(&self) -> usize {
        self.all.iter().map(Bank::size).sum()
    }

    pub fn upload(&self, stream: &dyn Stream) -> Result<Vec<Buffer>, StepError> {
        self.all.iter().map(|bank| bank.upload(stream)).collect()
    }
}
