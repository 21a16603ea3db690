//! Choosing each query's best blocks: those whose mean key has the largest product with the query.

mod best;
mod candidates;

use std::ops::Range;

use blocksparse_simd::memory::Grow;
use blocksparse_simd::{
    AlignedVec, Executor, InstructionSet, Matrix, MatrixMut, Real, Write, copy_matrix, dispatch, for_each,
};

use best::Best;
pub use candidates::{Candidates, fixed_blocks};

use crate::ahead::Ahead;
use crate::chunk::CHUNK_KEYS;
use crate::keys::{Fetcher, Reading, scaled};
use crate::products::{Rows, RowsMut, Strided, multiply};
use crate::rows::add;
use crate::schedule::take;
use crate::tokens::Segment;
use crate::{Error, Keys, TILE_QUERIES, Tensor};

/// Threads draw tiles in runs, about this many each.
const TURNS_PER_THREAD: usize = 16;

/// Fills `means`, `[batch, key head, candidate, width]`, at the candidates that `wanted`, `[batch, candidate]`, marks.
pub fn find_means<T: Real>(
    candidates: &Candidates,
    k: &Keys<'_, T>,
    wanted: &[u8],
    means: &mut [T],
    executor: &dyn Executor,
) {
    let ([_, heads, _, width], count) = (k.shape(), candidates.most());
    let planes = means.chunks_exact_mut((count * width).max(1)).enumerate();
    let state = || (Fetcher::new(), AlignedVec::default());
    for_each(executor, planes, state, |(fetcher, partial), (plane, means)| {
        let (batch, row) = (plane / heads, candidates.row(plane / heads));
        for (index, (block, mean)) in row.blocks.iter().zip(means.chunks_exact_mut(width)).enumerate() {
            if wanted[batch * count + index] == 0 {
                continue;
            }
            executor.stop_if_interrupted();
            mean.fill(T::ZERO);
            let mut total = 0;
            for run in row.runs_of(block) {
                for start in run.clone().step_by(CHUNK_KEYS) {
                    let slots = start..run.end.min(start + CHUNK_KEYS);
                    total += slots.len();
                    add_rows(
                        fetcher.fetch(k, [batch, plane % heads], &[slots], Reading::Elements),
                        mean,
                        partial,
                    );
                }
            }
            mean.iter_mut().for_each(|sum| *sum /= T::from_f64(total as f64));
        }
    });
}

/// The rows are summed apart first, which keeps the rounding error of a long block small.
fn add_rows<T: Real>(rows: Rows<'_, T>, sums: &mut [T], partial: &mut AlignedVec<T>) {
    let partial = partial.reuse(sums.len());
    partial.fill(T::ZERO);
    dispatch!(simd => {
        for &start in rows.starts {
            add(simd, partial, &rows.data[start..]);
        }
        add(simd, sums, partial);
    });
}

/// Fills `chosen`, `[batch, head, query, places]`, with each query's best blocks and then -1.
///
/// A product is computed in the same way whatever the query's neighbours, so that a sequence gets the same blocks
/// whole and token by token.
pub fn choose<T: Real>(
    candidates: &Candidates,
    q: &Tensor<'_, T>,
    means: &Tensor<'_, T>,
    places: usize,
    mut chosen: &mut [i64],
    executor: &dyn Executor,
) -> Result<(), Error> {
    let [batches, heads, queries, _] = q.shape;
    let mut tiles = Vec::new();
    for (batch, head) in (0..batches * heads).map(|plane| (plane / heads, plane % heads)) {
        let sequence = &candidates.row(batch).sequence;
        take(&mut chosen, sequence.padding() * places).fill(-1);
        assert!(sequence.queries == queries);
        for segment in sequence.segments() {
            for first in segment.queries.clone().step_by(TILE_QUERIES) {
                let part = Segment {
                    queries: first..segment.queries.end.min(first + TILE_QUERIES),
                    ..segment.clone()
                };
                let chosen = take(&mut chosen, part.queries.len() * places);
                tiles.add((batch, head, part, chosen, Ok(())));
            }
        }
    }
    let per_turn = tiles.len().div_ceil(TURNS_PER_THREAD * executor.threads()).max(1);
    for_each(executor, tiles.chunks_mut(per_turn), Chooser::new, |chooser, tiles| {
        for (batch, head, segment, chosen, outcome) in tiles {
            executor.stop_if_interrupted();
            let row = candidates.row(*batch);
            *outcome = row.eligible(candidates.fixed(), segment, &mut chooser.eligible).map(|blocks| {
                let means = means.plane(*batch, *head / (heads / means.shape[1])).slice_rows(blocks.clone());
                chooser.rank(q.plane(*batch, *head).slice_rows(segment.queries.clone()), means, places);
                chosen.fill(-1);
                for (lane, chosen) in chosen.chunks_exact_mut(places.max(1)).enumerate() {
                    for (place, index) in chosen.iter_mut().zip(chooser.best.of_lane(lane)) {
                        *place = row.blocks[blocks.start + index].number as i64;
                    }
                }
            });
        }
    });
    tiles.into_iter().try_for_each(|(.., outcome)| outcome)
}

