//! The forward pass: each tile streams its keys past its queries, with an online softmax.
//!
//! A query's sums, shift and total wait in the outputs from one of its tiles to the next, and are finished when its
//! band is.

use blocksparse_simd::{AlignedVec, Executor, Real, dispatch, for_each};

use crate::ahead::Ahead;
use crate::chunk::Chunk;
use crate::keys::{Fetcher, Reading};
use crate::rows::{TileTarget, divide_rows};
use crate::schedule::{self, Job, Patience, Tile, take};
use crate::scorer::Scorer;
use crate::scores::PerLane;
use crate::span::lanes_of;
use crate::visible::Visible;
use crate::{Normalize, Problem, TILE_QUERIES};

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
    let jobs = schedule::jobs(problem, executor.threads());
    let parts = schedule::parts(&jobs, executor, PARTS_PER_THREAD);
    let work = parts.into_iter().map(|part| (part, outputs.take(schedule::row_count(part), width)));
    for_each(
        executor,
        work,
        || Worker::new(executor),
        |worker, (part, mut outputs)| {
            for (index, job) in part.iter().enumerate() {
                worker.run(problem, job, part.get(index + 1), outputs.take(job.rows.len(), width));
            }
        },
    );
}

struct Worker<'a, T> {
    scorer: Scorer<T>,
    visible: Visible,
    chunk: Chunk,
    fetcher: Fetcher<T>,
    /// The tile's shifts and totals, and the factors by which its sums shrink when a shift moves.
    per_lane: [PerLane<T>; 3],
    room: AlignedVec<T>,
    ahead: Ahead,
    patience: Patience<'a>,
}

impl<'a, T: Real> Worker<'a, T> {
    fn new(executor: &'a dyn Executor) -> Self {
        let (visible, chunk) = Default::default();
        Self {
            scorer: Scorer::new(),
            visible,
            chunk,
            fetcher: Fetcher::new(),
            per_lane: [[T::ZERO; TILE_QUERIES]; 3],
            room: AlignedVec::default(),
            ahead: Ahead::default(),
            patience: Patience::new(executor),
        }
    }

    fn run(
        &mut self,
        problem: &Problem<'_, T>,
        job: &Job<'_>,
        next_job: Option<&Job<'_>>,
        mut outputs: Outputs<'_, T>,
    ) {
        // The least finite shift, not minus infinity, so that a masked score less the shift is never NaN.
        outputs.shift.fill(T::min_value());
        outputs.total.fill(T::ZERO);
        for (tile, next) in job.tiles_before(next_job) {
            self.ahead.start_tile();
            if let Some(next) = next {
                next.request_result(outputs.out, job.rows.start, problem.v.shape()[3], &mut self.ahead);
                next.request(&problem.q, &mut self.ahead);
            }
            self.attend(problem, &tile, &mut outputs);
        }
        if problem.normalize != Normalize::Softmax {
            let least = if problem.normalize == Normalize::L1 { T::from_f64(L1_EPSILON) } else { T::ONE };
            let seeing =
                outputs.total.iter_mut().zip(&*outputs.shift).filter(|&(_, &shift)| shift == T::ZERO);
            seeing.for_each(|(total, _)| *total += least);
        }
        dispatch!(_simd => divide_rows(outputs.out, outputs.total));
    }

    fn attend(&mut self, problem: &Problem<'_, T>, tile: &Tile<'_>, outputs: &mut Outputs<'_, T>) {
        let Self {
            scorer,
            visible,
            chunk,
            fetcher,
            per_lane: [shift, total, factors],
            room,
            ahead,
            patience,
        } = self;
        let Problem { k, v, normalize, .. } = problem;
        let (width, spans) = (v.shape()[3], visible.spans(problem, tile));
        let [k_plane, v_plane] = [k, v].map(|keys| [tile.batch, problem.head_of(keys, tile.head)]);
        tile.for_each_place(|lane, place| {
            (shift[lane], total[lane]) = (outputs.shift[place], outputs.total[place])
        });
        let mut is_first = tile.adjacent_places().is_some();
        scorer.queries.load_to_multiply(problem, tile);
        let mut sums = TileTarget::new(tile, outputs.out, width, room);

        chunk.for_each(spans, tile, |chunk| {
            patience.tick();
            ahead.start_chunk();
            if chunk.has_time_to_prefetch() {
                v.request(v_plane, &chunk.runs, ahead);
            }
            scorer.score(
                problem,
                tile,
                chunk,
                fetcher.fetch(k, k_plane, &chunk.runs, scorer.queries.reading()),
                ahead,
            );
            let weights = &mut scorer.queries.products;
            match normalize {
                Normalize::Softmax => {
                    if weights.softmax(chunk, shift, total, factors) && !is_first {
                        sums.scale(&chunk.lanes, factors);
                    }
                }
                Normalize::L1 => weights.add_magnitudes(chunk, total),
                Normalize::None => {}
            }
            if let Some(dropout) = &problem.dropout {
                dropout.apply(tile, chunk, weights);
            }
            sums.add(chunk, weights, fetcher.fetch(v, v_plane, &chunk.runs, Reading::Vectors), ahead);
            is_first = false;
        });

        if *normalize != Normalize::Softmax {
            // There is no shift, so a shift of 0 can mark the queries that have seen a key.
            lanes_of(spans.iter().fold(0, |lanes, span| lanes | span.lanes))
                .for_each(|lane| shift[lane] = T::ZERO);
        }
        tile.for_each_place(|lane, place| {
            (outputs.shift[place], outputs.total[place]) = (shift[lane], total[lane])
        });
    }
}
