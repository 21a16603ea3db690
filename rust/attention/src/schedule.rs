//! The tiles of a call, and their division among threads.

use std::ops::Range;

use blocksparse_simd::memory::Grow;
use blocksparse_simd::{Executor, Matrix, Real};

use crate::ahead::Ahead;
use crate::{Band, Plan, Problem, Queries, Sequence, Span, TILE_QUERIES, Tensor};

/// Less work than this, in multiply-adds, is done sooner than a second thread wakes.
const LEAST_PART: f64 = 3e5;

/// A thread gets several parts only if they are this large. With one, it meets the same keys call after call, and
/// finds them in its own cache.
const SPARE_PART: f64 = 2e6;

/// A band of one head. It fills adjacent rows of the result, which is `[batch, head, query]` flattened.
#[derive(Clone, Debug)]
pub struct Job<'a> {
    pub batch: usize,
    pub head: usize,
    /// Above 1 when decoding: one query's heads that share their keys then make one tile, which reads them once.
    heads: usize,
    pub rows: Range<usize>,
    plan: &'a Plan,
    band: &'a Band,
    /// An estimate, in multiply-adds.
    cost: f64,
}

impl<'a> Job<'a> {
    /// Each tile, with the one that follows it in this job or the next.
    pub fn tiles_before(&self, next: Option<&Self>) -> impl Iterator<Item = (Tile<'a>, Option<Tile<'a>>)> {
        let following = self.tiles().skip(1).map(Some).chain([next.and_then(|job| job.tiles().next())]);
        self.tiles().zip(following)
    }

    fn tiles(&self) -> impl Iterator<Item = Tile<'a>> {
        let Self { batch, head, heads, plan, band, .. } = *self;
        let first_row = self.rows.start;
        plan.tiles[band.tiles.clone()].iter().map(move |planned| Tile {
            batch,
            head,
            heads,
            queries: plan.queries(planned),
            first_query: band.queries.start,
            first_row,
            sequence: &plan.sequence,
            spans: &plan.spans[planned.spans.clone()],
        })
    }
}

#[derive(Clone, Debug)]
pub struct Tile<'a> {
    pub batch: usize,
    pub head: usize,
    /// If there are several, they are the lanes, and bit 0 of a span's mask stands for every lane.
    pub heads: usize,
    pub queries: Queries<'a>,
    /// The job's first query and first row.
    first_query: usize,
    pub first_row: usize,
    pub sequence: &'a Sequence,
    pub spans: &'a [Span],
}

impl Tile<'_> {
    #[inline]
    pub fn len(&self) -> usize {
        self.queries.len() * self.heads
    }

    /// The head and the query of a lane.
    #[inline]
    pub fn lane(&self, lane: usize) -> (usize, usize) {
        if self.heads > 1 {
            (self.head + lane, self.queries.get(0))
        } else {
            (self.head, self.queries.get(lane))
        }
    }

    /// A lane's place among the job's rows.
    #[inline]
    pub fn place(&self, lane: usize) -> usize {
        if self.heads > 1 { lane } else { self.queries.get(lane) - self.first_query }
    }

    /// Calls `visit` with each lane and its place.
    #[inline(always)]
    pub fn for_each_place(&self, mut visit: impl FnMut(usize, usize)) {
        match self.queries {
            Queries::Listed(queries) => {
                queries.iter().enumerate().for_each(|(lane, query)| visit(lane, query - self.first_query))
            }
            Queries::Adjacent { .. } => {
                (0..self.len()).zip(self.place(0)..).for_each(|(lane, place)| visit(lane, place))
            }
        }
    }

    /// The places of all the lanes, if they are adjacent.
    pub fn adjacent_places(&self) -> Option<Range<usize>> {
        matches!(self.queries, Queries::Adjacent { .. }).then(|| self.place(0)..self.place(0) + self.len())
    }

    /// The lanes' places, in runs.
    fn runs(&self) -> impl Iterator<Item = Range<usize>> + Clone {
        let (count, len) = if self.adjacent_places().is_some() { (1, self.len()) } else { (self.len(), 1) };
        (0..count).map(move |lane| self.place(lane)..self.place(lane) + len)
    }

    /// Asks for the lanes' rows of a tensor that is laid out like the queries.
    pub fn request<T>(&self, tensor: &Tensor<'_, T>, ahead: &mut Ahead) {
        let first = tensor.start_of([self.batch, self.head, self.first_query]);
        let stride = tensor.strides[if self.heads > 1 { 1 } else { 2 }];
        ahead.push(tensor.data, first, self.runs(), [stride, tensor.shape[3]]);
    }

    /// Likewise for a result, of which `rows` starts at row number `origin`.
    pub fn request_result<T>(&self, rows: &[T], origin: usize, width: usize, ahead: &mut Ahead) {
        ahead.push(rows, (self.first_row - origin) * width, self.runs(), [width; 2]);
    }

    /// The rows of a tensor that is laid out like the queries, such that a lane's row is its place.
    pub fn rows_of<'a, T: Copy>(&self, tensor: &Tensor<'a, T>) -> Matrix<'a, T> {
        if self.heads > 1 {
            tensor.across_heads(self.batch, self.first_query).slice_rows(self.head..self.head + self.heads)
        } else {
            tensor.plane(self.batch, self.head).slice_rows(self.first_query..tensor.shape[2])
        }
    }
}

