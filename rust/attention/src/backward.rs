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
//! That is five products for each chunk. A tile owns its rows of dQ; dK, dV and the bias's gradient are
//! [shared](crate::shares).

use std::collections::TryReserveError;

use blocksparse_simd::{
    AlignedVec, Executor, Matrix, MatrixMut, Real, Scratch, Write, copy_matrix, dispatch, for_each, matmul,
};

use crate::chunk::Chunk;
use crate::rows::{add, dot, scale_rows};
use crate::schedule::{self, Tile, take};
use crate::scorer::{Scorer, TileRows};
use crate::scores::PerLane;
use crate::shares::{Share, SharedSum};
use crate::visible::Visibility;
use crate::{Keys, Normalize, Problem, Span, TILE_QUERIES, Tensor, alibi};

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

/// What one part of the tiles writes to.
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
) -> Result<(), TryReserveError> {
    let Gradients { mut q, k, v, mut alibi, bias } = gradients;
    let visibility = Visibility::new(problem);
    let tiles = schedule::tiles(problem, executor.threads());
    let parts = divide(problem, &tiles, bias.is_some(), executor);

    let share = |sum, shape: [usize; 4]| {
        let touched = parts.iter().map(|part| {
            let planes = part.iter().map(|tile| plane_of(problem, tile, shape));
            planes.clone().min().unwrap_or(0)..planes.max().map_or(0, |last| last + 1)
        });
        SharedSum::new(sum, shape[2] * shape[3], touched)
    };
    let bias_shape = bias.as_ref().map_or([0; 4], |(_, shape)| *shape);
    let mut sums = [
        k.map(|sum| share(sum, problem.k.shape())).transpose()?,
        v.map(|sum| share(sum, problem.v.shape())).transpose()?,
        bias.map(|(sum, shape)| share(sum, shape)).transpose()?,
    ];
    let mut shares = sums.each_mut().map(|sum| sum.iter_mut().flat_map(SharedSum::shares));
    let work = parts.iter().map(move |&part| {
        let rows = schedule::row_count(part);
        let [k, v, bias] = shares.each_mut().map(Iterator::next);
        let q = q.as_mut().map(|rest| take(rest, rows * problem.q.shape[3]));
        (part, Targets { q, alibi: alibi.as_mut().map(|rest| take(rest, rows)), k, v, bias, bias_shape })
    });
    let state = || (Worker::new(), Vec::new());
    for_each(executor, work, state, |(worker, buffer), (part, mut targets)| {
        [&mut targets.k, &mut targets.v, &mut targets.bias].into_iter().flatten().for_each(Share::clear);
        for tile in part {
            worker.differentiate(problem, saved, tile, visibility.spans(tile, buffer), &mut targets);
        }
    });
    sums.into_iter().flatten().for_each(|sum| sum.add_spills(executor));
    Ok(())
}

/// The plane that a tile reads of a tensor whose heads are grouped, and whose batch axis may be broadcast.
fn plane_of<T>(problem: &Problem<'_, T>, tile: &Tile<'_>, [batches, heads, ..]: [usize; 4]) -> usize {
    tile.batch.min(batches - 1) * heads + tile.head / (problem.q.shape[1] / heads)
}

/// Groups of heads that share no keys or values make parts that need no private copies, and that threads can draw
/// as they come free. When there are too few of them, each thread gets one part of equal cost.
fn divide<'a, 'b, T: Real>(
    problem: &Problem<'_, T>,
    tiles: &'a [Tile<'b>],
    has_bias: bool,
    executor: &dyn Executor,
) -> Vec<&'a [Tile<'b>]> {
    let shares_a_plane = |a: &Tile<'_>, b: &Tile<'_>| {
        [problem.k.shape(), problem.v.shape()]
            .iter()
            .any(|&shape| plane_of(problem, a, shape) == plane_of(problem, b, shape))
    };
    let (groups, even): (Vec<_>, _) =
        (tiles.chunk_by(shares_a_plane).collect(), schedule::parts(tiles, executor, 1));
    if !has_bias && even.len() > 1 && groups.len() >= 4 * executor.threads() { groups } else { even }
}

struct Worker<T> {
    scorer: Scorer<T>,
    /// G, whose products with the values are dW and then dS.
    grads: TileRows<T>,
    chunk: Chunk,
    keys: AlignedVec<T>,
    gathered: AlignedVec<T>,
    scratch: Scratch<T>,
}

impl<T: Real> Worker<T> {
    fn new() -> Self {
        let [keys, gathered, scratch] = Default::default();
        Self {
            scorer: Scorer::new(),
            grads: TileRows::new(),
            chunk: Chunk::default(),
            keys,
            gathered,
            scratch,
        }
    }

    /// Loads the tile's queries and G, and returns each lane's shift and pull. A query that saw nothing is zeroed,
    /// so that even NaN in it or in its gradient reaches no key.
    fn load(&mut self, problem: &Problem<'_, T>, saved: &Saved<'_, T>, tile: &Tile<'_>) -> [PerLane<T>; 2] {
        let [mut scale, mut inverse, mut pull] = [[T::ZERO; TILE_QUERIES]; 3];
        let mut shift = [T::infinity(); TILE_QUERIES];
        let seeing = tile.rows.clone().enumerate().filter(|&(_, row)| saved.total[row] != T::ZERO);
        for (lane, row) in seeing.clone() {
            (scale[lane], inverse[lane], shift[lane]) =
                (problem.scale, saved.total[row].recip(), saved.shift[row]);
        }
        self.scorer.queries.load(tile.rows_of(&problem.q), &scale);
        self.grads.load(tile.rows_of(&saved.grad_out), &inverse);
        if problem.normalize != Normalize::None {
            let width = problem.v.shape()[3];
            dispatch!(simd => for (lane, row) in seeing {
                let along_out = dot(simd, self.grads.row(lane), &saved.out[row * width..][..width]);
                pull[lane] = along_out - saved.grad_total.map_or(T::ZERO, |grad| grad[row]);
            });
        }
        [shift, pull]
    }

