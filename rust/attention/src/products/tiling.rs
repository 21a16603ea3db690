//! Cuts a product's result into tiles that the registers hold, and writes them.

use std::ops::Range;

use blocksparse_simd::prelude::*;
use blocksparse_simd::{
    CACHE_LINE, MAX_LANES, Real, Vector, Write, has_32_registers, lanes, load, prefetch, store,
};

use super::RowsMut;

/// How much of the right operand is read again for each few rows: half the smallest L1 cache.
pub const BLOCK_BYTES: usize = 16 << 10;

pub type Sums<T, S, const M: usize, const N: usize> = [[Vector<T, S>; N]; M];

pub trait Product<T: Real> {
    /// `M` rows of the left operand. They are found once for all their tiles, since the processor cannot look past
    /// much more than the work between two tiles.
    type Left<const M: usize>: Copy;

    fn depth(&self) -> usize;

    fn left<const M: usize>(&self, row: usize) -> Self::Left<M>;

    /// `N` vectors from column `col` on, in a block that starts at column `first`.
    fn tile<S: Simd, const M: usize, const N: usize>(
        &mut self,
        simd: S,
        left: Self::Left<M>,
        first: usize,
        col: usize,
    ) -> Sums<T, S, M, N>;
}

/// Fills `c` with the largest tiles that the registers hold. Eight sums or more hide the latency of a multiply-add.
#[inline(always)]
pub fn cover<T: Real, S: Simd>(simd: S, product: &mut impl Product<T>, c: &mut RowsMut<'_, T>, write: Write) {
    let has_32_registers = has_32_registers::<T>(lanes::<T, S>());
    let mut col = 0;
    while col < c.width {
        col = match (c.width - col).div_ceil(lanes::<T, S>()) {
            4.. if has_32_registers => block::<T, S, 6, 4>(simd, product, c, write, col),
            4.. if c.starts.len() <= 2 => block::<T, S, 2, 4>(simd, product, c, write, col),
            3 if has_32_registers => block::<T, S, 8, 3>(simd, product, c, write, col),
            2.. if has_32_registers => block::<T, S, 8, 2>(simd, product, c, write, col),
            2.. => block::<T, S, 6, 2>(simd, product, c, write, col),
            _ => block::<T, S, 8, 1>(simd, product, c, write, col),
        };
    }
}

/// Every row, in tiles of up to `M` rows by `N` vectors, for one block of columns from `first` on. Returns its end.
#[inline(never)]
pub fn block<T: Real, S: Simd, const M: usize, const N: usize>(
    simd: S,
    product: &mut impl Product<T>,
    c: &mut RowsMut<'_, T>,
    write: Write,
    first: usize,
) -> usize {
    let len = N * lanes::<T, S>();
    let fitting = (BLOCK_BYTES / (len * size_of::<T>())) >> product.depth().next_power_of_two().ilog2();
    let end = first + len * fitting.clamp(1, (c.width - first).div_ceil(lanes::<T, S>()) / N);
    simd.vectorize(
        #[inline(always)]
        || {
            let mut row = 0;
            while row < c.starts.len() {
                // Two tiles of four are faster than one of six and one of two.
                row += match c.starts.len() - row {
                    left if left >= M && (M, left) != (6, 8) => {
                        tiles::<T, S, M, N>(simd, product, c, write, row, first..end)
                    }
                    4.. if M > 4 => tiles::<T, S, 4, N>(simd, product, c, write, row, first..end),
                    2.. if M > 2 => tiles::<T, S, 2, N>(simd, product, c, write, row, first..end),
                    _ => tiles::<T, S, 1, N>(simd, product, c, write, row, first..end),
                };
            }
        },
    );
    end
}

/// A block's tiles of the `M` rows from `row` on. Returns `M`.
#[inline(always)]
#[allow(unsafe_code, clippy::needless_range_loop)]
fn tiles<T: Real, S: Simd, const M: usize, const N: usize>(
    simd: S,
    product: &mut impl Product<T>,
    c: &mut RowsMut<'_, T>,
    write: Write,
    row: usize,
    cols: Range<usize>,
) -> usize {
    let (lanes, left) = (lanes::<T, S>(), product.left::<M>(row));
    let (data, starts, width) = (&mut *c.data, &c.starts[row..row + M], c.width);
    let last_start = data.len().checked_sub(width);
    assert!(starts.iter().all(|&start| Some(start) <= last_start));
    let mut col = cols.start;
    while col < cols.end {
        if write == Write::Accumulate {
            for start in starts {
                for line in 0..(N * lanes * size_of::<T>()).div_ceil(CACHE_LINE) {
                    prefetch(data.as_ptr().wrapping_add(start + col).wrapping_byte_add(line * CACHE_LINE));
                }
            }
        }
        let mut sums = product.tile::<S, M, N>(simd, left, cols.start, col);
        if col + N * lanes > width {
            let mut spilled = [[[T::ZERO; MAX_LANES]; N]; M];
            for i in 0..M {
                for j in 0..N {
                    store::<T, S>(sums[i][j], &mut spilled[i][j]);
                }
            }
            put_edge(spilled.as_flattened(), lanes, starts, data, col..width, write);
            break;
        }
        for i in 0..M {
            // SAFETY: each start leaves room for `width` elements, and the tile ends within those.
            let to = unsafe { data.get_unchecked_mut(starts[i] + col..).get_unchecked_mut(..N * lanes) };
            for j in 0..N {
                if write == Write::Accumulate {
                    sums[i][j] += load(simd, &to[j * lanes..]);
                }
                store::<T, S>(sums[i][j], &mut to[j * lanes..]);
            }
        }
        col += N * lanes;
    }
    M
}

/// Writes a tile whose last vector reaches past the end of the rows.
#[inline(never)]
fn put_edge<T: Real>(
    vectors: &[[T; MAX_LANES]],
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
