//! Dropout whose choices are a hash of (seed, row, key), so that backward needs no saved mask and the result does
//! not depend on tiles or threads. `_attention/dropout.py` computes the same hash in torch.

use blocksparse_simd::prelude::*;
use blocksparse_simd::{Real, dispatch, lanes, load, splat, store};

use crate::chunk::{CHUNK_KEYS, Chunk};
use crate::schedule::Tile;
use crate::scores::Scores;

#[derive(Clone, Copy, Debug)]
pub struct Dropout {
    pub probability: f64,
    /// One for rows and one for keys.
    pub seeds: [u32; 2],
}

/// Below 2^31, so that torch can multiply by them in `int64` without overflow.
const FACTORS: [u32; 2] = [0x21f0_aaad, 0x735a_2d97];

/// A bijection in which every input bit reaches every output bit.
#[inline(always)]
fn mix(mut x: u32) -> u32 {
    x = (x ^ (x >> 16)).wrapping_mul(FACTORS[0]);
    x = (x ^ (x >> 15)).wrapping_mul(FACTORS[1]);
    x ^ (x >> 15)
}

#[inline(always)]
fn mix_vector<S: Simd>(mut x: S::u32s) -> S::u32s {
    x = (x ^ (x >> 16)) * FACTORS[0];
    x = (x ^ (x >> 15)) * FACTORS[1];
    x ^ (x >> 15)
}

#[inline(always)]
fn hash(seed: u32, index: usize) -> u32 {
    mix(mix(index as u32) ^ seed)
}

impl Dropout {
    /// Zeroes the dropped entries and scales up the others.
    pub(crate) fn apply<T: Real>(&self, tile: &Tile<'_>, chunk: &Chunk, scores: &mut Scores<T>) {
        let Self { probability, seeds } = *self;
        let threshold = (probability * f64::from(1u32 << 31)) as u32;
        let gain = T::from_f64(if probability < 1.0 { 1.0 / (1.0 - probability) } else { 0.0 });
        dispatch!(scores.set, simd => drop_with(simd, seeds, threshold, gain, tile, chunk, scores));
    }
}

#[inline(always)]
fn drop_with<T: Real, S: Simd>(
    simd: S,
    seeds: [u32; 2],
    threshold: u32,
    gain: T,
    tile: &Tile<'_>,
    chunk: &Chunk,
    scores: &mut Scores<T>,
) {
    let mut of_keys = [0; CHUNK_KEYS];
    of_keys.iter_mut().zip(chunk.slots()).for_each(|(of_key, slot)| *of_key = hash(seeds[1], slot));
    for lane in chunk.lanes.clone().step_by(lanes::<T, S>()) {
        // A double's lane is two words wide. Both get its hash, so that the comparison fills the lane.
        let row_of = |word: usize| {
            tile.first_row + tile.place((lane + word / (size_of::<T>() / 4)).min(tile.len() - 1))
        };
        let of_lanes = S::u32s::from_fn(simd, |word| hash(seeds[0], row_of(word)));
        for (row, &of_key) in scores.rows(0..chunk.len).zip(&of_keys) {
            let is_dropped = (mix_vector::<S>(of_lanes ^ of_key) >> 1).simd_lt(threshold);
            let factors = is_dropped.select(S::u32s::splat(simd, 0), T::to_words::<S>(splat(simd, gain)));
            store::<T, S>(load(simd, &row[lane..]) * T::from_words::<S>(factors), &mut row[lane..]);
        }
    }
}
