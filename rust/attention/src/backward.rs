//! The backward pass: one sweep over the same tiles and chunks, which recomputes the scores.
//!
//! With weights `W = f(S)` and `out = W V / total`, let `G = grad_out / total`. Then
//!
//! ```text
//! dV = Wᵀ G                 pull = G · out - grad_total, for each query
//! dW = G Vᵀ                 dS = W (dW - pull) for softmax, dW - sign(S) pull for l1, dW for none
//! dK = dSᵀ (scale Q)        dQ = scale dS K
//! ```
//!
//! That is five products for each chunk. A job owns its rows of dQ; dK, dV and the bias's gradient are
//! [shared](crate::shares).

use blocksparse_simd::{
    AlignedVec, Executor, Matrix, MatrixMut, Real, Write, copy_matrix, dispatch, for_each, memory,
};

use crate::ahead::Ahead;
use crate::chunk::{CHUNK_KEYS, Chunk};
use crate::keys::{Fetcher, Reading, scaled};
use crate::products::{RowsMut, multiply};
use crate::rows::{TileTarget, add, dot, scale_rows};
use crate::schedule::{self, Job, Patience, Tile, take};
use crate::scorer::{Scorer, TileRows};
use crate::scores::{PerLane, Scores};
use crate::shares::{Share, SharedSum};
use crate::visible::Visible;
use crate::{Normalize, Problem, TILE_QUERIES, Tensor, alibi, softcap};

/// The [`Outputs`](crate::Outputs) of the forward pass, and their gradients.
#[derive(Clone, Copy)]
pub struct Saved<'a, T> {
    pub out: &'a [T],
    pub shift: &'a [T],
    pub total: &'a [T],
    pub grad_out: Tensor<'a, T>,
    pub grad_total: Option<&'a [T]>,
}

/// The gradients that are wanted. All are contiguous, and are overwritten.
pub struct Gradients<'a, T> {
    pub q: Option<&'a mut [T]>,
    pub k: Option<&'a mut [T]>,
    pub v: Option<&'a mut [T]>,
    /// For each `[batch, head, query]`, its term of its head's slope's gradient.
    pub alibi: Option<&'a mut [T]>,
    /// With its shape, which has 1 where the bias is broadcast.
    pub bias: Option<(&'a mut [T], [usize; 4])>,
}

/// What one part of the jobs writes to. `q` and `alibi` start at the rows of the job in hand.
struct Targets<'a, T> {
    q: Option<&'a mut [T]>,
    alibi: Option<&'a mut [T]>,
    k: Option<Share<'a, T>>,
    v: Option<Share<'a, T>>,
    bias: Option<Share<'a, T>>,
    bias_shape: [usize; 4],
}

pub fn backward<T: Real>(
    problem: &Problem<'_, T>,
    saved: &Saved<'_, T>,
    gradients: Gradients<'_, T>,
    executor: &dyn Executor,
) {
    let Gradients { mut q, k, v, mut alibi, bias } = gradients;
    let jobs = schedule::jobs(problem, executor.threads());
    let parts = divide(problem, &jobs, bias.is_some(), executor);

    let share = |sum, shape: [usize; 4]| {
        let touched = parts.iter().map(|part| {
            let planes = part.iter().map(|job| plane_of(problem, job.batch, job.head, shape));
            planes.clone().min().unwrap_or(0)..planes.max().map_or(0, |last| last + 1)
        });
        SharedSum::new(sum, shape[2] * shape[3], touched)
    };
    let bias_shape = bias.as_ref().map_or([0; 4], |(_, shape)| *shape);
    let mut sums = [
        k.map(|sum| share(sum, problem.k.shape())),
        v.map(|sum| share(sum, problem.v.shape())),
        bias.map(|(sum, shape)| share(sum, shape)),
    ];
    let mut shares = sums.each_mut().map(|sum| sum.iter_mut().flat_map(SharedSum::shares));
    let work = parts.iter().map(move |&part| {
        let rows = schedule::row_count(part);
        let [k, v, bias] = shares.each_mut().map(Iterator::next);
        let q = q.as_mut().map(|rest| take(rest, rows * problem.q.shape[3]));
        (part, Targets { q, alibi: alibi.as_mut().map(|rest| take(rest, rows)), k, v, bias, bias_shape })
    });
    for_each(
        executor,
        work,
        || Worker::new(problem, executor),
        |worker, (part, mut targets)| {
            [&mut targets.k, &mut targets.v, &mut targets.bias].into_iter().flatten().for_each(Share::clear);
            targets.alibi.iter_mut().for_each(|terms| terms.fill(T::ZERO));
            for (index, job) in part.iter().enumerate() {
                worker.run(problem, saved, job, part.get(index + 1), &mut targets);
            }
        },
    );
    sums.into_iter().flatten().for_each(|sum| sum.add_spills(executor));
}

