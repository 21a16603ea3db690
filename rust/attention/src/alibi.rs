//! ALiBi: a head's slope times the distance from query to key is taken off each score.

use blocksparse_simd::prelude::*;
use blocksparse_simd::{Real, Vector, dispatch, lanes, load, splat, store};

use crate::chunk::{CHUNK_KEYS, Chunk};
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
    let behind = keys_behind::<T>(tile, chunk);
    for lane in chunk.lanes.clone().step_by(lanes::<T, S>()) {
        let head = |index: usize| tile.lane((lane + index).min(tile.len() - 1)).0;
        let slope = -Vector::<T, S>::from_fn(simd, |index| slopes[head(index)]);
        let ahead = queries_ahead::<T, S>(simd, tile, lane);
        for (row, &behind) in scores.rows(0..chunk.len).zip(&behind) {
            store::<T, S>(slope.mul_add((ahead + behind).abs(), load(simd, &row[lane..])), &mut row[lane..]);
        }
    }
}

/// Adds to each query's term of the gradient of its head's slope. `terms` has the job's rows.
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
    let behind = keys_behind::<T>(tile, chunk);
    for lane in chunk.lanes.clone().step_by(lanes::<T, S>()) {
        let (mut sum, ahead) = (splat(simd, T::ZERO), queries_ahead::<T, S>(simd, tile, lane));
        for (row, &behind) in grad_scores.rows(0..chunk.len).zip(&behind) {
            sum = (ahead + behind).abs().mul_add(load(simd, &row[lane..]), sum);
        }
        (lane..tile.len()).zip(sum.as_slice()).for_each(|(lane, &sum)| terms[tile.place(lane)] -= sum);
    }
}

/// The position of the tile's first query less that of each key. The difference is taken in integers, so it is exact
/// at any offset.
#[inline(always)]
fn keys_behind<T: Real>(tile: &Tile<'_>, chunk: &Chunk) -> [T; CHUNK_KEYS] {
    let (mut behind, first) = ([T::ZERO; CHUNK_KEYS], tile.queries.get(0) as i64 + tile.sequence.q_offset);
    for (behind, slot) in behind.iter_mut().zip(chunk.slots()) {
        *behind = T::from_f64((first - tile.sequence.position(slot)) as f64);
    }
    behind
}

/// The positions of a vector of lanes, less that of the first query.
#[inline(always)]
fn queries_ahead<T: Real, S: Simd>(simd: S, tile: &Tile<'_>, lane: usize) -> Vector<T, S> {
    let query = |index: usize| tile.lane((lane + index).min(tile.len() - 1)).1;
    Vector::<T, S>::from_fn(simd, |index| T::from_f64((query(index) - tile.queries.get(0)) as f64))
}
