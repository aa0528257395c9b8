//! Zeroed, page-aligned memory that threads share out by range.

use std::ops::Range;

use bytemuck::Pod;
use dewar_kernels::MatrixViewMut;
use dewar_program::StepError;
use memmap2::{MmapMut, MmapRaw};

/// Ranges count values of `T`.
pub struct Memory(MmapRaw);

impl Memory {
    /// Pages become resident as they are first written.
    pub fn new(bytes: usize) -> Result<Self, StepError> {
        let map = MmapMut::map_anon(bytes.max(1)).map_err(|_| StepError::OutOfMemory(bytes))?;
        // Without huge pages everything still works, a little more slowly.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
        Ok(Self(map.into()))
    }

    pub fn size(&self) -> usize {
        self.0.len()
    }

    fn address<T>(&self, range: &Range<usize>) -> *mut T {
        assert!(range.start <= range.end && range.end <= self.size() / size_of::<T>());
        self.0.as_mut_ptr().cast::<T>().wrapping_add(range.start)
    }

    pub fn all<T: Pod>(&mut self) -> &mut [T] {
        // SAFETY: the exclusive borrow rules out any other use.
        unsafe { self.write(0..self.size() / size_of::<T>()) }
    }

    /// # Safety
    ///
    /// Nothing writes the range while the result is alive.
    pub unsafe fn read<T: Pod>(&self, range: Range<usize>) -> &[T] {
        // SAFETY: the range is inside a page-aligned map, any bytes are a valid `T`, and the caller rules out writers.
        unsafe { std::slice::from_raw_parts(self.address(&range), range.len()) }
    }

    /// # Safety
    ///
    /// Nothing else uses the range while the result is alive.
    #[allow(clippy::mut_from_ref, reason = "the caller keeps the ranges apart")]
    pub unsafe fn write<T: Pod>(&self, range: Range<usize>) -> &mut [T] {
        // SAFETY: as in `read`, and the caller rules out readers too.
        unsafe { std::slice::from_raw_parts_mut(self.address(&range), range.len()) }
    }

    /// A rectangle of rows that are `stride` apart.
    ///
    /// # Safety
    ///
    /// Nothing else uses the rectangle while the result is alive.
    pub unsafe fn write_view<T: Pod>(
        &self,
        stride: usize,
        rows: Range<usize>,
        cols: Range<usize>,
    ) -> MatrixViewMut<'_, T> {
        assert!(cols.start <= cols.end && cols.end <= stride);
        let start = self.address::<T>(&(rows.start * stride..rows.end * stride)).wrapping_add(cols.start);
        // SAFETY: the rectangle lies within the rows that `address` checked, and the caller has it alone.
        unsafe { MatrixViewMut::from_raw(start, rows.len(), cols.len(), stride) }
    }
}
