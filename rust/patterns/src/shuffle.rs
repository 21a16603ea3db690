//! The generator behind the `random` rule. It is part of the file format and must never change.
//!
//! Row `r` has a permutation of the columns `0..=r`, and its first `per_row` places are on. So the columns
//! are distinct, and one tile can be tested without drawing the others, however many they are.
//!
//! The permutation is a swap-or-not shuffle. A round pairs each `x` with `pivot - x` modulo `r + 1` and tosses
//! one coin a pair to swap them. A round undoes itself, so the rounds in reverse are the inverse.

/// A round sends a column to a uniform place half of the time, so one in 2^24 is never moved.
const ROUNDS: usize = 24;

pub struct Shuffle {
    last: u64,
    /// The key of the coin and the pivot, which is at most `last`.
    rounds: [(u64, u64); ROUNDS],
}

/// One step of SplitMix64 from the state `x`.
fn mix(x: u64) -> u64 {
    let x = x.wrapping_add(0x9E37_79B9_7F4A_7C15);
    let x = (x ^ (x >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let x = (x ^ (x >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    x ^ (x >> 31)
}

impl Shuffle {
    pub fn new(seed: u64, row: u64) -> Self {
        let mut key = mix(seed) ^ row;
        let rounds = std::array::from_fn(|_| {
            key = mix(key);
            (key, ((u128::from(key) * (u128::from(row) + 1)) >> 64) as u64)
        });
        Self { last: row, rounds }
    }

    pub fn column_at(&self, place: u64) -> u64 {
        self.rounds.iter().fold(place, |x, round| self.swap(x, round))
    }

    pub fn place_of(&self, column: u64) -> u64 {
        self.rounds.iter().rev().fold(column, |x, round| self.swap(x, round))
    }

    fn swap(&self, x: u64, &(key, pivot): &(u64, u64)) -> u64 {
        let partner = if x <= pivot { pivot - x } else { self.last - (x - pivot - 1) };
        std::hint::select_unpredictable(mix(key ^ x.max(partner)) & 1 == 1, partner, x)
    }
}
