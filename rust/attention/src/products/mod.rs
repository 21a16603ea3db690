//! The matrix products of a chunk. Their operands are lists of rows that may lie anywhere, so scattered keys and
//! scattered queries are read and written where they are, at nearly the speed of adjacent ones.

#[cfg(test)]
mod tests;
mod tiling;

use std::ops::Range;

use blocksparse_simd::prelude::*;
use blocksparse_simd::{
    AlignedVec, CACHE_LINE, InstructionSet, Real, Vector, Write, dispatch, has_32_registers, lanes, load,
    splat, store,
};

use self::tiling::{BLOCK_BYTES, Product, Sums, block, cover};
use crate::ahead::Ahead;

/// A deeper product is cut up, so that a block of its right operand stays in the L2 cache.
const DEPTH: usize = 512;

/// The stride for rows of `len` that a product reads many times over. At a multiple of four cache lines they would
/// fall into a quarter of the L1 cache's sets, or fewer, and evict each other.
pub fn spread<T>(len: usize) -> usize {
    if (len * size_of::<T>()).is_multiple_of(4 * CACHE_LINE) {
        len + CACHE_LINE / size_of::<T>()
    } else {
        len
    }
}

/// Row `i` starts at `data[starts[i]]`.
#[derive(Clone, Copy)]
pub struct Rows<'a, T> {
    pub data: &'a [T],
    pub starts: &'a [usize],
}

impl<'a, T> Rows<'a, T> {
    /// Some columns of the `M` rows from `row` on.
    #[inline(always)]
    fn cut<const M: usize>(self, row: usize, cols: Range<usize>) -> [&'a [T]; M] {
        let mut rows = [&self.data[..0]; M];
        for (row, start) in rows.iter_mut().zip(&self.starts[row..row + M]) {
            *row = &self.data[start + cols.start..][..cols.len()];
        }
        rows
    }

    /// `len` elements of each row, from column `col` on.
    #[inline(always)]
    #[allow(unsafe_code)]
    fn each(self, col: usize, len: usize) -> impl Iterator<Item = &'a [T]> {
        let data = &self.data[col..];
        let last_start = data.len().checked_sub(len).expect("a row holds whole vectors");
        self.starts.iter().map(move |&start| {
            assert!(start <= last_start);
            // SAFETY: this start was just checked, with one comparison where slicing makes two.
            unsafe { data.get_unchecked(start..start + len) }
        })
    }
}

/// Likewise, with the number of columns that may be written.
pub struct RowsMut<'a, T> {
    pub data: &'a mut [T],
    pub starts: &'a [usize],
    pub width: usize,
}

/// `count` rows at a fixed distance.
#[derive(Clone, Copy)]
pub struct Strided<'a, T> {
    pub data: &'a [T],
    pub count: usize,
    pub stride: usize,
}

/// `c = a · b`, or `c += a · b`. The rows of `b` are padded to whole vectors.
pub fn multiply<T: Real>(
    set: InstructionSet,
    a: Rows<'_, T>,
    b: Strided<'_, T>,
    mut c: RowsMut<'_, T>,
    mut write: Write,
    ahead: &mut Ahead,
) {
    let mut start = 0;
    loop {
        let depth = DEPTH.min(b.count - start);
        let b_rows = Strided { data: &b.data[start * b.stride..], count: depth, ..b };
        let product = &mut Plain { a, first_step: start, b: b_rows, ahead };
        dispatch!(set, simd => cover(simd, product, &mut c, write));
        (start, write) = (start + depth, Write::Accumulate);
        if start == b.count {
            return;
        }
    }
}

struct Plain<'a, T> {
    a: Rows<'a, T>,
    /// The column of `a` that meets the first row of `b`.
    first_step: usize,
    b: Strided<'a, T>,
    ahead: &'a mut Ahead,
}

