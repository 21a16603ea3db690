//! A chunk's scores, a row for each key and a lane for each query, and the vector passes over them.

use std::ops::Range;

use blocksparse_simd::prelude::*;
use blocksparse_simd::{
    AlignedVec, InstructionSet, Matrix, Real, Vector, Write, dispatch, lanes, load, splat, store,
};

use crate::chunk::{CHUNK_KEYS, Chunk};
use crate::exp::exp;
use crate::keys::scaled;
use crate::products::{self, Rows, RowsMut, Strided};
use crate::span::lane_mask;
use crate::{Normalize, TILE_QUERIES};

/// A number for each lane of a tile.
pub type PerLane<T> = [T; TILE_QUERIES];

/// A softmax's shift follows the largest score only once that is this far ahead. Weights then stay below e^4, and
/// the sums made so far are seldom rescaled.
const SLACK: f64 = 4.0;

/// The passes work on whole vectors. Lanes past the tile's last hold arbitrary numbers, which nothing reads back.
pub struct Scores<T> {
    data: AlignedVec<T>,
    stride: usize,
    /// Where each row starts.
    starts: [usize; CHUNK_KEYS],
    pub set: InstructionSet,
    /// Lanes in a vector.
    pub vector: usize,
}

impl<T: Real> Scores<T> {
    pub fn new() -> Self {
        let set = InstructionSet::current();
        Self {
            data: AlignedVec::default(),
            stride: 0,
            starts: [0; CHUNK_KEYS],
            set,
            vector: set.lanes::<T>(),
        }
    }

    pub fn start_tile(&mut self, tile_lanes: usize) {
        // An odd number of cache lines from row to row spreads a column over all the sets of the cache.
        let (width, line) = (tile_lanes.next_multiple_of(self.vector), 64 / size_of::<T>());
        self.set_stride(if width.is_multiple_of(4 * line) { width + line } else { width });
    }

    /// Packs rows of a few lanes, a power of two, without gaps, so that a vector holds several keys. Of the passes,
    /// only `mask` and `softmax` can then be used.
    pub fn start_packed_tile(&mut self, lanes: usize) {
        self.set_stride(lanes);
    }

    fn set_stride(&mut self, stride: usize) {
        if self.stride != stride {
            self.stride = stride;
            scaled(std::slice::from_ref(&(0..CHUNK_KEYS)), stride, &mut self.starts);
            self.data.reuse(CHUNK_KEYS * stride + self.vector);
        }
    }

    #[inline(always)]
    pub fn whole_vectors(&self, chunk: &Chunk) -> Range<usize> {
        chunk.lanes.start..(chunk.lanes.end + self.vector - 1) & !(self.vector - 1)
    }

