//! The tiles of a call, and their division among threads.

use std::ops::Range;

use blocksparse_simd::{Executor, Matrix, Real};

use crate::{Geometry, Problem, Span, TILE_QUERIES, Tensor};

/// Less work than this, in multiply-adds, is done sooner than a second thread wakes.
const LEAST_PART: f64 = 3e5;

/// Adjacent rows of the result, which is `[batch, head, query]` flattened.
#[derive(Clone, Debug)]
pub struct Tile<'a> {
    pub batch: usize,
    pub head: usize,
    pub query: usize,
    pub rows: Range<usize>,
    /// When decoding, the lanes are one query's heads that share their keys, which are then read once for all.
    /// Bit 0 of a span's mask stands for every lane.
    pub across_heads: bool,
    pub geometry: &'a Geometry,
    pub spans: &'a [Span],
    /// An estimate, in multiply-adds.
    cost: f64,
}

impl Tile<'_> {
    #[inline]
    pub fn len(&self) -> usize {
        self.rows.len()
    }

    /// The head and the query of a lane.
    #[inline]
    pub fn lane(&self, lane: usize) -> (usize, usize) {
        if self.across_heads { (self.head + lane, self.query) } else { (self.head, self.query + lane) }
    }

    /// This tile's rows of a tensor that is laid out like the queries.
    pub fn rows_of<'a, T: Copy>(&self, tensor: &Tensor<'a, T>) -> Matrix<'a, T> {
        if self.across_heads {
            tensor.across_heads(self.batch, self.query).slice_rows(self.head..self.head + self.len())
        } else {
            tensor.plane(self.batch, self.head).slice_rows(self.query..self.query + self.len())
        }
    }
}

/// Every tile, in the order of the result's rows.
pub fn tiles<'a, T: Real>(problem: &Problem<'a, T>, threads: usize) -> Vec<Tile<'a>> {
    let [batches, heads, queries, width] = problem.q.shape;
    let widths = (width + problem.v.shape()[3] + 16) as f64;
    let heads_in_tile = heads_in_tile(problem, threads);
    let mut tiles = Vec::new();
    for batch in 0..batches {
        for head in (0..heads).step_by(heads_in_tile) {
            let plan = problem.layout.plan(batch, head);
            assert!(plan.geometry.queries == queries && plan.geometry.keys == problem.k.shape()[2]);
            tiles.extend(plan.tiles.iter().map(|planned| {
                let first_row = (batch * heads + head) * queries + planned.queries.start;
                let len = planned.queries.len() * heads_in_tile;
                Tile {
                    batch,
                    head,
                    query: planned.queries.start,
                    rows: first_row..first_row + len,
                    across_heads: heads_in_tile > 1,
                    geometry: &plan.geometry,
                    spans: &plan.spans[planned.spans.clone()],
                    cost: (planned.keys + 8) as f64 * (len + 4) as f64 * widths,
                }
            }));
        }
    }
    tiles
}

fn heads_in_tile<T: Real>(problem: &Problem<'_, T>, threads: usize) -> usize {
    let [batches, heads, queries, _] = problem.q.shape;
    if queries != 1 || problem.layout.of_head.len() != 1 || problem.bias.is_some() {
        return 1;
    }
    let sharing = problem.heads_sharing_both();
    let most = sharing.min(TILE_QUERIES).min(batches * heads / threads);
    (1..=most).rfind(|&size| sharing.is_multiple_of(size)).unwrap_or(1)
}

/// Cuts the tiles into parts of about equal cost, at most `per_thread` for each thread and none empty.
pub fn parts<'a, 'b>(
    tiles: &'a [Tile<'b>],
    executor: &dyn Executor,
    per_thread: usize,
) -> Vec<&'a [Tile<'b>]> {
    let total: f64 = tiles.iter().map(|tile| tile.cost).sum();
    let wanted = if executor.threads() == 1 { 1 } else { executor.threads() * per_thread };
    let count = wanted.min((total / LEAST_PART) as usize).max(1);
    let (mut parts, mut start, mut done) = (Vec::with_capacity(count), 0, 0.0);
    for (index, tile) in tiles.iter().enumerate() {
        let boundary = total * (parts.len() + 1) as f64 / count as f64;
        if index > start && parts.len() + 1 < count && done + tile.cost / 2.0 > boundary {
            parts.push(&tiles[start..index]);
            start = index;
        }
        done += tile.cost;
    }
    parts.extend(Some(&tiles[start..]).filter(|rest| !rest.is_empty()));
    parts
}

/// How many rows of the result a part covers.
pub fn row_count(part: &[Tile<'_>]) -> usize {
    part[part.len() - 1].rows.end - part[0].rows.start
}

/// Takes the first `len` elements off a slice.
pub fn take<'a, T>(rest: &mut &'a mut [T], len: usize) -> &'a mut [T] {
    rest.split_off_mut(..len).expect("an output is as long as its shape says")
}