    fn differentiate(
        &mut self,
        problem: &Problem<'_, T>,
        saved: &Saved<'_, T>,
        tile: &Tile<'_>,
        spans: &[Span],
        targets: &mut Targets<'_, T>,
    ) {
        let [shift, pull] = self.load(problem, saved, tile);
        let Self { scorer, grads, chunk, keys, gathered, scratch } = self;
        let Problem { k, v, normalize, .. } = problem;
        let width = problem.q.shape[3];
        let [k_head, v_head] = [k, v].map(|keys| problem.head_of(keys, tile.head));
        let plane = |keys: &Keys<'_, T>| plane_of(problem, tile, keys.shape());
        let mut grad_q = targets.q.as_mut().map(|rest| take(rest, tile.len() * width));
        let mut grad_alibi = targets.alibi.as_mut().map(|rest| take(rest, tile.len()));
        [&mut grad_q, &mut grad_alibi].into_iter().flatten().for_each(|rows| rows.fill(T::ZERO));

        chunk.for_each(spans, tile.len(), grads.panel(), |chunk| {
            let keys = k.fetch(tile.batch, k_head, &chunk.runs, keys);
            scorer.score(problem, tile, chunk, keys, scratch);
            grads.multiply(v.fetch(tile.batch, v_head, &chunk.runs, gathered), chunk, scratch);
            let weights = &mut scorer.queries.products;
            problem.dropout.inspect(|dropout| dropout.apply(tile, chunk, &mut grads.products));
            weights.differentiate(&mut grads.products, chunk, *normalize, &shift, &pull);
            problem.dropout.inspect(|dropout| dropout.apply(tile, chunk, weights));
            if *normalize != Normalize::Softmax {
                grads.products.mask(chunk, T::ZERO);
            }

            let grad_scores = grads.products.matrix(chunk);
            if let Some(share) = &mut targets.v {
                add_to_keys(
                    share.plane(plane(v)),
                    chunk,
                    [weights.matrix(chunk), grads.matrix(chunk)],
                    gathered,
                    scratch,
                );
            }
            if let Some(share) = &mut targets.k {
                add_to_keys(
                    share.plane(plane(k)),
                    chunk,
                    [grad_scores, scorer.queries.matrix(chunk)],
                    gathered,
                    scratch,
                );
            }
            if let Some(rows) = &mut grad_q {
                let rows =
                    MatrixMut::row_major(&mut rows[chunk.lanes.start * width..], [chunk.lanes.len(), width]);
                matmul(grad_scores.transposed(), keys, rows, Write::Accumulate, scratch);
            }
            if let Some(share) = &mut targets.bias {
                let shape = targets.bias_shape;
                add_to_bias(
                    share.plane(plane_of(problem, tile, shape)),
                    shape,
                    tile,
                    chunk,
                    grad_scores,
                    gathered,
                );
            }
            if let Some(terms) = &mut grad_alibi {
                alibi::add_gradient(terms, tile, chunk, &mut grads.products);
            }
        });

        if let Some(rows) = grad_q {
            let mut scale = [T::ZERO; TILE_QUERIES];
            for (scale, &total) in scale.iter_mut().zip(&saved.total[tile.rows.clone()]) {
                *scale = if total == T::ZERO { T::ZERO } else { problem.scale };
            }
            dispatch!(_simd => scale_rows(rows, &scale[..tile.len()]));
        }
    }
}

/// Adds `by_key · by_lane` to the chunk's rows of `plane`.
fn add_to_keys<T: Real>(
    plane: &mut [T],
    chunk: &Chunk,
    [by_key, by_lane]: [Matrix<'_, T>; 2],
    buffer: &mut AlignedVec<T>,
    scratch: &mut Scratch<T>,
) {
    let width = by_lane.shape()[1];
    // Runs shorter than a register tile are multiplied together and then scattered.
    if chunk.len >= 8 * chunk.runs.len() {
        for (slots, rows) in chunk.pieces() {
            let target = MatrixMut::row_major(&mut plane[slots.start * width..], [slots.len(), width]);
            matmul(by_key.slice_rows(rows), by_lane, target, Write::Accumulate, scratch);
        }
        return;
    }
    let product = buffer.reuse(chunk.len * width);
    matmul(by_key, by_lane, MatrixMut::row_major(product, [chunk.len, width]), Write::Overwrite, scratch);
    dispatch!(_simd => for (slots, rows) in chunk.pieces() {
        add(&mut plane[slots.start * width..slots.end * width], &product[rows.start * width..]);
    });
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
            let sums = &mut plane[(tile.query + lane).min(queries - 1) * keys..][..keys];
            if let [only] = sums {
                *only += terms.iter().sum::<T>();
            } else {
                for (slots, rows) in chunk.pieces() {
                    add(&mut sums[slots], &terms[rows]);
                }
            }
        }
    });
}