    /// The chunk's rows and lanes.
    pub fn matrix(&self, chunk: &Chunk) -> Matrix<'_, T> {
        Matrix::new(&self.data[chunk.lanes.start..], [chunk.len, chunk.lanes.len()], [self.stride, 1])
    }

    /// The same, as the left operand of a product.
    pub fn by_key(&self, chunk: &Chunk) -> Rows<'_, T> {
        Rows { data: &self.data[chunk.lanes.start..], starts: &self.starts[..chunk.len] }
    }

    /// Likewise, to be transposed.
    pub fn by_lane(&self, chunk: &Chunk) -> Strided<'_, T> {
        Strided { data: &self.data[chunk.lanes.start..], count: chunk.len, stride: self.stride }
    }

    /// Fills the chunk's rows with the products of `keys` and the columns of `transposed`, one for each lane.
    pub fn multiply(&mut self, chunk: &Chunk, keys: Rows<'_, T>, transposed: Strided<'_, T>) {
        let lanes = self.whole_vectors(chunk);
        let target = RowsMut {
            data: &mut self.data[lanes.start..],
            starts: &self.starts[..chunk.len],
            width: lanes.len(),
        };
        let right = Strided { data: transposed.data.get(lanes.start..).unwrap_or_default(), ..transposed };
        products::multiply(self.set, keys, right, target, Write::Overwrite);
    }

    /// Likewise with a few `rows`.
    pub fn dot(&mut self, keys: Rows<'_, T>, rows: Strided<'_, T>) {
        products::dots(self.set, keys, rows, &mut self.data, self.stride);
    }

    #[inline(always)]
    pub fn rows(&mut self, rows: Range<usize>) -> impl Iterator<Item = &mut [T]> {
        // Unlike `chunks_exact_mut`, this needs no division.
        let (mut rest, stride) =
            (&mut self.data[rows.start * self.stride..rows.end * self.stride], self.stride);
        std::iter::from_fn(move || rest.split_off_mut(..stride))
    }

    /// Sets the entries that their lane does not see to `value`.
    pub fn mask(&mut self, chunk: &Chunk, value: T) {
        if !chunk.masks.is_empty() {
            dispatch!(self.set, simd => self.mask_with(simd, chunk, value));
        }
    }

    #[inline(always)]
    fn mask_with<S: Simd>(&mut self, simd: S, chunk: &Chunk, value: T) {
        let (all, vector) = (lane_mask(chunk.lanes.clone()), lane_mask(0..lanes::<T, S>()));
        for span in &chunk.masks {
            let mut hidden = all & !span.lanes;
            while hidden != 0 {
                let lane = hidden.trailing_zeros() as usize & !(lanes::<T, S>() - 1);
                let hides =
                    <Vector<T, S> as SimdBase<S>>::Mask::from_bitmask(simd, (hidden >> lane) & vector);
                for row in span.keys.clone() {
                    let scores = &mut self.data[row * self.stride + lane..];
                    store::<T, S>(hides.select(splat(simd, value), load(simd, scores)), scores);
                }
                hidden &= !(vector << lane);
            }
        }
    }

    /// One step of the online softmax: scores become `exp(score - shift)` and are added to `total`. Returns the
    /// factors by which earlier sums must shrink, if any lane's shift has moved.
    pub fn softmax(
        &mut self,
        chunk: &Chunk,
        shift: &mut PerLane<T>,
        total: &mut PerLane<T>,
    ) -> Option<PerLane<T>> {
        if self.stride < self.vector {
            dispatch!(self.set, simd => self.packed_softmax(simd, chunk, shift, total))
        } else {
            dispatch!(self.set, simd => self.softmax_with(simd, chunk, shift, total))
        }
    }

    /// Element `i` of every vector belongs to lane `i % stride`.
    #[inline(always)]
    fn packed_softmax<S: Simd>(
        &mut self,
        simd: S,
        chunk: &Chunk,
        shifts: &mut PerLane<T>,
        totals: &mut PerLane<T>,
    ) -> Option<PerLane<T>> {
        let (vector, stride, len) = (lanes::<T, S>(), self.stride, chunk.len * self.stride);
        store::<T, S>(splat(simd, T::neg_infinity()), &mut self.data[len..]);
        let scores = &mut self.data[..len.next_multiple_of(vector)];
        let mut largest = splat(simd, T::neg_infinity());
        for scores in scores.chunks_exact(vector) {
            largest = largest.max(load(simd, scores));
        }
        let (mut shift, mut factors) =
            (Vector::<T, S>::from_fn(simd, |index| shifts[index & (stride - 1)]), None);
        if largest.simd_gt(shift + T::from_f64(SLACK)).any_true() {
            for (index, &score) in largest.as_slice().iter().enumerate() {
                shifts[index & (stride - 1)] = shifts[index & (stride - 1)].max(score);
            }
            let moved = Vector::<T, S>::from_fn(simd, |index| shifts[index & (stride - 1)]);
            let factors = factors.insert([T::ONE; TILE_QUERIES]);
            store::<T, S>(exp::<T, S>(shift - moved), factors);
            totals[..stride].iter_mut().zip(factors).for_each(|(total, factor)| *total *= *factor);
            shift = moved;
        }
        let mut sum = splat(simd, T::ZERO);
        for scores in scores.chunks_exact_mut(vector) {
            let weight = exp::<T, S>(load(simd, scores) - shift);
            store::<T, S>(weight, scores);
            sum += weight;
        }
        for (lane, total) in totals[..stride].iter_mut().enumerate() {
            *total += sum.as_slice()[lane..].iter().step_by(stride).copied().sum::<T>();
        }
        factors
    }

    #[inline(always)]
    fn softmax_with<S: Simd>(
        &mut self,
        simd: S,
        chunk: &Chunk,
        shifts: &mut PerLane<T>,
        totals: &mut PerLane<T>,
    ) -> Option<PerLane<T>> {
        let mut factors = None;
        for lane in chunk.lanes.clone().step_by(lanes::<T, S>()) {
            let (mut shift, mut total) = (load(simd, &shifts[lane..]), load(simd, &totals[lane..]));
            // Two maxima in turn hide each other's latency. A NaN that `max` drops still reaches the total.
            let mut largest = [shift; 2];
            for row in self.rows(0..chunk.len) {
                largest = [largest[1], largest[0].max(load(simd, &row[lane..]))];
            }
            let largest = largest[0].max(largest[1]);
            let moves = largest.simd_gt(shift + T::from_f64(SLACK));
            if moves.any_true() {
                let moved = moves.select(largest, shift);
                let factor = exp::<T, S>(shift - moved);
                (shift, total) = (moved, total * factor);
                store::<T, S>(factor, &mut factors.get_or_insert([T::ONE; TILE_QUERIES])[lane..]);
                store::<T, S>(shift, &mut shifts[lane..]);
            }
            let mut sum = splat(simd, T::ZERO);
            for row in self.rows(0..chunk.len) {
                let weight = exp::<T, S>(load(simd, &row[lane..]) - shift);
                store::<T, S>(weight, &mut row[lane..]);
                sum += weight;
            }
            store::<T, S>(total + sum, &mut totals[lane..]);
        }
        factors
    }

    pub fn add_magnitudes(&mut self, chunk: &Chunk, totals: &mut PerLane<T>) {
        dispatch!(self.set, simd => self.add_magnitudes_with(simd, chunk, totals));
    }

    #[inline(always)]
    fn add_magnitudes_with<S: Simd>(&mut self, simd: S, chunk: &Chunk, totals: &mut PerLane<T>) {
        for lane in chunk.lanes.clone().step_by(lanes::<T, S>()) {
            let mut sum = splat(simd, T::ZERO);
            for row in self.rows(0..chunk.len) {
                sum += load(simd, &row[lane..]).abs();
            }
            store::<T, S>(load(simd, &totals[lane..]) + sum, &mut totals[lane..]);
        }
    }

    /// Turns these scores into weights (not yet divided by the total), and `grads`, the gradients of those weights,
    /// into the gradients of the scores. `pull` is minus the gradient of the total.
    pub fn differentiate(
        &mut self,
        grads: &mut Self,
        chunk: &Chunk,
        normalize: Normalize,
        shift: &PerLane<T>,
        pull: &PerLane<T>,
    ) {
        match normalize {
            Normalize::Softmax => {
                dispatch!(self.set, simd => self.differentiate_softmax(simd, grads, chunk, shift, pull))
            }
            Normalize::L1 => dispatch!(self.set, simd => self.differentiate_l1(simd, grads, chunk, pull)),
            Normalize::None => {}
        }
    }

    #[inline(always)]
    fn differentiate_softmax<S: Simd>(
        &mut self,
        simd: S,
        grads: &mut Self,
        chunk: &Chunk,
        shifts: &PerLane<T>,
        pulls: &PerLane<T>,
    ) {
        for lane in chunk.lanes.clone().step_by(lanes::<T, S>()) {
            let (shift, pull) = (load(simd, &shifts[lane..]), load(simd, &pulls[lane..]));
            for (row, grad) in self.rows(0..chunk.len).zip(grads.rows(0..chunk.len)) {
                let weight = exp::<T, S>(load(simd, &row[lane..]) - shift);
                store::<T, S>(weight, &mut row[lane..]);
                store::<T, S>(weight * (load(simd, &grad[lane..]) - pull), &mut grad[lane..]);
            }
        }
    }

    #[inline(always)]
    fn differentiate_l1<S: Simd>(&mut self, simd: S, grads: &mut Self, chunk: &Chunk, pulls: &PerLane<T>) {
        let zero = splat(simd, T::ZERO);
        for lane in chunk.lanes.clone().step_by(lanes::<T, S>()) {
            let pull = load(simd, &pulls[lane..]);
            for (row, grad) in self.rows(0..chunk.len).zip(grads.rows(0..chunk.len)) {
                let score = load(simd, &row[lane..]);
                let signed = score.simd_gt(zero).select(pull, score.simd_lt(zero).select(-pull, zero));
                store::<T, S>(load(simd, &grad[lane..]) - signed, &mut grad[lane..]);
            }
        }
    }
}
