//! The rows with the largest scores in each lane. Ties go to the earlier row. NaN counts as the largest score, so
//! that it shows in the result as it would in dense attention.

use blocksparse_simd::memory::Grow;
use blocksparse_simd::prelude::*;
use blocksparse_simd::{
    AlignedVec, InstructionSet, Real, Vector, dispatch, lanes, load, splat, store_selected,
};

use crate::span::lane_mask;

/// Up to this many places, every lane keeps a sorted list that vectors insert into. For more, selecting is faster.
const SORTED_PLACES: usize = 32;

/// The sorted lists hold a row's number as a float, which is exact up to here.
const EXACT_ROWS: usize = 1 << 24;

pub struct Best<T> {
    /// `[lane, place]`, and `usize::MAX` where a lane has too few rows.
    rows: Vec<usize>,
    places: usize,
    lists: AlignedVec<T>,
    ranked: Vec<(T, usize)>,
}

impl<T> Default for Best<T> {
    fn default() -> Self {
        Self { rows: Vec::new(), places: 0, lists: AlignedVec::default(), ranked: Vec::new() }
    }
}

impl<T: Real> Best<T> {
    /// `scores` has a row of `len` lanes, padded to whole vectors, for each mask in `eligible`.
    pub fn find(&mut self, set: InstructionSet, scores: &[T], len: usize, eligible: &[u64], places: usize) {
        self.places = places.min(eligible.len());
        self.rows.clear();
        if self.places == 0 {
            return;
        }
        self.rows.make_room(len * self.places);
        if self.places <= SORTED_PLACES && eligible.len() <= EXACT_ROWS {
            dispatch!(set, simd => self.insert(simd, scores, len, eligible));
        } else {
            self.select(scores, len, eligible);
        }
    }

    pub fn of_lane(&self, lane: usize) -> impl Iterator<Item = usize> {
        self.rows[lane * self.places..][..self.places].iter().copied().take_while(|&row| row != usize::MAX)
    }

    #[inline(always)]
    fn insert<S: Simd>(&mut self, simd: S, scores: &[T], len: usize, eligible: &[u64]) {
        let (vector, stride) = (lanes::<T, S>(), scores.len() / eligible.len());
        let (none, least) = (splat(simd, T::neg_infinity()), splat(simd, T::min_value()));
        // For each place, a vector of scores and then a vector of their rows.
        let lists = self.lists.reuse(2 * self.places * vector);
        for first in (0..len).step_by(vector) {
            lists.fill(T::neg_infinity());
            let mut worst = none;
            for (row, &mask) in eligible.iter().enumerate() {
                let score = load(simd, &scores[row * stride + first..]);
                let score = score.simd_eq(score).select(score.max(least), splat(simd, T::infinity()));
                let mask = mask >> first & lane_mask(0..vector);
                let score = <Vector<T, S> as SimdBase<S>>::Mask::from_bitmask(simd, mask).select(score, none);
                if !score.simd_gt(worst).any_true() {
                    continue;
                }
                let mut carried = [score, splat(simd, T::from_f64(row as f64))];
                for place in lists.chunks_exact_mut(2 * vector) {
                    let held = [load(simd, place), load(simd, &place[vector..])];
                    let moves = score.simd_gt(held[0]);
                    worst = moves.select(carried[0], held[0]);
                    store_selected::<T, S>(worst, place);
                    store_selected::<T, S>(moves.select(carried[1], held[1]), &mut place[vector..]);
                    carried = [moves.select(held[0], carried[0]), moves.select(held[1], carried[1])];
                }
            }
            for lane in 0..vector.min(len - first) {
                let rows = lists.chunks_exact(2 * vector).map(|place| place[vector + lane]);
                self.rows
                    .extend(rows.map(|row| if row < T::ZERO { usize::MAX } else { row.as_f64() as usize }));
            }
        }
    }

    fn select(&mut self, scores: &[T], len: usize, eligible: &[u64]) {
        let stride = scores.len() / eligible.len();
        let order = |a: &(T, usize), b: &(T, usize)| {
            b.0.partial_cmp(&a.0).unwrap_or(std::cmp::Ordering::Equal).then(a.1.cmp(&b.1))
        };
        for lane in 0..len {
            self.ranked.clear();
            self.ranked.add_all((0..eligible.len()).filter(|&row| eligible[row] >> lane & 1 == 1).map(
                |row| {
                    let score = scores[row * stride + lane];
                    (if score.is_nan() { T::infinity() } else { score.max(T::min_value()) }, row)
                },
            ));
            if self.ranked.len() > self.places {
                self.ranked.select_nth_unstable_by(self.places, order);
            }
            let rows = self.ranked.iter().map(|&(_, row)| row).chain(std::iter::repeat(usize::MAX));
            self.rows.extend(rows.take(self.places));
        }
    }
}
