//! Loops over dense rows. They are inlined into a `dispatch!`, which vectorises them.

use std::ops::Range;

use blocksparse_simd::prelude::*;
use blocksparse_simd::{AlignedVec, Real, dispatch, lanes, load, splat, store};

use crate::TILE_QUERIES;
use crate::ahead::Ahead;
use crate::chunk::Chunk;
use crate::products::{Rows, RowsMut, add_transposed};
use crate::schedule::Tile;
use crate::scores::Scores;

/// Multiplies each of `factors.len()` equal rows by its factor. A factor of 0 gives zeros, even for NaN.
#[inline(always)]
pub fn scale_rows<T: Real>(rows: &mut [T], factors: &[T]) {
    for (row, &factor) in rows.chunks_exact_mut((rows.len() / factors.len()).max(1)).zip(factors) {
        scale_row(row, factor);
    }
}

#[inline(always)]
fn scale_row<T: Real>(row: &mut [T], factor: T) {
    if factor == T::ZERO {
        row.fill(T::ZERO);
    } else if factor != T::ONE {
        row.iter_mut().for_each(|value| *value *= factor);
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
pub fn add<T: Real, S: Simd>(simd: S, sums: &mut [T], terms: &[T]) {
    let (terms, mut sums) =
        (terms[..sums.len()].chunks_exact(lanes::<T, S>()), sums.chunks_exact_mut(lanes::<T, S>()));
    let rest = terms.remainder();
    for (terms, sums) in terms.zip(&mut sums) {
        store::<T, S>(load(simd, sums) + load(simd, terms), sums);
    }
    sums.into_remainder().iter_mut().zip(rest).for_each(|(sum, &term)| *sum += term);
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

/// `to = from * factor`. A factor of 0 gives zeros, even for NaN.
#[inline(always)]
pub fn copy_scaled<T: Real, S: Simd>(simd: S, from: &[T], factor: T, to: &mut [T]) {
    if factor == T::ZERO {
        return to[..from.len()].fill(T::ZERO);
    }
    let (from, mut to) =
        (from.chunks_exact(lanes::<T, S>()), to[..from.len()].chunks_exact_mut(lanes::<T, S>()));
    let rest = from.remainder();
    for (from, to) in from.zip(&mut to) {
        store::<T, S>(load(simd, from) * factor, to);
    }
    to.into_remainder().iter_mut().zip(rest).for_each(|(to, &from)| *to = from * factor);
}

/// A tile's rows among those of its job.
pub struct TileTarget<'a, T> {
    data: &'a mut [T],
    starts: [usize; TILE_QUERIES],
    width: usize,
    room: &'a mut AlignedVec<T>,
}

impl<'a, T: Real> TileTarget<'a, T> {
    /// A tile of adjacent queries is the first to reach its rows, and clears them.
    pub fn new(tile: &Tile<'_>, data: &'a mut [T], width: usize, room: &'a mut AlignedVec<T>) -> Self {
        if let Some(places) = tile.adjacent_places() {
            data[places.start * width..places.end * width].fill(T::ZERO);
        }
        let mut starts = [0; TILE_QUERIES];
        tile.for_each_place(|lane, place| starts[lane] = place * width);
        Self { data, starts, width, room }
    }

    /// Adds each lane's sum of `rows`, weighted by its scores.
    pub fn add(&mut self, chunk: &Chunk, scores: &Scores<T>, rows: Rows<'_, T>, ahead: &mut Ahead) {
        let starts = &self.starts[chunk.lanes.clone()];
        add_transposed(
            scores.set,
            scores.by_lane(chunk),
            rows,
            RowsMut { data: self.data, starts, width: self.width },
            self.room,
            ahead,
        );
    }

    pub fn scale(&mut self, lanes: &Range<usize>, factors: &[T]) {
        dispatch!(_simd => for lane in lanes.clone() {
            scale_row(&mut self.data[self.starts[lane]..][..self.width], factors[lane]);
        });
    }
}
