//! The right operand of a product as the microkernel reads it: in panels of columns, two vectors wide.

use std::ops::Range;

use fearless_simd::prelude::*;

use crate::matrix::fits;
use crate::real::MAX_LANES;
use crate::{
    AlignedVec, InstructionSet, Matrix, MatrixMut, Real, Vector, dispatch, lanes, load, splat, store,
};

pub const PANEL_VECTORS: usize = 2;

/// Columns in one panel.
#[inline(always)]
const fn panel_width<T: Real, S: Simd>() -> usize {
    PANEL_VECTORS * lanes::<T, S>()
}

/// `depth` rows of `vectors` whole vectors each. Vector `v` of row `k` starts at
/// `k * row_stride + (v / 2) * panel_stride + (v % 2) * lanes`. Invariant: all of them lie within `data`.
#[derive(Clone, Copy, Debug)]
pub struct Panels<'a, T, S> {
    pub(crate) simd: S,
    pub(crate) data: &'a [T],
    pub(crate) depth: usize,
    pub(crate) vectors: usize,
    pub(crate) row_stride: usize,
    pub(crate) panel_stride: usize,
}

impl<'a, T: Real, S: Simd> Panels<'a, T, S> {
    /// Whole panels, one after another, each `depth` rows long. The columns past `cols` are padding.
    #[inline(always)]
    pub fn packed(simd: S, data: &'a [T], [depth, cols]: [usize; 2]) -> Self {
        let width = panel_width::<T, S>();
        let panel_stride = depth.saturating_mul(width);
        assert!(fits(data.len(), [cols.div_ceil(width), depth, width], [panel_stride, width, 1]));
        Self { simd, data, depth, vectors: cols.div_ceil(lanes::<T, S>()), row_stride: width, panel_stride }
    }

    /// A matrix read where it lies. Its rows must be dense and a whole number of vectors long.
    #[inline(always)]
    pub fn in_place(simd: S, matrix: Matrix<'a, T>) -> Self {
        let Matrix { data, rows: depth, cols, row_stride, .. } = matrix;
        assert!(matrix.has_dense_rows() && cols.is_multiple_of(lanes::<T, S>()));
        let vectors = cols / lanes::<T, S>();
        Self { simd, data, depth, vectors, row_stride, panel_stride: panel_width::<T, S>() }
    }

    #[inline(always)]
    pub fn slice_rows(self, rows: Range<usize>) -> Self {
        assert!(rows.start <= rows.end && rows.end <= self.depth);
        let data = self.data.get(rows.start.wrapping_mul(self.row_stride)..).unwrap_or_default();
        Self { data, depth: rows.len(), ..self }
    }

    /// The range must start at a panel.
    #[inline(always)]
    pub fn slice_vectors(self, vectors: Range<usize>) -> Self {
        assert!(vectors.start.is_multiple_of(PANEL_VECTORS));
        assert!(vectors.start <= vectors.end && vectors.end <= self.vectors);
        let start = (vectors.start / PANEL_VECTORS).wrapping_mul(self.panel_stride);
        Self { data: self.data.get(start..).unwrap_or_default(), vectors: vectors.len(), ..self }
    }
}

/// A matrix copied into aligned, zero-padded panels, to be the right operand of many products.
#[derive(Debug)]
pub struct Packed<T> {
    data: AlignedVec<T>,
    shape: [usize; 2],
    /// The width of the panels is that of this set.
    pub(crate) set: InstructionSet,
}

impl<T> Default for Packed<T> {
    fn default() -> Self {
        Self { data: AlignedVec::default(), shape: [0, 0], set: InstructionSet::Portable }
    }
}

impl<T: Real> Packed<T> {
    pub fn new(matrix: Matrix<'_, T>) -> Self {
        let mut packed = Self::default();
        packed.repack(matrix);
        packed
    }

    /// Replaces the contents, reusing the allocation.
    pub fn repack(&mut self, matrix: Matrix<'_, T>) {
        self.set = InstructionSet::current();
        self.shape = matrix.shape();
        dispatch!(self.set, simd => { pack(simd, matrix, &mut self.data); });
    }

    pub fn shape(&self) -> [usize; 2] {
        self.shape
    }

    #[inline(always)]
    pub(crate) fn panels<S: Simd>(&self, simd: S) -> Panels<'_, T, S> {
        Panels::packed(simd, &self.data, self.shape)
    }
}

