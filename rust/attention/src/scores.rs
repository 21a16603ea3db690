//! A chunk's scores, a row for each key and a lane for each query, and the vector passes over them.

use std::ops::Range;

use blocksparse_simd::prelude::*;
use blocksparse_simd::{
    AlignedVec, InstructionSet, Matrix, Real, Vector, Write, dispatch, lanes, load, splat, store,
    store_selected,
};

use crate::ahead::Ahead;
use crate::chunk::{CHUNK_KEYS, Chunk};
use crate::dots::dots;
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

/// A tile's lanes as the right operand of a product, in the form that suits their number.
pub enum Right<'a, T> {
    Rows(Strided<'a, T>),
    Paired(&'a [T]),
    Columns(Strided<'a, T>),
}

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
        self.set_stride(products::spread::<T>(tile_lanes.next_multiple_of(self.vector)));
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

    /// Fills the chunk's rows with the products of `keys` and each lane.
    pub fn multiply(&mut self, chunk: &Chunk, keys: Rows<'_, T>, right: Right<'_, T>, ahead: &mut Ahead) {
        let (set, lanes) = (self.set, self.whole_vectors(chunk));
        let (data, starts) = (&mut self.data[lanes.start..], &self.starts[..chunk.len]);
        let target = RowsMut { data, starts, width: lanes.len() };
        match right {
            Right::Rows(rows) => dots(set, keys, rows, target.data, self.stride),
            Right::Paired(columns) => products::multiply_paired(set, keys, columns, target),
            Right::Columns(columns) => {
                let data = columns.data.get(lanes.start..).unwrap_or_default();
                products::multiply(set, keys, Strided { data, ..columns }, target, Write::Overwrite, ahead);
            }
        }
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
        if chunk.hidden != 0 {
            dispatch!(self.set, simd => self.mask_with(simd, chunk, value));
        }
    }

    #[inline(always)]
    fn mask_with<S: Simd>(&mut self, simd: S, chunk: &Chunk, value: T) {
        let (all, vector, stride) =
            (lane_mask(chunk.lanes.clone()), lane_mask(0..lanes::<T, S>()), self.stride);
        let (data, value) = (&mut *self.data, splat(simd, value));
        for lane in
            chunk.lanes.clone().step_by(lanes::<T, S>()).filter(|lane| chunk.hidden >> lane & vector != 0)
        {
            for (row, seers) in chunk.seers[..chunk.len].iter().enumerate() {
                let hidden = (all & !seers) >> lane & vector;
                if hidden != 0 {
                    let hides = <Vector<T, S> as SimdBase<S>>::Mask::from_bitmask(simd, hidden);
                    let scores = &mut data[row * stride + lane..];
                    store_selected::<T, S>(hides.select(value, load(simd, scores)), scores);
                }
            }
        }
    }

    /// One step of the online softmax: scores become `exp(score - shift)` and are added to `total`. Returns
    /// whether any lane's shift has moved; `factors` then has those by which earlier sums must shrink.
    pub fn softmax(
        &mut self,
        chunk: &Chunk,
        shift: &mut PerLane<T>,
        total: &mut PerLane<T>,
        factors: &mut PerLane<T>,
    ) -> bool {
        if self.stride < self.vector {
            dispatch!(self.set, simd => self.packed_softmax(simd, chunk, shift, total, factors))
        } else {
            dispatch!(self.set, simd => self.softmax_with(simd, chunk, shift, total, factors))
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
        factors: &mut PerLane<T>,
    ) -> bool {
        let (vector, stride, len) = (lanes::<T, S>(), self.stride, chunk.len * self.stride);
        store::<T, S>(splat(simd, T::neg_infinity()), &mut self.data[len..]);
        let scores = &mut self.data[..len.next_multiple_of(vector)];
        let mut largest = splat(simd, T::neg_infinity());
        for scores in scores.chunks_exact(vector) {
            largest = largest.max(load(simd, scores));
        }
        let mut shift = Vector::<T, S>::from_fn(simd, |index| shifts[index & (stride - 1)]);
        let has_moved = largest.simd_gt(shift + T::from_f64(SLACK)).any_true();
        if has_moved {
            let largest = across_keys::<T, S>(
                largest,
                stride,
                #[inline(always)]
                |a, b| a.max(b),
            );
            shifts[..stride]
                .iter_mut()
                .zip(largest.as_slice())
                .for_each(|(shift, &score)| *shift = shift.max(score));
            let moved = Vector::<T, S>::from_fn(simd, |index| shifts[index & (stride - 1)]);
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
        let sum = across_keys::<T, S>(
            sum,
            stride,
            #[inline(always)]
            |a, b| a + b,
        );
        totals[..stride].iter_mut().zip(sum.as_slice()).for_each(|(total, &sum)| *total += sum);
        has_moved
    }

    #[inline(always)]
    fn softmax_with<S: Simd>(
        &mut self,
        simd: S,
        chunk: &Chunk,
        shifts: &mut PerLane<T>,
        totals: &mut PerLane<T>,
        factors: &mut PerLane<T>,
    ) -> bool {
        let mut has_moved = false;
        for lane in chunk.lanes.clone().step_by(lanes::<T, S>()) {
            let (mut shift, mut total) = (load(simd, &shifts[lane..]), load(simd, &totals[lane..]));
            // Two maxima in turn hide each other's latency. A NaN that `max` drops still reaches the total.
            let mut largest = [shift; 2];
            for row in self.rows(0..chunk.len) {
                largest = [largest[1], largest[0].max(load(simd, &row[lane..]))];
            }
            let largest = largest[0].max(largest[1]);
            let moves = largest.simd_gt(shift + T::from_f64(SLACK));
            store::<T, S>(splat(simd, T::ONE), &mut factors[lane..]);
            if moves.any_true() {
                has_moved = true;
                let moved = moves.select(largest, shift);
                let factor = exp::<T, S>(shift - moved);
                (shift, total) = (moved, total * factor);
                store::<T, S>(factor, &mut factors[lane..]);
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
        has_moved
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

/// Combines the elements of a packed vector that belong to one lane, into its first `stride` elements.
#[inline(always)]
fn across_keys<T: Real, S: Simd>(
    mut vector: Vector<T, S>,
    stride: usize,
    combine: impl Fn(Vector<T, S>, Vector<T, S>) -> Vector<T, S>,
) -> Vector<T, S> {
    // Interleaving a vector with itself sets its two halves side by side, and doubles each element.
    let rounds = lanes::<T, S>().ilog2() - stride.ilog2();
    for _ in 0..rounds {
        let (low, high) = vector.interleave(vector);
        vector = combine(low, high);
    }
    for _ in 0..rounds {
        vector = vector.deinterleave(vector).0;
    }
    vector
}