#[allow(clippy::needless_range_loop)]
impl<'a, T: Real> Product<T> for Plain<'a, T> {
    type Left<const M: usize> = [&'a [T]; M];

    fn depth(&self) -> usize {
        self.b.count
    }

    #[inline(always)]
    fn left<const M: usize>(&self, row: usize) -> Self::Left<M> {
        self.a.cut(row, self.first_step..self.first_step + self.b.count)
    }

    #[inline(always)]
    #[allow(unsafe_code)]
    fn tile<S: Simd, const M: usize, const N: usize>(
        &mut self,
        simd: S,
        a: Self::Left<M>,
        _: usize,
        col: usize,
    ) -> Sums<T, S, M, N> {
        let (len, depth, stride) = (N * lanes::<T, S>(), a[0].len(), self.b.stride);
        let mut sums = [[splat(simd, T::ZERO); N]; M];
        if depth == 0 {
            return sums;
        }
        let b = &self.b.data[col..][..(depth - 1) * stride + len];
        for steps in self.ahead.between(depth, N) {
            for k in steps {
                // SAFETY: k < depth, and `b` was cut to hold the last of these rows.
                let b = unsafe { b.get_unchecked(k * stride..k * stride + len) };
                let mut column = [T::ZERO; M];
                for i in 0..M {
                    // SAFETY: `left` cuts every row to one length, which is `depth`.
                    column[i] = unsafe { *a[i].get_unchecked(k) };
                }
                add_outer(simd, &mut sums, &column, b);
            }
        }
        sums
    }
}

/// `c = a · b` for one vector of `f32` columns, and an even depth.
///
/// With a single vector, each multiply-add would need a load of its own. So two adjacent elements of `a` are broadcast
/// as one `f64`, against a `b` whose rows are interleaved in pairs, and neighbouring lanes are added at the end.
pub fn multiply_paired<T: Real>(set: InstructionSet, a: Rows<'_, T>, b: &[T], mut c: RowsMut<'_, T>) {
    let product = &mut Paired { a, b, depth: b.len() / set.lanes::<T>() };
    dispatch!(set, simd => if has_32_registers::<T>(set.lanes::<T>()) {
        block::<T, _, 8, 1>(simd, product, &mut c, Write::Overwrite, 0)
    } else {
        block::<T, _, 6, 1>(simd, product, &mut c, Write::Overwrite, 0)
    });
}

struct Paired<'a, T> {
    a: Rows<'a, T>,
    b: &'a [T],
    depth: usize,
}

#[allow(clippy::needless_range_loop)]
impl<'a, T: Real> Product<T> for Paired<'a, T> {
    type Left<const M: usize> = [&'a [T]; M];

    fn depth(&self) -> usize {
        self.depth
    }

    #[inline(always)]
    fn left<const M: usize>(&self, row: usize) -> Self::Left<M> {
        self.a.cut(row, 0..self.depth)
    }

    #[inline(always)]
    fn tile<S: Simd, const M: usize, const N: usize>(
        &mut self,
        simd: S,
        rows: Self::Left<M>,
        _: usize,
        _: usize,
    ) -> Sums<T, S, M, N> {
        let (lanes, pairs) = (lanes::<T, S>(), self.depth / 2);
        let mut a: [&[[u8; 8]]; M] = [&[]; M];
        for i in 0..M {
            a[i] = &bytemuck::cast_slice(rows[i]).as_chunks().0[..pairs];
        }
        let mut sums = [[splat(simd, T::ZERO); 2]; M];
        for (k, b) in (0..pairs).zip(self.b.chunks_exact(2 * lanes)) {
            let halves = [load(simd, b), load(simd, &b[lanes..])];
            for i in 0..M {
                let pair = T::from_words::<S>(f64::to_words::<S>(splat(simd, f64::from_ne_bytes(a[i][k]))));
                sums[i] = [pair.mul_add(halves[0], sums[i][0]), pair.mul_add(halves[1], sums[i][1])];
            }
        }
        let mut totals = [[splat(simd, T::ZERO); N]; M];
        for i in 0..M {
            let (even, odd) = sums[i][0].deinterleave(sums[i][1]);
            totals[i][0] = even + odd;
        }
        totals
    }
}

/// `c += aᵀ · b`. The rows of `b` are padded to whole vectors.
pub fn add_transposed<T: Real>(
    set: InstructionSet,
    a: Strided<'_, T>,
    b: Rows<'_, T>,
    mut c: RowsMut<'_, T>,
    room: &mut AlignedVec<T>,
    ahead: &mut Ahead,
) {
    // Rows that are adjacent, and no wider than a tile, lie as a copy would.
    let tile_width = set.lanes::<T>() * if has_32_registers::<T>(set.lanes::<T>()) { 4 } else { 2 };
    let is_compact = matches!(b.starts, [first, second, ..] if second.abs_diff(*first) <= tile_width);
    let copies = c.starts.len() > COPYING_ROWS && !is_compact;
    let bytes = if copies { BLOCK_BYTES.max(b.starts.len() * tile_width * size_of::<T>()) } else { 0 };
    let product = &mut Transposed { a, b, copy: room.reuse(bytes / size_of::<T>()), ahead };
    dispatch!(set, simd => cover(simd, product, &mut c, Write::Accumulate));
}

/// With more rows than this, a block's first tiles copy `b` as they go, and the others read the copy. Where they lie,
/// its rows would evict each other from the L1 cache.
const COPYING_ROWS: usize = 16;

struct Transposed<'a, T> {
    a: Strided<'a, T>,
    b: Rows<'a, T>,
    /// Empty if there is to be none.
    copy: &'a mut [T],
    ahead: &'a mut Ahead,
}

