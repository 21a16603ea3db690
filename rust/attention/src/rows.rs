//! Loops over dense rows. They are inlined into a `dispatch!`, which vectorises them.

use blocksparse_simd::prelude::*;
use blocksparse_simd::{AlignedVec, Real, dispatch, lanes, load, splat, store};

use crate::schedule::Tile;

/// Multiplies each of `factors.len()` equal rows by its factor. A factor of 0 gives zeros, even for NaN.
#[inline(always)]
pub fn scale_rows<T: Real>(rows: &mut [T], factors: &[T]) {
    for (row, &factor) in rows.chunks_exact_mut((rows.len() / factors.len()).max(1)).zip(factors) {
        if factor == T::ZERO {
            row.fill(T::ZERO);
        } else if factor != T::ONE {
            row.iter_mut().for_each(|value| *value *= factor);
        }
    }
}

/// A true division, so that a mean of equal values is that value. A total of 0 gives zeros.
#[inline(always)]
pub fn divide_rows<T: Real>(rows: &mut [T], totals: &[T]) {
    for (row, &total) in rows.chunks_exact_mut((rows.len() / totals.len()).max(1)).zip(totals) {
        if total == T::ZERO {
            row.fill(T::ZERO);
        } else if total != T::ONE {
            row.iter_mut().for_each(|value| *value /= total);
        }
    }
}

#[inline(always)]
pub fn add<T: Real>(sums: &mut [T], terms: &[T]) {
    sums.iter_mut().zip(terms).for_each(|(sum, &term)| *sum += term);
}

#[inline(always)]
pub fn dot<T: Real, S: Simd>(simd: S, a: &[T], b: &[T]) -> T {
    let (a, b) = (a.chunks_exact(lanes::<T, S>()), b.chunks_exact(lanes::<T, S>()));
    let rest: T = a.remainder().iter().zip(b.remainder()).map(|(&x, &y)| x * y).sum();
    let mut sum = splat(simd, T::ZERO);
    for (x, y) in a.zip(b) {
        sum = load(simd, x).mul_add(load(simd, y), sum);
    }
    sum.reduce_sum() + rest
}

/// Unlike `copy_from_slice`, this makes no call for a short row.
#[inline(always)]
pub fn copy<T: Real, S: Simd>(simd: S, from: &[T], to: &mut [T]) {
    let (from, mut to) =
        (from.chunks_exact(lanes::<T, S>()), to[..from.len()].chunks_exact_mut(lanes::<T, S>()));
    let rest = from.remainder();
    for (from, to) in from.zip(&mut to) {
        store::<T, S>(load(simd, from), to);
    }
    if !rest.is_empty() {
        to.into_remainder().copy_from_slice(rest);
    }
}

/// Lets `add_to` add to a tile's rows among those of its job, which it gets in the order of the lanes. A tile of
/// adjacent queries is the first to reach them, and starts from zeros.
pub fn with_rows<T: Real>(
    tile: &Tile<'_>,
    rows: &mut [T],
    width: usize,
    buffer: &mut AlignedVec<T>,
    add_to: impl FnOnce(&mut [T]),
) {
    if let Some(places) = tile.adjacent_places() {
        let rows = &mut rows[places.start * width..places.end * width];
        rows.fill(T::ZERO);
        return add_to(rows);
    }
    let gathered = buffer.reuse(tile.len() * width);
    dispatch!(simd => for lane in 0..tile.len() {
        copy(simd, &rows[tile.place(lane) * width..][..width], &mut gathered[lane * width..]);
    });
    add_to(gathered);
    dispatch!(simd => for lane in 0..tile.len() {
        copy(simd, &gathered[lane * width..][..width], &mut rows[tile.place(lane) * width..]);
    });
}
