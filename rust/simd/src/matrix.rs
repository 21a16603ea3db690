//! Views of a slice as a matrix. Bounds are checked when a view is made, which lets the inner loops skip them.

use std::ops::Range;

/// Whether every element of a `shape` with these `strides` lies below `len`.
#[inline(always)]
pub(crate) fn fits<const N: usize>(len: usize, shape: [usize; N], strides: [usize; N]) -> bool {
    let mut last = 0usize;
    for axis in 0..N {
        if shape[axis] == 0 {
            return true;
        }
        last = last.saturating_add((shape[axis] - 1).saturating_mul(strides[axis]));
    }
    last < len
}

/// A matrix with any element strides, 0 included. Invariant: every element lies within `data`.
#[derive(Clone, Copy, Debug)]
pub struct Matrix<'a, T> {
    pub(crate) data: &'a [T],
    pub(crate) rows: usize,
    pub(crate) cols: usize,
    pub(crate) row_stride: usize,
    pub(crate) col_stride: usize,
}

impl<'a, T: Copy> Matrix<'a, T> {
    /// Panics unless every element lies within `data`.
    #[inline(always)]
    pub fn new(data: &'a [T], [rows, cols]: [usize; 2], [row_stride, col_stride]: [usize; 2]) -> Self {
        assert!(fits(data.len(), [rows, cols], [row_stride, col_stride]), "the matrix overruns its slice");
        Self { data, rows, cols, row_stride, col_stride }
    }

    #[inline(always)]
    pub fn row_major(data: &'a [T], shape: [usize; 2]) -> Self {
        Self::new(data, shape, [shape[1], 1])
    }

    #[inline(always)]
    pub fn shape(&self) -> [usize; 2] {
        [self.rows, self.cols]
    }

    #[inline(always)]
    pub fn strides(&self) -> [usize; 2] {
        [self.row_stride, self.col_stride]
    }

    #[inline(always)]
    pub fn get(&self, row: usize, col: usize) -> T {
        self.data[row * self.row_stride + col * self.col_stride]
    }

    /// Whether the elements of a row are adjacent.
    #[inline(always)]
    pub fn has_dense_rows(&self) -> bool {
        self.col_stride == 1 || self.cols <= 1
    }

    /// A row of a non-empty matrix that [has dense rows](Self::has_dense_rows).
    #[inline(always)]
    pub fn row(&self, row: usize) -> &'a [T] {
        debug_assert!(self.has_dense_rows());
        &self.data[row * self.row_stride..][..self.cols]
    }

    /// All the elements, row by row, if they lie that way without gaps.
    #[inline(always)]
    pub fn as_slice(&self) -> Option<&'a [T]> {
        let is_contiguous = self.has_dense_rows() && (self.row_stride == self.cols || self.rows <= 1);
        is_contiguous.then(|| &self.data[..self.rows * self.cols])
    }

    #[inline(always)]
    pub fn transposed(self) -> Self {
        let Self { data, rows, cols, row_stride, col_stride } = self;
        Self { data, rows: cols, cols: rows, row_stride: col_stride, col_stride: row_stride }
    }

    #[inline(always)]
    pub fn slice_rows(self, rows: Range<usize>) -> Self {
        assert!(rows.start <= rows.end && rows.end <= self.rows);
        let data = self.data.get(rows.start.wrapping_mul(self.row_stride)..).unwrap_or_default();
        Self { data, rows: rows.len(), ..self }
    }

    #[inline(always)]
    pub fn slice_cols(self, cols: Range<usize>) -> Self {
        self.transposed().slice_rows(cols).transposed()
    }
}

/// A matrix to write to, whose rows are dense. Invariant: every element lies within `data`.
#[derive(Debug)]
pub struct MatrixMut<'a, T> {
    pub(crate) data: &'a mut [T],
    pub(crate) rows: usize,
    pub(crate) cols: usize,
    pub(crate) row_stride: usize,
}

impl<'a, T: Copy> MatrixMut<'a, T> {
    /// Panics unless every element lies within `data`.
    #[inline(always)]
    pub fn new(data: &'a mut [T], [rows, cols]: [usize; 2], row_stride: usize) -> Self {
        assert!(fits(data.len(), [rows, cols], [row_stride, 1]), "the matrix overruns its slice");
        Self { data, rows, cols, row_stride }
    }

    #[inline(always)]
    pub fn row_major(data: &'a mut [T], shape: [usize; 2]) -> Self {
        Self::new(data, shape, shape[1])
    }

    #[inline(always)]
    pub fn shape(&self) -> [usize; 2] {
        [self.rows, self.cols]
    }

    /// A row of a non-empty matrix.
    #[inline(always)]
    pub fn row(&mut self, row: usize) -> &mut [T] {
        &mut self.data[row * self.row_stride..][..self.cols]
    }

    #[inline(always)]
    pub fn slice(&mut self, rows: Range<usize>, cols: Range<usize>) -> MatrixMut<'_, T> {
        assert!(rows.start <= rows.end && rows.end <= self.rows);
        assert!(cols.start <= cols.end && cols.end <= self.cols);
        let start = rows.start.wrapping_mul(self.row_stride).wrapping_add(cols.start);
        let data = self.data.get_mut(start..).unwrap_or_default();
        MatrixMut { data, rows: rows.len(), cols: cols.len(), row_stride: self.row_stride }
    }

    pub fn fill(&mut self, value: T) {
        if self.cols > 0 {
            (0..self.rows).for_each(|row| self.row(row).fill(value));
        }
    }
}
