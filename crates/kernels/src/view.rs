//! Strided matrix views.

use core::marker::PhantomData;
use core::ops::Range;

#[derive(Clone, Copy)]
pub struct MatrixView<'a, T> {
    values: &'a [T],
    stride: usize,
    /// The row of `values` behind each row, when they differ.
    picks: Option<&'a [usize]>,
}

impl<'a, T> MatrixView<'a, T> {
    pub fn new(values: &'a [T], stride: usize) -> Self {
        assert!(stride > 0 && values.len().is_multiple_of(stride));
        Self { values, stride, picks: None }
    }

    /// The given rows, in the given order.
    pub fn pick(&self, rows: &'a [usize]) -> Self {
        assert!(self.picks.is_none());
        Self { picks: Some(rows), ..*self }
    }

    pub fn rows(&self) -> usize {
        self.picks.map_or(self.values.len() / self.stride, <[usize]>::len)
    }

    pub fn sub(&self, rows: Range<usize>) -> Self {
        match self.picks {
            Some(picks) => Self { picks: Some(&picks[rows]), ..*self },
            None => Self { values: &self.values[rows.start * self.stride..rows.end * self.stride], ..*self },
        }
    }

    #[inline(always)]
    pub fn row(&self, row: usize) -> &'a [T] {
        &self.values[self.picks.map_or(row, |picks| picks[row]) * self.stride..][..self.stride]
    }
}

/// Exclusive access to a rectangle. The gaps between its rows may belong to others.
pub struct MatrixViewMut<'a, T> {
    start: *mut T,
    rows: usize,
    cols: usize,
    stride: usize,
    borrow: PhantomData<&'a mut T>,
}

impl<'a, T> MatrixViewMut<'a, T> {
    pub fn new(values: &'a mut [T], cols: usize) -> Self {
        assert!(cols > 0 && values.len().is_multiple_of(cols));
        Self { start: values.as_mut_ptr(), rows: values.len() / cols, cols, stride: cols, borrow: PhantomData }
    }

    /// # Safety
    ///
    /// For `'a`, each of the rows is valid, aligned and used by nothing else.
    pub unsafe fn from_raw(start: *mut T, rows: usize, cols: usize, stride: usize) -> Self {
        Self { start, rows, cols, stride, borrow: PhantomData }
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn cols(&self) -> usize {
        self.cols
    }

    #[inline(always)]
    pub fn row(&mut self, row: usize) -> &mut [T] {
        assert!(row < self.rows);
        // SAFETY: the row lies within the rectangle, which `self` borrows exclusively.
        unsafe { core::slice::from_raw_parts_mut(self.start.add(row * self.stride), self.cols) }
    }

    pub fn sub(&mut self, rows: Range<usize>, cols: Range<usize>) -> MatrixViewMut<'_, T> {
        assert!(rows.start <= rows.end && rows.end <= self.rows && cols.start <= cols.end && cols.end <= self.cols);
        let start = self.start.wrapping_add(rows.start * self.stride + cols.start);
        MatrixViewMut { start, rows: rows.len(), cols: cols.len(), stride: self.stride, borrow: PhantomData }
    }
}
