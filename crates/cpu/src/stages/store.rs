//! Writes keys and values to the paged KV cache.

use std::ops::Range;

use dewar_kernels::KvDtype;
use dewar_program::{Attention, PAGE_TOKENS};

use super::{Context, Scratch};
use crate::buffers::Var;
use crate::pool::Pool;

/// The part of attention that writes to the KV cache.
pub struct Store {
    pub keys: Var,
    pub values: Var,
    pub shape: Attention,
    pub kv_dtype: KvDtype,
    /// The kind of page, and where this layer starts in one.
    pub kind: usize,
    pub start: usize,
    /// An earlier layer has stored the same keys and values there.
    pub is_shared: bool,
}

impl Store {
    pub fn head_len(&self) -> usize {
        let len = if self.shape.latent_start.is_some() { KvDtype::keys_len } else { KvDtype::head_len };
        len(self.kv_dtype, self.shape.head_dim)
    }

    pub fn in_page(&self, kv_head: usize) -> Range<usize> {
        let len = self.head_len();
        self.start + kv_head * len..self.start + (kv_head + 1) * len
    }

    pub fn columns(&self, head: usize) -> Range<usize> {
        head * self.shape.head_dim..(head + 1) * self.shape.head_dim
    }

    /// Writes the chains' keys and values to their pages. A task is one head of one page.
    pub fn run(&self, context: &Context, pool: &mut Pool<Scratch>) {
        if self.is_shared {
            return;
        }
        let mut runs = Vec::new();
        for (first_row, segment) in context.step.placed() {
            let mut start = segment.start;
            while start < segment.end() {
                let end = segment.end().min((start + 1).next_multiple_of(PAGE_TOKENS));
                runs.push((segment.page_at(self.kind, start), first_row + start - segment.start, start..end));
                start = end;
            }
        }
        pool.run(self.shape.kv_heads * runs.len(), |task, _| {
            let (kv_head, (page, first_row, positions)) = (task / runs.len(), runs[task % runs.len()].clone());
            // SAFETY: a page is written by one sequence, so this task alone has this head of it.
            let head = unsafe { context.state.get(page).write(self.in_page(kv_head)) };
            (first_row..)
                .zip(positions)
                .for_each(|(row, position)| self.store_row(context, kv_head, row, position, head));
        });
    }

    pub fn store_row(&self, context: &Context, kv_head: usize, row: usize, position: usize, head: &mut [u16]) {
        // SAFETY: earlier stages finished both.
        let [key, value] = [self.keys, self.values].map(|var| unsafe { context.buffers.read_row::<f32>(var, row) });
        let (columns, token) = (self.columns(kv_head), position % PAGE_TOKENS);
        match self.shape.latent_start {
            Some(start) => context.kernels.store_latent(&key[columns], start, token, head),
            None => context.kernels.store_kv(&key[columns.clone()], &value[columns], token, head),
        }
    }
}