struct Chooser<T> {
    set: InstructionSet,
    /// For each block of a tile's range, the lanes that may choose it.
    eligible: Vec<u64>,
    transposed: AlignedVec<T>,
    scores: AlignedVec<T>,
    best: Best<T>,
}

impl<T: Real> Chooser<T> {
    fn new() -> Self {
        let (set, [transposed, scores]) = (InstructionSet::current(), Default::default());
        Self { set, eligible: Vec::new(), transposed, scores, best: Best::default() }
    }

    /// `means` must be row-major.
    fn rank(&mut self, queries: Matrix<'_, T>, means: Matrix<'_, T>, places: usize) {
        let ([len, width], blocks) = (queries.shape(), means.shape()[0]);
        let lanes = len.next_multiple_of(self.set.lanes::<T>());
        let transposed = self.transposed.reuse(width * lanes);
        if len < lanes {
            transposed.fill(T::ZERO);
        }
        dispatch!(self.set, simd => copy_matrix(simd, queries.transposed(), MatrixMut::new(transposed, [width, len], lanes)));
        let (scores, means) =
            (self.scores.reuse(blocks * lanes), means.as_slice().expect("the means are row-major"));
        let [of_means, of_scores] = &mut [[0; CHUNK_KEYS]; 2];
        for first in (0..blocks).step_by(CHUNK_KEYS) {
            let rows = first..blocks.min(first + CHUNK_KEYS);
            let rows = std::slice::from_ref(&rows);
            let left = Rows { data: means, starts: scaled(rows, width, of_means) };
            let target = RowsMut { data: scores, starts: scaled(rows, lanes, of_scores), width: lanes };
            multiply(
                self.set,
                left,
                Strided { data: transposed, count: width, stride: lanes },
                target,
                Write::Overwrite,
                &mut Ahead::default(),
            );
        }
        self.best.find(self.set, scores, len, &self.eligible, places);
    }
}

/// For the torch kernel: which of `queries` may choose which candidate, as `[query, candidate]`.
pub fn paint_eligible(
    candidates: &Candidates,
    batch: usize,
    queries: Range<usize>,
    table: &mut [u8],
) -> Result<(), Error> {
    let (row, count, mut eligible) = (candidates.row(batch), candidates.most(), Vec::new());
    table.fill(0);
    let mut first = queries.start.max(row.sequence.padding());
    while first < queries.end {
        let mut segment = row.sequence.segment(first);
        segment.queries.end = segment.queries.end.min(queries.end).min(first + TILE_QUERIES);
        let blocks = row.eligible(candidates.fixed(), &segment, &mut eligible)?;
        for (lane, query) in segment.queries.clone().enumerate() {
            let flags = &mut table[(query - queries.start) * count..][blocks.clone()];
            flags.iter_mut().zip(&eligible).for_each(|(flag, lanes)| *flag = (lanes >> lane & 1) as u8);
        }
        first = segment.queries.end;
    }
    Ok(())
}