/// The plane that a head reads of a tensor whose heads are grouped, and whose batch axis may be broadcast.
fn plane_of<T>(
    problem: &Problem<'_, T>,
    batch: usize,
    head: usize,
    [batches, heads, ..]: [usize; 4],
) -> usize {
    batch.min(batches - 1) * heads + head / (problem.q.shape[1] / heads)
}

/// Groups of heads that share no keys or values make parts that need no private copies, and that threads can draw
/// as they come free. When there are too few of them, each thread gets one part of equal cost.
fn divide<'a, 'b, T: Real>(
    problem: &Problem<'_, T>,
    jobs: &'a [Job<'b>],
    has_bias: bool,
    executor: &dyn Executor,
) -> Vec<&'a [Job<'b>]> {
    let shares_a_plane = |a: &Job<'_>, b: &Job<'_>| {
        [problem.k.shape(), problem.v.shape()].iter().any(|&shape| {
            plane_of(problem, a.batch, a.head, shape) == plane_of(problem, b.batch, b.head, shape)
        })
    };
    let (groups, even) = (memory::collect(jobs.chunk_by(shares_a_plane)), schedule::parts(jobs, executor, 1));
    if !has_bias && even.len() > 1 && groups.len() >= 4 * executor.threads() { groups } else { even }
}

struct Worker<'a, T> {
    scorer: Scorer<T>,
    /// G, whose products with the values are dW and then dS.
    grads: TileRows<T>,
    /// For each of the job's rows.
    pulls: AlignedVec<T>,
    visible: Visible,
    chunk: Chunk,
    keys: Fetcher<T>,
    values: Fetcher<T>,
    by_lane: AlignedVec<T>,
    room: AlignedVec<T>,
    ahead: Ahead,
    patience: Patience<'a>,
}

impl<'a, T: Real> Worker<'a, T> {
    fn new(problem: &Problem<'_, T>, executor: &'a dyn Executor) -> Self {
        let ([pulls, by_lane, room], (visible, chunk)) = Default::default();
        let mut scorer = Scorer::new();
        scorer.slopes = problem.softcap.map(|_| Scores::new());
        let (grads, patience) = (TileRows::new(), Patience::new(executor));
        Self {
            scorer,
            grads,
            pulls,
            visible,
            chunk,
            keys: Fetcher::new(),
            values: Fetcher::new(),
            by_lane,
            room,
            ahead: Ahead::default(),
            patience,
        }
    }

    fn run(
        &mut self,
        problem: &Problem<'_, T>,
        saved: &Saved<'_, T>,
        job: &Job<'_>,
        next_job: Option<&Job<'_>>,
        targets: &mut Targets<'_, T>,
    ) {
        self.pulls.reuse(job.rows.len());
        for (tile, next) in job.tiles_before(next_job) {
            let ahead = &mut self.ahead;
            ahead.start_tile();
            if let Some(next) = next {
                if let Some(rows) = &targets.q {
                    next.request_result(rows, job.rows.start, problem.q.shape[3], ahead);
                }
                if next.adjacent_places().is_some() {
                    next.request_result(saved.out, 0, problem.v.shape()[3], ahead);
                }
                next.request(&problem.q, ahead);
                next.request(&saved.grad_out, ahead);
            }
            self.differentiate(problem, saved, &tile, targets);
        }
        if let Some(rest) = &mut targets.alibi {
            take(rest, job.rows.len());
        }
        if let Some(rest) = &mut targets.q {
            let (rows, scales) = (take(rest, job.rows.len() * problem.q.shape[3]), &mut *self.pulls);
            for (scale, &total) in scales.iter_mut().zip(&saved.total[job.rows.clone()]) {
                *scale = if total == T::ZERO { T::ZERO } else { problem.scale };
            }
            dispatch!(_simd => scale_rows(rows, scales));
        }
    }

    /// Loads the tile's queries and G, and returns each lane's shift and pull. A query that saw nothing is zeroed,
    /// so that even NaN in it or in its gradient reaches no key.
    fn load(&mut self, problem: &Problem<'_, T>, saved: &Saved<'_, T>, tile: &Tile<'_>) -> [PerLane<T>; 2] {
        let [mut scale, mut inverse, mut pull] = [[T::ZERO; TILE_QUERIES]; 3];
        let mut shift = [T::infinity(); TILE_QUERIES];
        let rows = (0..tile.len()).map(|lane| (lane, tile.first_row + tile.place(lane)));
        let seeing = rows.filter(|&(_, row)| saved.total[row] != T::ZERO);
        for (lane, row) in seeing.clone() {
            (scale[lane], inverse[lane], shift[lane]) =
                (problem.scale, saved.total[row].recip(), saved.shift[row]);
        }
        self.scorer.queries.load(tile, &problem.q, &scale);
        self.scorer.slopes.iter_mut().for_each(|slopes| slopes.start_tile(tile.len()));
        self.grads.load(tile, &saved.grad_out, &inverse);
        if problem.normalize != Normalize::None {
            let (width, is_first) = (problem.v.shape()[3], tile.adjacent_places().is_some());
            dispatch!(simd => for (lane, row) in seeing {
                let kept = &mut self.pulls[row - tile.first_row];
                if is_first {
                    let along_out = dot(simd, self.grads.row(lane), &saved.out[row * width..][..width]);
                    *kept = along_out - saved.grad_total.map_or(T::ZERO, |grad| grad[row]);
                }
                pull[lane] = *kept;
            });
        }
        [shift, pull]
    }

