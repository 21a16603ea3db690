//! Attention without a softmax over the whole past, in time linear in the length.
//!
//! There is one kernel, a [`Sweep`] through time with a state of `D x Dv` numbers for each head:
//!
//! ```text
//! state = decay * state + outer(k[t], v[t])
//! out[t] = scale * q[t] · state
//! ```
//!
//! It goes a chunk of tokens at a time, so all its work is matrix products. Each gradient is one more sweep with
//! the operands in other roles, which is why q, k and v may all have fewer heads than the result.

mod chunk;
mod powers;

use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

use blocksparse_simd::{Executor, Matrix, MatrixMut, Real, ScopedThreads, for_each, memory};

use chunk::{CHUNK, Worker};

/// `[batch, heads, rows, cols]`, with any strides.
#[derive(Clone, Copy)]
pub struct Heads<'a, T> {
    pub data: &'a [T],
    pub shape: [usize; 4],
    pub strides: [usize; 4],
}

impl<'a, T: Real> Heads<'a, T> {
    /// What head `head` of `heads` reads: neighbours share one when there are fewer here.
    fn of(&self, row: usize, head: usize, heads: usize) -> Matrix<'a, T> {
        let start = row * self.strides[0] + head / (heads / self.shape[1]) * self.strides[1];
        Matrix::new(&self.data[start..], [self.shape[2], self.shape[3]], [self.strides[2], self.strides[3]])
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Forward,
    /// The transpose of `Forward`. It starts from the last token, decays the state after each token and not before,
    /// and scales what it writes to the state and not what it reads.
    Reverse,
    /// The derivative of `Forward` by the decay. Taking that from the other gradients would subtract sums that grow
    /// with the length.
    Tangent,
}

pub struct Sweep<'a, T> {
    pub q: Heads<'a, T>,
    pub k: Heads<'a, T>,
    pub v: Heads<'a, T>,
    /// Zero if absent.
    pub state: Option<Heads<'a, T>>,
    /// One for each head of the result.
    pub decay: &'a [T],
    pub scale: f64,
    /// Whether a token reads the state without its own key.
    pub strict: bool,
    pub mode: Mode,
}

/// The columns of a state do not mix, so a head can be shared out by them. Each part computes the scores again.
const LEAST_COLUMNS: usize = 32;

/// In multiplications: less work than this is quicker on one thread.
const LEAST_SHARED_WORK: usize = 1 << 16;

impl<T: Real> Sweep<'_, T> {
    /// Fills `out`, a dense `[batch, heads, length, Dv]`, and `last`, a dense `[batch, heads, D, Dv]`.
    /// No axis may be empty.
    pub fn run(&self, out: &mut [T], last: &mut [T], executor: &dyn Executor) {
        let ([batch, _, length, depth], width) = (self.q.shape, self.v.shape[3]);
        let heads = self.decay.len();
        let pairs = out.chunks_exact_mut(length * width).zip(last.chunks_exact_mut(depth * width));
        let results = memory::collect(pairs.map(|(out, last)| [Mutex::new(out), Mutex::new(last)]));
        assert!(results.len() == batch * heads, "the results have the wrong shapes");

        let is_small = (batch * heads * length).saturating_mul(depth * width) < LEAST_SHARED_WORK;
        let executor = if is_small { &ScopedThreads(1) } else { executor };
        let part = width.div_ceil(executor.threads().div_ceil(results.len())).next_multiple_of(LEAST_COLUMNS);
        let parts = width.div_ceil(part);
        for_each(executor, 0..results.len() * parts, Worker::default, |worker, task| {
            let (index, first) = (task / parts, task % parts * part);
            self.run_part(index, first..width.min(first + part), &results[index], worker, executor);
        });
    }

    fn run_part(
        &self,
        index: usize,
        cols: Range<usize>,
        [out, last]: &[Mutex<&mut [T]>; 2],
        worker: &mut Worker<T>,
        executor: &dyn Executor,
    ) {
        let heads = self.decay.len();
        let ([_, _, length, depth], width) = (self.q.shape, self.v.shape[3]);
        let [q, k, v] = [self.q, self.k, self.v].map(|tensor| tensor.of(index / heads, index % heads, heads));
        let v = v.slice_cols(cols.clone());
        let first =
            self.state.map(|state| state.of(index / heads, index % heads, heads).slice_cols(cols.clone()));
        worker.start(self, self.decay[index % heads], first, [depth, cols.len()]);

        let chunks = length.div_ceil(CHUNK);
        for step in 0..chunks {
            executor.stop_if_interrupted();
            let start = CHUNK * if self.mode == Mode::Reverse { chunks - 1 - step } else { step };
            let rows = start..length.min(start + CHUNK);
            let result = worker.advance(self, [q, k, v].map(|tokens| tokens.slice_rows(rows.clone())));
            put(result, MatrixMut::row_major(&mut lock(out), [length, width]).slice(rows, cols.clone()));
        }
        put(
            worker.last(self.mode),
            MatrixMut::row_major(&mut lock(last), [depth, width]).slice(0..depth, cols),
        );
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn put<T: Real>(source: &[T], mut target: MatrixMut<'_, T>) {
    for (index, row) in source.chunks_exact(target.shape()[1]).enumerate() {
        target.row(index).copy_from_slice(row);
    }
}