impl<'a, T: Real> Product<T> for Transposed<'a, T> {
    /// `a` from a column on, and whether that is its first.
    type Left<const M: usize> = (&'a [T], bool);

    fn depth(&self) -> usize {
        self.b.starts.len()
    }

    #[inline(always)]
    fn left<const M: usize>(&self, row: usize) -> Self::Left<M> {
        (&self.a.data[row..][..(self.depth() - 1) * self.a.stride + M], row == 0)
    }

    #[inline(always)]
    #[allow(unsafe_code)]
    fn tile<S: Simd, const M: usize, const N: usize>(
        &mut self,
        simd: S,
        (a, is_first): Self::Left<M>,
        first: usize,
        col: usize,
    ) -> Sums<T, S, M, N> {
        let (len, stride, starts) = (N * lanes::<T, S>(), self.a.stride, self.b.starts);
        // SAFETY: `k` counts the starts, and `left` cut `a` to hold a row for each.
        let column = |k: usize| unsafe { a.get_unchecked(k * stride..k * stride + M) };
        let mut sums = [[splat(simd, T::ZERO); N]; M];
        let copy = (!self.copy.is_empty())
            .then(|| &mut self.copy[(col - first) * starts.len()..][..starts.len() * len]);
        match copy {
            Some(copy) if !is_first => {
                for steps in self.ahead.between(starts.len(), N) {
                    for k in steps {
                        // SAFETY: `copy` was cut to `len` elements for each start.
                        add_outer(simd, &mut sums, column(k), unsafe {
                            copy.get_unchecked(k * len..k * len + len)
                        });
                    }
                }
            }
            Some(copy) => {
                for ((k, b), copy) in self.b.each(col, len).enumerate().zip(copy.chunks_exact_mut(len)) {
                    let vectors = add_outer(simd, &mut sums, column(k), b);
                    for (j, vector) in vectors.into_iter().enumerate() {
                        store::<T, S>(vector, &mut copy[j * lanes::<T, S>()..]);
                    }
                }
            }
            _ => {
                for steps in self.ahead.between(starts.len(), N) {
                    let rows = Rows { starts: &starts[steps.clone()], ..self.b };
                    for (k, b) in steps.zip(rows.each(col, len)) {
                        add_outer(simd, &mut sums, column(k), b);
                    }
                }
            }
        }
        sums
    }
}

/// Returns the vectors of `row`.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
fn add_outer<T: Real, S: Simd, const M: usize, const N: usize>(
    simd: S,
    sums: &mut Sums<T, S, M, N>,
    column: &[T],
    row: &[T],
) -> [Vector<T, S>; N] {
    let mut vectors = [splat(simd, T::ZERO); N];
    for j in 0..N {
        vectors[j] = load(simd, &row[j * lanes::<T, S>()..]);
    }
    for i in 0..M {
        let factor = splat(simd, column[i]);
        for j in 0..N {
            sums[i][j] = factor.mul_add(vectors[j], sums[i][j]);
        }
    }
    vectors
}