    fn differentiate(
        &mut self,
        problem: &Problem<'_, T>,
        saved: &Saved<'_, T>,
        tile: &Tile<'_>,
        targets: &mut Targets<'_, T>,
    ) {
        let [shift, pull] = self.load(problem, saved, tile);
        let Self { scorer, grads, visible, chunk, keys, values, by_lane, room, ahead, patience, .. } = self;
        let Problem { k, v, normalize, .. } = problem;
        let spans = visible.spans(problem, tile);
        let [k_plane, v_plane] = [k, v].map(|keys| [tile.batch, problem.head_of(keys, tile.head)]);
        let plane = |shape| plane_of(problem, tile.batch, tile.head, shape);
        let mut grad_q =
            targets.q.as_deref_mut().map(|rows| TileTarget::new(tile, rows, problem.q.shape[3], room));

        chunk.for_each(spans, tile, |chunk| {
            patience.tick();
            ahead.start_chunk();
            if chunk.has_time_to_prefetch() {
                for (share, shape) in [(&mut targets.k, k.shape()), (&mut targets.v, v.shape())] {
                    if let Some(share) = share {
                        ahead.push(share.plane(plane(shape)), 0, chunk.runs.iter().cloned(), [shape[3]; 2]);
                    }
                }
                v.request(v_plane, &chunk.runs, ahead);
            }
            let keys = keys.fetch(k, k_plane, &chunk.runs, Reading::Vectors);
            scorer.score(problem, tile, chunk, keys, ahead);
            grads.multiply(values.fetch(v, v_plane, &chunk.runs, grads.reading()), chunk, ahead);
            let weights = &mut scorer.queries.products;
            problem.dropout.inspect(|dropout| dropout.apply(tile, chunk, &mut grads.products));
            weights.differentiate(&mut grads.products, chunk, *normalize, &shift, &pull);
            problem.dropout.inspect(|dropout| dropout.apply(tile, chunk, weights));
            if *normalize != Normalize::Softmax {
                grads.products.mask(chunk, T::ZERO);
            }

            if let Some(share) = &mut targets.v {
                add_to_keys(share.plane(plane(v.shape())), v.shape()[3], chunk, weights, grads, ahead);
            }
            if let Some(share) = &mut targets.bias {
                let shape = targets.bias_shape;
                add_to_bias(
                    share.plane(plane(shape)),
                    shape,
                    tile,
                    chunk,
                    grads.products.matrix(chunk),
                    by_lane,
                );
            }
            if let Some(terms) = &mut targets.alibi {
                alibi::add_gradient(terms, tile, chunk, &mut grads.products);
            }
            if let Some(slopes) = &mut scorer.slopes {
                softcap::differentiate(chunk, &mut grads.products, slopes);
            }
            if let Some(sums) = &mut grad_q {
                sums.add(chunk, &grads.products, keys, ahead);
            }
            if let Some(share) = &mut targets.k {
                add_to_keys(
                    share.plane(plane(k.shape())),
                    k.shape()[3],
                    chunk,
                    &grads.products,
                    &scorer.queries,
                    ahead,
                );
            }
        });
    }
}

/// Adds `by_key · by_lane` to the chunk's rows of `plane`.
fn add_to_keys<T: Real>(
    plane: &mut [T],
    width: usize,
    chunk: &Chunk,
    by_key: &Scores<T>,
    by_lane: &TileRows<T>,
    ahead: &mut Ahead,
) {
    let mut starts = [0; CHUNK_KEYS];
    let target = RowsMut { data: plane, starts: scaled(&chunk.runs, width, &mut starts), width };
    multiply(by_key.set, by_key.by_key(chunk), by_lane.of_chunk(chunk), target, Write::Accumulate, ahead);
}

fn add_to_bias<T: Real>(
    plane: &mut [T],
    [_, _, queries, keys]: [usize; 4],
    tile: &Tile<'_>,
    chunk: &Chunk,
    grad_scores: Matrix<'_, T>,
    buffer: &mut AlignedVec<T>,
) {
    let by_lane = buffer.reuse(chunk.lanes.len() * chunk.len);
    dispatch!(simd => {
        copy_matrix(simd, grad_scores.transposed(), MatrixMut::row_major(by_lane, [chunk.lanes.len(), chunk.len]));
        for (lane, terms) in chunk.lanes.clone().zip(by_lane.chunks_exact(chunk.len)) {
            let sums = &mut plane[tile.lane(lane).1.min(queries - 1) * keys..][..keys];
            if let [only] = sums {
                *only += terms.iter().sum::<T>();
            } else {
                for (slots, rows) in chunk.pieces() {
                    add(simd, &mut sums[slots], &terms[rows]);
                }
            }
        }
    });
}