/// Every job, in the order of the result's rows.
pub fn jobs<'a, T: Real>(problem: &Problem<'a, T>, threads: usize) -> Vec<Job<'a>> {
    let [batches, heads, queries, width] = problem.q.shape;
    let widths = (width + problem.v.shape()[3] + 16) as f64;
    let together = heads_in_tile(problem, threads);
    let mut jobs = Vec::new();
    for batch in 0..batches {
        for head in (0..heads).step_by(together) {
            let plan = problem.layout.plan(batch, head);
            assert!(plan.sequence.queries == queries && plan.sequence.keys == problem.k.shape()[2]);
            jobs.add_all(plan.bands.iter().map(|band| {
                let first_row = (batch * heads + head) * queries + band.queries.start;
                let rows = first_row..first_row + band.queries.len() * together;
                let tiles = plan.tiles[band.tiles.clone()].iter();
                let pairs: f64 = tiles
                    .map(|tile| (tile.keys + 8) as f64 * (tile.queries.len() * together + 4) as f64)
                    .sum();
                Job { batch, head, heads: together, rows, plan, band, cost: pairs * widths }
            }));
        }
    }
    jobs
}

fn heads_in_tile<T: Real>(problem: &Problem<'_, T>, threads: usize) -> usize {
    let [batches, heads, queries, _] = problem.q.shape;
    if queries != 1 || problem.bias.is_some() {
        return 1;
    }
    let sharing = problem.heads_sharing_both();
    let most = sharing.min(TILE_QUERIES).min(batches * heads / threads);
    let share_a_plan =
        |size| problem.layout.of_head.chunks(size).all(|heads| heads.iter().all(|&class| class == heads[0]));
    (1..=most).rfind(|&size| sharing.is_multiple_of(size) && share_a_plan(size)).unwrap_or(1)
}

/// Cuts the jobs into parts of about equal cost, at most `per_thread` for each thread and none empty.
pub fn parts<'a, 'b>(jobs: &'a [Job<'b>], executor: &dyn Executor, per_thread: usize) -> Vec<&'a [Job<'b>]> {
    let total: f64 = jobs.iter().map(|job| job.cost).sum();
    let threads = executor.threads();
    let each = if threads == 1 { 1 } else { per_thread.min((total / SPARE_PART) as usize / threads).max(1) };
    let count = (threads * each).min((total / LEAST_PART) as usize).max(1);
    let (mut parts, mut start, mut done) = (Vec::with_capacity(count), 0, 0.0);
    for (index, job) in jobs.iter().enumerate() {
        let boundary = total * (parts.len() + 1) as f64 / count as f64;
        if index > start && parts.len() + 1 < count && done + job.cost / 2.0 > boundary {
            parts.push(&jobs[start..index]);
            start = index;
        }
        done += job.cost;
    }
    parts.extend(Some(&jobs[start..]).filter(|rest| !rest.is_empty()));
    parts
}

/// How many rows of the result a part covers.
pub fn row_count(part: &[Job<'_>]) -> usize {
    part[part.len() - 1].rows.end - part[0].rows.start
}

/// Takes the first `len` elements off a slice.
pub fn take<'a, T>(rest: &mut &'a mut [T], len: usize) -> &'a mut [T] {
    rest.split_off_mut(..len).expect("an output is as long as its shape says")
}

/// Asks whether to stop after every so many chunks, since asking reads the clock.
pub struct Patience<'a> {
    executor: &'a dyn Executor,
    chunks: usize,
}

impl<'a> Patience<'a> {
    pub fn new(executor: &'a dyn Executor) -> Self {
        Self { executor, chunks: 0 }
    }

    #[inline]
    pub fn tick(&mut self) {
        self.chunks += 1;
        if self.chunks.is_multiple_of(32) {
            self.executor.stop_if_interrupted();
        }
    }
}
