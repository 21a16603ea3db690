//! The forward pass: each tile streams its keys past its queries, with an online softmax.

use blocksparse_simd::{AlignedVec, Executor, MatrixMut, Real, Scratch, Write, dispatch, for_each, matmul};

use crate::chunk::Chunk;
use crate::rows::{divide_rows, scale_rows};
use crate::schedule::{self, Tile, take};
use crate::scorer::Scorer;
use crate::visible::Visibility;
use crate::{Normalize, Problem, Span, TILE_QUERIES};

/// Enough for a thread that starts late, or is slowed, to be covered by the others.
const PARTS_PER_THREAD: usize = 16;

const L1_EPSILON: f64 = 1e-6;

/// All are contiguous, with a row or a number for each `[batch, head, query]`, and are overwritten.
pub struct Outputs<'a, T> {
    pub out: &'a mut [T],
    /// What the softmax took off the scores. It is kept apart from the total, because their sum, the log-sum-exp,
    /// loses the total to rounding when the scores are huge.
    pub shift: &'a mut [T],
    /// What the weights were divided by; 0 for a query that sees nothing.
    pub total: &'a mut [T],
}

impl<'a, T> Outputs<'a, T> {
    fn take(&mut self, rows: usize, width: usize) -> Self {
        Self {
            out: take(&mut self.out, rows * width),
            shift: take(&mut self.shift, rows),
            total: take(&mut self.total, rows),
        }
    }
}

pub fn forward<T: Real>(problem: &Problem<'_, T>, mut outputs: Outputs<'_, T>, executor: &dyn Executor) {
    let width = problem.v.shape()[3];
    let visibility = Visibility::new(problem);
    let tiles = schedule::tiles(problem, executor.threads());
    let parts = schedule::parts(&tiles, executor, PARTS_PER_THREAD);
    let work = parts.into_iter().map(|part| (part, outputs.take(schedule::row_count(part), width)));
    let state = || (Worker::new(), Vec::new());
    for_each(executor, work, state, |(worker, buffer), (part, mut outputs)| {
        for tile in part {
            worker.attend(problem, tile, visibility.spans(tile, buffer), outputs.take(tile.len(), width));
        }
    });
}

struct Worker<T> {
    scorer: Scorer<T>,
    chunk: Chunk,
    gathered: AlignedVec<T>,
    scratch: Scratch<T>,
}

impl<T: Real> Worker<T> {
    fn new() -> Self {
        Self {
            scorer: Scorer::new(),
            chunk: Chunk::default(),
            gathered: AlignedVec::default(),
            scratch: Scratch::default(),
        }
    }

    fn attend(&mut self, problem: &Problem<'_, T>, tile: &Tile<'_>, spans: &[Span], outputs: Outputs<'_, T>) {
        let Self { scorer, chunk, gathered, scratch } = self;
        let Problem { k, v, normalize, .. } = problem;
        let (out, width) = (outputs.out, v.shape()[3]);
        let [k_head, v_head] = [k, v].map(|keys| problem.head_of(keys, tile.head));
        // The least finite shift, not minus infinity, so that a masked score less the shift is never NaN.
        let (mut shift, mut total) = ([T::min_value(); TILE_QUERIES], [T::ZERO; TILE_QUERIES]);
        let mut is_first = true;
        out.fill(T::ZERO);
        scorer.queries.load(tile.rows_of(&problem.q), &[problem.scale; TILE_QUERIES]);

        chunk.for_each(spans, tile.len(), scorer.queries.panel(), |chunk| {
            scorer.score(problem, tile, chunk, k.fetch(tile.batch, k_head, &chunk.runs, gathered), scratch);
            let weights = &mut scorer.queries.products;
            let sums = &mut out[chunk.lanes.start * width..chunk.lanes.end * width];
            match normalize {
                Normalize::Softmax => {
                    if let Some(factors) =
                        weights.softmax(chunk, &mut shift, &mut total).filter(|_| !is_first)
                    {
                        dispatch!(_simd => scale_rows(sums, &factors[chunk.lanes.clone()]));
                    }
                }
                Normalize::L1 => weights.add_magnitudes(chunk, &mut total),
                Normalize::None => {}
            }
            if let Some(dropout) = &problem.dropout {
                dropout.apply(tile, chunk, weights);
            }
            let values = v.fetch(tile.batch, v_head, &chunk.runs, gathered);
            let sums = MatrixMut::row_major(sums, [chunk.lanes.len(), width]);
            matmul(weights.matrix(chunk).transposed(), values, sums, Write::Accumulate, scratch);
            is_first = false;
        });

        let seeing = spans.iter().fold(0, |lanes, span| lanes | span.lanes);
        for (lane, total) in total[..tile.len()].iter_mut().enumerate() {
            *total = match normalize {
                _ if seeing >> lane & 1 == 0 => T::ZERO,
                Normalize::Softmax => *total,
                Normalize::None => T::ONE,
                Normalize::L1 => *total + T::from_f64(L1_EPSILON),
            };
        }
        outputs.shift.copy_from_slice(&shift[..tile.len()]);
        outputs.total.copy_from_slice(&total[..tile.len()]);
        dispatch!(_simd => divide_rows(out, outputs.total));
    }
}
