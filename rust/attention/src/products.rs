//! The matrix products of a chunk. Their operands are lists of rows that may lie anywhere, so scattered keys and
//! scattered queries are read and written where they are, at nearly the speed of adjacent ones.

use std::ops::Range;

use blocksparse_simd::prelude::*;
use blocksparse_simd::{InstructionSet, Real, Vector, Write, dispatch, lanes, load, splat, store};

use crate::ahead::{Ahead, CACHE_LINE, between};

/// The most lanes in a vector.
pub const MOST_LANES: usize = 16;

/// A deeper product is cut up, so that its right operand stays in the L1 cache.
const DEPTH: usize = 256;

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
) {
    let mut start = 0;
    loop {
        let depth = start..b.count.min(start + DEPTH);
        let product = &Plain { a, b, depth: depth.clone() };
        dispatch!(set, simd => cover(simd, product, &mut c, write));
        if depth.end == b.count {
            return;
        }
        (start, write) = (depth.end, Write::Accumulate);
    }
}

/// `c += aᵀ · b`. The rows of `b` are padded to whole vectors. Those of `ahead` are prefetched meanwhile.
pub fn add_transposed<T: Real>(
    set: InstructionSet,
    a: Strided<'_, T>,
    b: Rows<'_, T>,
    mut c: RowsMut<'_, T>,
    ahead: &[Ahead<'_, T>],
) {
    dispatch!(set, simd => cover(simd, &Transposed { a, b, ahead }, &mut c, Write::Accumulate));
}

trait Product<T: Real> {
    /// `M` rows from `row` on, and `N` vectors from column `col` on.
    fn tile<S: Simd, const M: usize, const N: usize>(
        &self,
        simd: S,
        row: usize,
        col: usize,
    ) -> [[Vector<T, S>; N]; M];
}

struct Plain<'a, T> {
    a: Rows<'a, T>,
    b: Strided<'a, T>,
    depth: Range<usize>,
}

#[allow(clippy::needless_range_loop)]
impl<T: Real> Product<T> for Plain<'_, T> {
    #[inline(always)]
    #[allow(unsafe_code)]
    fn tile<S: Simd, const M: usize, const N: usize>(
        &self,
        simd: S,
        row: usize,
        col: usize,
    ) -> [[Vector<T, S>; N]; M] {
        let (lanes, depth, stride) = (lanes::<T, S>(), self.depth.len(), self.b.stride);
        let mut sums = [[splat(simd, T::ZERO); N]; M];
        if depth == 0 {
            return sums;
        }
        let mut a = [&self.a.data[..0]; M];
        for i in 0..M {
            a[i] = &self.a.data[self.a.starts[row + i] + self.depth.start..][..depth];
        }
        let b = &self.b.data[self.depth.start * stride + col..][..(depth - 1) * stride + N * lanes];
        for k in 0..depth {
            // SAFETY: k < depth, and `b` was cut to hold the last of these rows.
            let b = unsafe { b.get_unchecked(k * stride..k * stride + N * lanes) };
            let mut column = [T::ZERO; M];
            for i in 0..M {
                // SAFETY: each row was cut to `depth`.
                column[i] = unsafe { *a[i].get_unchecked(k) };
            }
            add_outer(simd, &mut sums, &column, b);
        }
        sums
    }
}

/// `c = a · b` for one vector of `f32` columns, and an even depth.
///
/// With a single vector, each multiply-add would need a load of its own. So two adjacent elements of `a` are broadcast
/// as one `f64`, against a `b` whose rows are interleaved in pairs, and neighbouring lanes are added at the end.
pub fn multiply_paired<T: Real>(set: InstructionSet, a: Rows<'_, T>, b: &[T], mut c: RowsMut<'_, T>) {
    dispatch!(set, simd => if has_32_registers::<T, _>(simd) {
        strip::<T, _, 8, 1>(simd, &Paired { a, b }, &mut c, Write::Overwrite, 0)
    } else {
        strip::<T, _, 6, 1>(simd, &Paired { a, b }, &mut c, Write::Overwrite, 0)
    });
}

#[inline(always)]
fn has_32_registers<T: Real, S: Simd>(_: S) -> bool {
    lanes::<T, S>() * size_of::<T>() == 64 || cfg!(target_arch = "aarch64")
}

struct Paired<'a, T> {
    a: Rows<'a, T>,
    b: &'a [T],
}

#[allow(clippy::needless_range_loop)]
impl<T: Real> Product<T> for Paired<'_, T> {
    #[inline(always)]
    fn tile<S: Simd, const M: usize, const N: usize>(
        &self,
        simd: S,
        row: usize,
        _: usize,
    ) -> [[Vector<T, S>; N]; M] {
        let lanes = lanes::<T, S>();
        let pairs = self.b.len() / (2 * lanes);
        let mut a: [&[[u8; 8]]; M] = [&[]; M];
        for i in 0..M {
            let bytes = bytemuck::cast_slice(&self.a.data[self.a.starts[row + i]..][..2 * pairs]);
            a[i] = &bytes.as_chunks().0[..pairs];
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

struct Transposed<'a, T> {
    a: Strided<'a, T>,
    b: Rows<'a, T>,
    ahead: &'a [Ahead<'a, T>],
}