/// Copies `matrix` into `buffer` as zero-padded panels.
#[inline(always)]
pub fn pack<'a, T: Real, S: Simd>(
    simd: S,
    matrix: Matrix<'_, T>,
    buffer: &'a mut AlignedVec<T>,
) -> Panels<'a, T, S> {
    let [depth, cols] = matrix.shape();
    let width = panel_width::<T, S>();
    let data = buffer.reuse(cols.next_multiple_of(width) * depth);
    for (index, panel) in data.chunks_exact_mut((width * depth).max(1)).enumerate() {
        let source = matrix.slice_cols(index * width..cols.min((index + 1) * width));
        if source.cols < width {
            panel.fill(T::ZERO);
        }
        copy_matrix(simd, source, MatrixMut::new(panel, source.shape(), width));
    }
    Panels::packed(simd, data, [depth, cols])
}

/// Copies with vectors when either the rows or the columns of `source` are dense.
#[inline(always)]
pub fn copy_matrix<T: Real, S: Simd>(simd: S, source: Matrix<'_, T>, mut target: MatrixMut<'_, T>) {
    let [rows, cols] = source.shape();
    assert!(source.shape() == target.shape());
    let lanes = lanes::<T, S>();
    // The last vector may overlap the one before.
    let starts = |len: usize| (0..len.div_ceil(lanes)).map(move |index| (index * lanes).min(len - lanes));
    if source.col_stride == 1 && cols >= lanes {
        for row in 0..rows {
            let (from, to) = (source.row(row), target.row(row));
            for (from, to) in from.chunks_exact(lanes).zip(to.chunks_exact_mut(lanes)) {
                store::<T, S>(load(simd, from), to);
            }
            if !cols.is_multiple_of(lanes) {
                store::<T, S>(load(simd, &from[cols - lanes..]), &mut to[cols - lanes..]);
            }
        }
    } else if source.col_stride == 1 && cols >= 2 {
        match cols {
            8.. => copy_short_rows::<T, 8>(source, target),
            4.. => copy_short_rows::<T, 4>(source, target),
            _ => copy_short_rows::<T, 2>(source, target),
        }
    } else if source.row_stride == 1 && rows.min(cols) >= lanes {
        for col in starts(cols) {
            for row in starts(rows) {
                let from = &source.data[row + col * source.col_stride..];
                let to = &mut target.data[row * target.row_stride + col..];
                transpose_square(
                    simd,
                    #[inline(always)]
                    |index| load(simd, &from[index * source.col_stride..]),
                    to,
                    target.row_stride,
                );
            }
        }
    } else if cols > 0 {
        for row in 0..rows {
            for (col, to) in target.row(row).iter_mut().enumerate() {
                *to = source.get(row, col);
            }
        }
    }
}

/// Dense rows of `N` to `2 N` elements, in two moves each. A call of `memcpy` would take longer.
#[inline(always)]
fn copy_short_rows<T: Real, const N: usize>(source: Matrix<'_, T>, mut target: MatrixMut<'_, T>) {
    for row in 0..source.rows {
        for start in [0, source.cols - N] {
            target.row(row)[start..][..N].copy_from_slice(&source.row(row)[start..][..N]);
        }
    }
}

/// [`transposed`], with the results written `to_stride` apart.
#[inline(always)]
pub fn transpose_square<T: Real, S: Simd>(
    simd: S,
    row: impl Fn(usize) -> Vector<T, S>,
    to: &mut [T],
    to_stride: usize,
) {
    for (index, &vector) in transposed::<T, S>(simd, row)[..lanes::<T, S>()].iter().enumerate() {
        store::<T, S>(vector, &mut to[index * to_stride..]);
    }
}

/// Transposes as many vectors as one has lanes. `row` gives each.
///
/// Interleaving vector `i` with vector `i + lanes / 2` rotates the bits of an element's (vector, lane) index by
/// one, so log2(lanes) rounds swap the two.
#[inline(always)]
pub fn transposed<T: Real, S: Simd>(
    simd: S,
    row: impl Fn(usize) -> Vector<T, S>,
) -> [Vector<T, S>; MAX_LANES] {
    let lanes = lanes::<T, S>();
    let mut vectors = [splat(simd, T::ZERO); MAX_LANES];
    for (index, vector) in vectors[..lanes].iter_mut().enumerate() {
        *vector = row(index);
    }
    for _ in 0..lanes.ilog2() {
        let before = vectors;
        for index in 0..lanes / 2 {
            (vectors[2 * index], vectors[2 * index + 1]) =
                before[index].interleave(before[index + lanes / 2]);
        }
    }
    vectors
}
