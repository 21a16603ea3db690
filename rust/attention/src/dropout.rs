//! Dropout whose choices are a hash of (seed, row, key), so that backward needs no saved mask and the result does
//! not depend on tiles or threads. `_attention/dropout.py` computes the same hash in torch.

use blocksparse_simd::{Real, dispatch};

use crate::TILE_QUERIES;
use crate::chunk::Chunk;
use crate::schedule::Tile;
use crate::scores::Scores;

#[derive(Clone, Copy, Debug)]
pub struct Dropout {
    pub probability: f64,
    /// One for rows and one for keys.
    pub seeds: [u32; 2],
}

/// A bijection in which every input bit reaches every output bit. The factors are below 2^31, so that torch can
/// multiply by them in `int64` without overflow.
#[inline(always)]
fn mix(mut x: u32) -> u32 {
    x = (x ^ (x >> 16)).wrapping_mul(0x21f0_aaad);
    x = (x ^ (x >> 15)).wrapping_mul(0x735a_2d97);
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
        let lanes = scores.whole_vectors(chunk);
        dispatch!(_simd => {
            let mut of_lanes = [0; TILE_QUERIES];
            for lane in lanes.clone() {
                of_lanes[lane] = hash(seeds[0], tile.rows.start + lane);
            }
            for (slot, row) in chunk.slots().zip(scores.rows(0..chunk.len)) {
                let of_key = hash(seeds[1], slot);
                for (score, &of_lane) in row[lanes.clone()].iter_mut().zip(&of_lanes[lanes.clone()]) {
                    *score *= if mix(of_lane ^ of_key) >> 1 < threshold { T::ZERO } else { gain };
                }
            }
        });
    }
}
