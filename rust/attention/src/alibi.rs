//! ALiBi: a head's slope times the distance from query to key is taken off each score.

use blocksparse_simd::prelude::*;
use blocksparse_simd::{Real, Vector, dispatch, lanes, load, splat, store};

use crate::chunk::Chunk;
use crate::schedule::Tile;
use crate::scores::Scores;

pub fn subtract<T: Real>(slopes: &[T], tile: &Tile<'_>, chunk: &Chunk, scores: &mut Scores<T>) {
    dispatch!(scores.set, simd => subtract_with(simd, slopes, tile, chunk, scores));
}

#[inline(always)]
fn subtract_with<T: Real, S: Simd>(
    simd: S,
    slopes: &[T],
    tile: &Tile<'_>,
    chunk: &Chunk,
    scores: &mut Scores<T>,
) {
    for lane in chunk.lanes.clone().step_by(lanes::<T, S>()) {
        let head = |index: usize| tile.lane((lane + index).min(tile.len() - 1)).0;
        let slope = -Vector::<T, S>::from_fn(simd, |index| slopes[head(index)]);
        for (slots, rows) in chunk.pieces() {
            let mut ahead = ahead_of::<T, S>(simd, tile, lane, slots.start);
            for row in scores.rows(rows) {
                store::<T, S>(slope.mul_add(ahead.abs(), load(simd, &row[lane..])), &mut row[lane..]);
                ahead -= T::ONE;
            }
        }
    }
}

/// Adds to each lane's term of the gradient of its head's slope.
pub fn add_gradient<T: Real>(terms: &mut [T], tile: &Tile<'_>, chunk: &Chunk, grad_scores: &mut Scores<T>) {
    dispatch!(grad_scores.set, simd => add_gradient_with(simd, terms, tile, chunk, grad_scores));
}

#[inline(always)]
fn add_gradient_with<T: Real, S: Simd>(
    simd: S,
    terms: &mut [T],
    tile: &Tile<'_>,
    chunk: &Chunk,
    grad_scores: &mut Scores<T>,
) {
    for lane in chunk.lanes.clone().step_by(lanes::<T, S>()) {
        let mut sum = splat(simd, T::ZERO);
        for (slots, rows) in chunk.pieces() {
            let mut ahead = ahead_of::<T, S>(simd, tile, lane, slots.start);
            for row in grad_scores.rows(rows) {
                sum = ahead.abs().mul_add(load(simd, &row[lane..]), sum);
                ahead -= T::ONE;
            }
        }
        terms[lane..].iter_mut().zip(sum.as_slice()).for_each(|(term, &sum)| *term -= sum);
    }
}

/// The positions of a vector of lanes, less that of a key. The difference is taken in integers, so it is exact at
/// any offset.
#[inline(always)]
fn ahead_of<T: Real, S: Simd>(simd: S, tile: &Tile<'_>, lane: usize, slot: usize) -> Vector<T, S> {
    let first = tile.lane(lane).1 as i64 + tile.geometry.q_offset - tile.geometry.kv_offset - slot as i64;
    let steps = Vector::<T, S>::from_fn(simd, |index| T::from_f64(index as f64));
    steps * if tile.across_heads { T::ZERO } else { T::ONE } + T::from_f64(first as f64)
}