impl<T: Real> Product<T> for Transposed<'_, T> {
    #[inline(always)]
    #[allow(unsafe_code)]
    fn tile<S: Simd, const M: usize, const N: usize>(
        &self,
        simd: S,
        row: usize,
        col: usize,
    ) -> [[Vector<T, S>; N]; M] {
        let (len, stride) = (N * lanes::<T, S>(), self.a.stride);
        let mut sums = [[splat(simd, T::ZERO); N]; M];
        let (a, b) = (&self.a.data[row..][..(self.b.starts.len() - 1) * stride + M], &self.b.data[col..]);
        let last_start = b.len().checked_sub(len).expect("a row holds whole vectors");
        for steps in between(if col == 0 { self.ahead } else { &[] }, row..row + M, self.b.starts.len()) {
            for (k, &start) in steps.clone().zip(&self.b.starts[steps]) {
                assert!(start <= last_start);
                // SAFETY: `a` was cut to hold a row for each start, and this start was just checked.
                let (a, b) = unsafe {
                    (a.get_unchecked(k * stride..k * stride + M), b.get_unchecked(start..start + len))
                };
                add_outer(simd, &mut sums, a, b);
            }
        }
        sums
    }
}

#[inline(always)]
#[allow(clippy::needless_range_loop)]
fn add_outer<T: Real, S: Simd, const M: usize, const N: usize>(
    simd: S,
    sums: &mut [[Vector<T, S>; N]; M],
    column: &[T],
    row: &[T],
) {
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
}

/// Fills `c` with the largest tiles that the registers hold. Eight sums or more hide the latency of a multiply-add.
#[inline(always)]
fn cover<T: Real, S: Simd>(simd: S, product: &impl Product<T>, c: &mut RowsMut<'_, T>, write: Write) {
    let lanes = lanes::<T, S>();
    let has_32_registers = has_32_registers::<T, S>(simd);
    let mut col = 0;
    while col < c.width {
        col += lanes
            * match (c.width - col).div_ceil(lanes) {
                4.. if has_32_registers => strip::<T, S, 6, 4>(simd, product, c, write, col),
                4.. if c.starts.len() <= 2 => strip::<T, S, 2, 4>(simd, product, c, write, col),
                3 if has_32_registers => strip::<T, S, 8, 3>(simd, product, c, write, col),
                2.. if has_32_registers => strip::<T, S, 8, 2>(simd, product, c, write, col),
                2.. => strip::<T, S, 6, 2>(simd, product, c, write, col),
                _ => strip::<T, S, 8, 1>(simd, product, c, write, col),
            };
    }
}

/// `N` vectors of every row, in tiles of up to `M` rows. Returns `N`.
#[inline(never)]
fn strip<T: Real, S: Simd, const M: usize, const N: usize>(
    simd: S,
    product: &impl Product<T>,
    c: &mut RowsMut<'_, T>,
    write: Write,
    col: usize,
) -> usize {
    simd.vectorize(
        #[inline(always)]
        || {
            let mut row = 0;
            while row < c.starts.len() {
                let left = c.starts.len() - row;
                // Two tiles of four are faster than one of six and one of two.
                row += match left {
                    _ if left >= M && (M, left) != (6, 8) => {
                        put::<T, S, M, N>(product.tile(simd, row, col), c, write, row, col)
                    }
                    4.. if M > 4 => put::<T, S, 4, N>(product.tile(simd, row, col), c, write, row, col),
                    2.. if M > 2 => put::<T, S, 2, N>(product.tile(simd, row, col), c, write, row, col),
                    _ => put::<T, S, 1, N>(product.tile(simd, row, col), c, write, row, col),
                };
            }
        },
    );
    N
}

/// Writes a tile, and returns `M`.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
fn put<T: Real, S: Simd, const M: usize, const N: usize>(
    sums: [[Vector<T, S>; N]; M],
    c: &mut RowsMut<'_, T>,
    write: Write,
    row: usize,
    col: usize,
) -> usize {
    let (simd, lanes, starts) = (sums[0][0].token(), lanes::<T, S>(), &c.starts[row..row + M]);
    if col + N * lanes > c.width {
        let mut spilled = [[[T::ZERO; MOST_LANES]; N]; M];
        for i in 0..M {
            for j in 0..N {
                store::<T, S>(sums[i][j], &mut spilled[i][j]);
            }
        }
        put_edge(spilled.as_flattened(), lanes, starts, c.data, col..c.width, write);
        return M;
    }
    for i in 0..M {
        let to = &mut c.data[starts[i] + col..][..N * lanes];
        for j in 0..N {
            let to = &mut to[j * lanes..];
            store::<T, S>(
                if write == Write::Accumulate { sums[i][j] + load(simd, to) } else { sums[i][j] },
                to,
            );
        }
    }
    M
}

/// Writes a tile whose last vector reaches past the end of the rows.
#[inline(never)]
fn put_edge<T: Real>(
    vectors: &[[T; MOST_LANES]],
    lanes: usize,
    starts: &[usize],
    data: &mut [T],
    cols: Range<usize>,
    write: Write,
) {
    let mut vectors = vectors.iter();
    for start in starts {
        for (to, sums) in data[start + cols.start..start + cols.end].chunks_mut(lanes).zip(&mut vectors) {
            for (to, &sum) in to.iter_mut().zip(sums) {
                *to = if write == Write::Accumulate { *to + sum } else { sum };
            }
        }
    }
}
